"""`trtkit.Calibrator` in a builder script. tests/gpu has TensorRT's real calibration."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import models
from trtkit import Calibrator, InputError, RandomData, UnsupportedError
from trtkit.runtime.backend import load_backend
from trtkit.runtime.log import logger_of

ROWS = np.arange(30.0).reshape(10, 3)
PRODUCED = "TRT-100300-EntropyCalibration2\nx: 3e69d3a7\ny: 3e69d3a7\n"  # 29 / 127
RELU = models.model("(float[N, 3] x) => (float[N, 3] y) { y = Relu (x) }").SerializeToString()


@pytest.fixture
def build(machine):
    """Builds with a calibrator, and returns the batches and the cache that TensorRT got."""
    machine.install("10.3")
    trt, logger = load_backend().trt, logger_of(load_backend())

    def run(calibrator, with_profile=True):
        builder = trt.Builder(logger)
        network, config = builder.create_network(0), builder.create_builder_config()
        parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
        assert parser.parse(RELU)
        profile.set_shape("x", (1, 3), (4, 3), (8, 3))
        config.add_optimization_profile(profile)
        try:
            with calibrator.attach(builder, network, config, profile if with_profile else None):
                engine = machine.engine_of(builder.build_serialized_network(network, config))
        finally:
            assert not machine.driver.live
        assert list(map(tuple, config.calibration_profile.get_shape("x"))) == [(4, 3)] * 3
        batches = [feed["x"] for feed in engine.calibration_batches]
        return SimpleNamespace(batches=batches, cache=engine.calibration_cache, name=engine.name)

    return run


@pytest.mark.parametrize("tensorrt", ["rtx", "11.4"])
def test_without_native_calibrators_the_default_is_named(machine, tensorrt):
    machine.install(tensorrt)
    with pytest.raises(UnsupportedError, match="--calibrator explicit"):
        Calibrator()


def test_every_sample_arrives_at_the_optimum_shape(build, tmp_path):
    batches = build(Calibrator(ROWS, cache=tmp_path / "a.cache")).batches
    assert {(batch.shape, batch.dtype.name) for batch in batches} == {((4, 3), "float32")}
    np.testing.assert_array_equal(np.concatenate(batches), ROWS[[*range(10), 8, 9]])
    assert (tmp_path / "a.cache").read_text() == PRODUCED


def test_a_cache_gets_the_running_versions_header(build, tmp_path):
    old = PRODUCED.replace("100300", "7234").replace("\n", "\r\n")
    (tmp_path / "a.cache").write_bytes(old.encode())
    assert build(Calibrator(cache=tmp_path / "a.cache")).cache == PRODUCED.encode()
    assert (tmp_path / "a.cache").read_bytes() == old.encode()


def test_a_bad_sample_midway_leaves_no_cache(build, tmp_path):
    with pytest.raises(InputError, match="NaN"):
        build(Calibrator([ROWS, ROWS * np.nan], cache=tmp_path / "a.cache"))
    assert not list(tmp_path.iterdir())


def test_random_ranges_are_labelled_and_never_saved(build, tmp_path):
    assert "timing only" in build(Calibrator(RandomData(), cache=tmp_path / "a.cache")).name
    assert not list(tmp_path.iterdir())


def test_an_unusable_cache_never_falls_back_to_noise(build, tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        build(Calibrator(cache=tmp_path / "a.cache"))
    (tmp_path / "a.cache").write_text(PRODUCED.replace("y:", "a:") + "b: 3f800000\n")
    with pytest.raises(InputError, match="Only 1 of the calibration cache's 3 tensors"):
        build(Calibrator(cache=tmp_path / "a.cache"))


def test_dynamic_shapes_need_the_profile(build):
    with pytest.raises(InputError, match="optimization profile"):
        build(Calibrator(ROWS), with_profile=False)
