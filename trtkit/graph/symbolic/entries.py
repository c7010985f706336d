"""The entries of the small tensors in which a model computes its sizes and its conditions.

Exporters also send sizes through floats. Such an entry is followed while it stays a whole number that FP32 holds
exactly. Any other is a Python float or a symbol that is not whole, with which nothing is computed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.symbolic.algebra import Algebra, Size, exact_quotient, is_whole, product, tidy
from trtkit.graph.symbolic.operands import Operands, Shape, UnknownError
from trtkit.graph.symbolic.shapes import slices

EXACT = 2**24  # FP32 holds every whole number up to this one

_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    **dict.fromkeys(("Cast", "Ceil", "Floor", "Round"), lambda _, a: a),
    "Abs": lambda algebra, a: algebra.maximum(a, tidy(-a)),
    "Add": lambda _, a, b: a + b,
    "And": Algebra.minimum,
    "Div": Algebra.divide,
    "Equal": Algebra.equal,
    "Greater": lambda algebra, a, b: algebra.less(b, a),
    "GreaterOrEqual": lambda algebra, a, b: 1 - algebra.less(a, b),
    "Less": Algebra.less,
    "LessOrEqual": lambda algebra, a, b: 1 - algebra.less(b, a),
    "Max": lambda algebra, *sizes: reduce(algebra.maximum, sizes),
    "Min": lambda algebra, *sizes: reduce(algebra.minimum, sizes),
    "Mod": Algebra.remainder,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Not": lambda _, a: 1 - a,
    "Or": Algebra.maximum,
    "Sub": lambda _, a, b: a - b,
    "Where": Algebra.where,
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def stored_entries(array: Array) -> list[Size]:
    """Return the entries of a tensor whose content is known."""
    if array.dtype.kind != "f":
        return list(map(int, array.flat))
    return [int(each) if each.is_integer() and abs(each) <= EXACT else each for each in map(float, array.flat)]


def result_entries(op: Operands, shapes: Sequence[Shape], dtype: ir.DataType) -> list[Array]:
    """Return the entries of each of a node's results, or raise UnknownError."""
    if op.node.op_type == "Split":
        axis = op.node.attributes.get_int("axis", 0)
        return np.split(op.entries(0), np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int), axis)
    [shape] = shapes
    return [np.array(_entries(op, shape, dtype), object).reshape(shape)]


def _entries(op: Operands, shape: Shape, dtype: ir.DataType) -> Any:
    kind, attributes = op.node.op_type, op.node.attributes
    if kind in _ELEMENTWISE and not attributes.get_int("fmod", 0):
        return [_entry(op, kind, dtype, *sizes) for sizes in np.broadcast(*map(op.entries, op.given))]
    if kind in _REDUCTIONS and set(shape) <= {1} and op.entries(0).size:
        return reduce(partial(_entry, op, _REDUCTIONS[kind], dtype), op.entries(0).flat)
    match kind:
        case "Shape":
            return op.shape(0)[attributes.get_int("start") : attributes.get_int("end")]
        case "Size":
            return product(op.shape(0))
        case "Flatten" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze":
            return op.entries(0)
        case "Concat":
            return np.concatenate(list(map(op.entries, op.given)), attributes["axis"].as_int())
        case "Expand":
            return np.broadcast_to(op.entries(0), shape)
        case "Gather":
            return op.entries(0).take(op.value(1), attributes.get_int("axis", 0))
        case "Transpose":
            return op.entries(0).transpose(attributes.get_ints("perm"))
        case "Slice" if all(isinstance(each, int) for cut in slices(op).values() for each in cut):
            return op.entries(0)[tuple(slice(*slices(op).get(axis, [None])) for axis in range(len(shape)))]
    raise UnknownError


def _entry(op: Operands, kind: str, dtype: ir.DataType, *sizes: Size) -> Size:
    """Return one entry of an elementwise result, or a symbol that stands for it."""
    algebra, is_float, is_truth = op.algebra, dtype.is_floating_point(), dtype == ir.DataType.BOOL
    if all(map(is_whole, sizes)):
        if kind == "Cast" and is_truth:
            return tidy(1 - algebra.equal(sizes[0], 0))
        result = exact_quotient(*sizes) if kind == "Div" and is_float else tidy(_ELEMENTWISE[kind](algebra, *sizes))
        if not is_float or (result is not None and max(map(abs, algebra.bounds(result))) <= EXACT):
            return result
    low, high = (0, 1) if is_truth else (-math.inf, math.inf)
    return algebra.variable(low, high, sizes, whole=not is_float)
