"""A detector's back end: its layout read in the graph, then NMS, and the boxes moved onto the frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtkit.core.ends import BENCHMARK_CONFIDENCE, BackEnd
from trtkit.evaluation.boxes.layout import Columns, Layout, grid
from trtkit.graph.ends.front import Side
from trtkit.graph.ends.suppression import best_candidates, clashes, confident, survivors
from trtkit.graph.ends.tensors import FLOAT, INT32, Nodes, Tensor

_COPY = 0.999  # the overlap that only the copies have with which a replaced NonMaxSuppression fills its result


@dataclass(frozen=True)
class BoxHead:
    """A detector whose input is `picture`, with its height and width along `axes`. `rows` is None if that may vary.

    `own_nms` is the number of classes in the NonMaxSuppression that is replaced. `keypoint` is the number of values
    in one, and `prototypes` has the output of those, with the axis that counts them.
    """

    layout: Layout
    picture: str
    axes: tuple[int, int] | None
    rows: int | None
    own_nms: int | None = None
    keypoint: int | None = None
    prototypes: tuple[str, int] | None = None


def add_detections(
    op: Nodes, tensors: Mapping[str, Tensor], head: BoxHead, back: BackEnd, sides: Sequence[Side], batch: Any
) -> None:
    """Give the decoded outputs. `tensors` has the model's inputs and outputs, and `sides` the front end's placement."""
    assert back.candidates and back.max_detections and back.confidence is not None
    layout, most = head.layout, back.max_detections
    count = most if head.own_nms or back.overlap is None else back.candidates
    samples, padding = tensors[head.picture].size(0), max(0, count - (head.rows or 0))
    sizes = [op.sizes(side.canvas) for side in sides] or [tensors[head.picture].size(axis) for axis in head.axes or ()]
    canvas = op.join(sizes[::-1]).cast(FLOAT) if sizes else op.tensor([1, 1])

    def table(columns: Columns) -> Tensor:
        output, shape = tensors[columns.output].cast(FLOAT), (head.rows or -1, columns.width)
        output = output.reshape(1 if layout.picture else samples, *(shape[::-1] if columns.transposed else shape))
        output = output.slice(columns.start, columns.stop or columns.width, 1 if columns.transposed else 2)
        output = output.transpose(0, 2, 1) if columns.transposed else output
        return output + (op.count(samples) * 0).cast(FLOAT).unsqueeze(1, 2) if layout.picture else output

    def chosen(columns: Columns) -> Tensor:
        return table(columns).padded(padding).take(rows, _width(columns))

    scores = _probabilities(table(layout.scores), layout)
    if layout.objectness:
        scores *= table(layout.objectness)
    if layout.picture:
        scores = table(layout.picture).cast(INT32).equals(op.count(samples).unsqueeze(1, 2)).where(scores, 0)
    if layout.count:
        filled = op.count(scores.size(1)).unsqueeze(0, 2) < tensors[layout.count].cast(INT32).reshape(-1, 1, 1)
        scores = filled.where(scores, 0)
    several = back.confidence < BENCHMARK_CONFIDENCE if layout.needs_nms else layout.activation == "sigmoid"
    scores, rows, classes = best_candidates(scores, layout.classes or 1, count, padding, several)
    if layout.labels:
        classes = chosen(layout.labels).reshape(0, count).cast(INT32)

    boxes = chosen(layout.boxes)
    first, second = boxes.slice(0, 2), boxes.slice(2, 4)
    if layout.strides:
        assert isinstance(canvas.content, np.ndarray)
        cells = grid(tuple(canvas.content.astype(int).tolist()), layout.strides).astype(np.float32)
        cell = op("Gather", op.tensor(np.pad(cells, ((0, padding), (0, 0)))), rows)
        first, second = (first + cell.slice(0, 2)) * cell.slice(2, 3), op("Exp", second) * cell.slice(2, 3)
    if layout.centred:
        first, second = first - second / 2, first + second / 2
    unit = canvas if layout.normalized else op.tensor([1, 1])
    boxes = op.join([first, second]) * op.join([unit, unit])
    extras = chosen(layout.extras) if layout.extras else None
    kept = confident(scores, back.confidence) & (classes >= 0)
    if (overlap := _COPY if head.own_nms else back.overlap) is not None:
        clash = clashes(boxes, classes, count, overlap, extras if back.task == "rotated" else None)
        kept &= clash.reduce("Max", 2) < 0.5 if head.own_nms else survivors(clash, count)

    corner, scale = op.tensor([0, 0]), op.tensor([1, 1])
    if sides:
        corner, resized, size = (
            op.join([getattr(side, part) for side in sides[::-1]]).cast(FLOAT) for part in ("corner", "resized", "size")
        )
        scale = size / resized
        boxes = (boxes - op.join([corner, corner])) * op.join([scale, scale])
        boxes = boxes if back.task == "rotated" else boxes.clip(0, op.join([size, size]))
    kept &= (boxes.slice(2, 4) - boxes.slice(0, 2)).reduce("Min", 2) > 0
    scores, places = kept.where(scores, 0).top(most)
    found = scores > 0

    def answers(values: Tensor, width: int) -> Tensor:
        return found.unsqueeze(2).where(values.take(places, width), 0)

    op.give("num_dets", found.cast(INT32).reduce("Sum", 1, keep=True), [batch, 1])
    op.give("boxes", answers(boxes, 4), [batch, most, 4])
    op.give("scores", scores, [batch, most])
    op.give("classes", found.where(classes.take(places), 0).cast(FLOAT), [batch, most])
    if extras is None or layout.extras is None:
        return
    width = _width(layout.extras)
    if step := head.keypoint:
        points = extras.take(places, width).reshape(0, most, width // step, step)
        moved = (points.slice(0, 2) * unit - corner) * scale
        points = op.join([moved, points.slice(2, step)]) if step > 2 else moved
        op.give("keypoints", found.unsqueeze(2, 3).where(points, 0), [batch, most, width // step, step])
    elif head.prototypes:
        name, axis = head.prototypes
        maps, declared = tensors[name].cast(FLOAT), tensors[name].content.shape or [None] * 4
        span = op.join([(0 - corner) * scale, (canvas - corner) * scale])
        op.give("mask_weights", answers(extras, width), [batch, most, width])
        op.give(
            "prototypes",
            maps if axis == 1 else maps.transpose(0, 3, 1, 2),
            [batch, width, *(declared[2:] if axis == 1 else declared[1:3])],
        )
        op.give("prototype_box", op("Expand", span, op.sizes(samples, 4)), [batch, 4])
    else:
        op.give("angles", answers(extras, 1).reshape(0, most), [batch, most])


def _width(columns: Columns) -> int:
    return (columns.stop or columns.width) - columns.start


def _probabilities(scores: Tensor, layout: Layout) -> Tensor:
    if layout.activation:
        scores = scores.op(layout.activation.capitalize(), scores)
    if layout.background == "first":
        return scores * (np.arange(_width(layout.scores)) > 0).astype(np.float32)
    return scores.slice(0, -1) if layout.background else scores
