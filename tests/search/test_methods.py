"""What `auto` gains by scales, shifts and bias correction, on samples that calibrated nothing."""

import numpy as np
import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.quantizing import error_on, quantize
from trtkit.search import ranges

GAINS = np.logspace(-1, 1.3, 16)[:, None, None, None]


def mobile(gains=GAINS):
    """A depthwise block with SiLU and squeeze-excitation, whose first layer makes uneven channels."""
    return models.model(
        """(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {
            a = Conv (x, w0)  a_gate = Sigmoid (a)  expanded = Mul (a, a_gate)
            b = Conv <group = 16, pads = [1, 1, 1, 1]> (expanded, w1)  b_gate = Sigmoid (b)  mixed = Mul (b, b_gate)
            mean = GlobalAveragePool (mixed)  c = Conv (mean, w2)  gate = Sigmoid (c)  excited = Mul (mixed, gate)
            d = Conv (excited, w3)  last = HardSwish (d)  y = Conv (last, w4)
        }""",
        w0=weight(16, 16, 1, 1) * gains,
        w1=weight(16, 1, 3, 3) / gains * gains[::-1],
        w2=weight(16, 16, 1, 1, seed=1) / 10,
        w3=weight(16, 16, 1, 1, seed=2) * 4 / gains[::-1, 0],
        w4=weight(16, 16, 1, 1, seed=3),
    )


def added(quantized):
    return {
        node.output[0]: node.op_type
        for node in quantized.model.graph.node
        if "/rescale" in node.name and node.op_type in ("Add", "Mul")
    }


def test_a_depthwise_block_is_equalized_and_centred_and_its_cache_gives_the_same(tmp_path):
    data, unseen = normal(48, 16, 8, 8), {"x": normal(16, 16, 8, 8, seed=1)}
    plain = min(error_on(quantize(tmp_path, mobile(), data, method=each), unseen) for each in ("mse", "max"))
    auto = quantize(tmp_path, mobile(), data, calib_cache=tmp_path / "cache")
    assert error_on(auto, unseen) < plain / 5
    assert added(auto).items() >= {"expanded/rescaled": "Mul", "mixed/rescaled": "Mul"}.items()
    assert {"mixed/rescaled", "gate"} <= auto.ranges.keys()  # the block stays in INT8
    assert quantize(tmp_path, mobile(), None, calib_cache=tmp_path / "cache").model == auto.model


def test_no_node_is_added_to_a_model_that_is_accurate_without(tmp_path):
    got = quantize(tmp_path, mobile(np.ones_like(GAINS)), normal(48, 16, 8, 8))
    assert not added(got) and got.result.accuracy.error < 0.09


@pytest.mark.parametrize(("low", "high"), [(-0.28, 9.0), (0.0, 6.0), (-0.4, 0.1)])
def test_centring_covers_both_ends_and_keeps_zero_exact(low, high):
    shift, limit = ranges.centred(low, high)
    step = limit / 127
    assert shift - limit <= low + step / 2 and shift + limit >= high - step / 2
    assert shift / step == pytest.approx(round(shift / step)) and limit <= (max(high, -low) - low) / 2 * 1.001
