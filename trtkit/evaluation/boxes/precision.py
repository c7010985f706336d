"""COCO's mAP. pycocotools matches each picture's boxes. The averaging is here, since the bootstrap needs weights."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from trtkit.core.arrays import Array
from trtkit.evaluation.boxes.geometry import Boxes
from trtkit.evaluation.metric import Metric, Total

OVERLAPS = 10  # COCO's thresholds, from 0.5 to 0.95
_RECALLS = np.linspace(0, 1, 101)
_WRONG, _RIGHT, _IGNORED = 0, 1, 2


@dataclass(frozen=True, slots=True)
class Matches:
    """A picture's boxes, with what each is at every threshold, and the classes of those that were `wanted`."""

    classes: Array
    scores: Array
    states: Array
    wanted: Array


class AveragePrecision(Metric):
    """The wanted boxes are those with a score of at least `truth_from`."""

    def __init__(self, truth_from: float = 0) -> None:
        self._truth_from = truth_from

    def measure(self, got: Boxes, want: Boxes) -> Matches:
        # A box with no area, such as one in a letterbox's padding, does not even match itself.
        got, want = got[got.have_area], want[want.have_area & (want.scores >= self._truth_from)]
        crowd = np.zeros(len(want), bool) if want.crowd is None else want.crowd
        classes, scores = got.classes.astype(np.int32), got.scores.astype(np.float32)
        return Matches(classes, scores, _match(got, want, crowd), want.classes[~crowd].astype(np.int32))

    def total(self, kept: Sequence[Matches]) -> Total:
        if not self.judged(kept):
            return lambda counts: {"map": math.nan, "map50": math.nan}
        curves = _Curves(kept)

        def figures(counts: Array) -> dict[str, float]:
            precision, wanted = curves.average(counts)
            by_overlap = precision[:, wanted > 0].mean(1) if wanted.any() else np.full(OVERLAPS, np.nan)
            return {"map": float(by_overlap.mean()), "map50": float(by_overlap[0])}

        return figures

    def judged(self, kept: Sequence[Matches]) -> int:
        return sum(len(each.wanted) for each in kept)

    def by_class(self, kept: Sequence[Matches]) -> dict[int, tuple[float, int]]:
        if not self.judged(kept):
            return {}
        curves = _Curves(kept)
        precision, wanted = curves.average(np.ones(len(kept)))
        figures = zip(precision.mean(0).tolist(), wanted.astype(int).tolist(), strict=True)
        return dict(zip(curves.classes.tolist(), figures, strict=True))


def _match(got: Boxes, want: Boxes, crowd: Array) -> Array:
    states = np.full((OVERLAPS, len(got)), _WRONG, np.int8)
    if not len(got) or not len(want):
        return states
    ours, theirs = (np.hstack([each[:, :2], each[:, 2:] - each[:, :2]]) for each in (got.corners, want.corners))
    # Most boxes are near no wanted one, and COCOeval would take far longer to say so.
    near = (mask.iou(ours, theirs, crowd.tolist()) >= 0.5) & (got.classes[:, np.newaxis] == want.classes)
    if not near.any():
        return states
    with redirect_stdout(io.StringIO()):
        found = _annotations(ours, got, np.zeros(len(got), bool), near.any(1))
        scoring = COCOeval(_annotations(theirs, want, crowd, near.any(0)), found, "bbox")
        scoring.params.areaRng = [[0, math.inf]]
        scoring.evaluate()
    for result in filter(None, scoring.evalImgs):
        right = np.where(result["dtMatches"] > 0, _RIGHT, _WRONG)
        states[:, np.array(result["dtIds"], np.intp) - 1] = np.where(result["dtIgnore"], _IGNORED, right)
    return states


def _annotations(sized: Array, boxes: Boxes, crowd: Array, chosen: Array) -> COCO:
    annotations = [
        {
            "id": index + 1,
            "image_id": 0,
            "category_id": int(boxes.classes[index]),
            "bbox": sized[index].tolist(),
            "area": 1,
            "score": float(boxes.scores[index]),
            "iscrowd": int(crowd[index]),
        }
        for index in np.flatnonzero(chosen).tolist()
    ]
    categories = [{"id": each} for each in set(boxes.classes[chosen].tolist())]
    coco = COCO()
    coco.dataset = {"images": [{"id": 0}], "categories": categories, "annotations": annotations}
    coco.createIndex()
    return coco


class _Curves:
    """The precision-recall curves of every class at every threshold, laid end to end and sorted once.

    Only a right box can raise a curve, so the far more numerous wrong ones enter as a running count.
    """

    def __init__(self, kept: Sequence[Matches]) -> None:
        numbers = np.arange(len(kept))
        self.classes, self._wanted = np.unique(np.concatenate([each.wanted for each in kept]), return_inverse=True)
        self._wanted_in = np.repeat(numbers, [len(each.wanted) for each in kept])
        classes = np.concatenate([each.classes for each in kept])
        order = np.lexsort((-np.concatenate([each.scores for each in kept]), classes))
        order = order[np.isin(classes[order], self.classes)]
        classes = np.searchsorted(self.classes, classes[order])
        self._pictures = np.repeat(numbers, [len(each.scores) for each in kept])[order]
        states = np.concatenate([each.states for each in kept], axis=1)[:, order]
        thresholds, self._boxes = np.nonzero(states)
        self._right = states[thresholds, self._boxes] == _RIGHT
        self._curve = thresholds * len(self.classes) + classes[self._boxes]
        self._first_box = np.searchsorted(classes, classes[self._boxes])
        self._bounds = np.searchsorted(self._curve, np.arange(OVERLAPS * len(self.classes) + 1))

    def average(self, counts: Array) -> tuple[Array, Array]:
        """Return the average precision by threshold and class, and the number of wanted boxes by class."""
        wanted = np.bincount(self._wanted, counts[self._wanted_in], len(self.classes))
        weights = counts[self._pictures]
        listed = weights[self._boxes]
        boxes, right, ignored = map(_running, (weights, listed * self._right, listed * ~self._right))
        starts, ends = self._bounds[:-1], self._bounds[1:]
        first = starts[self._curve]
        judged = boxes[self._boxes + 1] - boxes[self._first_box] - (ignored[1:] - ignored[first])
        precision = (right[1:] - right[first]) / np.maximum(judged, 1)
        # The best precision from here to the curve's end. The offset keeps later curves from reaching back.
        best = np.maximum.accumulate((precision - 2 * self._curve)[::-1])[::-1] + 2 * self._curve
        needed = np.tile(_boxes_for_recalls(wanted), (OVERLAPS, 1))
        reached = np.maximum(np.searchsorted(right[1:], right[starts, np.newaxis] + needed), starts[:, np.newaxis])
        at_recalls = np.where(reached < ends[:, np.newaxis], np.append(best, 0)[reached], 0)
        return at_recalls.mean(1).reshape(OVERLAPS, -1), wanted


def _running(values: Array) -> Array:
    return np.concatenate([[0], np.cumsum(values, dtype=np.float64)])


def _boxes_for_recalls(wanted: Array) -> Array:
    """Return the fewest right boxes that reach each recall, with the division rounded as in pycocotools."""
    total = np.maximum(wanted, 1)[:, np.newaxis]
    nearest = np.round(total * _RECALLS)
    return np.asarray(nearest + (nearest / total < _RECALLS))
