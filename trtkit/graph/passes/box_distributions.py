"""A detector's DFL tail, which takes the expected value of each box side's bins, without its transposes.

Exporters move the bins to the channels so that a convolution can weigh them. Below opset 13 they also move them to the
last axis for the Softmax, where TensorRT's kernel is ten times slower. A MatMul weighs them where they lie.
"""

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import operand
from trtkit.graph.layers import is_weighted, weight_of
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import made_by, only_reader, shape_is_read

_BINS = 2  # the axis that a MatMul sums over in its second operand, if that has four


def weigh_bins_in_place(rewriter: Rewriter) -> int:
    return sum(_rewrite(rewriter, conv) for conv in rewriter.nodes("Conv") if _weighs_channels(conv))


def _weighs_channels(conv: ir.Node) -> bool:
    if not is_weighted(conv) or operand(conv, 2) is not None:
        return False
    shape, attributes = weight_of(conv).shape, conv.attributes
    plain = set(attributes.get_ints("strides", [1])) == {1} and not any(attributes.get_ints("pads", ()))
    return plain and (shape[0], *shape[2:]) == (1, 1, 1)


def _untransposed(value: ir.Value | None) -> tuple[ir.Value | None, list[int], list[ir.Node]]:
    """The tensor before any Transposes, its axis for each of `value`'s, and those nodes."""
    axes, nodes = [0, 1, 2, 3], list[ir.Node]()
    while transpose := made_by(value, "Transpose"):
        order = transpose.attributes.get_ints("perm", (3, 2, 1, 0))
        value, axes, nodes = transpose.inputs[0], [order[axis] for axis in axes], [*nodes, transpose]
    return value, axes, nodes


def _rewrite(rewriter: Rewriter, conv: ir.Node) -> bool:
    shares, after, later = _untransposed(conv.inputs[0])
    if not (softmax := made_by(shares, "Softmax")) or softmax.attributes.get_int("axis", -1) % 4 != after[1]:
        return False
    logits, before, earlier = _untransposed(softmax.inputs[0])
    batch, bins, *sides = (before[axis] for axis in after)
    gone = [*earlier, softmax, *later]
    private = all(only_reader(node.outputs[0], "Transpose", "Softmax", "Conv") for node in gone)
    if (batch, bins) != (0, _BINS) or not private or not rewriter.may_remove(gone) or any(map(shape_is_read, gone)):
        return False
    value = rewriter.add("Softmax", [logits], [softmax, *earlier, *later], "in_place", axis=_BINS)
    value = rewriter.add("MatMul", [weight_of(conv).reshape(1, -1), value], [conv], "expected")
    value = rewriter.add("Squeeze", [value, np.array([_BINS], np.int64)], [conv], "sides")
    if sides != sorted(sides):
        value = rewriter.add("Transpose", [value], [conv], "sides_last", perm=[0, 2, 1])
    rewriter.replace(conv.outputs[0], rewriter.add("Unsqueeze", [value, np.array([1], np.int64)], [conv], "channel"))
    return True
