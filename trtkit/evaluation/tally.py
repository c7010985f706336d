"""The metrics of all of a model's outputs, added up together."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trtkit.core.arrays import Array, Arrays
from trtkit.core.results import Accuracy
from trtkit.core.shapes import Dims
from trtkit.evaluation.error import RelativeError, channel_axis
from trtkit.evaluation.task import Agreement
from trtkit.evaluation.tasks import TASKS
from trtkit.evaluation.tasks.classify import is_class_scores

COLLAPSE_ERROR = 0.35


@dataclass
class Tally:
    """Accumulates a comparison batch by batch. `shapes` has each output's shape, with -1 where it varies."""

    shapes: Mapping[str, Dims]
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
        self.agreements = self.agreements or self._find_task(whole, want)
        for name in self.agreements.keys() & whole:
            self.agreements[name].add(got[name], want[name])

    def _find_task(self, names: Sequence[str], want: Arrays) -> dict[str, Agreement]:
        """One output is judged for agreement. By shape alone, a regression looks like class scores too."""
        for name in sorted(names, key=lambda name: not re.search("logit|prob|class|cls|score", name.lower())):
            for task in TASKS:
                if task.fits(name, self.shapes[name], want[name]):
                    return {name: task.agreement()}
        return {}

    def loss(self) -> float:
        """What calibration minimizes."""
        total = sum(error.loss() for error in self.errors.values())
        for agreement in self.agreements.values() if math.isfinite(total) else ():
            total = agreement.loss(total)
        return total

    def accuracy(self, ran_on: str, held_out: bool) -> Accuracy:
        # A class's score may well vanish when none of a few samples is near that class.
        outputs = tuple(
            error.summary(name, count_lost=not is_class_scores(name, self.shapes[name]))
            for name, error in self.errors.items()
        )
        error = max(output.error for output in outputs)
        collapsed = error > COLLAPSE_ERROR or any(output.lost_channels for output in outputs)
        for metric in self.agreements.values():
            if (agreement := metric.value) is not None:
                # Near-ties flip under any rounding, so a few samples or a small error prove no collapse.
                collapsed |= metric.judged >= 8 and error > 0.02 and agreement < metric.floor
                return Accuracy(ran_on, self.samples, held_out, error, outputs, agreement, metric.kind, collapsed)
        return Accuracy(ran_on, self.samples, held_out, error, outputs, collapsed=collapsed)
