"""Cutting a model into stages that run one after another, each a model of its own."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from trtkit.execution.onnx_runner import part_for
from trtkit.execution.stages import can_cross
from trtkit.graph.edit import name_of, reads
from trtkit.graph.inference import infer_types
from trtkit.graph.layers import is_weighted
from trtkit.graph.weights import is_large, mark_large


def cut(model: ir.Model, outputs: Sequence[str], costs: Mapping[str, float], count: int) -> list[ir.Model]:
    """Return up to `count` stages of about equal cost: to run, which `costs` gives by node, and to open.

    Tensors keep their names. A stage gives the `outputs` that it computes, and all that later stages read.
    """
    model = model.clone()
    infer_types(model)
    large, model = is_large(model), part_for(model, outputs)
    wanted, stages = set(model.graph.outputs), list[ir.Model]()
    for nodes in reversed(list(_groups(model, costs, count))):
        made = {value: None for node in nodes for value in node.outputs}
        read = dict.fromkeys(value for node in nodes for value in reads(node) if value not in made)
        view = ir.GraphView(
            [value for value in read if not value.is_initializer()],
            [value for value in made if value in wanted],
            nodes=nodes,
            initializers=[value for value in read if value.is_initializer()],
            opset_imports=model.opset_imports,
            name="stage",
        )
        wanted.update(read)
        stages.insert(0, ir.Model(view.clone(), ir_version=model.ir_version))
        if large:
            mark_large(stages[0])
    return stages


def _groups(model: ir.Model, costs: Mapping[str, float], count: int) -> Iterator[list[ir.Node]]:
    """Yield each stage's nodes. A stage starts at a layer, and never parts one from its bias or its activation."""
    nodes = list(model.graph)
    last_read = {value: index for index, node in enumerate(nodes) for value in reads(node)}
    total = sum(costs.get(name_of(node), 0) for node in nodes) or 1
    start, closed_until, spent = 0, 0, 0.0
    for index, node in enumerate(nodes):
        if is_weighted(node) and spent >= 1 / count and index > closed_until:
            yield nodes[start:index]
            start, spent = index, 0
        spent += (costs.get(name_of(node), 0) / total + 1 / len(nodes)) / 2
        tied = [value for value in node.outputs if not can_cross(value) or (is_weighted(node) and _has_epilogue(value))]
        closed_until = max([closed_until, *(last_read.get(value, 0) for value in tied)])
    if nodes:
        yield nodes[start:]


def _has_epilogue(value: ir.Value) -> bool:
    """Return whether a layer's result goes only to a node that reads no other tensor, such as the Add of its bias."""
    readers = value.consumers()
    if len(readers) != 1 or is_weighted(readers[0]) or readers[0].graph is not value.graph:
        return False
    return all(each is value or each.is_initializer() for each in reads(readers[0]))
