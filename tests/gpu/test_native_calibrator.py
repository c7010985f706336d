import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.support import models
from trtkit.calibrators import cache as caches
from trtkit.calibrators.native import NativeCalibration
from trtkit.core.shapes import TensorSpec, resolve_profiles
from trtkit.data.dataset import open_dataset
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building.calibrator import cache_header
from trtkit.runtime.building.compile import Job, WeakTyping, compile_engine
from trtkit.runtime.inference.engine import Engine
from trtkit.runtime.log import logger_of

pytestmark = pytest.mark.gpu

QUICK = trtkit.BuilderOptions(optimization_level=0)
SHAPE = (4, 3, 16, 16)
INPUTS = [TensorSpec("input", "float32", (-1, 3, 16, 16))]


@pytest.fixture
def backend():
    backend = load_backend()
    if not backend.can.native_calibrator:
        pytest.skip(f"{backend} has no calibrators")
    return backend


@pytest.fixture
def pictures(tmp_path):
    for index in range(6):
        pixels = np.random.default_rng(index).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    return tmp_path


def own_script(backend, calibrator):
    trt = backend.trt
    builder = trt.Builder(logger_of(backend))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, logger_of(backend))
    assert parser.parse(models.cnn().SerializeToString())
    config = builder.create_builder_config()
    config.builder_optimization_level = 0
    profile = builder.create_optimization_profile()
    profile.set_shape("input", SHAPE, SHAPE, SHAPE)
    config.add_optimization_profile(profile)
    with calibrator.attach(builder, network, config, profile):
        plan = builder.build_serialized_network(network, config)
    return bytes(plan)


def build(calibration, proto, profiles):
    job = Job(proto.SerializeToString(), profiles, QUICK, weak_typing=WeakTyping(), prepare=calibration.attach)
    return compile_engine(calibration.backend, job).serialized


def error_of(plan, proto, feed):
    with Engine(plan) as engine:
        got = engine.infer(feed)
    return max(models.error(got[name], want) for name, want in models.run(proto, feed).items())


def test_own_script_builds_from_images_and_then_from_a_rewritten_cache(backend, pictures):
    path, data = pictures / "a.cache", trtkit.ImageFolder(pictures)
    feed = open_dataset(data, INPUTS, {}).feed({"input": SHAPE})
    assert error_of(own_script(backend, trtkit.Calibrator(data, cache=path)), models.cnn(), feed) < 0.3
    cache = caches.read(path)
    assert cache.header == cache_header(backend, "entropy2")
    assert cache.ranges["input"] == pytest.approx(1, rel=0.1)

    # With no data, a cache that TensorRT refused would be an error.
    path.write_text(caches.render(caches.TextCache("TRT-7234-EntropyCalibration2", cache.ranges)))
    assert error_of(own_script(backend, trtkit.Calibrator(cache=path)), models.cnn(), feed) < 0.3


def test_a_failure_midway_leaves_no_cache(backend, pictures):
    (pictures / "5.png").write_bytes(b"")
    with pytest.raises(trtkit.InputError, match=r"5\.png"):
        own_script(backend, trtkit.Calibrator(trtkit.ImageFolder(pictures), cache=pictures / "a.cache"))
    assert not (pictures / "a.cache").exists()


def test_several_inputs_and_the_last_short_batch_count(backend, device_library):
    proto = models.model(
        """(float[N, 4, 8, 8] a, float[N, 4, 8, 8] b) => (float[N, 4, 8, 8] y) {
            convolved = Conv (a, w)
            y = Add (convolved, b)
        }""",
        w=models.weight(4, 4, 1, 1),
    )
    inputs = [TensorSpec(name, "float32", (-1, 4, 8, 8)) for name in "ab"]
    arrays = {"a": models.normal(10, 4, 8, 8), "b": models.normal(10, 4, 8, 8, seed=1)}
    arrays["a"][9, 0, 0, 0], arrays["b"][0, 0, 0, 0] = 20, -10
    shapes = dict.fromkeys("ab", (4, 4, 8, 8))
    calibration = NativeCalibration(backend, open_dataset(arrays, inputs, shapes), shapes, "minmax")
    build(calibration, proto, resolve_profiles(inputs, shapes))
    cache = caches.parse(calibration.produced, "the cache")
    assert cache.header == cache_header(backend, "minmax")
    assert (cache.ranges["a"], cache.ranges["b"]) == pytest.approx((20, 10), rel=0.02)


def test_random_data_and_the_first_entropy_calibrator(backend):
    proto, inputs = models.cnn(4), [TensorSpec("input", "float32", SHAPE)]
    dataset = open_dataset(trtkit.RandomData(8), inputs, {})
    calibration = NativeCalibration(backend, dataset, {"input": SHAPE}, "entropy")
    assert error_of(build(calibration, proto, resolve_profiles(inputs, [])), proto, dataset.feed({})) < 0.3
    assert caches.parse(calibration.produced, "the cache").header == cache_header(backend, "entropy")
