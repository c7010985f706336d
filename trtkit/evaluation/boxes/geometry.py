"""The boxes of one picture."""

from dataclasses import dataclass, replace

import numpy as np

from trtkit.core.arrays import Array
from trtkit.data.samples import Placement

CONFIDENT = 0.25  # the score from which a detector's user would see a box


@dataclass(frozen=True)
class Boxes:
    """Boxes with `corners` left, top, right and bottom. A label's score is 1, and a `crowd` is not counted."""

    corners: Array
    classes: Array
    scores: Array
    crowd: Array | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Array | slice) -> "Boxes":
        crowd = None if self.crowd is None else self.crowd[chosen]
        return Boxes(self.corners[chosen], self.classes[chosen], self.scores[chosen], crowd)

    @property
    def have_area(self) -> Array:
        return np.asarray((self.corners[:, 2:] > self.corners[:, :2]).all(1))

    def best(self, min_score: float, limit: int) -> "Boxes":
        """Return the boxes with the highest scores, in order. A box with a NaN is no box."""
        found = np.flatnonzero(self.scores >= min_score)
        found = found[np.isfinite(self.corners[found]).all(1) & (self.classes[found] >= 0)]
        return self[found[np.argsort(-self.scores[found], kind="stable")[:limit]]]

    def suppressed(self, max_overlap: float, limit: int) -> "Boxes":
        """Apply non-maximum suppression within each class, to boxes that are in order."""
        # Most are never reached, so each block is compared only with itself and with what was kept before it.
        kept = np.zeros(0, np.intp)
        for start in range(0, len(self), 128):
            block = np.arange(start, min(start + 128, len(self)))
            block = block[~self._clashes(kept, block, max_overlap).any(0)]
            clashes, alive = np.triu(self._clashes(block, block, max_overlap), 1), np.ones(len(block), bool)
            for index in np.flatnonzero(clashes.any(1)):
                if alive[index]:
                    alive &= ~clashes[index]
            kept = np.concatenate([kept, block[alive]])
            if len(kept) >= limit:
                break
        return self[kept[:limit]]

    def _clashes(self, first: Array, second: Array, max_overlap: float) -> Array:
        same: Array = self.classes[first, np.newaxis] == self.classes[second]
        return same & (overlap(self.corners[first], self.corners[second]) > max_overlap)


def overlap(first: Array, second: Array) -> Array:
    """Return the intersection over union of every pair of corners."""
    ours, theirs = first.T[:, :, np.newaxis], second.T
    width, height = (np.minimum(ours[i + 2], theirs[i + 2]) - np.maximum(ours[i], theirs[i]) for i in (0, 1))
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    areas = [(each[2] - each[0]) * (each[3] - each[1]) for each in (ours, theirs)]
    result: Array = shared / np.maximum(areas[0] + areas[1] - shared, 1e-12)
    return result


def to_corners(centres: Array) -> Array:
    """Convert boxes from centre, width and height to corners."""
    return np.hstack([centres[:, :2] - centres[:, 2:] / 2, centres[:, :2] + centres[:, 2:] / 2])


def onto_picture(boxes: Boxes, placement: Placement, normalized: bool) -> Boxes:
    """Convert boxes from the input's pixels, or its fractions if `normalized`, to fractions of the picture."""
    canvas, corner, resized = (np.tile(pair, 2) for pair in (placement.canvas, placement.corner, placement.resized))
    corners = (boxes.corners * (canvas if normalized else 1) - corner) / resized
    # Only a picture file says for certain how large the input is.
    return replace(boxes, corners=corners.clip(0, 1) if placement.path else corners)
