"""Every build with data gives its outputs a task, so no output may make that fail."""

import numpy as np
import pytest

from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import Batch
from trtkit.evaluation.focus import Focus
from trtkit.evaluation.judge import Judge, seen_outputs
from trtkit.evaluation.recognition import find_tasks
from trtkit.evaluation.reference import add_batch
from trtkit.evaluation.scorecard import Scorecard

NAMES = ("y", "logits", "boxes", "scores", "labels", "mask", "embedding", "token_ids", "num_dets")
SIZES = (0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 10, 21, 32, 32, 85, 100)
INPUTS = [TensorSpec("x", "float32", (-1, 3, 32, 32))]


def draw(random, shape, style):
    values = random.normal(size=shape)
    if style == "probabilities":
        return np.asarray(np.exp(values) / np.exp(values).sum(-1 if shape else None, keepdims=True), np.float32)
    made = {
        "signed": lambda: values,
        "unit": lambda: random.random(shape),
        "pixels": lambda: 32 * random.random(shape),
        "zeros": lambda: 0 * values,
        "masked": lambda: np.where(values > 1, -np.inf, values),
        "nan": lambda: np.where(values > 1, np.nan, values),
        "all nan": lambda: np.nan * values,
        "half": lambda: values,
        "whole": lambda: np.round(2 * values),
        "bool": lambda: values > 0,
    }[style]()
    return np.asarray(made, {"half": np.float16, "whole": np.int64, "bool": bool}.get(style, np.float32))


def compare(random, rows, outputs):
    """`outputs` has each one's shape, its style of values, and whether its second size varies."""
    batches = [Batch({"x": np.zeros((rows, 3, 32, 32))}, rows, [""] * rows, range(rows)) for _ in range(3)]
    answers = [
        {
            name: draw(random, [size + index * (varies and axis == 1) for axis, size in enumerate(shape)], style)
            for name, (shape, style, varies) in outputs.items()
        }
        for index in range(3)
    ]
    shapes = {
        name: tuple(-1 if not axis or (varies and axis == 1) else size for axis, size in enumerate(shape))
        for name, (shape, _, varies) in outputs.items()
    }
    judge = Judge(find_tasks(seen_outputs(batches, answers, INPUTS, None), {}), INPUTS)
    focus = Focus.of(batches, answers, INPUTS, None)
    for spoil in (lambda array: array, lambda array: array[::-1] if array.ndim else array, np.zeros_like):
        tally = focus.tally(shapes, Scorecard(judge))
        for batch, want in zip(batches, answers, strict=True):
            got = {name: spoil(array) for name, array in want.items()}
            add_batch(tally, INPUTS, None, batch, got, want)
            tally.scorecard.add_batch(list(judge.expect(batch, want)), got, want)
        accuracy = tally.accuracy("simulation", held_out=True)
        assert tally.loss() >= 0, outputs
        assert accuracy.error > 0 or not accuracy.collapsed, outputs


@pytest.mark.parametrize(
    "outputs",
    [
        {"boxes": ([3, 10, 4], "pixels", False), "num_dets": ([], "whole", False)},
        {"scores": ([0, 2], "signed", False)},
    ],
    ids=["a scalar beside boxes", "scores of nothing"],
)
def test_scalar_and_empty_outputs(outputs):
    compare(np.random.default_rng(0), 3, outputs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(2))
def test_any_outputs_can_be_compared_and_equal_ones_have_not_collapsed(seed):
    random = np.random.default_rng(seed)
    styles = ["signed", "unit", "pixels", "probabilities", "zeros", "masked", "nan", "all nan", "half", "whole", "bool"]
    for _ in range(60):
        rows, outputs = int(random.choice([1, 3])), {}
        for name in random.choice(NAMES, random.integers(1, 4), replace=False):
            shape = [rows] * (random.random() < 0.85) + random.choice(SIZES, random.integers(4)).tolist()
            shape = shape[:3] if np.prod(shape) > 2e4 else shape
            outputs[str(name)] = shape, random.choice(styles), random.random() < 0.2
        compare(random, rows, outputs)
