"""Measuring how much error each node, and each Q/DQ pair, adds to what it inherits."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays, peak
from trtkit.core.errors import TrtkitError
from trtkit.debugging.comparison.difference import gap, norm, without_masks
from trtkit.debugging.comparison.experiments import Edge, replay
from trtkit.debugging.comparison.results import Suspect
from trtkit.debugging.comparison.sides import TracedSide
from trtkit.debugging.dumping.pairs import Grid, origin
from trtkit.graph.edit import name_of, reads, tensors

log = logging.getLogger(__name__)

Grids = tuple[Grid | None, Grid | None]


@dataclass(frozen=True)
class Run:
    """What both sides, the reference first, made of one feed. `errors` has the compared tensors, in graph order."""

    sides: Sequence[TracedSide]
    values: Sequence[Arrays]
    feed: Arrays
    errors: Mapping[str, float]
    graph: ir.Model | None

    def value(self, side: int, name: str) -> Array:
        return self.feed[name] if name in self.feed else self.values[side][name]

    @property
    def output_errors(self) -> list[float]:
        names = map(name_of, self.graph.graph.outputs if self.graph else ())
        return [self.errors[name] for name in names if name in self.errors]


@dataclass(frozen=True)
class Step:
    """A possible source of error. `delta` computes the error that it adds, at the size of the reference's tensor."""

    suspect: Suspect
    inherited: float
    int8: bool = False
    delta: Callable[[], Array] | None = None
    edges: Sequence[Edge] = ()


@dataclass
class Trace:
    """The possible sources of error. `inherited` has every compared tensor, also those with no measured step."""

    measured: bool
    steps: list[Step] = field(default_factory=list)
    inherited: dict[str, float] = field(default_factory=dict)


def trace(run: Run) -> Trace:
    if (model := run.graph) is None or not run.errors.keys() & tensors(model).keys():
        return _by_order(run)
    known = tensors(model)
    edges = _quantized_edges(run, model)
    quantized: dict[str, dict[Grids, list[Edge]]] = {}
    for edge, (tensor, grids) in edges.items():
        quantized.setdefault(tensor, {}).setdefault(grids, []).append(edge)
    # The integers of two pairs with different scales cannot be compared. The pair as a whole is a step.
    names = [name for name in run.errors if name in known and not _inside_pair(known[name], quantized)]
    compared = {*names, *run.feed}
    ancestry = {
        name: _ancestry(known[name], compared) for name in run.errors if name in known and known[name].producer()
    }
    inherited = {
        name: max((run.errors.get(source, 0.0) for source in ancestry[name][0]), default=0.0) for name in ancestry
    }
    try:
        replays = [_replay(run, side, model, names, edges) for side in (0, 1)]
    except TrtkitError as error:
        log.warning("The nodes cannot be run one by one, so the blame is only inferred: %s", error)
        replays = []
    result = Trace(bool(replays), inherited=inherited)
    readers, steps = {node for node, _ in edges}, set(names)
    for name, value in known.items():
        node = value.producer()
        if name in steps and node is not None:
            added, delta = _added(run, name, inherited[name], replays)
            if added is not None:
                suspect = Suspect(name, node.name, node.op_type, "node", added, hidden_nodes=ancestry[name][1])
                int8 = not readers.isdisjoint((node.name, *suspect.hidden_nodes))
                result.steps.append(Step(suspect, inherited[name], int8, delta))
        if name in quantized and replays:
            result.steps += _pair_steps(run, value, quantized[name])
    return result


def _by_order(run: Run) -> Trace:
    """Trace without a graph, where the tensor that came before is the best guess at a node's input."""
    result, before = Trace(measured=False), 0.0
    for name, error in run.errors.items():
        result.inherited[name] = before
        if math.isfinite(before):
            result.steps.append(Step(Suspect(name, None, None, "node", max(error - before, 0)), before))
        before = error
    return result


def _ancestry(value: ir.Value, compared: Collection[str]) -> tuple[set[str], tuple[str, ...]]:
    """Return a tensor's nearest compared ancestors, and the nodes between them and its own, earliest first."""
    sources: set[str] = set()
    hidden: dict[str, None] = {}
    seen: set[ir.Value] = set()
    trail = [(value, reads(node))] if (node := value.producer()) else []
    while trail:
        current, rest = trail[-1]
        if (read := next(rest, None)) is None:
            trail.pop()
            if trail and origin(current) is current and (node := current.producer()):
                hidden[name_of(node)] = None
        elif read.name in compared:
            sources.add(name_of(read))
        elif read not in seen and (node := read.producer()):
            seen.add(read)
            trail.append((read, reads(node)))
    return sources, tuple(hidden)


def _quantized_edges(run: Run, model: ir.Model) -> dict[Edge, tuple[str, Grids]]:
    """Return the model's edges that either side quantizes, with the tensor on each and both sides' grids."""
    edges = {}
    for node in model.graph:
        for index, value in enumerate(node.inputs):
            tensor = None if value is None else origin(value).name
            if tensor is not None and (tensor in run.errors or tensor in run.feed):
                grids = run.sides[0].grid_into(node, tensor), run.sides[1].grid_into(node, tensor)
                if any(grids):
                    edges[name_of(node), index] = tensor, grids
    return edges


def _inside_pair(value: ir.Value, quantized: Collection[str]) -> bool:
    node = value.producer()
    return node is not None and node.op_type.endswith("uantizeLinear") and origin(value).name in quantized


def _rounded(array: Array, grid: Grid | None) -> Array:
    return array if grid is None else grid.round(array)


def _replay(
    run: Run, side: int, model: ir.Model, names: Sequence[str], edges: Mapping[Edge, tuple[str, Grids]]
) -> Arrays:
    if run.sides[side].model is model:
        return run.values[side]
    given = {name: run.value(side, name) for name in (*run.feed, *names)}
    # A tensor of another shape would break the nodes after it. They get the reference's, and are not judged.
    given |= {name: want for name in names if side and (want := run.value(0, name)).shape != given[name].shape}
    on_edges = {edge: _rounded(given[tensor], grids[side]) for edge, (tensor, grids) in edges.items()}
    return replay(model, names, given, on_edges)


def _added(
    run: Run, name: str, inherited: float, replays: Sequence[Arrays]
) -> tuple[float | None, Callable[[], Array] | None]:
    """Return how far the other side is from what the model makes of its own inputs, less the reference's same.

    So neither side need be the model itself.
    """
    error = run.errors[name]
    if not math.isfinite(inherited):
        return None, None
    if not error:
        return 0.0, None
    want, got = run.value(0, name), run.value(1, name)
    if not replays or any(name not in again or not again[name].shape == want.shape == got.shape for again in replays):
        return max(error - inherited, 0), None

    def measure() -> tuple[float, Array]:
        ours, theirs, ours_again, theirs_again = without_masks(want, got, replays[0][name], replays[1][name])
        # The model itself may turn slightly different inputs into NaN, and then this node is where it starts.
        if not math.isfinite(error):
            return math.inf, gap(theirs, ours)
        with np.errstate(invalid="ignore"):
            residual = gap(theirs, theirs_again) - gap(ours, ours_again)
        size = max(norm(ours), norm(theirs_again)) or 1.0
        return norm(residual) / size, residual * (norm(ours) / size)

    # Only a few deltas will be wanted, and keeping them all would double the memory in use.
    return measure()[0], (lambda: measure()[1]) if want.dtype.kind == "f" else None


def _pair_steps(run: Run, value: ir.Value, groups: Mapping[Grids, list[Edge]]) -> list[Step]:
    """Measure a tensor's Q/DQ pairs on the reference's values, lest they be blamed for clipping earlier faults."""
    name, node = name_of(value), value.producer()
    want, steps = run.value(0, name), []

    def delta(grids: Grids) -> Array:
        return gap(_rounded(want, grids[1]), _rounded(want, grids[0]))

    for grids, group in groups.items():
        grid = grids[1] or grids[0]
        assert grid is not None
        suspect = Suspect(
            name,
            node.name if node else None,
            node.op_type if node else None,
            "quantization",
            norm(delta(grids)) / (norm(want) or 1),
            int8_range=grid.scale * grid.high,
            largest_value=peak(want),
            format=grid.format.upper(),
        )
        steps.append(Step(suspect, run.errors.get(name, 0.0), True, partial(delta, grids), group))
    return steps
