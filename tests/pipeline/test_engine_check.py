"""The check on the engine itself."""

from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import detectors, models
from tests.support.builds import IMAGES, INPUTS, INT8, RANGE, listed

pytestmark = pytest.mark.usefixtures("workdir")


def test_the_check_on_the_engine_covers_every_end_of_every_profile(build, machine):
    done = build("--fp16", *IMAGES, "--shape", RANGE, "--shape", "input:20x3x16x16")
    assert "on the engine, 12 samples" in done.out
    assert {shapes["input"][0] for shapes in machine.engine("model.trt").shapes} == {1, 4, 8, 20}
    assert build("--fp16", *IMAGES, "--check-on", "simulation").record.accuracy.ran_on == "simulation"


@pytest.mark.parametrize(("batch", "factor", "message"), [(8, 1.555, "error is 0.55"), (1, np.nan, "NaN")])
def test_a_fault_at_one_end_of_the_profile_misses_the_gate(cli, machine, batch, factor, message):
    @machine.on_build
    def spoil(engine):
        engine.spoil = lambda name, scores: scores * factor if len(scores) == batch else scores

    done = cli("build", "model.onnx", *INT8, *IMAGES, "--shape", RANGE, "--max-error", 0.1, "--calib-cache", "a.cache")
    assert done.code == 3 and message in done.err
    assert listed() == INPUTS


@pytest.mark.parametrize("own_nms", [False, True])
@pytest.mark.parametrize(("faulty", "precision"), [("never", "FP16"), ("in FP16", "FP32"), ("always", None)])
def test_an_engine_that_loses_boxes_is_caught_though_the_gate_is_simulated(cli, machine, own_nms, faulty, precision):
    @machine.install("8.6").on_build
    def lose_boxes(engine):
        if faulty == "always" or (faulty == "in FP16" and "FP16" in engine.flags):
            engine.spoil = lambda name, array: array * (np.arange(array.shape[1]) % 2) if name == "scores" else array

    detectors.frames(Path("frames"))
    model = models.save(detectors.detector(own_nms, batch=1), "detector.onnx")
    done = cli("build", model, "--fp16", "--decode", "--images", "frames", "--preprocess", "yolo", "--json")
    assert ("TensorRT may be at fault" in done.err) == (faulty != "never")
    if precision:
        record = trtkit.inspect("detector.trt").record
        assert (record.precision, record.accuracy.ran_on) == (precision, "simulation")
    else:
        assert done.code == 3 and "on the engine" in done.err and not Path("detector.trt").exists()


def test_the_numbers_of_decoded_classes_are_not_taken_for_scores(build, machine):
    (task,) = build("--fp16", "--decode", *IMAGES, "--check-on", "engine").record.accuracy.tasks
    assert not task.stand_ins and "agreement" in task.unlabelled_drops
