"""The nodes that a comparison on some samples says nothing about."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtkit.data.dataset import Dataset
from trtkit.execution.workload import Workload
from trtkit.graph.edit import constant, name_of, tensors
from trtkit.graph.ops import subgraphs

Seen = Mapping[str, set[float]]
"""Up to two of the finite values that each tensor took."""


def uncompared_nodes(workload: Workload, data: Dataset, compared: Sequence[str]) -> list[ir.Node]:
    """Return the nodes that the outputs depend on, but on these samples none of the `compared` tensors does.

    They lie past those tensors, or only before one that is empty or constant, or in a branch that is never taken.
    """
    model = workload.model
    known = tensors(model)
    choices = [node.inputs[0] for node in model.graph if node.op_type in ("If", "Where")]
    conditions = [name_of(each) for each in choices if each and constant(each) is None]
    seen = _values(workload, data, [*compared, *(name for name in conditions if name not in workload.beyond_cpu)])
    # A lone number shows no variety, and is still worth comparing.
    telling = [name for name in compared if len(seen[name]) > 1 or (len(data) == 1 and seen[name] - {0})]
    needed, covered = _upstream(model.graph.outputs, None), _upstream([known[name] for name in telling], seen)
    return [node for node in model.graph.all_nodes() if node in needed and node not in covered]


def _values(workload: Workload, data: Dataset, names: Sequence[str]) -> Seen:
    """Collect values of these tensors until each has varied, which is usually after the first sample."""
    seen: dict[str, set[float]] = defaultdict(set)
    runner, waiting = None, list(dict.fromkeys(names))
    for batch in data.batches(1):
        runner = runner or workload.runner(workload.model, waiting)
        for name, array in runner.run(batch.feed).items():
            finite = array[np.isfinite(array)]
            seen[name].update(map(float, (finite.min(), finite.max()) if finite.size else ()))
        if (still := [name for name in waiting if len(seen[name]) < 2]) != waiting:
            runner, waiting = None, still  # a condition seldom needs the whole model
        if not waiting:
            break
    return seen


def _upstream(values: Iterable[ir.Value], seen: Seen | None) -> set[ir.Node]:
    """Return the nodes whose numbers reach these values: on any data or, with `seen`, on the samples."""
    found: set[ir.Node] = set()
    waiting: list[ir.Value | None] = list(values)
    while waiting:
        value = waiting.pop()
        if value is not None and (node := value.producer()) is not None and node not in found:
            found.add(node)
            waiting += _sources(node, seen)
    return found


def _sources(node: ir.Node, seen: Seen | None) -> Iterator[ir.Value | None]:
    if node.op_type in ("Shape", "Size"):
        return
    condition = node.inputs[0] if node.op_type in ("If", "Where") else None
    taken = None if seen is None or condition is None else seen.get(name_of(condition))
    if seen is not None and condition is not None and (fixed := constant(condition)) is not None:
        taken = {0, 1} if node.op_type == "Where" else {float(fixed.item())}
    if node.op_type == "Where" and taken is not None:
        yield from (condition, *(node.inputs[index] for index, side in ((1, 1), (2, 0)) if side in taken))
        return
    yield from node.inputs
    for graph in subgraphs(node):
        side = node.op_type == "If" and graph is node.attributes["then_branch"].as_graph()
        if node.op_type != "If" or seen is None or (taken is not None and side in taken):
            yield from graph.outputs
        elif taken is None:
            # Inside a loop or a branch, the condition cannot be watched. What both branches read does count.
            inner = set(graph.all_nodes())
            yield from (each for part in inner for each in part.inputs if each and each.producer() not in inner)
