"""A smooth stand-in for a detector's loss of mAP, which a search can follow on a few pictures.

Most of a head's L2 error lies in the coordinates of candidates that nobody will see.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import Batch
from trtkit.evaluation.boxes.geometry import CONFIDENT
from trtkit.evaluation.boxes.layout import Layout
from trtkit.evaluation.boxes.recognition import find_layout
from trtkit.evaluation.judge import seen_outputs
from trtkit.evaluation.sample import Sample, samples_of
from trtkit.evaluation.task import FEW

_FAINT = 0.02  # a box with a lower score has no weight to speak of


def find_head(batches: Sequence[Batch], answers: Sequence[Arrays], inputs: Sequence[TensorSpec]) -> Layout | None:
    """The layout of a detector whose candidates keep their places, if it finds some boxes in these samples."""
    outputs = seen_outputs(batches, answers, inputs, None)
    layouts = (find_layout(each, [other for other in outputs if other is not each], False) for each in outputs)
    layout = next((each for each in layouts if each and each.classes and not each.labels), None)
    if layout is None:
        return None
    pairs = (
        (sample, want)
        for batch, want in zip(batches, answers, strict=True)
        for sample in samples_of(batch, inputs, None)
    )
    confident = sum(int((layout.candidates(want, sample).scores >= CONFIDENT).sum()) for sample, want in pairs)
    return layout if confident >= FEW else None


@dataclass
class BoxLoss:
    """The squared errors of the candidates' scores and overlaps, over the squares of the float model's scores."""

    layout: Layout
    errors: float = 0.0
    weight: float = 0.0

    def add(self, samples: Iterable[Sample], got: Arrays, want: Arrays) -> None:
        if any(got[name].shape != want[name].shape for name in self.layout.outputs):
            self.errors = np.inf
            return
        for sample in samples:
            ours, theirs = (self.layout.candidates(each, sample) for each in (got, want))
            scores = np.nan_to_num(theirs.scores.astype(np.float64))
            seen = scores > _FAINT
            # mAP's thresholds span overlaps from 0.5 to 1, so a loss of 0.5 is as bad as that of the whole score.
            moved = 2 * scores[seen] * (1 - _overlaps(ours.corners[seen], theirs.corners[seen]))
            self.errors += float(np.square(np.nan_to_num(ours.scores) - scores).sum() + np.square(moved).sum())
            self.weight += float(np.square(scores).sum())

    @property
    def value(self) -> float:
        return self.errors / self.weight if self.weight else 0.0


def _overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, row by row."""
    with np.errstate(all="ignore"):
        shared = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(1)
        areas = sum((each[:, 2:] - each[:, :2]).prod(1) for each in (first, second))
        return np.where((first == second).all(1), 1, np.nan_to_num(shared / (areas - shared)).clip(0, 1))
