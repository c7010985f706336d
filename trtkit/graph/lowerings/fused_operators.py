"""Lowers the fused operators that onnxruntime's optimizer writes to the standard ones that they were made from."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, is_used, operand
from trtkit.graph.lowerings.attention import multi_head_attention, packed_attention, rotary_embedding
from trtkit.graph.lowerings.expansion import Expansion, Results

DOMAIN = "com.microsoft"

# The attributes that an activation's parameters go into, in order. Clip takes them as inputs.
_PARAMETERS = {"HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma")} | dict.fromkeys(
    ("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)
)
_PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")


def is_fused(node: ir.Node) -> bool:
    # This one is written into ONNX's own domain.
    return node.op_type in _RULES and (node.domain == DOMAIN or node.op_type == "SimplifiedLayerNormalization")


def expand_fused(op: Expansion, node: ir.Node) -> bool:
    results = _RULES[node.op_type](op)
    used = [index for index in range(len(node.outputs)) if is_used(node, index)]
    if results is None or any(index >= len(results) or results[index] is None for index in used):
        return False
    return op.finish(*(each if index in used else None for index, each in enumerate(results)))


def _gelu(op: Expansion, x: ir.Value, approximate: bool = False) -> ir.Value:
    if approximate:
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op("Erf", op("Div", x, math.sqrt(2)))
    return op("Mul", op("Mul", x, op("Add", curve, 1.0)), 0.5)


def _swish(op: Expansion, x: ir.Value, alpha: float = 1.0) -> ir.Value:
    return op("Mul", x, op("Sigmoid", x if alpha == 1 else op("Mul", x, alpha)))


def _split_gelu(op: Expansion) -> Results:
    if (bias := constant(op.node.inputs[1])) is None:
        return None
    kept, gate = op.several("Split", [op.sum(0, 1), [bias.size // 2] * 2], 2, axis=-1)
    return [op("Mul", kept, _gelu(op, gate))]


def _layer_norm(op: Expansion, x: ir.Value, first: int) -> ir.Value:
    """Add a LayerNormalization. `first` is the position of the scale among the node's inputs."""
    weights = [each for each in op.node.inputs[first : first + 2] if each is not None]
    return op("LayerNormalization", x, *weights, epsilon=op.node.attributes.get_float("epsilon", 1e-12))


def _rms_norm(op: Expansion, x: ir.Value, scale: int, epsilon: float) -> ir.Value | None:
    axis = op.node.attributes.get_int("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else op.rewriter.known.rank(x)))
    if not axes:
        return None
    mean = op.reduce("ReduceMean", op("Pow", x, 2.0), axes)
    root = op("Sqrt", op("Add", mean, op.node.attributes.get_float("epsilon", epsilon)))
    return op("Mul", op("Div", x, root), op.node.inputs[scale])


def _skip_norm(op: Expansion) -> Results:
    simplified = "Simplified" in op.node.op_type
    total = op.sum(0, 3 if simplified else 4, 1)
    return [_rms_norm(op, total, 2, 1e-12) if simplified else _layer_norm(op, total, 2), None, None, total]


def _embeddings(op: Expansion) -> Results:
    ids, types, words, places, kinds, _scale, _shift, mask, given_places = (operand(op.node, i) for i in range(9))
    assert ids is not None
    order = op("Range", 0, op.size(ids, 1), 1) if given_places is None else given_places
    total = op("Add", op("Gather", words, ids), op("Gather", places, order))
    if types is not None and kinds is not None:
        total = op("Add", total, op("Gather", kinds, types))
    lengths = None if mask is None else op.reduce("ReduceSum", mask, [1], keepdims=0)
    return [_layer_norm(op, total, 5), lengths, total]


def _group_norm(op: Expansion) -> Results:
    x, scale, shift = op.node.inputs
    attributes = op.node.attributes
    groups, last = attributes["groups"].as_int(), attributes.get_int("channels_last", 1)
    x = op("Transpose", x, perm=[0, 3, 1, 2]) if last else x
    neutral = (np.full(groups, number, op.dtype.numpy()) for number in (1, 0))
    grouped = op("Reshape", x, [0, groups, -1])
    y = op("InstanceNormalization", grouped, *neutral, epsilon=attributes.get_float("epsilon", 1e-5))
    scale, shift = (op("Reshape", op("Cast", each, to=op.dtype), [-1, 1, 1]) for each in (scale, shift))
    y = op("Add", op("Mul", op("Reshape", y, op("Shape", x)), scale), shift)
    y = _swish(op, y) if attributes.get_int("activation", 0) else y
    return [op("Transpose", y, perm=[0, 2, 3, 1]) if last else y]


def _activated(op: Expansion) -> Results:
    """Expand FusedConv or FusedGemm."""
    node, attributes = op.node, op.node.attributes
    own = {name: each for name, each in attributes.items() if not name.startswith("activation")}
    y = op.sum(3, start=op(node.op_type.removeprefix("Fused"), *node.inputs[:3], **own))
    name, numbers = attributes.get_string("activation"), list(attributes.get_floats("activation_params", ()))
    if name == "Clip":
        return [op("Clip", y, *numbers)]
    if name is None or name not in (*_PARAMETERS, *_PLAIN_ACTIVATIONS):
        return None if name else [y]
    keys = _PARAMETERS.get(name, ())
    given = {key: attributes[f"activation_{key}"].value for key in keys if f"activation_{key}" in attributes}
    return [op(name, y, **dict(zip(keys, numbers, strict=False)), **given)]


def _matmul(op: Expansion) -> Results:
    operands, attributes = [], op.node.attributes
    for value, side in zip(op.node.inputs, "AB", strict=True):
        swap, rotate = attributes.get_int(f"trans{side}", 0), attributes.get_int(f"transBatch{side}", 0)
        if swap or rotate:
            if (shape := op.settled.shape(value, [])) is None:
                return None
            order = [*range(1, len(shape) - 1), 0, len(shape) - 1] if rotate else list(range(len(shape)))
            value = op("Transpose", value, perm=[*order[:-2], *order[-2:][::-1]] if swap else order)
        operands.append(value)
    product, alpha = op("MatMul", *operands), attributes.get_float("alpha", 1.0)
    return [product if alpha == 1 else op("Mul", product, alpha)]


def _standard(op: Expansion) -> Results:
    return [op(op.node.op_type, *op.node.inputs, **op.node.attributes)]


_RULES: dict[str, Callable[[Expansion], Results]] = {
    "Attention": packed_attention,
    "BiasAdd": lambda op: [op.sum(0, 1, 2)],
    "BiasGelu": lambda op: [_gelu(op, op.sum(0, 1))],
    "BiasSplitGelu": _split_gelu,
    "DequantizeLinear": _standard,
    "EmbedLayerNormalization": _embeddings,
    "FastGelu": lambda op: [_gelu(op, op.sum(0, 1), approximate=True)],
    "FusedConv": _activated,
    "FusedGemm": _activated,
    "FusedMatMul": _matmul,
    "Gelu": lambda op: [_gelu(op, op.sum(0))],
    "GemmFastGelu": lambda op: [_gelu(op, op.sum(2, start=op("MatMul", *op.node.inputs[:2])), approximate=True)],
    "GroupNorm": _group_norm,
    "MultiHeadAttention": multi_head_attention,
    "QuantizeLinear": _standard,
    "QuickGelu": lambda op: [_swish(op, op.sum(0), op.node.attributes.get_float("alpha", 1.702))],
    "RotaryEmbedding": rotary_embedding,
    "SimplifiedLayerNormalization": lambda op: [_rms_norm(op, op.sum(0), 1, 1e-5)],
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "TransposeMatMul": _matmul,
}
