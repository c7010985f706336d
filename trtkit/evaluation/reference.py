"""The float model's answers to a few samples, against which a search measures each of its trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import InputError
from trtkit.core.shapes import Dims, TensorSpec
from trtkit.data.dataset import Batch, Dataset, batch_inputs
from trtkit.evaluation.focus import Focus
from trtkit.evaluation.sample import samples_of
from trtkit.evaluation.tally import Tally
from trtkit.execution.workload import Workload
from trtkit.graph.edit import tensors


@dataclass(frozen=True)
class Reference:
    """Some samples, with the float model's answers to them. `shapes` has -1 where an output's size may vary."""

    workload: Workload
    batches: Sequence[Batch]
    answers: Sequence[Arrays]
    shapes: Mapping[str, Dims]
    mask: str | None
    focus: Focus

    @classmethod
    def simulated(cls, workload: Workload, data: Dataset, mask: str | None) -> "Reference":
        batches = list(data.batches(workload.batch_size()))
        answers = _answers(workload, workload.model, workload.checked, batches, "Running the float model")
        require_mask_fits(mask, batches[0], answers[0])
        shapes = stable_shapes(workload.model, workload.checked, answers)
        mask = mask or data.mask
        return cls(workload, batches, answers, shapes, mask, Focus.of(batches, answers, data.inputs, mask))

    def compare(self, model: ir.Model) -> Tally:
        tally = self.focus.tally(self.shapes)
        answers = _answers(self.workload, model, list(self.shapes), self.batches, "Simulating")
        for batch, got, want in zip(self.batches, answers, self.answers, strict=True):
            add_batch(tally, self.workload.data.inputs, self.mask, batch, got, want)
        return tally


def add_batch(
    tally: Tally, inputs: Sequence[TensorSpec], mask: str | None, batch: Batch, got: Arrays, want: Arrays
) -> None:
    """Rows that only fill a batch are left out."""
    rows = min((len(batch.feed[name]) for name in batch_inputs(inputs)), default=0)

    def real(array: Array) -> Array:
        return array[: batch.count] if batch.count and array.shape[:1] == (rows,) else array

    if tally.boxes:
        tally.boxes.add(samples_of(batch, inputs, None), got, want)
    got, want = ({name: real(arrays[name]) for name in tally.shapes} for arrays in (got, want))
    tally.add(got, want, batch.count, None if mask is None else real(batch.feed[mask]))


def require_mask_fits(mask: str | None, batch: Batch, answers: Arrays) -> None:
    leading = batch.feed[mask].shape if mask else ()
    if not any(array.shape[: len(leading)] == leading for array in answers.values()):
        raise InputError(f"--mask '{mask}' fits no output: none begins with that input's dimensions.")


def stable_shapes(model: ir.Model, names: Sequence[str], answers: Sequence[Arrays]) -> dict[str, Dims]:
    """Each tensor's shape, with -1 where it may vary."""
    known = tensors(model)
    return {name: _stable_shape(known.get(name), [each[name] for each in answers]) for name in names}


def _answers(
    workload: Workload, model: ir.Model, outputs: Sequence[str], batches: Sequence[Batch], title: str
) -> list[Arrays]:
    answers: list[Arrays] = []
    samples = sum(batch.count for batch in batches)
    with progress.track(title, samples) as advance:
        runner = workload.runner(model, outputs, samples)
        for batch, answer in zip(batches, runner.run_all(batch.feed for batch in batches), strict=True):
            answers.append(answer)
            advance(batch.count)
    return answers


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
