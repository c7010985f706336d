"""A layer's bias: where it is, and adding to it."""

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import Editor, constant, name_of, operand

Slot = tuple[ir.Node, int]
"""A node, and the index of the input that holds a bias or could."""


def bias_slot(node: ir.Node) -> Slot | None:
    """Return the slot of a layer's bias. A MatMul's is in the Add that follows it."""
    if node.op_type != "MatMul":
        plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        return (node, 2) if plain and (operand(node, 2) is None or constant(node.inputs[2]) is not None) else None
    uses = list(node.outputs[0].uses())
    if len(uses) != 1 or node.outputs[0].is_graph_output() or uses[0].node.op_type != "Add":
        return None
    add, index = uses[0]
    return (add, 1 - index) if add.graph is node.graph and constant(add.inputs[1 - index]) is not None else None


def absorbs_shift(node: ir.Node) -> bool:
    """Return whether a layer's bias can make up for a shift of its input. The zeros of padding would not be shifted."""
    pads_itself = node.attributes.get_string("auto_pad", "NOTSET").startswith("SAME")
    weight = node.inputs[1]
    assert weight is not None and weight.const_value is not None
    has_window = any(size != 1 for size in weight.const_value.shape[2:])
    return bool(bias_slot(node)) and not any(node.attributes.get_ints("pads", ())) and not (pads_itself and has_window)


def add_to_bias(editor: Editor, slot: Slot | None, change: Array) -> None:
    """Give the slot a constant of its own, since the old one may be shared."""
    assert slot is not None
    node, index = slot
    bias = constant(operand(node, index))
    node.resize_inputs(max(len(node.inputs), index + 1))
    changed = change if bias is None else bias + change
    node.replace_input_with(index, editor.constant(f"{name_of(node)}/bias", changed.astype(np.float32)))
