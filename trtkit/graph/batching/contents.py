"""The contents of the small tensors with which a graph works out its shapes."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.batching.facts import USES_BATCH_SIZE, Fact, Step, Unproven
from trtkit.graph.batching.symbols import Size, has_batch, is_symbolic, product, quotient, tidy

MAX_ENTRIES = 64  # several times the pads of a tensor with TensorRT's most axes, which is 8

_REGROUPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_POLYNOMIAL: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_COMPARISONS = {
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_ON_NUMBERS: dict[str, Callable[..., Size]] = {
    **_POLYNOMIAL,
    **_COMPARISONS,
    "Abs": abs,
    "And": operator.and_,
    "Cast": lambda number: number,
    "Ceil": math.ceil,
    "Div": operator.truediv,
    "Equal": operator.eq,
    "Floor": math.floor,
    "Max": lambda *numbers: max(numbers),
    "Min": lambda *numbers: min(numbers),
    "Mod": operator.mod,
    "Not": operator.not_,
    "Or": operator.or_,
    "Where": lambda condition, first, second: first if condition else second,
}
_HOLD_SIZES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def is_small(shape: Sequence[Size]) -> bool:
    return not any(map(is_symbolic, shape)) and math.prod(shape) <= MAX_ENTRIES


def unknown_content(step: Step, value: ir.Value, shape: Sequence[int]) -> Array:
    """A new symbol for each entry of a tensor that does not depend on the batch."""
    whole = value.dtype is not None and not value.dtype.is_floating_point()
    return _array([step.symbols.new(-math.inf, whole=whole) for _ in range(math.prod(shape))], shape)


def contents_of(step: Step, results: Sequence[Fact]) -> list[Array] | None:
    """The content of each of a node's results, if they are small and follow from shapes and constants."""
    op, shape = step.node.op_type, results[0].shape
    if op == "Shape":
        return [_array(step.data.shape[step.attribute("start") : step.attribute("end")], shape)]
    if op == "Size":
        return [_array([product(step.data.shape)], ())]
    arrays = [each.content for each in step.operands.values() if each.content is not None]
    if len(arrays) < len(step.operands) or not all(each.axis is None and is_small(each.shape) for each in results):
        return None
    if op in _ON_NUMBERS:
        return [np.asarray(np.frompyfunc(partial(_entry, step), len(arrays), 1)(*arrays), object)]
    if op == "Concat":
        return [np.concatenate(arrays, step.axis(0))]
    if op in _REGROUPING:
        return [arrays[0].reshape(shape)]
    if op == "ReduceProd" and math.prod(shape) == 1:
        return [_array([product(arrays[0].flat)], shape)]
    if op == "ConstantOfShape":
        fill = step.attribute("value")
        return [np.full(shape, 0 if fill is None else fill.numpy().item(), object)]
    return None if any(is_symbolic(entry) for array in arrays[1:] for entry in array.flat) else _moved(step, results)


def _moved(step: Step, results: Sequence[Fact]) -> list[Array] | None:
    """The results of an operator that only picks entries of its first operand, by constants."""
    op, data = step.node.op_type, step.data.content
    assert data is not None
    if op == "Gather":
        return [_array(data.take(step.sizes(1), step.axis(0)).flat, results[0].shape)]
    if op == "Slice":
        cuts = {axis: slice(*cut) for axis, *cut in step.slices()}
        return [data[tuple(cuts.get(axis, slice(None)) for axis in range(data.ndim))]]
    if op == "Split":
        return np.split(data, np.cumsum([each.shape[step.axis(0)] for each in results[:-1]], dtype=int), step.axis(0))
    if op == "Transpose":
        return [data.transpose(step.attribute("perm"))]
    return [np.broadcast_to(data, results[0].shape)] if op == "Expand" else None


def _array(entries: Iterable[Size], shape: Sequence[int]) -> Array:
    return np.fromiter(entries, object).reshape(shape)


def _entry(step: Step, *operands: Size) -> Size:
    """One entry of an elementwise result, or a symbol that stands for it."""
    op, dtype = step.node.op_type, step.node.outputs[0].dtype
    if any(map(is_symbolic, operands)):
        found = _symbolic_entry(step, *operands)
    elif dtype is None or (op in ("Div", "Mod") and (operands[1] == 0 or min(operands) < 0)):
        found = None
    else:
        with np.errstate(all="ignore"):
            found = np.array(_ON_NUMBERS[op](*operands)).astype(dtype.numpy()).item()
    if found is not None:
        return found
    if has_batch(operands):
        raise Unproven(USES_BATCH_SIZE)
    natural = op in ("Div", "Mod", "Min", "Max") and all(step.symbols.at_most(0, each) for each in operands)
    whole = dtype is not None and not dtype.is_floating_point()
    return step.symbols.new(0 if natural else -math.inf, key=(op, dtype, step.attribute("fmod"), operands), whole=whole)


def _symbolic_entry(step: Step, *operands: Size) -> Size | None:
    op, at_most = step.node.op_type, step.symbols.at_most
    if op == "Where":
        return None if is_symbolic(operands[0]) else _ON_NUMBERS[op](*operands)
    if not all(each.is_integer if is_symbolic(each) else each % 1 == 0 for each in operands):
        return None
    first, *others = whole = [each if is_symbolic(each) else int(each) for each in operands]
    if op == "Equal" or op in _COMPARISONS:
        low, high = step.symbols.bounds(tidy(first - others[0]))
        answers = {_ON_NUMBERS[op](difference, 0) for difference in (low, high, min(max(0, low), high))}
        return answers.pop() if len(answers) == 1 else None
    if step.node.outputs[0].dtype not in _HOLD_SIZES:
        return None
    if op in _POLYNOMIAL:
        return tidy(_POLYNOMIAL[op](*whole))
    if op == "Div":
        return quotient(*whole)
    if op == "Min":
        return next((each for each in whole if all(at_most(each, other) for other in whole)), None)
    if op == "Max":
        return next((each for each in whole if all(at_most(other, each) for other in whole)), None)
    return first if op in ("Cast", "Ceil", "Floor") or (op == "Abs" and at_most(0, first)) else None
