"""Weight scales that are fitted to the weights. Each error counts by the variance of its input."""

import numpy as np

from trtkit.core.arrays import Array
from trtkit.quantization.formats import Format

_NARROWINGS = (1.0, 0.94, 0.88, 0.82)  # of a block's scale
_SHIFTS = np.arange(32, 64, dtype=np.float32) / 32  # of a channel's scale: six bits, which BF16 holds too
_MANTISSA_BITS = 9


def fit_blocks(matrix: Array, scales: Array, variances: Array, format: Format) -> Array:
    """Narrow the `scales`, outputs x blocks. With so few levels, it pays to clip a block's largest weight."""
    units = matrix.reshape(*scales.shape, -1) / scales[..., None]
    importance = (np.maximum(variances[: matrix.shape[1]], 0) + np.float32(1e-30)).reshape(-1, format.block)
    losses = []
    for narrowing in _NARROWINGS:
        wanted = units / narrowing
        wanted -= np.rint(wanted).clip(format.lowest, format.largest)
        losses.append(np.einsum("obi,obi,bi->ob", wanted, wanted, importance) * narrowing**2)
    return np.asarray(scales * np.array(_NARROWINGS, np.float32)[np.argmin(losses, axis=0)])


def fit_channels(matrix: Array, scales: Array, variances: Array, format: Format) -> Array:
    """Return the scale within an octave that puts each channel's largest weights nearest to a float grid.

    `matrix` is outputs x columns, and `scales` has a power of two for each output. A weight's relative error then
    depends on its mantissa alone, so one histogram of the mantissas tells the loss of every scale.
    """
    bins = 1 << _MANTISSA_BITS
    variances = np.maximum(variances[: matrix.shape[1]], 0)
    importance = np.square(matrix / scales[:, None]) * (variances + variances.mean() / 2 + 1e-30)
    places = (matrix.view(np.int32) >> (23 - _MANTISSA_BITS) & (bins - 1)) + bins * np.arange(len(matrix))[:, None]
    histograms = np.bincount(places.ravel(), importance.ravel(), bins * len(matrix)).reshape(-1, bins)
    shifted = (1 + (np.arange(bins)[:, None] + 0.5) / bins) / _SHIFTS
    losses = histograms @ np.square(format.round(shifted).astype(np.float64) / shifted - 1)
    choices = scales[:, None] * _SHIFTS
    with np.errstate(over="ignore"):
        losses[:, 1:][(choices.astype(np.float16) != choices)[:, 1:]] = np.inf
    return np.asarray(scales * _SHIFTS[losses.argmin(1)])
