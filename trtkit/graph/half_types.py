"""Which of a node's inputs and outputs can take a half-precision type, and the casts between types."""

from collections.abc import Sequence
from functools import cache

import onnx
import onnx_ir as ir

from trtkit.graph.edit import Editor, operand
from trtkit.graph.inference import is_standard

FLOAT = ir.DataType.FLOAT
DTYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
HALF_TYPES = tuple(DTYPES.values())
LARGEST = {DTYPES["fp16"]: (2 - 2**-10) * 2.0**15, DTYPES["bf16"]: (2 - 2**-7) * 2.0**127}
SMALLEST_NORMAL = {DTYPES["fp16"]: 2.0**-14, DTYPES["bf16"]: 2.0**-126}
# Convolutions and most other ops take BF16 from this opset on.
BF16_OPSET = 22
QDQ = ("QuantizeLinear", "DequantizeLinear")
# Each element of the result is an element of an input, or zero.
MOVING = {
    "Compress", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "GlobalMaxPool", "Identity", "Max", "MaxPool", "Min", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape",
    "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze",
    "Where",
}  # fmt: skip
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
    DTYPES["fp16"]: {"Celu", "MeanVarianceNormalization"},
    DTYPES["bf16"]: {
        "Celu", "ConvTranspose", "GRU", "GlobalLpPool", "HardSwish", "LpNormalization", "LpPool",
        "MeanVarianceNormalization", "Mish",
    },
}  # fmt: skip


def floats(values: Sequence[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.dtype == FLOAT]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def half_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs that change type with the node."""
    fixed = _FLOAT_INPUTS.get(node.op_type, ())
    return [i for i, value in enumerate(node.inputs) if value is not None and value.dtype == FLOAT and i not in fixed]


def half_outputs(node: ir.Node) -> list[ir.Value]:
    """The outputs that change type with the node. LayerNormalization's statistics have a type of their own."""
    return floats(node.outputs[:1] if node.op_type == "LayerNormalization" else node.outputs)


def obstacle(node: ir.Node, half: ir.DataType, opset: int) -> str | None:
    """Why a node cannot compute in `half` whatever its data."""
    if not is_standard(node):
        return "plugin"
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return "not all of its tensors have a known type"
    inputs = () if node.op_type in ANY_INPUT else tuple(half_inputs(node))
    outputs = tuple(index for index, value in enumerate(node.outputs) if value in half_outputs(node))
    if node.op_type in _FLOAT_OPS | _UNSUPPORTED[half] or not _allows(node.op_type, opset, half, inputs, outputs):
        return f"{node.op_type} needs FP32"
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


def cast_after(value: ir.Value, dtype: ir.DataType, name: str, editor: Editor) -> ir.Value:
    """A Cast straight after the node that computes a value, or at the start of its graph."""
    name = editor.name(name)
    result = ir.val(name, dtype, value.shape)
    cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)
    graph = value.graph
    assert graph is not None
    if (producer := value.producer()) is not None:
        producer.append(cast)
    elif len(graph):
        graph.insert_before(graph[0], cast)
    else:
        graph.append(cast)
    return result


def replace_output(old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output() and (graph := old.graph) is not None:
        for index, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[index] = new
