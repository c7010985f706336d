"""Finding a detector's layout from the shapes and values of its outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtkit.core.arrays import Array
from trtkit.data.samples import Size
from trtkit.evaluation.boxes.geometry import CONFIDENT
from trtkit.evaluation.boxes.layout import STRIDES, Columns, Layout, grid
from trtkit.evaluation.task import Output
from trtkit.evaluation.vectors import are_probabilities

QUERIES = (100, 300, 900)  # how many the DETR family has; it needs no NMS
COCO_CLASSES = 80  # a head with one score more has an objectness
FEWEST_CANDIDATES = 16  # a smaller table is likelier something else, unless the user says that it is a head
LARGEST_SCORE = 1.001  # a sigmoid, with room for half precision's rounding
LARGEST_FRACTION = 2  # boxes from 0 to 1 may overhang the picture, but those in pixels are far larger
LARGEST_OFFSET = 6  # in cells, or as a logarithm: e to the 6th is 400 cells, more than any grid has across
MOSTLY_ORDERED = 0.9  # of boxes; corners are in order but for a few, and a centre is often beyond its box's size
OFF_CENTRE = 0.25  # how far from the middle the median candidate may lie, since a grid covers the picture evenly
MOST_VALUES = 1 << 24  # of an output are looked at, which is two dozen pictures' worth of YOLOv8's head
# The columns of the boxes, the score, the class and the picture in a table of final boxes, with the table's width.
_FINAL = (
    (7, 1, 6, 5, 0),  # YOLOv7
    (7, 1, 5, 6, 0),  # YOLO-NAS
    (7, 3, 2, 1, 0),  # Caffe's SSD
    (None, 0, 4, 5, None),  # YOLOv10 and most others; masks and keypoints may follow
    (6, 0, 5, 4, None),
    (6, 2, 1, 0, None),  # PaddleDetection
)


@dataclass(frozen=True)
class Beside:
    """Columns that may hold more about each box, and the `layout` of a detector that has them as its extras.

    The `values` have a row for each of the head's boxes, and for each of their `scores`.
    """

    layout: Layout
    values: Array
    scores: Array


class Head:
    """A detector's outputs as a few samples show them, for the tasks that read more than its boxes.

    `boxes` are the centres and sizes of those in all the samples.
    """

    def __init__(self, layout: Layout, output: Output, others: Sequence[Output], given: bool) -> None:
        self._layout, self._output, self._others, self._given = layout, output, others, given
        table = _rows(output, replace(layout.boxes, start=0, stop=None))
        self._real = np.isfinite(table).all(1) & (table != table[:, :1]).any(1)  # others only fill the table
        self._table = table[self._real]
        low, high = self._table[:, :2], self._table[:, 2:4]
        self.boxes = np.hstack([low, high] if layout.centred else [(low + high) / 2, high - low])

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> "Head | None":
        layout = find_layout(output, others, given)
        plain = layout and not (layout.strides or layout.picture or layout.boxes.start)
        return cls(layout, output, others, given) if layout and plain else None

    def extras(self, suits: Callable[[Array, str | None], bool]) -> Iterator[Beside]:
        """Yield each way to read the table's last columns, the most first, or another output, as the extras.

        `suits` is a first test of their values. It also gets the name of an output that is all extras.
        """
        layout, table = self._layout, self._layout.boxes
        starts = range(4, 5)
        if layout.scores.output == table.output:
            last = max(each.stop or table.width for each in (layout.scores, layout.labels or table))
            starts = range(5 if layout.classes else last, last + 1)
        for start in starts:
            if start < table.width and suits(self._table[:, start:], None):
                head = layout.classes and layout.scores.output == table.output
                if found := _head(self._output, self._given, start) if head else layout:
                    yield self._beside(found, replace(table, start=start, stop=None), self._table[:, start:])
        counts = [part.size // table.width for part in self._output.parts]
        for other in self._others:
            if other.is_float and other.name not in layout.outputs and counts[0] in other.shape[:2] and counts[0]:
                columns = Columns(other.name, other.parts[0].size // counts[0])
                if [part.size for part in other.parts] == [count * columns.width for count in counts]:
                    values = self._rows_of(columns)
                    if len(values) == len(self._table) and suits(values, other.name):
                        yield self._beside(layout, columns, values)

    def _rows_of(self, columns: Columns) -> Array:
        (output,) = (each for each in (self._output, *self._others) if each.name == columns.output)
        rows = np.concatenate([columns.of(part) for part in _first_parts(output, self._output)])
        return rows[self._real] if len(rows) == len(self._real) else rows

    def _beside(self, layout: Layout, columns: Columns, values: Array) -> Beside:
        scores = self._rows_of(layout.objectness or layout.scores).max(1)
        return Beside(replace(layout, extras=columns), values, scores)


def find_layout(output: Output, others: Sequence[Output], given: bool) -> Layout | None:
    """Return the layout whose boxes are in `output`. A detector that is `given` needs less evidence."""
    if not output.is_float or output.padded or len(output.shape) < 2:
        return None
    return _separate(output, others, given) or _final(output, given) or _head(output, given)


def _first_parts(output: Output, by_size_of: Output) -> Sequence[Array]:
    return output.parts[: 1 + MOST_VALUES // max(by_size_of.parts[0].size, 1)]


def _rows(output: Output, columns: Columns) -> Array:
    if any(part.size % columns.width for part in output.parts):
        return np.full((1, columns.width), np.nan)[:, columns.start : columns.stop]
    return np.concatenate([columns.of(part) for part in _first_parts(output, output)])


def _tables(output: Output) -> list[Columns]:
    """Return the ways to see an output as a table, that with more rows than columns first."""
    sizes = output.shape[1:] if len(output.shape) > 2 and output.shape[0] == 1 else output.shape
    sizes = tuple(size for size in sizes if size != 1) if len(sizes) > 2 and sizes[-2:] != (1, 7) else sizes[-2:]
    if len(sizes) != 2:
        return []
    tables = [Columns(output.name, sizes[1]), Columns(output.name, sizes[0], transposed=True)]
    return sorted((table for table in tables if table.width), key=lambda table: table.width)


def are_fractions(values: Array) -> bool:
    return bool(((values >= 0) & (values <= LARGEST_SCORE)).all())


def _are_whole(values: Array) -> bool:
    return bool(((values == np.round(values)) & (values >= -1)).all())


def _with_coordinates(layout: Layout, boxes: Array) -> Layout | None:
    """Return the layout with the form and scale that these boxes have, if they are boxes."""
    boxes = boxes[(boxes != boxes[:, :1]).any(1)]  # rows that only fill the table
    if not len(boxes):
        return replace(layout, centred=False)
    ordered = (boxes[:, 2:] >= boxes[:, :2]).all(1).mean() > MOSTLY_ORDERED
    if not ordered and not (boxes[:, 2:] >= 0).all():
        return None
    return replace(layout, centred=not ordered, normalized=bool(np.quantile(np.abs(boxes), 0.95) <= LARGEST_FRACTION))


def _final(output: Output, given: bool) -> Layout | None:
    """Recognize one table of final boxes, with a whole number for the class of each."""
    table = next((each for each in _tables(output) if not each.transposed and each.width >= 6), None)
    if table is None:
        return None
    rows = _rows(output, table)
    flat = len(output.shape) != 3

    def column(start: int, count: int = 1) -> Columns:
        return replace(table, start=start, stop=start + count)

    for width, boxes, score, label, picture in _FINAL:
        if width not in (None, table.width) or (picture is not None and not (flat and _are_whole(rows[:, picture]))):
            continue
        real = rows[(rows[:, label] >= 0) & (rows[:, score] != 0) & (rows[:, score] != -1)]
        if not (_are_whole(rows[:, label]) and are_fractions(real[:, score])) or are_probabilities(rows):
            continue
        # With no box to go by, only the usual width speaks for a detector.
        if not len(real) and ((table.width != (width or 6) and not given) or rows.clip(0).any()):
            continue
        # A head's score may also be always 0, or always 1. But only final boxes come best first.
        if width is None and are_fractions(rows[:, 4:6]):
            if _is_grid(output.canvas, output.shape[-2]):
                continue
            if table.width > 6 and are_fractions(rows[:, 4:]) and not _are_ranked(output, column(score)):
                continue
        layout = Layout(column(boxes, 4), column(score), labels=column(label), needs_nms=False)
        layout = replace(layout, picture=None if picture is None else column(picture))
        if found := _with_coordinates(layout, real[:, boxes : boxes + 4]):
            return found
    return None


def _are_ranked(output: Output, scores: Columns) -> bool:
    return all((np.diff(scores.of(part)[:, 0]) <= 0).all() for part in output.parts)


def _head(output: Output, given: bool, stop: int | None = None) -> Layout | None:
    """Recognize one table of candidates: a box, perhaps an objectness, scores, and perhaps masks or keypoints.

    The scores end at `stop`, or else with the last column that is from 0 to 1.
    """
    for table in _tables(output) if len(output.shape) == 3 else ():
        rows, candidates = _rows(output, table), math.prod(output.shape) // table.width
        usual = candidates in QUERIES or _is_grid(output.canvas, candidates)
        if table.width < 5 or not (given or usual or candidates >= max(table.width, FEWEST_CANDIDATES)):
            continue
        rows = rows[np.isfinite(rows).all(1)]
        fractions = ((rows[:, 4:stop] >= 0) & (rows[:, 4:stop] <= LARGEST_SCORE)).all(0)
        count = int(np.append(fractions, False).argmin())
        if not len(rows) or not count or are_probabilities(rows) or are_probabilities(rows.T):
            continue
        strides = _strides(output.canvas, candidates)
        plain = Layout(replace(table, stop=4), replace(table, start=4, stop=4 + count), count)
        if strides and count > 1 and not table.transposed and _are_offsets(rows[:, :4]):
            return _with_objectness(replace(plain, strides=strides))
        layout = _with_coordinates(plain, rows[:, :4])
        if layout is None or not (given or _are_spread(layout, rows[:, :4], output.canvas)):
            continue
        if layout.normalized and candidates in QUERIES and not strides and count != COCO_CLASSES + 1:
            return replace(layout, needs_nms=False)
        anchored = not strides and _is_grid(output.canvas, candidates)
        if count > 1 and (anchored or (not table.transposed and _has_objectness(rows[:, 4 : 4 + count]))):
            return _with_objectness(layout)
        return layout
    return None


def _strides(canvas: Size | None, candidates: int) -> tuple[int, ...]:
    """Return the strides of the grid that has a cell for each candidate."""
    return next((strides for strides in STRIDES if canvas and len(grid(canvas, strides)) == candidates), ())


def _is_grid(canvas: Size | None, candidates: int) -> bool:
    """Return whether there is a candidate for each cell, or for each of YOLOv5's three anchors in it."""
    return bool(_strides(canvas, candidates) or (candidates % 3 == 0 and _strides(canvas, candidates // 3)))


def _are_offsets(boxes: Array) -> bool:
    """Return whether boxes are offsets and logarithms of sizes, which are small but not all from 0 to 1."""
    return bool(np.quantile(np.abs(boxes), 0.9) < LARGEST_OFFSET and ((boxes < 0) | (boxes > 1.5)).any(1).mean() > 0.05)


def _are_spread(layout: Layout, boxes: Array, canvas: Size | None) -> bool:
    """Return whether the boxes lie all over the picture, which tells a head from scores for several labels."""
    centres = boxes[:, :2] if layout.centred else (boxes[:, :2] + boxes[:, 2:]) / 2
    if not layout.normalized:
        return bool(np.median(centres) > 0)
    return canvas is not None and bool((np.abs(np.median(centres, axis=0) - 0.5) < OFF_CENTRE).all())


def _has_objectness(scores: Array) -> bool:
    """Return whether the first score is that of any object, as is usual with channels last, and no class's."""
    if scores.shape[1] in (COCO_CLASSES, COCO_CLASSES + 1):
        return bool(scores.shape[1] > COCO_CLASSES)
    first, others = scores[:, 0], scores[:, 1:].max(1)
    sure = first >= CONFIDENT
    if sure.any():
        return bool(np.median(others[sure] / first[sure]) > 0.25)
    # Behind an objectness, the classes are never taught to be silent on the background.
    return bool(others.max() < CONFIDENT or np.median(others) > 0.02)


def _with_objectness(layout: Layout) -> Layout:
    assert layout.classes
    scores, objectness = replace(layout.scores, start=5), replace(layout.scores, stop=5)
    return replace(layout, scores=scores, objectness=objectness, classes=layout.classes - 1)


def _separate(output: Output, others: Sequence[Output], given: bool) -> Layout | None:
    """Recognize boxes whose scores or classes are in other outputs. A fifth column beside them is their score."""
    table = min((each for each in _tables(output) if each.width in (4, 5)), key=lambda t: t.transposed, default=None)
    if table is None:
        return None
    counts = [part.size // table.width for part in output.parts]
    boxes = replace(table, stop=4)
    single = [each for each in others if [part.size for part in each.parts] == counts]
    values = {each.name: _rows(each, Columns(each.name, 1))[:, 0] for each in single}
    label_first = sorted(single, key=lambda each: (each.is_float, not each.is_named("label|class|cls")))
    label = next((each for each in label_first if _are_whole(values[each.name]) and not each.is_named("score")), None)
    score = next((each for each in single if each is not label and are_fractions(np.abs(values[each.name]))), None)
    scores = replace(table, start=4) if table.width == 5 else score and Columns(score.name, 1)
    if label and scores:
        taken = (label, score)
        count = next((each.name for each in others if each not in taken and _is_count(each)), None)
        layout = Layout(boxes, scores, labels=Columns(label.name, 1), count=count, needs_nms=False)
        return _with_coordinates(layout, _rows(output, boxes))
    if table.width == 5 or counts[0] < 2:
        return None
    for other in others:
        if found := _with_class_scores(boxes, counts[0], other):
            evident = given or output.canvas or output.is_named("box")
            return _with_coordinates(found, _rows(output, boxes)) if evident else None
    return _with_coordinates(Layout(boxes, scores, 1), _rows(output, boxes)) if scores else None


def _is_count(output: Output) -> bool:
    return all(part.size == 1 and _are_whole(part) for part in output.parts)


def _with_class_scores(boxes: Columns, candidates: int, output: Output) -> Layout | None:
    """Return the layout in which `output` has a score or a logit for each candidate and class."""
    tables = [table for table in _tables(output) if table.width * candidates == math.prod(output.shape)]
    if not tables or not output.is_float:
        return None
    table = min(tables, key=lambda each: each.transposed)
    rows = _rows(output, table)
    rows = rows[np.isfinite(rows).all(1)]
    if not len(rows):
        return None
    # Most candidates are no object, so such a class wins most often.
    commonest = int(np.bincount(rows.argmax(1)).argmax())
    if are_fractions(rows):
        layout = Layout(boxes, table, table.width, needs_nms=candidates not in QUERIES)
        if not are_probabilities(rows):
            return layout
    else:
        layout = Layout(boxes, table, table.width, activation="softmax", needs_nms=candidates > max(QUERIES))
        # Logits for a sigmoid have to say no for every class, and those for a softmax only to favour no-object.
        if table.width == 1 or np.median(rows.max(1)) < 0:
            return replace(layout, activation="sigmoid")
    if commonest == 0 and layout.needs_nms:
        return replace(layout, background="first")
    return replace(layout, background="last", classes=table.width - 1)
