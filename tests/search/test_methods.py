"""What `auto` gains by scales, shifts and bias correction, on samples that calibrated nothing."""

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.models import normal, weight
from tests.support.quantizing import error_on, quantize
from trtkit.pipeline.storage.cache import read_cache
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


def test_a_quantized_squeeze_stays_right_when_the_layer_after_its_block_is_in_float(tmp_path):
    options = {"calib_cache": tmp_path / "cache", "layer_precision": {"c_node": "int8"}}
    quantize(tmp_path, mobile(), normal(48, 16, 8, 8), **options)
    got = quantize(tmp_path, mobile(), None, keep_float=["d_node"], **options)
    assert error_on(got, {"x": normal(16, 16, 8, 8, seed=1)}) < 0.05


def test_no_node_is_added_to_a_model_that_is_accurate_without(tmp_path):
    got = quantize(tmp_path, mobile(np.ones_like(GAINS)), normal(48, 16, 8, 8))
    assert not added(got) and got.result.accuracy.error < 0.09


@pytest.mark.parametrize(("low", "high"), [(-0.28, 9.0), (0.0, 6.0), (-0.4, 0.1)])
def test_centring_covers_both_ends_and_keeps_zero_exact(low, high):
    shift, limit = ranges.centred(low, high)
    step = limit / 127
    assert shift - limit <= low + step / 2 and shift + limit >= high - step / 2
    assert shift / step == pytest.approx(round(shift / step)) and limit <= (max(high, -low) - low) / 2 * 1.001


def test_bias_correction_removes_the_mean_error_of_rounded_activations(tmp_path):
    # The given range has a step of 1, so that every input rounds down by about 0.3.
    text = """(float[N, 16, 4, 4] x) => (float[N, 16, 4, 4] y) { a = Conv (x, w0)  r = Relu (a)  y = Conv (r, w1) }"""
    proto = models.model(text, w0=weight(16, 16, 1, 1), w1=weight(16, 16, 1, 1, seed=1))
    data, unseen = (1.3 + normal(32, 16, 4, 4, seed=seed) / 100 for seed in (0, 1))
    plain, auto = (quantize(tmp_path, proto, data, method=each, tensor_ranges={"x": 127}) for each in ("mse", "auto"))
    assert auto.ranges["x"] == pytest.approx(127)
    assert error_on(auto, {"x": unseen}) < 0.03 < 0.2 < error_on(plain, {"x": unseen})


def attention():
    """One projection for queries, keys and values, which the optimizer splits. The values are uneven and off centre."""
    gains = np.concatenate([np.ones(128), np.logspace(-1, 1, 64)])
    return models.model(
        """(float[N, 6, 64] x) => (float[N, 6, 64] y) {
            product = MatMul (x, w0)  all = Add (product, b0)  parts = Reshape (all, by_head)
            stacked = Transpose <perm = [2, 0, 3, 1, 4]> (parts)
            q = Gather (stacked, zero)  k = Gather (stacked, one)  v = Gather (stacked, two)
            keys = Transpose <perm = [0, 1, 3, 2]> (k)  scores = MatMul (q, keys)
            weights = Softmax <axis = -1> (scores)
            context = MatMul (weights, v)  by_token = Transpose <perm = [0, 2, 1, 3]> (context)
            joined = Reshape (by_token, flat)  last = MatMul (joined, w1)  y = Add (last, b1)
        }""",
        w0=weight(64, 192) * gains / 2,
        b0=np.concatenate([np.zeros(128), 3 * normal(64)]) * gains,
        w1=weight(64, 64) / gains[128:, None],
        b1=weight(64),
        **{"by_head": [0, 0, 3, 2, 32], "flat": [0, 0, 64], "zero": 0, "one": 1, "two": 2},
    )


@pytest.mark.parametrize("optimized_first", [False, True])
def test_a_cache_shifts_the_values_whether_or_not_their_projection_is_split(tmp_path, optimized_first):
    source, feed = models.save(attention(), tmp_path / "m.onnx"), {"x": normal(8, 6, 64, seed=1)}
    precision, answers = trtkit.Precision(int8=True, calib_cache=tmp_path / "cache"), []
    for data, optimize in ((normal(48, 6, 64), optimized_first), (None, not optimized_first)):
        options, check = trtkit.BuilderOptions(optimize=optimize), trtkit.Check(gate=False)
        result = trtkit.quantize(
            source, tmp_path / "q.onnx", precision=precision, data=data, check=check, options=options
        )
        assert ("split projections" in result.rewrites) == optimize
        answers.append(models.run(result.model, feed)["y"])
    assert "joined" in read_cache(tmp_path / "cache").recipe.shifts
    assert models.error(answers[0], models.run(source, feed)["y"]) < 0.02
    assert models.error(answers[1], answers[0]) < 2e-3


def test_a_mul_that_joins_the_quantizing_kernel_stays_however_small_the_loss(tmp_path):
    # The large bias hides the error from the trials, as a classifier's confident answers do.
    text = "(float[N, 8, 32] x) => (float[N, 8, 32] y) { product = MatMul (x, w)  y = Add (product, b) }"
    gains = np.logspace(-1, 1, 32, dtype=np.float32)
    proto = models.model(text, w=weight(32, 32) / gains[:, None], b=np.full(32, 100.0))
    got = quantize(tmp_path, proto, normal(48, 8, 32) * gains)
    assert added(got) == {"x/rescaled": "Mul"}
