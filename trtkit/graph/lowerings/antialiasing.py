"""Lowers an antialiased Resize, which TensorRT lacks, to a matrix product along each axis whose size changes."""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, operand
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.ops import FLOAT

_MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "Div": np.divide, "Equal": np.equal, "Less": np.less, "Max": np.maximum,
    "Min": np.minimum, "Mul": np.multiply, "Range": np.arange, "Reshape": np.reshape, "Sub": np.subtract,
    "Where": np.where, "ReduceSum": lambda array, axes: array.sum(tuple(axes), keepdims=True),
}  # fmt: skip

Size = int | ir.Value


def is_antialiased(node: ir.Node) -> bool:
    return node.op_type == "Resize" and not node.domain and bool(node.attributes.get_int("antialias", 0))


def expand_antialiasing(op: Expansion, node: ir.Node) -> bool:
    source, attributes = node.inputs[0], node.attributes
    if attributes.get_string("mode", "nearest") == "nearest":
        del attributes["antialias"]  # which means nothing there
        return True
    shape = op.settled.shape(source, [])
    if shape is None or attributes.get_string("coordinate_transformation_mode", "half_pixel") not in _MODES:
        return False
    if (changes := _resized_axes(op, len(shape))) is None:
        return False
    result: Any = source if (weight := constant(source)) is None else weight
    letters, dtype = string.ascii_lowercase[: len(shape)], op.dtype.numpy()
    for axis, change in changes.items():
        matrix = _Filter(op, *change).matrix()
        if isinstance(matrix, np.ndarray) and isinstance(result, np.ndarray):
            result = np.moveaxis(np.tensordot(matrix, result, (1, axis)), 0, axis).astype(dtype, order="C")
        else:
            matrix = matrix.astype(dtype) if isinstance(matrix, np.ndarray) else op("Cast", matrix, to=op.dtype)
            # As a MatMul it would count as one of the model's layers, and be quantized.
            equation = f"{letters},z{letters[axis]}->{letters.replace(letters[axis], 'z')}"
            result = op("Einsum", result, matrix, equation=equation)
    return op.finish(op.tensor(result))


def _resized_axes(op: Expansion, rank: int) -> dict[int, tuple[Size, Size, float | None]] | None:
    """Return each axis that may be resized, with its size before and after, and the scale unless it is their ratio."""
    node, source, sizes = op.node, op.node.inputs[0], operand(op.node, 3)
    assert source is not None
    axes = [axis % rank for axis in node.attributes.get_ints("axes", range(rank))]
    scales = _scales(op, node, axes)
    if scales is None:
        return None
    found = {}
    for index, (axis, scale) in enumerate(zip(axes, scales, strict=True)):
        if scale == 1 or (scale is None and op.settled.same_size(source, axis, node.outputs[0], axis)):
            continue
        old, new = ((op.settled.shape(each, [axis]) or [-1] * rank)[axis] for each in (source, node.outputs[0]))
        before: Size = old if old >= 0 else op.size(source, axis)
        after: Size = new
        if new < 0 and scale is None:
            after = op("Gather", sizes, index)
        elif new < 0:
            after = op("Cast", op("Mul", op("Cast", before, to=FLOAT), np.float32(scale)), to=ir.DataType.INT64)
        found[axis] = before, after, scale
    return found


def _scales(op: Expansion, node: ir.Node, axes: list[int]) -> list[float | None] | None:
    """Return each axis's scale, which is None where the sizes tell it, or None for all if they may vary."""
    if operand(node, 3) is None:
        scales = op.settled.value(operand(node, 2))
        return None if scales is None else scales.tolist()
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [None] * len(axes)
    sizes, shape = op.settled.value(node.inputs[3]), op.settled.shape(node.inputs[0], axes)
    if sizes is None or shape is None or min(shape[axis] for axis in axes) <= 0:
        return None
    ratios = [size / shape[axis] for axis, size in zip(axes, sizes.tolist(), strict=True)]
    return [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)


class _Filter:
    """The resizing of one axis. What follows from fixed sizes is computed now, and the rest by nodes, in FP32."""

    def __init__(self, op: Expansion, before: Size, after: Size, scale: float | None) -> None:
        self._op, self._before, self._after, self._attributes = op, before, after, op.node.attributes
        self._scale = scale or self("Div", self._float(after), self._float(before))
        self._centres = self("Reshape", self._positions(), [-1, 1])

    def __call__(self, op_type: str, *operands: Any) -> Any:
        if not any(isinstance(each, ir.Value) for each in operands):
            return _IN_NUMPY[op_type](*operands)
        return self._op(op_type, *(each if isinstance(each, ir.Value) else _as_float32(each) for each in operands))

    def matrix(self) -> Any:
        """Return the weight that each old position has in each new one."""
        before, places = self._before, self("Range", 0, self._before, 1)
        weights = self._weights(places)
        if not self._attributes.get_int("exclude_outside", 0):  # the first and the last stand for those beyond them
            ratio = self("Div", before, self._after)
            reach = self("Add", self("Mul", ratio if isinstance(ratio, ir.Value) else int(ratio), 2), 5)
            beyond, last = self("Range", 1, reach, 1), self("Sub", before, 1)
            for end, outward in ((0, "Sub"), (last, "Add")):
                outside = self("ReduceSum", self._weights(self(outward, end, beyond)), [1])
                weights = self("Add", weights, self("Where", self("Equal", places, end), outside, 0.0))
        return self("Div", weights, self("ReduceSum", weights, [1]))

    def _float(self, integers: Any) -> Any:
        return self._op("Cast", integers, to=FLOAT) if isinstance(integers, ir.Value) else np.asarray(integers, float)

    def _positions(self) -> Any:
        """Return where each new position lies among the old ones."""
        mode = self._attributes.get_string("coordinate_transformation_mode", "half_pixel")
        index, before, after = map(self._float, (self("Range", 0, self._after, 1), self._before, self._after))
        if mode == "asymmetric":
            return self("Div", index, self._scale)
        if mode == "align_corners":
            return self("Div", self("Mul", index, self("Sub", before, 1.0)), self("Max", self("Sub", after, 1.0), 1.0))
        centres = self("Sub", self("Div", self("Add", index, 0.5), self._scale), 0.5)
        if mode == "half_pixel_symmetric":
            return self("Add", centres, self("Mul", self("Sub", before, self("Div", after, self._scale)), 0.5))
        if mode == "pytorch_half_pixel":  # which puts a single position at 0
            return self("Mul", centres, self("Min", self("Sub", after, 1.0), 1.0))
        return centres

    def _weights(self, places: Any) -> Any:
        """Return the filter's weights for these old positions. Shrinking widens the filter."""
        offsets = self("Sub", self._float(places), self._centres)
        distance = self("Mul", self("Abs", offsets), self("Min", self._scale, 1.0))
        if self._attributes.get_string("mode") != "cubic":
            return self("Max", self("Sub", 1.0, distance), 0.0)
        a, distance = self._attributes.get_float("cubic_coeff_a", -0.75), self("Min", distance, 2.0)
        near, far = self._cubic(distance, a + 2, -a - 3, 0.0, 1.0), self._cubic(distance, a, -5 * a, 8 * a, -4 * a)
        return self("Where", self("Less", distance, 1.0), near, far)

    def _cubic(self, x: Any, first: float, *rest: float) -> Any:
        total = first
        for coefficient in rest:
            total = self("Add", self("Mul", total, x), coefficient)
        return total


def _as_float32(numbers: Any) -> Any:
    array = np.asarray(numbers)
    return array.astype(np.float32) if array.dtype.kind == "f" else array
