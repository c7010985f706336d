"""A score for each of several findings, of which a sample may have any number."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.metric import Mean
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, View
from trtkit.evaluation.vectors import (
    EMBEDDING_NAMES,
    REGRESSION_NAMES,
    SCORE_NAMES,
    are_probabilities,
    have_unit_length,
    sigmoid,
)

MOSTLY_ABSENT = 0.25  # the median score of findings is under this, and that of coordinates from 0 to 1 is near a half
_NAN = -1  # stands for a score that is NaN, and is a wrong finding

Findings = frozenset[int]
Kept = tuple[int, int, Findings, Findings]


class F1(Mean):
    """The F1 of all samples' findings together, which is scikit-learn's micro average."""

    names = ("f1",)

    def measure(self, got: Findings, want: Findings) -> Kept | None:
        return None if _NAN in want else (2 * len(got & want), len(got) + len(want), got, want)

    def judged(self, kept: Sequence[Kept]) -> int:
        return sum(len(want) for *_, want in kept)

    def by_class(self, kept: Sequence[Kept]) -> dict[int, tuple[float, int]]:
        found, wanted, right = Counter[int](), Counter[int](), Counter[int]()
        for *_, got, want in kept:
            found.update(got)
            wanted.update(want)
            right.update(got & want)
        return {index: (2 * right[index] / (found[index] + count), count) for index, count in wanted.items()}


class Multilabel(Task):
    """A finding is present from its `threshold` up: 0.5 for a sigmoid, and 0 for a logit."""

    kind = "multilabel"
    picks_a_class = True
    floor = 0.8
    default_drop = 0.03
    evidence = FEW
    chance = 0.1
    with_labels = F1()
    without_labels = (F1(),)

    def __init__(self, output: str, classes: int, threshold: float) -> None:
        self.outputs, self.classes, self._threshold = (output,), classes, threshold
        self.description = f"{classes:,} findings, each present over {threshold:g}"

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        shape, size = output.shape, math.prod(output.shape)
        if not size or size not in shape or not (given or output.is_float):
            return None
        rows = output.vectors(shape.index(size))
        fractions = bool(rows.size and rows.min() >= 0 and rows.max() <= 1)
        if given:
            return cls(output.name, size, 0.5 if fractions else 0)
        if size < 2 or shape[0] != 1 or output.padded or not fractions or (rows > 0.5).sum() < FEW:
            return None
        if (
            are_probabilities(rows)
            or have_unit_length(rows)
            or output.is_named(f"{EMBEDDING_NAMES}|{REGRESSION_NAMES}")
        ):
            return None
        likely = output.is_named(f"{SCORE_NAMES}|label|tag|finding|sigmoid") or np.median(rows) < MOSTLY_ABSENT
        return cls(output.name, size, 0.5) if likely else None

    def read(self, outputs: Arrays, sample: Sample) -> Findings:
        scores = sample.part(outputs[self.outputs[0]]).ravel()
        return frozenset([_NAN] if np.isnan(scores).any() else np.flatnonzero(scores > self._threshold).tolist())

    def scored(self, outputs: Arrays, sample: Sample) -> tuple[Array, Array]:
        """Return the findings with their probabilities."""
        scores = sample.part(outputs[self.outputs[0]]).ravel()
        return np.arange(len(scores)), scores if self._threshold else sigmoid(scores)

    def view(self, answer: Findings, names: ClassNames) -> View:
        return View("NaN" if _NAN in answer else ", ".join(names[index] for index in sorted(answer)[:8]) or "nothing")
