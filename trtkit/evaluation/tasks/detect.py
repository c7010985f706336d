"""Boxes, each with a class and a score."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, onto_picture, overlap
from trtkit.evaluation.boxes.layout import Layout
from trtkit.evaluation.boxes.precision import AveragePrecision
from trtkit.evaluation.boxes.recognition import find_layout
from trtkit.evaluation.metric import Agreement, Loss
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, Unread, View

# As COCO's benchmark is usually run.
MIN_SCORE, MAX_CANDIDATES, MAX_OVERLAP, MAX_BOXES = 0.001, 3000, 0.65, 100
SAME_BOX = 0.5  # the overlap from which two boxes agree: the loosest of COCO's thresholds
AGREEMENT_OVERLAP, AGREEMENT_BOXES = 0.7, 1000  # NMS as Ultralytics runs it by default, with room for a crowd
FAINT = 0.02  # a box with a lower score has no weight to speak of in a loss of squared scores


class BoxAgreement(Agreement):
    """The share of either side's confident boxes that the other side finds too.

    The other side needs only half the confidence, so that a box at the threshold does not count as lost.
    """

    kind = "boxes"
    floor = 0.5

    def __init__(self, layout: Layout) -> None:
        self.outputs, self._layout = layout.outputs, layout

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        for sample in case.samples:
            first, second = self._boxes(got, sample), self._boxes(case.want, sample)
            for ours, theirs in ((first, second), (second, first)):
                ours = ours[ours.scores >= CONFIDENT]
                same = (overlap(ours.corners, theirs.corners) >= SAME_BOX) & (ours.classes[:, None] == theirs.classes)
                yield int(same.any(1).sum()), len(ours)

    def _boxes(self, outputs: Arrays, sample: Sample) -> Boxes:
        boxes = self._layout.read(outputs, sample).best(CONFIDENT / 2, AGREEMENT_BOXES)
        boxes = boxes[boxes.have_area]  # any other does not even overlap itself
        return boxes.suppressed(AGREEMENT_OVERLAP, AGREEMENT_BOXES) if self._layout.needs_nms else boxes


class BoxLoss(Loss):
    """The squared errors of the candidates' scores and overlaps, over the squares of the reference's scores.

    Most of a head's L2 error lies in the coordinates of candidates that nobody will see.
    """

    of_boxes = True

    def __init__(self, layout: Layout) -> None:
        self.outputs, self._layout = layout.outputs, layout

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        if any(got[name].shape != case.want[name].shape for name in self.outputs):
            yield np.inf, 0
            return
        for sample in case.samples:
            ours, theirs = (self._layout.candidates(each, sample) for each in (got, case.want))
            scores = np.nan_to_num(theirs.scores.astype(np.float64))
            seen = scores > FAINT
            # mAP's thresholds span overlaps from 0.5 to 1, so a loss of 0.5 is as bad as that of the whole score.
            moved = 2 * scores[seen] * (1 - _overlaps(ours.corners[seen], theirs.corners[seen]))
            errors = np.square(np.nan_to_num(ours.scores) - scores).sum() + np.square(moved).sum()
            yield float(errors), float(np.square(scores).sum())


class Detect(Task):
    """Detection. Its boxes lie in the picture, from 0 to 1. `seen` are the classes that the first samples showed."""

    kind = "detect"
    ragged = True
    evident = certain = True
    has_boxes = True
    floor = 0.75
    evidence = FEW
    default_drop = 0.1
    chance_causes = (
        "the preprocessing (--preprocess, --bgr, --no-scale), the labels' class order, and that the outputs "
        "are read as they should be"
    )
    with_labels = AveragePrecision()
    without_labels = (AveragePrecision(truth_from=CONFIDENT),)

    def __init__(self, layout: Layout, seen: frozenset[int]) -> None:
        self.layout, self.seen, self.agreement = layout, seen, BoxAgreement(layout)
        self.outputs, self.classes, self.description = layout.outputs, layout.classes, str(layout)

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        layout = find_layout(output, others, given)
        if layout is None:
            return None
        seen: set[int] = set()
        if layout.labels:
            (holder,) = (each for each in (output, *others) if each.name == layout.labels.output)
            seen.update(np.concatenate([layout.labels.of(part).ravel() for part in holder.parts]).astype(int).tolist())
        return cls(layout, frozenset(seen))

    def read(self, outputs: Arrays, sample: Sample) -> Boxes:
        boxes = self.layout.read(outputs, sample).best(MIN_SCORE, MAX_CANDIDATES)
        if sample.placement:
            boxes = onto_picture(boxes, sample.placement, self.layout.normalized)
        return boxes.suppressed(MAX_OVERLAP, MAX_BOXES) if self.layout.needs_nms else boxes[:MAX_BOXES]

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        """Yield the columns beside the boxes and scores, such as keypoints or the weights of masks."""
        layout, table = self.layout, replace(self.layout.boxes, start=0, stop=None)
        rest = np.ones(table.width, bool)
        for columns in (layout.boxes, layout.scores, layout.objectness, layout.labels, layout.picture):
            if columns and columns.output == table.output:
                rest[columns.start : columns.stop] = False
        if not rest.any() or layout.picture:
            return
        ours, theirs = (table.of(sample.part(each[table.output]))[:, rest] for each in (got, want))
        if layout.labels is None:  # each candidate keeps its place
            yield table.output, ours[np.newaxis], theirs[np.newaxis]
            return
        first, second = layout.candidates(got, sample), layout.candidates(want, sample)
        sure = np.flatnonzero(second.scores >= CONFIDENT)
        same = overlap(second.corners[sure], first.corners) * (second.classes[sure, None] == first.classes)
        if same.size:
            found = same.max(1) >= SAME_BOX  # a box that is lost counts in the metric
            yield table.output, ours[same.argmax(1)[found]], theirs[sure[found]]

    def search_loss(self, cases: Sequence[Case]) -> Loss | None:
        """Return the box loss, if the candidates keep their places and some are boxes in these samples."""
        if not self.layout.classes or self.layout.labels:
            return None
        found = (self.layout.candidates(case.want, sample) for case in cases for sample in case.samples)
        return BoxLoss(self.layout) if sum(int((each.scores >= CONFIDENT).sum()) for each in found) >= FEW else None

    def chance(self) -> float:
        return 0.05

    def view(self, answer: Boxes, names: ClassNames) -> View:
        shown = answer[answer.scores >= CONFIDENT]
        found = [names[index] for index in shown.classes.tolist()]
        captions = [
            name if score == 1 else f"{name} {score:.2f}" for name, score in zip(found, shown.scores, strict=True)
        ]
        text = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in Counter(found).most_common(4))
        return View(text or "nothing", list(zip(shown.corners.tolist(), captions, strict=True)))


def _overlaps(first: Array, second: Array) -> Array:
    """Return the intersection over union, row by row."""
    with np.errstate(all="ignore"):
        shared = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(1)
        areas = sum((each[:, 2:] - each[:, :2]).prod(1) for each in (first, second))
        return np.where((first == second).all(1), 1, np.nan_to_num(shared / (areas - shared)).clip(0, 1))
