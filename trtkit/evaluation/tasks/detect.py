"""Boxes, each with a class and a score."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.data.samples import Placement
from trtkit.evaluation.boxes.annotation import Annotation, boxes_of
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, Similarity, box_overlap, compare, onto_picture
from trtkit.evaluation.boxes.layout import MAX_CANDIDATES, Layout
from trtkit.evaluation.boxes.precision import AveragePrecision, Criterion
from trtkit.evaluation.boxes.recognition import find_layout
from trtkit.evaluation.grids import WHOLE
from trtkit.evaluation.metric import Agreement, Loss, Mean
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.stand_ins import BoxChange, ScoreError
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, Unread, View

MIN_SCORE, MAX_OVERLAP = 0.001, 0.65  # as COCO's benchmark is usually run
MAX_BOXES, MAX_CONFIDENT = 300, 1000  # for a picture, as in Ultralytics; with room for a crowd of confident ones
SAME_BOX = 0.5  # the overlap from which two boxes agree: the loosest of COCO's thresholds
AGREEMENT_OVERLAP = 0.7  # NMS as Ultralytics runs it by default
FAINT = 0.02  # a box with a lower score has no weight to speak of in a loss of squared scores
FEWEST_KEPT = 0.5  # of the confident boxes; a detector that shows its user fewer has collapsed, whatever its mAP


class BoxAgreement(Agreement):
    """The share of either side's confident boxes that the other side finds too, with their keypoints or masks.

    The other side needs only half the confidence, so that a box at the threshold does not count as lost.
    """

    kind = "boxes"
    floor = FEWEST_KEPT

    def __init__(self, task: "Detect") -> None:
        self.outputs, self._task = task.outputs, task

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        for sample in case.samples:
            first, second = self._task.deployed(got, sample), self._task.deployed(case.want, sample)
            for ours, theirs in ((first, second), (second, first)):
                ours = ours[ours.scores >= CONFIDENT]
                yield int((compare(theirs, ours, self._task.similarity) >= SAME_BOX).any(0).sum()), len(ours)


class BoxesKept(Mean):
    """The share of the reference's confident boxes that are still confident. mAP reads only the scores' order."""

    names = ("boxes_kept",)

    def __init__(self, overlap: Similarity) -> None:
        self._overlap = overlap

    def measure(self, got: Boxes, want: Boxes) -> tuple[int, int]:
        got, want = (each[each.have_area & (each.scores >= CONFIDENT)] for each in (got, want))
        return int((compare(got, want, self._overlap) >= SAME_BOX).any(0).sum()), len(want)

    def judged(self, kept: Sequence[tuple[int, int]]) -> int:
        return sum(count for _, count in kept)


class BoxLoss(Loss):
    """The squared errors of the candidates' scores and similarities, over the squares of the reference's scores.

    Most of a head's L2 error lies in the coordinates of candidates that nobody will see.
    """

    of_boxes = True

    def __init__(self, task: "Detect") -> None:
        self.outputs, self._task = task.outputs, task

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        if any(got[name].shape != case.want[name].shape for name in self.outputs):
            yield np.inf, 0
            return
        for sample in case.samples:
            ours, theirs = (self._task.layout.candidates(each, sample) for each in (got, case.want))
            scores = np.nan_to_num(theirs.scores.astype(np.float64))
            errors = np.square(np.nan_to_num(ours.scores) - scores).sum()
            seen = np.flatnonzero(scores > FAINT)
            seen = seen[np.argsort(-scores[seen], kind="stable")[:MAX_CONFIDENT]]
            with np.errstate(all="ignore"):
                ours = self._task.placed(ours[seen], got, sample)
                theirs = self._task.placed(theirs[seen], case.want, sample)
                for similarity in self._task.smooth_similarities():
                    # A box with no area is not even like itself.
                    perfect = np.nan_to_num(similarity(theirs, theirs))
                    lost = perfect - np.nan_to_num(similarity(ours, theirs)).clip(0, 1)
                    # mAP's thresholds span 0.5 to 1, so a loss of 0.5 is as bad as that of the whole score.
                    errors += np.square(2 * scores[seen] * lost).sum()
            yield float(errors), float(np.square(scores).sum())


class Detect(Task):
    """Detection. Its boxes lie in the picture, from 0 to 1. `seen` are the classes that the first samples showed.

    A subclass reads the layout's extras in `placed`, and its labels' in `label`.
    """

    kind = "detect"
    ragged = True
    evident = certain = True
    has_boxes = True
    floor = 0.75
    evidence = FEW
    default_drop = 0.025  # a point of mAP is 0.026 for YOLOX-nano, and 0.036 for DEIMv2
    chance = 0.05
    chance_causes = (
        "the preprocessing (--preprocess, --bgr, --no-scale), the labels' class order, and that the outputs "
        "are read as they should be"
    )
    criteria: ClassVar[Sequence[Criterion]] = (Criterion(),)  # the main one first, and the last is that of the boxes
    shapes: ClassVar[str] = "boxes"  # what its labels are

    def __init__(self, layout: Layout, outputs: Sequence[Output], details: str = "", more: Sequence[str] = ()) -> None:
        """Take the layout that was found in the `outputs`. The task also reads `more` of them."""
        self.layout, self.outputs, self.classes = layout, (*layout.outputs, *more), layout.classes
        self.description = ", ".join(filter(None, (str(layout), details)))
        self.agreement, self._overlap = BoxAgreement(self), self.criteria[-1].similarity
        self.with_labels = AveragePrecision(*self.criteria)
        self.without_labels = AveragePrecision(*self.criteria, truth_from=CONFIDENT), BoxesKept(self._overlap)
        self.stand_in, self._reads_extras = BoxChange(self.criteria), True
        if layout.needs_nms:  # so each candidate keeps its place
            self.synthetic_stand_in = ScoreError(lambda outputs, sample: layout.candidates(outputs, sample).scores)
        labels = [
            layout.labels.of(part)
            for each in outputs
            if layout.labels and each.name == layout.labels.output
            for part in each.parts
        ]
        self.seen = frozenset(index for each in labels for index in each.ravel().astype(int).tolist())

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        layout = find_layout(output, others, given)
        return cls(layout, (output, *others)) if layout else None

    def placed(self, boxes: Boxes, outputs: Arrays, sample: Sample) -> Boxes:
        """Return the layout's boxes in fractions of the picture."""
        placement = sample.placement or WHOLE
        corners = onto_picture(boxes.corners.reshape(-1, 2, 2), placement).reshape(-1, 4)
        # Only a picture file says for certain how large the input is.
        return replace(boxes, corners=corners.clip(0, 1) if placement.path else corners)

    def label(self, annotations: Sequence[Annotation], placement: Placement) -> Boxes:
        """Return a picture's labels in the form of the task's answers."""
        return boxes_of(annotations)

    def use_boxes_alone(self) -> None:
        """Score only the boxes against the labels, since those have no more. A gate then holds the extras' errors."""
        self.with_labels, self._reads_extras = AveragePrecision(self.criteria[-1]), False

    def read(self, outputs: Arrays, sample: Sample) -> Boxes:
        """Return the boxes as a benchmark takes them: down to a low score, and with several classes for a candidate."""
        several = self.layout.needs_nms or self.layout.activation == "sigmoid"
        return self._final(outputs, sample, MIN_SCORE, several, MAX_OVERLAP)

    def deployed(self, outputs: Arrays, sample: Sample, confidence: float = CONFIDENT / 2) -> Boxes:
        """Return the boxes that a user would see at a confidence, by default at half the usual one."""
        several = not self.layout.needs_nms and self.layout.activation == "sigmoid"
        return self._final(outputs, sample, confidence, several, AGREEMENT_OVERLAP)

    def _final(self, outputs: Arrays, sample: Sample, min_score: float, several: bool, max_overlap: float) -> Boxes:
        def limit(scores: Array) -> int:
            return int(np.clip((scores >= CONFIDENT).sum(), MAX_BOXES, MAX_CONFIDENT))

        boxes = self.layout.candidates(outputs, sample, min_score if several else None).best(min_score, MAX_CANDIDATES)
        with np.errstate(all="ignore"):
            boxes = self.placed(boxes, outputs, sample)
        boxes = boxes[boxes.have_area]  # any other does not even overlap itself
        if self.layout.needs_nms:
            boxes = boxes.suppressed(self._overlap, max_overlap, lambda scores: len(scores) > limit(scores))
        return boxes[np.arange(min(len(boxes), limit(boxes.scores)))]  # a copy, which frees the rest

    def similarity(self, got: Boxes, want: Boxes) -> Array:
        """Return how alike each pair is by the criterion that it meets least."""
        found = [np.where(each.ignored(want), 1, each.similarity(got, want)) for each in self.criteria]
        return np.asarray(np.min(found, axis=0))

    def smooth_similarities(self) -> Sequence[Similarity]:
        """Return the similarities that a search follows."""
        return [each.similarity for each in self.criteria]

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        """Yield the confident boxes' columns that the layout does not read. Nobody uses those of the background."""
        layout, table = self.layout, replace(self.layout.boxes, start=0, stop=None)
        rest = np.ones(table.width, bool)
        for columns in (layout.boxes, layout.scores, layout.objectness, layout.labels, layout.picture, layout.extras):
            if columns and columns.output == table.output:
                rest[columns.start : columns.stop] = False
        if not rest.any():
            return
        ours, theirs = (layout.rows(table, each, sample)[:, rest] for each in (got, want))
        rows, places = self.confident_pairs(got, want, sample)
        yield table.output, ours[rows], theirs[places]

    def confident_pairs(self, got: Arrays, want: Arrays, sample: Sample) -> tuple[Array, Array]:
        """Return the model's and the reference's rows for its confident boxes. A lost box counts in the metric."""
        return self._paired(self.layout.candidates(got, sample), self.layout.candidates(want, sample))

    def confident_boxes(
        self, got: Arrays, want: Arrays, sample: Sample, most: int | None = None
    ) -> tuple[Boxes, Boxes]:
        """Return the boxes of the `confident_pairs`, placed in the picture."""
        ours, theirs = self.layout.candidates(got, sample), self.layout.candidates(want, sample)
        rows, places = self._paired(ours, theirs)
        return self.placed(ours[rows[:most]], got, sample), self.placed(theirs[places[:most]], want, sample)

    def _paired(self, ours: Boxes, theirs: Boxes) -> tuple[Array, Array]:
        sure = np.flatnonzero(theirs.scores >= CONFIDENT)
        if self.layout.needs_nms and len(ours) == len(theirs):  # each candidate keeps its place
            return sure, sure
        overlaps = compare(ours, theirs[sure], box_overlap)
        found = (overlaps >= SAME_BOX).any(0)
        return overlaps[:, found].argmax(0) if found.any() else sure[:0], sure[found]

    def search_loss(self, cases: Sequence[Case]) -> Loss | None:
        """Return the box loss, if the candidates keep their places and some are boxes in these samples."""
        if not self.layout.classes or self.layout.labels:
            return None
        found = (self.layout.candidates(case.want, sample) for case in cases for sample in case.samples)
        return BoxLoss(self) if sum(int((each.scores >= CONFIDENT).sum()) for each in found) >= FEW else None

    def collapsed(self, values: Mapping[str, float]) -> bool:
        return any(values[each.name] < self.floor for each in self.criteria) or values["boxes_kept"] < FEWEST_KEPT

    def view(self, answer: Boxes, names: ClassNames) -> View:
        shown = answer[answer.scores >= CONFIDENT]
        found = [names[index] for index in shown.classes.tolist()]
        captions = [
            name if score == 1 else f"{name} {score:.2f}" for name, score in zip(found, shown.scores, strict=True)
        ]
        text = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in Counter(found).most_common(4))
        return self.drawn(View(text or "nothing", list(zip(shown.corners.tolist(), captions, strict=True))), shown)

    def drawn(self, view: View, shown: Boxes) -> View:
        """Return a view of some boxes with their extras in it."""
        return view
