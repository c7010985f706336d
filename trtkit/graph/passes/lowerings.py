"""The passes that a build needs, and which therefore always run: they write what TensorRT lacks as what it has."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from trtkit.graph.inference import is_standard
from trtkit.graph.normal_form import normalize
from trtkit.graph.passes import Pass
from trtkit.graph.passes.affine_grid import expand_affine_grid, is_affine_grid
from trtkit.graph.passes.antialiasing import expand_antialiasing, is_antialiased
from trtkit.graph.passes.attention import expand_attention, is_attention
from trtkit.graph.passes.branches import inline_branch, is_branch
from trtkit.graph.passes.byte_tensors import has_inner_bytes, widen_bytes
from trtkit.graph.passes.col2im import expand_col2im, is_col2im
from trtkit.graph.passes.computed_weights import has_computed_weight, store_weight
from trtkit.graph.passes.functions import expand_definition, has_definition
from trtkit.graph.passes.fused_operators import expand_fused, is_fused
from trtkit.graph.passes.integer_bias import fold_integer_bias, is_integer_bias
from trtkit.graph.passes.partial_sort import is_long_sort, shorten_sort
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.passes.sequences import is_sequence_operator, resolve_sequence
from trtkit.graph.passes.settled_nodes import fold_settled, makes_axes
from trtkit.graph.sizes import Settled


@dataclass(frozen=True)
class Lowering:
    """`rewrite` is tried on each node that `matches`, and says whether it could replace it."""

    name: str
    matches: Callable[[ir.Node], bool]
    rewrite: Callable[[Rewriter, ir.Node, Settled], bool]

    def apply(self, model: ir.Model, settled: Settled) -> tuple[ir.Model, int]:
        """A rewritten copy with the count, or the model itself if no node could be replaced."""

        def rewrite(rewriter: Rewriter) -> int:
            # A node's operands are rewritten before it is looked at. One that lay in a dropped branch has none.
            nodes = list(rewriter.model.graph.all_nodes())
            return sum(self.rewrite(rewriter, node, settled) for node in nodes if node.inputs and self.matches(node))

        result, count = Pass(self.name, rewrite).apply(model, (), 0)
        if count:
            normalize(result)
        return result, count


def lowerings(lacks: Callable[[str], bool]) -> tuple[Lowering, ...]:
    """In the order in which they run. `lacks` says whether the parser is without a type of operator."""
    return (
        Lowering("onnxruntime's fused operators", is_fused, expand_fused),
        Lowering("settled branches", is_branch, inline_branch),
        Lowering("sequences", is_sequence_operator, resolve_sequence),
        Lowering("computed weights", has_computed_weight, store_weight),
        Lowering("Attention", is_attention, expand_attention),
        Lowering("Col2Im", is_col2im, expand_col2im),
        Lowering("AffineGrid", is_affine_grid, expand_affine_grid),
        Lowering("uint8 nodes", has_inner_bytes, widen_bytes),
        Lowering("antialiased Resize", is_antialiased, expand_antialiasing),
        Lowering("INT32 biases", is_integer_bias, fold_integer_bias),
        Lowering("long sorts", is_long_sort, shorten_sort),
        Lowering(
            "settled nodes", lambda node: is_standard(node) and (makes_axes(node) or lacks(node.op_type)), fold_settled
        ),
        Lowering("newer operators", lambda node: has_definition(node) and lacks(node.op_type), expand_definition),
    )
