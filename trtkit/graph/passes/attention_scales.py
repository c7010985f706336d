"""Factors on attention's queries and keys, as one factor on its scores.

torch exports `scaled_dot_product_attention` with a Mul on each. They stand between the projections and their Q nodes,
which keeps TensorRT from computing all three projections in one INT8 kernel.
"""

import math

import numpy as np

from trtkit.graph.attention import find_attention
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import scaling

MAX_FACTOR = 1024  # a head's size explains no more, and a larger factor may be what keeps the product in range


def move_attention_scales(rewriter: Rewriter) -> int:
    count = 0
    for block in find_attention(rewriter.model):
        product, scores = block.scores, block.scores.outputs[0]
        found = {index: each for index, value in enumerate(product.inputs) if (each := scaling(value))}
        nodes = [node for node, _, _ in found.values()]
        factor = math.prod(number for _, _, number in found.values())
        if not found or not rewriter.may_remove(nodes) or not 1 / MAX_FACTOR <= abs(factor) <= MAX_FACTOR:
            continue
        for index, (_, source, _) in found.items():
            product.replace_input_with(index, source)
        rewriter.follow(scores, "Mul", [np.float32(factor)], nodes, "scaled")
        count += 1
    return count
