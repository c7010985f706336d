"""One model's scores on every task, added to sample by sample."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trtkit.core.arrays import Arrays
from trtkit.core.scores import Figure, TaskScore
from trtkit.evaluation.intervals import figures_of
from trtkit.evaluation.metric import Metric
from trtkit.evaluation.sample import Case
from trtkit.evaluation.task import FEW, Task
from trtkit.evaluation.task_set import Expected, TaskSet

# A weak model may change many answers and be right as often. Enough labels that show so overrule a collapse.
ENOUGH_LABELS, KEPT_SCORE = 100, 0.95


@dataclass
class Scores:
    """What a metric has kept of the model and, where both are scored against labels, of the `reference`."""

    metric: Metric
    labelled: bool
    kept: list[Any] = field(default_factory=list)
    reference: list[Any] = field(default_factory=list)

    def figures(self, intervals: bool) -> dict[str, Figure]:
        reference = (self.reference or None) if self.labelled else self.metric.perfect
        return figures_of(self.metric, self.kept, reference, intervals)


class Scorecard:
    """One model's `scores`: each task's metrics, the main one first. Those without labels need a reference."""

    def __init__(self, tasks: TaskSet, has_reference: bool = True) -> None:
        self.tasks = tasks
        self.scores: dict[Task, list[Scores]] = defaultdict(list)
        for task in tasks.chosen:
            if task.with_labels and (task is tasks.labelled or task.kind == "metric"):
                self.scores[task].append(Scores(task.with_labels, labelled=True))
            if has_reference and task.without_labels:
                self.scores[task] += [Scores(metric, labelled=False) for metric in task.without_labels]

    def add(self, case: Case, expected: Iterable[Expected], got: Arrays) -> None:
        """Score a batch. An output of the wrong shape is as wrong as one of NaN."""
        wrong = (name for name, want in case.want.items() if name in got and got[name].shape != want.shape)
        readable = {**got, **{name: np.full(case.want[name].shape, np.nan, np.float32) for name in wrong}}
        for each in expected:
            self._add_sample(each, got if each.task.ragged else readable)

    def _add_sample(self, expected: Expected, outputs: Arrays) -> tuple[Any, Any]:
        """Score a sample from the outputs for its batch. Returns the answer, and what the main metric kept of it."""
        if expected.task not in self.scores:
            return None, None
        answer, measured = expected.task.read(outputs, expected.sample), []
        for scores in self.scores[expected.task]:
            want = expected.label if scores.labelled else expected.answer
            wanted = want is not None and len(scores.kept) != scores.metric.limit
            measured.append(scores.metric.measure(answer, want) if wanted else None)
            if measured[-1] is not None:
                scores.kept.append(measured[-1])
                scores.reference += [expected.measured] if scores.labelled and expected.answer is not None else []
        return answer, measured[0]

    def decided(self) -> frozenset[str]:
        """Return the outputs whose task is certain, and has seen enough to say whether they have collapsed."""
        return frozenset(
            name
            for task, scores in self.scores.items()
            if task.kind != "tensor"
            and (task.evident or self.tasks.chosen[task] == "given" or task is self.tasks.labelled)
            and any(each.metric.judged(each.kept) >= task.evidence for each in _unlabelled(scores)[:1])
            for name in task.outputs
        )

    def summary(self, intervals: bool = False) -> tuple[dict[Task, TaskScore], dict[str, Figure]]:
        """Return each task's verdict, and every figure by name. The intervals take hundreds of times as long."""
        verdicts: dict[Task, TaskScore] = {}
        metrics: dict[str, Figure] = {}
        several = sum(task.kind != "metric" for task in self.scores) > 1
        # The user's metric comes last, so that it gives way where it takes a name of trtkit's.
        for task in sorted(self.tasks.chosen, key=lambda task: task.kind == "metric"):
            verdicts[task] = TaskScore(task.kind, task.outputs, task.description, self.tasks.chosen[task])
            if task not in self.scores:
                continue
            figures = [scores.figures(intervals) for scores in self.scores[task]]
            prefix = f"{task.outputs[0]}:" if several and task.kind != "metric" else ""
            before = len(metrics)
            for name, figure in (item for each in figures for item in each.items()):
                clash = f"metric:{name}" if task.kind == "metric" else f"{prefix}{name}_vs_reference"
                metrics[clash if prefix + name in metrics else prefix + name] = figure
            verdicts[task] = _verdict(
                replace(verdicts[task], metric=list(metrics)[before]), task, self.scores[task], figures
            )
        return {task: verdicts[task] for task in self.tasks.chosen}, metrics


def _unlabelled(scores: list[Scores]) -> list[Scores]:
    return [each for each in scores if not each.labelled]


def _drops(task: Task, scores: Scores, figure: Figure) -> tuple[float | None, float | None]:
    """Return the 95% interval of the drop."""
    if figure.low is None or figure.high is None:
        return None, None
    ends = [scores.metric.drop((figure.reference or 0) + end, figure.reference) for end in (figure.low, figure.high)]
    if ends[0] is None or ends[1] is None:
        return None, None
    low, high = sorted((ends[0], ends[1]))
    # Resampling finds no fault that the samples lack. One that N decisions did not show may still hit 3 in N.
    unseen = 3 / max(scores.metric.judged(scores.kept), 1) if task.evidence > 1 and high - low < 1e-9 else 0
    return low, high + unseen


def _verdict(named: TaskScore, task: Task, scores: list[Scores], figures: list[dict[str, Figure]]) -> TaskScore:
    main, figure = scores[0], next(iter(figures[0].values()))
    judged = main.metric.judged(main.kept)
    unlabelled = [(each, found) for each, found in zip(scores, figures, strict=True) if not each.labelled]
    values = {name: math.nan if f.value is None else f.value for _, found in unlabelled for name, f in found.items()}
    baseline = figure.value if figure.reference is None else figure.reference
    drop_low, drop_high = _drops(task, main, figure)
    enough = any(first.metric.judged(first.kept) >= task.evidence for first, _ in unlabelled[:1])
    labelled = main.labelled and task.kind != "metric"
    near_chance = main.labelled and judged >= FEW and baseline is not None and baseline < task.chance()
    as_good = figure.value is not None and figure.reference and figure.value >= KEPT_SCORE * figure.reference
    cleared = labelled and judged >= ENOUGH_LABELS and not near_chance and as_good
    return replace(
        named,
        drop_low=drop_low,
        drop_high=drop_high,
        higher_is_better=main.metric.higher_is_better,
        labelled=labelled,
        judged=judged,
        drop=None if figure.value is None else main.metric.drop(figure.value, figure.reference),
        collapsed=enough and not cleared and task.collapsed(values),
        near_chance=near_chance,
    )
