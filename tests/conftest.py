import functools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import models, pictures
from tests.support.machine import StandInMachine
from tests.support.machine.cuda import Driver
from tests.support.quick import slow_tests
from trtkit.graph.load import load_model
from trtkit.runtime.backend import load_backend
from trtkit.runtime.cuda.driver import why_no_gpu
from trtkit.runtime.target import target_of, usable_gpu
from trtkit.spec.options import BuilderOptions


@pytest.fixture(scope="session")
def shared():
    """The folder of real photographs, models and recorded TensorRT output."""
    folder = os.environ.get("TRTKIT_TEST_DATA")
    if not folder:
        pytest.skip("TRTKIT_TEST_DATA does not name the folder of test data")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTKIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.hookimpl(tryfirst=True)  # before -m and xdist read the marks
def pytest_collection_modifyitems(items):
    for item in slow_tests(items):
        item.add_marker("slow")
    for item in items:
        if item.get_closest_marker("gpu"):  # one at a time, since each would disturb the others' timing and memory
            item.add_marker(pytest.mark.xdist_group("gpu"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_engines_cannot_run()):
        pytest.skip(reason)


@functools.cache
def why_engines_cannot_run():
    if reason := why_no_gpu():
        return f"no GPU: {reason}"
    backend = load_backend()
    return None if usable_gpu(target_of(backend, BuilderOptions()), 0) else f"{backend} does not support this GPU"


@pytest.fixture(params=["pycuda", "cuda-bindings"])
def device_library(request, monkeypatch):
    """Runs a GPU test under each device library."""
    if request.param == "pycuda":
        pytest.importorskip("pycuda")
    monkeypatch.setenv("TRTKIT_DEVICE_LIBRARY", request.param)
    return request.param


@pytest.fixture
def load(tmp_path):
    return lambda proto: load_model(models.save(proto, tmp_path / "model.onnx"))


@pytest.fixture
def rtx():
    pytest.importorskip("tensorrt_rtx")
    return load_backend("rtx")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", Driver(gpu=None))


@pytest.fixture
def machine(no_gpu, monkeypatch):
    """A simulated machine with an RTX 4090 and TensorRT-RTX, until `machine.install` chooses others."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("TRTKIT_CACHE_DIR", str(Path(os.environ["TRTKIT_CACHE_DIR"], os.urandom(8).hex())))
    stand_in = StandInMachine(monkeypatch).install()
    yield stand_in
    stand_in.close()


@pytest.fixture
def workdir(no_gpu, tmp_path, monkeypatch):
    """A working directory with `model.onnx` and `images`, in which TensorRT-RTX builds. Only `machine` adds a GPU."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("TRTKIT_BACKEND", "rtx")
    monkeypatch.chdir(tmp_path)
    models.save(models.cnn(), "model.onnx")
    pictures.folder(tmp_path / "images")


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and gives its `code`, `out`, `err` and, after --json, `json`.

    `cli.ok` also requires success. `cli.refusal` requires the exit code of bad input, and gives `err`.
    """
    from trtkit.cli import run

    def invoke(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=json.loads(out) if "--json" in arguments else None)

    def ok(*arguments):
        done = invoke(*arguments)
        assert done.code == 0, done.err
        return done

    def refusal(*arguments):
        done = invoke(*arguments)
        assert done.code == 2, done.err
        return done.err

    invoke.ok, invoke.refusal = ok, refusal
    return invoke
