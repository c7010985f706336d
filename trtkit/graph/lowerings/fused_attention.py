"""Lowers the attention operators that onnxruntime's optimizer writes to standard ones."""

import math

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, operand
from trtkit.graph.lowerings.attention import additive_mask, merge_heads, positions, scaled_scores, split_heads
from trtkit.graph.lowerings.expansion import Expansion, Results


def packed_attention(op: Expansion) -> Results:
    """Expand Attention, which has its own projections, and one tensor for the cache of keys and values."""
    node, attributes = op.node, op.node.attributes
    weight, past = constant(node.inputs[1]), operand(node, 4)
    if weight is None or attributes.get_int("do_rotary") or attributes.get_int("past_present_share_buffer"):
        return None
    widths = list(attributes.get_ints("qkv_hidden_sizes", [weight.shape[1] // 3] * 3))
    projected = op.several("Split", [op.sum(2, start=op("MatMul", *node.inputs[:2])), widths], 3, axis=2)
    qkv = [split_heads(op, each, attributes["num_heads"].as_int()) for each in projected]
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
            qkv[index] = split_heads(op, qkv[index], node.attributes["num_heads"].as_int())
    cache = [each for each in node.inputs[6:8] if each is not None]
    return _attend(op, qkv, cache, shapes[0][2], mask=4, bias=5)


def _attend(op: Expansion, qkv: list[ir.Value], cache: list[ir.Value], width: int, mask: int, bias: int) -> Results:
    """Return the result, keys and values. `width` is the queries' over all heads; `mask` and `bias` index inputs."""
    attributes, given = op.node.attributes, operand(op.node, mask)
    query, key, value = qkv
    rows = op("Unsqueeze", positions(op, query), [1])
    if cache:
        key, value = op("Concat", cache[0], key, axis=2), op("Concat", cache[1], value, axis=2)
        rows = op("Add", rows, op.size(cache[0], 2))
    scale = attributes.get_float("scale") or math.sqrt(attributes["num_heads"].as_int() / width)
    scores = op.sum(bias, start=scaled_scores(op, query, key, scale))
    if given is not None:
        rank, wide = len(op.settled.shape(given, []) or ()), op("Cast", given, to=ir.DataType.INT64)
        if rank == 1:
            visible = op("Less", positions(op, key), op("Reshape", wide, [-1, 1, 1, 1]))
        elif rank in (2, 3):
            visible = op("Greater", op("Unsqueeze", wide, [1, 2] if rank == 2 else [1]), 0)
        else:
            return None
        # Padding only lowers a score by this much, whereas the future is hidden outright.
        fill = max(attributes.get_float("mask_filter_value", -1e4), float(op.dtype.min))
        scores = op("Add", scores, additive_mask(op, visible, fill))
    if attributes.get_int("unidirectional", 0):
        scores = op("Add", scores, additive_mask(op, op("LessOrEqual", positions(op, key), rows)))
    weights = op("Softmax", scores, axis=-1)
    return [merge_heads(op, op("MatMul", weights, value)), key, value]


def rotary_embedding(op: Expansion) -> Results:
    x, places, cosines, sines = op.node.inputs
    attributes = op.node.attributes
    shape, table, given = op.settled.shape(x, [-1]), op.settled.shape(cosines, [1]), op.settled.shape(places, [])
    if x is None or not (shape and table) or given is None or min(shape[-1], table[1]) < 0:
        return None
    if packed := len(shape) == 3:
        heads = attributes.get_int("num_heads") or shape[2] // (2 * table[1])
        x = split_heads(op, x, heads)
    size = shape[-1] // heads if packed else shape[-1]
    half = (attributes.get_int("rotary_embedding_dim") or size) // 2
    if len(given) < 2:  # only the first position
        places = op("Unsqueeze", op("Add", positions(op, x), places), [0])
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
    return [merge_heads(op, y) if packed else y]
