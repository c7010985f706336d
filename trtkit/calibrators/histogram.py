"""A histogram of magnitudes that needs no known range, merges by addition and does not depend on order.

A value's bin is the top 15 bits of its float32 magnitude, which gives 128 bins to each power of two.
"""

from dataclasses import dataclass, field

import numpy as np

from trtkit.core.arrays import Array, peak
from trtkit.runtime.inference.histogram import BINS

INFINITY_BIN = 0x7F80
EDGES = (np.arange(INFINITY_BIN + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_CHUNK = 1 << 18  # bincount takes 64 bits a value; smaller chunks have threads queue for the interpreter more often


@dataclass
class Histogram:
    """Counts of magnitudes.

    `peak` is the exact largest magnitude. Zeros are left out, since every range represents them exactly.
    """

    counts: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))
    peak: float = 0.0

    def add(self, array: Array) -> bool:
        """Count the values, and say whether all were finite."""
        bits = np.ascontiguousarray(array, np.float32).reshape(-1).view(np.uint32)
        top = 0
        for start in range(0, len(bits), _CHUNK):
            bins = bits[start : start + _CHUNK] << 1  # without the sign
            counts = np.bincount(np.right_shift(bins, 17, out=bins))
            self.counts[1 : len(counts)] += counts[1:]
            top = max(top, len(counts) - 1)
        if top >= INFINITY_BIN or EDGES[top + 1] > self.peak:  # or another pass could find no new peak
            self.peak = max(self.peak, peak(array))
        return top < INFINITY_BIN

    def occupied(self) -> tuple[Array, Array]:
        """Return the edges of the bins from the lowest to the highest in use, and their counts."""
        (used,) = np.nonzero(self.counts[:INFINITY_BIN])
        if not len(used):
            return np.zeros(1), np.zeros(0)
        first, last = used[0], used[-1] + 1
        return np.minimum(EDGES[first : last + 1], self.peak), self.counts[first:last].astype(np.float64)

    def linear(self, bins: int) -> Array:
        """Return the counts in equal bins from zero to the peak."""
        edges, counts = self.occupied()
        below = np.interp(np.linspace(0, self.peak, bins + 1), edges, np.concatenate([[0], np.cumsum(counts)]))
        below[-1] = counts.sum()
        return np.asarray(np.diff(below))
