"""Factors on attention's queries and keys, as one factor on its scores.

torch exports `scaled_dot_product_attention` with a Mul on each. They stand between the projections and their Q nodes,
which keeps TensorRT from computing all three projections in one INT8 kernel.
"""

import math

import numpy as np
import onnx_ir as ir

from trtkit.graph.attention import find_attention
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import either_order, made_by, readers, scalar

MAX_FACTOR = 1024  # a head's size explains no more, and a larger factor may be what keeps the product in range


def move_attention_scales(rewriter: Rewriter) -> int:
    count = 0
    for block in find_attention(rewriter.model):
        product, scores = block.scores, block.scores.outputs[0]
        found = {index: each for index, value in enumerate(product.inputs) if (each := _scaling(value))}
        nodes = [node for node, _, _ in found.values()]
        factor = math.prod(number for _, _, number in found.values())
        if not found or not rewriter.may_remove(nodes) or not 1 / MAX_FACTOR <= abs(factor) <= MAX_FACTOR:
            continue
        for index, (_, source, _) in found.items():
            product.replace_input_with(index, source)
        rewriter.follow(scores, "Mul", [np.float32(factor)], nodes, "scaled")
        count += 1
    return count


def _scaling(value: ir.Value | None) -> tuple[ir.Node, ir.Value, float] | None:
    """The node that makes a value by scaling another, that other, and the factor."""
    node = made_by(value, "Mul", "Div")
    if node is None or len(readers(node.outputs[0])) != 1:
        return None
    for source, other in either_order(node):
        if (number := scalar(other)) and (node.op_type == "Mul" or other is node.inputs[1]):
            return node, source, number if node.op_type == "Mul" else 1 / number
    return None
