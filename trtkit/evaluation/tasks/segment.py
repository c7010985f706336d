"""A class at each pixel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.data.samples import Placement
from trtkit.evaluation.grids import DRAWN_SIDE, WHOLE, at_most, neighbours, positions
from trtkit.evaluation.metric import Metric, Total
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import ClassNames, Output, Task, Unread, View
from trtkit.evaluation.vectors import EMBEDDING_NAMES, are_probabilities, probability_sums, winners

_OUTSIDE = -2  # of what the model saw; -1 is a pixel with no class
_SCORES_AT_ONCE = 1 << 20  # bounds the memory that enlarging takes


@dataclass(frozen=True)
class ClassMap:
    """Classes that cover the input in which the picture has its `placement`, or with none the picture itself.

    They are the winners of the `scores`, if there are any, which have the classes along their last axis.
    """

    pixels: Array
    placement: Placement | None = None
    scores: Array | None = None

    @property
    def picture_shape(self) -> tuple[int, int]:
        """The rows and columns that the whole picture takes at this resolution."""
        height, width = self.pixels.shape
        if at := self.placement:
            height, width = height * at.resized[1] / at.canvas[1], width * at.resized[0] / at.canvas[0]
        return max(1, round(height)), max(1, round(width))

    def over_picture(self, shape: tuple[int, int], enlarged: bool = True) -> Array:
        """Return the class at each point of a grid over the picture, without a letterbox's padding.

        It is the winner of the scores as they are `enlarged` bilinearly, as in mmsegmentation, or else the nearest.
        """
        places = positions(self.placement or WHOLE, shape, self.pixels.shape)
        sides = list(zip(places, self.pixels.shape, strict=True))
        rows, columns = (np.floor(each).astype(np.intp).clip(-1, size) + 1 for each, size in sides)
        found: Array = np.pad(self.pixels, 1, constant_values=_OUTSIDE).take(rows, 0).take(columns, 1)
        if self.scores is None or not enlarged:
            return found
        (top, bottom, down), (left, right, across) = (neighbours(each, size) for each, size in sides)
        # A class that wins in all four cells around a point wins there too, so only the borders take any work.
        mixed = np.zeros(shape, bool)
        for row in (top, bottom):
            for column in (left, right):
                mixed |= self.pixels.take(row, 0).take(column, 1) != found
        points = np.argwhere(mixed & (found != _OUTSIDE))
        for part in np.array_split(points, 1 + len(points) * self.scores.shape[2] // _SCORES_AT_ONCE):
            y, x = part.T
            with np.errstate(all="ignore"):
                upper, lower = (
                    self.scores[row, left[x]] * (1 - across[x, None]) + self.scores[row, right[x]] * across[x, None]
                    for row in (top[y], bottom[y])
                )
                best = winners(upper * (1 - down[y, None]) + lower * down[y, None], 1)
            found[y, x] = np.where(best < 0, found[y, x], best)  # an infinite score leaves no number
        return found


class MeanIou(Metric):
    """The mean IoU of the classes that either side has. A sample keeps those, their intersections and unions."""

    def measure(self, got: ClassMap, want: ClassMap) -> Array | None:
        # A reference has the model's own cells, which are then compared one by one.
        ours, theirs = (each.over_picture(want.picture_shape, want.placement is None) for each in (got, want))
        known = (theirs >= 0) & (ours != _OUTSIDE)
        if not known.any():
            return None
        ours, theirs = ours[known], theirs[known]
        size = int(max(ours.max(), theirs.max())) + 1
        shared = np.bincount(theirs[ours == theirs], minlength=size)
        union = np.bincount(theirs, minlength=size) + np.bincount(ours[ours >= 0], minlength=size) - shared
        return np.stack([np.arange(size), shared, union])[:, union > 0]

    def total(self, kept: Sequence[Array]) -> Total:
        table = np.concatenate([np.zeros((3, 0), np.intp), *kept], axis=1)
        samples = np.repeat(np.arange(len(kept)), [each.shape[1] for each in kept])

        def figures(counts: Array) -> dict[str, float]:
            shared, union = (np.bincount(table[0], row * counts[samples]) for row in table[1:])
            return {"miou": float((shared[union > 0] / union[union > 0]).mean()) if union.any() else math.nan}

        return figures

    def by_class(self, kept: Sequence[Array]) -> dict[int, tuple[float, int]]:
        table = np.concatenate([np.zeros((3, 0), np.intp), *kept], axis=1)
        shared, union, samples = (np.bincount(table[0], weights) for weights in (table[1], table[2], None))
        return {int(each): (float(shared[each] / union[each]), int(samples[each])) for each in np.flatnonzero(samples)}


class Segment(Task):
    """The scores lie along `axis`. A lone score is the second of two classes, from its `threshold` up."""

    kind = "segment"
    picks_a_class = True
    floor = 0.6
    with_labels = MeanIou()
    without_labels = (MeanIou(),)

    def __init__(
        self,
        output: str,
        classes: int | None,
        axis: int = 1,
        threshold: float | None = None,
        evident: bool = True,
        certain: bool = False,
    ) -> None:
        self.evident, self.certain = evident, certain or classes is None
        self.outputs, self.classes, self._axis, self._threshold = (output,), classes, axis, threshold
        self.description = f"{classes:,} classes at each pixel" if classes else "a class at each pixel"
        self.chance = max(0.1, 1 / classes) if classes else 0.1

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        shape = output.shape
        if len(shape) not in (3, 4) or shape[0] != 1 or not all(shape):
            return None
        axis = 0 if len(shape) == 3 else _class_axis(output)
        channels, (height, width) = shape[axis], shape[1:3] if axis == 3 else shape[-2:]
        named = output.is_named("seg|mask|label|logit|prob|class")
        columns, rows = output.canvas or (math.inf, math.inf)
        # Coarser grids are the heads of detectors, or features.
        step = 8 if named else 4
        dense = min(height, width) >= 4 and step * width >= columns and step * height >= rows
        if not (given or dense) or (not given and output.is_named(f"{EMBEDDING_NAMES}|proto|heat|flow|depth")):
            return None
        values = output.vectors(axis)
        if not output.is_float:
            likely = named or values.max() < 200  # or else the bytes of a grey picture
            return cls(output.name, None, axis) if channels == 1 and (given or likely) else None
        if channels == 1:
            unit = bool(((values >= 0) & (values <= 1)).all())
            decided = unit and values.size > 0 and (np.abs(values - 0.5) > 0.45).mean() > 0.9
            return cls(output.name, 2, axis, 0.5 if unit else 0) if given or named or decided else None
        # Three channels are likelier a picture, and a round number of them features.
        logits = channels != 3 and channels % 16 != 0 and bool((values < 0).any())
        certain = are_probabilities(values)
        evident = named or certain
        return (
            cls(output.name, channels, axis, evident=evident, certain=certain) if given or evident or logits else None
        )

    def read(self, outputs: Arrays, sample: Sample) -> ClassMap:
        part = sample.part(outputs[self.outputs[0]])
        if self._threshold is not None:
            part = np.concatenate([np.full_like(part, self._threshold), part], self._axis)
        pixels = winners(part, self._axis) if self.classes else part.take(0, self._axis)
        shape = pixels.shape[-2:]
        scores = np.moveaxis(part, self._axis, -1).reshape(*shape, -1) if self.classes else None
        return ClassMap(pixels.reshape(shape).astype(np.int32), sample.placement, scores)

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        return probability_sums(
            self.everything(got, want, sample) if self.classes and not confirmed else (), self._axis
        )

    def view(self, answer: ClassMap, names: ClassNames) -> View:
        mask = answer.over_picture(at_most(answer.picture_shape, DRAWN_SIDE))
        areas = np.bincount(mask[mask >= 0])
        largest = [index for index in np.argsort(-areas)[:3].tolist() if areas[index]]
        return View(", ".join(f"{names[index]} ({areas[index] / mask.size:.0%})" for index in largest), mask=mask)


def _class_axis(output: Output) -> int:
    """Return the axis of the classes: the first, unless the input's proportions say otherwise."""
    columns, rows = output.canvas or (1, 1)
    _, first, second, third = output.shape
    last, leading = (
        abs(math.log(width / height * rows / columns)) for height, width in ((first, second), (second, third))
    )
    return 3 if last < leading else 1
