"""Lowers a full sort of which few results are used to a TopK of those few, since TensorRT's TopK has a largest K."""

import math

import onnx_ir as ir

from trtkit.graph.edit import constant, is_used, operand
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.settled import Settled

MAX_K = 3840  # the largest K that TensorRT's TopK takes
_END = 2**31 - 1  # TensorRT 8.6 has no wider integers
_PICKING = {"Cast", "Gather", "GatherElements", "Identity", "Slice"}  # these take a ranking of any length
_RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_BROADCASTING = {
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Div", "Equal", "Exp", "Floor", "Greater", "GreaterOrEqual",
    "Identity", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Relu", "Sigmoid",
    "Sqrt", "Sub", "Tanh", "Where",
}  # fmt: skip


def is_long_sort(node: ir.Node) -> bool:
    if node.op_type != "TopK" or node.domain:
        return False
    count = constant(operand(node, 1))
    return count is None or count.item() > MAX_K


def shorten_sort(op: Expansion, node: ir.Node) -> bool:
    (source, given), settled = node.inputs, op.settled
    if (shape := settled.shape(source, [])) is None or not node.attributes.get_int("sorted", 1):
        return False
    axis, largest = node.attributes.get_int("axis", -1) % len(shape), node.attributes.get_int("largest", 1)
    readers = _Readers(settled)
    reaches = [reach for value in node.outputs for reach in readers.reaches(value, axis)]
    if not reaches or not (all(0 < each <= MAX_K for each in reaches) or all(-MAX_K <= each < 0 for each in reaches)):
        return False
    few, count = max(map(abs, reaches)), settled.value(given)
    if count is not None and count.item() <= MAX_K:
        return False
    # The last of a ranking are the first of the opposite one only if it ranks everything.
    if reaches[0] < 0 and (count is None or count.item() != (settled.shape(source, [axis]) or shape)[axis]):
        return False
    wanted = op("Min", given, [few]) if count is None else [few]
    results = op.several("TopK", [source, wanted], 2, axis=axis, largest=largest if reaches[0] > 0 else 1 - largest)
    if readers.op_types - _PICKING:
        # Those nodes may rely on the length, so the last entry is repeated where nothing will read it.
        length = op("Gather", given, 0)
        places = op("Range", 0, length, 1) if reaches[0] > 0 else op("Range", op("Sub", length, 1), -1, -1)
        results = [op("Gather", each, op("Min", places, few - 1), axis=axis) for each in results]
    elif reaches[0] < 0:
        results = [op("Slice", each, [-1], [-_END], [axis], [-1]) for each in results]
    return op.finish(*results)


class _Readers:
    """Follows a ranking to the nodes that take a part of it. `op_types` has those that were met."""

    def __init__(self, settled: Settled) -> None:
        self._settled, self.op_types = settled, set[str]()

    def reaches(self, value: ir.Value, axis: int) -> list[int]:
        """Return how many entries each reader needs from the start or, if negative, from the end. 0 is all."""
        if value.is_graph_output() or not (rank := self._rank(value)):
            return [0]
        self.op_types.update(node.op_type for node in value.consumers())
        return [reach for node, index in value.uses() for reach in self._through(node, index, axis, rank)]

    def _rank(self, value: ir.Value | None) -> int:
        return len(self._settled.shape(value, []) or ())

    def _through(self, node: ir.Node, index: int, axis: int, rank: int) -> list[int]:
        op_type, result, along = node.op_type, node.outputs[0], node.attributes.get_int("axis", 0)
        if op_type == "Shape":
            return []
        if op_type in _BROADCASTING or (op_type, index) in (("Expand", 0), ("GatherElements", 1)):
            return self.reaches(result, axis + self._rank(result) - rank)
        if op_type == "Gather" and index == 1 and (table := self._rank(node.inputs[0])):
            return self.reaches(result, along % table + axis)
        if index:
            return [0]
        if op_type == "Transpose":
            return self.reaches(result, list(node.attributes.get_ints("perm", range(rank)[::-1])).index(axis))
        if op_type in _RESHAPING and (moved := self._reshaped_axis(node, axis, rank)) is not None:
            return self.reaches(result, moved)
        if op_type in ("Gather", "Split") and along % rank != axis:
            moved = axis + (self._rank(result) - rank) * (along % rank < axis)
            return [reach for each in node.outputs for reach in self.reaches(each, moved)]
        if op_type == "Gather" and (picks := self._settled.value(node.inputs[1])) is not None and picks.size:
            return [int(picks.max()) + 1 if picks.min() >= 0 else int(picks.min()) if picks.max() < 0 else 0]
        if op_type == "Split" and (sizes := self._settled.value(operand(node, 1))) is not None:
            return [end for index, end in enumerate(sizes.cumsum().tolist()) if is_used(node, index)]
        return self._sliced(node, axis, rank) if op_type == "Slice" else [0]

    def _reshaped_axis(self, node: ir.Node, axis: int, rank: int) -> int | None:
        """Return where the axis goes if it stays whole: with the same size, and as many elements behind it."""
        before, after = (self._settled.shape(value) or () for value in (node.inputs[0], node.outputs[0]))
        if len(before) != rank or (before[axis] < 0 and node.op_type not in ("Squeeze", "Unsqueeze")):
            return None
        for moved in reversed(range(len(after))):
            if after[moved] == before[axis] and math.prod(after[moved + 1 :]) == math.prod(before[axis + 1 :]):
                return moved if -1 not in (*before[axis + 1 :], *after[moved + 1 :]) else None
        return None

    def _sliced(self, node: ir.Node, axis: int, rank: int) -> list[int]:
        given = [operand(node, index) for index in range(1, 5)]
        arrays = list(map(self._settled.value, given))
        if any(value is not None and array is None for value, array in zip(given, arrays, strict=True)):
            return [0]
        lists: list[list[int]] = [[] if array is None else array.tolist() for array in arrays]
        starts, ends, axes, steps = lists
        axes = [each % rank for each in axes or range(len(starts))]
        if axis not in axes:
            return self.reaches(node.outputs[0], axis)
        start, end, step = (each[axes.index(axis)] for each in (starts, ends, steps or [1] * len(axes)))
        if step < 0:
            if start == -1 and end <= -_END and step == -1:  # a flip
                return [-reach for reach in self.reaches(node.outputs[0], axis)]
            return [end + 1 if start < 0 and end < 0 else 0]
        if start == 0 and end >= _END and step == 1:
            return self.reaches(node.outputs[0], axis)
        return [end if start >= 0 and end > 0 else start if start < 0 and (end < 0 or end >= _END) else 0]
