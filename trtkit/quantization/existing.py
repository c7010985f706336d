"""Models that arrive already quantized, by another tool or by trtkit from random data."""

import onnx_ir as ir

from trtkit.core.errors import InputError
from trtkit.graph.edit import constant, operand
from trtkit.graph.ops import QDQ

TIMING_ONLY = "trtkit INT8 calibrated on random data: timing only"
_TIMING_ONLY_KEY = "trtkit.timing_only"
_INTEGER_OPS = (
    "ConvInteger",
    "MatMulInteger",
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "QGemm",
    "MatMulNBits",
)


def is_timing_only(model: ir.Model) -> bool:
    """Return whether the model's ranges came from random data. trtkit 0.1 said so in the graph's name."""
    return _TIMING_ONLY_KEY in model.metadata_props or model.graph.name == TIMING_ONLY


def mark_timing_only(model: ir.Model) -> None:
    model.metadata_props[_TIMING_ONLY_KEY] = TIMING_ONLY


def is_quantized(model: ir.Model) -> bool:
    """Return whether the model has Q/DQ nodes. Quantization in a form that TensorRT cannot use is an error."""
    found = False
    for node in model.graph.all_nodes():
        if reason := _unusable(node):
            raise InputError(
                f"The model is already quantized, in a form that TensorRT cannot use: node '{node.name}' {reason}. "
                "Give trtkit the float model, with --int8."
            )
        found |= node.op_type in QDQ
    return found


def _unusable(node: ir.Node) -> str | None:
    if node.op_type in _INTEGER_OPS or node.op_type.startswith("QLinear"):
        return f"is a {node.op_type}, where only Q/DQ pairs will do"
    if node.op_type not in QDQ:
        return None
    quantized = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    zero, scale = constant(operand(node, 2)), constant(operand(node, 1))
    dtype = quantized.dtype if quantized is not None else None
    if dtype == ir.DataType.UINT8:
        return "uses UINT8, where TensorRT needs symmetric INT8"
    if dtype == ir.DataType.INT32:
        return "dequantizes an INT32 bias, where TensorRT needs a float one"
    if zero is not None and zero.astype(float).any():
        return "has a zero point other than 0"
    if scale is not None and not (scale.astype(float) > 0).all():
        return "has a scale that is not positive"
    return None
