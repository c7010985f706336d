"""GELU after a linear layer, in the Tanh form that TensorRT 8.6 computes inside the layer's kernel.

With the Erf form the layer takes up to twice as long, in FP16 and in INT8. The two forms differ by 0.0005 at most,
which is FP16's own rounding of a 1.
"""

from functools import partial

import onnx_ir as ir

from trtkit.graph.edit import constant, source_of
from trtkit.graph.passes.gelu import CUBIC, ROOT, ROUNDED, Gelu, find_gelus
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import either_order, made_by, readers


def gelus_as_epilogues(rewriter: Rewriter) -> int:
    """Write each such GELU as TensorRT matches it, unless it is to stay in FP32."""
    count = 0
    for gelu in list(find_gelus(rewriter.model, ROUNDED)):
        is_free = all(map(rewriter.is_half, gelu.nodes)) and rewriter.may_remove(gelu.nodes, gelu.result)
        if is_free and _follows_product(rewriter, gelu.source) and not _is_smoothed(gelu.result):
            rewriter.replace(gelu.result, _tanh_form(rewriter, gelu))
            count += 1
    return count


def _follows_product(rewriter: Rewriter, value: ir.Value) -> bool:
    add, is_fixed = made_by(value, "Add"), rewriter.known.is_fixed
    biased = [first for first, second in either_order(add) if is_fixed(second)] if add else [value]
    products = (made_by(source_of(each, "Reshape"), "Gemm", "MatMul") for each in biased)
    return any(product and is_fixed(product.inputs[1]) for product in products)


def _is_smoothed(value: ir.Value) -> bool:
    """Return whether a Mul or an Add stands before the Q. Neither form is then an epilogue, and Erf is the quicker."""
    between = (
        node for node in readers(value) if node.op_type in ("Add", "Mul") and constant(node.inputs[1]) is not None
    )
    ends = (later for node in between for step in (node, *node.successors()) for later in step.successors())
    return any(node.op_type == "QuantizeLinear" for node in ends)


def _tanh_form(rewriter: Rewriter, gelu: Gelu) -> ir.Value:
    """Spell the cube with Pow, as TensorRT matches no other way. Should it overflow, the Tanh is still right."""
    step = partial(gelu.step, rewriter)
    bent = step("Add", gelu.source, step("Mul", step("Pow", gelu.source, 3), CUBIC))
    return step("Mul", step("Mul", gelu.source, 0.5), step("Add", step("Tanh", step("Mul", bent, ROOT)), 1))
