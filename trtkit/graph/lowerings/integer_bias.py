"""Folds an INT32 bias behind a DequantizeLinear, as onnxruntime's quantizer writes it, into a float one."""

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, operand
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.settled import Settled


def is_integer_bias(node: ir.Node) -> bool:
    stored = operand(node, 0) if node.op_type == "DequantizeLinear" else None
    return stored is not None and stored.is_initializer() and stored.dtype == ir.DataType.INT32


def fold_integer_bias(op: Expansion, node: ir.Node, settled: Settled) -> bool:
    stored, scale, zero = constant(node.inputs[0]), settled.value(node.inputs[1]), settled.value(operand(node, 2))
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
