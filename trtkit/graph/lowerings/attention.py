"""Lowers attention to MatMul, Softmax and MatMul: ONNX's operator, and those that onnxruntime's optimizer writes.

TensorRT either lacks the operator, or builds it only at the types and sizes for which it has a fused kernel. Written
out, attention builds everywhere, is fused wherever it can be, and can be quantized.
"""

import math
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, is_used, operand
from trtkit.graph.lowerings.expansion import Expansion, Results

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
        query = _split_heads(op, query, heads)
        key, value = (_split_heads(op, each, key_heads) for each in (key, value))
    if past_key is not None and past_value is not None:
        key, value = op("Concat", past_key, key, axis=2), op("Concat", past_value, value, axis=2)
    present = key, value
    if heads != key_heads:
        key, value = (op("Gather", each, [h * key_heads // heads for h in range(heads)], axis=1) for each in present)
    scale = attributes.get_float("scale") or 1 / math.sqrt(shape[-1] // (heads if packed else 1))
    stages = [scores := _scaled_scores(op, query, key, scale)]
    if cap := attributes.get_float("softcap", 0.0):
        scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
    stages.append(scores)
    allowed, biases = _visible(op, query, key, past_key, lengths), list[ir.Value]()
    if mask is not None:
        (allowed if op.rewriter.known.dtype(mask) == BOOL else biases).append(_padded(op, mask, present[0]))
    if allowed:
        biases.append(_additive_mask(op, reduce(partial(op, "And"), allowed)))
    bias, live = reduce(partial(op, "Add"), biases) if biases else None, None
    stages.append(scores if bias is None else op("Add", scores, bias))
    # A row that is hidden altogether gives zeros. Causality alone leaves none such.
    may_hide_rows = mask is not None or lengths is not None or attributes.get_int("left_window_size", -1) >= 0
    if bias is not None and may_hide_rows:
        seen = op("Greater", op.reduce("ReduceMax", bias, [-1]), -math.inf)
        bias, live = op("Where", seen, bias, 0.0), op("Cast", seen, to=op.dtype)
    weights = op("Softmax", scores if bias is None else op("Add", scores, bias), axis=-1)
    result = op("MatMul", weights, value)
    if live is not None:
        result, weights = op("Mul", result, live), op("Mul", weights, live)
    stages.append(weights)
    extras = *present, stages[attributes.get_int("qk_matmul_output_mode", 0)]
    used = [each if is_used(node, index) else None for index, each in enumerate(extras, 1)]
    return op.finish(_merge_heads(op, result) if packed else result, *used)


def _split_heads(op: Expansion, value: ir.Value, heads: int) -> ir.Value:
    return op("Transpose", op("Reshape", value, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _merge_heads(op: Expansion, value: ir.Value) -> ir.Value:
    return op("Reshape", op("Transpose", value, perm=[0, 2, 1, 3]), [0, 0, -1])


def _scaled_scores(op: Expansion, query: ir.Value, key: ir.Value, scale: float) -> ir.Value:
    return op("Mul", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2])), scale)


def _positions(op: Expansion, value: ir.Value) -> ir.Value:
    """Return 0, 1, 2 and so on along the sequence of a tensor whose heads are split."""
    return op("Range", 0, op.size(value, 2), 1)


def _additive_mask(op: Expansion, visible: ir.Value, fill: float = -math.inf) -> ir.Value:
    """Return what to add to the scores, so that only the visible ones count."""
    return op("Where", visible, 0.0, fill)


def _visible(
    op: Expansion, query: ir.Value, key: ir.Value, past_key: ir.Value | None, lengths: ir.Value | None
) -> list[ir.Value]:
    """Return the masks that causality, a window and the lengths of an outside cache make."""
    attributes = op.node.attributes
    before, after = (attributes.get_int(f"{side}_window_size", -1) for side in ("left", "right"))
    after = 0 if attributes.get_int("is_causal", 0) else after
    columns, rows, allowed = _positions(op, key), op("Unsqueeze", _positions(op, query), [1]), []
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


def packed_attention(op: Expansion) -> Results:
    """Expand Attention, which has its own projections, and one tensor for the cache of keys and values."""
    node, attributes = op.node, op.node.attributes
    weight, past = constant(node.inputs[1]), operand(node, 4)
    if weight is None or attributes.get_int("do_rotary") or attributes.get_int("past_present_share_buffer"):
        return None
    widths = list(attributes.get_ints("qkv_hidden_sizes", [weight.shape[1] // 3] * 3))
    projected = op.several("Split", [op.sum(2, start=op("MatMul", *node.inputs[:2])), widths], 3, axis=2)
    qkv = [_split_heads(op, each, attributes["num_heads"].as_int()) for each in projected]
    cache = [] if past is None else [op("Gather", past, index) for index in (0, 1)]
    if (results := _attend(op, qkv, cache, widths[0], mask=3, bias=5)) is None:
        return None
    return [results[0], op("Concat", *(op("Unsqueeze", each, [0]) for each in results[1:]), axis=0)]


def multi_head_attention(op: Expansion) -> Results:
    """Expand MultiHeadAttention. In cross-attention, keys and values come with heads split and the bias added."""
    node = op.node
    qkv = [each for each in node.inputs[:3] if each is not None]
    shapes = [op.settled.shape(each, [-1]) or () for each in qkv]
    if [len(shape) for shape in shapes] not in ([3, 3, 3], [3, 4, 4]) or any(node.inputs[8:]):
        return None
    if min(shape[-1] for shape in shapes) < 0:
        return None
    start, bias = 0, operand(node, 3)
    for index, shape in enumerate(shapes):
        if len(shape) == 3:
            if bias is not None:
                qkv[index] = op("Add", qkv[index], op("Slice", bias, [start], [start := start + shape[2]]))
            qkv[index] = _split_heads(op, qkv[index], node.attributes["num_heads"].as_int())
    cache = [each for each in node.inputs[6:8] if each is not None]
    return _attend(op, qkv, cache, shapes[0][2], mask=4, bias=5)


def _attend(op: Expansion, qkv: list[ir.Value], cache: list[ir.Value], width: int, mask: int, bias: int) -> Results:
    """Return the result, keys and values. `width` is the queries' over all heads; `mask` and `bias` index inputs."""
    attributes, given = op.node.attributes, operand(op.node, mask)
    query, key, value = qkv
    rows = op("Unsqueeze", _positions(op, query), [1])
    if cache:
        key, value = op("Concat", cache[0], key, axis=2), op("Concat", cache[1], value, axis=2)
        rows = op("Add", rows, op.size(cache[0], 2))
    scale = attributes.get_float("scale") or math.sqrt(attributes["num_heads"].as_int() / width)
    scores = op.sum(bias, start=_scaled_scores(op, query, key, scale))
    if given is not None:
        rank, wide = len(op.settled.shape(given, []) or ()), op("Cast", given, to=ir.DataType.INT64)
        if rank == 1:
            visible = op("Less", _positions(op, key), op("Reshape", wide, [-1, 1, 1, 1]))
        elif rank in (2, 3):
            visible = op("Greater", op("Unsqueeze", wide, [1, 2] if rank == 2 else [1]), 0)
        else:
            return None
        # Padding only lowers a score by this much, whereas the future is hidden outright.
        fill = max(attributes.get_float("mask_filter_value", -1e4), float(op.dtype.min))
        scores = op("Add", scores, _additive_mask(op, visible, fill))
    if attributes.get_int("unidirectional", 0):
        scores = op("Add", scores, _additive_mask(op, op("LessOrEqual", _positions(op, key), rows)))
    weights = op("Softmax", scores, axis=-1)
    return [_merge_heads(op, op("MatMul", weights, value)), key, value]


def rotary_embedding(op: Expansion) -> Results:
    x, places, cosines, sines = op.node.inputs
    attributes = op.node.attributes
    shape, table, given = op.settled.shape(x, [-1]), op.settled.shape(cosines, [1]), op.settled.shape(places, [])
    if x is None or not (shape and table) or given is None or min(shape[-1], table[1]) < 0:
        return None
    if packed := len(shape) == 3:
        heads = attributes.get_int("num_heads") or shape[2] // (2 * table[1])
        x = _split_heads(op, x, heads)
    size = shape[-1] // heads if packed else shape[-1]
    half = (attributes.get_int("rotary_embedding_dim") or size) // 2
    if len(given) < 2:  # only the first position
        places = op("Unsqueeze", op("Add", _positions(op, x), places), [0])
    # Each channel is turned together with a partner. Those past the rotated ones read a cosine of 1 and a sine of 0.
    turning = np.arange(2 * half)
    pairs = turning.reshape(half, 2).T if attributes.get_int("interleaved", 0) else turning.reshape(2, half)
    partners, columns, signs = np.arange(size), np.zeros(size, np.int64), np.zeros(size, op.dtype.numpy())
    partners[pairs], columns[pairs], signs[pairs] = pairs[::-1], np.arange(half), [[-1], [1]]
    cosine, sine = (
        op("Unsqueeze", op("Gather", op("Gather", each, places), columns, axis=2), [1]) for each in (cosines, sines)
    )
    turned = op("Mul", op("Gather", x, partners, axis=3), op("Mul", sine, signs))
    y = op("Add", op("Mul", x, op("Where", signs != 0, cosine, 1.0)), turned)
    return [_merge_heads(op, y) if packed else y]
