"""Which of a node's inputs and outputs can take a half-precision type."""

from functools import cache

import onnx
import onnx_ir as ir

from trtkit.graph.edit import operand
from trtkit.graph.inference import is_standard
from trtkit.graph.ops import FLOAT, floats
from trtkit.graph.parser_forms import parsed_only_in_fp32
from trtkit.quantization.formats import BF16, FP16, Format

# They read a tensor of any type as it is.
ANY_INPUT = {"Cast", "Shape", "Size"}

# ONNX allows half precision here, but these are sizes, rates and indices.
_FLOAT_INPUTS = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (0, 1), "Dropout": (1,)}
# TensorRT has these in FP32 only, or they make positions and running sums, which need its 24 bits.
# TensorScatter's cache must be an input of the network, with no Cast before it.
_FLOAT_OPS = {
    "AffineGrid", "Bernoulli", "BitCast", "BlackmanWindow", "Constant", "CumSum", "DFT", "Det", "EyeLike",
    "GridSample", "HammingWindow", "HannWindow", "MaxRoiPool", "MelWeightMatrix", "Multinomial", "RandomNormal",
    "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Range", "RoiAlign", "STFT", "TensorScatter",
}  # fmt: skip
# TensorRT refuses these ops in that type, or its parser expands them with FP32 constants.
_UNSUPPORTED = {
    FP16: {"Celu", "MeanVarianceNormalization"},
    BF16: {
        "Celu", "ConvTranspose", "GRU", "GlobalLpPool", "HardSwish", "LpNormalization", "LpPool",
        "MeanVarianceNormalization", "Mish",
    },
}  # fmt: skip


def half_inputs(node: ir.Node) -> list[int]:
    """Return the positions of the inputs that change type with the node."""
    fixed = _FLOAT_INPUTS.get(node.op_type, ())
    return [i for i, value in enumerate(node.inputs) if value is not None and value.dtype == FLOAT and i not in fixed]


def half_outputs(node: ir.Node) -> list[ir.Value]:
    """Return the outputs that change type with the node. LayerNormalization's statistics have a type of their own."""
    return floats(node.outputs[:1] if node.op_type == "LayerNormalization" else node.outputs)


def obstacle(node: ir.Node, half: Format, opset: int) -> str | None:
    """Return why a node cannot compute in `half` whatever its data."""
    if not is_standard(node):
        return "plugin"
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return "not all of its tensors have a known type"
    inputs = () if node.op_type in ANY_INPUT else tuple(half_inputs(node))
    outputs = tuple(index for index, value in enumerate(node.outputs) if value in half_outputs(node))
    if node.op_type in _FLOAT_OPS | _UNSUPPORTED[half] or not _allows(node.op_type, opset, half.dtype, inputs, outputs):
        return f"{node.op_type} needs FP32"
    if parsed_only_in_fp32(node, half.dtype):
        return f"TensorRT 10 parses this {node.op_type} only in FP32"
    # onnxruntime cannot fold this one in half precision, and then moves it to a layout in which it does not run.
    if node.op_type == "Resize" and node.attributes.get_string("mode") == "cubic":
        return "a cubic Resize needs FP32"
    # The parser fills the steps past a sequence's end with FP32 zeros.
    if node.op_type in ("GRU", "LSTM", "RNN") and operand(node, 4) is not None:
        return f"{node.op_type} with sequence lengths needs FP32"
    return None


@cache
def _allows(op_type: str, opset: int, half: ir.DataType, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> bool:
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return False
    # The last parameter may be variadic.
    parameters = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in inputs]
    parameters += [schema.outputs[min(index, len(schema.outputs) - 1)] for index in outputs]
    return all(f"tensor({half.name.lower()})" in parameter.types for parameter in parameters)
