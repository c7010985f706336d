"""A score for each class, or the class itself."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.metric import Mean
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, View
from trtkit.evaluation.vectors import meaning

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
    """A lone score is the second of two classes, from its `threshold` up."""

    kind = "classify"
    floor = 0.8
    evidence = FEW
    without_labels = (TopClasses(agreement=1),)

    def __init__(self, output: str, classes: int | None, threshold: float | None = None, evident: bool = True) -> None:
        self.evident = evident
        self.outputs, self.classes, self._threshold = (output,), classes, threshold
        self.description = f"{classes:,} classes" if classes else "the class itself"
        self.with_labels = TopClasses(top1=1, top5=5) if classes else TopClasses(top1=1)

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
        return cls(output.name, size, evident=evident) if given or scores else None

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

    def chance(self) -> float:
        return 0.1 + 0.9 / self.classes if self.classes else 0.1

    def view(self, answer: Ranking, names: ClassNames) -> View:
        return View(names[answer[0]] if answer else "NaN")
