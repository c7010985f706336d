"""What TensorRT's builder and runtime refuse reaches the user as a clear error."""

import pytest

from tests.support import bindings, models
from trtkit import BuilderOptions, InputError, UnsupportedError
from trtkit.core.shapes import ShapeRange
from trtkit.runtime.backend import load_backend
from trtkit.runtime.compile import Job, compile_engine

RELU = models.model("(float[N, 4] x) => (float[N, 4] y) { y = Relu (x) }").SerializeToString()


@pytest.fixture
def rtx():
    pytest.importorskip("tensorrt_rtx")
    return load_backend("rtx")


def job(least=1, **options):
    return Job(RELU, [{"x": ShapeRange((least, 4), (2, 4), (3, 4))}], BuilderOptions(optimization_level=0, **options))


def test_version_compatibility_needs_a_lean_runtime(rtx, monkeypatch):
    with pytest.raises(UnsupportedError, match="does not have --version-compatible"):
        compile_engine(rtx, job(version_compatible=True))
    # Past that refusal, RTX fails as a TensorRT from pip does.
    monkeypatch.setattr("trtkit.runtime.configure.require_options", lambda *_: None)
    with pytest.raises(UnsupportedError, match="Install tensorrt-lean"):
        compile_engine(rtx, job(version_compatible=True))


def test_a_profile_that_the_builder_rejects(rtx):
    assert compile_engine(rtx, job()).serialized
    with pytest.raises(InputError, match="refuses these shapes"):
        compile_engine(rtx, job(least=3))


@pytest.mark.parametrize("version", bindings.VERSIONS)
def test_a_tensorrt_that_cannot_start_is_exit_4(version):
    """Without their libraries the bindings get a null builder and runtime, as they do under too old a driver."""
    source = """
        from contextlib import nullcontext
        from types import SimpleNamespace
        from trtkit import BuilderOptions, TrtkitError
        from trtkit.runtime import backend, compile, loading

        for module in (compile, loading):
            module.open_device = lambda *_: SimpleNamespace(active=nullcontext)
            module.require_gpu = module.load_plugins = lambda *_: None
        parse = lambda: compile.parser_problems(backend.load_backend(), b"", BuilderOptions())
        for start in (parse, lambda: loading.load_engine(b"ftrt")):
            try:
                start()
            except TrtkitError as error:
                print(error.exit_code, "could not start" in str(error))
    """
    assert bindings.run(version, source).splitlines() == ["4 True"] * 2
