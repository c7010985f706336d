"""Weights with the 2:4 pattern, for which GPUs from Ampere on have kernels that skip the zeros."""

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.results import Sparsity
from trtkit.graph.edit import constant, name_of, source_of
from trtkit.graph.layers import WEIGHTED
from trtkit.graph.ops import QDQ
from trtkit.graph.origins import origins_of


def has_pattern(weight: Array, summed: int) -> bool:
    """Return whether at most two of every four neighbours along the `summed` axis are not zero."""
    if not weight.size or weight.shape[summed] % 4:
        return False
    used = np.moveaxis(weight, summed, 0) != 0
    return bool(used.reshape(-1, 4, *used.shape[1:]).sum(1, np.int8).max() <= 2)


def count_sparse(model: ir.Model) -> Sparsity:
    """Count the user's layers whose weights have the pattern, quantized or not."""
    origins, found = origins_of(model), dict[str, bool]()
    for node in model.graph.all_nodes():
        if node.domain or node.op_type not in WEIGHTED:
            continue
        if (weight := constant(source_of(node.inputs[1], *QDQ, "Cast"))) is not None and weight.ndim > 1:
            is_by_output = node.op_type == "Conv" or node.attributes.get_int("transB") == 1
            summed = 1 if is_by_output else -2 if node.op_type == "MatMul" else 0
            name = origins.of_node(name_of(node))[0]
            found[name] = found.get(name, True) and has_pattern(weight, summed)
    return Sparsity(sum(found.values()), len(found))
