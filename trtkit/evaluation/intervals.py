"""A metric's figures with their 95% intervals, by a paired bootstrap over the samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtkit.core import progress
from trtkit.core.scores import Figure
from trtkit.evaluation.metric import Metric

RESAMPLES = 500  # each end of a 95% interval then has a dozen resamples beyond it
UNSEEN = 3  # the rule of three: what N decisions did not show may still happen to 3 in N, at 95%


def figures_of(
    metric: Metric, kept: Sequence[Any], reference: Sequence[Any] | float | None, intervals: bool
) -> dict[str, Figure]:
    """Return a metric's figures. `reference` is what was kept of the reference, or the score that it always has."""
    ours = metric.total(kept)
    theirs = metric.total(reference) if isinstance(reference, Sequence) else None
    once = np.ones(len(kept))
    values = ours(once)
    fixed = reference if isinstance(reference, float) else math.nan
    references = theirs(once) if theirs else dict.fromkeys(values, fixed)
    # An infinite figure has no distance from another, so the interval is then that of the value.
    references = {name: value for name, value in references.items() if math.isfinite(value)}
    drawn: dict[str, list[float]] = {name: [] for name in values}
    random = np.random.default_rng(0)
    for _ in progress.each("Finding the intervals", range(RESAMPLES)) if intervals and len(kept) > 1 else ():
        counts = np.bincount(random.integers(len(kept), size=len(kept)), minlength=len(kept))
        other = theirs(counts) if theirs else references
        for name, value in ours(counts).items():
            drawn[name].append(value - other[name] if name in references else value)
    unseen = UNSEEN / max(metric.judged(kept), 1) if metric.counts_hits else 0
    return {name: _figure(value, references.get(name), drawn[name], unseen) for name, value in values.items()}


def _figure(value: float, reference: float | None, drawn: Sequence[float], unseen: float) -> Figure:
    if math.isnan(value):
        return Figure(None, reference)
    finite = [each for each in drawn if math.isfinite(each)]
    if not finite or math.isinf(value):
        return Figure(value, reference)
    low, middle, high = np.quantile(finite, (0.025, 0.5, 0.975)).tolist()
    # A resample lacks some rare classes, which shifts a mean over classes. So only the spread is taken from it.
    centre = value - (reference or 0)
    if high - low < 1e-9 and 0 <= value <= 1 + 1e-9:  # resampling finds no fault that the samples lack
        return Figure(value, reference, centre - min(unseen, value), centre + min(unseen, max(1 - value, 0)))
    return Figure(value, reference, centre + (low - middle), centre + (high - middle))
