"""Lowers uint8 tensors inside a graph to floats that hold the same whole numbers.

TensorRT takes uint8 only as an input that is cast to float at once, or as an output that has just been cast from it.
"""

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import cast_after, constant, name_of, redirect
from trtkit.graph.lowerings.antialiasing import is_antialiased
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.ops import FLOAT, MOVING

UINT8, INT32 = ir.DataType.UINT8, ir.DataType.INT32
_FLOATS = (FLOAT, ir.DataType.FLOAT16)
_EXACT = MOVING | {
    "Abs", "ArgMax", "ArgMin", "Cast", "Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Resize",
    "ScatterElements", "ScatterND", "Shape", "Sign", "Size",
}  # fmt: skip
_WRAPPING = ("Add", "Sub", "Mul", "Div", "Mod")


def has_inner_bytes(node: ir.Node) -> bool:
    """Return whether a node reads or writes uint8 in a way that TensorRT refuses and floats can stand in for."""
    if node.domain or node.op_type not in (*_EXACT, *_WRAPPING, "ConstantOfShape"):
        return False
    if node.attributes.get_string("reduction", "none") in ("add", "mul"):  # whose results would not wrap around
        return False
    if not any(value is not None and value.dtype == UINT8 for value in (*node.inputs, *node.outputs)):
        return False
    source, result = node.inputs[0], node.outputs[0]
    assert source is not None
    enters = source.is_graph_input() and result.dtype in _FLOATS
    leaves = result.is_graph_output() and not result.uses() and source.dtype in _FLOATS
    # Bytes that are dequantized are a quantized model's, which is explained elsewhere.
    quantized = any(later.op_type == "DequantizeLinear" for later in node.successors())
    return not (quantized or (node.op_type == "Cast" and (enters or leaves)))


def widen_bytes(op: Expansion, node: ir.Node) -> bool:
    """Make a node compute in float. Its result is cast back, and the next such node reads ahead of that Cast."""
    inputs = [_as_float(op, value) if value is not None and value.dtype == UINT8 else value for value in node.inputs]
    attributes, source = dict(node.attributes), node.inputs[0]
    if node.op_type in _WRAPPING:
        results = [_wrapped(op, op(node.op_type, *(op("Cast", value, to=INT32) for value in inputs)))]
    elif node.op_type == "Cast" and node.outputs[0].dtype == UINT8:
        whole = source is not None and source.dtype in (UINT8, ir.DataType.BOOL)
        results = [op("Cast", inputs[0], to=FLOAT) if whole else _wrapped(op, op("Cast", inputs[0], to=INT32))]
    else:
        if node.op_type == "ConstantOfShape":
            fill = attributes["value"].as_tensor().numpy()
            attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.astype(np.float32)))
        results = op.several(node.op_type, inputs, len(node.outputs), **attributes)
        if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
            rounding = "Round" if is_antialiased(node) else "Floor"  # as onnxruntime does
            results = [op(rounding, op("Clip", results[0], np.float32(0), np.float32(255)))]
    narrowed = [value.dtype == UINT8 for value in node.outputs]
    for value, narrow in zip(node.outputs, narrowed, strict=True):
        value.type = ir.TensorType(FLOAT) if narrow else value.type
    op.finish(*results)
    for value in (each for each, narrow in zip(results, narrowed, strict=True) if narrow):
        _restore(op, value)
    return True


def _wrapped(op: Expansion, integers: ir.Value) -> ir.Value:
    return op("Cast", op("Mod", integers, np.int32(256)), to=FLOAT)


def _cast(op: Expansion, value: ir.Value, dtype: ir.DataType, name: str) -> ir.Value:
    result, origins = cast_after(value, dtype, name, op.rewriter), op.rewriter.origins
    origins.nodes[name_of(result)] = origins.of_node(name_of(op.node))
    return result


def _restore(op: Expansion, value: ir.Value) -> None:
    uses, name = list(value.uses()), name_of(value)
    narrow = _cast(op, value, UINT8, f"{name}/bytes")
    narrow.meta["widened"] = value
    if value.is_graph_output():
        value.name, narrow.name = op.rewriter.name(f"{name}/float"), name
    redirect(value, narrow, uses)


def _as_float(op: Expansion, value: ir.Value) -> ir.Value:
    if (array := constant(value)) is not None:
        return op.tensor(array.astype(np.float32))
    if "widened" not in value.meta:
        value.meta["widened"] = _cast(op, value, FLOAT, f"{value.name}/float")
    widened: ir.Value = value.meta["widened"]
    return widened
