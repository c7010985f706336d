"""How two arrays differ."""

import math

import numpy as np

from trtkit.comparison.results import Histograms, TensorDifference
from trtkit.graph.edit import Array
from trtkit.quantization.metrics import channel_errors, relative_error

BINS = 64
# Half precision has no room for an attention mask's minus infinity, or its stand-in, but this much hides as well.
_MASKED = -1e4


def gap(got: Array, want: Array) -> Array:
    """`got - want`, and zero where both hold the same NaN or infinity."""
    with np.errstate(all="ignore"):
        difference = np.subtract(got, want, dtype=np.float64)
        if np.isfinite(difference).all():
            return np.asarray(difference)
        same = (got == want) | (np.isnan(got) & np.isnan(want)) | (np.isneginf(want) & (got <= _MASKED))
    return np.where(same, 0, difference)


def norm(array: Array) -> float:
    """Of the finite values."""
    return float(np.linalg.norm(array[np.isfinite(array)].astype(np.float64)))


def error_of(got: Array, want: Array) -> float:
    """Either side may be the broken one, so a NaN that only the reference has counts too."""
    if np.array_equal(got, want):
        return 0.0
    if got.shape == want.shape and not np.isfinite(want).all() and not np.isfinite(gap(got, want)).all():
        return math.inf
    return relative_error(got, want)


def describe(name: str, got: Array, want: Array, error: float) -> TensorDifference:
    largest, cosine, channels = math.inf, None, None
    if got.shape == want.shape:
        largest = float(np.nan_to_num(np.abs(gap(got, want)).max(initial=0), nan=math.inf, posinf=math.inf))
        if math.isfinite(error):
            finite = np.isfinite(got) & np.isfinite(want)
            ours, theirs = got[finite].astype(np.float64), want[finite].astype(np.float64)
            lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
            cosine = float(np.clip(ours @ theirs / lengths, -1, 1)) if lengths else float(error == 0)
        channels = channel_errors(got, want) if error and want.size else None
    return TensorDifference(
        name=name,
        shapes=(want.shape, got.shape),
        error=error,
        largest_difference=largest,
        cosine=cosine,
        worst_channel=None if channels is None else int(channels.argmax()),
        worst_channel_error=None if channels is None else float(channels.max()),
        nan=(int(np.isnan(want).sum()), int(np.isnan(got).sum())),
        inf=(int(np.isinf(want).sum()), int(np.isinf(got).sum())),
    )


def histograms(name: str, got: Array, want: Array) -> Histograms:
    sides = [array[np.isfinite(array)].astype(np.float64) for array in (want, got)]
    ends = [float(end) for side in sides if side.size for end in (side.min(), side.max())] or [0.0]
    low, high = min(ends), max(ends)
    high = max(high, low + max(abs(low) * 1e-6, 1e-30))
    reference, other = (tuple(np.histogram(side, BINS, (low, high))[0].tolist()) for side in sides)
    return Histograms(name, low, high, reference, other)
