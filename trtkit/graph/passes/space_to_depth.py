"""Every other row and column, sliced out and stacked as channels, as one Transpose.

This is the Focus layer of YOLOX and of early YOLOv5, which torch exports as eight Slices and a Concat.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import fixed_cuts, made_by
from trtkit.graph.symbolic.analysis import Analysis


class _Lattice(NamedTuple):
    """The `rows` and `columns` of `source` that `slices` leave."""

    source: ir.Value | None
    slices: list[ir.Node]
    rows: range
    columns: range


def stack_by_transpose(rewriter: Rewriter) -> int:
    return sum(
        _rewrite(rewriter, concat)
        for concat in rewriter.nodes("Concat")
        if concat.attributes.get_int("axis") in (1, -3) and len(concat.inputs) > 1
    )


def _rewrite(rewriter: Rewriter, concat: ir.Node) -> bool:
    parts = [_lattice(value, rewriter.known) for value in concat.inputs]
    source, tall, wide = parts[0].source, parts[0].rows.step, parts[0].columns.step
    channels, height, width = (rewriter.known.size(source, axis) for axis in (1, 2, 3))
    if not (channels and height and width) or height % tall or width % wide or len(parts) != tall * wide:
        return False
    slices = list(dict.fromkeys(node for part in parts for node in part.slices))
    if any(part.source is not source for part in parts) or not _serve_only(rewriter, slices, concat):
        return False
    rows = [range(first, height, tall) for first in range(tall)]
    columns = [range(first, width, wide) for first in range(wide)]
    # By the order of the parts, the axes of batch x channels x rows x tall x columns x wide.
    orders = {
        tuple((row, column) for row in rows for column in columns): [0, 3, 5, 1, 2, 4],
        tuple((row, column) for column in columns for row in rows): [0, 5, 3, 1, 2, 4],
    }
    if (order := orders.get(tuple((part.rows, part.columns) for part in parts))) is None:
        return False
    replaced, down, across = [concat, *slices], height // tall, width // wide
    grid = rewriter.add(
        "Reshape", [source, np.array([0, channels, down, tall, across, wide], np.int64)], replaced, "grid"
    )
    moved = rewriter.add("Transpose", [grid], replaced, "by_offset", perm=order)
    shape = np.array([0, len(parts) * channels, down, across], np.int64)
    rewriter.replace(concat.outputs[0], rewriter.add("Reshape", [moved, shape], replaced, "stacked"))
    return True


def _lattice(value: ir.Value | None, known: Analysis) -> _Lattice:
    """It has no rows or no columns where their number is not fixed."""
    if (node := made_by(value, "Slice")) is None or not (cuts := fixed_cuts(node, known)) or cuts.keys() - {2, 3}:
        is_map = known.rank(value) == 4
        height, width = (known.size(value, axis) or 0 for axis in (2, 3))
        return _Lattice(value if is_map else None, [], range(height), range(width))
    source, slices, rows, columns = _lattice(node.inputs[0], known)
    return _Lattice(source, [*slices, node], rows[cuts.get(2, slice(None))], columns[cuts.get(3, slice(None))])


def _serve_only(rewriter: Rewriter, slices: list[ir.Node], concat: ir.Node) -> bool:
    """A slice that anything else needs would stay, and the Transpose would only add to it."""
    inside = all(later is concat or later in slices for node in slices for later in node.successors())
    return inside and rewriter.may_remove(slices)
