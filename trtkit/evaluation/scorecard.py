"""One model's scores on every task, added to sample by sample."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trtkit.core.arrays import Arrays
from trtkit.core.scores import Figure, TaskScore
from trtkit.evaluation.deviation import DeviationSums
from trtkit.evaluation.intervals import figures_of
from trtkit.evaluation.metric import Metric, StandIn
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.task import FEW, Task
from trtkit.evaluation.task_set import Expected, TaskSet
from trtkit.evaluation.user_metric import UserTask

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
    """One model's `scores`: each task's metrics, the main one first. Those without labels need a reference.

    With `for_gate` it also measures what the default gate holds.
    """

    def __init__(self, tasks: TaskSet, has_reference: bool = True, for_gate: bool = False) -> None:
        self.tasks, self._for_gate, self._synthetic = tasks, for_gate, False
        self._stand_ins: dict[Task, list[Any]] = defaultdict(list)
        self.scores: dict[Task, list[Scores]] = defaultdict(list)
        self._deviations: dict[Task, dict[int, DeviationSums]] = defaultdict(dict)
        for task in tasks.chosen:
            if task.with_labels and (task is tasks.labelled or task.kind == "metric"):
                self.scores[task].append(Scores(task.with_labels, labelled=True))
            if has_reference and task.without_labels:
                self.scores[task] += [Scores(metric, labelled=False) for metric in task.without_labels]

    def add(self, case: Case, expected: Iterable[Expected], got: Arrays, matched: Arrays) -> None:
        """Score a batch, which is also given with its rows `matched` to the reference's.

        An output of the wrong shape is as wrong as one of NaN.
        """
        self._synthetic = case.batch.synthetic
        wrong = (name for name, want in case.want.items() if name in got and got[name].shape != want.shape)
        readable = {**matched, **{name: np.full(case.want[name].shape, np.nan, np.float32) for name in wrong}}
        for each in expected:
            task, outputs = each.task, matched if each.task.ragged else readable
            answer, _ = self._add_sample(each, got if task.has_boxes or task.kind == "metric" else outputs)
            if self._for_gate and (stand_in := self._stand_in(task)):
                self._stand_ins[task].append(stand_in.measure(outputs, case.want, each.sample, (answer, each.answer)))
            if case.want and task.kind != "metric":
                self._add_unread(task, outputs, case.want, each.sample)

    def _stand_in(self, task: Task) -> StandIn | None:
        return (task.synthetic_stand_in if self._synthetic else None) or task.stand_in

    def _add_unread(self, task: Task, got: Arrays, want: Arrays, sample: Sample) -> None:
        confirmed = self.tasks.confirms(task)
        speaks = confirmed or task.certain
        values = task.unread(got, want, sample, confirmed) if speaks else task.everything(got, want, sample)
        for place, (name, ours, theirs) in enumerate(values):
            self._deviations[task].setdefault(place, DeviationSums(name)).add(ours, theirs)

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
            if task.kind != "tensor" and (task.evident or self.tasks.confirms(task)) and _has_evidence(task, scores)
            for name in task.outputs
        )

    def summary(self, intervals: bool = False) -> tuple[dict[Task, TaskScore], dict[str, Figure]]:
        """Return each task's verdict, and every figure by name. The intervals take hundreds of times as long."""
        verdicts: dict[Task, TaskScore] = {}
        metrics: dict[str, Figure] = {}
        several = sum(task.kind != "metric" for task in self.scores) > 1
        # The user's metric comes last, so that it gives way where it takes a name of trtkit's.
        for task in sorted(self.tasks.chosen, key=lambda task: task.kind == "metric"):
            how, certain = self.tasks.chosen[task], task.certain or self.tasks.confirms(task)
            known = self.tasks.class_names(task) if task is self.tasks.labelled else {}
            names = tuple(known.get(index, str(index)) for index in range(max(known, default=-1) + 1))
            source = self.tasks.info.sources.get("task") if task.kind == self.tasks.info.task else None
            verdicts[task] = TaskScore(
                task.kind, task.outputs, task.description, how, certain=certain, source=source, _class_names=names
            )
            if task not in self.scores:
                continue
            figures = [scores.figures(intervals) for scores in self.scores[task]]
            prefix = f"{task.outputs[0]}:" if several and task.kind != "metric" else ""
            before, drops = len(metrics), dict[str, tuple[str, float | None]]()
            for scores, found in zip(self.scores[task], figures, strict=True):
                for name, figure in found.items():
                    clash = f"metric:{name}" if task.kind == "metric" else f"{prefix}{name}_vs_reference"
                    metrics[key := clash if prefix + name in metrics else prefix + name] = figure
                    if name in task.gated and figure.value is not None:
                        drops.setdefault(name, (key, scores.metric.drop(figure.value, figure.reference)))
            others = {key: drop for key, drop in drops.values() if drop is not None}
            named = replace(verdicts[task], metric=list(metrics)[before], other_drops=others)
            if isinstance(task, UserTask):
                named = replace(named, other_drops=_unread_drops(verdicts.values(), task.with_labels.read))
            verdicts[task] = self._with_deviations(_verdict(named, task, self.scores[task], figures), task)
            if self._for_gate:
                verdicts[task] = self._with_gate_figures(verdicts[task], task, figures)
        return {task: verdicts[task] for task in self.tasks.chosen}, metrics

    def _with_gate_figures(self, verdict: TaskScore, task: Task, figures: list[dict[str, Figure]]) -> TaskScore:
        """Add the task's stand-ins, and the drops against the reference that they do not stand for."""
        kept, drops = self._stand_ins.get(task), dict[str, tuple[float, int]]()
        unlabelled = [pair for pair in zip(self.scores[task], figures, strict=True) if not pair[0].labelled]
        for place, (scores, found) in enumerate([] if task.has_boxes else unlabelled):
            (name, figure), metric = next(iter(found.items())), scores.metric
            held = name in task.gated or not (place or task.stand_in)
            if held and figure.value is not None and (drop := metric.drop(figure.value, figure.reference)) is not None:
                drops[name] = drop, metric.judged(scores.kept) if metric.counts_hits else 0
        stand_ins = stand_in.values(kept) if (stand_in := self._stand_in(task)) and kept else {}
        return replace(verdict, stand_ins=stand_ins, unlabelled_drops=drops)

    def _with_deviations(self, verdict: TaskScore, task: Task) -> TaskScore:
        """Add the task's deviations. The user's metric speaks for the outputs that it reads, short of a collapse."""
        read = {name for each in self.scores if isinstance(each, UserTask) for name in each.with_labels.read}
        found = [sums.summary() for sums in self._deviations[task].values()]
        held = tuple(each for each in found if each.output not in read or each.collapsed)
        return replace(verdict, deviations=held, collapsed=verdict.collapsed or any(each.collapsed for each in held))


def _unread_drops(verdicts: Iterable[TaskScore], read: set[str]) -> dict[str, float]:
    """Return the drops of the certain tasks none of whose outputs the user's metric has `read`."""
    drops: dict[str, float] = {}
    for each in verdicts:
        if each.certain and each.metric and each.drop is not None and read.isdisjoint(each.outputs):
            drops |= {each.metric: each.drop, **each.other_drops}
    return drops


def _has_evidence(task: Task, scores: list[Scores]) -> bool:
    """Return whether the main figure without labels rests on enough to show a collapse."""
    main = next((each for each in scores if not each.labelled), None)
    return main is not None and main.metric.judged(main.kept) >= task.evidence


def _drops(scores: Scores, figure: Figure) -> tuple[float | None, float | None]:
    """Return the 95% interval of the drop."""
    if figure.low is None or figure.high is None:
        return None, None
    ends = [scores.metric.drop((figure.reference or 0) + end, figure.reference) for end in (figure.low, figure.high)]
    if ends[0] is None or ends[1] is None:
        return None, None
    low, high = sorted((ends[0], ends[1]))
    return low, high


def _verdict(named: TaskScore, task: Task, scores: list[Scores], figures: list[dict[str, Figure]]) -> TaskScore:
    main, figure = scores[0], next(iter(figures[0].values()))
    judged = main.metric.judged(main.kept)
    unlabelled = [found for each, found in zip(scores, figures, strict=True) if not each.labelled]
    values = {name: math.nan if f.value is None else f.value for found in unlabelled for name, f in found.items()}
    baseline = figure.value if figure.reference is None else figure.reference
    drop_low, drop_high = _drops(main, figure)
    labelled = main.labelled and task.kind != "metric"
    near_chance = main.labelled and judged >= FEW and baseline is not None and baseline < task.chance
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
        collapsed=_has_evidence(task, scores) and not cleared and task.collapsed(values),
        near_chance=near_chance,
    )
