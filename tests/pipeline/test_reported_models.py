"""Kinds of model from the reports of TensorRT's users."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import trtkit
from tests.support import models
from tests.support.decoders import SHAPES, decoder, steps
from tests.support.lowering import assert_same_answers, build, with_domain
from tests.support.models import normal, weight
from trtkit.core.shapes import TensorSpec, resolve_profiles
from trtkit.data.batching import open_data

pytestmark = pytest.mark.usefixtures("workdir")
FP16, INT8 = trtkit.Precision(fp16=True), trtkit.Precision(int8=True, method="max")


def quantize(proto, precision, **arguments):
    return trtkit.quantize(models.save(proto, "given.onnx"), "out.onnx", precision=precision, **arguments)


@pytest.mark.parametrize("between", ["c = Identity (q)", "c = Cast <to = 2> (q)"])
@pytest.mark.parametrize("zeros", [np.uint8([128] * 8), np.uint8([128, 127] * 4), np.int8([0] * 8)])
def test_uint8_around_128_becomes_the_same_in_int8(between, zeros):
    text = f"""(float[1, 4, 6, 6] x) => (float[1, 8, 6, 6] y, float[1, 4, 6, 6] again) {{
        q = QuantizeLinear (x, s, z)
        {between}
        d = DequantizeLinear (c, s, z)
        again = DequantizeLinear (c, s, z)
        w = DequantizeLinear <axis = 0> (stored, scales, zeros)
        y = Conv (d, w)
    }}"""
    stored = (np.arange(-127, 127, 8).reshape(8, 4, 1, 1) + zeros.reshape(8, 1, 1, 1)).astype(zeros.dtype)
    proto = models.model(text, 13, s=1 / 64, z=np.uint8(128), stored=stored, scales=np.full(8, 0.01), zeros=zeros)
    built = build(proto).model
    assert onnx.TensorProto.UINT8 not in {each.data_type for each in built.graph.initializer}
    assert_same_answers(proto, built, {"x": normal(1, 4, 6, 6) * 2}, 1e-6)  # some saturate, at both ends


@pytest.mark.parametrize("equation", ["BNC,BMC->BNM", "BnN,BmN->Bnm", "...aC,...BC"])
def test_an_einsum_with_capitals(equation):
    text = (
        f'(float[2, 3, 4] x, float[2, 5, 4] z) => (float[2, I, J] y) {{ y = Einsum <equation = "{equation}"> (x, z) }}'
    )
    feed = {"x": normal(2, 3, 4), "z": normal(2, 5, 4)}
    got = models.run(build(models.model(text)).model, feed)["y"]
    np.testing.assert_allclose(got, np.einsum(equation, *feed.values()), atol=1e-5)


def test_the_layers_after_an_stft_of_a_flat_signal_get_half_precision():
    text = """(float[1, 200] x) => (float[1, 8, 21, 2] y) {
        s = STFT <onesided = 1> (x, hop, window, frame)
        y = Conv (s, w)
    }"""
    proto = models.model(text, hop=np.int64(16), window=np.hanning(40), frame=np.int64(40), w=weight(8, 11, 1, 1))
    result = quantize(proto, FP16, data=[normal(4, 200)])
    assert list(result.fp32_nodes.values()) == ["STFT needs FP32"] and result.rewrites["flat STFT signals"] == 1
    assert_same_answers(proto, onnx.load("out.onnx"), {"x": normal(1, 200)}, 0.05)


def test_the_layers_after_a_plugin_of_no_declared_type_get_half_precision():
    text = """(float[1, 8, 6, 6] x) => (float[1, 8, 3, 3] y) {
        p = MaxPoolPlugin <kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0]> (x)
        r = Relu (p)
        size = Shape (r)
        ones = ConstantOfShape (size)
        a = Add (r, ones)
        y = Conv (a, w)
    }"""
    result = quantize(models.model(text, w=weight(8, 8, 1, 1)), FP16, data=[normal(4, 8, 6, 6)])
    assert result.fp32_nodes == {"p_node": "plugin"}


@pytest.mark.parametrize(
    ("domain", "opset", "numbers", "words"),
    [
        ("mmdeploy", 11, (0, 0, 0), ("bilinear", "zeros")),
        ("mmdeploy", 20, (1, 1, 1), ("nearest", "border")),
        ("mmcv", 13, (0, 2, 1), ("bilinear", "reflection")),
    ],
)
def test_mmdeploys_grid_sampler_needs_no_plugin(domain, opset, numbers, words):
    text = """(float[1, 8, 5, 5] x, float[1, 3, 4, 2] grid) => (float[1, 8, 3, 4] y) {
        s = %s, align_corners = %d> (x, grid)
        y = Conv (s, w)
    }"""
    node = f"{domain}.grid_sampler <interpolation_mode = {numbers[0]}, padding_mode = {numbers[1]}"
    proto = with_domain(models.model(text % (node, numbers[2]), opset, w=weight(8, 8, 1, 1)), domain)
    node = 'GridSample <mode = "{}", padding_mode = "{}"'.format(*words)
    standard = models.model(text % (node, numbers[2]), 16, w=weight(8, 8, 1, 1))
    assert_same_answers(standard, build(proto).model, {"x": normal(1, 8, 5, 5), "grid": normal(1, 3, 4, 2)})


@pytest.mark.parametrize(("op", "gates", "sides"), [("LSTM", 4, 2), ("GRU", 3, 1)])
def test_a_recurrent_layer_counts_in_the_share_and_is_named(op, gates, sides):
    text = f"""(float[N, 32, 10] x) => (float[10, {sides}, N, 16] y) {{
        c = Conv (x, k)
        t = Transpose <perm = [2, 0, 1]> (c)
        y = {op} <hidden_size = 16, direction = "{"bidirectional" if sides == 2 else "forward"}"> (t, w, r)
    }}"""
    weights = {"k": weight(32, 32, 1), "w": weight(sides, gates * 16, 32), "r": weight(sides, gates * 16, 16)}
    result = quantize(models.model(text, **weights), INT8, data=[normal(8, 32, 10)], check=trtkit.Check(max_error=1))
    assert result.int8.share == pytest.approx(weights["k"].size / sum(each.size for each in weights.values()))
    assert result.int8.layers == 1 and "recurrent" in result.int8.float_nodes["y_node"]


def test_random_lengths_are_those_of_the_layers_steps():
    text = """(float[N, 8, T] x, int64[N] n) => (float[S, 1, N, 4] y) {
        c = Conv <strides = [4]> (x, k)
        t = Transpose <perm = [2, 0, 1]> (c)
        lengths = Cast <to = 6> (n)
        y = GRU <hidden_size = 4> (t, w, r, , lengths)
    }"""
    proto = models.model(text, k=weight(8, 8, 4), w=weight(1, 12, 8), r=weight(1, 12, 4))
    result = quantize(proto, FP16, shapes=["x:1x8x8..1x8x80..1x8x160"])
    assert "n 10 to 20" in result.data and len(result.accuracy.shapes) == 2  # onnxruntime refuses a longer one


def test_an_input_that_is_named_a_length_gets_that_of_its_sequence():
    named = {"text": (-1, -1), "audio": (-1, 80, -1), "audio_len": (-1,), "text_lengths": (-1,), "max_len": (1,)}
    inputs = [TensorSpec(name, "int64", shape) for name, shape in named.items()]
    data = open_data(None, inputs, {"text": (1, 12), "audio": (1, 80, 300)}, None)
    for shapes, lengths in (({}, [300, 12]), ({"audio": (1, 80, 50)}, [50, 12])):
        feed = data.feed(shapes)
        assert [feed["audio_len"].item(), feed["text_lengths"].item()] == lengths and feed["max_len"].item() <= 1


@pytest.mark.parametrize("precision", [FP16, INT8])
@pytest.mark.parametrize("pasts", [[0, 6, 7] * 4, [0] * 12])
def test_an_empty_cache_is_valid_data(precision, pasts):
    result = quantize(decoder(), precision, data=list(steps(pasts)), shapes=SHAPES, check=trtkit.Check(gate=False))
    assert result.accuracy.error < 0.05 and "past_key:1x1x16x32" in result.accuracy.shapes[-1]
    assert trtkit.evaluate("out.onnx", reference="given.onnx", data=steps(pasts)).samples == 12


def test_with_no_data_a_cache_is_not_taken_for_a_picture():
    result = quantize(decoder(), FP16, shapes=[SHAPES[0], "past_*:1x1x0x32..1x1x16x32..1x1x32x32"])
    assert "pictures" not in result.data and result.accuracy.error < 0.01


def test_a_profile_for_prompts_has_an_empty_cache():
    shapes = ["input_ids:1x1..1x6..1x8", "input_ids:1x1", "past_*:1x1x0x32", SHAPES[1]]
    profiles = build(decoder(), shapes, list(steps([0, 6] * 4)), FP16).record.profiles
    assert [each["past_value"] for each in profiles] == ["1x1x0x32", "1x1x0x32..1x1x4x32..1x1x16x32"]


def test_feed_and_freeze_take_globs(cli):
    models.save(decoder(), "given.onnx")
    np.save("empty.npy", np.zeros((1, 1, 0, 32), np.float32))
    np.save("ids.npy", np.arange(6)[None])
    dump = ("dump-tensors", "given.onnx", "-o", "dump", "--runtime", "onnxruntime", "--data", "ids.npy")
    cli.ok(*dump, "--feed", "past_*:empty.npy")
    assert np.load(next(Path("dump").rglob("*present_value*.npy"))).shape == (1, 1, 6, 32)
    assert "'pats_*' names no input" in cli(*dump, "--feed", "pats_*:0").err
    assert len(build(decoder(), [SHAPES[0], "past_*:1x1x2x32"], freeze={"past_*": 0}).model.graph.input) == 1


def test_an_inputs_own_shape_goes_before_a_globs_and_all_cannot_be_empty():
    inputs = [TensorSpec(name, "float32", (1, -1)) for name in ("a0", "a1", "b")]
    (profile,) = resolve_profiles(inputs, ["a1:1x2", "*:1x3", "a*:1x4"])
    assert [ranges.opt[1] for ranges in profile.values()] == [4, 2, 3]
    with pytest.raises(trtkit.InputError, match="is empty"):
        resolve_profiles(inputs, ["*:1x0"])
