"""Finding squeeze-excitation in a graph: a feature map that is scaled by a gate made from its own mean."""

from dataclasses import dataclass

import onnx_ir as ir

from trtkit.graph.patterns import either_order, integers, made_by, readers

_MOST_STEPS = 12  # from the gate back to the pool: two layers with their biases, activations and reshapes


@dataclass(frozen=True)
class Excitation:
    """The `pool` and the `scaling` Mul both read `source`, which nothing else does."""

    source: ir.Value
    pool: ir.Node
    scaling: ir.Node


def excitation_at(scaling: ir.Node) -> Excitation | None:
    """Return the block that ends in this node, if one does."""
    for source, gate in either_order(scaling) if scaling.op_type == "Mul" else ():
        others = [node for node in readers(source) if node is not scaling]
        if len(others) == 1 and _is_global_mean(pool := others[0]) and _comes_from(gate, pool):
            return None if source.is_graph_output() else Excitation(source, pool, scaling)
    return None


def _is_global_mean(node: ir.Node) -> bool:
    if node.op_type == "ReduceMean":
        rank = len(source.shape or ()) if (source := node.inputs[0]) else 0
        return rank == 4 and {axis % 4 for axis in integers(node, "axes", 1) or ()} == {2, 3}
    return made_by(node.outputs[0], "GlobalAveragePool") is not None


def _comes_from(value: ir.Value, pool: ir.Node) -> bool:
    nodes = {value.producer()}
    for _ in range(_MOST_STEPS):
        nodes = {earlier for node in nodes if node for earlier in node.predecessors()}
        if pool in nodes:
            return True
    return False
