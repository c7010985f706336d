import numpy as np
import pytest

import trtkit
from tests.evaluation import lookup
from tests.evaluation.lookup import evaluate, values
from tests.support import models
from tests.support.models import normal, softmax


@pytest.fixture
def compare(tmp_path):
    """Evaluates one table of answers beside another."""

    def run(got, want, name="output", **task):
        model, reference = (lookup.model(tmp_path / f"{n}.onnx", **{name: each}) for n, each in enumerate((got, want)))
        return evaluate(model, lookup.pictures(tmp_path / "images", len(want)), reference, **task)

    return run


@pytest.mark.parametrize(
    ("name", "table", "kind"),
    [
        ("output", normal(8, 1000), "classify"),
        ("output", softmax(normal(8, 64)), "classify"),
        ("output", normal(8, 10, 1, 1), "classify"),
        ("logits", normal(8, 128), "classify"),
        ("output", normal(8, 512), "embed"),
        ("last_hidden_state", normal(8, 12, 100), "embed"),
        ("output", softmax(normal(8, 40, 97)), "sequence"),
        ("output", normal(8, 21, 32, 32), "segment"),
        ("output", np.arange(8 * 64 * 64).reshape(8, 64, 64) % 5, "segment"),
        ("output", np.abs(normal(8, 3, 128, 128)) / 4, "image"),
        ("predicted_depth", 1 + np.abs(normal(8, 64, 64)), "image"),
        ("logits", normal(8, 64, 64), "segment"),
        ("last_hidden_state", normal(8, 64, 64), "embed"),
        ("output", normal(8, 4), "tensor"),
        ("output", normal(8, 256, 4, 4), "tensor"),
    ],
)
def test_the_task_is_told_from_shapes_and_values(compare, name, table, kind):
    (task,) = compare(table, table, name).tasks
    assert (task.kind, task.collapsed) == (kind, False) and task.drop == pytest.approx(0, abs=1e-9)


def test_a_given_task_wins_and_one_that_cannot_fit_is_refused(compare):
    table = normal(8, 512)
    assert list(compare(table, table, tasks="Classify").metrics) == ["agreement"]
    assert list(compare(table, table, tasks={"output": "tensor"}).metrics) == ["error"]
    for tasks, cause in (("detect", "does not fit"), ("outptu:embed", "Did you mean output"), ("clasify", "classify")):
        with pytest.raises(trtkit.InputError, match=cause):
            compare(table, table, tasks=tasks)


def test_cosine_and_neighbours(compare):
    want = np.hstack([normal(40, 32), np.zeros((40, 32))])
    turned = compare(0.6 * want + 0.8 * np.roll(want, 32, 1), want)
    assert values(turned) == pytest.approx({"cosine": 0.6, "neighbours": 1}) and turned.tasks[0].collapsed
    assert values(compare(normal(40, 64, seed=1), want))["neighbours"] < 0.4


def test_psnr_is_against_the_span_of_the_pictures(compare):
    want = np.random.default_rng(0).uniform(0, 255, (4, 3, 64, 64))
    result = compare(want + 2.55, want)
    assert values(result) == pytest.approx({"psnr": 40}, abs=1e-3) and result.tasks[0].drop == pytest.approx(0.01, 1e-3)


def test_the_error_of_a_plain_tensor(compare):
    assert values(compare(1.1 * normal(8, 4), normal(8, 4))) == pytest.approx({"error": 0.1}, 1e-4)


@pytest.mark.parametrize(
    ("names", "tasks"), [(("start_logits", "end_logits"), ()), (("end_logits", "start_logits"), ()), ("ab", "span")]
)
def test_an_answer_in_a_text_is_judged_by_its_two_ends(tmp_path, names, tasks):
    start, end = 9 * np.eye(20)[:10], 9 * np.eye(20)[3:13]
    late = np.vstack([end[:8], np.roll(end[8:], 1, 1)])
    tables = {"got": (start, late), "want": (start, end)}
    model, reference = (
        lookup.model(tmp_path / f"{side}.onnx", **dict(zip(names, each, strict=True))) for side, each in tables.items()
    )
    result = evaluate(model, lookup.pictures(tmp_path / "images", 10), reference, tasks=tasks)
    assert [task.kind for task in result.tasks] == ["span"] and values(result) == pytest.approx({"agreement": 0.9})


def test_a_ctc_model_is_judged_by_what_it_reads(compare):
    def read(tokens):
        return softmax(9 * np.eye(30)[np.tile(tokens, (4, 1))])

    want = read([0, 5, 0, 0, 7, 0, 0, 0, 9, 0, 0, 0])
    late, blank = compare(np.roll(want, 1, 1), want), compare(read([0] * 12), want)
    assert values(late) == {"agreement": 0.5, "reading": 1} and not late.tasks[0].collapsed
    assert values(blank) == {"agreement": 0.75, "reading": 0} and blank.tasks[0].collapsed


def test_padding_is_left_out_of_a_sequence(tmp_path):
    text = "(int64[N, 6] ids, int64[N, 6] attention_mask) => (float[N, 6, 9] logits) { logits = Gather (table, ids) }"
    wrong = np.eye(9)[[5, 1, 2, 3, 0, 5, 6, 7, 8]]  # for the padding's id, and for one other
    model, reference = (
        models.save(models.model(text, table=each), tmp_path / f"{n}.onnx") for n, each in enumerate((wrong, np.eye(9)))
    )
    ids = np.array([[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 0]])
    result = evaluate(model, [{"ids": ids, "attention_mask": np.sign(ids)}], reference)
    assert (values(result), result.mask) == ({"agreement": 7 / 8}, "attention_mask")


def test_several_outputs_are_each_judged_under_their_names(tmp_path):
    same, classes = lookup.scores(np.arange(10)), np.arange(10)
    model = lookup.model(tmp_path / "a.onnx", kind_logits=same, colour_logits=lookup.scores(classes // 2 * 2))
    reference = lookup.model(tmp_path / "b.onnx", kind_logits=same, colour_logits=same)
    photos = lookup.pictures(tmp_path / "images", 10)
    assert values(evaluate(model, photos, reference)) == {"kind_logits:agreement": 1, "colour_logits:agreement": 0.5}
    with pytest.raises(trtkit.GateError, match=r"colour_logits:agreement is 0\.5"):
        evaluate(model, photos, reference, max_drop=0.1)


def test_a_nan_is_wrong_in_the_model_and_compares_nothing_in_the_reference(compare, caplog):
    want = lookup.scores(np.arange(10))
    got = want.copy()
    got[3] = np.nan
    assert values(compare(got, want, "logits")) == {"agreement": 0.9} and "003.png" in caplog.text
    with pytest.raises(trtkit.GateError, match="no value"):
        compare(want * np.nan, want * np.nan, "logits", max_drop=0.5)


def test_f1_counts_the_findings_that_are_lost_and_those_that_are_new(compare):
    want = np.where(np.arange(60).reshape(10, 6) % 3 == 0, 0.9, 0.1)
    got = want.copy()
    got[:5, 0], got[0, 1] = 0.4, 0.6
    result = compare(got, want, "probs")
    assert values(result) == pytest.approx({"f1": 2 * 15 / (16 + 20)}) and result.tasks[0].kind == "multilabel"
    assert (result.worst_classes[0].index, result.worst_classes[0].value) == (0, pytest.approx(2 / 3))
    assert values(compare(got - 0.5, want - 0.5, "logits", tasks="multilabel")) == pytest.approx(values(result))


def test_spearman_gives_ties_their_mean_rank(compare):
    want, got = np.arange(8.0)[:, None], np.array([0.0, 0, 5, 3, 7, 8, 9, 90])[:, None]
    expected = np.corrcoef([0.5, 0.5, 3, 2, 4, 5, 6, 7], np.arange(8))[0, 1]
    assert values(compare(got, want, "logits")) == pytest.approx({"spearman": expected})
    assert values(compare(0 * got, want, "logits")) == {"spearman": 0}


def test_spearman_within_each_list_of_candidates(compare):
    want = np.tile(np.arange(5.0), (4, 1))
    got = np.vstack([want[:3] ** 2, -want[3]])
    assert values(compare(got, want, tasks="rank")) == pytest.approx({"spearman": 0.5})


def test_a_waveform_has_a_signal_to_noise_ratio(compare):
    want = np.sin(np.arange(4 * 4096).reshape(4, 1, 4096) / 9)
    assert values(compare(1.01 * want, want)) == pytest.approx({"snr": 40}, abs=0.01)
    assert compare(np.tanh(normal(4, 1, 1, 16384)), np.tanh(normal(4, 1, 1, 16384))).tasks[0].kind == "signal"
    with pytest.raises(trtkit.GateError, match="collapse"):
        compare(want / 2, want, max_drop=1)


def test_a_sentence_embedder_is_judged_on_the_mean_of_its_real_tokens(tmp_path):
    text = """(int64[N, 3] ids, int64[N, 3] attention_mask) => (float[N, 3, 64] last_hidden_state) {
        last_hidden_state = Gather (table, ids)
    }"""
    table = normal(3, 64)
    model, reference = (
        models.save(models.model(text, table=each), tmp_path / f"{n}.onnx")
        for n, each in enumerate((table[[1, 2, 1]], table))
    )
    ids = np.array([[1, 2, 0]])
    assert values(evaluate(model, [{"ids": ids, "attention_mask": np.sign(ids)}], reference))[
        "cosine"
    ] == pytest.approx(1)


def test_a_perfect_score_on_few_samples_has_a_wide_interval_and_two_classes_no_top_5(tmp_path):
    classes = np.arange(8) % 2
    np.save(tmp_path / "labels.npy", classes)
    model = lookup.model(tmp_path / "m.onnx", logits=lookup.scores(classes, 2))
    metrics = evaluate(model, lookup.pictures(tmp_path / "images", 8), labels=tmp_path / "labels.npy").metrics
    assert list(metrics) == ["top1"] and (metrics["top1"].low, metrics["top1"].high) == (1 - 3 / 8, 1)
