"""A node that TensorRT lacks and whose results are always the same, as those results."""

import onnx_ir as ir

from trtkit.graph.passes.expansion import Expansion
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.sizes import Settled


def fold_settled(rewriter: Rewriter, node: ir.Node, settled: Settled) -> bool:
    arrays = [settled.value(value) for value in node.outputs if value.name]
    if len(arrays) != len(node.outputs) or not all(hasattr(array, "dtype") for array in arrays):
        return False
    op = Expansion(rewriter, node)
    return op.finish(*map(op.tensor, arrays))
