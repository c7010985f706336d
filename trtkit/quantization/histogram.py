"""A histogram of magnitudes that needs no known range, merges by addition and does not depend on order.

A value's bin is the top 15 bits of its float32 magnitude, which gives 128 bins to each power of two.
"""

import sys
from dataclasses import dataclass, field

import numpy as np

from trtkit.graph.edit import Array

BINS = 1 << 15
INFINITY_BIN = 0x7F80
EDGES = (np.arange(INFINITY_BIN + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_HIGH_HALF = int(sys.byteorder == "little")
_CHUNK = 1 << 18  # bincount widens its input to 64 bits, which is quick only while that fits in the cache


def finite_peak(array: Array) -> tuple[float, bool]:
    """The largest finite magnitude, and whether every value is finite."""
    peak = float(np.maximum(array.max(initial=0), -array.min(initial=0)))
    if np.isfinite(peak):
        return peak, True
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)), False


@dataclass
class Histogram:
    """`peak` is the exact largest magnitude. Zeros are left out, since every range represents them exactly."""

    counts: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))
    peak: float = 0.0

    def add(self, array: Array) -> bool:
        """Count the values, and say whether all were finite."""
        high = np.ascontiguousarray(array, np.float32).reshape(-1).view(np.uint16)[_HIGH_HALF::2]
        for start in range(0, len(high), _CHUNK):
            signed = np.bincount(high[start : start + _CHUNK])
            self.counts[: len(signed)] += signed[:BINS]
            self.counts[: len(signed[BINS:])] += signed[BINS:]
        self.counts[0] = 0
        peak, finite = finite_peak(array)
        self.peak = max(self.peak, peak)
        return finite

    def occupied(self) -> tuple[Array, Array]:
        """The edges of the bins from the lowest to the highest in use, and their counts."""
        (used,) = np.nonzero(self.counts[:INFINITY_BIN])
        if not len(used):
            return np.zeros(1), np.zeros(0)
        first, last = used[0], used[-1] + 1
        return np.minimum(EDGES[first : last + 1], self.peak), self.counts[first:last].astype(np.float64)

    def linear(self, bins: int) -> Array:
        """The counts in equal bins from zero to the peak."""
        edges, counts = self.occupied()
        below = np.interp(np.linspace(0, self.peak, bins + 1), edges, np.concatenate([[0], np.cumsum(counts)]))
        below[-1] = counts.sum()
        return np.asarray(np.diff(below))
