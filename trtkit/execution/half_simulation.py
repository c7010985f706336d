"""Half precision as a float32 graph, since onnxruntime on a CPU computes FP16 in FP32 and has little BF16."""

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import Editor, all_values, cast_after, name_of, replace_output
from trtkit.graph.ops import FLOAT, HALF_TYPES, MOVING
from trtkit.graph.weights import derive

# Attributes that name the type in which a node computes.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")


def simulate_half(model: ir.Model) -> ir.Model:
    """A float32 copy that rounds wherever the model holds a half-precision tensor, under that tensor's name.

    Inputs and outputs of half type become float32 too.
    """
    model = model.clone()
    editor = Editor(model)
    halves = {value: value.dtype for value in all_values(model) if value.dtype in HALF_TYPES}
    for value in halves:
        is_tensor = isinstance(value.type, ir.TensorType)
        value.type = ir.TensorType(FLOAT) if is_tensor else ir.SequenceType(ir.TensorType(FLOAT))
        if value.const_value is not None:
            value.const_value = _widen(value.const_value)
    for node in list(model.graph.all_nodes()):
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value in HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALF_TYPES:
                node.attributes[name] = ir.AttrTensor(name, _widen(attribute.value))
        if node.op_type not in MOVING:
            for value in node.outputs:
                if (half := halves.get(value)) and isinstance(value.type, ir.TensorType):
                    _round(value, half, editor)
    return model


def _widen(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return derive(tensor, lambda array: array.astype(np.float32), FLOAT)


def _round(value: ir.Value, half: ir.DataType, editor: Editor) -> None:
    name, uses = name_of(value), list(value.uses())
    rounded = cast_after(cast_after(value, half, f"{name}_half", editor), FLOAT, f"{name}_rounded", editor)
    value.name, rounded.name = editor.name(f"{name}_exact"), name
    for node, index in uses:
        node.replace_input_with(index, rounded)
    replace_output(value, rounded)
