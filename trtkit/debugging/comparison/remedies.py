"""Trying options of `build` against what a comparison blames, and keeping those that help."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.arrays import Arrays, peak
from trtkit.core.errors import TrtkitError
from trtkit.core.results import Accuracy
from trtkit.data.dataset import Batch
from trtkit.debugging.comparison.results import Remedy, Suspect
from trtkit.debugging.comparison.tracing import Run
from trtkit.debugging.comparison.trials import Trial
from trtkit.debugging.comparison.twin import Change, Twin
from trtkit.evaluation.evaluator import Evaluator, Reference
from trtkit.evaluation.recognition import find_tasks, seen_outputs
from trtkit.evaluation.task_set import TaskSet
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runner import Renamed
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.layers import is_weighted
from trtkit.quantization.existing import is_quantized
from trtkit.quantization.formats import FP16
from trtkit.quantization.half_plan import HEADROOM

SUSPECTS = 3
HELPS = 0.75  # of the loss, which a remedy must get under
CURES = 0.05  # under this, more layers in float are not worth their time


@dataclass(frozen=True)
class Tried:
    remedies: tuple[Remedy, ...] = ()
    count: int = 0
    untried_because: str | None = None


def try_remedies(
    run: Run, graph: ir.Model | None, suspects: Sequence[Suspect], trials: Sequence[Trial], renamed: Mapping[str, str]
) -> Tried:
    """Each for one of the first `suspects`, and then the best for each together."""
    other = run.sides[1]
    if graph is None or graph is other.model or is_quantized(graph):
        return Tried(untried_because="the float model is not at hand")
    if any(value.name not in run.feed for value in graph.graph.inputs):
        return Tried(untried_because="the float model's inputs are not at hand")
    if other.model is None and not (other.pairs or other.half):
        return Tried(untried_because=f"{other.label} does not tell how it was quantized")
    try:
        twin, scale = Twin(graph, other), _Scale(graph, trials, renamed)
        options = [list(_changes(suspect, twin, run, scale)) for suspect in suspects[:SUSPECTS]]
        before = scale.measure(twin.model)
        if other.model is None and before.accuracy.error < max(run.output_errors(graph), default=0) / 2:
            return Tried(untried_because=f"the fault of {other.label} does not show in simulation")
        changes, results = dict.fromkeys(chain(*options)), {}
        with progress.track("Trying remedies", len(changes) + 1, at_most=True) as advance:
            for change in changes:
                results[change] = scale.measure(twin.changed(change))
                advance(1)
            count, best = len(results), min((each.loss for each in results.values()), default=math.inf)
            winners = [min(own, key=lambda change: results[change].loss) for own in options if own]
            # One fault can hide what mending another has gained, so a change need not have helped alone.
            together = sum((each for each in winners if not results[each].loss > 1.05 * before.loss), Change())
            if together.flags and together not in results and not best < CURES * before.loss:
                count, combined = count + 1, scale.measure(twin.changed(together))
                results |= {together: combined} if combined.loss < HELPS * best else {}
    except TrtkitError as error:
        return Tried(untried_because=f"the simulation failed: {str(error).rstrip('.')}")
    helping = sorted((each for each in results if _helps(before, results[each])), key=lambda each: results[each].loss)
    return Tried(tuple(_remedy(change, twin, before, results[change]) for change in helping), count)


@dataclass(frozen=True)
class _Result:
    """`drop` is how far the figure `metric` is from perfect."""

    accuracy: Accuracy
    loss: float
    metric: str
    value: float
    drop: float


class _Scale:
    """Measures a model's outputs against the float model's, in the terms of their task where that is evident."""

    def __init__(self, graph: ir.Model, trials: Sequence[Trial], renamed: Mapping[str, str]) -> None:
        self.graph, runner = graph, OnnxRunner(graph)
        self._names = {name: name for name in runner.outputs}
        self._names |= {ours: theirs for theirs, ours in renamed.items() if ours in self._names}
        counts = [trial.samples or 1 for trial in trials]
        self.batches = [
            Batch(dict(trial.feed), count, [""] * count, range(count), whole=count == 1 and _rows(trial.feed) != 1)
            for trial, count in zip(trials, counts, strict=True)
        ]
        reference = Reference(runner, lambda: self.batches, sum(counts), input_specs(graph)).holding(math.inf)
        tasks = TaskSet(find_tasks(seen_outputs(reference.held, runner.outputs), {}))
        self._evaluator = Evaluator(reference, reference.shapes(graph, runner.outputs), tasks)

    def measure(self, model: ir.Model) -> _Result:
        runner = Renamed(OnnxRunner(model, list(self._names.values())), self._names)
        outcome = self._evaluator.evaluate(runner, "Simulating")
        accuracy = outcome.accuracy
        known = [task for task in accuracy.tasks if task.outputs[0] in outcome.decided and task.drop is not None]
        if task := max(known, key=lambda task: task.drop or 0, default=None):
            value = accuracy.metrics[str(task.metric)].value
            return _Result(accuracy, outcome.loss, str(task.metric), value or 0, task.drop or 0)
        return _Result(accuracy, outcome.loss, "error", accuracy.error, accuracy.error)


def _rows(feed: Arrays) -> int:
    return min((len(array) for array in feed.values() if array.ndim), default=1)


def _helps(before: _Result, after: _Result) -> bool:
    return after.loss < HELPS * before.loss and after.drop <= before.drop


def _changes(suspect: Suspect, twin: Twin, run: Run, scale: _Scale) -> Iterator[Change]:
    readers = list(twin.quantized_readers())
    if suspect.cause == "quantization":
        if nodes := tuple(dict.fromkeys(node for node, tensor in readers if tensor == suspect.tensor)):
            yield Change(keep_float=nodes)
            yield from (Change(ranges=((suspect.tensor, limit),)) for limit in _ranges(suspect, scale))
        return
    blamed = [name for name in (*suspect.hidden_nodes, suspect.node) if name]
    layers = {name_of(node) for node in twin.original.graph if is_weighted(node)}
    if nodes := tuple(name for name in blamed if name in layers and name in twin.quantized_layers()):
        yield Change(keep_float=nodes)
    half = twin.half_nodes
    if nodes := tuple(name for name in blamed if name in half):
        yield Change(keep_fp32=nodes)
        # What overflows must stay in FP32 until it is small again.
        if large := tuple(name for name in _near_overflow(twin.original, run) if name in half):
            yield Change(keep_fp32=nodes) + Change(keep_fp32=large)


def _ranges(suspect: Suspect, scale: _Scale) -> list[float]:
    """The tensor's peak in the float model, and a range that clips its rarest values, if those are new."""
    runner = OnnxRunner(scale.graph, [suspect.tensor])
    arrays = (np.abs(runner.run(batch.feed)[suspect.tensor]) for batch in scale.batches)
    ends = [(peak(array), float(np.quantile(array, 0.9999))) for array in arrays if array.size]
    limits = [suspect.int8_range or 0]
    for limit in (float(f"{max(column):.4g}") for column in zip(*ends, strict=True)):
        if 0 < limit < math.inf and all(not 0.8 < known / limit < 1.25 for known in limits):
            limits.append(limit)
    return limits[1:]


def _near_overflow(graph: ir.Model, run: Run) -> Iterator[str]:
    names = [name_of(value) for node in graph.graph for value in node.outputs if value.dtype == ir.DataType.FLOAT]
    values = {**run.feed, **OnnxRunner(graph, names).run(run.feed)}
    large = {name for name, array in values.items() if peak(array) > FP16.largest / HEADROOM}
    for node in graph.graph:
        if any(value is not None and value.name in large for value in (*node.inputs, *node.outputs)):
            yield name_of(node)


def _remedy(change: Change, twin: Twin, before: _Result, after: _Result) -> Remedy:
    ranged = (node for node, tensor in twin.quantized_readers() if tensor in dict(change.ranges))
    nodes = tuple(dict.fromkeys((*change.keep_float, *change.keep_fp32, *ranged)))
    errors = before.accuracy.error, after.accuracy.error
    if before.metric != after.metric:
        return Remedy(change.flags, nodes, "error", *errors, errors)
    return Remedy(change.flags, nodes, after.metric, before.value, after.value, errors)
