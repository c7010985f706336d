"""Splitting a tensor into ordinary numbers and whole multiples of a mask's huge constant.

That split is the proof that a constant is a mask. It may be selected, moved, added up and multiplied by integers, as
exporters do with it. One that scales or bounds the data has no such split.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, upstream
from trtkit.graph.ops import FLOAT
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import either_order, made_by, scalar

# Half precision is trusted up to a quarter of its range, so no two of its scores lie further apart than this.
HUGE = 2**15
SWALLOWING = 1e9  # added to this in FP32, a score below 32 is lost
ENDLESS = 2**20  # the level of an infinity, beyond any sum of masks
INT32 = ir.DataType.INT32
# The operands whose elements these nodes pass on. None stands for all.
_MOVES: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "ReduceMax"), (0,)),
    **dict.fromkeys(("ReduceMin", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"), (0,)),
    **dict.fromkeys(("Concat", "Max", "Min"), None),
    **dict.fromkeys(("Pad", "ScatterND"), (0, 2)),
}
_CARRYING = {*_MOVES, "Add", "Cast", "Clip", "ConstantOfShape", "Div", "Mul", "Neg", "Sub", "Where"}
_KEEPING_FINITE = (_CARRYING - {"Div"}) | {"Abs", "LeakyRelu", "ReduceMean", "ReduceSum", "Relu", "Split"}
_FINITE = ("Conv", "DequantizeLinear", "Einsum", "Gemm", "LayerNormalization", "MatMul", "Range", "Sigmoid", "Tanh")


class NoMaskError(Exception):
    """A huge constant is used in a way that no mask is."""


@dataclass(frozen=True)
class Split:
    """A tensor as `rest + level * unit`, where `level` is INT32 and None stands for zeros.

    No level is further from zero than `reach`, which is infinite if the tensor may be.
    """

    rest: ir.Value | None = None
    level: ir.Value | None = None
    reach: float = 0


def _huge_values(node: ir.Node) -> Array:
    """Return the huge and infinite numbers among a node's constants."""
    arrays = [_fill(node), *map(constant, node.inputs)]
    found = [array[np.abs(array) >= HUGE] for array in arrays if array is not None and array.dtype == np.float32]
    return np.concatenate([np.zeros(0, np.float32), *found])


def _fill(node: ir.Node) -> Array | None:
    fill = node.attributes.get_tensor("value") if node.op_type == "ConstantOfShape" else None
    return None if fill is None else fill.numpy()


def _float_sources(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that compute a float tensor from the last layers, integers and conditions."""

    def carries(node: ir.Node) -> bool:
        return node.op_type in _CARRYING and node.outputs[0].dtype == FLOAT

    return [node for each in upstream([value], carries) if (node := each.producer()) and carries(node)]


def _has_mask(value: ir.Value) -> bool:
    if (array := constant(value)) is not None:
        return bool(np.any(np.abs(array) >= HUGE))
    return any(_huge_values(node).size for node in _float_sources(value))


def masked_nodes(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that carry a huge constant to a tensor."""
    return [node for node in _float_sources(value) if _has_mask(node.outputs[0])]


def mask_unit(value: ir.Value) -> float:
    """Return the size of the least huge, finite constant that goes into a tensor, or 0 if there is none."""
    sizes = [np.abs(array[np.isfinite(array)]) for array in map(_huge_values, _float_sources(value))]
    return min((float(each.min()) for each in sizes if each.size), default=0)


def is_finite(value: ir.Value, inputs: bool) -> bool:
    """Whether a tensor is finite wherever the model's layers are and, with `inputs`, wherever its inputs are."""
    seen, waiting = {value}, [value]
    while waiting:
        if (each := waiting.pop()).dtype is not None and not each.dtype.is_floating_point():
            continue
        node = each.producer()
        if (array := constant(each) if node is None else _fill(node)) is not None:
            if not np.isfinite(array).all():
                return False
        elif node is None:
            if not inputs:
                return False
        elif node.op_type in _KEEPING_FINITE or (node.op_type == "Div" and scalar(node.inputs[1])):
            waiting += (fresh := set(filter(None, node.inputs)) - seen)
            seen |= fresh
        elif node.op_type not in _FINITE:
            return False
    return True


class Splitter:
    """Adds the nodes that compute the parts. `unit` is the size of the mask's constant."""

    def __init__(self, rewriter: Rewriter, unit: float) -> None:
        self._rewriter, self._unit = rewriter, unit
        self._splits: dict[tuple[ir.Value, bool], Split] = {}

    def split(self, value: ir.Value | None, integers: bool = False) -> Split:
        """Split a tensor, or raise NoMaskError. With `integers`, all of it must be whole multiples of 1."""
        assert value is not None
        if (value, integers) not in self._splits:
            self._splits[value, integers] = self._split(value, integers)
        return self._splits[value, integers]

    def level(self, value: ir.Value | None, integers: bool = False) -> tuple[ir.Value, float]:
        """Return the level of a tensor that has no rest, in the tensor's shape, with its reach."""
        split = self.split(value, integers)
        if split.rest is not None or split.level is None:
            raise NoMaskError
        return split.level, split.reach

    def _split(self, value: ir.Value, integers: bool) -> Split:
        if not (integers or _has_mask(value)):
            with suppress(NoMaskError):
                if not (zeros := self.split(value, integers=True)).reach:
                    return zeros
            return Split(value)
        if (array := constant(value)) is not None:
            rest, level, reach = self._split_array(array, integers)
            name, add = f"{value.name}/level", self._rewriter.constant
            return Split(add(f"{value.name}/rest", rest) if rest.any() else None, add(name, level), reach)
        if (node := value.producer()) is None or node.domain:
            raise NoMaskError
        match node.op_type:
            case "ConstantOfShape":
                fill = _fill(node)
                _, level, reach = self._split_array(np.zeros(1, np.float32) if fill is None else fill, integers)
                return Split(None, self._add(node, node.inputs, value=ir.tensor(level)), reach)
            case "Cast":
                return self._cast(node, integers)
            case "Add" | "Sub":
                return self._sum(node, integers)
            case "Mul":
                return self._product(node, integers)
            case "Neg":
                negated, reach = self.level(node.inputs[0], integers)
                return Split(None, self._add(node, [negated]), reach)
            case "Where":
                return self._selection(node, integers)
            case "Max" if len(node.inputs) == 2 and (scalar(node.inputs[1]) or 0) <= -self._unit <= -SWALLOWING:
                return self._floored(node)
        if node.op_type not in _MOVES or node.attributes.get_string("reduction", "none") != "none":
            raise NoMaskError
        moved = [index for index in _MOVES[node.op_type] or range(len(node.inputs)) if index < len(node.inputs)]
        levels = {index: self.level(node.inputs[index], integers) for index in moved if node.inputs[index] is not None}
        operands = [levels[index][0] if index in levels else each for index, each in enumerate(node.inputs)]
        return Split(
            None, self._add(node, operands, "level", **node.attributes), max(reach for _, reach in levels.values())
        )

    def _split_array(self, array: Array, integers: bool) -> tuple[Array, Array, float]:
        rest = np.where(integers | (np.abs(array) >= HUGE), 0, array).astype(np.float32)
        levels = (array.astype(np.float64) - rest) / (1 if integers else self._unit)
        finite = levels[np.isfinite(levels)]
        if np.isnan(array).any() or np.any(finite != finite.round()) or np.any(np.abs(finite) >= HUGE):
            raise NoMaskError
        reach = float(np.abs(levels).max(initial=0))
        return rest, np.asarray(levels.clip(-ENDLESS, ENDLESS), np.int32), reach

    def _cast(self, node: ir.Node, integers: bool) -> Split:
        source = node.inputs[0]
        dtype = self._rewriter.known.dtype(source)
        if dtype == FLOAT:
            return self.split(source, integers)
        if dtype is None or not (dtype.is_integer() or dtype == ir.DataType.BOOL) or dtype == ir.DataType.UINT8:
            raise NoMaskError
        return Split(None, self._add(node, [source], to=INT32), 1 if dtype == ir.DataType.BOOL else ENDLESS)

    def _sum(self, node: ir.Node, integers: bool) -> Split:
        def combined(first: ir.Value | None, second: ir.Value | None, role: str) -> ir.Value | None:
            if first is not None and second is not None:
                return self._add(node, [first, second], role)
            negated = second is not None and node.op_type == "Sub"
            return self._rewriter.add("Neg", [second], [node], role) if negated else first or second

        a, b = (self.split(value, integers) for value in node.inputs)
        return Split(combined(a.rest, b.rest, "rest"), combined(a.level, b.level, "level"), a.reach + b.reach)

    def _product(self, node: ir.Node, integers: bool) -> Split:
        mask, factor = next((a, b) for a, b in either_order(node) if integers or _has_mask(a))
        (level, reach), (times, most) = self.level(mask, integers), self.level(factor, integers=True)
        if math.isinf(reach) or math.isinf(most):  # zero times infinity is NaN
            raise NoMaskError
        return Split(None, self._add(node, [level, times]), reach * most)

    def _selection(self, node: ir.Node, integers: bool) -> Split:
        condition, chosen, other = node.inputs
        test = made_by(condition, "Cast")
        # `x.masked_fill(x.bool(), huge)` leaves only the zeros of x, which has the condition's shape.
        is_cleared = test is not None and test.inputs[0] is other and not integers
        sides = [self.split(chosen, integers), Split() if is_cleared else self.split(other, integers)]
        level = self._add(node, [condition, *(side.level or np.int32(0) for side in sides)])
        rests, reach = [side.rest for side in sides if side.rest], max(side.reach for side in sides)
        fills = any(abs(scalar(each) or 0) >= SWALLOWING for each in (chosen, other))
        if not rests or (fills and self._unit >= SWALLOWING):  # the rest then counts only where the level is zero
            return Split(rests[0] if rests else None, level, reach)
        return Split(
            self._add(node, [condition, *(side.rest or np.float32(0) for side in sides)], "rest"), level, reach
        )

    def _floored(self, node: ir.Node) -> Split:
        """Split the Max by which a model keeps a sum of masks from overflowing."""
        scores, (floor, _) = self.split(node.inputs[0]), self.level(node.inputs[1])
        if scores.level is None:
            raise NoMaskError
        return Split(scores.rest, self._add(node, [scores.level, floor]), scores.reach)

    def _add(self, node: ir.Node, inputs: Sequence[Any], role: str = "level", **attributes: Any) -> ir.Value:
        return self._rewriter.add(node.op_type, inputs, [node], role, **attributes)
