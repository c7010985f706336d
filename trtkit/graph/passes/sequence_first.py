"""Linear layers ahead of the Transpose that puts the tokens before the batch, as torch's MultiheadAttention does.

Behind it, TensorRT 8.6 runs a small product for each token. Ahead of it, the Transpose joins that of the heads.
"""

import onnx_ir as ir

from trtkit.graph.edit import constant
from trtkit.graph.layers import is_weighted, weight_of
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import only_reader, readers

_SWAP = [1, 0, 2]


def project_batch_first(rewriter: Rewriter) -> int:
    count = 0
    for swap in rewriter.nodes("Transpose"):
        products = readers(swap.outputs[0])
        linear = all(_is_linear(node) and node.graph is swap.graph for node in products)
        if list(swap.attributes.get_ints("perm", ())) != _SWAP or not linear or not rewriter.may_remove([swap]):
            continue
        for node in products:
            (result,) = rewriter.redo(node, [swap.inputs[0], node.inputs[1]], "batch_first")
            product, add = node.outputs[0], only_reader(node.outputs[0], "Add")
            biases = [bias.ndim for bias in map(constant, add.inputs if add else ()) if bias is not None]
            if add and biases == [1] and rewriter.may_remove([node]):
                operands = [result if each is product else each for each in add.inputs]
                node, (result,) = add, rewriter.redo(add, operands, "batch_first")
            rewriter.replace(node.outputs[0], rewriter.add("Transpose", [result], [swap], "swapped", perm=_SWAP))
            count += 1
    return count


def _is_linear(node: ir.Node) -> bool:
    return node.op_type == "MatMul" and is_weighted(node) and weight_of(node).ndim == 2
