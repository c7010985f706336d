"""Chains of copies that only reorder a sample's rows, as one Gather.

Swin rolls its feature map with four Slices and two Concats, and then cuts it into windows with a Transpose. Where each
row goes is found by moving the rows' numbers through the same nodes. The batch must stay outermost all the way, which
makes that hold for every batch size.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import constant_shape, fixed_cuts
from trtkit.graph.symbolic.algebra import Size, exact_quotient
from trtkit.graph.symbolic.analysis import Analysis, is_static
from trtkit.graph.symbolic.operands import Shape

MAX_ROWS = 1 << 20  # of a sample, whose numbers are stored: 16 times the tokens of Swin at 1024 x 1024
MIN_WIDTH = 16  # of a row, below which a Gather reads too little at a time


@dataclass(frozen=True)
class _Moved:
    """A tensor that holds `source`'s rows. `numbers` has its shape for one sample, with a whole row as one entry."""

    source: ir.Value
    count: int  # of the source's rows in a sample
    numbers: Array
    nodes: tuple[ir.Node, ...] = ()


def gather_moved_rows(rewriter: Rewriter) -> int:
    """Replace each chain of moves that has a Concat by one Gather."""
    known, moved = rewriter.known, dict[ir.Value | None, _Moved]()
    for node in rewriter.nodes("Concat", "Reshape", "Slice", "Transpose"):
        operands = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        parts = [moved.get(value) or _unmoved(value, known) for value in operands]
        if (result := _after(node, parts, known)) is not None:
            moved[node.outputs[0]] = result
    count = 0
    for value, found in reversed(moved.items()):
        assert value is not None
        goes_on = any(later.outputs[0] in moved for later in value.consumers())
        if not goes_on and _is_worth_it(found, value, rewriter):
            count += _rewrite(rewriter, value, found)
    return count


def _unmoved(value: ir.Value | None, known: Analysis) -> _Moved | None:
    shape = known.shape(value) or ()
    if value is None or known.is_fixed(value) or len(shape) < 3 or not is_static(shape[1:]) or shape[-1] < MIN_WIDTH:
        return None
    # The windows of a sample count as a factor of the first axis.
    first = shape[0] if isinstance(shape[0], int) else int(shape[0].as_coeff_Mul()[0])
    count = first * math.prod(shape[1:-1])
    return _Moved(value, count, np.arange(count).reshape(first, *shape[1:-1], 1)) if 0 < count <= MAX_ROWS else None


def _batch(found: _Moved, known: Analysis) -> Size:
    """Return the number of samples. A tensor whose sizes are all fixed counts as one."""
    first = (known.shape(found.source) or ())[0]
    return 1 if isinstance(first, int) else first.as_coeff_Mul()[1]


def _after(node: ir.Node, given: list[_Moved | None], known: Analysis) -> _Moved | None:
    """Return where the rows are after a node, or None if it cuts them up or moves the batch."""
    parts, shape = [part for part in given if part], known.shape(node.outputs[0])
    if len(parts) != len(given) or len({part.source for part in parts}) != 1 or not shape or len(shape) < 2:
        return None
    numbers, width = parts[0].numbers, known.size(parts[0].source, -1)
    sizes: Shape = exact_quotient(shape[0], _batch(parts[0], known)), *shape[1:-1], exact_quotient(shape[-1], width)
    if not is_static(sizes):
        return None
    last = numbers.ndim - 1
    if node.op_type == "Reshape":
        numbers = numbers.reshape(sizes)
    elif node.op_type == "Transpose" and (order := node.attributes.get_ints("perm", [1]))[0] == 0 and order[-1] == last:
        numbers = numbers.transpose(order)
    elif node.op_type == "Concat" and (axis := node.attributes["axis"].as_int() % numbers.ndim):
        numbers = np.concatenate([part.numbers for part in parts], axis)
    elif node.op_type == "Slice" and (cuts := fixed_cuts(node, known)) and not cuts.keys() & {0, last}:
        numbers = numbers[tuple(cuts.get(axis, slice(None)) for axis in range(last))]
    else:
        return None
    nodes = tuple(dict.fromkeys([*(each for part in parts for each in part.nodes), node]))
    return _Moved(parts[0].source, parts[0].count, numbers, nodes) if numbers.shape == sizes else None


def _is_worth_it(found: _Moved, result: ir.Value, rewriter: Rewriter) -> bool:
    """Whether the chain has a Concat, which TensorRT cannot fuse with the rest, and would go altogether."""
    if any(node.op_type.startswith("Conv") for node in result.consumers()):  # whose layouts a Gather does not have
        return False
    inner = [node for node in found.nodes if node.outputs[0] is not result]
    unread = all(later in found.nodes for node in inner for later in node.successors())
    copies = sum(node.op_type != "Reshape" for node in found.nodes)
    has_concat = any(node.op_type == "Concat" for node in found.nodes)
    return has_concat and copies > 2 and unread and rewriter.may_remove(inner)


def _rewrite(rewriter: Rewriter, result: ir.Value, found: _Moved) -> bool:
    known, nodes = rewriter.known, found.nodes[::-1]
    if (shape := constant_shape((), known.shape(result))) is None:
        return False
    by_sample = np.array([-1, found.count, known.size(found.source, -1)], np.int64)
    rows = rewriter.add("Reshape", [found.source, by_sample], nodes, "rows")
    gathered = rewriter.add("Gather", [rows, found.numbers.reshape(-1).astype(np.int64)], nodes, "moved", axis=1)
    rewriter.replace(result, rewriter.add("Reshape", [gathered, shape], nodes, "placed"))
    return True
