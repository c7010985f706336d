"""The commands on a pseudo-terminal."""

import os

import pytest

from tests.support.terminal import Terminal

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.skipif(os.name != "posix", reason="needs a pty")]


def test_a_build_draws_its_bars_and_clears_them():
    terminal = Terminal("build", "model.onnx", "--int8", "--method", "max", "--images", "images")
    assert terminal.finish() == 0, terminal.text
    assert "Calibrating" in terminal.raw and "━" in terminal.raw
    assert "Built model.trt" in terminal.text and "━" not in terminal.text
