"""The kinds of figure that a task can have: metrics, a stand-in, an agreement and a search loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.sample import Case, Sample

REPLACED = 0.9  # of an output's squared error; the rest counts for what a task does not read, such as a head's masks
MAX_DECIBELS = 100.0  # equal values have no finite figure

Total = Callable[[Array], dict[str, float]]
"""From how often each sample counts to the figures by name, the main one first. One that judged nothing is NaN."""


class Metric(ABC):
    """Figures that are measured sample by sample, and can then be totalled for any weighting of the samples.

    It holds no state, so what it has measured of a reference can be kept. `perfect` is what the reference scores
    against itself, if that is a number. Only `limit` samples are measured.
    """

    higher_is_better = True
    perfect: float | None = 1.0
    limit: int | None = None
    counts_hits = True  # a figure from 0 to 1 is a share of decisions, so a few samples may all be right by luck

    @abstractmethod
    def measure(self, got: Any, want: Any) -> Any:
        """Return what is kept of an answer, beside the label or the reference's. None leaves the sample out."""

    @abstractmethod
    def total(self, kept: Sequence[Any]) -> Total: ...

    def judged(self, kept: Sequence[Any]) -> int:
        """Return how many samples, boxes or positions the figure rests on."""
        return len(kept)

    def by_class(self, kept: Sequence[Any]) -> dict[int, tuple[float, int]]:
        """Return each class's main figure, with the number of samples or boxes that it has."""
        return {}

    def drop(self, value: float, reference: float | None) -> float | None:
        """Return how much worse the main figure is than the reference's, as `--max-drop` counts it."""
        if reference is None:
            return None
        return reference - value if self.higher_is_better else value - reference


class Mean(Metric):
    """Figures that are sums over a sum. `measure` gives a number for each of `names`, and then what divides them."""

    names: tuple[str, ...]

    def total(self, kept: Sequence[Sequence[float]]) -> Total:
        table = np.array([row[: len(self.names) + 1] for row in kept], np.float64).reshape(-1, len(self.names) + 1)

        def figures(counts: Array) -> dict[str, float]:
            *sums, divisor = (counts[counts > 0] @ table[counts > 0]).tolist()
            means = [self.finish(each / divisor) if divisor else math.nan for each in sums]
            return dict(zip(self.names, means, strict=True))

        return figures

    def finish(self, mean: float) -> float:
        return mean


class Decibels(Mean):
    """A mean squared error, relative to some full scale, in decibels under that scale."""

    higher_is_better = True
    perfect: float | None = None
    counts_hits = False

    def finish(self, mean: float) -> float:
        return min(-10 * math.log10(mean), MAX_DECIBELS) if mean else MAX_DECIBELS

    def drop(self, value: float, reference: float | None) -> float:
        """Return the root mean square error as a fraction of the scale, so that 0.01 is 40 dB."""
        return 0.0 if value >= MAX_DECIBELS else math.pow(10, -value / 20)


class StandIn(ABC):
    """Smooth figures against the reference, which the default gate holds in a metric's place. Less is better."""

    @abstractmethod
    def measure(self, got: Arrays, want: Arrays, sample: Sample, answers: tuple[Any, Any]) -> Any:
        """Return what is kept of a sample, from the outputs for its batch or from the two sides' `answers`."""

    @abstractmethod
    def values(self, kept: Sequence[Any]) -> dict[str, float]:
        """Return the figures by name, or none if the samples gave nothing to judge by."""


class Ratio(ABC):
    """A figure of some `outputs` against the reference's that is one sum over another. It holds no state."""

    def __init__(self, *outputs: str) -> None:
        self.outputs = outputs

    @abstractmethod
    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        """Yield one batch's terms of the two sums."""


class Agreement(Ratio):
    """The share of the reference's decisions that the model makes too, which `--min-agreement` holds.

    `kind` names the decisions. Under `floor`, outputs that no metric judges have collapsed.
    """

    kind: ClassVar[str]
    floor: ClassVar[float] = 0


class Loss(Ratio):
    """A smooth stand-in for a task's metric, which a search can follow on a few samples.

    A loss `of_boxes` is followed alone.
    """

    of_boxes: ClassVar[bool] = False

    def amend(self, total: float, value: float, own: float) -> float:
        """Return the search's `total` loss with this `value` in it. `own` is the part of these outputs' errors."""
        return value + total - REPLACED * own
