"""The classes and the samples that lost most."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trtkit.core.arrays import Arrays
from trtkit.evaluation.results import ClassLoss, SampleLoss
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.scorecard import Scorecard, Scores
from trtkit.evaluation.task import ClassNames, Task
from trtkit.evaluation.task_set import Expected, TaskSet

LISTED = 12  # for each task


class DetailedScorecard(Scorecard):
    """A scorecard that also keeps the worst samples so far.

    `with_nan` has the names of the samples for which the model, and the reference, gave NaN.
    """

    def __init__(self, tasks: TaskSet, has_reference: bool) -> None:
        super().__init__(tasks, has_reference)
        self.with_nan: tuple[list[str], list[str]] = [], []
        self._worst: dict[Task, list[tuple[float, SampleLoss]]] = defaultdict(list)
        self._names = {task: ClassNames(tasks.class_names(task)) for task in tasks.chosen}

    def add(self, case: Case, expected: Iterable[Expected], got: Arrays, matched: Arrays) -> None:
        super().add(case, expected, got, matched)
        for names, outputs in zip(self.with_nan, (got, case.want), strict=True):
            names += [each.name for each in case.samples if _has_nan(each, outputs)]

    def _add_sample(self, expected: Expected, outputs: Arrays) -> tuple[Any, Any]:
        answer, measured = super()._add_sample(expected, outputs)
        if measured is not None:
            self._rank(expected, answer, measured)
        return answer, measured

    def _rank(self, expected: Expected, answer: Any, measured: Any) -> None:
        task, main = expected.task, self.scores[expected.task][0]
        value, reference = _alone(main, measured), main.metric.perfect
        if main.labelled:
            reference = None if expected.measured is None else _alone(main, expected.measured)
        loss, worst = _loss(main, value, reference, task), self._worst[task]
        if loss is None or (len(worst) == LISTED and loss <= worst[-1][0]):
            return
        answers = {"label": expected.label, "reference": expected.answer, "model": answer}
        views = {side: task.view(each, self._names[task]) for side, each in answers.items() if each is not None}
        texts = {side: view.text for side, view in views.items() if view.text}
        picture = expected.sample.placement.path if expected.sample.placement else None
        found = SampleLoss("", expected.sample.name, value, reference, texts, views, picture)
        bisect.insort(worst, (loss, found), key=lambda each: -each[0])
        del worst[LISTED:]

    def worst_samples(self, metrics: Mapping[Task, str]) -> Iterator[SampleLoss]:
        """Yield each task's worst samples. `metrics` has the name of its main figure."""
        for task, metric in metrics.items():
            yield from (replace(found, metric=metric) for _, found in self._worst[task])

    def worst_classes(self, metrics: Mapping[Task, str]) -> Iterator[ClassLoss]:
        """Yield each task's worst classes. `metrics` has the name of its main figure."""
        for task, metric in metrics.items():
            main, names = self.scores[task][0], self._names[task]
            references = {index: value for index, (value, _) in main.metric.by_class(main.reference).items()}
            ranked = []
            for index, (value, count) in main.metric.by_class(main.kept).items():
                reference = references.get(index) if main.labelled else main.metric.perfect
                if (loss := _loss(main, value, reference, task)) is not None:
                    # A class with one sample can only win or lose all, so the larger goes first among equals.
                    place = -loss, -count, index
                    ranked.append((place, ClassLoss(metric, index, names[index], value, reference, count)))
            yield from (found for _, found in sorted(ranked, key=lambda each: each[0])[:LISTED])


def _has_nan(sample: Sample, outputs: Arrays) -> bool:
    return any(np.isnan(sample.unpadded(array)).any() for array in outputs.values())


def _alone(scores: Scores, measured: Any) -> float:
    figures = scores.metric.total([measured])
    return next(iter(figures(np.ones(1)).values()))


def _loss(scores: Scores, value: float, reference: float | None, task: Task) -> float | None:
    """Return how much was lost, or None. With no reference, the distance from a full score counts."""
    metric = scores.metric
    if math.isnan(value):
        return None
    if reference is None and task.kind == "metric":  # whose full score is unknown
        return -value if metric.higher_is_better else value
    loss = metric.drop(value, metric.perfect if reference is None else reference)
    return loss if loss is not None and loss > 1e-9 else None
