"""Figures that are measured sample by sample, and can then be totalled for any weighting of the samples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtkit.core.arrays import Array

Total = Callable[[Array], dict[str, float]]
"""From how often each sample counts to the figures by name, the main one first. One that judged nothing is NaN."""


class Metric(ABC):
    """It holds no state, so what it has measured of a reference can be kept.

    `perfect` is what the reference scores against itself, if that is a number. Only `limit` samples are measured.
    """

    higher_is_better = True
    perfect: float | None = 1.0
    limit: int | None = None

    @abstractmethod
    def measure(self, got: Any, want: Any) -> Any:
        """The little that is kept of an answer, beside the label or the reference's. None leaves the sample out."""

    @abstractmethod
    def total(self, kept: Sequence[Any]) -> Total: ...

    def values(self, kept: Sequence[Any]) -> dict[str, float]:
        return self.total(kept)(np.ones(len(kept)))

    def judged(self, kept: Sequence[Any]) -> int:
        """How many samples, boxes or positions the figure rests on."""
        return len(kept)

    def by_class(self, kept: Sequence[Any]) -> dict[int, tuple[float, int]]:
        """Each class's main figure, with the number of samples or boxes that it has."""
        return {}

    def drop(self, value: float, reference: float | None) -> float | None:
        """How much worse the main figure is than the reference's, as `--max-drop` counts it."""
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
