"""Boxes with an angle."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import InputError
from trtkit.data.samples import Placement
from trtkit.evaluation.boxes.annotation import Annotation
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, box_overlap, hull, onto_picture
from trtkit.evaluation.boxes.precision import Criterion
from trtkit.evaluation.boxes.recognition import Beside, Head, are_fractions
from trtkit.evaluation.grids import WHOLE
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Output, Task, View
from trtkit.evaluation.tasks.detect import FAINT, Detect

_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


def rotated_overlap(got: Boxes, want: Boxes) -> Array:
    """Return each pair's exact intersection over union or, as in COCO, the share of a box that lies in a crowd."""
    overlaps, near = np.zeros(len(got)), box_overlap(got, want) > 0
    ours, theirs = got.extras[near], want.extras[near]
    # In coordinates that make the wanted box the unit square, the other's outline can be pressed onto that square.
    # It then encloses just what they share.
    across, down, points = theirs[:, 1:2] - theirs[:, :1], theirs[:, 3:] - theirs[:, :1], ours - theirs[:, :1]
    starts = np.stack([_cross(points, down), _cross(across, points)], 2) / _cross(across, down)[..., np.newaxis]
    steps = np.roll(starts, -1, 1) - starts
    bends = np.concatenate([np.zeros_like(starts[..., :1]), -starts / steps, (1 - starts) / steps], 2)
    path = starts[:, :, None] + np.sort(np.nan_to_num(bends).clip(0, 1))[..., None] * steps[:, :, None]
    shared, area = _area(path.clip(0, 1).reshape(len(path), 20, 2)), _area(starts)
    overlaps[near] = shared / np.where(False if want.crowd is None else want.crowd[near], area, area + 1 - shared)
    return overlaps


class Rotated(Detect):
    """The angle is in radians, clockwise. A box's extras become its four corners, and its `corners` their hull."""

    kind = "rotated"
    shapes = "rotated boxes"
    criteria = (Criterion("map", rotated_overlap),)

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        def suits(values: Array, name: str | None) -> bool:
            named = name is None or any(each.name == name and each.is_named("angle|theta|rot") for each in others)
            return values.shape[1] == 1 and (given or named)

        head = Head.find(output, others, given)
        for each in head.extras(suits) if head else ():
            if given or _are_angles(each):
                # In one table the box has its centre and size. Beside a separate angle it may have its corners.
                joined = each.layout.extras is not None and each.layout.extras.output == output.name
                return cls(replace(each.layout, centred=each.layout.centred or joined), (output, *others), "an angle")
        return None

    def placed(self, boxes: Boxes, outputs: Arrays, sample: Sample) -> Boxes:
        low, high = boxes.corners[:, np.newaxis, :2], boxes.corners[:, np.newaxis, 2:]
        points = (low + high) / 2 + _turned(_SQUARE * (high - low).clip(0), boxes.extras[:, 0].astype(np.float64))
        points = onto_picture(points, sample.placement or WHOLE)
        return replace(boxes, corners=hull(points), extras=points)

    def label(self, annotations: Sequence[Annotation], placement: Placement) -> Boxes:
        """Return the smallest rectangle around each outline. A box with none is upright."""
        outlines = [np.vstack(each.polygons) for each in annotations]
        points = np.reshape([_rectangle(each * placement.size) / placement.size for each in outlines], (-1, 4, 2))
        return replace(super().label(annotations, placement), corners=hull(points), extras=points)

    def use_boxes_alone(self) -> None:
        raise InputError(
            "The model gives rotated boxes, and the labels have only upright ones. Give each label's four corners, "
            "or --task detect if the model's last column is no angle."
        )

    def drawn(self, view: View, shown: Boxes) -> View:
        captions = [caption for _, caption in view.boxes]
        return replace(view, boxes=list(zip(shown.extras.reshape(-1, 8).tolist(), captions, strict=True)))


def _are_angles(beside: Beside) -> bool:
    """Return whether a lone column is in radians, and is no score."""
    layout, values = beside.layout, beside.values
    if not len(values) or not layout.extras or np.quantile(np.abs(values), 0.99) > 2 * np.pi:
        return False
    if layout.extras.output != layout.boxes.output:
        return True
    if not layout.centred or (values == np.round(values)).all():
        return False
    if layout.labels or not are_fractions(values):
        return True
    # A class's score falls silent on the background with the others, unless the one before it is an objectness.
    background = beside.scores < FAINT
    alone = layout.boxes.transposed or (not layout.objectness and layout.classes != 1)
    return bool(alone and background.mean() > 0.5 and np.median(values[background]) > CONFIDENT)


def _cross(first: Array, second: Array) -> Array:
    return np.asarray(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0])


def _area(outlines: Array) -> Array:
    return np.asarray(np.abs(_cross(outlines, np.roll(outlines, -1, 1)).sum(1)) / 2)


def _turned(points: Array, angles: Array) -> Array:
    """Return the points turned by each angle."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.asarray(points @ np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1))


def _rectangle(outline: Array) -> Array:
    """Return the smallest rectangle around an outline. It lies along an edge, or else is found to half a degree."""
    edges = np.roll(outline, -1, 0) - outline
    angles = np.concatenate([np.arctan2(edges[:, 1], edges[:, 0])[:180], np.radians(np.arange(0, 90, 0.5))])
    hulls = hull(_turned(outline, -angles))
    best = int((hulls[:, 2:] - hulls[:, :2]).prod(1).argmin())
    low, high = hulls[best].reshape(2, 2)
    return np.asarray(_turned((low + high) / 2 + _SQUARE * (high - low), angles[best : best + 1])[0])
