import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256
from importlib.util import find_spec

import numpy as np
import pytest

import trtkit
from tests.gpu.test_plugins import detector
from tests.support import models
from trtkit.core.record import Target, read_record, write_engine
from trtkit.runtime.backend import load_backend
from trtkit.runtime.cuda.driver import gpus

pytestmark = pytest.mark.gpu

QUICK = trtkit.BuilderOptions(optimization_level=0)
TF32_ERROR = 0.01


def built(folders, proto, shapes=()):
    path = models.save(proto, folders.mktemp("engine") / "model.onnx")
    return trtkit.build(path, shapes=shapes, options=QUICK).engine


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its first profile is fixed, which must not make the input look static."""
    return built(tmp_path_factory, models.cnn(), ["input:1x3x16x16", "input:3x3x16x16..4x3x16x16..8x3x16x16"])


@pytest.fixture(scope="module")
def non_zero(tmp_path_factory):
    if load_backend().name == "rtx":
        pytest.skip("TensorRT-RTX has no NonZero")
    return built(tmp_path_factory, models.model("(float[3, 40] x) => (int64[2, M] y) { y = NonZero (x) }"))


MIXED = models.model(
    """(float gain, uint8[2, 4] pixels, int64[2, 4] ids, bool[2, 4] keep)
        => (float[2, 4] scaled, float[2, 4] picked, int64[2, 4] following, bool[2, 4] dropped) {
        floats = Cast <to = 1> (pixels)
        scaled = Mul (floats, gain)
        found = Gather (table, ids)
        picked = Where (keep, found, fill)
        following = Add (ids, one)
        dropped = Not (keep)
    }""",
    table=np.arange(10) / 4,
    fill=[-1.0],
    one=np.array([1], np.int64),
)
MIXED_FEED = {
    "keep": np.arange(8).reshape(2, 4) % 3 == 0,
    "ids": np.arange(9, 1, -1, dtype=np.int64).reshape(2, 4),
    "pixels": np.array([[0, 1, 127, 128], [200, 254, 255, 7]], np.uint8),
    "gain": np.array(0.5, np.float32),
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return built(tmp_path_factory, MIXED)


def assert_classifies(engine, batch=1, seed=0):
    feed = {"input": models.normal(batch, 3, 16, 16, seed=seed)}
    got = engine.infer(feed)["logits"]
    assert (got.shape, got.dtype) == ((batch, 10), np.float32)
    assert models.error(got, models.run(models.cnn(), feed)["logits"]) < TF32_ERROR
    return got


def test_shapes_grow_shrink_and_change_profile(classifier, device_library):
    with trtkit.Engine(classifier) as engine:
        assert [(spec.name, spec.shape) for spec in engine.inputs] == [("input", (-1, 3, 16, 16))]
        assert [str(each["input"]) for each in engine.profiles] == ["1x3x16x16", "3x3x16x16..4x3x16x16..8x3x16x16"]
        first = assert_classifies(engine)
        kept = first.copy()
        for seed, batch in enumerate((4, 8, 3, 1, 5), 1):
            assert_classifies(engine, batch, seed)
    assert np.array_equal(first, kept), "a result belongs to the caller"


def test_polygraphy_gets_the_same_answer(classifier):
    if load_backend().name != "tensorrt":
        pytest.skip("Polygraphy runs `tensorrt`")
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner

    feed = {"input": models.normal(1, 3, 16, 16)}
    with TrtRunner(EngineFromBytes(classifier.read_bytes())) as runner:
        want = np.array(runner.infer(feed, check_inputs=False)["logits"])
    with trtkit.Engine(classifier) as engine:
        np.testing.assert_allclose(engine.infer(feed)["logits"], want, rtol=1e-5, atol=1e-6)


def test_a_bad_feed_is_named_and_does_no_harm(classifier, device_library):
    with trtkit.Engine(classifier.read_bytes()) as engine:
        for feed, message in [
            ({"input": models.normal(2, 3, 16, 16)}, "is 2x3x16x16, but the engine takes"),
            ({"inptu": models.normal(1, 3, 16, 16)}, "Did you mean input"),
            ({}, "No data was given"),
            ({"input": np.zeros((1, 3, 16, 16), np.uint8)}, "uint8"),
        ]:
            with pytest.raises(trtkit.InputError, match=message):
                engine.infer(feed)
        assert_classifies(engine)
    with pytest.raises(trtkit.TrtkitError, match="closed"):
        assert_classifies(engine)


def test_output_shapes_that_depend_on_the_data(non_zero, device_library):
    some = np.float32(models.normal(3, 40) > 1)
    with trtkit.Engine(non_zero) as engine:
        for x in (0 * some, some, 1 + some, 0 * some, some):
            got, want = engine.infer({"x": x})["y"], np.array(np.nonzero(x))
            assert got.shape == want.shape
            assert np.array_equal(got, want)


def test_inputs_of_every_type_are_bound_by_name(mixed, device_library):
    with trtkit.Engine(mixed) as engine:
        got = engine.infer(MIXED_FEED)
        with pytest.raises(trtkit.InputError, match="misread"):
            engine.infer(MIXED_FEED | {"pixels": np.full((2, 4), 256)})
    for name, want in models.run(MIXED, MIXED_FEED).items():
        assert got[name].dtype.kind == want.dtype.kind
        np.testing.assert_array_equal(got[name], want, name)


def test_threads_share_an_engine(classifier, device_library):
    with trtkit.Engine(classifier) as engine, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda seed: assert_classifies(engine, (1, 4, 8)[seed % 3], seed), range(12)))
    assert len({answer.tobytes() for answer in answers}) == 12


def test_an_ultralytics_engine_loads(classifier, tmp_path, cli):
    metadata = json.dumps({"task": "classify", "names": {"0": "zebra"}}).encode()
    path = tmp_path / "yolo.engine"
    path.write_bytes(len(metadata).to_bytes(4, "little") + metadata + classifier.read_bytes())
    with trtkit.Engine(path) as engine:
        assert_classifies(engine)
    assert "zebra" in cli("inspect", path).out


def test_a_model_named_like_an_engine(tmp_path):
    (tmp_path / "model.trt").write_bytes(models.cnn().SerializeToString())
    with pytest.raises(trtkit.InputError, match=r"is an ONNX model.*trtkit build"):
        trtkit.Engine(tmp_path / "model.trt")


def test_an_engine_that_is_cut_short(classifier, tmp_path):
    plan = classifier.read_bytes()
    (tmp_path / "model.trt").write_bytes(plan[: len(plan) // 2])
    with pytest.raises(trtkit.InputError, match="cut short"):
        trtkit.Engine(tmp_path / "model.trt")


def test_an_engine_of_another_tensorrt_and_gpu(classifier, tmp_path):
    plan, backend = b"ptrt" + bytes(4096), load_backend()
    target = Target(backend.name, "7.2.3", ("6.1",), "Tesla P4", "none")
    record = replace(read_record(classifier), plan_sha256=sha256(plan).hexdigest(), target=target)
    write_engine(tmp_path / "old.trt", plan, record)
    with pytest.raises(trtkit.UnsupportedError) as caught:
        trtkit.Engine(tmp_path / "old.trt")
    for part in ("7.2.3", "Tesla P4", backend.version, gpus()[0].name, "trtkit build"):
        assert part in str(caught.value)


def test_an_engine_whose_plugin_is_missing(tmp_path_factory):
    if load_backend().name == "rtx":
        pytest.skip("TensorRT-RTX has no EfficientNMS_TRT")
    # A plugin cannot be unregistered, so this takes a process that never registers the standard ones.
    script = (
        "import trtkit.runtime.plugins.registry as plugins; plugins._load_standard = lambda backend: None\n"
        "from trtkit.__main__ import main; main()"
    )
    command = [sys.executable, "-c", script, "profile", str(built(tmp_path_factory, detector()))]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 2, process.stderr
    assert "needs a plugin" in process.stderr
    assert "--plugin" in process.stderr


PRELUDE = """
import sys, threading
import numpy as np
from cuda.bindings import driver
import trtkit

path, feed = sys.argv[1], {"input": np.ones((4, 3, 16, 16), np.float32)}
"""
SCRIPTS = {
    "an exception during inference": """
from trtkit.runtime.cuda.device import Device

def download(*_):
    raise RuntimeError("while the GPU works")

engine = trtkit.Engine(path)
Device.download = download
print("done")
engine.infer(feed)
""",
    "made in a thread, used in another, never closed": """
engines = []
thread = threading.Thread(target=lambda: engines.append(trtkit.Engine(path)))
thread.start()
thread.join()
assert engines[0].infer(feed)["logits"].shape == (4, 10)
print("done")
""",
    "beside another user of CUDA": """
trtkit.Engine, trtkit.build
driver.cuInit(0)
_, device = driver.cuDeviceGet(0)
assert not driver.cuDevicePrimaryCtxGetState(device)[2], "importing made a context"

_, primary = driver.cuDevicePrimaryCtxRetain(device)  # as torch does
driver.cuCtxSetCurrent(primary)
_, theirs = driver.cuMemAlloc(4)
driver.cuMemsetD32(theirs, 77, 1)
with trtkit.Engine(path) as engine:
    engine.infer(feed)
    with engine._loaded.device.active():
        assert int(driver.cuCtxGetCurrent()[1]) == int(primary)
assert int(driver.cuCtxGetCurrent()[1]) == int(primary)
value = np.zeros(1, np.uint32)
driver.cuMemcpyDtoH(value.ctypes.data, theirs, 4)
assert value[0] == 77
print("done")
""",
}


@pytest.fixture(scope="module")
def processes(classifier):
    """All at once, since most of the time goes in starting."""

    def run(case):
        name, library = case
        command = [sys.executable, "-c", PRELUDE + SCRIPTS[name], str(classifier)]
        environment = os.environ | {"TRTKIT_DEVICE_LIBRARY": library}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    libraries = ["cuda-bindings", *(["pycuda"] if find_spec("pycuda") else [])]
    cases = [(name, library) for name in SCRIPTS for library in libraries]
    with ThreadPoolExecutor(len(cases)) as pool:
        return dict(zip(cases, pool.map(run, cases), strict=True))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_process_ends_cleanly(processes, name, device_library):
    process, raises = processes[name, device_library], "exception" in name
    assert (process.returncode, process.stdout.strip()) == (int(raises), "done"), process.stderr
    assert ("RuntimeError: while the GPU works" in process.stderr) == raises
    assert "PyCUDA" not in process.stderr


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_an_engine_with_auxiliary_streams_answers_each_call_right(tmp_path, cuda_graph):
    model = models.save(models.branches(), tmp_path / "model.onnx")
    path = trtkit.build(model, options=replace(QUICK, max_aux_streams=2)).engine
    with trtkit.Engine(path, cuda_graph=cuda_graph) as engine:
        assert engine._loaded.native.num_aux_streams > 0
        for feed in ({"x": models.normal(1, 16, 8, 8, seed=seed)} for seed in range(4)):
            assert models.error(engine.infer(feed)["y"], models.run(model, feed)["y"]) < TF32_ERROR
