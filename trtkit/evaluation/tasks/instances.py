"""Boxes with masks, each a weighted sum of the model's prototypes."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pycocotools import mask as rle

from trtkit.core.arrays import Array, Arrays
from trtkit.data.samples import Placement
from trtkit.evaluation.boxes.annotation import Annotation
from trtkit.evaluation.boxes.geometry import Boxes, Similarity, box_overlap
from trtkit.evaluation.boxes.layout import Layout
from trtkit.evaluation.boxes.precision import Criterion
from trtkit.evaluation.boxes.recognition import Head, are_fractions
from trtkit.evaluation.grids import DRAWN_SIDE, WHOLE, at_most, neighbours, positions, resized
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Output, Task, Unread, View
from trtkit.evaluation.tasks.detect import MAX_BOXES, Detect
from trtkit.evaluation.vectors import LARGEST_LOGIT

# Masks are compared at the picture's own size, as in COCO, up to twice that of COCO's pictures or the input's own.
LONGEST_SIDE = 1280


class Masks(ABC):
    """A picture's masks, by number. Each is made when it is first needed, and only its run lengths are kept."""

    def __init__(self, placement: Placement) -> None:
        self.shape = at_most((placement.size[1], placement.size[0]), max(LONGEST_SIDE, *placement.canvas))
        self._encoded: dict[int, Any] = {}

    def __getitem__(self, number: int) -> Any:
        if number not in self._encoded:
            self._encoded[number] = self._encode(number)
        return self._encoded[number]

    @abstractmethod
    def _encode(self, number: int) -> Any: ...


class _Labelled(Masks):
    """An object that has no mask gets its box."""

    def __init__(self, annotations: Sequence[Annotation], placement: Placement) -> None:
        super().__init__(placement)
        for number, each in enumerate(annotations):
            if each.pixels is not None:
                self._encoded[number] = rle.encode(np.asfortranarray(resized(each.pixels, self.shape), np.uint8))
        self._outlines = [each.polygons for each in annotations]

    def _encode(self, number: int) -> Any:
        # pycocotools walks along each edge, however far out it goes.
        outlines = [(each.clip(-1, 2) * self.shape[::-1]).ravel().tolist() for each in self._outlines[number]]
        return rle.merge(rle.frPyObjects(outlines, *self.shape))


class _Predicted(Masks):
    """A mask is where its logits, enlarged bilinearly, are positive within its box."""

    def __init__(self, boxes: Boxes, prototypes: Array, placement: Placement) -> None:
        super().__init__(placement)
        self._boxes, self._prototypes = boxes, prototypes
        places = positions(placement, self.shape, prototypes.shape[1:])
        self._around = [neighbours(each, cells) for each, cells in zip(places, prototypes.shape[1:], strict=True)]

    def window(self, number: int) -> list[slice]:
        """Return the rows and the columns of a box, as Ultralytics crops a mask."""
        ends = np.ceil(np.nan_to_num(self._boxes.corners[number]).clip(0, 1).reshape(2, 2)[:, ::-1] * self.shape)
        return [slice(*pair) for pair in ends.astype(int).T.tolist()]

    def cells(self, window: Sequence[slice]) -> list[slice]:
        """Return the prototypes' rows and columns under a window."""
        parts = [(first[part], second[part]) for (first, second, _), part in zip(self._around, window, strict=True)]
        return [slice(first[0], second[-1] + 1) if len(first) else slice(0, 0) for first, second in parts]

    def logits(self, number: int, cells: Sequence[slice]) -> Array:
        logits = np.einsum("p,pyx->yx", self._boxes.extras[number], self._prototypes[:, cells[0], cells[1]])
        return np.asarray(np.nan_to_num(logits, nan=-LARGEST_LOGIT, posinf=LARGEST_LOGIT, neginf=-LARGEST_LOGIT))

    def _encode(self, number: int) -> Any:
        window = self.window(number)
        cells = self.cells(window)
        logits = self.logits(number, cells)
        pixels = np.zeros(self.shape, np.uint8, order="F")
        if logits.size:
            for (first, second, weight), part, under in zip(self._around, window, cells, strict=True):
                low, high = logits[first[part] - under.start], logits[second[part] - under.start]
                logits = (low + (high - low) * weight[part, np.newaxis]).T
            pixels[window[0], window[1]] = logits > 0
        return rle.encode(pixels)


@dataclass(frozen=True)
class Chosen:
    """Some of a picture's `masks`. A label may be `blank`: a box with no mask."""

    masks: Any
    numbers: Array
    blank: Array

    def __getitem__(self, chosen: Array | slice) -> "Chosen":
        return Chosen(self.masks, self.numbers[chosen], self.blank[chosen])

    def encoded(self, row: int) -> Any:
        return self.masks[int(self.numbers[row])]


def decoded(encoded: Any) -> Array:
    """Return the pixels of a mask's run lengths."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of pycocotools' use of numpy 2
        return np.asarray(rle.decode(encoded))


def mask_overlap(got: Boxes, want: Boxes) -> Array:
    """Return each pair's intersection over union, by pycocotools."""
    overlaps = np.zeros(len(got))
    crowd = want.extras.blank if want.crowd is None else want.extras.blank | want.crowd
    for row in np.flatnonzero(box_overlap(got, want) > 0):
        overlaps[row] = rle.iou([got.extras.encoded(row)], [want.extras.encoded(row)], [int(crowd[row])])[0, 0]
        # A reference's mask may be empty, and the model is then right to have none.
        if not overlaps[row] and not rle.area([got.extras.encoded(row), want.extras.encoded(row)]).any():
            overlaps[row] = box_overlap(got[row : row + 1], want[row : row + 1])[0]
    return overlaps


def _probabilities(got: Boxes, want: Boxes) -> Iterator[tuple[Array, Array]]:
    """Yield each pair's probabilities within the wanted box, on the prototypes' own grid."""
    for row, number in enumerate(want.extras.numbers):
        cells = want.extras.masks.cells(want.extras.masks.window(number))
        ours, theirs = (each.masks.logits(each.numbers[row], cells) for each in (got.extras, want.extras))
        yield (1 + np.tanh(ours / 2)) / 2, (1 + np.tanh(theirs / 2)) / 2


def _soft_overlap(got: Boxes, want: Boxes) -> Array:
    if got is want:
        return np.ones(len(got))
    return np.array(
        [(np.minimum(*pair).sum() + 1) / (np.maximum(*pair).sum() + 1) for pair in _probabilities(got, want)]
    )


class Instances(Detect):
    """The prototypes lie along `axis` of their output. They cover the input, or the box in the output `span`."""

    kind = "instances"
    shapes = "boxes with masks"
    gated = ("map",)
    criteria = Criterion("mask_map", mask_overlap, lambda want: want.extras.blank), Criterion()

    def __init__(
        self, layout: Layout, outputs: Sequence[Output], prototypes: Output, axis: int, span: str | None = None
    ) -> None:
        more = [prototypes.name, *filter(None, [span])]
        super().__init__(layout, outputs, f"masks from {prototypes.shape[axis]} prototypes", more)
        self._span = span
        self.prototypes, self.axis, self._count = prototypes.name, axis, prototypes.shape[axis]

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        maps = [(each, axis) for each in others for axis in (1, 3) if _are_prototypes(each, axis)]
        head = Head.find(output, others, given) if maps else None
        for prototypes, axis in maps if head else ():

            def suits(values: Array, name: str | None, count: int = prototypes.shape[axis]) -> bool:
                """Return whether there is a weight for each prototype. The first is no score, as for a class."""
                return values.shape[1] == count and (
                    given or not are_fractions(values[:, 0]) or bool((values < 0).any())
                )

            if head and (found := next(head.extras(suits), None)):
                return cls(found.layout, (output, *others), prototypes, axis)
        return None

    def placed(self, boxes: Boxes, outputs: Arrays, sample: Sample) -> Boxes:
        boxes = super().placed(boxes, outputs, sample)
        prototypes = np.moveaxis(sample.part(outputs[self.prototypes]), self.axis, 1)[0]
        if len(prototypes) != self._count:  # as wrong as NaN
            prototypes = np.full((self._count, 1, 1), np.nan)
        placement = sample.placement or WHOLE
        if self._span:
            start, end = sample.part(outputs[self._span]).reshape(2, 2).astype(np.float64)
            placement = replace(placement, canvas=tuple(end - start), corner=tuple(placement.corner - start))
        masks = _Predicted(boxes, prototypes, placement)
        return replace(boxes, extras=Chosen(masks, np.arange(len(boxes)), np.zeros(len(boxes), bool)))

    def label(self, annotations: Sequence[Annotation], placement: Placement) -> Boxes:
        blank = np.array([each.pixels is None and not each.outlines for each in annotations], bool)
        masks = Chosen(_Labelled(annotations, placement), np.arange(len(blank)), blank)
        return replace(super().label(annotations, placement), extras=masks)

    def smooth_similarities(self) -> Sequence[Similarity]:
        return _soft_overlap, box_overlap

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        """Yield the confident boxes' masks if the labels have none. Most of the prototypes' error is in no mask."""
        yield from super().unread(got, want, sample, confirmed)
        if self._reads_extras:
            return
        if got[self.prototypes].shape != want[self.prototypes].shape:
            yield self.prototypes, got[self.prototypes], want[self.prototypes]
            return
        ours, theirs = self.confident_boxes(got, want, sample, MAX_BOXES)
        pixels = [np.stack(pair).reshape(2, -1) for pair in _probabilities(ours, theirs)]
        first, second = np.hstack([np.zeros((2, 0)), *pixels])[..., np.newaxis]
        yield self.prototypes, first, second

    def drawn(self, view: View, shown: Boxes) -> View:
        """Colour each mask by its class, the smallest on top."""
        shape = at_most(shown.extras.masks.shape, DRAWN_SIDE)
        classes = np.zeros(shape, np.int32)
        rows = np.flatnonzero(~shown.extras.blank)
        for row in sorted(rows, key=lambda row: -int(rle.area(shown.extras.encoded(row)))):
            classes[resized(decoded(shown.extras.encoded(row)), shape) > 0] = shown.classes[row] + 1
        return replace(view, mask=classes)


def _are_prototypes(output: Output, axis: int) -> bool:
    """Return whether an output is several maps along `axis`, each in the proportions of the input."""
    if len(output.shape) != 4 or not output.is_float or not output.canvas or output.shape[0] != 1:
        return False
    (height, width), (columns, rows) = output.shape[2:] if axis == 1 else output.shape[1:3], output.canvas
    return (
        output.shape[axis] > 1 and min(height, width) > 1 and abs(height * columns / rows - width) <= 1 + columns / rows
    )
