"""A score for each class, or the class itself."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.scores import MOST_FLIPS
from trtkit.core.shapes import Dims
from trtkit.evaluation.metric import Agreement, Loss, Mean
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.stand_ins import Flips, UnsureFlips
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, Unread, View
from trtkit.evaluation.vectors import (
    REGRESSION_NAMES,
    SCORE_NAMES,
    are_probabilities,
    meaning,
    probability_sums,
    rival_logits,
    sigmoid,
)

BEST = ("classes", "scores")  # the outputs of a decoded classifier
Ranking = Sequence[int]
"""The likeliest classes, the best first. A label is a ranking of one, and scores with a NaN give none."""


class TopClasses(Mean):
    """How often the wanted class is among the first few, for each of these numbers."""

    def __init__(self, **ranks: int) -> None:
        self.names, self._ranks = tuple(ranks), tuple(ranks.values())

    def measure(self, got: Ranking, want: Ranking) -> tuple[int, ...] | None:
        return (*(want[0] in got[:rank] for rank in self._ranks), 1, want[0]) if want else None

    def by_class(self, kept: Sequence[tuple[int, ...]]) -> dict[int, tuple[float, int]]:
        hits = defaultdict(list)
        for hit, *_, wanted in kept:
            hits[wanted].append(hit)
        return {wanted: (sum(each) / len(each), len(each)) for wanted, each in hits.items()}


class Classify(Task):
    """A lone score is the second of two classes, from its `threshold` up.

    Its agreement and its loss go to the outputs of `find_class_scores`, whose task may be unsure.
    """

    kind = "classify"
    beside_boxes = True
    picks_a_class = True
    floor = 0.8
    default_drop = MOST_FLIPS
    evidence = FEW
    without_labels = (TopClasses(agreement=1),)

    def __init__(
        self,
        output: str,
        classes: int | None,
        threshold: float | None = None,
        evident: bool = True,
        certain: bool = False,
    ) -> None:
        self.evident, self.certain = evident, certain or classes is None
        self.outputs, self.classes, self._threshold = (output,), classes, threshold
        self.description = f"{classes:,} classes" if classes else "the class itself"
        self.chance = 0.1 + 0.9 / classes if classes else 0.1
        self.with_labels = TopClasses(top1=1, top5=5) if classes and classes > 5 else TopClasses(top1=1)
        self.stand_in = Flips(self._score_rows) if classes and classes > 1 else None
        self.synthetic_stand_in = self.stand_in and UnsureFlips(self._score_rows)

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        shape, size = output.shape, math.prod(output.shape)
        if not size or size != max(shape, default=1):
            return None
        if not output.is_float:
            return cls(output.name, None) if size == 1 and (given or output.is_named("class|label|pred")) else None
        if size == 1:
            values = np.concatenate([part.ravel() for part in output.parts])
            return cls(output.name, 2, 0.5 if 0 <= values.min() <= values.max() <= 1 else 0) if given else None
        batched = shape[0] == 1 and not output.padded
        scores = batched and meaning(output, shape.index(size), few_are_classes=True) == "scores"
        evident = scores and meaning(output, shape.index(size), few_are_classes=False) == "scores"
        certain = scores and are_probabilities(output.vectors(shape.index(size)))
        return cls(output.name, size, evident=evident, certain=certain) if given or scores else None

    def read(self, outputs: Arrays, sample: Sample) -> Ranking:
        scores: Array = sample.part(outputs[self.outputs[0]]).ravel()
        if np.isnan(scores).any():
            return []
        if self.classes is None:
            return [int(scores[0])]
        if self._threshold is not None:
            return [1, 0] if scores[0] > self._threshold else [0, 1]
        ranking: list[int] = np.argsort(-scores, kind="stable")[:5].tolist()
        return ranking

    def scored(self, outputs: Arrays, sample: Sample) -> tuple[Array, Array]:
        """Return classes with their probabilities. Logits get a softmax, and a lone one a sigmoid."""
        scores = sample.part(outputs[self.outputs[0]]).ravel().astype(np.float64)
        if self.classes is None:
            return scores.astype(int), np.ones(1)
        if self._threshold is not None:
            second = scores[0] if self._threshold and 0 <= scores[0] <= 1 else sigmoid(scores)[0]
            scores = np.array([1 - second, second])
        elif not (scores.min() >= 0 and scores.max() <= 1.001):
            scores = (powers := np.exp(scores - scores.max())) / powers.sum()
        return np.arange(len(scores)), scores

    def _score_rows(self, outputs: Arrays, sample: Sample) -> Array:
        scores = sample.part(outputs[self.outputs[0]]).reshape(1, -1)
        if self._threshold is None:
            return scores
        return np.hstack([1 - scores if self._threshold else np.zeros_like(scores), scores])

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        return probability_sums(self.everything(got, want, sample) if self.classes and not confirmed else (), None)

    def view(self, answer: Ranking, names: ClassNames) -> View:
        return View(names[answer[0]] if answer else "NaN")


class TopClassAgreement(Agreement):
    """The share of rows whose highest score is in the reference's column."""

    kind = "top-1"
    floor = Classify.floor

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        for ours, theirs in _score_tables(case, got, self.outputs[0]):
            yield int((ours.argmax(1) == theirs.argmax(1)).sum()), len(theirs)


class TopClassLoss(Loss):
    """How much the logits of the likeliest classes move against each other.

    This is what KL divergence and agreement follow, but those rest on the few samples that are close calls.
    """

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        for tables in _score_tables(case, got, self.outputs[0]):
            ours, theirs = rival_logits(*tables)
            with np.errstate(invalid="ignore"):
                moved = float(np.nansum((ours - theirs).var(1)))
            yield moved, len(theirs)

    def amend(self, total: float, value: float, own: float) -> float:
        """Return the geometric mean of the two, since most of the L2 error lies in classes that never matter."""
        return math.sqrt(total * (value + 1e-12))


def _score_tables(case: Case, got: Arrays, name: str) -> Iterator[tuple[Array, Array]]:
    """Yield both sides' scores, unless their shapes differ or they are a second stage's that had nothing to do."""
    ours, theirs = case.real_rows(got[name]), case.real_rows(case.want[name])
    if theirs.size and ours.shape == theirs.shape:
        yield ours.reshape(len(ours), -1).astype(np.float64), theirs.reshape(len(theirs), -1).astype(np.float64)


def is_class_scores(name: str, shape: Dims) -> bool:
    """Return whether a tensor may be a row of class scores for each sample, by its name and shape alone."""
    flat = len(shape) >= 2 and shape[1] > 1 and all(size == 1 for size in shape[2:])
    return flat and not re.search("embed|feat|pool|hidden|box", name.lower())


def find_class_scores(case: Case, shapes: Mapping[str, Dims], tasks: Mapping[Task, str]) -> list[str]:
    """Return the tensors that have a top class, the likeliest first.

    They are chosen by shape, unless their `tasks` say otherwise. By shape, a regression or an embedding passes too.
    """
    kinds = {name: (task.kind, how) for task, how in tasks.items() if task.kind != "metric" for name in task.outputs}
    boxes = {name for task in tasks if task.has_boxes or task.outputs == BEST for name in task.outputs}
    found: list[str] = []
    for name in sorted(shapes, key=lambda name: not re.search(SCORE_NAMES, name.lower())):
        kind, how = kinds.get(name, ("tensor", "unsure"))
        # What goes into a detector's NMS has a row for each candidate, and its largest column may be a coordinate.
        if case.want[name].dtype.kind != "f" or case.is_padded(name) or name in boxes or (boxes and name not in kinds):
            continue
        if kind != "classify" and how != "unsure" and (found or how == "given"):
            continue
        if (found or boxes) and how == "unsure" and re.search(REGRESSION_NAMES, name.lower()):
            continue
        if is_class_scores("" if kind == "classify" else name, shapes[name]):
            found.append(name)
    return found
