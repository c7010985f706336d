"""Every build with data gives its outputs a task, so no output may make that fail."""

import numpy as np
import pytest

from tests.evaluation import prepared

NAMES = ("y", "logits", "boxes", "scores", "labels", "mask", "embedding", "token_ids", "num_dets")
SIZES = (0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 10, 21, 32, 32, 85, 100)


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
    evaluator = prepared.evaluator({"x": np.zeros((rows, 3, 32, 32))}, answers, shapes, with_tasks=True)
    for spoil in (lambda array: array, lambda array: array[::-1] if array.ndim else array, np.zeros_like):
        outcome = prepared.outcome(evaluator, *({name: spoil(each) for name, each in want.items()} for want in answers))
        assert outcome.loss >= 0, outputs
        assert outcome.accuracy.error > 0 or not outcome.accuracy.collapsed, outputs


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
