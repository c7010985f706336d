"""One labelled object, whatever file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtkit.core.arrays import Array
from trtkit.evaluation.boxes.geometry import Boxes, hull
from trtkit.evaluation.grids import Orientation


@dataclass(frozen=True, slots=True)
class Annotation:
    """An object of the class `index`, in fractions of its picture.

    Its mask is `outlines`, which are rows of x and y, or `pixels`. `keypoints` are rows of x, y and visibility, and
    `sigmas` are their tolerances.
    """

    index: int
    corners: Array
    crowd: bool = False
    outlines: Sequence[Array] = ()
    pixels: Array | None = None
    keypoints: Array | None = None
    sigmas: Array | None = None
    area: float | None = None

    @property
    def polygons(self) -> Sequence[Array]:
        """The outlines, or else that of the box."""
        return self.outlines or [self.corners[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)]

    def turned(self, orientation: Orientation) -> "Annotation":
        """Return an object that was labelled on a picture's stored pixels as a viewer shows it."""
        points = self.keypoints
        return replace(
            self,
            corners=hull(orientation.points(self.corners.reshape(2, 2))),
            outlines=[orientation.points(each) for each in self.outlines],
            pixels=None if self.pixels is None else orientation.pixels(self.pixels),
            keypoints=None if points is None else np.hstack([orientation.points(points[:, :2]), points[:, 2:]]),
        )


def boxes_of(annotations: Sequence[Annotation]) -> Boxes:
    corners = np.array([each.corners for each in annotations], np.float64).reshape(-1, 4)
    classes = np.array([each.index for each in annotations], int)
    return Boxes(corners, classes, np.ones(len(classes)), np.array([each.crowd for each in annotations], bool))
