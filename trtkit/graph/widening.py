"""Models that are stored in half precision, as FP32 ones. Every half-precision number is an FP32 number too."""

import json

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import IO_TYPES, all_values, name_of
from trtkit.graph.ops import FLOAT, HALF_TYPES
from trtkit.graph.weights import derive

# Attributes that name the type in which a node computes.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")


def widen(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Convert a model to FP32 in place, with its inputs and outputs. Return the half tensors and their old types."""
    halves = {value: value.dtype for value in all_values(model) if value.dtype and value.dtype in HALF_TYPES}
    for value in halves:
        is_tensor = isinstance(value.type, ir.TensorType)
        value.type = ir.TensorType(FLOAT) if is_tensor else ir.SequenceType(ir.TensorType(FLOAT))
        if value.const_value is not None:
            value.const_value = _widened(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value in HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALF_TYPES:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
    return halves


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return derive(tensor, lambda array: array.astype(np.float32), FLOAT)


def half_nodes(model: ir.Model) -> dict[str, ir.DataType]:
    """Return the nodes that read or write half precision, with the type."""
    return {
        name_of(node): value.dtype
        for node in model.graph.all_nodes()
        for value in (*node.inputs, *node.outputs)
        if value is not None and value.dtype and value.dtype in HALF_TYPES
    }


def note_io_types(model: ir.Model) -> None:
    """Keep the half-precision types of the inputs and outputs in the metadata, which follows a model's copies."""
    ends = (*model.graph.inputs, *model.graph.outputs)
    if types := {value.name: value.dtype.name for value in ends if value.dtype and value.dtype in HALF_TYPES}:
        model.metadata_props[IO_TYPES] = json.dumps(types)


def take_io_types(model: ir.Model) -> dict[str, ir.DataType]:
    """Remove what `note_io_types` kept from the model, and return it."""
    return {name: ir.DataType[kind] for name, kind in json.loads(model.metadata_props.pop(IO_TYPES, "{}")).items()}
