"""Attention with a mask for each window, as attention with more heads and one constant bias.

Swin stacks its windows along the batch. It then repeats their masks for every sample, or reshapes the scores to add
them, and either way TensorRT moves a tensor of the scores' size. A bias for each head is read by the fused kernel.
"""

import math

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.attention import Attention, find_attention
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import made_by, scaling
from trtkit.graph.symbolic.analysis import Analysis, is_static
from trtkit.graph.symbolic.operands import Shape

MAX_BIAS = 1 << 24  # elements, which are stored for each block: 36 times the largest of Swin-T


def windows_as_heads(rewriter: Rewriter) -> int:
    """Rewrite each such block that runs in half precision."""
    count = 0
    for block in find_attention(rewriter.model):
        nodes = [block.scores, *block.masking, block.softmax]
        is_free = all(map(rewriter.is_half, nodes)) and rewriter.may_remove(nodes)
        if is_free and _is_plain(block, rewriter.known) and (found := _scale_and_bias(block, rewriter.known)):
            _rewrite(rewriter, block, *found)
            count += 1
    return count


def _is_plain(block: Attention, known: Analysis) -> bool:
    """Return whether the operands are float tensors with the same batch and heads, and otherwise fixed sizes."""
    direct = block.context.inputs[0] is block.softmax.outputs[0] and not made_by(
        block.scores.inputs[0], "DequantizeLinear"
    )
    same_scores = known.shape(block.softmax.inputs[0]) == known.shape(block.scores.outputs[0])
    return block.has_fixed_heads(known) and direct and same_scores


def _scale_and_bias(block: Attention, known: Analysis) -> tuple[float, Array] | None:
    """Return the factor on the scores and what is then added, as windows x heads x queries x keys."""
    value, scale, terms = block.scores.outputs[0], 1.0, list[Array]()
    window = (known.shape(value) or ())[1:]
    for node in block.masking:
        shape = known.shape(node.outputs[0]) or ()
        if shape[-3:] != window or len(shape) > 5 or not is_static(shape[1:]):
            return None
        if (scaled := scaling(node.outputs[0])) and not terms:
            scale *= scaled[2]
        elif node.op_type == "Add" and shape == known.shape(value):
            if (term := _by_window(node.inputs[node.inputs[0] is value], shape, known)) is None:
                return None
            terms.append(term)
        elif node.op_type != "Reshape":
            return None
        value = node.outputs[0]
    counts = {len(term) for term in terms} - {1}
    if len(counts) != 1 or math.prod(shape := (*counts, *window)) > MAX_BIAS:
        return None
    return scale, np.broadcast_to(sum(terms), shape)


def _by_window(value: ir.Value | None, scores: Shape, known: Analysis) -> Array | None:
    """Return a term of the scores as windows x heads x queries x keys, if it is the same for all samples."""
    if (array := known.value(value)) is not None:
        array = array.reshape((1,) * (len(scores) - array.ndim) + array.shape)
        return array.reshape(-1, *array.shape[-3:]) if len(array) == 1 else None
    if add := made_by(value, "Add"):
        first, second = (_by_window(each, scores, known) for each in add.inputs)
        return None if first is None or second is None or min(len(first), len(second)) > 1 else np.add(first, second)
    reshape, merged = made_by(value, "Reshape"), known.shape(value) or ()
    if expand := reshape and made_by(reshape.inputs[0], "Expand"):
        repeated, mask = known.shape(expand.outputs[0]) or (), known.value(expand.inputs[0])
        fits = len(merged) == len(scores) == 4 and merged[0] == scores[0] and repeated[2:] == merged[1:]
        if fits and mask is not None and mask.shape[:2] == (1, repeated[1]) and mask.ndim == 5:
            return np.asarray(mask[0])
    return None


def _rewrite(rewriter: Rewriter, block: Attention, scale: float, bias: Array) -> None:
    known, heads, masking = rewriter.known, len(bias) * bias.shape[1], block.masking

    def with_heads(value: ir.Value | None, count: int, node: ir.Node, like: ir.Value | None = None) -> ir.Value:
        shape = np.array([-1, count, *(known.shape(like or value) or ())[2:]], np.int64)
        return rewriter.add("Reshape", [value, shape], [node], "windows")

    (scores,) = rewriter.redo(
        block.scores, [with_heads(each, heads, block.scores) for each in block.scores.inputs], "heads"
    )
    if scale != 1:
        scores = rewriter.add("Mul", [scores, np.float32(scale)], masking, "scaled")
    scores = rewriter.add("Add", [scores, bias.reshape(1, heads, *bias.shape[2:])], masking, "masked")
    (weights,) = rewriter.redo(block.softmax, [scores], "heads")
    values, result = with_heads(block.context.inputs[1], heads, block.context), block.context.outputs[0]
    (context,) = rewriter.redo(block.context, [weights, values], "heads")
    rewriter.replace(result, with_heads(context, bias.shape[1], block.context, result))
