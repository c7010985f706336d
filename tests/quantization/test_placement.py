import numpy as np
import onnx
import pytest

import trtkit
from tests.support import models
from tests.support.models import normal, weight
from tests.support.quantizing import error_on, quantize

PICTURES = normal(12, 3, 16, 16)


def producers(model, node_name):
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    return [makers.get(name) for node in model.graph.node if node.name == node_name for name in node.input]


def test_a_residual_network_is_quantized_where_tensorrt_fuses(tmp_path):
    got = quantize(tmp_path, models.cnn(), PICTURES, validation=PICTURES, method="max")
    assert set(got.ranges) == {"input", "pooled", "relu1", "relu2"}
    assert producers(got.model, "conv1_node") == ["DequantizeLinear", "DequantizeLinear", None]
    assert producers(got.model, "sum_node") == ["Conv", "DequantizeLinear"]
    assert list(got.result.int8.float_nodes) == ["logits_node"]
    convolutions = [node for node in got.model.graph.node if node.op_type == "Conv"]
    assert [onnx.helper.get_node_attr_value(node, "kernel_shape") for node in convolutions] == [[3, 3]] * 3
    assert sorted(scale.size for scale in got.scales) == [1, 1, 1, 1, 32, 32, 32]
    assert 1e-4 < error_on(got, {"input": PICTURES}) < 0.02
    assert got.result.accuracy.error == pytest.approx(error_on(got, {"input": PICTURES}), rel=0.02)


def test_nothing_goes_inside_silu_and_a_concat_shares_its_scale(tmp_path, caplog):
    text = """(float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y) {
        a = Conv (x, w0)  gate = Sigmoid (a)  silu = Mul (a, gate)
        b = Conv (silu, w1)
        both = Concat <axis = 1> (silu, b)
        y = Conv (both, w2)
    }"""
    proto = models.model(text, w0=weight(8, 8, 1, 1), w1=9 * weight(8, 8, 1, 1, seed=1), w2=weight(8, 16, 1, 1))
    ranges = quantize(tmp_path, proto, normal(8, 8, 8, 8), method="max").ranges
    assert set(ranges) == {"x", "silu", "both"}
    assert ranges["silu"] == ranges["both"]
    quantize(tmp_path, proto, normal(8, 8, 8, 8), method="max", tensor_ranges={"silu": 1})
    assert "share the largest of their ranges" in caplog.text


def test_an_add_after_an_activation_reads_both_sides_in_int8(tmp_path):
    text = """(float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y) {
        a = Conv (x, w0)  gate = Sigmoid (a)  silu = Mul (a, gate)
        sum = Add (x, silu)
        y = Conv (sum, w1)
    }"""
    proto, data = models.model(text, w0=weight(8, 8, 1, 1), w1=weight(8, 8, 1, 1, seed=1)), normal(8, 8, 8, 8)
    assert producers(quantize(tmp_path, proto, data, method="max").model, "sum_node") == ["DequantizeLinear"] * 2
    # The ranges that were enough for trtkit 0.1 still are.
    given = quantize(tmp_path, proto, None, tensor_ranges={"x": 4, "sum": 6})
    assert (given.result.int8.source, set(given.ranges)) == ("given ranges", {"x", "sum"})


def test_a_map_that_is_also_upsampled_is_quantized_once(tmp_path):
    text = """(float[N, 8, 4, 4] x) => (float[N, 8, 8, 8] y, float[N, 8, 4, 4] z) {
        a = Conv (x, w0)  small = Relu (a)
        large = Resize (small, "", scales)
        y = Conv (large, w1)  z = Conv (small, w1)
    }"""
    proto = models.model(text, w0=weight(8, 8, 1, 1), w1=weight(8, 8, 1, 1, seed=1), scales=[1.0, 1, 2, 2])
    got = quantize(tmp_path, proto, normal(8, 8, 4, 4), method="max")
    assert [node.op_type for node in got.model.graph.node if "small" in node.input] == ["QuantizeLinear"]


def excited(pool="GlobalAveragePool (active)", scaled="Mul (active, gate)", last="Conv (scaled, w1)"):
    text = f"""(float[N, 16, 16, 16] x) => (float[N, 16, 16, 16] y) {{
        wide = Conv (x, w1)  spread = Conv <group = 16, pads = [1, 1, 1, 1]> (wide, w0)  active = Relu (spread)
        mean = {pool}  squeezed = Conv (mean, w1)  excited = Conv (squeezed, w1)  gate = Sigmoid (excited)
        scaled = {scaled}  y = {last}
    }}"""
    return models.model(text, w0=weight(16, 1, 3, 3), w1=weight(16, 16, 1, 1))


@pytest.mark.parametrize(
    "spelling", [{}, {"pool": "ReduceMean <axes = [-1, -2]> (active)", "scaled": "Mul (gate, active)"}]
)
def test_squeeze_excitation_keeps_its_feature_map_in_int8(tmp_path, spelling):
    data = normal(8, 16, 16, 16)
    got = quantize(tmp_path, excited(**spelling), data, method="max")
    assert set(got.ranges) == {"x", "wide", "active", "mean", "gate", "scaled"}
    assert producers(got.model, "scaled_node") == ["DequantizeLinear"] * 2 and error_on(got, {"x": data}) < 0.05
    in_float = quantize(tmp_path, excited(**spelling), data, method="max", keep_float=["spread_node"])
    assert set(in_float.ranges) == {"x", "scaled"}


@pytest.mark.parametrize("near_miss", [{"pool": "GlobalAveragePool (x)"}, {"last": "Neg (scaled)"}])
def test_a_scaling_that_would_not_stay_in_int8_is_left_in_float(tmp_path, near_miss):
    assert "gate" not in quantize(tmp_path, excited(**near_miss), normal(8, 16, 16, 16), method="max").ranges


def test_keep_float_leaves_a_layer_exact(tmp_path):
    got = quantize(tmp_path, models.cnn(), PICTURES, keep_float=["conv*"])
    assert producers(got.model, "conv1_node") == ["MaxPool", None, None]
    assert got.result.int8.float_nodes["conv2_node"] == "--keep-float"
    with pytest.raises(trtkit.InputError, match="conv1_node"):
        quantize(tmp_path, models.cnn(), PICTURES, keep_float=["conv1_nod"])


def test_a_detectors_decoding_tail_stays_float(tmp_path):
    text = """(float[N, 16, 8, 8] x) => (float[N, 12, 64] y) {
        raw_boxes = Conv (x, w0)  unit = Sigmoid (raw_boxes)  boxes = Mul (unit, size)
        raw_scores = Conv (x, w1)  scores = Sigmoid (raw_scores)
        both = Concat <axis = 1> (boxes, scores)
        y = Reshape (both, shape)
    }"""
    proto = models.model(text, w0=weight(4, 16, 1, 1), w1=weight(8, 16, 1, 1), size=640.0, shape=[0, 12, 64])
    data = normal(8, 16, 8, 8)
    got = quantize(tmp_path, proto, data)
    assert {name.removesuffix("/rescaled") for name in got.ranges} == {"x"}
    ours, theirs = (models.run(model, {"x": data})["y"] for model in (got.model, proto))
    assert models.error(ours[:, 4:], theirs[:, 4:]) < 0.02
    assert got.result.accuracy.agreement_kind == "boxes"


def test_a_transformers_residual_stream_is_not_quantized(tmp_path):
    text = """(float[N, 16, 64] x) => (float[N, 16, 64] y) {
        stream = Add (x, offset)
        normed = LayerNormalization (stream, gain, zero)
        up = MatMul (normed, w0)  active = Relu (up)  down = MatMul (active, w1)
        sum = Add (stream, down)
        y = Sub (sum, offset)
    }"""
    offset = np.where(np.arange(64) == 5, 300.0, 0)
    gain = np.where(offset, 1.0, 30)
    proto = models.model(
        text, offset=offset, gain=gain, zero=np.zeros(64), w0=weight(64, 64), w1=weight(64, 64, seed=1)
    )
    got = quantize(tmp_path, proto, normal(24, 16, 64))
    assert {name.removesuffix("/rescaled") for name in got.ranges} == {"normed", "active"}
    assert error_on(got, {"x": normal(8, 16, 64, seed=1)}) < 0.03


def test_a_shared_weight_gets_the_right_axis_for_each_reader(tmp_path):
    text = """(float[N, 16] x) => (float[N, 16] a, float[N, 16] b) {
        a = MatMul (x, w)  b = Gemm <transB = 1> (x, w)
    }"""
    got = quantize(tmp_path, models.model(text, w=weight(16, 16) * np.logspace(0, 1, 16)), normal(64, 16), method="max")
    pairs = [node for node in got.model.graph.node if node.op_type == "QuantizeLinear" and node.attribute]
    assert [node.attribute[0].i for node in pairs] == [1, 0]
    assert error_on(got, {"x": normal(64, 16)}) < 0.02


def test_new_names_avoid_those_of_inner_scopes(tmp_path):
    text = """(float[1, 8, 4, 4] x, bool go) => (float[1, 8, 4, 4] y) {
        c = Conv (x, w)
        y = If (go) <then_branch = a () => (float[1, 8, 4, 4] r) { r = Relu (c) },
                     else_branch = b () => (float[1, 8, 4, 4] n) { n = Conv (c, w) }>
    }"""
    proto = models.model(text, w=weight(8, 8, 1, 1))
    branch = proto.graph.node[1].attribute[0].g
    branch.node[0].output[0] = branch.output[0].name = "x/scale"
    feeds = [{"x": normal(1, 8, 4, 4, seed=seed), "go": np.array(seed % 2 == 0)} for seed in range(4)]
    got = quantize(tmp_path, proto, feeds, method="max")
    assert list(got.result.int8.float_nodes.values()) == ["it is inside a branch or a loop"]
    assert max(error_on(got, feed) for feed in feeds) < 0.03


def test_a_transposed_convolution_has_its_scales_on_axis_1(tmp_path):
    text = "(float[N, 8, 4, 4] x) => (float[N, 24, 8, 8] y) { y = ConvTranspose <strides = [2, 2]> (x, w) }"
    got = quantize(tmp_path, models.model(text, w=weight(8, 24, 2, 2)), normal(8, 8, 4, 4))
    assert sorted(scale.size for scale in got.scales) == [1, 24]
    assert error_on(got, {"x": normal(8, 8, 4, 4)}) < 0.02


def test_dead_channels_get_positive_scales_and_build(tmp_path):
    text = """(float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {
        a = Conv (x, w0, low)  never = Relu (a)  b = Conv (never, w0)
        c = Conv (x, w1)  y = Add (b, c)
    }"""
    alive = np.arange(8)[:, None, None, None] > 0
    proto = models.model(text, w0=weight(8, 8, 1, 1), low=np.full(8, -1e3), w1=weight(8, 8, 1, 1, seed=1) * alive)
    data = normal(8, 8, 8, 8)
    got = quantize(tmp_path, proto, data, fp16=True)
    assert all((scale > 0).all() for scale in got.scales)
    built = trtkit.build(got.source, precision=trtkit.Precision(int8=True, fp16=True), data=data)
    assert built.record.accuracy.error < 0.03 and not built.record.accuracy.collapsed


def test_a_quantized_model_is_not_quantized_again(tmp_path, caplog):
    once = quantize(tmp_path, models.cnn(), PICTURES, method="max")
    twice = quantize(tmp_path, once.model, 2 * PICTURES)
    assert twice.ranges == once.ranges
    assert "already has Q/DQ" in caplog.text


@pytest.mark.parametrize(
    ("body", "weights", "cause"),
    [
        ("q = QuantizeLinear (x, s, z)  y = DequantizeLinear (q, s, z)", {"z": np.uint8(100)}, "UINT8"),
        ("q = QuantizeLinear (x, s, z)  y = DequantizeLinear (q, s, z)", {"z": np.int8(3)}, "zero point"),
    ],
)
def test_a_form_that_tensorrt_cannot_use_is_explained(tmp_path, body, weights, cause):
    path = tmp_path / "m.onnx"
    onnx.save(models.model(f"(float[4] x) => (float[4] y) {{ {body} }}", s=0.1, **weights), path)
    with pytest.raises(trtkit.InputError, match=cause):
        trtkit.build(path)
