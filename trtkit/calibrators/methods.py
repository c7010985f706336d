"""From a histogram to a range: the magnitude that a format's largest value stands for."""

import numpy as np

from trtkit.calibrators.histogram import Histogram
from trtkit.core.arrays import Array
from trtkit.quantization.formats import INT8, Format, power_of_two_above

LEVELS = int(INT8.largest)
ENTROPY_BINS = 2048  # as in TensorRT's calibrator
SHARPNESS = 12  # a cut with 6% more divergence than the least has half its weight in the mean
MOST_CLIPPED = 0.1  # of the values. A cut that keeps almost nothing scores a perfect 0, as P and Q are then one spike
HEADROOM = 1.5  # times the peak. It costs FP8 only its smallest values, which lie 15 powers of two further down


def choose_range(histogram: Histogram, method: str, percentile: float = 99.99, format: Format = INT8) -> float:
    if not histogram.counts.any():
        return 1.0  # any range will do for a tensor of zeros, but TensorRT refuses a scale of 0
    if method == "entropy":
        return by_entropy(histogram)
    if method == "percentile":
        return by_percentile(histogram, percentile)
    # A floating-point format's error is relative to each value, so clipping buys it nothing.
    if method == "max" or not format.dtype.is_integer():
        return histogram.peak
    return by_squared_error(histogram, clipping_weight=1)


def with_headroom(peak: float, format: Format) -> float:
    """Return a range with room to spare.

    A floating-point format can afford room for larger values than the samples had.
    """
    return format.largest * float(power_of_two_above(np.array(HEADROOM * (peak or 1) / format.largest)))


def by_percentile(histogram: Histogram, percentile: float) -> float:
    edges, counts = histogram.occupied()
    below = np.cumsum(counts)
    return float(edges[1 + min(int(np.searchsorted(below, below[-1] * percentile / 100)), len(counts) - 1)])


def by_squared_error(histogram: Histogram, clipping_weight: float) -> float:
    """Return the range with the least rounding and clipping error.

    Which of the two hurts a model more varies, so `--method auto` searches over the weight.
    """
    if not histogram.counts.any():
        return 1.0
    edges, counts = histogram.occupied()
    values = ((edges[:-1] + edges[1:]) / 2)[counts > 0]
    counts = counts[counts > 0]
    best, span = histogram.peak / 8, 3.0  # in powers of two, to each side
    for _ in range(3):
        limits = np.minimum(best * 2 ** np.linspace(span, -span, 17), histogram.peak)[:, None]
        # Averaging the rounding error over a step keeps the choice from following the pattern of the bins.
        rounding = np.minimum(values**2, (limits / LEVELS) ** 2 / 12)
        errors = np.where(values > limits, clipping_weight * (values - limits) ** 2 + rounding, rounding) @ counts
        best, span = float(limits[errors.argmin(), 0]), span / 8
    return best


def by_entropy(histogram: Histogram) -> float:
    """Return the cut whose clipped distribution P is closest, in KL divergence, to Q, its 128-level version.

    Q is flat over the occupied bins of a level, so every cut can be scored at once from running sums.
    """
    counts = histogram.linear(ENTROPY_BINS)
    counts /= counts.sum()
    mass, occupied, p_log_p = (
        np.concatenate([[0], np.cumsum(part)]) for part in (counts, counts > 0, counts * _log(counts))
    )
    cuts = np.arange(LEVELS + 1, ENTROPY_BINS + 1)
    bounds = -(-cuts[:, None] * np.arange(LEVELS + 2) // (LEVELS + 1))
    level_mass, level_bins = np.diff(mass[bounds]), np.diff(occupied[bounds])
    log_q = _log(level_mass / np.maximum(level_bins, 1) / np.maximum(mass[cuts, None], 1e-300))
    clipped = np.maximum(1 - mass[cuts], 0)
    last = counts[cuts - 1] + clipped
    divergence = p_log_p[cuts - 1] + last * _log(last) - (level_mass * log_q).sum(1) - clipped * log_q[:, -1]
    divergence[(counts[cuts - 1] == 0) | (clipped > MOST_CLIPPED)] = np.inf
    if np.isinf(divergence).all():
        return histogram.peak
    # The curve is jagged, and its lowest point jumps by tens of percent when a GPU rounds differently from a CPU.
    # A mean of the cuts, weighted steeply towards the lowest, does not.
    divergence = np.maximum(divergence, 1e-12)
    cut = np.exp(np.average(np.log(cuts), weights=(divergence.min() / divergence) ** SHARPNESS / cuts))
    return min(float(cut) / ENTROPY_BINS, 1) * histogram.peak


def _log(values: Array) -> Array:
    return np.log(np.maximum(values, 1e-300))
