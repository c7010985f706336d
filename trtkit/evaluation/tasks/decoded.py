"""The tasks of outputs that `--decode` made, which their names and shapes tell for certain."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.ends import DETECTIONS
from trtkit.evaluation.boxes.layout import Columns, Layout
from trtkit.evaluation.boxes.recognition import LARGEST_FRACTION, are_fractions
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Output, Task, Unread
from trtkit.evaluation.tasks.classify import BEST, Classify, Ranking, TopClasses
from trtkit.evaluation.tasks.detect import Detect
from trtkit.evaluation.tasks.instances import Instances
from trtkit.evaluation.tasks.multilabel import Findings, Multilabel
from trtkit.evaluation.tasks.pose import Pose
from trtkit.evaluation.tasks.rotated import Rotated


class _Best(Task):
    """A list of the likeliest classes. A gate holds their scores, since the classes of near ties change places."""

    def scored(self, outputs: Arrays, sample: Sample) -> tuple[Array, Array]:
        return sample.part(outputs["classes"]).ravel().astype(int), sample.part(outputs["scores"]).ravel()

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        yield "scores", sample.part(got["scores"]), sample.part(want["scores"])


class BestClasses(_Best, Classify):
    def __init__(self, count: int) -> None:
        super().__init__("classes", None)
        self.outputs, self.description = BEST, f"the best {count} classes"
        if count >= 5:
            self.with_labels = TopClasses(top1=1, top5=5)

    def read(self, outputs: Arrays, sample: Sample) -> Ranking:
        classes, scores = self.scored(outputs, sample)
        return [] if np.isnan(scores).any() else list(map(int, classes))


class BestFindings(_Best, Multilabel):
    certain = True

    def __init__(self, count: int) -> None:
        self.outputs, self.description = BEST, f"the best {count} findings, each present over 0.5"

    def read(self, outputs: Arrays, sample: Sample) -> Findings:
        classes, scores = self.scored(outputs, sample)
        return frozenset(map(int, classes[scores > 0.5]))


def find_decoded(outputs: Sequence[Output], kind: str | None) -> Task | None:
    """Return the task of decoded outputs. Only the `kind` tells a multilabel model from a classifier."""
    named = {each.name: each for each in outputs}
    classes, scores = (named.get(name) for name in BEST)
    if not (classes and scores and classes.is_float and classes.shape == scores.shape and len(scores.shape) == 2):
        return None
    if named.keys() >= set(DETECTIONS) and named["boxes"].shape == (*scores.shape, 4):
        return _detector(named, outputs)
    values = np.concatenate([each.ravel() for each in classes.parts])
    if [*named][:2] != [*BEST] or (values % 1).any() or not are_fractions(scores.vectors()):
        return None
    return (BestFindings if kind == "multilabel" else BestClasses)(scores.shape[1])


def _detector(named: Mapping[str, Output], outputs: Sequence[Output]) -> Task | None:
    if 0 < np.abs(named["boxes"].vectors()).max(initial=0) <= LARGEST_FRACTION:  # another tool's, not in pixels
        return None
    boxes, scores, labels = Columns("boxes", 4), Columns("scores", 1), Columns("classes", 1)
    layout = Layout(boxes, scores, labels=labels, count="num_dets", centred=False, needs_nms=False)
    if (points := named.get("keypoints")) and len(points.shape) == 4:
        extras = Columns(points.name, points.shape[2] * points.shape[3])
        return Pose(replace(layout, extras=extras), outputs, *points.shape[2:])
    if "angles" in named:
        return Rotated(replace(layout, extras=Columns("angles", 1)), outputs, "an angle")
    if named.keys() >= {"mask_weights", "prototypes", "prototype_box"}:
        extras = Columns("mask_weights", named["mask_weights"].shape[2])
        return Instances(replace(layout, extras=extras), outputs, named["prototypes"], 1, "prototype_box")
    return Detect(layout, outputs)
