"""Laying one grid of pixels over another: a model's coarse output over the picture, or a label over a turned one."""

from dataclasses import dataclass

import numpy as np

from trtkit.core.arrays import Array
from trtkit.data.samples import Placement

WHOLE = Placement((1, 1), (1, 1), (1, 1))  # a picture that fills its input
DRAWN_SIDE = 480  # pixels along the longer side of a mask in a report


def positions(placement: Placement, shape: tuple[int, ...], cells: tuple[int, ...]) -> list[Array]:
    """Return where the rows and the columns of a grid over the picture lie in one of `cells` over the input."""
    at = placement
    return [
        ((np.arange(points) + 0.5) / points * at.resized[axis] + at.corner[axis]) / at.canvas[axis] * count
        for points, count, axis in zip(shape, cells, (1, 0), strict=True)
    ]


def neighbours(places: Array, cells: int) -> tuple[Array, Array, Array]:
    """Return the two cells around each position, and the second's weight in a linear interpolation."""
    places = (places - 0.5).clip(0, cells - 1)
    first = places.astype(np.intp)
    return first, np.minimum(first + 1, cells - 1), (places - first).astype(np.float32)


def at_most(shape: tuple[int, int], side: int) -> tuple[int, int]:
    """Return a shape in the same proportions that is no longer than `side`."""
    factor = min(1, side / max(shape))
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def resized(pixels: Array, shape: tuple[int, int]) -> Array:
    """Return the nearest pixel for each point of another grid."""
    rows, columns = (each.astype(np.intp) for each in positions(WHOLE, shape, pixels.shape))
    return np.asarray(pixels.take(rows, 0).take(columns, 1))


@dataclass(frozen=True)
class Orientation:
    """What a viewer does to the stored pixels of a picture with this EXIF `tag`."""

    tag: int = 1

    @property
    def swaps(self) -> bool:
        return self.tag in (5, 6, 7, 8)

    @property
    def _flips(self) -> tuple[bool, bool]:
        """Whether x and y are reversed, after any swap."""
        return self.tag in (2, 3, 6, 7), self.tag in (3, 4, 7, 8)

    def points(self, points: Array) -> Array:
        """Turn rows of x and y from 0 to 1."""
        points = points[:, ::-1] if self.swaps else points
        return np.where(self._flips, 1 - points, points)

    def pixels(self, pixels: Array) -> Array:
        across, down = (-1 if flips else 1 for flips in self._flips)
        return (pixels.T if self.swaps else pixels)[::down, ::across]
