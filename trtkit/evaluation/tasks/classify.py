"""A score for each class."""

import math
import re
from dataclasses import dataclass

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.shapes import Dims
from trtkit.evaluation.task import Agreement, Task

RIVALS = 10


class Classify(Task):
    def fits(self, name: str, shape: Dims, values: Array) -> bool:
        return is_class_scores(name, shape)

    def agreement(self) -> Agreement:
        return TopClassAgreement()


@dataclass
class TopClassAgreement(Agreement):
    kind = "top-1"
    floor = 0.8
    rivalry: float = 0.0

    def add(self, got: Array, want: Array) -> None:
        got, want = (array.reshape(len(array), -1).astype(np.float64) for array in (got, want))
        self.agreeing += int((got.argmax(1) == want.argmax(1)).sum())
        self.judged += len(want)
        self.rivalry += _rivalry(got, want)

    def loss(self, squared_error: float) -> float:
        """Most of the L2 error lies in classes that never matter. The geometric mean weighs both views alike."""
        return math.sqrt(squared_error * (self.rivalry / self.judged + 1e-12))


def is_class_scores(name: str, shape: Dims) -> bool:
    flat = len(shape) >= 2 and shape[1] > 1 and all(size == 1 for size in shape[2:])
    return flat and not re.search("embed|feat|pool|hidden|box", name.lower())


def _rivalry(got: Array, want: Array) -> float:
    """Summed over samples: how much the logits of the likeliest classes move against each other.

    This is what KL divergence and agreement follow, but those rest on the few samples that are close calls.
    """
    if want.min() >= 0 and np.allclose(want.sum(1), 1, atol=1e-3):
        got, want = np.log(np.maximum(got, 1e-20)), np.log(np.maximum(want, 1e-20))
    with np.errstate(invalid="ignore"):
        moved = np.take_along_axis(got - want, np.argsort(-want, axis=1)[:, :RIVALS], axis=1)
        return float(np.nansum(moved.var(1)))
