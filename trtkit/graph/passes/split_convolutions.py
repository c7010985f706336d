"""A convolution whose channels are then cut apart, as one convolution for each part.

A Split copies its input, and stands between an INT8 convolution and the Q that would fuse with it.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, name_of, operand
from trtkit.graph.layers import is_weighted, weight_of
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import integers, readers, scalar, shape_is_read

MIN_CHANNELS = 8  # tensor cores take multiples of it. TensorRT 8.6 runs the parts of DEIMv2, which have 10, in FP32
MAX_PARTS = 4
_ELEMENTWISE = {
    "Add", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Mul", "Relu",
    "Sigmoid", "Softplus", "Tanh",
}  # fmt: skip

Part = tuple[int, int, ir.Value]
"""The first channel, the one after the last, and the tensor that holds them."""


def split_convolutions(rewriter: Rewriter) -> int:
    count = 0
    for conv in filter(is_weighted, rewriter.nodes("Conv")):
        weight, bias = weight_of(conv), operand(conv, 2)
        plain = conv.attributes.get_int("group", 1) == 1 and (bias is None or bias.is_initializer())
        if not plain or weight.shape[1] < MIN_CHANNELS or not (activation := _activation(conv)):
            continue
        cuts = readers(activation[-1].outputs[0])
        parts = sorted((part for cut in cuts for part in _parts(cut, weight.shape)), key=lambda part: part[:2])
        covered = _tile(parts, len(weight)) and len(parts) == sum(len(cut.outputs) for cut in cuts)
        if covered and rewriter.may_remove(activation) and not any(map(shape_is_read, activation)):
            for part in parts:
                _write_part(rewriter, activation, *part)
            count += 1
    return count


def _activation(conv: ir.Node) -> list[ir.Node]:
    """The convolution and the element-wise nodes after it, in order, if only the last one's result goes further."""
    nodes, values = [conv], {conv.outputs[0]}

    def follows(node: ir.Node) -> bool:
        known = all(value is None or value in values or scalar(value) is not None for value in node.inputs)
        return known and node not in nodes and node.op_type in _ELEMENTWISE and node.graph is conv.graph

    while node := next((later for earlier in nodes for later in earlier.successors() if follows(later)), None):
        nodes.append(node)
        values.add(node.outputs[0])
    return nodes if all(later in nodes for earlier in nodes[:-1] for later in earlier.successors()) else []


def _parts(cut: ir.Node, weight_shape: Sequence[int]) -> list[Part]:
    channels, axes = weight_shape[0], (1, 1 - len(weight_shape))
    if cut.op_type == "Split" and cut.attributes.get_int("axis", 0) in axes:
        even = [channels // len(cut.outputs)] * len(cut.outputs)
        sizes = even if operand(cut, 1) is None else integers(cut, "split", 1)
        ends = np.cumsum(sizes or []).tolist()
        return list(zip([0, *ends], ends, cut.outputs, strict=False))
    if cut.op_type == "Slice" and scalar(operand(cut, 3)) in axes:
        start, end = constant(cut.inputs[1]), constant(cut.inputs[2])
        if start is not None and end is not None and (operand(cut, 4) is None or scalar(cut.inputs[4]) == 1):
            return [(*slice(start.item(), end.item()).indices(channels)[:2], cut.outputs[0])]
    return []


def _tile(parts: Sequence[Part], channels: int) -> bool:
    """Whether the parts hold each channel once, and are few and of widths that run well."""
    starts, ends = [part[0] for part in parts], [part[1] for part in parts]
    wide = all(end > start and (end - start) % MIN_CHANNELS == 0 and value.uses() for start, end, value in parts)
    return 2 <= len(parts) <= MAX_PARTS and wide and [*starts, channels] == [0, *ends]


def _write_part(rewriter: Rewriter, nodes: Sequence[ir.Node], start: int, end: int, result: ir.Value) -> None:
    conv, role = nodes[0], f"channels_{start}"
    weights = [array[start:end].copy() for array in map(constant, conv.inputs[1:]) if array is not None]
    copies = {conv.outputs[0]: rewriter.add("Conv", [conv.inputs[0], *weights], [conv], role, **conv.attributes)}
    rewriter.origins.channels[name_of(copies[conv.outputs[0]])] = start, end
    for node in nodes[1:]:
        inputs = [copies.get(value, value) if value else None for value in node.inputs]
        copies[node.outputs[0]] = rewriter.add(node.op_type, inputs, [node], role, **node.attributes)
    rewriter.replace(result, copies[nodes[-1].outputs[0]])
