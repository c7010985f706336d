"""Boxes with keypoints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pycocotools.cocoeval import Params

from trtkit.core.arrays import Array, Arrays
from trtkit.data.samples import Placement, Size
from trtkit.evaluation.boxes.annotation import Annotation
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, Similarity, box_overlap, onto_picture
from trtkit.evaluation.boxes.layout import Layout
from trtkit.evaluation.boxes.precision import Criterion
from trtkit.evaluation.boxes.recognition import LARGEST_FRACTION, Beside, Head, are_fractions
from trtkit.evaluation.grids import WHOLE
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.stand_ins import BoxChange
from trtkit.evaluation.task import Output, Task, Unread, View
from trtkit.evaluation.tasks.detect import Detect

COCO_SIGMAS = Params("keypoints").kpt_oks_sigmas
FILLED = 0.53  # the share of its box that an object is taken to fill where no area is given, as in Ultralytics
VISIBLE = 0.5
FOLLOWS = 0.7  # the correlation from which a column moves with the boxes: they then explain half its variance
_LIMBS = (  # between COCO's keypoints
    *((15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8), (7, 9), (8, 10)),
    *((1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
)


@dataclass(frozen=True)
class Keypoints:
    """Each box's `points` and its area, in fractions of a picture of `size`. Only those that are `visible` count."""

    points: Array
    visible: Array
    areas: Array
    sigmas: Array
    size: Size

    def __getitem__(self, chosen: Array | slice) -> "Keypoints":
        return Keypoints(self.points[chosen], self.visible[chosen], self.areas[chosen], self.sigmas, self.size)


def keypoint_similarity(got: Boxes, want: Boxes) -> Array:
    """Return each pair's object keypoint similarity, as pycocotools defines it."""
    ours, theirs = got.extras, want.extras
    blank = ~theirs.visible.any(1)
    # An object with no keypoints takes any that lie within its own size of it.
    low, high = want.corners[:, np.newaxis, :2], want.corners[:, np.newaxis, 2:]
    targets = np.where(blank[:, None, None], ours.points.clip(2 * low - high, 2 * high - low), theirs.points)
    squares = np.square((ours.points - targets) * theirs.size).sum(2)
    areas = theirs.areas[:, np.newaxis] * np.prod(theirs.size) + np.spacing(1)
    counted = theirs.visible | blank[:, np.newaxis]
    closeness = np.exp(-squares / (2 * areas * np.square(2 * theirs.sigmas)))
    return np.asarray(np.where(counted, closeness, 0).sum(1) / counted.sum(1))


def _nearness(got: Boxes, want: Boxes) -> Array:
    """Return a similarity that falls with the distance, as an overlap does. That of COCO falls with its square."""
    return np.asarray(1 - np.sqrt(np.abs(1 - keypoint_similarity(got, want))))


class _PoseChange(BoxChange):
    """The change of the boxes, and that of each confident candidate's keypoints against its own.

    Past NMS a neighbour may have won, whose keypoints are other ones but no worse.
    """

    def __init__(self, task: "Pose") -> None:
        super().__init__([Criterion()])
        self._task = task

    def measure(self, got: Arrays, want: Arrays, sample: Sample, answers: tuple[Boxes, Boxes]) -> Array:
        with np.errstate(all="ignore"):
            ours, theirs = self._task.confident_boxes(got, want, sample)
            errors = np.fmin(np.square(2 * (1 - _nearness(ours, theirs))), 1)
        squares = np.square(theirs.scores) * theirs.have_area
        return np.array([*super().measure(got, want, sample, answers), squares @ errors, squares.sum()])

    def values(self, kept: Sequence[Array]) -> dict[str, float]:
        found, (errors, squares) = super().values([each[:2] for each in kept]), np.sum(kept, 0)[2:].tolist()
        return {"the change of the keypoints": errors / squares, **found} if found and squares else found


class Pose(Detect):
    """Each of the `points` is x and y, and perhaps a visibility."""

    kind = "pose"
    shapes = "boxes with keypoints"
    gated = ("map",)
    default_drop = 0.012  # YOLOv8n loses 1.6 points of keypoint mAP at 0.021
    criteria = Criterion("keypoint_map", keypoint_similarity, lambda want: ~want.extras.visible.any(1), 20), Criterion()

    def __init__(self, layout: Layout, outputs: Sequence[Output], points: int, step: int) -> None:
        super().__init__(layout, outputs, f"{points} keypoint{'s' * (points > 1)}")
        self.points, self.step = points, step
        self.stand_in = _PoseChange(self)

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        if (head := Head.find(output, others, given)) is None:
            return None

        def suits(values: Array, name: str | None) -> bool:
            """Return whether the first two columns can be a point. From 0 to 1 they are likelier scores."""
            first = values[:, np.newaxis, :2]
            return first.shape[2] == 2 and (
                not are_fractions(first) or _follow(first, head.boxes) or (given and not len(first))
            )

        found = list(head.extras(suits))
        ways = [(each, step) for each in found for step in (3, 2) if each.values.shape[1] % step == 0]
        evident = [(each, step) for each, step in ways if _are_keypoints(each, head.boxes, step)]
        for each, step in evident or (ways if given else ()):
            return cls(each.layout, (output, *others), each.values.shape[1] // step, step)
        return None

    def placed(self, boxes: Boxes, outputs: Arrays, sample: Sample) -> Boxes:
        boxes, placement = super().placed(boxes, outputs, sample), sample.placement or WHOLE
        table = boxes.extras.reshape(len(boxes), self.points, self.step)
        visible = (table[..., 2:] >= VISIBLE).all(2)
        visible |= ~visible.any(1, keepdims=True)
        points = onto_picture(table[..., :2] * self.layout.unit(sample), placement)
        # Against the reference there is no benchmark to follow, so other keypoints are held as tightly as a person's.
        sigmas = COCO_SIGMAS if self.points == len(COCO_SIGMAS) else np.median(COCO_SIGMAS)
        return replace(boxes, extras=Keypoints(points, visible, _areas(boxes), sigmas, placement.size))

    def label(self, annotations: Sequence[Annotation], placement: Placement) -> Boxes:
        boxes = super().label(annotations, placement)
        table, areas = np.zeros((len(boxes), self.points, 3)), _areas(boxes)
        # Ultralytics' tolerances, unless the labels have their own.
        sigmas = COCO_SIGMAS if self.points == len(COCO_SIGMAS) else np.array(1 / self.points)
        for row, each in enumerate(annotations):
            table[row] = 0 if each.keypoints is None else each.keypoints
            areas[row] = each.area or areas[row]
            sigmas = sigmas if each.sigmas is None else each.sigmas
        return replace(boxes, extras=Keypoints(table[..., :2], table[..., 2] > 0, areas, sigmas, placement.size))

    def smooth_similarities(self) -> Sequence[Similarity]:
        return _nearness, box_overlap

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        """Yield the keypoints too: the similarity reads no visibility, and hardly feels one point among many."""
        yield from super().unread(got, want, sample, confirmed)
        assert self.layout.extras
        rows, places = self.confident_pairs(got, want, sample)
        ours, theirs = (self.layout.rows(self.layout.extras, each, sample) for each in (got, want))
        yield self.layout.extras.output, ours[rows], theirs[places]

    def drawn(self, view: View, shown: Boxes) -> View:
        pairs = [*(_LIMBS if self.points == len(COCO_SIGMAS) else ()), *((each, each) for each in range(self.points))]
        points = shown.extras.points
        visible = shown.extras.visible & np.isfinite(points).all(2)
        lines = [line for pair in pairs for line in points[visible[:, pair].all(1)][:, pair].reshape(-1, 4).tolist()]
        return replace(view, lines=lines)


def _areas(boxes: Boxes) -> Array:
    return np.asarray(FILLED * (boxes.corners[:, 2:] - boxes.corners[:, :2]).prod(1))


def _follow(points: Array, boxes: Array) -> bool:
    """Return whether each of the boxes' points moves with them."""
    if not len(points):
        return False
    ours, theirs = (each - each.mean(0, np.float64) for each in (points, boxes[:, np.newaxis, :2]))
    return bool(((ours * theirs).mean(0) > FOLLOWS * ours.std(0) * theirs.std(0)).all())


def _are_keypoints(beside: Beside, boxes: Array, step: int) -> bool:
    """Return whether the columns are points that move with the boxes, or are pixels with a visibility or in a box."""
    if not len(boxes):
        return False
    table = beside.values.reshape(len(boxes), -1, step)
    points, sure = table[..., :2], beside.scores >= min(CONFIDENT, beside.scores.max())
    if _follow(points, boxes):
        return True
    if beside.layout.normalized or not (points[sure].mean(0) > LARGEST_FRACTION).all():
        return False
    near = (np.abs(points[sure] - boxes[sure, np.newaxis, :2]) <= boxes[sure, np.newaxis, 2:]).mean(0) > 0.5
    return are_fractions(table[..., 2]) if step == 3 else bool(near.all())
