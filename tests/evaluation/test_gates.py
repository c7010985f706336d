import numpy as np
import pytest

import trtkit
from tests.evaluation import prepared
from tests.support import models
from tests.support.models import normal
from tests.support.quantizing import quantize, uneven_depthwise

DATA = normal(48, 16, 8, 8)


def judge(got, want, mask=None):
    feed = {"x": np.zeros((len(want), 3, 8, 8))} if mask is None else {"mask": mask}
    evaluator = prepared.evaluator(feed, [{"y": want}], mask=None if mask is None else "mask")
    return prepared.outcome(evaluator, {"y": got}).accuracy


def head():
    """Boxes from 0 to 640 beside scores from 0 to 1, as YOLOv8 gives them."""
    output = np.random.default_rng(0).random((4, 7, 100))
    output[:, :4] *= np.array([640, 640, 60, 60])[:, None]
    return output


def test_lost_scores_are_a_collapse_though_the_whole_tensor_looks_fine():
    got = head()
    got[:, 4:] = 0
    accuracy = judge(got, head())
    assert accuracy.error < 0.01 and accuracy.collapsed
    assert (accuracy.outputs[0].lost_channels, accuracy.agreement, accuracy.agreement_kind) == (3, 0, "boxes")
    assert judge(head() * np.array([1, 1, 0.95, 0.95, 0.9, 0.9, 0.9])[:, None], head()).agreement == 1


def test_a_nan_fails_only_where_the_reference_has_none():
    want = normal(4, 3, 5, 5)
    got = want.copy()
    got[0, 0, 0, 0] = np.nan
    assert judge(got, want).error == np.inf and judge(got, want).collapsed
    assert judge(got, got).error == 0


def test_padding_positions_can_be_masked_out():
    want, mask = normal(2, 6, 4), np.arange(6) < np.array([[3], [5]])
    got = np.where(mask[..., None], want, 9)
    assert judge(got, want, mask).error == 0 < judge(got, want).error


def test_top_1_agreement():
    want = np.eye(10)
    assert judge(want[[0, 1, 2, 3, 4, 5, 6, 0, 0, 0]], want).agreement == 0.7


def test_samples_that_judge_the_gate_play_no_part_in_calibration(tmp_path):
    data = np.ones((12, 16, 8, 8), np.float32) * np.arange(1, 13, dtype=np.float32)[:, None, None, None]
    fitted = {
        round(
            quantize(tmp_path, uneven_depthwise(), np.roll(data, shift, 0), {"max_error": 9}, method="max").ranges["x"]
        )
        for shift in range(12)
    }
    assert 12 in fitted and len(fitted) > 1


@pytest.mark.parametrize("gate", [("--max-error", "1e-9"), ("--max-error", "0.05", "--min-int8-share", "0.99")])
def test_a_gate_that_cannot_hold_is_exit_3_and_keeps_the_old_engine(cli, tmp_path, gate):
    path = models.save(uneven_depthwise(), tmp_path / "m.onnx")
    np.save(tmp_path / "data.npy", DATA)
    old = trtkit.build(path).engine.read_bytes()
    done = cli("build", path, "--int8", "--method", "max", "--data", tmp_path / "data.npy", *gate, "--json")
    assert done.code == 3 and "depthwise_node" in done.json["error"]
    assert done.json["result"]["accuracy"]["error"] > 0.05
    assert (tmp_path / "m.trt").read_bytes() == old


def test_a_gate_does_not_compare_a_quantized_model_with_itself(tmp_path):
    quantized = quantize(tmp_path, uneven_depthwise(), DATA, method="max").model
    with pytest.raises(trtkit.InputError, match="already quantized"):
        quantize(tmp_path, quantized, DATA, {"max_error": 0.01})


def test_the_timing_only_label_outlives_a_second_pass(tmp_path):
    noisy = quantize(tmp_path, uneven_depthwise(), trtkit.RandomData()).model
    assert quantize(tmp_path, noisy, DATA, fp16=True).result.timing_only


def test_an_agreement_gate_mends_a_classifier(tmp_path):
    proto = uneven_depthwise()
    tail = models.model("(float[N, 16, 8, 8] y) => (float[N, 1024] logits) { logits = Flatten (y) }")
    proto.graph.node.extend(tail.graph.node)
    proto.graph.output[0].CopyFrom(tail.graph.output[0])
    got = quantize(tmp_path, proto, DATA, {"min_agreement": 0.8}, method="max")
    assert list(got.result.int8.float_nodes) == ["depthwise_node"] and got.result.accuracy.agreement >= 0.8


@pytest.mark.parametrize(
    ("data", "check", "cause"),
    [
        (trtkit.RandomData(), {"max_error": 1}, "random data"),
        (DATA, {"min_agreement": 0.5}, "class scores"),
        (DATA[:1], {"max_error": 1}, "more data"),
    ],
)
def test_a_gate_that_does_not_apply_is_bad_usage(tmp_path, data, check, cause):
    with pytest.raises(trtkit.InputError, match=cause):
        quantize(tmp_path, uneven_depthwise(), data, check, method="max")


def test_a_channel_that_seldom_fires_is_lost_only_if_it_matters():
    want = np.maximum(normal(4, 8, 6, 6), 0)
    want[:, 0] = 0
    got = want.copy()
    for size, lost in ((0.01, 0), (5, 1)):
        want[0, 0, 0, 0] = size
        assert judge(got, want).outputs[0].lost_channels == lost


def test_probabilities_for_each_token_are_not_boxes():
    scores = np.exp(4 * normal(4, 40, 200))
    scores /= scores.sum(2, keepdims=True)
    accuracy = judge(1.05 * scores, scores)
    assert accuracy.agreement is None and not accuracy.collapsed
    normalized = head() / np.array([640, 640, 640, 640, 1, 1, 1])[:, None]
    assert judge(normalized, normalized).agreement_kind == "boxes"


def test_agreement_is_judged_on_the_scores_and_not_on_a_regression_before_them():
    want = {"offsets": normal(10, 4), "prob": np.eye(10)}
    got = {**want, "prob": want["prob"][[1, *range(1, 10)]]}
    assert prepared.outcome(prepared.evaluator({"x": normal(10, 1)}, [want]), got).accuracy.agreement == 0.9


@pytest.mark.parametrize(
    ("output", "tail", "compared"),
    [
        ("int64[K, 3]", "y = NonMaxSuppression (boxes, scores, k, half, half)", {"boxes", "scores"}),
        ("int64[1, 1, 64]", "y = ArgMax <axis = 1> (scores)", {"scores"}),
        (
            "float[1, 64, 4]",
            "best = ReduceMax <axes = [1], keepdims = 0> (scores)  top, order = TopK (best, k)"
            " flat = Reshape (order, k)  y = Gather <axis = 1> (boxes, flat)",
            {"boxes", "scores"},
        ),
    ],
)
def test_a_final_choice_is_judged_by_what_goes_into_it(tmp_path, output, tail, compared):
    text = f"""(float[1, 16, 8, 8] x) => ({output} y) {{
        raw = Conv (x, w0)  boxes = Reshape (raw, rows)
        logits = Conv (x, w1)  unit = Sigmoid (logits)  scores = Reshape (unit, columns)
        {tail}
    }}"""
    weights = {"w0": models.weight(4, 16, 1, 1), "w1": models.weight(8, 16, 1, 1)}
    proto = models.model(text, rows=[1, 64, 4], columns=[1, 8, 64], k=[64], half=[0.5], **weights)
    result = quantize(tmp_path, proto, DATA, {"max_error": 0.03}).result
    assert {each.name for each in result.accuracy.outputs} == compared
    assert result.int8.layers == len(compared) and result.accuracy.error > 1e-3


def test_boxes_that_go_into_a_final_choice_are_not_class_scores(tmp_path):
    text = """(float[1, 16, 8, 8] x) => (float[8, 4] boxes, float[8] scores, int64[8] labels) {
        raw = Conv (x, w0)  offsets = Reshape (raw, rows)  candidates = Add (offsets, corners)
        logits = Conv (x, w1)  unit = Sigmoid (logits)  flat = Reshape (unit, column)
        scores, order = TopK (flat, k)  boxes = Gather (candidates, order)  labels = Mod (order, two)
    }"""
    weights = {"w0": models.weight(4, 16, 1, 1), "w1": models.weight(1, 16, 1, 1), "corners": [10.0, 10.0, 50.0, 70.0]}
    proto = models.model(text, rows=[64, 4], column=[64], k=[8], two=[2], **weights)
    accuracy = quantize(tmp_path, proto, DATA, method="max").result.accuracy
    assert [task.kind for task in accuracy.tasks] == ["detect"] and "candidates" in {o.name for o in accuracy.outputs}
    assert accuracy.agreement_kind == "boxes"
