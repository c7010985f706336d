"""The calibrator's own logic, with doubles for the calibrator classes and the GPU. tests/gpu has the real ones."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from trtkit import Calibrator, InputError, RandomData, UnsupportedError
from trtkit.runtime.backend import load_backend

ROWS = np.arange(30.0).reshape(10, 3)
PRODUCED = "TRT-100300-EntropyCalibration2\nx: 3f800000\n"


class Memory(dict):
    active = nullcontext

    def allocate(self, size):
        self[len(self) + 1] = None
        return len(self)

    def upload(self, pointer, array, stream):
        self[pointer] = array.copy()

    free = dict.pop
    create_stream = free_stream = synchronize = lambda *_: 0


@pytest.fixture
def build(monkeypatch):
    """Calls a calibrator as TensorRT does, and returns the batches and the cache that it got."""
    real = load_backend()
    trt = SimpleNamespace(IInt8EntropyCalibrator2=object, BuilderFlag=Mock())
    backend = replace(real, version="10.3.0.26", trt=trt, can=replace(real.can, native_calibrator=True))
    memory = Memory()
    monkeypatch.setattr("trtkit.calibrators.native.load_backend", lambda _: backend)
    monkeypatch.setattr("trtkit.runtime.native.current_device", lambda: memory)

    def run(calibrator, profile=SimpleNamespace(get_shape=lambda _: [(1, 3), (4, 3), (8, 3)])):  # noqa: B008
        tensor = SimpleNamespace(name="x", shape=(-1, 3), dtype=real.trt.float32, is_shape_tensor=False)
        network = SimpleNamespace(name="net", num_inputs=1, num_layers=0, get_input=lambda _: tensor)
        builder, config, batches = Mock(), Mock(), []
        try:
            with calibrator.attach(builder, network, config, profile):
                builder.create_optimization_profile().set_shape.assert_called_once_with("x", (4, 3), (4, 3), (4, 3))
                cache = config.int8_calibrator.read_calibration_cache()
                if cache is None:
                    while pointers := config.int8_calibrator.get_batch(["x"]):
                        batches.append(memory[pointers[0]])
                    config.int8_calibrator.write_calibration_cache(memoryview(PRODUCED.encode()))
        finally:
            assert not memory
        return SimpleNamespace(batches=batches, cache=cache, name=network.name)

    return run


def test_without_native_calibrators_the_default_is_named():
    if load_backend().can.native_calibrator:
        pytest.skip("this TensorRT has them")
    with pytest.raises(UnsupportedError, match="--calibrator explicit"):
        Calibrator()


def test_every_sample_arrives_at_the_optimum_shape(build, tmp_path):
    batches = build(Calibrator(ROWS, cache=tmp_path / "a.cache")).batches
    assert {(batch.shape, batch.dtype.name) for batch in batches} == {((4, 3), "float32")}
    np.testing.assert_array_equal(np.concatenate(batches), ROWS[[*range(10), 8, 9]])
    assert (tmp_path / "a.cache").read_text() == PRODUCED


def test_a_cache_gets_the_running_versions_header(build, tmp_path):
    old = "TRT-7234-EntropyCalibration2\r\nx: 3f800000\r\n"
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
    (tmp_path / "a.cache").write_text(PRODUCED + "a: 3f800000\nb: 3f800000\n")
    with pytest.raises(InputError, match="Only 1 of the calibration cache's 3 tensors"):
        build(Calibrator(cache=tmp_path / "a.cache"))


def test_dynamic_shapes_need_the_profile(build):
    with pytest.raises(InputError, match="optimization profile"):
        build(Calibrator(ROWS), profile=None)
