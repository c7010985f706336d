"""LayerNorm and RMSNorm, written in pieces, as one operator.

The pieces square their input, which overflows FP16, so they would have to be pinned to FP32. The whole operator sums
in FP32 by itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant
from trtkit.graph.ops import FLOAT
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import either_order, integers, made_by, only_reader, scalar
from trtkit.graph.symbolic.analysis import Analysis, is_static

RMS_OPSET = 23


@dataclass(frozen=True)
class _Norm:
    """`source / sqrt(mean(source ** 2) + epsilon)` over the axes from `axis` on, after centring if it is `centred`."""

    source: ir.Value
    centred: bool
    axis: int
    epsilon: float
    nodes: list[ir.Node]
    result: ir.Value


def fuse_layer_norms(rewriter: Rewriter) -> int:
    return sum(_fuse(rewriter, norm, "LayerNormalization") for norm in _find(rewriter) if norm.centred)


def fuse_rms_norms(rewriter: Rewriter) -> int:
    """Where TensorRT lacks the operator the pieces stay. Pinned, they cost a small T5 6% on TensorRT 8.6."""
    norms = _find(rewriter) if rewriter.opset >= RMS_OPSET else ()
    return sum(_fuse(rewriter, norm, "RMSNormalization") for norm in norms if not norm.centred)


def _find(rewriter: Rewriter) -> Iterator[_Norm]:
    known = rewriter.known
    for mean in rewriter.nodes("ReduceMean"):
        axis, square = _first_axis(mean, known), made_by(mean.inputs[0], "Pow", "Mul")
        add = only_reader(mean.outputs[0], "Add")
        if axis is None or square is None or add is None or (squared := _squared(square)) is None:
            continue
        epsilon = next((number for number in map(scalar, add.inputs) if number is not None), None)
        if epsilon is None or squared.dtype != FLOAT or not (division := _division(add.outputs[0])):
            continue
        dividend, tail = division
        nodes = [*tail[::-1], add, mean, square]
        # Hand-written code often subtracts the mean twice: once to square, and once to divide.
        first, second = _centring(squared, axis, known), _centring(dividend, axis, known)
        if first and second and first[0] is second[0]:
            yield _Norm(first[0], True, axis, epsilon, [*nodes, *first[1], *second[1]], tail[-1].outputs[0])
        elif dividend is squared:
            yield _Norm(squared, False, axis, epsilon, nodes, tail[-1].outputs[0])


def _first_axis(mean: ir.Node, known: Analysis) -> int | None:
    """For a mean over the last axes that keeps them: the first of those, counted from the end."""
    axes, source = integers(mean, "axes", 1), mean.inputs[0]
    if not axes or source is None or not mean.attributes.get_int("keepdims", 1):
        return None
    from_the_end = sorted(axis - known.rank(source) if axis >= 0 else axis for axis in axes)
    return -len(axes) if from_the_end == [*range(-len(axes), 0)] else None


def _squared(node: ir.Node) -> ir.Value | None:
    is_square = scalar(node.inputs[1]) == 2 if node.op_type == "Pow" else node.inputs[0] is node.inputs[1]
    return node.inputs[0] if is_square else None


def _centring(value: ir.Value, axis: int, known: Analysis) -> tuple[ir.Value, list[ir.Node]] | None:
    """The tensor that a value is the centred form of, and the nodes that centre it."""
    if (sub := made_by(value, "Sub")) and (mean := made_by(sub.inputs[1], "ReduceMean")):
        source = sub.inputs[0]
        if source is not None and mean.inputs[0] is source and _first_axis(mean, known) == axis:
            return source, [sub, mean]
    return None


def _division(variance: ir.Value) -> tuple[ir.Value, list[ir.Node]] | None:
    """What is divided by the root of the variance, and the nodes that do it."""
    if (root := only_reader(variance, "Sqrt", "Pow")) is None:
        return None
    exponent, nodes = 0.5 if root.op_type == "Sqrt" else scalar(root.inputs[1]), [root]
    step = only_reader(root.outputs[0], "Reciprocal", "Div")
    if exponent == 0.5 and step and (step.op_type == "Reciprocal" or scalar(step.inputs[0]) == 1):
        exponent, nodes = -0.5, [root, step]
    factor = nodes[-1].outputs[0]
    last = only_reader(factor, "Div" if exponent == 0.5 else "Mul") if exponent in (0.5, -0.5) else None
    if last is None or (last.op_type == "Div" and last.inputs[1] is not factor):
        return None
    return next(other for own, other in either_order(last) if own is factor), [*nodes, last]


def _affine(value: ir.Value, op_type: str, axis: int, rewriter: Rewriter) -> tuple[ir.Node, Array] | None:
    """The node that follows with one constant for each normalized element, and that constant."""
    node = None if value.name in rewriter.kept else only_reader(value, op_type)
    array = next((array for array in map(constant, node.inputs) if array is not None), None) if node else None
    if node is None or array is None or array.ndim < -axis or array.size != np.prod(array.shape[axis:]):
        return None
    shape = rewriter.known.shape(value) or ()
    fits = shape[axis:] == array.shape[axis:] and array.ndim <= len(shape)
    return (node, array.reshape(array.shape[axis:])) if fits else None


def _fuse(rewriter: Rewriter, norm: _Norm, op_type: str) -> bool:
    shape = (rewriter.known.shape(norm.source) or ())[norm.axis :]
    if len(shape) != -norm.axis or not is_static(shape) or not rewriter.may_remove(norm.nodes, norm.result):
        return False
    nodes, result, weights = norm.nodes, norm.result, []
    for step, neutral in (("Mul", 1), ("Add", 0)) if norm.centred else (("Mul", 1),):
        if found := _affine(result, step, norm.axis, rewriter):
            nodes, result = [*nodes, found[0]], found[0].outputs[0]
        # TensorRT 8.6 needs both the scale and the bias.
        weights.append(found[1] if found else np.full(shape, neutral, np.float32))
    fused = rewriter.add(op_type, [norm.source, *weights], nodes, "norm", axis=norm.axis, epsilon=norm.epsilon)
    rewriter.replace(result, fused)
    return True
