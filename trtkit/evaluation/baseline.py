"""What a check compares with: the float model's answers, in errors and in the terms of their tasks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.arrays import Arrays
from trtkit.core.errors import TrtkitError
from trtkit.core.names import listing
from trtkit.core.options import Check
from trtkit.core.shapes import Dims
from trtkit.core.threads import map_ahead
from trtkit.data.dataset import Batch, Dataset
from trtkit.evaluation.corners import label_of, simulated_corners
from trtkit.evaluation.focus import Focus
from trtkit.evaluation.judge import FIRST_SAMPLES, Expected, Judge
from trtkit.evaluation.options import TaskOptions
from trtkit.evaluation.reference import add_batch, require_mask_fits, stable_shapes
from trtkit.evaluation.sample import samples_of
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.tally import Tally
from trtkit.execution.runner import Runner
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of

log = logging.getLogger(__name__)

HELD_BYTES = 512 << 20  # of samples and answers; for any more, the float model runs again in each comparison


@dataclass(frozen=True)
class Case:
    """A batch with the float model's answers, and what each task expects of its samples."""

    batch: Batch
    want: Arrays
    expected: Sequence[Expected] = ()


@dataclass(frozen=True)
class Baseline:
    """Any number of models or engines can be compared with one.

    Errors are measured on the tensors in `shapes`, and tasks on those of the `judge`, which random data has none of.
    `corners` are single feeds at the ends of the profiles.
    """

    workload: Workload
    data: Dataset
    check: Check
    shapes: Mapping[str, Dims]
    judge: Judge | None
    focus: Focus
    corners: Sequence[Case]
    held: Sequence[Case]
    rest: Callable[[], Iterable[Case]]

    @classmethod
    def simulated(cls, workload: Workload, data: Dataset, check: Check, task: TaskOptions | Judge | None) -> "Baseline":
        """For models that run on the CPU. `task` may be the judge of another baseline on the same source of data."""
        outputs = [name_of(value) for value in workload.model.graph.outputs if value.name not in workload.beyond_cpu]
        original = workload.runner(workload.reference, [*workload.checked, *outputs], len(data))
        corners = []
        for feed in simulated_corners(workload, data):
            try:
                corners.append(Case(Batch(dict(feed), 0, []), original.run(feed)))
            except TrtkitError as error:
                log.warning("Nothing is simulated at %s, which the profile allows. %s", label_of(feed), error)
        size = workload.batch_size()
        return cls.of(workload, data, check, task, original, workload.checked, lambda: data.batches(size), corners)

    @classmethod
    def of(
        cls,
        workload: Workload,
        data: Dataset,
        check: Check,
        task: TaskOptions | Judge | None,
        original: Runner,
        compared: Sequence[str],
        batches: Callable[[], Iterable[Batch]],
        corners: Sequence[Case],
    ) -> "Baseline":
        """`original` is the float model, which computes the `compared` tensors. It must stay open."""

        def run(skipped: int) -> Iterator[Case]:
            wanted = islice(batches(), skipped, None)
            return map_ahead(lambda batch: Case(batch, original.run(batch.feed)), wanted, original.workers)

        held, size = [], 0
        with progress.track("Running the float model", len(data)) as advance:
            for case in run(0):
                held.append(case)
                advance(case.batch.count)
                size += sum(array.nbytes for array in chain(case.batch.feed.values(), case.want.values()))
                if size > HELD_BYTES:
                    break
        require_mask_fits(check.mask, held[0].batch, {name: held[0].want[name] for name in compared})
        judge = _judge(workload, data, check, task, held, compared) if isinstance(task, TaskOptions) else task

        def expecting(case: Case) -> Case:
            return replace(case, expected=list(judge.expect(case.batch, case.want))) if judge else case

        shapes = stable_shapes(workload.model, compared, [case.want for case in held])
        answers = [{name: case.want[name] for name in compared} for case in held]
        mask = check.mask or data.mask
        focus = Focus.of([case.batch for case in held], answers, data.inputs, mask) if judge else Focus()
        # Only `rest` keeps the float model, and its copy of the weights, in memory.
        rest = (lambda: map(expecting, run(len(held)))) if size > HELD_BYTES else tuple
        scored = [expecting(case) for case in progress.each("Scoring the float model", held)] if judge else held
        return cls(workload, data, check, shapes, judge, focus, corners, scored, rest)

    def simulate(self, model: ir.Model, title: str = "Simulating") -> Tally:
        """Compare a model on the CPU, as an activity with this title."""
        judged = (name for task in (self.judge.tasks if self.judge else ()) for name in task.outputs)
        with progress.track(title, self.steps) as advance:
            return self.compare(self.workload.runner(model, [*self.shapes, *judged], len(self.data)), advance)

    @property
    def steps(self) -> int:
        """The samples and corners that a comparison counts."""
        return len(self.data) + len(self.corners)

    def compare(self, runner: Runner, advance: progress.Advance) -> Tally:
        inputs, mask = self.data.inputs, self.check.mask or self.data.mask
        tally = self.focus.tally(self.shapes, Scorecard(self.judge) if self.judge else None)
        cases = chain(self.held, self.rest())
        for case, got in map_ahead(lambda case: (case, runner.run(case.batch.feed)), cases, runner.workers):
            add_batch(tally, inputs, mask, case.batch, got, case.want)
            if self.check.max_error is not None:
                tally.add_samples(samples_of(case.batch, inputs, mask), got, case.want)
            if tally.scorecard:
                tally.scorecard.add_batch(case.expected, got, case.want)
            advance(case.batch.count)
        for case in self.corners:
            corner = tally.corners[label_of(case.batch.feed)] = Tally(self.shapes)
            add_batch(corner, inputs, mask, case.batch, runner.run(case.batch.feed), case.want)
            advance(1)
        return tally


def _judge(
    workload: Workload, data: Dataset, check: Check, task: TaskOptions, cases: Sequence[Case], compared: Sequence[str]
) -> Judge | None:
    """Of the model's own outputs. Where those past NMS or the like mean nothing known, of what they are made from."""
    if data.synthetic:
        return None
    first = cases[: -(-FIRST_SAMPLES // max(cases[0].batch.count, 1))]

    def judge_of(names: Sequence[str]) -> Judge:
        answers = [{name: case.want[name] for name in names} for case in first]
        fits = check.mask and any(
            array.shape[: (mask := first[0].batch.feed[check.mask]).ndim] == mask.shape for array in answers[0].values()
        )
        return Judge.of(task, data, [case.batch for case in first], answers, check.mask if fits else None)

    outputs = [name_of(value) for value in workload.model.graph.outputs]
    if any(name not in first[0].want for name in outputs):
        log.info("The tasks are those of %s, since the model's outputs lie past a plugin.", listing(compared))
        return judge_of(compared)
    judge = judge_of(outputs)
    chosen = {each: how for each, how in judge.tasks.items() if not set(each.outputs) <= set(compared)}
    if chosen and set(chosen.values()) == {"unsure"} and task == TaskOptions():
        return judge_of(compared)
    return replace(judge, tasks={each: how for each, how in judge.tasks.items() if chosen.get(each) != "unsure"})
