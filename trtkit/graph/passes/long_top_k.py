"""A TopK of many values in two steps: the best of each part, and then the best of those.

TensorRT 8.6 gives a row to one block of threads, which sorts it 2,048 values at a time. Parts run side by side.
Both steps put the lower index first among equal values, so the order is the same.
"""

import math

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import producer_of
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import scalar

# On an H200 the best 300 of up to 2,000 values take 12 microseconds, of 8,000 take 37, and of 24,000 take 86.
PART = 2048
MOST_BLOCKS = 256  # past this the GPU is full either way: 32 rows of 6 parts gain 38%, and 80 of 8 nothing


def shorten_top_k(rewriter: Rewriter) -> int:
    count = 0
    for node in rewriter.nodes("TopK"):
        shape, best = rewriter.known.shape(node.inputs[0]) or (), int(scalar(node.inputs[1]) or 0)
        last = node.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
        length = rewriter.known.size(node.inputs[0], -1) or 0
        rows = math.prod(size for size in shape[:-1] if isinstance(size, int))
        if last and best and rows and (parts := _parts(length, best, MOST_BLOCKS // rows)):
            _rewrite(rewriter, node, len(shape) - 1, parts, length // parts, best)
            count += 1
    return count


def _parts(length: int, best: int, most: int) -> int | None:
    """Return the number of equal parts with which the two steps sort least, if that is half as often or less."""

    def sorts(count: int) -> int:
        return -(-count // PART)

    fit = (parts for parts in range(2, min(most, length // best) + 1) if length % parts == 0)
    costs = {parts: sorts(length // parts) + sorts(parts * best) for parts in fit}
    parts = min(costs, key=costs.__getitem__, default=None)
    return parts if parts and 2 * costs[parts] <= sorts(length) else None


def _rewrite(rewriter: Rewriter, node: ir.Node, axis: int, parts: int, length: int, best: int) -> None:
    def reshaped(value: ir.Value | None, role: str, *sizes: int) -> ir.Value:
        return rewriter.add("Reshape", [value, np.array([*[0] * axis, *sizes], np.int64)], [node], role)

    node.attributes.pop("axis", None)
    values, within = rewriter.redo(node, [reshaped(node.inputs[0], "parts", parts, length), node.inputs[1]], "of_parts")
    starts = np.arange(parts, dtype=np.int64).reshape(*[1] * axis, parts, 1) * length
    places = reshaped(rewriter.add("Add", [within, starts], [node], "places"), "all_places", parts * best)
    first = producer_of(values)
    # The second step takes the name, since a pin on it reaches back to the new nodes before it.
    values, chosen = rewriter.redo(first, [reshaped(values, "candidates", parts * best), node.inputs[1]], "of_all")
    rewriter.replace(node.outputs[0], values)
    rewriter.replace(node.outputs[1], rewriter.add("GatherElements", [places, chosen], [node], "indices", axis=axis))
