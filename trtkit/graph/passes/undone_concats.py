"""A Concat whose readers only take its parts out again, as when a box's four sides are stacked and then unbound.

TensorRT 8.6 copies each part with a kernel of its own.
"""

from itertools import accumulate

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import fixed_cuts, integers, made_by
from trtkit.graph.symbolic.analysis import Analysis

Span = tuple[int, int]
"""The first place along the axis, and the one after the last."""


def skip_undone_concats(rewriter: Rewriter) -> int:
    """Go from the last to the first, since one stack may hide the readers of another. An Unsqueeze stacks one part."""
    return sum(_rewrite(rewriter, node) for node in reversed(rewriter.nodes("Concat", "Unsqueeze")))


def _rewrite(rewriter: Rewriter, stack: ir.Node) -> bool:
    known, joined = rewriter.known, stack.outputs[0]
    if (axis := _axis(stack, known)) is None or not joined.uses():
        return False
    parts = list(filter(None, stack.inputs)) if stack.op_type == "Concat" else [joined]
    sizes = [known.size(part, axis) or 0 for part in parts]
    held = dict(zip(_spans(sizes), parts, strict=True))
    taken = {node: _taken(node, joined, axis, known) for node in joined.consumers()}
    undone = all(sizes) and all(spans and set(spans) <= held.keys() for spans in taken.values())
    if not undone or not rewriter.may_remove([stack, *taken]):
        return False
    if stack.op_type == "Unsqueeze" and any(node.op_type != "Gather" for node in taken):
        return False
    for node, spans in taken.items():
        for result, span in zip(node.outputs, spans, strict=True):
            part = held[span]
            result.replace_all_uses_with(_squeezed(rewriter, part, axis, node) if node.op_type == "Gather" else part)
    rewriter.model.graph.remove([stack, *taken], safe=True)
    return True


def _axis(stack: ir.Node, known: Analysis) -> int | None:
    axes = [stack.attributes.get_int("axis", 0)] if stack.op_type == "Concat" else integers(stack, "axes", 1) or []
    rank = known.rank(stack.outputs[0])
    return axes[0] % rank if len(axes) == 1 and rank else None


def _spans(sizes: list[int]) -> list[Span]:
    return [(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _taken(node: ir.Node, joined: ir.Value, axis: int, known: Analysis) -> list[Span]:
    """Return what each result of a reader holds of the axis, or nothing if it does more than cut that."""
    length = known.size(joined, axis)
    if node.domain or node.graph is not joined.graph or node.inputs[0] is not joined or not length:
        return []
    if node.op_type == "Slice":
        cuts = fixed_cuts(node, known)
        return [cuts[axis].indices(length)[:2]] if cuts.keys() == {axis} and cuts[axis].step == 1 else []
    if node.attributes.get_int("axis", 0) not in (axis, axis - known.rank(joined)):
        return []
    if node.op_type == "Gather" and (index := constant(node.inputs[1])) is not None and index.ndim == 0:
        return [(index.item() % length, index.item() % length + 1)]
    return _spans([known.size(result, axis) or 0 for result in node.outputs]) if node.op_type == "Split" else []


def _squeezed(rewriter: Rewriter, part: ir.Value, axis: int, gather: ir.Node) -> ir.Value:
    if (node := made_by(part, "Unsqueeze")) and _axis(node, rewriter.known) == axis and node.inputs[0]:
        return node.inputs[0]
    return rewriter.add("Squeeze", [part, np.array([axis], np.int64)], [gather], "part")
