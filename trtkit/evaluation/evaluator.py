"""The one comparison of a runner with its reference: under the check, the search, `evaluate`, `compare` and `tune`."""

import copy
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import fmean
from typing import TypeVar

import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.arrays import Arrays
from trtkit.core.results import Accuracy
from trtkit.core.shapes import Dims, TensorSpec
from trtkit.core.threads import map_ahead
from trtkit.data.dataset import Batch, Dataset
from trtkit.evaluation.corners import label_of
from trtkit.evaluation.gates import scaled, unfounded
from trtkit.evaluation.recognition import find_agreements, find_losses, find_tasks, seen_outputs
from trtkit.evaluation.sample import Case
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.tally import Tally
from trtkit.evaluation.task_set import Expected, TaskSet
from trtkit.execution.row_order import RowOrder
from trtkit.execution.runner import Runner
from trtkit.graph.edit import tensors

PREVIEW, FEWEST_PREVIEWED = 4, 8  # a preview has one in four of the samples, and at least eight

Self = TypeVar("Self", bound="Evaluator")
Tallies = Mapping[str | None, Tally]
"""A tally for each convention of preprocessing. The first also has the corners."""


@dataclass(frozen=True)
class Reference:
    """The `count` samples in `batches`, with the outputs that the reference's `runner` gives them.

    The `held` cases are in memory. For the rest the runner runs in each comparison, so it must stay open. With no
    runner, those cases have no outputs. `mask` is the input that is 0 at the positions which no error counts.
    """

    runner: Runner | None
    batches: Callable[[], Iterable[Batch]]
    count: int
    inputs: Sequence[TensorSpec]
    mask: str | None = None
    held: Sequence[Case] = ()

    @classmethod
    def under_each_convention(
        cls, runner: Runner, data: Dataset, batches: Callable[[Dataset], Iterable[Batch]], mask: str | None
    ) -> "Reference":
        """Take all the samples once for each convention of preprocessing that is left."""
        each = data.by_convention()
        return cls(runner, lambda: chain.from_iterable(map(batches, each)), len(data) * len(each), data.inputs, mask)

    def case(self, batch: Batch) -> Case:
        """Run the reference on one batch."""
        return Case(batch, self.runner.run(batch.feed) if self.runner else {}, self.inputs, self.mask)

    def rest(self) -> Generator[Case, None, None]:
        """Run the reference on the batches that are not held."""
        if _count(self.held) < self.count:
            batches = islice(self.batches(), len(self.held), None)
            yield from map_ahead(self.case, batches, self.runner.workers if self.runner else 1)

    def holding(self, most_bytes: float) -> "Reference":
        """Return a copy that holds its first cases, until their inputs and outputs exceed `most_bytes`."""
        held, size = [], 0
        with progress.track("Running the float model", self.count) as advance, closing(self.rest()) as cases:
            for case in cases:
                held.append(case)
                advance(case.batch.count)
                size += sum(array.nbytes for array in (*case.batch.feed.values(), *case.want.values()))
                if size > most_bytes:
                    return replace(self, held=held)
        return replace(self, held=held, runner=None)  # which frees the runner's copy of the weights

    def shapes(self, model: ir.Model, names: Iterable[str]) -> dict[str, Dims]:
        """Return the shape of each of these tensors of the `model`, with -1 where it may vary."""
        known = tensors(model)
        return {name: _stable_shape(known.get(name), [case.want[name].shape for case in self.held]) for name in names}


@dataclass(frozen=True)
class Outcome:
    """The figures of one comparison. `loss` is what a search minimizes.

    `decided` has the outputs whose task is certain, and has seen enough to say whether they have collapsed.
    """

    accuracy: Accuracy
    loss: float
    decided: frozenset[str]
    is_preview: bool = False


IsClear = Callable[[Outcome], bool] | None
"""Whether the outcome of a preview is enough."""


class Evaluator:
    """Compares any number of runners with one reference.

    The tensors in `shapes` get errors, and the `tasks` their metrics. `corners` are single feeds at the ends of the
    profiles. With `error_intervals` each sample's error is kept. `for_search` leaves out the agreements, and follows
    the losses of the tasks that it detects even if it is given none. The reference's `model` shows which rows a TopK
    has put in order.
    """

    follows_deviations = False  # its loss counts them too, for a search whose gate they miss

    def __init__(
        self,
        reference: Reference,
        shapes: Mapping[str, Dims],
        tasks: TaskSet | None,
        corners: Sequence[Case] = (),
        *,
        model: ir.Model | None = None,
        error_intervals: bool = False,
        for_search: bool = False,
    ) -> None:
        self.reference, self.shapes, self.tasks, self.corners = reference, shapes, tasks, corners
        self._error_intervals = error_intervals
        held, chosen = reference.held, tasks.chosen if tasks else {}
        self._order = RowOrder.of(model, [*shapes, *(name for task in chosen for name in task.outputs)])
        detected = find_tasks(seen_outputs(held, shapes), {}) if shapes else {}
        self._agreements = find_agreements(held[0], shapes, chosen, detected) if shapes and not for_search else []
        self._losses = find_losses(held, shapes, chosen, detected) if shapes and (tasks or for_search) else []
        scored = progress.each("Scoring the float model", held) if tasks and shapes else held
        self._expected = [self._expect(case) for case in scored]

    def on_part(self: Self, batches: Iterable[int]) -> Self:
        """Return an evaluator of only these of the batches that are held, and of no corners."""
        part, chosen = copy.copy(self), list(batches)
        held = [self.reference.held[index] for index in chosen]
        part.reference = replace(self.reference, held=held, count=_count(held))
        part._expected, part.corners = [self._expected[index] for index in chosen], ()
        return part

    def evaluate(self, runner: Runner, title: str | None, intervals: bool = False, is_clear: IsClear = None) -> Outcome:
        """Compare a runner with the reference, as an activity if it has a title. The 95% `intervals` are slow.

        If the outcome of a preview, about a quarter of the samples, `is_clear`, the rest do not run.
        """
        stopped = False

        def stops(tallies: Tallies) -> bool:
            nonlocal stopped
            return (stopped := bool(is_clear and is_clear(self._outcome(tallies, runner.ran_on, False))))

        steps = self.reference.count + len(self.corners)
        with progress.track(title, steps) if title else nullcontext(lambda steps, left=None: None) as advance:
            tallies = self.tally(runner, advance, None, stops if is_clear else None)
        return replace(self._outcome(tallies, runner.ran_on, intervals), is_preview=stopped)

    def tally(
        self,
        runner: Runner,
        advance: progress.Advance,
        scorecard: Scorecard | None = None,
        stops: Callable[[Tallies], bool] | None = None,
    ) -> Tallies:
        """Run every sample and corner, and add up the results. The tasks' scores go to `scorecard`, if one is given.

        The samples after the preview are left out if that `stops` it.
        """

        def start() -> Tally:
            card = scorecard or (Scorecard(self.tasks, for_gate=True) if self.tasks else None)
            return Tally(self.shapes, self._agreements, self._losses, card, self._error_intervals, self._order)

        tallies = defaultdict[str | None, Tally](start)

        def run(item: tuple[Case, Sequence[Expected]]) -> tuple[Case, Sequence[Expected], Arrays]:
            return *item, runner.run(item[0].batch.feed)

        cases = self._cases(preview := self._preview() if stops else ())
        # After an error too, their threads must have ended before an engine is closed.
        with closing(cases), closing(map_ahead(run, cases, runner.workers)) as results:
            for done, (case, expected, got) in enumerate(results, 1):
                tallies[case.batch.convention].add(case, expected, got)
                advance(case.batch.count)
                if stops and done == len(preview) and stops(tallies):
                    advance(0, left=len(self.corners))
                    break
        for case in self.corners:
            next(iter(tallies.values())).add_corner(label_of(case.batch.feed), case, runner.run(case.batch.feed))
            advance(1)
        return tallies

    def _preview(self) -> Sequence[int]:
        """Return which of the held batches make a preview, if any. They are spread, since data is often sorted."""
        held, count = self.reference.held, self.reference.count
        chosen = range(0, len(held), max(int(_count(held) / max(count / PREVIEW, FEWEST_PREVIEWED)), 1))
        return chosen if FEWEST_PREVIEWED <= _count(held[index] for index in chosen) <= count / 2 else ()

    def _cases(self, first: Sequence[int]) -> Generator[tuple[Case, Sequence[Expected]], None, None]:
        for index in dict.fromkeys([*first, *range(len(self._expected))]):
            yield self.reference.held[index], self._expected[index]
        with closing(self.reference.rest()) as rest:
            yield from ((case, self._expect(case)) for case in rest)

    def _expect(self, case: Case) -> list[Expected]:
        return list(self.tasks.expect(case)) if self.tasks else []

    def _outcome(self, tallies: Tallies, ran_on: str, intervals: bool) -> Outcome:
        return _worst([self._outcome_under(name, tally, ran_on, intervals) for name, tally in tallies.items()])

    def _outcome_under(self, convention: str | None, tally: Tally, ran_on: str, intervals: bool) -> Outcome:
        accuracy = replace(tally.accuracy(ran_on, intervals), convention=convention)
        if ran_on == "engine":
            shapes = {label_of(case.batch.feed) for case in (*self.reference.held, *self.corners)}
            accuracy = replace(accuracy, shapes=tuple(sorted(shapes)))
        deviations = (each for task in accuracy.tasks if self.follows_deviations for each in task.deviations)
        loss = tally.loss() + sum(scaled(each) ** 2 for each in deviations)
        return Outcome(accuracy, loss, tally.decided())


def _worst(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the worst convention's outcome, with the others' figures and their mean loss.

    One under which the reference gives NaN or finds no boxes, while it answers under another, is not the caller's.
    """

    def answers(each: Outcome) -> int:
        return (each.accuracy.agreement is not None) + sum(task.drop is not None for task in each.accuracy.tasks)

    founded = [each for each in outcomes if not unfounded(each.accuracy)] or outcomes
    left = [each for each in founded if each.accuracy.collapsed or answers(each) == max(map(answers, founded))]
    worst, *others = sorted(left, key=lambda each: (each.accuracy.collapsed, each.loss), reverse=True)
    accuracy = replace(
        worst.accuracy, shapes=outcomes[0].accuracy.shapes, others=tuple(each.accuracy for each in others)
    )
    return replace(worst, accuracy=accuracy, loss=fmean(each.loss for each in left))


def _count(cases: Iterable[Case]) -> int:
    return sum(case.batch.count for case in cases)


def _stable_shape(value: ir.Value | None, seen: Sequence[Dims]) -> Dims:
    shape = seen[0]
    declared = value.shape if value is not None and value.shape is not None and len(value.shape) == len(shape) else None
    return tuple(
        size
        if axis
        and all(each[axis : axis + 1] == (size,) for each in seen)
        and (declared is None or isinstance(declared[axis], int) or str(declared[axis]).startswith(("unk__", "None")))
        else -1
        for axis, size in enumerate(shape)
    )
