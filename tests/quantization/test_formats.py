"""FP8 and INT4 as `quantize` writes them, read with onnx's own evaluator."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import trtkit
from tests.support import encoders, models
from tests.support.models import normal, weight
from tests.support.quantizing import correlated, perceptron, quantize
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.quantization.formats import FP8, INT4, power_of_two_above
from trtkit.search.gptq import FeedbackRounder, fit_channels

DATA, FRESH = correlated(64), {"x": correlated(32, seed=1)}


def simulated(proto, feed, *names):
    return OnnxRunner(ir.from_proto(proto), names or None).run(feed)


def makers(proto):
    return {name: node for node in proto.graph.node for name in node.output}


def error(got, feed):
    (want,), (answer,) = models.run(got.source, feed).values(), simulated(got.model, feed).values()
    return models.error(answer, want)


@pytest.mark.parametrize("format", ["fp8", "int4"])
@pytest.mark.parametrize("gain", [1, 100])
def test_the_simulation_is_that_of_onnxs_evaluator_also_far_beyond_the_ranges(tmp_path, format, gain):
    got, feed = quantize(tmp_path, perceptron(), DATA, format=format), {"x": FRESH["x"][:4] * gain}
    (want,) = ReferenceEvaluator(got.model).run(None, feed)
    assert np.isfinite(want).all() and models.error(simulated(got.model, feed)["y"], want) < 1e-4
    assert models.error(want, models.run(got.source, feed)["y"]) > 1e-3


@pytest.mark.parametrize("half", [{}, {"fp16": True}])
def test_fp8_rounds_and_saturates_every_fp16_number_as_onnx_does(tmp_path, half):
    proto = models.model("(float[N, 4, 32] x) => (float[N, 4, 32] y) { y = MatMul (x, w) }", w=np.eye(32))
    got = quantize(tmp_path, proto, normal(8, 4, 32), format="fp8", tensor_ranges={"x": 448}, **half)
    numbers = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    feed = {"x": np.nan_to_num(numbers, nan=0, posinf=np.inf, neginf=-np.inf).reshape(-1, 4, 32)}
    (want,) = ReferenceEvaluator(got.model).run(None, feed)
    assert (want.min(), want.max(), len(np.unique(want))) == (-448, 448, 253)
    assert np.array_equal(simulated(got.model, feed)["y"], want)
    assert np.array_equal(FP8.round(feed["x"]).astype(np.float32), want)


def test_int4_saturates_at_both_ends():
    assert INT4.round(np.float32([-99, -8.4, -7.5, 0.5, 6.6, 7.5, 99])).tolist() == [-8, -8, -8, 0, 7, 7, 7]


@pytest.mark.parametrize(
    ("layer", "shape", "axis"), [("MatMul", (256, 96), 0), ("Gemm", (256, 96), 0), ("Gemm <transB = 1>", (96, 256), 1)]
)
@pytest.mark.parametrize("half", [{}, {"fp16": True}])
def test_int4_weights_are_packed_in_blocks_along_the_summed_axis(tmp_path, layer, shape, axis, half):
    proto = models.model(f"(float[N, 256] x) => (float[N, 96] y) {{ y = {layer} (x, w) }}", w=weight(*shape))
    got = quantize(tmp_path, proto, normal(64, 256), format="int4", **half)
    (node,) = (each for each in got.model.graph.node if each.op_type.endswith("uantizeLinear"))
    assert {each.name: each.i for each in node.attribute} == {"axis": axis, "block_size": 64}
    weights, scales = (next(each for each in got.model.graph.initializer if each.name == name) for name in node.input)
    assert weights.data_type == onnx.TensorProto.INT4
    assert len(weights.raw_data) + len(scales.raw_data) <= 0.3 * 2 * 256 * 96
    assert 0.03 < error(got, {"x": normal(32, 256, seed=1)}) < 0.15


def test_int4_with_data_beats_the_nearest_values(tmp_path, caplog):
    plain = quantize(tmp_path, perceptron(), None, format="int4")
    assert "rounded to the nearest" in caplog.text and not plain.result.timing_only
    fitted = quantize(tmp_path, perceptron(), DATA, format="int4")
    assert "weight rounding" in fitted.result.int4.repairs and error(fitted, FRESH) < 0.5 * error(plain, FRESH)


def test_int4_rescales_loud_channels(tmp_path):
    gains = np.where(np.arange(128) % 32, 1, 40).astype(np.float32)
    proto = models.model("(float[N, 4, 128] x) => (float[N, 4, 64] y) { y = MatMul (x, w) }", w=weight(128, 64))
    data, feed = normal(64, 4, 128) * gains, {"x": normal(32, 4, 128, seed=1) * gains}
    plain, got = (quantize(tmp_path, proto, data, format="int4", method=method) for method in ("max", "auto"))
    assert "channel rescaling" in got.result.int4.repairs and error(got, feed) < 0.7 * error(plain, feed)


def test_int4_leaves_convolutions_and_short_blocks_in_float(tmp_path):
    text = """(float[N, 64, 8, 64] x) => (float[N, 64, 8, 7] y) {
        conv = Conv (x, w0)  whole = MatMul (conv, w1)  y = MatMul (whole, w2)
    }"""
    proto = models.model(text, w0=weight(64, 64, 1, 1), w1=weight(64, 96), w2=weight(96, 7))
    assert quantize(tmp_path, proto, normal(8, 64, 8, 64), format="int4").result.int4.float_nodes == {
        "conv_node": "INT4 is for matrix products only",
        "y_node": "INT4 needs a multiple of 64 inputs",
    }


def test_fp8_attention_has_pairs_on_all_four_operands(tmp_path):
    got = quantize(tmp_path, encoders.bert(), [encoders.tokens(32)], format="fp8")
    made = makers(got.model)
    products = [node for node in got.model.graph.node if node.op_type == "MatMul"]
    assert len(products) == 8 and got.result.fp8.attention == 1 and got.result.int8 is None
    assert {made[name].op_type for node in products for name in node.input} == {"DequantizeLinear"}
    zeros = {got.constants[node.input[2]].dtype.name for node in got.model.graph.node if "uantize" in node.op_type}
    assert zeros == {"float8_e4m3fn"} and error(got, encoders.tokens(16, seed=1)) < 0.1


def test_fp8_ranges_leave_room_above_the_largest_value_of_any_sample(tmp_path):
    data = DATA.copy()
    data[-1, 0, 0] = 50
    assert quantize(tmp_path, perceptron(), data, validation=DATA, format="fp8").ranges["x"] == 448 / 4


def test_fp8_passes_over_narrow_heads_and_convolutions(tmp_path):
    assert quantize(tmp_path, encoders.bert(head=8), [encoders.tokens(16)], format="fp8").result.fp8.attention == 0
    got = quantize(tmp_path, models.cnn(), normal(16, 3, 16, 16), format="fp8")
    assert "over 16 channels" in got.result.fp8.float_nodes["stem_node"] and got.result.fp8.layers == 2


def test_globs_mix_the_formats(tmp_path):
    kinds = {"first*": "fp8", "second*": "int8"}
    got = quantize(tmp_path, perceptron(), DATA, format="int4", layer_precision=kinds)
    result = got.result
    assert (result.precision, result.int8.layers, result.fp8.layers, result.int4.layers) == ("INT8+FP8+INT4", 1, 1, 1)
    assert error(got, FRESH) < 0.1


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_gate_returns_layers_to_float(tmp_path, format):
    loose = quantize(tmp_path, perceptron(), DATA, format=format).result.accuracy.error
    check = {"max_error": 0.85 * loose, "min_int8_share": 0.3}
    got = quantize(tmp_path, perceptron(), DATA, check, format=format)
    assert getattr(got.result, format).float_nodes and got.result.accuracy.error <= 0.85 * loose
    with pytest.raises(trtkit.GateError, match="under --min-int8-share"):
        quantize(tmp_path, perceptron(), DATA, {"max_error": 1e-4}, format=format)


@pytest.mark.parametrize(("format", "other"), [("fp8", "int4"), ("int4", "int8"), ("int8", "fp8")])
def test_a_cache_restores_its_own_format_and_no_other(tmp_path, format, other):
    np.save(tmp_path / "data.npy", DATA)
    data, cache = trtkit.DataFiles(tmp_path / "data.npy"), tmp_path / "m.cache"
    first = quantize(tmp_path, perceptron(), data, format=format, calib_cache=cache)
    assert quantize(tmp_path, perceptron(), None, format=format, calib_cache=cache).model == first.model
    with pytest.raises(trtkit.InputError, match=f"in {format.upper()}, not in {other.upper()}"):
        quantize(tmp_path, perceptron(), None, format=other, calib_cache=cache)
    assert (
        getattr(quantize(tmp_path, perceptron(), data, format=other, calib_cache=cache).result, other).source == "data"
    )


@pytest.mark.parametrize("format", [FP8, INT4])
def test_columns_that_were_quiet_in_the_samples_take_no_errors_of_the_others(format):
    seen = normal(300, 256) * np.where(np.arange(256) % 2, 1, 0.05)
    matrix = normal(1, 64, 256).clip(-3, 3) * format.largest / 3
    rounded = FeedbackRounder(np.cov(seen.T)[None, None], 256, format).round(matrix)
    ours, nearest = (np.linalg.norm(matrix - each.astype(np.float32)) for each in (rounded, format.round(matrix)))
    assert ours < 1.15 * nearest


@pytest.mark.parametrize(
    "activation", ["Relu (x)", "Clip (x, low, high)", "LeakyRelu (x)", "MaxPool <kernel_shape = [2, 2]> (x)"]
)
def test_the_simulation_keeps_the_activation_before_an_fp8_pair(tmp_path, activation):
    text = f"""(float[N, 32, 4, 4] x) => (float[N, 32, H, W] y) {{
        a = {activation}  b = Conv (a, w)  c = Relu (b)  y = Conv (c, w)
    }}"""
    proto, data = models.model(text, w=weight(32, 32, 1, 1), low=0.0, high=1.0), normal(16, 32, 4, 4)
    got = quantize(tmp_path, proto, data, format="fp8")
    (want,) = ReferenceEvaluator(got.model).run(None, {"x": data[:2]})
    assert models.error(simulated(got.model, {"x": data[:2]})["y"], want) < 1e-3 and got.result.accuracy.error < 0.1


@pytest.mark.parametrize("half", [{}, {"fp16": True}])
@pytest.mark.parametrize(("layer", "axis"), [("MatMul", 1), ("Gemm <transB = 1>", 0)])
def test_fp8_scales_are_fitted_to_each_channels_weights(tmp_path, layer, axis, half):
    """Each channel's weights lie on FP8's grid, though not on that of a power of two."""
    gains = np.expand_dims(1 + np.arange(64) % 32 / 32, 1 - axis)
    exact = (FP8.round(100 * normal(64, 64)).astype(np.float32) * gains / 1024).astype(np.float32)
    proto = models.model(f"(float[N, 64] x) => (float[N, 64] y) {{ y = {layer} (x, w) }}", w=exact)
    data, feed = normal(64, 64), {"x": FP8.round(normal(32, 64, seed=1)).astype(np.float32)}
    plain, got = (quantize(tmp_path, proto, data, format="fp8", method=method, **half) for method in ("max", "auto"))
    assert error(got, feed) < 0.002 < 0.02 < error(plain, feed)


def test_a_fitted_fp8_scale_is_one_that_half_precision_holds():
    matrix = normal(40, 64) * np.logspace(-8, 4, 40, dtype=np.float32)[:, None]
    start = power_of_two_above(np.abs(matrix).max(1) / FP8.largest).astype(np.float32)
    scales = fit_channels(matrix, start, np.ones(64, np.float32), FP8)
    moved = scales != start
    assert moved.sum() > 15 and np.array_equal(scales[moved].astype(np.float16), scales[moved])
    assert (scales >= start).all()


@pytest.mark.parametrize("spot", range(0, 200, 67))
def test_fp8_sees_the_peak_and_the_nan_of_any_sample(tmp_path, spot):
    data = correlated(200)
    data[spot, 0, 0] = 50
    assert quantize(tmp_path, perceptron(), data, validation=DATA + 1, format="fp8").ranges["x"] == 448 / 4
    data[spot, 0, 0] = np.nan
    with pytest.raises(trtkit.InputError, match="NaN"):
        quantize(tmp_path, perceptron(), data, validation=DATA + 1, format="fp8")


def attention(scores):
    text = f"""(float[N, 8, 16] x, bool[N, 8, 8] seen) => (float[N, 8, 16] y) {{
        q = MatMul (x, w)  k = Transpose <perm = [0, 2, 1]> (x)  {scores}  p = Softmax (s)  y = MatMul (p, x)
    }}"""
    data = [{"x": normal(16, 8, 16), "seen": normal(16, 8, 8, seed=1) > 0}]
    return models.model(text, w=weight(16, 16), half=0.5, low=-100.0, places=weight(8, 8)), data


@pytest.mark.parametrize(
    ("scores", "fused"),
    [
        ("raw = MatMul (q, k)  scaled = Mul (raw, half)  s = Add (scaled, places)", 1),
        ("raw = MatMul (q, k)  s = Where (seen, raw, low)", 0),
        ("raw = MatMul (q, k)  placed = Add (raw, places)  s = Add (placed, half)", 0),
    ],
)
def test_fp8_attention_takes_one_scale_and_one_add(tmp_path, scores, fused):
    assert quantize(tmp_path, *attention(scores), format="fp8").result.fp8.attention == fused


def test_fp8_passes_over_grouped_convolutions(tmp_path):
    text = "(float[N, 64, 4, 4] x) => (float[N, 64, 4, 4] y) { a = Conv <group = 2> (x, w0)  y = Conv (a, w1) }"
    proto = models.model(text, w0=weight(64, 32, 1, 1), w1=weight(64, 64, 1, 1))
    assert "grouped" in quantize(tmp_path, proto, normal(16, 64, 4, 4), format="fp8").result.fp8.float_nodes["a_node"]


@pytest.mark.parametrize("first", [False, True])
def test_the_scale_moves_only_for_8_6_and_one_cache_serves_both_forms(tmp_path, first):
    proto, data = attention("a = Mul (q, half)  b = Mul (k, half)  s = MatMul (a, b)")
    path, layers = models.save(proto, tmp_path / "model.onnx"), {"p_node": "int8"}
    precision = trtkit.Precision(int8=True, method="max", layer_precision=layers, calib_cache=tmp_path / "cache")
    steps = {}
    for portable, given in ((first, data), (not first, None)):
        done = trtkit.quantize(path, tmp_path / "q.onnx", precision=precision, data=given, portable=portable)
        assert ("attention scales" in done.rewrites) == portable
        graph = onnx.load(done.model).graph
        scales = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        steps[portable] = [scales[f"{name}/scale"] for name in ("qk" if portable else "ab")]
    np.testing.assert_allclose(steps[True], np.multiply(steps[False], 2))
