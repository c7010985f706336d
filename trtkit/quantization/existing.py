"""Models that arrive already quantized."""

import onnx_ir as ir

from trtkit.core.errors import InputError
from trtkit.graph.edit import constant, operand

_INTEGER_OPS = (
    "ConvInteger",
    "MatMulInteger",
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "QGemm",
    "MatMulNBits",
)


def is_quantized(model: ir.Model) -> bool:
    """Whether the model has Q/DQ nodes. Quantization in a form that TensorRT cannot use is an error."""
    found = False
    for node in model.graph.all_nodes():
        if reason := _unusable(node):
            raise InputError(
                f"The model is already quantized, in a form that TensorRT cannot use: node '{node.name}' {reason}. "
                "Give trtkit the float model, with --int8."
            )
        found |= node.op_type in ("QuantizeLinear", "DequantizeLinear")
    return found


def _unusable(node: ir.Node) -> str | None:
    if node.op_type in _INTEGER_OPS or node.op_type.startswith("QLinear"):
        return f"is a {node.op_type}, where only Q/DQ pairs will do"
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    zero, scale = constant(operand(node, 2)), constant(operand(node, 1))
    dtype = codes.dtype if codes is not None else None
    if dtype == ir.DataType.UINT8:
        return "uses UINT8, where TensorRT needs symmetric INT8"
    if dtype == ir.DataType.INT32:
        return "dequantizes an INT32 bias, where TensorRT needs a float one"
    if zero is not None and zero.astype(float).any():
        return "has a zero point other than 0"
    if scale is not None and not (scale.astype(float) > 0).all():
        return "has a scale that is not positive"
    return None
