"""Which tensors owe their values, or even their sizes, to the data, and which only to constants and shapes."""

import math

import onnx_ir as ir

from trtkit.graph.edit import all_operands, name_of, upstream
from trtkit.graph.inference import is_standard
from trtkit.graph.ops import is_random, subgraphs

# The operands whose values set the size of a node's result.
_SIZING = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("SequenceAt", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    "Col2Im": (1, 2),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}
SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# An input with several axes is a setting, and not data, up to this many elements: a pair of scales, or a box.
MAX_SETTING = 4


def sizing_operands(node: ir.Node) -> list[ir.Value]:
    positions = () if node.domain else _SIZING.get(node.op_type, ())
    return [value for index, value in enumerate(node.inputs) if index in positions and value is not None]


def from_data(model: ir.Model) -> tuple[set[ir.Value], set[ir.Value]]:
    """Return the main graph's tensors whose values depend on the inputs' values, and those whose sizes may too."""
    values, sizes = set(model.graph.inputs), set[ir.Value]()
    for node in model.graph:
        operands, is_known = all_operands(node), is_standard(node) or node.domain == "com.microsoft"
        opaque = node.op_type in SIZED_BY_DATA or subgraphs(node) or not is_known
        if sizes.intersection(operands) or values.intersection(operands if opaque else sizing_operands(node)):
            sizes.update(node.outputs)
            values.update(node.outputs)
        elif is_random(node) or (values.intersection(operands) and node.op_type not in ("Shape", "Size")):
            values.update(node.outputs)
    return values, sizes


def deciding_inputs(tensor: ir.Value | None) -> list[ir.Value]:
    """Return the model's inputs whose values, and not only whose shapes, go into a tensor."""
    sources = upstream([tensor], lambda node: node.op_type not in ("Shape", "Size"))
    return sorted((value for value in sources if value.is_graph_input()), key=name_of)


def is_setting(value: ir.Value) -> bool:
    """Return whether an input is a few numbers that a user might freeze."""
    shape = value.shape
    return shape is not None and shape.is_static() and (len(shape) <= 1 or math.prod(shape.numpy()) <= MAX_SETTING)


def settling_options(branch: ir.Node) -> str | None:
    """Return the options that would settle an If's condition, or None if that depends on the data."""
    inputs = deciding_inputs(branch.inputs[0])
    if not all(is_setting(value) or len(value.shape or ()) <= 1 for value in inputs):
        return None
    return " and ".join(f"--freeze {value.name}:VALUE" for value in inputs) or "a narrower --shape"


def inputs_that_size(model: ir.Model) -> dict[ir.Value, ir.Node]:
    """Return the inputs whose values give a size before the model runs, each with the first node of that size.

    A size that also depends on a larger input, such as the length of synthesized speech, is only known as it runs.
    """
    values, sizes = from_data(model) if any(map(is_setting, model.graph.inputs)) else (set(), set())
    steered = values - sizes
    found: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        for operand in steered.intersection(sizing_operands(node)):
            if all(map(is_setting, inputs := deciding_inputs(operand))):
                found |= {value: node for value in inputs if value not in found}
    return found
