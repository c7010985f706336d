"""The metrics of all of a model's outputs, added up together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trtkit.core.arrays import Array, Arrays
from trtkit.core.results import Accuracy
from trtkit.core.shapes import Dims
from trtkit.evaluation.agreement import Agreement, find_agreement, is_class_scores
from trtkit.evaluation.error import COLLAPSE_ERROR, RelativeError, channel_axis
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.task import FEW


@dataclass
class Tally:
    """Accumulates a comparison batch by batch. `shapes` has each output's shape, with -1 where it varies.

    `scorecard` has the tasks' metrics, if the reference that made this has tasks.
    """

    shapes: Mapping[str, Dims]
    scorecard: Scorecard | None = None
    samples: int = 0
    errors: dict[str, RelativeError] = field(default_factory=dict)
    agreements: dict[str, Agreement] = field(default_factory=dict)

    def add(self, got: Arrays, want: Arrays, count: int, mask: Array | None = None) -> None:
        self.samples += count
        whole = []
        for name, shape in self.shapes.items():
            ours, theirs = got[name], want[name]
            axis = channel_axis(shape)
            if ours.shape == theirs.shape and mask is not None and theirs.shape[: mask.ndim] == mask.shape:
                ours, theirs = ours[mask != 0], theirs[mask != 0]
                axis = -1 if theirs.ndim > 1 and shape[-1] > 0 else None
            elif theirs.dtype.kind == "f" and ours.shape == theirs.shape:
                whole.append(name)
            self.errors.setdefault(name, RelativeError(axis)).add(ours, theirs)
        self.agreements = self.agreements or find_agreement(whole, self.shapes, want)
        for name in self.agreements.keys() & whole:
            self.agreements[name].add(got[name], want[name])

    def loss(self) -> float:
        """What calibration minimizes."""
        total = sum(error.loss() for error in self.errors.values())
        for agreement in self.agreements.values() if math.isfinite(total) else ():
            total = agreement.loss(total)
        return total

    def accuracy(self, ran_on: str, held_out: bool, intervals: bool = False) -> Accuracy:
        # A class's score may well vanish when none of a few samples is near that class.
        outputs = tuple(
            error.summary(name, count_lost=not is_class_scores(name, self.shapes[name]))
            for name, error in self.errors.items()
        )
        error = max(output.error for output in outputs)
        collapsed = error > COLLAPSE_ERROR or any(output.lost_channels for output in outputs)
        tasks, metrics = self.scorecard.summary(intervals) if self.scorecard else ((), {})
        accuracy = Accuracy(ran_on, self.samples, held_out, error, outputs, tasks=tasks, metrics=metrics)
        for metric in self.agreements.values():
            if (agreement := metric.value) is not None:
                # Near-ties flip under any rounding, so a few samples or a small error prove no collapse.
                collapsed |= metric.judged >= FEW and error > 0.02 and agreement < metric.floor
                return replace(accuracy, agreement=agreement, agreement_kind=metric.kind, collapsed=collapsed)
        return replace(accuracy, collapsed=collapsed)
