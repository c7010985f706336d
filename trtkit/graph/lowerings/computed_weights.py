"""Folds a layer's weight that the graph computes from constants. Only a stored weight can be quantized.

Exporters leave that arithmetic in for weight normalization, an adapter's sum, or a part of a packed projection.
"""

import onnx_ir as ir

from trtkit.graph.edit import operand
from trtkit.graph.inference import is_standard
from trtkit.graph.layers import WEIGHTED
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.ops import FLOAT, QDQ, subgraphs
from trtkit.graph.settled import Settled


def has_computed_weight(node: ir.Node) -> bool:
    layer = node.op_type in WEIGHTED and is_standard(node)
    return layer and _is_computed(operand(node, 1)) and not _is_fixed(operand(node, 0))


def store_weight(op: Expansion, node: ir.Node, settled: Settled) -> bool:
    """Replace a layer's computed weight, and its bias, with initializers."""
    count = 0
    for value in filter(_is_computed, node.inputs[1:]):
        array = settled.value(value)
        if value is None or array is None or (node.op_type == "MatMul" and array.ndim != 2):
            break
        op.rewriter.replace(value, op.rewriter.constant(f"{node.name}/stored", array))
        count += 1
    return count > 0


def _is_computed(value: ir.Value | None) -> bool:
    if value is None or value.producer() is None or value.is_graph_output():
        return False
    return value.dtype == FLOAT and _is_fixed(value)


def _is_fixed(value: ir.Value | None) -> bool:
    """Return whether only constants go into a value. One behind a Q/DQ pair does not count, since the pair stays."""
    seen, waiting = {value}, [value]
    while waiting:
        if (each := waiting.pop()) is None:
            continue
        if (node := each.producer()) is None:
            if each.const_value is None:
                return False
        elif node.op_type in QDQ or subgraphs(node) or not is_standard(node):
            return False
        else:
            waiting += (fresh := set(node.inputs) - seen)
            seen |= fresh
    return True
