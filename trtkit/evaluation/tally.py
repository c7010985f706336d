"""The errors, agreements, losses and scores of one comparison, added up batch by batch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from trtkit.core.arrays import Arrays
from trtkit.core.results import Accuracy, OutputError
from trtkit.core.shapes import Dims
from trtkit.evaluation.error import COLLAPSE_ERROR, RelativeError, channel_axis
from trtkit.evaluation.intervals import figures_of
from trtkit.evaluation.metric import Agreement, Loss, Ratio
from trtkit.evaluation.sample import Case
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.task import FEW, Task
from trtkit.evaluation.task_set import Expected
from trtkit.evaluation.tasks.classify import is_class_scores
from trtkit.evaluation.tasks.tensor import Error
from trtkit.execution.row_order import RowOrder

SLIGHT_ERROR = 0.02  # near-ties flip under any rounding, so decisions that differ under this error prove no collapse
CORNER_EXCESS = 4  # times the samples' error; a corner is one sample, and single samples scatter about their mean


class Tally:
    """The running sums of a comparison. `shapes` has each compared tensor's, with -1 where it varies."""

    def __init__(
        self,
        shapes: Mapping[str, Dims],
        agreements: Sequence[Agreement],
        losses: Sequence[Loss],
        scorecard: Scorecard | None,
        error_intervals: bool,
        order: RowOrder,
    ) -> None:
        self._shapes, self._agreements, self._losses, self._scorecard = shapes, agreements, losses, scorecard
        self._error_intervals, self._order, self._samples = error_intervals, order, 0
        self._synthetic = False
        self._errors: dict[str, RelativeError] = {}
        self._sums: dict[Ratio, tuple[float, float]] = dict.fromkeys([*agreements, *losses], (0, 0))
        self._corners: dict[str, dict[str, float]] = {}
        self._by_sample: dict[str, list[tuple[float, float]]] = defaultdict(list)
        tasks = scorecard.tasks.chosen if scorecard else {}
        self._task_of = {name: task for task in tasks if task.kind != "metric" for name in task.outputs}

    def add(self, case: Case, expected: Iterable[Expected], got: Arrays) -> None:
        """Count one batch. `got` has the model's outputs for it."""
        self._samples, self._synthetic = self._samples + case.batch.count, case.batch.synthetic
        matched = self._order.matched(got, case.want) if case.want else got
        self._add_errors(self._errors, case, matched)
        for sample in case.samples if self._error_intervals else ():
            for name in self._shapes:
                if part := Error().measure(sample.unpadded(matched[name]), sample.unpadded(case.want[name])):
                    self._by_sample[name].append(part)
        self._add_ratios(self._losses, case, matched)
        if self._scorecard:
            case = replace(case, mask=self._scorecard.tasks.mask)  # which may be one that the user did not name
            self._scorecard.add(case, expected, got, matched)
        for agreement in self._agreements:
            self._add_ratios([agreement], case, got if agreement.kind == "boxes" else matched)

    def add_corner(self, label: str, case: Case, got: Arrays) -> None:
        """Count a feed at an end of a profile, after the samples. Only its errors matter.

        A few values may all lie near zero by chance, as the logits of a close call do. So those are measured against
        the samples' size.
        """
        errors: dict[str, RelativeError] = {}
        self._add_errors(errors, case, self._order.matched(got, case.want))
        few = {name for name in errors.keys() & self._errors.keys() if math.prod(case.want[name].shape[1:]) < FEW}
        self._corners[label] = {
            name: error.beside(self._errors[name]) if name in few else error.value for name, error in errors.items()
        }

    def _add_errors(self, errors: dict[str, RelativeError], case: Case, got: Arrays) -> None:
        for name, shape in self._shapes.items():
            ours, theirs = case.pair(got, name)
            axis = channel_axis(shape)
            if case.is_padded(name) and ours.shape == theirs.shape:
                axis = -1 if theirs.ndim > 1 and shape[-1] > 0 else None
            errors.setdefault(name, RelativeError(axis)).add(ours, theirs)

    def _add_ratios(self, ratios: Iterable[Ratio], case: Case, got: Arrays) -> None:
        for ratio in ratios:
            for part, whole in ratio.measure(case, got):
                self._sums[ratio] = self._sums[ratio][0] + part, self._sums[ratio][1] + whole

    def _value(self, ratio: Ratio) -> float:
        part, whole = self._sums[ratio]
        return part / whole if whole else 0.0

    def loss(self) -> float:
        """Return what a search minimizes: the outputs' squared errors, as the tasks' own losses amend them."""
        total = sum(error.loss() for error in self._errors.values())
        for loss in self._losses if math.isfinite(total) else ():
            total = loss.amend(total, self._value(loss), sum(self._errors[name].loss() for name in loss.outputs))
        return total

    def decided(self) -> frozenset[str]:
        """Return the outputs whose task is certain, and has seen enough to say whether they have collapsed."""
        return self._scorecard.decided() if self._scorecard else frozenset()

    def accuracy(self, ran_on: str, intervals: bool) -> Accuracy:
        """Return the figures. Whether the samples were `held_out` is for the caller to fill in."""
        scores, metrics = self._scorecard.summary(intervals) if self._scorecard else ({}, {})
        tasks = tuple(
            replace(each, collapsed=any(d.collapsed for d in each.deviations)) if self._is_slight(task) else each
            for task, each in scores.items()
        )
        # Tensors that go into NMS or the like are judged with the outputs that come of it, where those have a task.
        inner = self._errors.keys() - self._task_of.keys()
        agreements = {name: each for each in self._agreements for name in self._errors.keys() & each.outputs or inner}
        outputs = [self._output(name, agreements.get(name), intervals) for name in self._errors]
        decided = self.decided() | inner if self.decided() - self._errors.keys() else self.decided()
        collapsed = any(task.collapsed for task in tasks) or any(
            math.isinf(each.error)
            or (each.name not in decided and self._looks_collapsed(each, agreements.get(each.name)))
            for each in outputs
        )
        broken = [label for label, errors in self._corners.items() if self._breaks_at(errors)]
        outputs = [self._with_corners(output) for output in outputs]
        agreeing = (each for each in outputs if each.agreement is not None)
        worst = min(agreeing, key=lambda each: each.agreement or 0, default=None)
        return Accuracy(
            ran_on,
            self._samples,
            held_out=False,
            error=max(output.error for output in outputs),
            outputs=tuple(outputs),
            agreement=worst.agreement if worst else None,
            agreement_kind=agreements[worst.name].kind if worst else None,
            collapsed=collapsed or bool(broken),
            shapes=tuple(self._corners),
            tasks=tasks,
            metrics=metrics,
            collapsed_at=next(iter(broken), None),
            synthetic=self._synthetic,
        )

    def _is_slight(self, task: Task) -> bool:
        """Return whether changed answers prove no collapse. On synthetic samples, most answers are close calls."""
        if self._synthetic:
            return task.picks_a_class or task.has_boxes
        errors = [self._errors[name].value for name in task.outputs if name in self._errors]
        return task.picks_a_class and max(errors, default=math.inf) <= SLIGHT_ERROR

    def _output(self, name: str, agreement: Agreement | None, intervals: bool) -> OutputError:
        # A class's score may well vanish when none of a few samples is near that class.
        task = self._task_of.get(name)
        scores = is_class_scores(name, self._shapes[name]) or (task is not None and task.picks_a_class)
        scores |= self._synthetic and task is not None and task.has_boxes
        output = self._errors[name].summary(name, count_lost=not scores)
        if agreement and (decisions := int(self._sums[agreement][1])):
            output = replace(output, agreement=self._value(agreement), decisions=decisions)
        if intervals and name in self._by_sample:
            figure = figures_of(Error(), self._by_sample[name], None, intervals)["error"]
            output = replace(output, low=figure.low, high=figure.high)
        return output

    def _breaks_at(self, corner: Mapping[str, float]) -> bool:
        return any(
            error > max(COLLAPSE_ERROR, CORNER_EXCESS * self._errors[name].value) for name, error in corner.items()
        )

    def _with_corners(self, output: OutputError) -> OutputError:
        worst = max((errors[output.name] for errors in self._corners.values()), default=0)
        return replace(output, error=worst, low=None, high=None) if worst > output.error else output

    def _looks_collapsed(self, output: OutputError, agreement: Agreement | None) -> bool:
        """Return whether an output that no task's figure judges has collapsed."""
        counted = not self._synthetic and output.decisions >= FEW
        disagrees = counted and agreement is not None and (output.agreement or 0) < agreement.floor
        # The largest value of an embedding or a regression decides nothing.
        disagrees &= (task := self._task_of.get(output.name)) is None or task.kind == "classify" or task.has_boxes
        return output.error > COLLAPSE_ERROR or output.lost_channels > 0 or (disagrees and output.error > SLIGHT_ERROR)
