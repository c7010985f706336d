"""Lowers the Attention operator to MatMul, Softmax and MatMul.

TensorRT either lacks the operator, or builds it only at the types and sizes for which it has a fused kernel. Written
out, attention builds everywhere, is fused wherever it can be, and can be quantized.
"""

import math
from functools import partial, reduce

import onnx_ir as ir

from trtkit.graph.edit import is_used, operand
from trtkit.graph.lowerings.expansion import Expansion

BOOL = ir.DataType.BOOL


def expand_attention(op: Expansion, node: ir.Node) -> bool:
    query, key, value, mask, past_key, past_value, lengths = (operand(node, index) for index in range(7))
    assert query is not None and key is not None and value is not None
    attributes = node.attributes
    if (shape := op.settled.shape(query, [-1])) is None:
        return False
    if packed := len(shape) == 3:
        heads, key_heads = attributes.get_int("q_num_heads", 1), attributes.get_int("kv_num_heads", 1)
    else:
        heads, key_heads = ((op.settled.shape(each, [1]) or (-1, -1))[1] for each in (query, key))
    if min(heads, key_heads, shape[-1]) < 0:
        return False
    if packed:
        query = split_heads(op, query, heads)
        key, value = (split_heads(op, each, key_heads) for each in (key, value))
    if past_key is not None and past_value is not None:
        key, value = op("Concat", past_key, key, axis=2), op("Concat", past_value, value, axis=2)
    present = key, value
    if heads != key_heads:
        key, value = (op("Gather", each, [h * key_heads // heads for h in range(heads)], axis=1) for each in present)
    scale = attributes.get_float("scale") or 1 / math.sqrt(shape[-1] // (heads if packed else 1))
    stages = [scores := scaled_scores(op, query, key, scale)]
    if cap := attributes.get_float("softcap", 0.0):
        scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
    stages.append(scores)
    allowed, biases = _visible(op, query, key, past_key, lengths), list[ir.Value]()
    if mask is not None:
        (allowed if op.rewriter.known.dtype(mask) == BOOL else biases).append(_padded(op, mask, present[0]))
    if allowed:
        biases.append(additive_mask(op, reduce(partial(op, "And"), allowed)))
    bias, live = reduce(partial(op, "Add"), biases) if biases else None, None
    stages.append(scores if bias is None else op("Add", scores, bias))
    # A row that is hidden altogether gives zeros. Causality alone leaves none such.
    if bias is not None and (
        mask is not None or lengths is not None or attributes.get_int("left_window_size", -1) >= 0
    ):
        seen = op("Greater", op.reduce("ReduceMax", bias, [-1]), -math.inf)
        bias, live = op("Where", seen, bias, 0.0), op("Cast", seen, to=op.dtype)
    weights = op("Softmax", scores if bias is None else op("Add", scores, bias), axis=-1)
    result = op("MatMul", weights, value)
    if live is not None:
        result, weights = op("Mul", result, live), op("Mul", weights, live)
    stages.append(weights)
    extras = *present, stages[attributes.get_int("qk_matmul_output_mode", 0)]
    used = [each if is_used(node, index) else None for index, each in enumerate(extras, 1)]
    return op.finish(merge_heads(op, result) if packed else result, *used)


def split_heads(op: Expansion, value: ir.Value, heads: int) -> ir.Value:
    return op("Transpose", op("Reshape", value, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def merge_heads(op: Expansion, value: ir.Value) -> ir.Value:
    return op("Reshape", op("Transpose", value, perm=[0, 2, 1, 3]), [0, 0, -1])


def scaled_scores(op: Expansion, query: ir.Value, key: ir.Value, scale: float) -> ir.Value:
    return op("Mul", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2])), scale)


def positions(op: Expansion, value: ir.Value) -> ir.Value:
    """Return 0, 1, 2 and so on along the sequence of a tensor whose heads are split."""
    return op("Range", 0, op.size(value, 2), 1)


def additive_mask(op: Expansion, visible: ir.Value, fill: float = -math.inf) -> ir.Value:
    """Return what to add to the scores, so that only the visible ones count."""
    return op("Where", visible, 0.0, fill)


def _visible(
    op: Expansion, query: ir.Value, key: ir.Value, past_key: ir.Value | None, lengths: ir.Value | None
) -> list[ir.Value]:
    """Return the masks that causality, a window and the lengths of an outside cache make."""
    attributes = op.node.attributes
    before, after = (attributes.get_int(f"{side}_window_size", -1) for side in ("left", "right"))
    after = 0 if attributes.get_int("is_causal", 0) else after
    columns, rows, allowed = positions(op, key), op("Unsqueeze", positions(op, query), [1]), []
    if past_key is not None:
        rows = op("Add", rows, op.size(past_key, 2))
    if lengths is not None:
        lengths = op("Reshape", lengths, [-1, 1, 1, 1])
        allowed.append(op("Less", columns, lengths))
        rows = op("Add", rows, op("Sub", lengths, op.size(query, 2)))
    if after >= 0:
        allowed.append(op("LessOrEqual", columns, op("Add", rows, after) if after else rows))
    if before >= 0:
        allowed.append(op("GreaterOrEqual", columns, op("Sub", rows, before)))
    return allowed


def _padded(op: Expansion, mask: ir.Value, keys: ir.Value) -> ir.Value:
    """Pad a mask that is shorter than the keys, so that it hides the rest."""
    if op.settled.same_size(mask, -1, keys, -2):
        return mask
    shape, length = op.settled.shape(mask, [-1]), (op.settled.shape(keys, [-2]) or [-1] * 2)[-2]
    if not shape or min(shape[-1], length) < 0:
        return mask
    pads = [0] * (2 * len(shape) - 1) + [length - shape[-1]]
    if mask.dtype != BOOL:
        return op("Pad", mask, pads, -math.inf)
    return op("Cast", op("Pad", op("Cast", mask, to=op.dtype), pads), to=BOOL)
