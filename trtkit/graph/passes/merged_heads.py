"""Attention on three axes, with the heads merged into the batch.

With a range of batches, TensorRT 8.6 fuses no other form, and none that has a mask.
"""

import numpy as np
import onnx_ir as ir

from trtkit.graph.attention import Attention, find_attention
from trtkit.graph.ops import QDQ
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import constant_shape, made_by, readers, scaling
from trtkit.graph.symbolic.analysis import Analysis, is_static


def merge_heads(rewriter: Rewriter) -> int:
    """Rewrite each block in half precision or INT8 of which only the batch varies."""
    count, known = 0, rewriter.known
    for block in find_attention(rewriter.model, quantized=True) if rewriter.setting.shapes_vary else ():
        nodes = [block.scores, *block.masking, block.softmax]
        while nodes[-1] is not block.context:
            nodes.append(readers(nodes[-1].outputs[0])[0])
        reduced = all(map(rewriter.is_half, nodes)) or nodes[-2].op_type in QDQ
        if reduced and rewriter.may_remove(nodes[:-1]) and _is_plain(block, nodes, known):
            _rewrite(rewriter, nodes)
            count += 1
    return count


def _is_plain(block: Attention, nodes: list[ir.Node], known: Analysis) -> bool:
    """Return whether the operands have the same batch and heads, and the scores are only scaled and rounded."""
    shapes = [known.shape(value) or () for _, _, value in block.operands]
    steps = (node for node in nodes[1:-1] if node is not block.softmax)
    plain = all(_by_tensor(node, known) or scaling(node.outputs[0]) for node in steps)
    varies = not is_static(shapes[0]) and not any(0 in shape for shape in shapes)
    return block.has_fixed_heads(known) and plain and varies


def _by_tensor(node: ir.Node, known: Analysis) -> bool:
    return node.op_type in QDQ and known.shape(node.inputs[1]) == ()


def _rewrite(rewriter: Rewriter, nodes: list[ir.Node]) -> None:
    known, result = rewriter.known, nodes[-1].outputs[0]

    def merged(value: ir.Value | None) -> ir.Value | None:
        """Merge an operand's first two axes. Its Q/DQ pair must still touch the product."""
        if len(shape := known.shape(value) or ()) < 4:
            return value
        if (pair := made_by(value, *QDQ)) and _by_tensor(pair, known):
            return rewriter.add(pair.op_type, list(map(merged, pair.inputs)), [pair], "merged")
        return rewriter.add("Reshape", [value, np.array([-1, *shape[2:]], np.int64)], nodes[:1], "merged")

    done: dict[ir.Value | None, ir.Value] = {}
    for node in nodes:
        node.attributes.pop("axis", None)  # which leaves the Softmax on the last
        inputs = [done.get(each) or merged(each) for each in node.inputs]
        (done[node.outputs[0]],) = rewriter.redo(node, inputs, "merged")
    shape = constant_shape((), known.shape(result))
    rewriter.replace(result, rewriter.add("Reshape", [done[result], shape], nodes[-1:], "heads"))
