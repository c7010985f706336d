"""`run` and `Predictor` on a real engine that takes frames and gives boxes."""

from dataclasses import replace

import pytest

import trtkit
from tests.gpu.test_engine import QUICK
from tests.support.squares import assert_found, detector, picture
from trtkit.core.ends import DETECTIONS

pytestmark = pytest.mark.gpu


def test_frames_give_boxes_call_after_call(tmp_path):
    pixels, options = picture(tmp_path / "a.png"), replace(QUICK, frame="32x32..64x128..128x128", decode=True)
    path = trtkit.build(detector(tmp_path / "squares.onnx"), options=options).engine
    assert_found(trtkit.run(path, tmp_path / "a.png").samples[0])
    with trtkit.Predictor(path) as predictor:
        for _ in range(4):  # the third and fourth replay a CUDA graph
            assert predictor(0 * pixels)[0]["boxes"] == []
            assert_found(predictor(pixels)[0])
    with trtkit.Engine(path) as engine:  # DeepStream's parser reads them by their order
        assert tuple(spec.name for spec in engine.outputs) == DETECTIONS
