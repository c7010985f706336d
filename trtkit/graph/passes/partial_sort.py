"""A full sort of which only a few results are used, as a TopK of those few. TensorRT's TopK has a largest K."""

import onnx_ir as ir

from trtkit.graph.edit import constant, operand
from trtkit.graph.passes.expansion import Expansion
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.sizes import Settled

MAX_K = 3840
_END = 2**31 - 1  # TensorRT 8.6 has no wider integers


def is_long_sort(node: ir.Node) -> bool:
    if node.op_type != "TopK" or node.domain:
        return False
    count = constant(operand(node, 1))
    return count is None or count.item() > MAX_K


def shorten_sort(rewriter: Rewriter, node: ir.Node, settled: Settled) -> bool:
    source, given = node.inputs
    if (shape := settled.shape(source, [])) is None or not node.attributes.get_int("sorted", 1):
        return False
    axis, largest = node.attributes.get_int("axis", -1) % len(shape), node.attributes.get_int("largest", 1)
    reaches = [reach for value in node.outputs for reach in _reaches(value, axis, settled)]
    if not reaches or not (all(0 < each <= MAX_K for each in reaches) or all(-MAX_K <= each < 0 for each in reaches)):
        return False
    few, count = max(map(abs, reaches)), settled.value(given)
    if count is not None and count.item() <= MAX_K:
        return False
    # The last of a ranking are the first of the opposite one only if it ranks everything.
    if reaches[0] < 0 and (count is None or count.item() != (settled.shape(source, [axis]) or shape)[axis]):
        return False
    op = Expansion(rewriter, node)
    wanted = op("Min", given, [few]) if count is None else [few]
    results = op.several("TopK", [source, wanted], 2, axis=axis, largest=largest if reaches[0] > 0 else 1 - largest)
    if reaches[0] < 0:
        results = [op("Slice", each, [-1], [-_END], [axis], [-1]) for each in results]
    return op.finish(*results)


def _reaches(value: ir.Value, axis: int, settled: Settled) -> list[int]:
    """For each reader, how many entries it needs from the start or, as a negative number, from the end. 0 is all."""
    shape = settled.shape(value, [])
    if value.is_graph_output() or shape is None:
        return [0]
    found = []
    for node, index in value.uses():
        op_type, along = node.op_type, node.attributes.get_int("axis", 0)
        table = settled.shape(node.inputs[0], []) if index == 1 else None
        if op_type in ("Cast", "Identity") or (op_type == "GatherElements" and index == 1):
            found += _reaches(node.outputs[0], axis, settled)
        elif op_type == "Gather" and table:
            found += _reaches(node.outputs[0], along % len(table) + axis, settled)
        elif op_type == "Gather" and index == 0 and along % len(shape) != axis:
            gained = len(settled.shape(node.outputs[0], []) or shape) - len(shape)
            found += _reaches(node.outputs[0], axis + gained * (along % len(shape) < axis), settled)
        elif op_type == "Gather" and index == 0 and (picks := settled.value(node.inputs[1])) is not None and picks.size:
            found.append(int(picks.max()) + 1 if picks.min() >= 0 else int(picks.min()) if picks.max() < 0 else 0)
        elif op_type == "Slice" and index == 0:
            found += _slice_reaches(node, axis, len(shape), settled)
        else:
            found.append(0)
    return found


def _slice_reaches(node: ir.Node, axis: int, rank: int, settled: Settled) -> list[int]:
    given = [operand(node, index) for index in range(1, 5)]
    arrays = list(map(settled.value, given))
    if any(value is not None and array is None for value, array in zip(given, arrays, strict=True)):
        return [0]
    lists: list[list[int]] = [[] if array is None else array.tolist() for array in arrays]
    starts, ends, axes, steps = lists
    axes = [each % rank for each in axes or range(len(starts))]
    if axis not in axes:
        return _reaches(node.outputs[0], axis, settled)
    start, end, step = (each[axes.index(axis)] for each in (starts, ends, steps or [1] * len(axes)))
    if step < 0:
        if start == -1 and end <= -_END and step == -1:  # a flip
            return [-reach for reach in _reaches(node.outputs[0], axis, settled)]
        return [end + 1 if start < 0 and end < 0 else 0]
    if start == 0 and end >= _END and step == 1:
        return _reaches(node.outputs[0], axis, settled)
    return [end if start >= 0 and end > 0 else start if start < 0 and (end < 0 or end >= _END) else 0]
