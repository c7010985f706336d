"""The Attention operator as MatMul, Softmax and MatMul.

TensorRT either lacks the operator, or builds it only at the types and sizes for which it has a fused kernel. Written
out, attention builds everywhere, is fused wherever it can be, and can be quantized.
"""

import math

import onnx_ir as ir

from trtkit.graph.edit import operand
from trtkit.graph.passes.expansion import Expansion, is_used
from trtkit.graph.passes.masks import HIDDEN
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.sizes import Settled

BOOL = ir.DataType.BOOL


def is_attention(node: ir.Node) -> bool:
    return node.op_type == "Attention" and not node.domain


def expand_attention(rewriter: Rewriter, node: ir.Node, settled: Settled) -> bool:
    query, key, value, mask, past_key, past_value, lengths = (operand(node, index) for index in range(7))
    assert query is not None and key is not None and value is not None
    attributes = node.attributes
    if (shape := settled.shape(query, [-1])) is None:
        return False
    if packed := len(shape) == 3:
        heads, key_heads = attributes.get_int("q_num_heads", 1), attributes.get_int("kv_num_heads", 1)
    else:
        heads, key_heads = ((settled.shape(each, [1]) or (-1, -1))[1] for each in (query, key))
    if min(heads, key_heads, shape[-1]) < 0:
        return False
    op = Expansion(rewriter, node)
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
    allowed = _visible(op, query, key, past_key, lengths)
    if mask is not None:
        mask = _padded(op, mask, settled)
        if node.inputs[3] is not None and node.inputs[3].dtype == BOOL:
            allowed.append(mask)
        else:
            scores = op("Add", scores, mask)
    # Only a given mask or length can hide a whole row, which then has to give zeros.
    may_hide_all = lengths is not None or (mask is not None and mask in allowed)
    scores, visible = hide(op, scores, allowed)
    stages += [scores, weights := op("Softmax", scores, axis=-1)]
    result = op("MatMul", weights, value)
    if may_hide_all and visible is not None:
        any_visible = op.reduce("ReduceMax", op("Cast", visible, to=op.dtype), [-1])
        result, stages[3] = op("Mul", result, any_visible), op("Mul", weights, any_visible)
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
    """0, 1, 2 and so on along the sequence of a tensor whose heads are split."""
    return op("Range", 0, op.size(value, 2), 1)


def hide(op: Expansion, scores: ir.Value, allowed: list[ir.Value]) -> tuple[ir.Value, ir.Value | None]:
    """The scores with only those left that every mask allows, and the masks as one."""
    visible = None
    for each in allowed:
        visible = each if visible is None else op("And", visible, each)
    return (scores if visible is None else op("Add", scores, op("Where", visible, 0.0, -HIDDEN))), visible


def _visible(
    op: Expansion, query: ir.Value, key: ir.Value, past_key: ir.Value | None, lengths: ir.Value | None
) -> list[ir.Value]:
    """The masks that causality, a window and the lengths of an outside cache make."""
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


def _padded(op: Expansion, mask: ir.Value, settled: Settled) -> ir.Value:
    """A mask may be shorter than the keys, and then hides the rest."""
    given, past = op.node.inputs[1], operand(op.node, 4)
    shapes = [settled.shape(mask, []), *(settled.shape(each, []) for each in (given, past) if each is not None)]
    sizes = [shape[-2 if index else -1] if shape else -1 for index, shape in enumerate(shapes)]
    if min(sizes) < 0 or sizes[0] == sum(sizes[1:]) or not shapes[0]:
        return mask
    pads = [0] * (2 * len(shapes[0]) - 1) + [sum(sizes[1:]) - sizes[0]]
    if mask.dtype != BOOL:
        return op("Pad", mask, pads, -HIDDEN)
    return op("Cast", op("Pad", op("Cast", mask, to=op.dtype), pads), to=BOOL)
