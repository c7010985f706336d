"""Lowerings that put what is settled in a node's place: the branch that it takes, or the constant that it computes."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, operand, upstream
from trtkit.graph.inference import is_standard
from trtkit.graph.layers import WEIGHTED
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.ops import FLOAT, QDQ, subgraphs


def inline_branch(op: Expansion, node: ir.Node) -> bool:
    """Replace an If whose condition is constant at the profiles' shapes with the branch that it takes.

    Layers in a branch are not quantized, and TensorRT wants both branches to be valid at every shape.
    """
    if (condition := op.settled.value(node.inputs[0])) is None:
        return False
    branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for name in list(branch.initializers):
        op.graph.register_initializer(branch.initializers.pop(name))
    branch.remove(nodes)
    op.graph.insert_before(node, nodes)
    # The branch may tell more of its results' shapes than the If did.
    for value, result in zip(node.outputs, results, strict=True):
        value.shape = value.shape if result.shape is None else result.shape
    return op.finish(*results)


def needs_constant(lacks: Callable[[str], bool], node: ir.Node) -> bool:
    """Return whether the parser `lacks` a node, or it computes a reduction's axes, which must be a constant."""
    uses = (use for value in node.outputs for use in value.uses())
    makes_axes = any(index == 1 and reader.op_type.startswith("Reduce") for reader, index in uses)
    return is_standard(node) and (makes_axes or lacks(node.op_type))


def fold_settled(op: Expansion, node: ir.Node) -> bool:
    """Fold a node whose results are always the same, where TensorRT lacks it or wants a constant."""
    arrays = [op.settled.value(value) for value in node.outputs if value.name]
    if len(arrays) != len(node.outputs) or not all(hasattr(array, "dtype") for array in arrays):
        return False
    return op.finish(*map(op.tensor, arrays))


def is_integer_bias(node: ir.Node) -> bool:
    stored = operand(node, 0) if node.op_type == "DequantizeLinear" else None
    return stored is not None and stored.is_initializer() and stored.dtype == ir.DataType.INT32


def fold_integer_bias(op: Expansion, node: ir.Node) -> bool:
    """Fold an INT32 bias behind a DequantizeLinear, as onnxruntime's quantizer writes it, into a float one."""
    stored, scale, zero = constant(node.inputs[0]), op.settled.value(node.inputs[1]), op.settled.value(operand(node, 2))
    result = node.outputs[0]
    if stored is None or scale is None or scale.ndim > 1 or result.is_graph_output():
        return False
    if zero is None and operand(node, 2) is not None:
        return False
    along = [-1 if axis == node.attributes.get_int("axis", 1) % stored.ndim else 1 for axis in range(stored.ndim)]
    steps = stored.astype(np.int64) - (0 if zero is None else zero.reshape(along))
    bias = (steps.astype(np.float32) * scale.reshape(along).astype(np.float32)).astype(scale.dtype)
    op.rewriter.replace(result, op.rewriter.constant(f"{node.name}/bias", bias, node.graph))
    return True


def has_computed_weight(node: ir.Node) -> bool:
    layer = node.op_type in WEIGHTED and is_standard(node)
    return layer and _is_computed(operand(node, 1)) and not _is_fixed(operand(node, 0))


def store_weight(op: Expansion, node: ir.Node) -> bool:
    """Replace a layer's computed weight, and its bias, with initializers. Only a stored weight can be quantized.

    Exporters leave that arithmetic in for weight normalization, an adapter's sum, or a part of a packed projection.
    """
    count = 0
    for value in filter(_is_computed, node.inputs[1:]):
        array = op.settled.value(value)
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

    def computes(node: ir.Node) -> bool:
        return node.op_type not in QDQ and not subgraphs(node) and is_standard(node)

    sources = upstream([value], computes)
    return all(computes(node) if (node := each.producer()) else each.const_value is not None for each in sources)
