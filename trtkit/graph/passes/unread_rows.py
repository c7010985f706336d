"""Leaving out the rows that no output reads, such as every token but the first after a classifier's last attention.

A Gather or a Slice of the first or last few entries of an axis moves back through each node that treats those entries
apart. Such a cut is right for an operand that is broadcast too, so it needs no proof that two sizes are equal.

Attention stays whole. TensorRT 8.6 can fail to build it with a single query.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import operand
from trtkit.graph.ops import ELEMENTWISE, QDQ
from trtkit.graph.passes.rewriter import Operand, Rewriter
from trtkit.graph.patterns import constant_shape, fixed_cuts, integers, made_by
from trtkit.graph.symbolic.algebra import product
from trtkit.graph.symbolic.analysis import Analysis
from trtkit.graph.symbolic.operands import Shape
from trtkit.graph.symbolic.shapes import END

MAX_SHARE = 0.5  # of an axis that is read, beyond which the copies would cost what the layers save


@dataclass(frozen=True)
class Cut:
    """The first `count` entries of an axis or, if that is negative, the last. The axis is counted from the end."""

    axis: int
    count: int

    def of(self, shape: Shape, known: Analysis) -> Shape:
        sizes = list(shape)
        sizes[self.axis] = known.algebra.minimum(sizes[self.axis], abs(self.count))
        return tuple(sizes)


Cuts = dict[int, Cut]
"""What a node reads of its operands, by their position. It reads the whole of any other."""
Planned = dict[ir.Node, tuple[Cut, Cuts]]
"""The nodes of whose results only a cut is read, each with that and with what it then reads."""


def skip_unread_rows(rewriter: Rewriter) -> int:
    """Compute only the rows that are read, and count the matrix products that shrink."""
    planned = _around_products(_plan(rewriter))
    ends = {node: found for node in rewriter.nodes("Gather", "Slice") if (found := _selection(node, rewriter.known))}
    cutter = _Cutter(rewriter, planned)
    for node in reversed(planned):
        cutter.redo(node)
    for node, (_, indices) in ends.items():
        if node.inputs[0] in cutter.results:
            node.replace_input_with(0, cutter.results[node.inputs[0]][1])
            if indices is not None:
                node.replace_input_with(1, rewriter.constant(f"{node.name}/indices", indices))
    return sum(node.op_type == "MatMul" for node in planned)


def _plan(rewriter: Rewriter) -> Planned:
    """Follow the cuts back from the outputs, so that the last node comes first."""
    known, planned = rewriter.known, Planned()

    def read_by(node: ir.Node, position: int) -> Cut | None:
        if node in planned:
            return planned[node][1].get(position)
        selection = _selection(node, known) if position == 0 and node.graph is rewriter.model.graph else None
        return selection[0] if selection else None

    for node in reversed(rewriter.model.graph):
        wanted = [read_by(*use) for value in node.outputs for use in value.uses()]
        found = [cut for cut in wanted if cut]
        if len(found) == len(wanted) and len({(cut.axis, cut.count > 0) for cut in found}) == 1:
            cut = max(found, key=lambda cut: abs(cut.count))
            is_free = not node.domain and rewriter.may_remove([node]) and not known.is_fixed(node.outputs[0])
            if is_free and (reads := _reads(node, cut, known)):
                planned[node] = cut, reads
    return planned


def _around_products(planned: Planned) -> Planned:
    """Keep the nodes that are connected to a matrix product. Elsewhere a cut would only move a copy."""
    waiting = [node for node in planned if node.op_type == "MatMul"]
    reached = set(waiting)
    while waiting:
        node = waiting.pop()
        waiting += (fresh := (planned.keys() & {*node.predecessors(), *node.successors()}) - reached)
        reached |= fresh
    # The layout that follows attention belongs to its fused kernel.
    for node in reversed(planned):
        if node.op_type in ("Reshape", "Transpose") and reached.isdisjoint(node.predecessors()):
            reached.discard(node)
    return {node: cuts for node, cuts in planned.items() if node in reached}


def _selection(node: ir.Node, known: Analysis) -> tuple[Cut, Array | None] | None:
    """Return the cut that holds all that a Gather or a Slice reads, with a Gather's new indices if it needs any."""
    shape, picks = known.shape(operand(node, 0)) or (), None
    if node.domain or len(shape) < 2:
        return None
    if node.op_type == "Gather" and (picks := known.value(node.inputs[1])) is not None and picks.size:
        axis, first, end = node.attributes.get_int("axis", 0), int(picks.min()), int(picks.max()) + 1
        from_the_end = end <= 0
    elif node.op_type == "Slice" and len(cuts := fixed_cuts(node, known)) == 1 and cuts[axis := min(cuts)].step == 1:
        first, end = cuts[axis].start, cuts[axis].stop
        from_the_end = end < 0 or end >= END
    else:
        return None
    size, axis = shape[axis], axis % len(shape) - len(shape)
    limit = MAX_SHARE * size if isinstance(size, int) else END - 1
    if first >= 0 and 0 < end <= limit:
        return Cut(axis, end), None
    if -limit <= first < 0 and from_the_end:
        return Cut(axis, first), None
    # Constant folding leaves the last entry of a fixed axis with its number from the front.
    if picks is not None and isinstance(size, int) and 0 < size - first <= limit and end <= size:
        return Cut(axis, first - size), picks - size
    return None


def _reads(node: ir.Node, cut: Cut, known: Analysis) -> Cuts:
    """Return what a node needs for that cut of its results, which is empty if it needs everything."""
    shapes = {position: known.shape(value) for position, value in enumerate(node.inputs) if value is not None}
    source, result, attributes = shapes.get(0), known.shape(node.outputs[0]), node.attributes
    if source is None or result is None or None in shapes.values():
        return {}
    aligned = {at: cut for at, shape in shapes.items() if shape and len(shape) >= -cut.axis and shape[cut.axis] != 1}
    axis = attributes.get_int("axis", 0 if node.op_type == "Split" else -1) % max(len(source), 1) - len(source)
    match node.op_type:
        case kind if kind in ELEMENTWISE:
            return aligned
        case kind if kind in QDQ and shapes[1] == ():
            return {0: cut}
        case "LayerNormalization" | "RMSNormalization" if cut.axis < axis and len(node.outputs) == 1:
            return aligned
        case "Softmax" | "LogSoftmax" | "Split" if cut.axis != axis:
            return {0: cut}
        case "Concat" if cut.axis != axis:
            return dict.fromkeys(shapes, cut)
        case "MatMul" if known.is_fixed(node.inputs[1]) and len(shapes[1] or ()) == 2 and cut.axis < -1:
            return {0: cut}
        case "Transpose" if order := attributes.get_ints("perm"):
            return {0: replace(cut, axis=order[cut.axis] - len(order))}
        case "Reshape":
            return _before_reshape(source, result, cut, known)
        case "ReduceMax" | "ReduceMean" | "ReduceSum" | "ReduceL2" if attributes.get_int("keepdims", 1):
            axes = [each % len(source) - len(source) for each in integers(node, "axes", 1) or ()]
            return {0: cut} if axes and cut.axis not in axes else {}
    return {}


def _before_reshape(source: Shape, result: Shape, cut: Cut, known: Analysis) -> Cuts:
    """Return the cut of a Reshape's operand, if the axis is one that it neither splits nor merges."""
    for axis in range(-len(source), 0):
        if source[axis] == result[cut.axis] and product(source[:axis]) == product(result[: cut.axis]):
            before = replace(cut, axis=axis)
            return {} if constant_shape(before.of(source, known), cut.of(result, known)) is None else {0: before}
    return {}


class _Cutter:
    """Adds the nodes that compute the cuts. `results` has the cut of each tensor that is now computed in part."""

    def __init__(self, rewriter: Rewriter, planned: Planned) -> None:
        self._rewriter, self._planned = rewriter, planned
        self.results: dict[ir.Value | None, tuple[Cut, ir.Value]] = {}
        self._sliced: dict[tuple[ir.Value | None, Cut], ir.Value] = {}

    def redo(self, node: ir.Node) -> None:
        known, (cut, reads) = self._rewriter.known, self._planned[node]
        inputs: list[Operand] = [
            self._cut(value, reads[at], node) if at in reads else value for at, value in enumerate(node.inputs)
        ]
        if node.op_type == "Reshape":
            source, result = known.shape(node.inputs[0]) or (), known.shape(node.outputs[0]) or ()
            inputs[1] = constant_shape(reads[0].of(source, known), cut.of(result, known))
            node.attributes.pop("allowzero", None)
        for old, new in zip(node.outputs, self._rewriter.redo(node, inputs, "read_rows"), strict=True):
            self.results[old] = cut, new

    def _cut(self, value: ir.Value | None, cut: Cut, reader: ir.Node) -> ir.Value:
        made, source = self.results.get(value, (None, value))
        if made == cut and source is not None:
            return source
        if (value, cut) not in self._sliced:
            pair = self._pair_behind(source, cut)
            bounds = [0, cut.count, cut.axis] if cut.count > 0 else [cut.count, END, cut.axis]
            operands = [pair[0].inputs[0] if pair else source, *(np.array([each], np.int64) for each in bounds)]
            result = self._rewriter.add("Slice", operands, [reader], "read_rows")
            for node in pair:
                result = self._rewriter.add(node.op_type, [result, *node.inputs[1:]], [node], "rows", **node.attributes)
            self._sliced[value, cut] = result
        return self._sliced[value, cut]

    def _pair_behind(self, value: ir.Value | None, cut: Cut) -> list[ir.Node]:
        """Return the Q/DQ pair that makes a tensor. It must touch the layer that it is for, so a cut gets its own."""
        dequantize = made_by(value, "DequantizeLinear")
        quantize = dequantize and made_by(dequantize.inputs[0], "QuantizeLinear")
        pair = [quantize, dequantize] if quantize and dequantize else []
        return pair if all(_reads(node, cut, self._rewriter.known) for node in pair) else []
