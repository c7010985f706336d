"""A residual block's last 1 x 1 convolution and that of its shortcut, as one on both of their inputs.

The shortcut's wide result is then neither written nor read. A strided one stays: picking its pixels costs as much.
In INT8 both inputs need one scale, so the layer before takes the branch to the shortcut's, which a ReLU lets through.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, operand, source_of
from trtkit.graph.ops import QDQ
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import either_order, made_by, scalar

LEAST_WIDENING = 4  # of the channels, as in a bottleneck. The shortcut's input is copied, which must cost far less
_MOST_FACTOR = 64  # between the two scales, which keeps the rescaled layer well inside half precision's range
_ALIGNED = 32  # channels, at which TensorRT can write the branch straight into the joined tensor


@dataclass(frozen=True)
class _Layer:
    """A convolution. If it is in INT8, it has the DequantizeLinear of its input and that of its weight."""

    node: ir.Node
    weight: Array
    bias: Array
    pairs: tuple[ir.Node, ...]

    @property
    def source(self) -> ir.Value | None:
        return source_of(self.node.inputs[0], *QDQ)

    @property
    def step(self) -> float:
        return (self.pairs and scalar(self.pairs[0].inputs[1])) or 1

    @property
    def is_pointwise(self) -> bool:
        given = self.node.attributes
        plain = given.get_int("group", 1) == 1 and not any(given.get_ints("pads", ()))
        return plain and {*self.weight.shape[2:], *given.get_ints("strides", ())} == {1}


def merge_shortcuts(rewriter: Rewriter) -> int:
    return sum(any(_merge(rewriter, add, *sides) for sides in either_order(add)) for add in rewriter.nodes("Add"))


def _merge(rewriter: Rewriter, add: ir.Node, first: ir.Value, second: ir.Value) -> bool:
    branch, shortcut = _layer_of(rewriter, first), _layer_of(rewriter, second)
    if not (branch and shortcut and branch.is_pointwise and shortcut.is_pointwise):
        return False
    relu = made_by(branch.source, "Relu") if _is_private(rewriter, branch.node.inputs[0]) else None
    before = relu and _layer_of(rewriter, relu.inputs[0])
    if not before or len({bool(each.pairs) for each in (before, branch, shortcut)}) > 1:
        return False
    shapes = [rewriter.known.shape(each) for each in (first, second)]
    widens = len(shortcut.weight) >= LEAST_WIDENING * shortcut.weight.shape[1] and not branch.weight.shape[1] % _ALIGNED
    factor, nodes, source = shortcut.step / branch.step, [branch.node, shortcut.node, add], branch.source
    if not (widens and shapes[0] and shapes[0] == shapes[1] and 1 / _MOST_FACTOR < factor < _MOST_FACTOR):
        return False
    assert relu is not None
    if factor != 1:
        steps = constant(before.pairs[1].inputs[1])
        assert steps is not None
        scaled = _operands(rewriter, before, before.weight * factor, before.bias * factor, steps * factor)
        (source,) = rewriter.redo(before.node, [before.node.inputs[0], *scaled], "rescaled")
        (source,) = rewriter.redo(relu, [source], "rescaled")
    joined = rewriter.add("Concat", [source, shortcut.source], [add], "joined", axis=1)
    for op_type in QDQ if shortcut.pairs else ():
        joined = rewriter.add(op_type, [joined, *shortcut.pairs[0].inputs[1:]], [add], op_type.lower())
    weight = np.concatenate([branch.weight / factor, shortcut.weight], 1)
    steps = np.abs(weight).reshape(len(weight), -1).max(1) / np.iinfo(np.int8).max
    operands = [joined, *_operands(rewriter, branch, weight, branch.bias + shortcut.bias, steps)]
    rewriter.replace(add.outputs[0], rewriter.add("Conv", operands, nodes, "merged", kernel_shape=weight.shape[2:]))
    return True


def _layer_of(rewriter: Rewriter, value: ir.Value | None) -> _Layer | None:
    """Return the convolution that makes a tensor for one reader, if it is in INT8 or in the model's usual float."""
    node = made_by(source_of(value, *QDQ), "Conv")
    if not (node and _is_private(rewriter, value) and node.name not in rewriter.setting.fp32_nodes):
        return None
    weight, bias = constant(source_of(node.inputs[1], *QDQ)), constant(operand(node, 2))
    pairs = tuple(filter(None, (made_by(each, "DequantizeLinear") for each in node.inputs[:2])))
    if weight is None or weight.dtype.kind != "f" or (bias is None and operand(node, 2)):
        return None
    in_int8 = [rewriter.known.dtype(operand(each, 2)) == ir.DataType.INT8 for each in pairs] == [True, True]
    if pairs and not (in_int8 and rewriter.setting.own_pairs):
        return None
    return _Layer(node, weight.astype(np.float64), np.zeros(len(weight)) + (0 if bias is None else bias), pairs)


def _is_private(rewriter: Rewriter, value: ir.Value | None) -> bool:
    """Return whether a tensor has one reader and may go, and likewise those in its Q/DQ pair."""
    if value is None or len(value.uses()) != 1 or value.is_graph_output() or value.name in rewriter.kept:
        return False
    return not (node := made_by(value, *QDQ)) or _is_private(rewriter, node.inputs[0])


def _operands(rewriter: Rewriter, like: _Layer, weight: Array, bias: Array, steps: Array) -> list[ir.Value | Array]:
    """Return a weight and a bias in the types of a layer's own. In INT8 the weight gets a pair with these `steps`."""
    own = constant(source_of(like.node.inputs[1], *QDQ))
    assert own is not None
    result: ir.Value | Array = weight.astype(own.dtype)
    grid = np.maximum(steps, np.finfo(own.dtype).tiny).astype(own.dtype), np.zeros(len(weight), np.int8)
    for op_type in QDQ if like.pairs else ():
        result = rewriter.add(op_type, [result, *grid], [like.node], f"weight/{op_type.lower()}", axis=0)
    return [result, bias.astype(own.dtype)]
