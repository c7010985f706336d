"""What TensorRT's builder and runtime refuse reaches the user as a clear error."""

import pytest

from tests.support import bindings, models
from trtkit import BuilderOptions, InputError, UnsupportedError
from trtkit.core.shapes import ShapeRange
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building.compile import Job, compile_engine

RELU = models.model("(float[N, 4] x) => (float[N, 4] y) { y = Relu (x) }").SerializeToString()


def job(least=1, **options):
    return Job(RELU, [{"x": ShapeRange((least, 4), (2, 4), (3, 4))}], BuilderOptions(optimization_level=0, **options))


def test_version_compatibility_needs_a_lean_runtime(rtx, machine):
    with pytest.raises(UnsupportedError, match="does not have --version-compatible"):
        compile_engine(rtx, job(version_compatible=True))
    # Past that refusal, RTX fails as a TensorRT from pip does.
    machine.install("10.16")
    with pytest.raises(UnsupportedError, match="Install tensorrt-lean"):
        compile_engine(load_backend(), job(version_compatible=True))


def test_a_profile_that_the_builder_rejects(rtx):
    assert compile_engine(rtx, job()).serialized
    with pytest.raises(InputError, match="refuses these shapes"):
        compile_engine(rtx, job(least=3))


@pytest.mark.parametrize("version", bindings.VERSIONS)
def test_a_tensorrt_that_cannot_start_is_exit_4(version):
    """Without their libraries the bindings get a null builder and runtime, as they do under too old a driver."""
    source = """
        import os, sys
        from tests.support.machine import H100, Driver
        from trtkit import BuilderOptions, TrtkitError
        from trtkit.runtime import backend
        from trtkit.runtime.building import compile
        from trtkit.runtime.inference import loading

        sys.modules["cuda.bindings.driver"] = Driver(H100)
        os.environ["TRTKIT_DEVICE_LIBRARY"] = "cuda-bindings"
        parse = lambda: compile.parser_problems(backend.load_backend(), b"", BuilderOptions())
        for start in (parse, lambda: loading.load_engine(b"ftrt")):
            try:
                start()
            except TrtkitError as error:
                print(error.exit_code, "could not start" in str(error))
    """
    assert bindings.run(version, source).splitlines() == ["4 True"] * 2
