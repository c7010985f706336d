"""The figure that `--min-agreement` gates, and that calibration's loss draws on.

Its outputs are chosen by shape, unless their tasks say otherwise, and its boxes are matched loosely.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.shapes import Dims
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, overlap
from trtkit.evaluation.boxes.layout import Columns, Layout
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Task
from trtkit.evaluation.tasks.classify import Classify
from trtkit.evaluation.vectors import REGRESSION_NAMES, SCORE_NAMES, rival_logits

MAX_CANDIDATES = 1000


@dataclass
class Agreement(ABC):
    """The share of the float model's decisions that the other model makes too. Under `floor`, it has collapsed."""

    kind: ClassVar[str]
    floor: ClassVar[float]
    agreeing: int = 0
    judged: int = 0

    @abstractmethod
    def add(self, got: Array, want: Array) -> None:
        """Count one batch of an output, beside the float model's."""

    @property
    def value(self) -> float | None:
        return self.agreeing / self.judged if self.judged else None

    def loss(self, squared_error: float) -> float:
        """What calibration minimizes, given the outputs' squared error."""
        return squared_error


def find_agreements(
    names: Sequence[str], shapes: Mapping[str, Dims], want: Arrays, tasks: Mapping[Task, str]
) -> dict[str, Agreement]:
    """By output, the likeliest first. By shape alone, a regression or an embedding looks like class scores too."""
    kinds = {name: (task.kind, how) for task, how in tasks.items() if task.kind != "metric" for name in task.outputs}
    detects = any(task.kind == "detect" for task in tasks)
    found: dict[str, Agreement] = {}
    for name in sorted(names, key=lambda name: not re.search(SCORE_NAMES, name.lower())):
        kind, how = kinds.get(name, ("tensor", "unsure"))
        if kind not in ("classify", "detect") and how != "unsure" and (found or how == "given"):
            continue
        if found and how == "unsure" and re.search(REGRESSION_NAMES, name.lower()):
            continue
        scores = is_class_scores(name, shapes[name]) or (kind == "classify" and is_class_scores("", shapes[name]))
        # What goes into a detector's NMS has a row for each candidate, and its largest column may be a coordinate.
        if scores and (name in kinds or not detects):
            found[name] = TopClassAgreement()
        elif _is_head(want[name]):
            found[name] = BoxAgreement()
    return found


@dataclass
class TopClassAgreement(Agreement):
    kind = "top-1"
    floor = Classify.floor
    rivalry: float = 0.0

    def add(self, got: Array, want: Array) -> None:
        if not want.size:  # a second stage for which the first found nothing
            return
        got, want = (array.reshape(len(array), -1).astype(np.float64) for array in (got, want))
        self.agreeing += int((got.argmax(1) == want.argmax(1)).sum())
        self.judged += len(want)
        self.rivalry += _rivalry(got, want)

    def loss(self, squared_error: float) -> float:
        """Most of the L2 error lies in classes that never matter. The geometric mean weighs both views alike."""
        return math.sqrt(squared_error * (self.rivalry / max(self.judged, 1) + 1e-12))


def is_class_scores(name: str, shape: Dims) -> bool:
    flat = len(shape) >= 2 and shape[1] > 1 and all(size == 1 for size in shape[2:])
    return flat and not re.search("embed|feat|pool|hidden|box", name.lower())


def _rivalry(got: Array, want: Array) -> float:
    """Summed over samples: how much the logits of the likeliest classes move against each other.

    This is what KL divergence and agreement follow, but those rest on the few samples that are close calls.
    """
    ours, theirs = rival_logits(got, want)
    with np.errstate(invalid="ignore"):
        return float(np.nansum((ours - theirs).var(1)))


class BoxAgreement(Agreement):
    """Of the confident boxes on both sides, how many the other side also finds.

    The other side needs only half the confidence, so that a box at the threshold does not count as lost.
    """

    kind = "boxes"
    floor = 0.5

    def add(self, got: Array, want: Array) -> None:
        for pair in zip(got, want, strict=True):
            first, second = map(_boxes, pair)
            for ours, theirs in ((first, second), (second, first)):
                ours = ours[ours.scores >= CONFIDENT]
                same = (overlap(ours.corners, theirs.corners) >= 0.5) & (ours.classes[:, None] == theirs.classes)
                self.agreeing += int(same.any(1).sum())
                self.judged += len(ours)


def _is_head(output: Array) -> bool:
    if output.ndim != 3 or not output.size:
        return False
    rows = output.transpose(0, 2, 1) if output.shape[1] < output.shape[2] else output
    if rows.shape[2] < 5 or rows.shape[1] < 2 * rows.shape[2]:
        return False
    if not (rows[..., 2:].min() >= 0 and rows[..., 4:].max() <= 1):
        return False
    # Probabilities for each token lie in 0 to 1 as well, but a head's candidates are spread over the picture.
    return bool(rows[..., :4].max() > 1 or (np.abs(np.median(rows[..., :2], axis=(0, 1)) - 0.5) < 0.25).all())


def _boxes(head: Array) -> Boxes:
    # YOLOv5 puts channels last and an objectness before the classes; YOLOv8 and later do neither.
    objectness = head.shape[0] > head.shape[1] > 5

    def columns(start: int, stop: int | None) -> Columns:
        return Columns("head", min(head.shape), start, stop, transposed=head.shape[0] < head.shape[1])

    layout = Layout(columns(0, 4), columns(4 + objectness, None), objectness=columns(4, 5) if objectness else None)
    boxes = layout.read({"head": np.nan_to_num(head.astype(np.float64))}, Sample("", 0, {}))
    return boxes.best(CONFIDENT / 2, MAX_CANDIDATES).suppressed(0.7, MAX_CANDIDATES)
