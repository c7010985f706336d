"""Folds a node whose results are always the same, where TensorRT lacks it or wants a constant."""

import onnx_ir as ir

from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.settled import Settled


def makes_axes(node: ir.Node) -> bool:
    """Return whether a node computes the axes of a reduction, which TensorRT needs as a constant."""
    return any(
        index == 1 and reader.op_type.startswith("Reduce") for value in node.outputs for reader, index in value.uses()
    )


def fold_settled(op: Expansion, node: ir.Node, settled: Settled) -> bool:
    arrays = [settled.value(value) for value in node.outputs if value.name]
    if len(arrays) != len(node.outputs) or not all(hasattr(array, "dtype") for array in arrays):
        return False
    return op.finish(*map(op.tensor, arrays))
