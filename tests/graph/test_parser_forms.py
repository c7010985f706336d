"""What `quantize` writes holds nothing that a parser of TensorRT 10 misreads or refuses, and computes the same."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtkit
from tests.support import models
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import tensors
from trtkit.graph.load import load_model
from trtkit.graph.origins import origins_of
from trtkit.graph.parser_forms import for_every_parser

HALF, BF16 = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
X = models.normal(2, 16, 4, 4)
WEIGHTS = {
    "w": models.weight(16, 16, 1, 1),
    "grid": models.normal(2, 3, 5, 2) * 0.6,
    "axes": [1],
    "gain": np.linspace(0.5, 2, 16),
    "matrix": models.weight(16, 256),
    "steps": [4, 8, 16],
    "where": [[1]],
    "update": models.normal(1, 16, 4, 4),
    **{f"{kind}{gates}": models.weight(1, gates * 16, 16) * 4 for kind in "WR" for gates in (1, 3, 4)},
}
RECURRENT = "s = Reshape (a, steps)  y = {} <hidden_size = 16> (s, W{gates}, R{gates})"
# The opset, and what follows the convolution that gives `a`.
SWEEP = {
    **{
        f"GridSample {mode}": (opset, f'y = GridSample <mode = "{mode}"> (a, grid)')
        for opset, mode in [(16, "bilinear"), (16, "bicubic"), (20, "linear"), (20, "cubic"), (20, "nearest")]
    },
    "ReduceLogSumExp 13": (13, "y = ReduceLogSumExp <axes = [1]> (a)"),
    "ReduceLogSumExp 18": (18, "y = ReduceLogSumExp <keepdims = 0> (a, axes)"),
    "Gemm": (17, "f = Flatten (a)  y = Gemm <transB = 1, alpha = 0.5, beta = 3.0> (f, matrix, gain)"),
    "Gemm without bias": (17, "f = Flatten (a)  y = Gemm <transB = 1, alpha = 0.5> (f, matrix)"),
    "LSTM": (17, RECURRENT.format("LSTM", gates=4)),
    "GRU": (17, RECURRENT.format("GRU", gates=3)),
    "RNN": (17, RECURRENT.format("RNN", gates=1)),
    "IsInf": (20, "i = IsInf <detect_negative = 0> (a)  y = Where (i, x, a)"),
    "Mean": (17, "y = Mean (a, x, a)"),
    "InstanceNormalization": (17, "y = InstanceNormalization (a, gain, gain)"),
    "GroupNormalization 21": (21, "y = GroupNormalization <num_groups = 4> (a, gain, gain)"),
    "ScatterND": (18, 'y = ScatterND <reduction = "none"> (a, where, update)'),
}


def after_a_convolution(opset, text):
    used = {name: array for name, array in WEIGHTS.items() if name == "w" or f" {name}" in text}
    proto = models.model(f"(float[2, 16, 4, 4] x) => (y) {{ a = Conv (x, w)  {text} }}", opset, **used)
    proto.ir_version = 10
    return onnx.shape_inference.infer_shapes(proto)


def faults(proto):
    """The nodes that onnxOpImporters.cpp of onnx-tensorrt 10.2 gets wrong in a strongly typed network."""
    graph = onnx.shape_inference.infer_shapes(proto).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    for node in graph.node:
        given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        kind, inputs = types.get(node.input[0]), len([name for name in node.input[5:] if name])
        half = kind in (HALF, BF16)
        wrong = {
            "GridSample": given.get("mode") in (b"linear", b"cubic"),
            "ReduceLogSumExp": len(node.input) > 1 or kind == HALF,
            "Gemm": half and (given.get("alpha", 1), given.get("beta", 1)) != (1, 1),
            "LSTM": half and inputs < 2,
            "GRU": kind == BF16 or (half and not inputs),
            "RNN": half and not inputs,
            "IsInf": half and 0 in given.values(),
            "Mean": half,
            "InstanceNormalization": kind == BF16,
            "GroupNormalization": proto.opset_import[0].version >= 21,
            "ScatterND": "reduction" in given,
        }
        if wrong.get(node.op_type):
            yield node.op_type


@pytest.mark.parametrize("kinds", ["fp16", "bf16", "int8 fp16"])
@pytest.mark.parametrize("case", SWEEP)
def test_the_sweep(tmp_path, case, kinds):
    proto, written = after_a_convolution(*SWEEP[case]), tmp_path / "written.onnx"
    settings = dict.fromkeys(kinds.split(), True) | ({"method": "max"} if "int8" in kinds else {})
    source = models.save(proto, tmp_path / "model.onnx")

    trtkit.quantize(source, written, precision=trtkit.Precision(**settings), data=[X])

    onnx.checker.check_model(written, full_check=True)
    assert not list(faults(onnx.load(written)))
    got = OnnxRunner(load_model(written)).run({"x": X})["y"]
    assert models.error(got, models.run(proto, {"x": X})["y"]) < (0.004 if kinds == "fp16" else 0.05)
    if kinds != "fp16":  # which is parsed as part of "int8 fp16"
        options = trtkit.BuilderOptions(backend="rtx", target_gpus="8.9", optimization_level=0, measure_latency=False)
        assert trtkit.build(written, options=options).engine.exists()


def rewritten(tmp_path, proto):
    model = load_model(models.save(proto, tmp_path / "model.onnx"))
    before, result = ir.to_proto(model), for_every_parser(model)
    assert ir.to_proto(model) == before
    assert tensors(model).keys() <= tensors(result).keys()
    names = {node.name for node in model.graph.all_nodes()}
    assert {name for node in result.graph.all_nodes() for name in origins_of(result).of_node(node.name)} == names
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    return result


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_cubic_sampling_agrees_with_onnxruntime(tmp_path, padding, corners):
    text = f"""(float[N, 3, H, W] x, float[N, 9, 9, 2] grid) => (float[N, 3, 9, 9] y) {{
        y = GridSample <mode = "cubic", padding_mode = "{padding}", align_corners = {corners}> (x, grid) }}"""
    proto = models.model(text, 20)
    result = rewritten(tmp_path, proto)
    # Beyond the picture, libraries differ on whether a border is applied to the point or to each of its pixels.
    grid = np.clip(models.normal(2, 9, 9, 2), *((-0.8, 0.8) if padding == "border" else (-2, 2)))
    feed = {"x": models.normal(2, 3, 5, 7), "grid": grid}
    np.testing.assert_allclose(OnnxRunner(result).run(feed)["y"], models.run(proto, feed)["y"], atol=1e-4)


def test_log_sum_exp_survives_large_and_infinite_values_inside_a_branch(tmp_path):
    text = """(float[3, 2] x, bool c) => (float[3] y) { y = If (c) <
        then_branch = g1 () => (float[3] a) { a = ReduceLogSumExp <keepdims = 0> (x, axes) },
        else_branch = g2 () => (float[3] b) { b = ReduceMax <keepdims = 0> (x, axes) }> }"""
    result = rewritten(tmp_path, models.model(text, 18, axes=[1]))
    assert "ReduceLogSumExp" not in {node.op_type for node in result.graph.all_nodes()}
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [-np.inf, 2]])
    got = OnnxRunner(result).run({"x": x, "c": np.array(True)})["y"]
    np.testing.assert_allclose(got, [1000 + np.log(2), -np.inf, 2], rtol=1e-6)


def test_a_model_that_was_exported_in_half_precision(tmp_path):
    text = """(float16[4, 4] x) => (float16[4, 4] y, float16[4, 4] m) {
        m = Mean (x, x, w)  y = Gemm <alpha = 2.0, beta = 0.5> (m, w, x) }"""
    proto = models.model(text, w=np.eye(4, dtype=np.float16))
    assert set(faults(proto)) == {"Mean", "Gemm"}
    result, x = rewritten(tmp_path, proto), models.normal(4, 4).astype(np.float16)
    assert not list(faults(ir.to_proto(result)))
    assert models.error(OnnxRunner(result).run({"x": x})["y"], (2 * x + np.eye(4)) * 2 / 3 + x / 2) < 0.002


def test_an_ordinary_model_is_not_copied(tmp_path):
    model = load_model(models.save(models.cnn(), tmp_path / "model.onnx"))
    assert for_every_parser(model) is model


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("shifted", ["s = Mul (x, factors)", "m = Mul (x, factors)  s = Add (m, step)"])
def test_a_mul_by_channel_before_a_q_has_its_factors_computed(tmp_path, shifted, sign):
    text = f"""(float[2, 16, 4, 4] x) => (float[2, 16, 4, 4] y) {{
        {shifted}  q = QuantizeLinear (s, step)  y = DequantizeLinear (q, step)
    }}"""
    proto = models.model(text, factors=sign * abs(WEIGHTS["gain"]).reshape(16, 1, 1), step=0.1)
    result = rewritten(tmp_path, proto)
    assert result.graph[1].inputs[1].producer() is result.graph[0] and for_every_parser(result) is result
    np.testing.assert_array_equal(*(models.run(each, {"x": X})["y"] for each in (ir.to_proto(result), proto)))
