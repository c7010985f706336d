"""The lowerings, which replace what TensorRT lacks with what it has. A build needs them, so they always run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from trtkit.core.shapes import ShapeProfile
from trtkit.graph.dimensions import fix_sizes
from trtkit.graph.lowerings import folding, spellings
from trtkit.graph.lowerings.affine_grid import expand_affine_grid
from trtkit.graph.lowerings.antialiasing import expand_antialiasing, is_antialiased
from trtkit.graph.lowerings.attention import expand_attention
from trtkit.graph.lowerings.byte_tensors import has_inner_bytes, widen_bytes
from trtkit.graph.lowerings.col2im import expand_col2im
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.lowerings.functions import expand_definition, has_definition
from trtkit.graph.lowerings.fused_operators import expand_fused, is_fused
from trtkit.graph.lowerings.partial_sort import is_long_sort, shorten_sort
from trtkit.graph.lowerings.sequences import RESOLVED_OPERATORS, resolve_sequence
from trtkit.graph.normal_form import normalize
from trtkit.graph.passes import Pass
from trtkit.graph.passes.rewriter import Rewriter, Setting
from trtkit.graph.settled import Settled
from trtkit.graph.symbolic.analysis import Axis


class Lowered(NamedTuple):
    """A model in which so many `nodes` were replaced. The dynamic axes on whose size that relied are `fixed`."""

    model: ir.Model
    nodes: int
    fixed: dict[Axis, int]


@dataclass(frozen=True)
class Lowering:
    """One lowering. `rewrite` is tried on each node that `matches`, and returns whether it replaced it."""

    name: str
    matches: Callable[[ir.Node], bool]
    rewrite: Callable[[Expansion, ir.Node], bool]

    def apply(self, model: ir.Model, profiles: Sequence[ShapeProfile], within_ranges: bool) -> Lowered:
        """Return a rewritten copy, or the model itself if no node could be replaced. See `Settled`."""
        fixed: dict[Axis, int] = {}

        def rewrite(rewriter: Rewriter) -> int:
            count, settled = 0, Settled(rewriter.model, profiles, within_ranges)
            # A node's operands are rewritten before it is looked at. One that lay in a dropped branch has none.
            for node in list(rewriter.model.graph.all_nodes()):
                settled.relied_on.clear()
                if node.inputs and self.matches(node) and self.rewrite(Expansion(rewriter, node, settled), node):
                    count += 1
                    fixed.update(settled.relied_on)
            return count

        result, count = Pass(self.name, self.name, rewrite).apply(model, Setting())
        if count:
            fix_sizes(result, fixed)
            normalize(result)
        return Lowered(result, count, fixed)


def _of_type(*op_types: str) -> Callable[[ir.Node], bool]:
    return lambda node: node.op_type in op_types and not node.domain


def lowerings(lacks: Callable[[str], bool]) -> tuple[Lowering, ...]:
    """Return the lowerings in the order in which they run. `lacks` says whether the parser lacks an operator."""
    return (
        Lowering("onnxruntime's fused operators", is_fused, expand_fused),
        Lowering("settled branches", _of_type("If"), folding.inline_branch),
        Lowering("sequences", _of_type(*RESOLVED_OPERATORS), resolve_sequence),
        Lowering("computed weights", folding.has_computed_weight, folding.store_weight),
        Lowering("Attention", _of_type("Attention"), expand_attention),
        Lowering("Col2Im", _of_type("Col2Im"), expand_col2im),
        Lowering("AffineGrid", _of_type("AffineGrid"), expand_affine_grid),
        Lowering("Einsum's capitals", spellings.has_capitals, spellings.rename_letters),
        Lowering("flat STFT signals", spellings.has_flat_signal, spellings.add_signal_axis),
        Lowering("zero points", spellings.has_zero_point, spellings.centre_on_zero),
        Lowering("uint8 nodes", has_inner_bytes, widen_bytes),
        Lowering("antialiased Resize", is_antialiased, expand_antialiasing),
        Lowering("INT32 biases", folding.is_integer_bias, folding.fold_integer_bias),
        Lowering("long sorts", is_long_sort, shorten_sort),
        Lowering("settled nodes", partial(folding.needs_constant, lacks), folding.fold_settled),
        Lowering("newer operators", lambda node: has_definition(node) and lacks(node.op_type), expand_definition),
    )
