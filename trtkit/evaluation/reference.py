"""Comparing a reduced-precision model with its float original, by simulation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import InputError
from trtkit.core.results import Accuracy
from trtkit.core.shapes import Dims
from trtkit.data.dataset import Batch, Dataset, batch_inputs
from trtkit.evaluation.judge import Expected, Judge
from trtkit.evaluation.options import TaskOptions
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.tally import Tally
from trtkit.execution.workload import Workload
from trtkit.graph.edit import tensors


@dataclass(frozen=True)
class Reference:
    """Some samples, with the float model's answers to them. `shapes` has -1 where an output's size may vary.

    Made with a `task`, it has a `judge` and what that has `expected` of each batch, and its tallies have a scorecard.
    """

    workload: Workload
    batches: Sequence[Batch]
    answers: Sequence[Arrays]
    shapes: Mapping[str, Dims]
    mask: str | None
    judge: Judge | None = None
    expected: Sequence[Sequence[Expected]] = ()

    @classmethod
    def simulated(
        cls, workload: Workload, data: Dataset, mask: str | None, task: TaskOptions | None = None
    ) -> "Reference":
        batches = list(data.batches(workload.batch_size()))
        return cls.of(workload, batches, _answers(workload, workload.model, workload.checked, batches), mask, task)

    @classmethod
    def of(
        cls,
        workload: Workload,
        batches: Sequence[Batch],
        answers: Sequence[Arrays],
        mask: str | None,
        task: TaskOptions | None = None,
    ) -> "Reference":
        known = tensors(workload.model)
        shapes = {name: _stable_shape(known.get(name), [each[name] for each in answers]) for name in answers[0]}
        leading = batches[0].feed[mask].shape if mask else ()
        if not any(array.shape[: len(leading)] == leading for array in answers[0].values()):
            raise InputError(f"--mask '{mask}' fits no output: none begins with that input's dimensions.")
        if task is None:
            return cls(workload, batches, answers, shapes, mask)
        judge = Judge.of(task, workload.data, batches, answers, mask)
        expected = [list(judge.expect(*pair)) for pair in zip(batches, answers, strict=True)]
        return cls(workload, batches, answers, shapes, mask, judge, expected)

    def add(self, tally: Tally, batch: Batch, got: Arrays, want: Arrays) -> None:
        """Rows that only fill a batch are left out."""
        batched = batch_inputs(self.workload.data.inputs)
        rows = min((len(batch.feed[name]) for name in batched), default=0)

        def real(array: Array) -> Array:
            return array[: batch.count] if batch.count and array.shape[:1] == (rows,) else array

        mask = None if self.mask is None else real(batch.feed[self.mask])
        got, want = ({name: real(arrays[name]) for name in self.shapes} for arrays in (got, want))
        tally.add(got, want, batch.count, mask)

    def compare(self, model: ir.Model) -> Tally:
        return self.tally(_answers(self.workload, model, list(self.shapes), self.batches))

    def tally(self, answers: Iterable[Arrays]) -> Tally:
        tally = Tally(self.shapes, Scorecard(self.judge) if self.judge else None)
        for index, (batch, got, want) in enumerate(zip(self.batches, answers, self.answers, strict=True)):
            self.add(tally, batch, got, want)
            if tally.scorecard:
                for expected in self.expected[index]:
                    tally.scorecard.add(expected, got)
        return tally

    def simulate(self, model: ir.Model, held_out: bool) -> Accuracy:
        with progress.track("Checking against the float model"):
            return self.compare(model).accuracy("simulation", held_out, intervals=True)


def _answers(workload: Workload, model: ir.Model, outputs: Sequence[str], batches: Sequence[Batch]) -> list[Arrays]:
    runner = workload.runner(model, outputs, sum(batch.count for batch in batches))
    return list(runner.run_all(batch.feed for batch in batches))


def _stable_shape(value: ir.Value | None, arrays: Sequence[Array]) -> Dims:
    shape = arrays[0].shape
    declared = value.shape if value is not None and value.shape is not None and len(value.shape) == len(shape) else None
    return tuple(
        size
        if axis
        and all(array.shape[axis : axis + 1] == (size,) for array in arrays)
        and (declared is None or isinstance(declared[axis], int) or str(declared[axis]).startswith(("unk__", "None")))
        else -1
        for axis, size in enumerate(shape)
    )
