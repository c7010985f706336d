"""Boxes, each with a class and a score."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trtkit.core.arrays import Arrays
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, onto_picture
from trtkit.evaluation.boxes.layout import Layout
from trtkit.evaluation.boxes.precision import AveragePrecision
from trtkit.evaluation.boxes.recognition import find_layout
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, View

# As COCO's benchmark is usually run.
MIN_SCORE, MAX_CANDIDATES, MAX_OVERLAP, MAX_BOXES = 0.001, 3000, 0.65, 100


class Detect(Task):
    """Its answers lie in the picture, from 0 to 1. `seen` are the classes that the first samples showed."""

    kind = "detect"
    ragged = True
    evident = True
    floor = 0.75
    evidence = FEW
    with_labels = AveragePrecision()
    without_labels = (AveragePrecision(truth_from=CONFIDENT),)

    def __init__(self, layout: Layout, seen: frozenset[int]) -> None:
        self.layout, self.seen = layout, seen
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
