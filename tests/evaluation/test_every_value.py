"""A gate holds every output value, and raises no alarm over rounding."""

import numpy as np
import pytest

import trtkit
from tests.evaluation import lookup, prepared
from tests.support import models
from tests.support.models import normal, softmax
from tests.support.quantizing import quantize
from trtkit.evaluation.gates import missed

SAMPLES = 48
POINT = trtkit.Check(max_drop=0.01)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def logits(*shape):
    """With a clear winner, so that rounding changes none."""
    values = normal(*shape)
    return values + 5 * (values == values.max(-1, keepdims=True))


def head(extras):
    """A box on each cell of a grid, one class, and then these rows. Five cells are sure."""
    cells = np.array([(x * 8 + 4, y * 8 + 4, 10, 10) for y in range(8) for x in range(8)]).T
    scores = np.where(np.arange(64) % 13 == 0, 0.9, 0.001)
    return np.concatenate([np.tile(np.vstack([cells, scores]), (SAMPLES, 1, 1)), extras], 1)


OUTPUTS = {
    "a regression with a large value": {"output": normal(SAMPLES, 6) + np.array([0, 0, 9, 0, 0, 0])},
    "values in several units": {"output": (3 + normal(SAMPLES, 3)) * np.array([1e4, 1, 1e-2])},
    "landmarks": {"output": 10 * normal(SAMPLES, 64) + np.linspace(40, 200, 64)},
    "logits": {"logits": logits(SAMPLES, 10)},
    "findings": {"probs": sigmoid(4 * np.sign(normal(SAMPLES, 14) - 0.5) + normal(SAMPLES, 14, seed=1))},
    "one score": {"score": np.linspace(-3, 3, SAMPLES)[:, None]},
    "tokens": {"last_hidden_state": normal(SAMPLES, 12, 64)},
    "letters": {"logits": logits(SAMPLES, 20, 30)},
    "a class at each pixel": {"logits": np.moveaxis(logits(SAMPLES, 16, 16, 5), 3, 1)},
    "a picture": {"output": sigmoid(normal(SAMPLES, 3, 64, 64))},
    "sound": {"audio": np.tanh(normal(SAMPLES, 2, 300))},
    "a decoder": {"logits": logits(SAMPLES, 4, 50), "present.0.key": normal(SAMPLES, 12, 9, 16)},
    "two heads": {"probs": softmax(logits(SAMPLES, 7)), "age": 40 + 12 * normal(SAMPLES, 1)},
}
RUINS = {
    "zeros": lambda values: 0 * values,
    "one answer": lambda values: np.broadcast_to(values.mean(0), values.shape),
    "half": lambda values: values / 2,
    "another sample's": lambda values: np.roll(values, SAMPLES // 2, 0),
    "nan": lambda values: np.nan * values,
}


def judge(want, kinds=None):
    """Return a function from outputs to their accuracy."""
    feed = {"x": np.zeros((SAMPLES, 3, 64, 64), np.float32)}
    evaluator = prepared.evaluator(feed, [want], with_tasks=True, kinds=kinds)
    return lambda got: prepared.outcome(evaluator, got).accuracy


def rounded(outputs):
    return {name: values.astype(np.float16).astype(np.float64) for name, values in outputs.items()}


@pytest.mark.parametrize("case", OUTPUTS)
def test_any_one_ruined_slice_misses_the_gate(case):
    want, random = OUTPUTS[case], np.random.default_rng(0)
    accuracy_of = judge(want)
    assert missed(accuracy_of(rounded(want)), POINT) is None
    for name, values in want.items():
        for axis in range(1, values.ndim):
            for ruin in random.choice(list(RUINS), 3, replace=False) if values.ndim > 2 else RUINS:
                if ruin == "half" and case == "two heads" and name == "probs":
                    continue  # a Softmax is certain, and its winners stay
                got, where = rounded(want), (*[slice(None)] * axis, random.integers(values.shape[axis]))
                got[name][where] = RUINS[ruin](got[name][where])
                assert missed(accuracy_of(got), POINT), (name, where, ruin)


@pytest.mark.parametrize("ruin", RUINS)
@pytest.mark.parametrize("columns", [7, 8], ids=["unknown", "masks"])
def test_what_follows_a_detectors_scores_is_held(ruin, columns):
    want = {"output0": head(normal(SAMPLES, columns, 64)), "output1": normal(SAMPLES, 8, 16, 16)}
    accuracy_of = judge(want)
    assert missed(accuracy_of(rounded(want)), POINT) is None
    for name, channel in (("output0", 9), ("output1", 3)):
        got = rounded(want)
        got[name][:, channel] = RUINS[ruin](got[name][:, channel])
        assert missed(accuracy_of(got), POINT), name


def test_many_small_values_are_not_drowned_by_a_large_one():
    want = (3 + normal(SAMPLES, 4)) * np.array([1e4, 1, 1, 1])
    assert "variation" in missed(judge({"y": want})({"y": want * np.array([1, 0.8, 0.8, 0.8])}), POINT)


@pytest.mark.parametrize("gate", [{"max_drop": 1}, {"max_error": 0.05}, {"min_agreement": 0.5}])
def test_one_answer_for_every_input_passes_no_gate(gate):
    want = {"output": normal(SAMPLES, 6) + np.array([100, 200, 900, 100, 100, 100])}
    accuracy = judge(want)({"output": RUINS["one answer"](want["output"])})
    assert accuracy.error < 0.01 and accuracy.agreement == 1
    assert "collapse" in missed(accuracy, trtkit.Check(**gate))


def test_embeddings_that_all_point_one_way_are_a_collapse_at_a_fine_cosine():
    want = {"embedding": 20 + normal(SAMPLES, 64)}
    accuracy = judge(want, {"": "embed"})({"embedding": RUINS["one answer"](want["embedding"])})
    assert accuracy.metrics["cosine"].value > 0.99 and accuracy.collapsed


def test_an_embedding_has_intervals_only_under_your_own_gate(cli, workdir):
    models.save(models.model("(float[N, 32] x) => (y) { y = MatMul (x, w) }", w=normal(32, 64)), "m.onnx")
    np.save("x.npy", normal(SAMPLES, 32))
    line = ("quantize", "m.onnx", "-o", "q.onnx", "--fp16", "--data", "x.npy", "--task", "embed")
    assert "cosine 1.0000, neighbours" in cli(*line).out
    assert "interval is +0.0000 to +0.0000" in " ".join(cli(*line, "--max-drop", 0.01).out.split())


def test_only_a_certain_task_excuses_an_error():
    want = logits(SAMPLES, 10)
    assert "--task classify" in missed(judge({"logits": want})({"logits": 0.7 * want}), POINT)
    assert missed(judge({"logits": want}, {"": "classify"})({"logits": 0.7 * want}), POINT) is None
    assert missed(judge({"y": softmax(want)})({"y": softmax(0.5 * want)}), POINT) is None


def test_the_limit_grows_with_the_gate():
    want = logits(SAMPLES, 10)
    accuracy = judge({"logits": want})({"logits": 0.75 * want})
    assert [missed(accuracy, trtkit.Check(max_drop=drop)) is None for drop in (0, 0.01, 0.03)] == [False, False, True]


def test_constant_and_rare_values_raise_no_alarm():
    rare = np.where(normal(SAMPLES, 20) > 1, 0.9, 1e-4) * (np.arange(20) < 15) + 1e-6 * np.abs(normal(SAMPLES, 20))
    want = {"probs": rare, "anchors": np.tile(100.3 + normal(1, 30), (SAMPLES, 1))}
    got = {**rounded(want), "probs": np.where(rare < 1e-5, 3 * rare, rare)}
    assert missed(judge(want)(got), POINT) is None


def test_rounding_on_samples_that_are_much_alike_is_no_collapse():
    want = 5 + normal(1, 12) + 0.02 * normal(SAMPLES, 12, seed=1)
    accuracy = judge({"y": want})({"y": want + 0.05 * normal(1, 12, seed=2)})
    assert not accuracy.collapsed and missed(accuracy, trtkit.Check(max_error=0.02)) is None
    assert "variation" in missed(accuracy, trtkit.Check(max_drop=0.02))


def test_a_dead_channel_may_underflow():
    want = {"features": normal(SAMPLES, 64) * np.where(np.arange(64) == 7, 1e-9, 1)}
    assert missed(judge(want)(rounded(want)), POINT) is None


def test_lost_letters_miss_the_gate_though_the_blanks_agree():
    letters = np.zeros((SAMPLES, 100), int)
    letters[:, ::10] = np.arange(1, 11)
    fewer = np.where(letters == 3, 0, letters)
    want, got = ({"probs": softmax(9 * np.eye(12)[each])} for each in (letters, fewer))
    assert "reading is 0.9 " in missed(judge(want)(got), trtkit.Check(max_drop=0.05))


def test_a_users_metric_speaks_only_for_the_outputs_that_it_reads(tmp_path):
    first, second = normal(16, 4), normal(16, 4, seed=1)
    reference = lookup.model(tmp_path / "a.onnx", first=first, second=second)
    model = lookup.model(tmp_path / "b.onnx", first=first, second=0.7 * second)
    photos = lookup.pictures(tmp_path / "images", 16)

    def signs_of(name):
        return lambda outputs, reference: (np.sign(outputs[name]) == np.sign(reference[name])).mean()

    assert lookup.evaluate(model, photos, reference, 0.01, metric=signs_of("second")).missed is None
    with pytest.raises(trtkit.GateError, match=r"'second' is 0\.3"):
        lookup.evaluate(model, photos, reference, 0.01, metric=signs_of("first"))


def fragile(outputs, tail):
    """`fine` is a small difference of large values, which INT8 rounds away."""
    text = f"""(float[1, 16, 8, 8] x) => ({outputs}) {{
        wide = Conv (x, w0)  main = Conv (wide, w1)
        twins = Conv (x, w2)  difference = Conv (twins, w3)  fine = Add (difference, offset)
        {tail}
    }}"""
    twin, mix = models.weight(16, 16, 1, 1), 30 * normal(16, 16, 1, 1, seed=2)
    return text, {
        "w0": models.weight(128, 16, 1, 1),
        "w1": models.weight(16, 128, 1, 1),
        "w2": np.concatenate([twin, twin + 0.005 * normal(16, 16, 1, 1, seed=1)]),
        "w3": np.concatenate([mix, -mix], 1),
        "offset": np.float32(500),
    }


def test_accuracy_control_returns_the_layers_behind_a_deviation(tmp_path):
    text, weights = fragile("float[1, 16, 8, 8] main, float[1, 16, 8, 8] fine", "")
    got = quantize(tmp_path, models.model(text, **weights), normal(48, 16, 8, 8), {"max_drop": 0.04}, method="max")
    assert set(got.result.int8.float_nodes) <= {"twins_node", "difference_node"} and got.result.int8.float_nodes
    assert max(each.value for task in got.result.accuracy.tasks for each in task.deviations) < 0.4


IN_A_BRANCH = """top = ReduceMax <keepdims = 0> (scores)  floor = ReduceMin <keepdims = 0> (flat)
    any = Greater (top, floor)
    extras = If (any) <then_branch = t () => (float[8, 16] u) { u = Gather (table, order) },
    else_branch = e () => (float[8, 16] v) { v = Gather (table, labels) }>"""


@pytest.mark.parametrize("picking", ["extras = Gather (table, order)", IN_A_BRANCH], ids=["plain", "in a branch"])
def test_an_output_past_a_final_choice_is_held_by_what_it_is_picked_from(tmp_path, picking):
    tail = f"""raw = Reshape (main, rows)  corner = Slice (raw, zero, four, one)  candidates = Add (corner, corners)
        logit = Slice (raw, four, five, one)  unit = Sigmoid (logit)  flat = Reshape (unit, column)
        scores, order = TopK (flat, k)  boxes = Gather (candidates, order)  labels = Mod (order, k)
        table = Reshape (fine, rows)  {picking}"""
    text, weights = fragile("float[8, 4] boxes, float[8] scores, int64[8] labels, float[8, 16] extras", tail)
    numbers = {"rows": [64, 16], "column": [64], "k": [8], "zero": [0], "one": [1], "four": [4], "five": [5]}
    proto = models.model(text, corners=[10.0, 10.0, 50.0, 70.0], **numbers, **weights)
    result = quantize(tmp_path, proto, normal(48, 16, 8, 8), {"max_drop": 0.2}, method="max").result
    assert ("table",) in [task.outputs for task in result.accuracy.tasks] and result.int8.float_nodes


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("kind", ["sequence", "segment"])
def test_probabilities_that_keep_their_winners_must_still_add_up(kind, log):
    values = softmax(logits(SAMPLES, 20, 30) if kind == "sequence" else logits(SAMPLES, 64, 64, 5))
    values = values if kind == "sequence" else np.moveaxis(values, 3, 1)
    if log:
        want, got = {"y": np.log(values)}, {"y": np.log(values / 2)}
    else:
        want, got = {"y": values}, {"y": values / 2}
    accuracy_of = judge(want)
    assert accuracy_of(want).tasks[0].kind == kind and missed(accuracy_of(rounded(want)), POINT) is None
    assert "'y' is 0.5 " in missed(accuracy_of(got), POINT)


def test_a_certain_task_holds_the_output_that_a_users_metric_never_reads(tmp_path):
    age, classes = normal(20, 1), np.arange(20) % 10
    changed = np.where(np.arange(20) < 2, 5, classes)
    reference = lookup.model(tmp_path / "a.onnx", age=age, probs=softmax(lookup.scores(classes)))
    model = lookup.model(tmp_path / "b.onnx", age=age, probs=softmax(lookup.scores(changed)))
    photos = lookup.pictures(tmp_path / "images", 20)

    def closeness(outputs, reference):
        return 1 - abs(outputs["age"] - reference["age"]).mean()

    assert lookup.evaluate(reference, photos, reference, 0.01, metric=closeness).missed is None
    with pytest.raises(trtkit.GateError, match=r"probs:agreement is 0\.9 "):
        lookup.evaluate(model, photos, reference, 0.01, metric=closeness)


def test_min_agreement_holds_a_certain_task_that_has_no_top_class():
    pixels = np.moveaxis(softmax(logits(SAMPLES, 64, 64, 5)), 3, 1)
    want = {"probs": softmax(logits(SAMPLES, 7)), "mask": pixels}
    wrong = np.concatenate([np.roll(pixels[:, :, :8], 1, 1), pixels[:, :, 8:]], 2)
    accuracy_of, gate = judge(want), trtkit.Check(min_agreement=0.97)
    assert missed(accuracy_of(rounded(want)), gate) is None
    assert "mask:miou has dropped by 0.2" in missed(accuracy_of({**want, "mask": wrong}), gate)


def test_a_detector_that_finds_nothing_says_why_it_passes_no_gate():
    want = {"output0": head(np.zeros((SAMPLES, 0, 64))) * np.array([1, 1, 1, 1, 0.01])[:, None]}
    assert "no boxes to find" in missed(judge(want)(want), POINT)


def test_a_gate_that_half_precision_alone_misses_returns_nodes_to_fp32(tmp_path):
    text, weights = fragile("float[1, 16, 8, 8] main, float[1, 16, 8, 8] fine", "")
    twin = weights["w2"][:16]
    weights |= {"w2": np.concatenate([twin, 1.0002 * twin]), "offset": np.float32(0)}
    proto = models.model(text, **weights)
    check = {"max_drop": 0.04, "min_int8_share": 0.1}
    result = quantize(tmp_path, proto, normal(48, 16, 8, 8), check, method="max", fp16=True).result
    assert result.precision == "INT8+FP16" and result.fp32_nodes and result.gate.nearest.value < 0.04
