"""Matching the rows that a TopK picks without regard to their order, which the slightest error changes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.graph.edit import constant, operand
from trtkit.graph.layers import before_layers

AT_THE_CUT = 10  # the last of this many parts of the rows may lose their places to candidates that nearly tied
OTHER_ROW = 10  # times the median distance of matched rows; rounding alone does not move one row so much further
FEWEST_ROWS = 8  # fewer results in the middle of a model are its experts or neighbours, and no rows of an output
MOST_ROWS = 8192  # every pair of rows is compared, which for more takes over half a gigabyte


@dataclass(frozen=True)
class RowOrder:
    """The tensors whose rows are in the order of a TopK. Each of the `groups` has its K, and those that share it."""

    groups: Sequence[tuple[int, Sequence[str]]] = field(default=())

    @classmethod
    def of(cls, model: ir.Model | None, names: Iterable[str]) -> "RowOrder":
        """Find which of these tensors have kept the axis of a TopK's K results, all the way from the last such node."""
        if model is None or not any(node.op_type == "TopK" for node in model.graph):
            return cls()
        body, behind = before_layers(model), dict[ir.Value, tuple[int, int]]()
        for place, node in enumerate(model.graph):
            if node.op_type == "TopK" and (FEWEST_ROWS if node in body else 2) <= (rows := _k_of(node)) <= MOST_ROWS:
                behind |= dict.fromkeys(node.outputs, (place, rows))
            elif node.op_type not in ("Shape", "Size"):
                for source in sorted((each for each in node.inputs if each in behind), key=behind.__getitem__):
                    kept = (value for value in node.outputs if _keeps_rows(node, source, value, behind[source][1]))
                    behind |= dict.fromkeys(kept, behind[source])
        wanted, groups = set(names), defaultdict(list)
        for value, choice in behind.items():
            if value.name in wanted:
                groups[choice].append(value.name)
        return cls([(rows, found) for (_, rows), found in groups.items()])

    def matched(self, got: Arrays, want: Arrays) -> Arrays:
        """Return the outputs with their rows in the reference's order. A near tie at the cut counts as equal."""
        result = dict(got)
        for rows, names in self.groups:
            fitting = [name for name in names if name in got and got[name].shape == want[name].shape and got[name].size]
            result |= {name: got[name].copy() for name in fitting}
            ours, theirs = (_tables({name: each[name] for name in fitting}, rows) for each in (result, want))
            if len({len(table) for table in ours}) != 1:
                continue
            for first, second in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
                order, replaced = _match(first, second)
                for table, reference in zip(first, second, strict=True):
                    table[...] = table[order]
                    table[replaced] = reference[replaced]
        return result


def _k_of(node: ir.Node) -> int:
    if (count := constant(operand(node, 1))) is not None:
        return int(count.item())
    shape = node.outputs[0].shape
    size = None if shape is None else shape[node.attributes.get_int("axis", -1)]
    return size if isinstance(size, int) else 0


def _keeps_rows(node: ir.Node, source: ir.Value, value: ir.Value, rows: int) -> bool:
    if value.shape is None or value.shape == source.shape or rows in value.shape:
        return True
    if node.op_type in ("Flatten", "Reshape") and len(value.shape) == 2:  # the rows, one after another
        return source.shape is None or rows in source.shape[:2]
    return any(not isinstance(size, int) for size in value.shape[1:])


def _tables(arrays: Mapping[str, Array], rows: int) -> list[Array]:
    """Return a view of each array that has the rows, with the samples first and the rows second."""
    tables = []
    for array in arrays.values():
        if rows in array.shape[1:]:
            tables.append(np.moveaxis(array, array.shape.index(rows, 1), 1))
        elif array.ndim == 2 and len(array) != rows and array.shape[1] % rows == 0:
            tables.append(array.reshape(len(array), rows, -1))
        elif array.ndim and len(array) == rows:
            tables.append(array[np.newaxis])
    return tables


def _match(got: Sequence[Array], want: Sequence[Array]) -> tuple[Array, Array]:
    """Return the model's row for each of the reference's, nearest pairs first, and where the cut fell otherwise."""
    rows = len(want[0])
    ours, theirs = (
        np.nan_to_num(np.hstack([table.reshape(rows, -1).astype(np.float64) for table in each]), posinf=0, neginf=0)
        for each in (got, want)
    )
    # Each column counts alike within its output, and each output alike, so that many scores do not outweigh a box.
    widths = [table[0].size for table in want]
    middle, spread = theirs.mean(0), theirs.std(0) * np.sqrt(np.repeat(widths, widths))
    ours, theirs = ((each - middle) / np.where(spread > 0, spread, math.inf) for each in (ours, theirs))
    places = np.arange(rows)
    cost = np.square(theirs).sum(1)[:, np.newaxis] + np.square(ours).sum(1) - 2 * theirs @ ours.T
    cost += 1e-10 * np.abs(places[:, np.newaxis] - places)  # equal rows keep their places
    order, left, free = places.copy(), places, places
    while len(left):
        nearest = cost.argmin(1)
        mutual = cost.argmin(0)[nearest] == np.arange(len(left))
        order[left[mutual]] = free[nearest[mutual]]
        untaken = ~np.isin(np.arange(len(free)), nearest[mutual])
        cost, left, free = cost[~mutual][:, untaken], left[~mutual], free[untaken]
    distances = np.linalg.norm(ours[order] - theirs, axis=1)
    usual = np.median(distances)
    finite = np.all([np.isfinite(table[order].reshape(rows, -1)).all(1) for table in got], 0)
    at_cut = np.minimum(places, order) >= rows - rows // AT_THE_CUT
    return order, at_cut & finite & (distances > OTHER_ROW * usual) & (usual > 0)
