"""How two arrays differ."""

import math

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.shapes import Dims
from trtkit.debugging.comparison.results import Histograms, TensorDifference
from trtkit.evaluation.error import channel_axis, channel_errors, relative_error

BINS = 64

_MASK, _HALF_MASK = -1e8, -1e4  # exporters hide a position with -1e9 or less, and FP16 ends at -65,504


def without_masks(want: Array, got: Array, *others: Array) -> list[Array]:
    """Return the arrays, with zero wherever an attention mask hides a position in both `want` and `got`.

    FP16 clamps the mask's huge negative number to one that hides just as well, and beside it no other error would show.
    """
    arrays = [want, got, *others]
    if want.dtype.kind != "f" or got.shape != want.shape or not float(np.fmin.reduce(want, None, initial=0)) <= _MASK:
        return arrays
    hidden = (want.astype(np.float64) <= _MASK) & (got <= _HALF_MASK)
    return [np.where(hidden, 0, array) for array in arrays]


def gap(got: Array, want: Array) -> Array:
    """Return `got - want`, and zero where both hold the same NaN or infinity."""
    with np.errstate(all="ignore"):
        difference = np.subtract(got, want, dtype=np.float64)
        if np.isfinite(difference).all():
            return np.asarray(difference)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, difference)


def norm(array: Array) -> float:
    """Return the L2 norm of the finite values."""
    return float(np.linalg.norm(array[np.isfinite(array)].astype(np.float64)))


def error_of(got: Array, want: Array) -> float:
    """Return the relative error. Either side may be the broken one, so the reference's NaN counts too."""
    if np.array_equal(got, want):
        return 0.0
    want, got = without_masks(want, got)
    if got.shape == want.shape and not np.isfinite(want).all() and not np.isfinite(gap(got, want)).all():
        return math.inf
    return relative_error(got, want)


def describe(name: str, got: Array, want: Array, error: float, declared: Dims) -> TensorDifference:
    """Describe how two arrays differ. The dynamic axes of the graph's `declared` shape are not channels."""
    largest, cosine, channels = math.inf, None, None
    nan, inf = ((int(test(want).sum()), int(test(got).sum())) for test in (np.isnan, np.isinf))
    want, got = without_masks(want, got)
    if got.shape == want.shape:
        largest = float(np.nan_to_num(np.abs(gap(got, want)).max(initial=0), nan=math.inf, posinf=math.inf))
        if math.isfinite(error):
            finite = np.isfinite(got) & np.isfinite(want)
            ours, theirs = got[finite].astype(np.float64), want[finite].astype(np.float64)
            lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
            cosine = float(np.clip(ours @ theirs / lengths, -1, 1)) if lengths else float(error == 0)
        axis = channel_axis(declared) if len(declared) == want.ndim else None
        axis = channel_axis(want.shape) if axis is None else axis
        if error and want.size and axis is not None:
            channels = channel_errors(got, want, axis)
    return TensorDifference(
        name=name,
        shapes=(want.shape, got.shape),
        error=error,
        largest_difference=largest,
        cosine=cosine,
        worst_channel=None if channels is None else int(channels.argmax()),
        worst_channel_error=None if channels is None else float(channels.max()),
        nan=nan,
        inf=inf,
    )


def histograms(name: str, got: Array, want: Array) -> Histograms:
    sides = [array[np.isfinite(array)].astype(np.float64) for array in without_masks(want, got)]
    ends = [float(end) for side in sides if side.size for end in (side.min(), side.max())] or [0.0]
    low, high = min(ends), max(ends)
    high = max(high, low + max(abs(low) * 1e-6, 1e-30))
    reference, other = (tuple(np.histogram(side, BINS, (low, high))[0].tolist()) for side in sides)
    return Histograms(name, low, high, reference, other)
