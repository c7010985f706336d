"""The boxes of one picture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.data.samples import Placement

CONFIDENT = 0.25  # the score from which a detector's user would see a box
_PAIRS = 1 << 14  # are compared at once, which bounds the memory that a crowded picture takes


@dataclass(frozen=True)
class Boxes:
    """Boxes with `corners` left, top, right and bottom. A label's score is 1, and a `crowd` is not counted.

    `extras` has an item for each box: its keypoints, mask or rotated corners, or the columns that those are made of.
    """

    corners: Array
    classes: Array
    scores: Array
    crowd: Array | None = None
    extras: Any = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Array | slice) -> "Boxes":
        crowd, extras = (None if each is None else each[chosen] for each in (self.crowd, self.extras))
        return Boxes(self.corners[chosen], self.classes[chosen], self.scores[chosen], crowd, extras)

    @property
    def have_area(self) -> Array:
        return np.asarray((self.corners[:, 2:] > self.corners[:, :2]).all(1))

    def best(self, min_score: float, limit: int) -> "Boxes":
        """Return the boxes with the highest scores, in order. A box with a NaN is no box."""
        found = np.flatnonzero(self.scores >= min_score)
        found = found[np.isfinite(self.corners[found]).all(1) & (self.classes[found] >= 0)]
        return self[found[np.argsort(-self.scores[found], kind="stable")[:limit]]]

    def suppressed(self, overlaps: "Similarity", max_overlap: float, enough: Callable[[Array], bool]) -> "Boxes":
        """Apply non-maximum suppression within each class, to boxes in order, until the kept scores are `enough`."""

        def clashes(first: Array, second: Array) -> Array:
            return compare(self[first], self[second], overlaps) > max_overlap

        # Most are never reached, so each block is compared only with itself and with what was kept before it.
        kept = np.zeros(0, np.intp)
        for start in range(0, len(self), 128):
            block = np.arange(start, min(start + 128, len(self)))
            block = block[~clashes(kept, block).any(0)]
            within, alive = np.triu(clashes(block, block), 1), np.ones(len(block), bool)
            for index in np.flatnonzero(within.any(1)):
                if alive[index]:
                    alive &= ~within[index]
            kept = np.concatenate([kept, block[alive]])
            if enough(self.scores[kept]):
                break
        return self[kept]


Similarity = Callable[[Boxes, Boxes], Array]
"""From found boxes and as many wanted ones to how alike each pair is, from 0 to 1."""


def compare(got: Boxes, want: Boxes, similarity: Similarity) -> Array:
    """Return the similarity of every found box to every wanted one. Between classes it is 0."""
    table = np.zeros((len(got), len(want)))
    rows, columns = np.nonzero(got.classes[:, np.newaxis] == want.classes)
    for start in range(0, len(rows), _PAIRS):
        ours, theirs = rows[start : start + _PAIRS], columns[start : start + _PAIRS]
        with np.errstate(all="ignore"):
            table[ours, theirs] = np.nan_to_num(similarity(got[ours], want[theirs]), posinf=0)
    return table


def box_overlap(got: Boxes, want: Boxes) -> Array:
    """Return each pair's intersection over union or, as in COCO, the share of a box that lies in a crowd."""
    first, second = got.corners, want.corners
    shared = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(1)
    ours, theirs = ((each[:, 2:] - each[:, :2]).prod(1) for each in (first, second))
    crowd = False if want.crowd is None else want.crowd
    return np.asarray(shared / np.maximum(np.where(crowd, ours, ours + theirs - shared), 1e-12))


def to_corners(centres: Array) -> Array:
    """Convert boxes from centre, width and height to corners."""
    return np.hstack([centres[:, :2] - centres[:, 2:] / 2, centres[:, :2] + centres[:, 2:] / 2])


def hull(points: Array) -> Array:
    """Return the corners of the upright box around points, which lie along the last axis but one."""
    return np.concatenate([points.min(-2), points.max(-2)], -1)


def onto_picture(points: Array, placement: Placement) -> Array:
    """Convert points, with x and y along the last axis, from the input's pixels to fractions of the picture."""
    return np.asarray((points - placement.corner) / placement.resized)
