"""The entries of small integer tensors, in which a model computes its sizes and its conditions."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.symbolic.algebra import Algebra, Size, product, tidy
from trtkit.graph.symbolic.operands import Operands, Shape, UnknownError
from trtkit.graph.symbolic.shapes import slices

_ELEMENTWISE: dict[str, Callable[..., Size]] = {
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


def result_entries(op: Operands, shape: Shape, dtype: ir.DataType) -> Array:
    """Return the entries of a node's only result, or raise UnknownError."""
    return np.array(_entries(op, shape, dtype), object).reshape(shape)


def _entries(op: Operands, shape: Shape, dtype: ir.DataType) -> Any:
    kind, attributes = op.node.op_type, op.node.attributes
    if kind in _ELEMENTWISE and not attributes.get_int("fmod", 0):
        return _each(op.algebra, _ELEMENTWISE[kind], *map(op.entries, op.given))
    if kind in _REDUCTIONS and set(shape) <= {1} and op.entries(0).size:
        return reduce(lambda a, b: tidy(_ELEMENTWISE[_REDUCTIONS[kind]](op.algebra, a, b)), op.entries(0).flat)
    match kind:
        case "Shape":
            return op.shape(0)[attributes.get_int("start") : attributes.get_int("end")]
        case "Size":
            return product(op.shape(0))
        case "Cast" if dtype == ir.DataType.BOOL:
            return _each(op.algebra, lambda algebra, a: 1 - algebra.equal(a, 0), op.entries(0))
        case "Cast" | "Flatten" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze":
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


def _each(algebra: Algebra, rule: Callable[..., Size], *operands: Array) -> list[Size]:
    return [tidy(rule(algebra, *sizes)) for sizes in np.broadcast(*operands)]
