"""The check on the engine itself."""

import numpy as np
import pytest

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
