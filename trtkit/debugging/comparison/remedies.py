"""Trying options of `build` against what a comparison blames, and keeping those that help."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.arrays import Arrays, peak
from trtkit.core.errors import TrtkitError
from trtkit.data.dataset import Batch
from trtkit.debugging.comparison.feeds import Feed
from trtkit.debugging.comparison.results import Comparison, Remedy, Suspect
from trtkit.debugging.comparison.simulation import Adjustment, Simulation
from trtkit.debugging.comparison.tracing import Run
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

SUSPECTS = 3  # each costs up to three simulations
HELPS = 0.75  # of the loss, which a remedy must get under
CURES = 0.05  # under this, more layers in float are not worth their time
HARMLESS = 1.05  # times the loss: an adjustment that does no worse than this alone is still tried with the others
CLIPPED = 0.9999  # the quantile of a range that clips, as --method percentile has it by default
NEW_RANGE = 1.25  # a range within this factor of a known one rounds much alike, and is not tried


def with_remedies(
    result: Comparison, run: Run, suspects: Sequence[Suspect], feeds: Sequence[Feed], renamed: Mapping[str, str]
) -> Comparison:
    """Simulate the remedies for each of the first `suspects`, and then the best for each together."""
    graph, other = run.graph, run.sides[1]
    if graph is None or graph is other.model or is_quantized(graph):
        return replace(result, untried_because="the float model is not at hand")
    if any(value.name not in run.feed for value in graph.graph.inputs):
        return replace(result, untried_because="the float model's inputs are not at hand")
    if other.model is None and not (other.pairs or other.half):
        return replace(result, untried_because=f"{other.name} does not tell how it was quantized")
    try:
        simulation, scorer = Simulation(graph, other), _Scorer(graph, feeds, renamed)
        options = [list(_adjustments(suspect, simulation, run, scorer)) for suspect in suspects[:SUSPECTS]]
        before = scorer.measure(simulation.model)
        if other.model is None and before.error < max(run.output_errors, default=0) / 2:
            return replace(result, untried_because=f"the fault of {other.name} does not show in simulation")
        adjustments, results = dict.fromkeys(chain(*options)), {}
        with progress.track("Trying remedies", len(adjustments) + 1, at_most=True) as advance:
            for adjustment in adjustments:
                results[adjustment] = scorer.measure(simulation.adjusted(adjustment))
                advance(1)
            count, best = len(results), min((each.loss for each in results.values()), default=math.inf)
            winners = [min(own, key=lambda adjustment: results[adjustment].loss) for own in options if own]
            # One fault can hide what curing another has gained, so an adjustment need not have helped alone.
            together = sum((each for each in winners if not results[each].loss > HARMLESS * before.loss), Adjustment())
            if together.flags and together not in results and not best < CURES * before.loss:
                count, combined = count + 1, scorer.measure(simulation.adjusted(together))
                results |= {together: combined} if combined.loss < HELPS * best else {}
    except TrtkitError as error:
        return replace(result, untried_because=f"the simulation failed: {str(error).rstrip('.')}")
    helping = sorted((each for each in results if _helps(before, results[each])), key=lambda each: results[each].loss)
    remedies = tuple(_remedy(adjustment, simulation, before, results[adjustment]) for adjustment in helping)
    return replace(result, remedies=remedies, remedies_tried=count)


@dataclass(frozen=True)
class _Result:
    """One simulation's figures. `drop` is how far the figure `metric` is from perfect."""

    error: float
    loss: float
    metric: str
    value: float
    drop: float


class _Scorer:
    """Measures a model's outputs against the float model's, in the terms of their task where that is evident."""

    def __init__(self, graph: ir.Model, feeds: Sequence[Feed], renamed: Mapping[str, str]) -> None:
        self.graph, runner = graph, OnnxRunner(graph)
        self._names = {name: name for name in runner.outputs}
        self._names |= {ours: theirs for theirs, ours in renamed.items() if ours in self._names}
        counts = [feed.samples or 1 for feed in feeds]
        self.batches = [
            Batch(dict(feed.arrays), count, [""] * count, range(count), whole=count == 1 and _rows(feed.arrays) != 1)
            for feed, count in zip(feeds, counts, strict=True)
        ]
        reference = Reference(runner, lambda: self.batches, sum(counts), input_specs(graph)).holding(math.inf)
        tasks = TaskSet(find_tasks(seen_outputs(reference.held, runner.outputs), {}))
        self._evaluator = Evaluator(reference, reference.shapes(graph, runner.outputs), tasks, model=graph)

    def measure(self, model: ir.Model) -> _Result:
        runner = Renamed(OnnxRunner(model, list(self._names.values())), self._names)
        outcome = self._evaluator.evaluate(runner, "Simulating")
        accuracy = outcome.accuracy
        known = [task for task in accuracy.tasks if task.outputs[0] in outcome.decided and task.drop is not None]
        if task := max(known, key=lambda task: task.drop or 0, default=None):
            value = accuracy.metrics[str(task.metric)].value
            return _Result(accuracy.error, outcome.loss, str(task.metric), value or 0, task.drop or 0)
        return _Result(accuracy.error, outcome.loss, "error", accuracy.error, accuracy.error)


def _rows(feed: Arrays) -> int:
    return min((len(array) for array in feed.values() if array.ndim), default=1)


def _helps(before: _Result, after: _Result) -> bool:
    return after.loss < HELPS * before.loss and after.drop <= before.drop


def _adjustments(suspect: Suspect, simulation: Simulation, run: Run, scorer: _Scorer) -> Iterator[Adjustment]:
    readers = list(simulation.quantized_readers())
    if suspect.cause == "quantization":
        if nodes := tuple(dict.fromkeys(node for node, tensor in readers if tensor == suspect.tensor)):
            yield Adjustment(keep_float=nodes)
            yield from (Adjustment(ranges=((suspect.tensor, limit),)) for limit in _ranges(suspect, scorer))
        return
    blamed = [name for name in (*suspect.hidden_nodes, suspect.node) if name]
    layers = {name_of(node) for node in simulation.original.graph if is_weighted(node)}
    if nodes := tuple(name for name in blamed if name in layers and name in simulation.quantized_layers()):
        yield Adjustment(keep_float=nodes)
    half = simulation.half_nodes
    if nodes := tuple(name for name in blamed if name in half):
        yield Adjustment(keep_fp32=nodes)
        # What overflows must stay in FP32 until it is small again.
        if large := tuple(name for name in _near_overflow(simulation.original, run) if name in half):
            yield Adjustment(keep_fp32=nodes) + Adjustment(keep_fp32=large)


def _ranges(suspect: Suspect, scorer: _Scorer) -> list[float]:
    """Return the tensor's peak in the float model, and a range that clips its rarest values, if those are new."""
    runner = OnnxRunner(scorer.graph, [suspect.tensor])
    arrays = (np.abs(runner.run(batch.feed)[suspect.tensor]) for batch in scorer.batches)
    ends = [(peak(array), float(np.quantile(array, CLIPPED))) for array in arrays if array.size]
    limits = [suspect.int8_range or 0]
    for limit in (float(f"{max(column):.4g}") for column in zip(*ends, strict=True)):
        if 0 < limit < math.inf and all(not 1 / NEW_RANGE < known / limit < NEW_RANGE for known in limits):
            limits.append(limit)
    return limits[1:]


def _near_overflow(graph: ir.Model, run: Run) -> Iterator[str]:
    names = [name_of(value) for node in graph.graph for value in node.outputs if value.dtype == ir.DataType.FLOAT]
    values = {**run.feed, **OnnxRunner(graph, names).run(run.feed)}
    large = {name for name, array in values.items() if peak(array) > FP16.largest / HEADROOM}
    for node in graph.graph:
        if any(value is not None and value.name in large for value in (*node.inputs, *node.outputs)):
            yield name_of(node)


def _remedy(adjustment: Adjustment, simulation: Simulation, before: _Result, after: _Result) -> Remedy:
    ranged = (node for node, tensor in simulation.quantized_readers() if tensor in dict(adjustment.ranges))
    nodes = tuple(dict.fromkeys((*adjustment.keep_float, *adjustment.keep_fp32, *ranged)))
    errors = before.error, after.error
    if before.metric != after.metric:
        return Remedy(adjustment.flags, nodes, "error", *errors, errors)
    return Remedy(adjustment.flags, nodes, after.metric, before.value, after.value, errors)
