import inspect
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.evaluation import lookup
from tests.evaluation.lookup import evaluate
from tests.support import models

TRUE = np.arange(100) % 10
PICTURES = ("--images", "images", "--preprocess", "yolo", "--no-scale")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """`float.onnx` is wrong on the first 20 pictures, and `int8.onnx` on 5 more."""
    monkeypatch.chdir(tmp_path)
    np.save("y.npy", TRUE)
    for name, wrong in (("float", 20), ("int8", 25)):
        lookup.model(f"{name}.onnx", logits=lookup.scores((TRUE - (np.arange(100) < wrong)) % 10))
    return lookup.pictures(Path("images"), 100)


def test_the_interval_is_paired_beside_a_reference_and_for_the_value_alone(photos, cli):
    alone = cli("evaluate", "int8.onnx", *PICTURES, "--labels", "y.npy", "--json").json["result"]["metrics"]
    spread = 1.96 * np.sqrt(0.75 * 0.25 / 100)
    expected = {"value": 0.75, "reference": None, "low": 0.75 - spread, "high": 0.75 + spread}
    assert alone["top1"] == pytest.approx(expected, abs=0.015) and alone["top5"]["value"] == 1
    both = cli("evaluate", "int8.onnx", "--reference", "float.onnx", *PICTURES, "--labels", "y.npy", "--json")
    metrics = both.json["result"]["metrics"]
    assert metrics["top1"] == pytest.approx({"value": 0.75, "reference": 0.8, "low": -0.095, "high": -0.01}, abs=0.011)
    assert metrics["agreement"]["value"] == 0.95


def test_the_report_has_the_task_and_what_lost_most(photos, cli):
    done = cli("evaluate", "int8.onnx", "--reference", "float.onnx", *PICTURES, "--labels", "y.npy", "--html", "e.html")
    assert "Task: classify for logits (10 classes), detected" in done.out and "simulated on the CPU" in done.out
    assert "020.png  (label: 0; reference: 0; model: 9)" in done.out and "019.png" not in done.out
    assert Path("e.html").read_text().count("data:image/jpeg") == 5


@pytest.mark.parametrize(("limit", "code"), [("0.05", 0), ("0.049", 3)])
def test_max_drop_is_a_gate(photos, cli, limit, code):
    arguments = ("--reference", "float.onnx", *PICTURES, "--labels", "y.npy", "--max-drop", limit, "--json")
    done = cli("evaluate", "int8.onnx", *arguments)
    assert done.code == code and done.json["result"]["metrics"]["top1"]["value"] == 0.75


@pytest.mark.parametrize(("wrong", "collapsed"), [(range(20, 40), False), (range(20, 50), True)])
def test_other_answers_are_no_collapse_if_the_labels_find_them_as_good(photos, caplog, wrong, collapsed):
    lookup.model("other.onnx", logits=lookup.scores((TRUE - np.isin(np.arange(100), wrong)) % 10))
    result = evaluate("other.onnx", photos, "float.onnx", labels="y.npy")
    assert result.metrics["agreement"].value <= 0.6
    assert result.tasks[0].collapsed == ("COLLAPSED" in caplog.text) == collapsed


def test_a_reference_near_chance_points_at_the_preprocessing_and_passes_no_gate(photos, caplog):
    np.save("y.npy", (TRUE + 5) % 10)
    with pytest.raises(trtkit.GateError, match="near chance"):
        evaluate("int8.onnx", photos, "float.onnx", max_drop=0.1, labels="y.npy")
    assert "check the preprocessing" in caplog.text and "COLLAPSED" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (PICTURES, "Give the float model as --reference, or give --labels"),
        ((*PICTURES, "--labels", "y.npy", "--max-drop", "0.1"), "nothing to compare"),
        (("--reference", "float.onnx"), "random data"),
        ((*PICTURES, "--labels", "gone.csv"), "no such file"),
        ((*PICTURES, "--labels", "y.npy", "--html", "y.npy"), "y.npy"),
        ((*PICTURES, "--reference", "cnn.onnx"), "cannot share data"),
        ((*PICTURES, "--metric", "y.npy"), "no Python file"),
    ],
)
def test_bad_usage(photos, cli, arguments, cause):
    models.save(models.cnn(), "cnn.onnx")
    done = cli("evaluate", "int8.onnx", *arguments, "--json")
    assert done.code == 2 and cause in done.json["error"]


def test_a_metric_from_a_file_scores_both_sides_and_is_what_the_gate_holds(photos, cli):
    Path("mine.py").write_text(
        "def misses(outputs, label):\n"
        "    return {'missed': outputs['logits'].argmax() != label, 'peak': outputs['logits'].max()}\n"
        "misses.higher_is_better = False\n"
    )
    arguments = ("--reference", "float.onnx", *PICTURES, "--labels", "y.npy", "--metric", "mine.py:misses")
    done = cli("evaluate", "int8.onnx", *arguments, "--max-drop", "0.04", "--json")
    assert done.code == 3 and "missed is 0.25 against 0.2" in done.json["error"]
    assert done.json["result"]["metrics"]["peak"]["value"] == 4


def test_a_function_as_the_metric(photos):
    def same(outputs, reference):
        return (outputs["logits"] == reference["logits"]).all()

    figure = evaluate("int8.onnx", photos, "float.onnx", metric=same).metrics["same"]
    assert (figure.value, figure.reference) == (0.95, 1)
    with pytest.raises(trtkit.TrtkitError, match=r"failed on 000\.png: KeyError"):
        evaluate("int8.onnx", photos, metric=lambda outputs: outputs["scores"])
    with pytest.raises(trtkit.InputError, match="Return a number"):
        evaluate("int8.onnx", photos, metric=lambda outputs: outputs["logits"])


def test_outputs_are_not_kept(tmp_path):
    text = "(float[1, 4] x) => (float[1, 100000] y) { y = Tile (x, times) }"
    model = models.save(models.model(text, times=[1, 25000]), tmp_path / "m.onnx")
    seen = []

    def held(outputs):
        seen.append(tracemalloc.get_traced_memory()[0])
        return 0

    tracemalloc.start()
    try:
        evaluate(model, models.normal(120, 4), metric=held, tasks="tensor")
    finally:
        tracemalloc.stop()
    assert seen[-1] - seen[30] < 10 * 400_000


@pytest.mark.parametrize(
    ("name", "module", "given"),
    [("evaluate", "trtkit.evaluation.api", ["a"]), ("compare", "trtkit.debugging.comparison.api", ["a", "b"])],
)
def test_the_function_has_the_defaults_of_its_command(cli, monkeypatch, name, module, given):
    parameters = inspect.signature(getattr(trtkit, name)).parameters.values()
    passed = {}

    def record(*_, **options):
        passed.update(options)
        raise trtkit.InputError("That is all.")

    monkeypatch.setattr(f"{module}.{name}", record)
    cli(name, *given)
    assert passed == {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
