"""COCO's mAP. pycocotools matches each picture's boxes. The averaging is here, since the bootstrap needs weights."""

import io
import math
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from trtkit.core.arrays import Array
from trtkit.evaluation.boxes.geometry import Boxes, Similarity, box_overlap, compare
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


@dataclass(frozen=True)
class Criterion:
    """What makes a box right for the figure `name`. A wanted box that is `ignored` may be found or not.

    A picture has at most `limit` boxes of a class, as in COCO, unless more than that are wanted.
    """

    name: str = "map"
    similarity: Similarity = box_overlap
    ignored: Callable[[Boxes], Array] = lambda want: np.zeros(len(want), bool)
    limit: int = 100


class AveragePrecision(Metric):
    """The mAP by each criterion, the main one first. The wanted boxes have a score of at least `truth_from`."""

    def __init__(self, *criteria: Criterion, truth_from: float = 0) -> None:
        self._criteria, self._truth_from = criteria or (Criterion(),), truth_from

    def measure(self, got: Boxes, want: Boxes) -> list[Matches]:
        # A box with no area, such as one in a letterbox's padding, does not even match itself.
        got, want = got[got.have_area], want[want.have_area & (want.scores >= self._truth_from)]
        return [_matches(got.best(-math.inf, len(got)), want, criterion) for criterion in self._criteria]

    def total(self, kept: Sequence[Sequence[Matches]]) -> Total:
        columns = [[each[place] for each in kept] for place in range(len(self._criteria))]
        curves = [_Curves(column) if any(len(each.wanted) for each in column) else None for column in columns]

        def figures(counts: Array) -> dict[str, float]:
            found: dict[str, float] = {}
            for criterion, curve in zip(self._criteria, curves, strict=True):
                precision, wanted = curve.average(counts) if curve else (np.zeros(0), np.zeros(0))
                by_overlap = precision[:, wanted > 0].mean(1) if wanted.any() else np.full(OVERLAPS, np.nan)
                found |= {criterion.name: float(by_overlap.mean()), f"{criterion.name}50": float(by_overlap[0])}
            return found

        return figures

    def judged(self, kept: Sequence[Sequence[Matches]]) -> int:
        return sum(len(each[0].wanted) for each in kept)

    def by_class(self, kept: Sequence[Sequence[Matches]]) -> dict[int, tuple[float, int]]:
        if not self.judged(kept):
            return {}
        curves = _Curves([each[0] for each in kept])
        precision, wanted = curves.average(np.ones(len(kept)))
        figures = zip(precision.mean(0).tolist(), wanted.astype(int).tolist(), strict=True)
        return dict(zip(curves.classes.tolist(), figures, strict=True))


def _matches(got: Boxes, want: Boxes, criterion: Criterion) -> Matches:
    """Match a picture's boxes, which are in order."""
    crowd = np.zeros(len(want), bool) if want.crowd is None else want.crowd
    ignored = crowd | criterion.ignored(want)
    counted = np.ones(len(got), bool)
    for index in np.unique(got.classes):
        if (want.classes[~ignored] == index).sum() <= criterion.limit:
            counted[np.flatnonzero(got.classes == index)[criterion.limit :]] = False
    got = got[counted]
    states = _match(compare(got, want, criterion.similarity), crowd, ignored)
    wanted = want.classes[~ignored].astype(np.int32)
    return Matches(got.classes.astype(np.int32), got.scores.astype(np.float32), states, wanted)


class _Matcher(COCOeval):  # type: ignore[misc]
    """pycocotools' matching on a table of similarities. An annotation's id is its row or column, from 1."""

    def __init__(self, similarities: Array, found: COCO, wanted: COCO) -> None:
        super().__init__(wanted, found, "bbox")
        self._similarities = similarities
        # What it ignores, without taking it for a crowd, is what has an area out of range.
        self.params.areaRng, self.params.maxDets = [[1, 1]], [len(similarities)]

    def computeIoU(self, image: int, group: int) -> Any:
        rows, columns = ([each["id"] - 1 for each in side[image, group]] for side in (self._dts, self._gts))
        return self._similarities[np.ix_(rows, columns)]


def _match(similarities: Array, crowd: Array, ignored: Array) -> Array:
    states = np.full((OVERLAPS, len(similarities)), _WRONG, np.int8)
    near = similarities >= 0.5
    if not near.any():
        return states
    # COCOeval tries every pair in Python. So it gets only boxes that are near others, with a category for each cluster.
    rows, columns = _clusters(near)
    with redirect_stdout(io.StringIO()):
        neither = np.zeros(len(rows), bool)
        scoring = _Matcher(similarities, _annotations(rows, neither, neither), _annotations(columns, crowd, ignored))
        scoring.evaluate()
    for result in filter(None, scoring.evalImgs):
        right = np.where(result["dtMatches"] > 0, _RIGHT, _WRONG)
        states[:, np.array(result["dtIds"], np.intp) - 1] = np.where(result["dtIgnore"], _IGNORED, right)
    return states


def _clusters(near: Array) -> tuple[Array, Array]:
    """Return a number for each row and column, which those that are linked share. It is 0 for one with no link."""
    columns, before = np.arange(1, near.shape[1] + 1), None
    while before is None or (columns != before).any():
        rows = (near * columns).max(1)
        before, columns = columns, (near * rows[:, np.newaxis]).max(0)
    return rows, columns


def _annotations(clusters: Array, crowd: Array, ignored: Array) -> COCO:
    annotations = [
        {
            "id": index + 1,
            "image_id": 0,
            "category_id": int(clusters[index]),
            "area": int(not ignored[index]),
            "score": -index,
            "iscrowd": int(crowd[index]),
        }
        for index in np.flatnonzero(clusters).tolist()
    ]
    categories = [{"id": each} for each in set(clusters.tolist()) - {0}]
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
