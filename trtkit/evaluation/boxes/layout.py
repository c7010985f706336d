"""Where a detector's outputs hold their boxes, scores and classes."""

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.data.samples import Size
from trtkit.evaluation.boxes.geometry import Boxes, to_corners
from trtkit.evaluation.sample import Sample

STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
MAX_CANDIDATES = 30_000  # that go into NMS, as in Ultralytics


@dataclass(frozen=True)
class Columns:
    """Some columns of an output that is a table `width` wide with a row for each box, or its `transposed` form."""

    output: str
    width: int
    start: int = 0
    stop: int | None = None
    transposed: bool = False

    def of(self, part: Array) -> Array:
        table = part.reshape(self.width, -1).T if self.transposed else part.reshape(-1, self.width)
        return table[:, self.start : self.stop]


@dataclass(frozen=True)
class Layout:
    """A detector's form. `scores` has a column for each class, or one beside `labels`. Only `count` rows are boxes.

    With `strides`, the boxes are offsets and logarithms on a grid, as YOLOX leaves them. `picture` has the row of the
    batch that each box is in, where all share one table. `normalized` coordinates are fractions of the input.
    `extras` are the columns of each box's keypoints, mask or angle.
    """

    boxes: Columns
    scores: Columns
    classes: int | None = None
    objectness: Columns | None = None
    labels: Columns | None = None
    count: str | None = None
    picture: Columns | None = None
    centred: bool = True
    normalized: bool = False
    strides: tuple[int, ...] = ()
    activation: Literal["sigmoid", "softmax"] | None = None
    background: Literal["first", "last"] | None = None
    needs_nms: bool = True
    extras: Columns | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        names = [columns.output for columns in (self.boxes, self.scores, self.labels, self.extras) if columns]
        return tuple(dict.fromkeys(names + ([self.count] if self.count else [])))

    def __str__(self) -> str:
        form = "centres and sizes" if self.centred else "corners"
        parts = [
            f"candidates of {self.classes} class{'es' * (self.classes > 1)}" if self.classes else "final boxes",
            "raw YOLOX offsets" if self.strides else f"{form} {'from 0 to 1' if self.normalized else 'in pixels'}",
            self.objectness and "objectness",
            self.activation,
            self.background and f"no-object class {self.background}",
            self.needs_nms and "NMS added",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def rows(self, columns: Columns, outputs: Arrays, sample: Sample) -> Array:
        """Return the sample's rows of some columns."""
        array = outputs[columns.output]
        if self.picture:
            return np.asarray(columns.of(array)[self.picture.of(array)[:, 0] == sample.row], np.float32)
        rows = columns.of(sample.part(array))
        return rows[: max(0, int(sample.part(outputs[self.count]).item()))] if self.count else rows

    def candidates(self, outputs: Arrays, sample: Sample, min_score: float | None = None) -> Boxes:
        """Return each candidate with its best class or, given `min_score`, with every class that reaches that.

        The coordinates are the input's pixels.
        """
        table = functools.partial(self.rows, outputs=outputs, sample=sample)
        extras = table(self.extras) if self.extras else None
        with np.errstate(all="ignore"):
            corners = self._corners(table(self.boxes).astype(np.float64), sample) * np.tile(self.unit(sample), 2)
            scores = self._probabilities(table(self.scores))
            weights = table(self.objectness)[:, 0] if self.objectness else np.ones(len(scores), np.float32)
            best = scores.max(1) * weights
            if self.labels:
                return Boxes(corners, np.nan_to_num(table(self.labels)[:, 0], nan=-1).astype(int), best, None, extras)
            if min_score is None:
                return Boxes(corners, scores.argmax(1), best, None, extras)
            rows = np.flatnonzero(best >= min_score)
            pairs = (scores[rows] * weights[rows, np.newaxis]).ravel()
        found = np.flatnonzero(pairs >= min_score)
        # With no NMS to follow, there are as many boxes as queries.
        limit = MAX_CANDIDATES if self.needs_nms else len(scores)
        if len(found) > limit:
            found = np.sort(found[np.argpartition(-pairs[found], limit)[:limit]])
        rows, classes = rows[found // scores.shape[1]], found % scores.shape[1]
        return Boxes(corners[rows], classes, pairs[found], None, None if extras is None else extras[rows])

    def unit(self, sample: Sample) -> Size:
        """Return how many of the input's pixels make 1 in x and in y."""
        return sample.placement.canvas if self.normalized and sample.placement else (1, 1)

    def _corners(self, boxes: Array, sample: Sample) -> Array:
        if self.strides:
            assert sample.placement
            cells = grid(sample.placement.canvas, self.strides)
            boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
        return to_corners(boxes) if self.centred else boxes

    def _probabilities(self, scores: Array) -> Array:
        if self.activation == "sigmoid":
            scores = 1 / (1 + np.exp(-scores))
        elif self.activation == "softmax":
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        if self.background == "first":  # the other classes keep their numbers, as the model's labels have them
            return np.hstack([np.zeros_like(scores[:, :1]), scores[:, 1:]])
        return scores[:, :-1] if self.background else scores


@functools.lru_cache(16)
def grid(canvas: Size, strides: tuple[int, ...]) -> Array:
    """Return the column, row and stride of each cell, level by level."""
    width, height = canvas
    cells = [(x, y, step) for step in strides for y in range(-(-height // step)) for x in range(-(-width // step))]
    return np.array(cells, np.float64)
