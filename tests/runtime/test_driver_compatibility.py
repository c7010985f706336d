"""Packages that are for a newer CUDA than the driver."""

import pytest

import trtkit
from tests.support.builds import IMAGES, INT8
from tests.support.machine import H100

pytestmark = pytest.mark.usefixtures("workdir")

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")

RTX = f"pip install --force-reinstall tensorrt-rtx-cu12=={tensorrt_rtx.__version__}"
BINDINGS = 'pip install "cuda-bindings==12.*"'


def named(done):
    text = " ".join((done.out + done.err).split())
    return {command for command in (RTX, BINDINGS) if command in text}


@pytest.mark.parametrize(
    ("packages", "commands"),
    [
        ({"tensorrt_cuda": 13}, {RTX}),
        ({"bindings": "13.0"}, {BINDINGS}),
        ({"tensorrt_cuda": 13, "bindings": "13.0"}, {RTX, BINDINGS}),
    ],
)
def test_the_engine_is_written_and_every_command_names_the_package(cli, machine, packages, commands):
    machine.install(cuda="12.6", **packages)
    for _ in ("built", "reused"):
        done = cli("build", "model.onnx", *INT8, "--fp16", *IMAGES, "--max-error", 0.5)
        assert (done.code, named(done)) == (0, commands) and "in simulation" in done.out
    assert not machine.engine("model.trt").runs
    assert named(cli("doctor")) == commands
    assert not {finding.name: finding for finding in trtkit.doctor().findings}["Run engines"].works
    for arguments in (
        ("profile", "model.trt"),
        ("profile", "model.onnx"),
        ("build", "model.onnx", "--check-on", "engine"),
        ("build", "model.onnx", *INT8, *IMAGES, "--calibrate-on", "gpu"),
    ):
        done = cli(*arguments)
        assert (done.code, named(done)) == (4, commands), done.err


def test_newer_bindings_are_used_where_the_driver_has_their_functions(cli, machine):
    machine.install(cuda="12.8", bindings="13.0")
    done = cli("build", "model.onnx", "--fp16")
    assert "on the engine" in done.out and not named(done)


@pytest.mark.parametrize("listed", [(), (12, 13)])
@pytest.mark.parametrize("loaded", [12, 13])
def test_where_pip_cannot_tell_which_build_is_loaded_rtx_is_asked(cli, machine, listed, loaded):
    machine.install(cuda="12.6", tensorrt_cuda=loaded)
    machine.packages = {f"tensorrt-rtx-cu{cuda}-libs": "1.7" for cuda in listed}
    done = cli("build", "model.onnx", "--fp16", "--tensorrt-log", "error")
    assert (done.code, named(done)) == (0, {RTX} if loaded == 13 else set())
    assert ("on the engine" in done.out) == (loaded == 12) and "Error Code" not in done.err


def test_the_real_rtx_owns_up_to_a_driver_that_it_cannot_use():
    from trtkit.runtime.backend import load_backend
    from trtkit.runtime.cuda.machine import driver_cuda
    from trtkit.runtime.log import collect_errors, logger_of, needs_newer_driver

    if driver_cuda():
        pytest.skip("this machine has a driver")
    with collect_errors() as errors:
        tensorrt_rtx.Runtime(logger_of(load_backend("rtx"))).deserialize_cuda_engine(bytes(256))
    assert needs_newer_driver(errors) and not needs_newer_driver(errors[:1])


def test_tensorrt_itself_cannot_even_build_and_says_which_would(cli, machine):
    machine.install("10.16", gpu=H100, cuda="12.6", tensorrt_cuda=13)
    done = cli("build", "model.onnx")
    assert done.code == 4 and "pip install --force-reinstall tensorrt-cu12==10.16.0.0" in done.err
