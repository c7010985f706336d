import numpy as np
import pytest

from tests.support import models
from tests.support.lowering import integers, with_domain
from trtkit.graph.load import load_model
from trtkit.graph.sizes import inputs_that_size

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture
def refused(cli):
    def run(proto, *arguments):
        result = cli("build", models.save(proto, "given.onnx"), "--fp16", *arguments)
        for noise in ("Assertion", "CUDA", ".cpp", "Error Code", "Calibrating", "Measuring", "Checking", "Building"):
            assert noise not in result.err
        return result

    return run


def test_nms_needs_the_other_tensorrt(refused):
    text = "(float[1, 9, 4] a, float[1, 2, 9] b) => (int64[N, 3] y) { y = NonMaxSuppression (a, b, most) }"
    result = refused(models.model(text, most=integers(5)))
    assert result.code == 4
    assert "TensorRT-RTX" in result.err and "'y_node' (NonMaxSuppression)" in result.err
    assert "pip install tensorrt`" in result.err


def test_every_node_is_named_though_the_parser_names_none_or_stops_at_the_first(refused):
    text = """(float[4, 2] x) => (float[4, 2] y, int64[2, N] found) {
        kept = ScatterElements (x, places, x)
        first = ScatterElements <reduction = "add"> (kept, places, x)
        y = ScatterElements <reduction = "add"> (first, places, x)
        found = NonZero (x)
    }"""
    result = refused(models.model(text, 18, places=np.zeros((4, 2), np.int64)))
    assert result.code == 4
    assert "'first_node', 'y_node' (ScatterElements, reduction=add)" in result.err
    assert "'found_node' (NonZero)" in result.err
    assert "kept_node" not in result.err and "plugin" not in result.err


def test_what_no_tensorrt_has_is_bad_input(refused):
    text = """(float[70, 70] x) => (float d, float[4000] v) {
        d = Det (x)  flat = Reshape (x, all)  v, i = TopK (flat, k)
    }"""
    result = refused(models.model(text, all=integers(-1), k=integers(4000)))
    assert result.code == 2
    assert "'d_node' (Det)" in result.err and "'v_node' (TopK): it keeps 4000 values" in result.err
    assert "plugin" not in result.err


def test_a_fused_operator_that_is_not_rewritten_is_put_down_to_onnxruntime(refused):
    proto = models.model("(float[3, 3] x) => (float[3, 3] y) { y = com.microsoft.Inverse (x) }")
    result = refused(with_domain(proto))
    assert result.code == 2
    assert "'y_node' (Inverse): onnxruntime's optimizer made it" in result.err and "plugin" not in result.err


def test_a_form_of_a_fused_operator_that_the_parser_rejects_is_put_down_to_onnxruntime(refused):
    text = """(float[1, 3, 8] x) => (float[1, 3, 8] y) {
        y = com.microsoft.Attention <num_heads = 2, do_rotary = 1> (x, w, b)
    }"""
    result = refused(with_domain(models.model(text, w=models.weight(8, 24), b=models.weight(24))))
    assert result.code == 2 and "from before onnxruntime's optimizer" in result.err and "--shape" not in result.err


def test_an_antialiased_resize_whose_scale_varies(refused):
    text = """(float[1, 1, H, W] x) => (float[1, 1, A, B] y) {
        y = Resize <mode = "linear", antialias = 1, axes = [2, 3], keep_aspect_ratio_policy = "not_larger"> (x, , , s)
    }"""
    result = refused(models.model(text, 18, s=integers(4, 4)), "--shape", "1x1x8x8..1x1x9x9..1x1x16x16")
    assert result.code == 2 and "give --shape one height and width" in result.err and "&&" not in result.err


def test_an_integer_input_that_sets_a_size_needs_a_value(refused):
    result = refused(
        models.model("(float[1, 1, 4, 4] x, int64[4] s) => (float[A, B, C, D] y) { y = Resize (x, , , s) }")
    )
    assert result.code == 2 and "--freeze s:VALUE" in result.err


def test_a_fed_pair_of_scales_is_named_with_its_value(refused):
    text = """(float[1, 1, 4, 4] x, float[1, 2] pair) => (float[1, 1, H, W] y) {
        flat = Squeeze (pair)  scales = Concat <axis = 0> (ones, flat)  y = Resize (x, , scales)
    }"""
    result = refused(models.model(text, ones=np.ones(2)), "--feed", "pair:0.5,2")
    assert result.code == 2 and "--freeze pair:0.5,2" in result.err


def scaled_by_an_input():
    return models.model(
        """(float[1, 2, 8, 8] x, float[1] ratio) => (float[1, 2, H, W] y) {
            scales = Concat <axis = 0> (ones, ratio, ratio)  y = Resize <mode = "linear"> (x, , scales)
        }""",
        ones=np.ones(2),
    )


def test_a_float_input_that_sets_a_size_is_named_with_its_value(refused):
    np.savez("data.npz", x=models.normal(1, 2, 8, 8), ratio=np.float32([0.5]))
    result = refused(scaled_by_an_input(), "--data", "data.npz")
    assert result.code == 2 and "--freeze ratio:0.5" in result.err and "plugin" not in result.err


def test_a_float_input_that_only_scales_a_computed_length_is_not_taken_for_a_size(tmp_path):
    proto = models.model(
        """(float[1, 8] durations, float[1] speed) => (int64[N] steps) {
            scaled = Div (durations, speed)  total = ReduceSum <keepdims = 0> (scaled)  count = Cast <to = 7> (total)
            steps = Range (zero, count, one)
        }""",
        zero=np.int64(0),
        one=np.int64(1),
    )
    assert inputs_that_size(load_model(models.save(proto, tmp_path / "speech.onnx"))) == {}
