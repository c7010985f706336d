"""Which output a table's labels are for, and what they then excuse."""

import json
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.evaluation import lookup

COUNT = 12
NAMES = [f"{index:03}.png" for index in range(COUNT)]
CLASSES, AGES = np.arange(COUNT) % 3, np.arange(20.0, 20 + COUNT)


@pytest.fixture
def photos(workdir):
    return lookup.pictures(Path("images"), NAMES)


def table(labels):
    Path("labels.csv").write_text("".join(f"{name},{label:g}\n" for name, label in zip(NAMES, labels, strict=True)))
    return "labels.csv"


@pytest.mark.parametrize(
    ("labels", "metric"),
    [(CLASSES, "top1"), (CLASSES + 1, "top1"), (AGES, "spearman"), (AGES / 20, "spearman")],
)
def test_labels_go_to_the_head_that_they_fit(photos, labels, metric):
    model = lookup.model(Path("a.onnx"), logits=lookup.scores(CLASSES, 3), age=AGES[:, None])
    assert lookup.values(lookup.evaluate(model, photos, labels=table(labels))) == {metric: 1}


def test_labelled_scores_excuse_a_wrong_size_only_with_task_rank(photos):
    reference = lookup.model(Path("a.onnx"), age=AGES[:, None])
    model = lookup.model(Path("b.onnx"), age=AGES[:, None] + 2)
    assert lookup.evaluate(model, photos, reference, 0.01, labels=table(AGES), tasks=["rank"]).missed is None
    with pytest.raises(trtkit.GateError, match="unless --task rank"):
        lookup.evaluate(model, photos, reference, 0.01, labels=table(AGES))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("classes", [[0, 1, 2], ["ant", "bee", "cat"]])
def test_a_json_object_may_map_names_to_labels(photos, classes, indent):
    labels = {name: classes[each] for name, each in zip(NAMES, CLASSES, strict=True)}
    Path("labels.json").write_text(json.dumps(labels, indent=indent))
    model = lookup.model(Path("a.onnx"), logits=lookup.scores(CLASSES, 3))
    assert lookup.values(lookup.evaluate(model, photos, labels="labels.json")) == {"top1": 1}


def test_findings_parted_by_spaces_point_to_their_task(photos):
    findings = ["a", "b", "a b"] * 4
    Path("labels.csv").write_text("".join(f"{name},{each}\n" for name, each in zip(NAMES, findings, strict=True)))
    model = lookup.model(Path("a.onnx"), logits=lookup.scores(CLASSES % 2, 2))
    with pytest.raises(trtkit.InputError, match="--task multilabel"):
        lookup.evaluate(model, photos, labels="labels.csv")
