"""The optimizer: rewrites that keep a model's answers and make its engine faster, one in each file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtkit.graph.inference import infer_types
from trtkit.graph.opsets import upgrade
from trtkit.graph.origins import Origins, set_origins
from trtkit.graph.passes.attention_scales import move_attention_scales
from trtkit.graph.passes.box_distributions import weigh_bins_in_place
from trtkit.graph.passes.clip_bounds import clips_as_bounds
from trtkit.graph.passes.flat_products import flatten_products, flatten_projections
from trtkit.graph.passes.fold_constants import fold_constants
from trtkit.graph.passes.gelu import GELU_OPSET, fuse_gelus
from trtkit.graph.passes.gelu_epilogue import gelus_as_epilogues
from trtkit.graph.passes.grouped_depthwise import group_depthwise
from trtkit.graph.passes.long_top_k import shorten_top_k
from trtkit.graph.passes.masks import narrow_masks
from trtkit.graph.passes.merged_heads import merge_heads
from trtkit.graph.passes.normalizations import RMS_OPSET, fuse_layer_norms, fuse_rms_norms
from trtkit.graph.passes.patch_embedding import patches_as_matmul
from trtkit.graph.passes.projection_shortcuts import merge_shortcuts
from trtkit.graph.passes.rewriter import Rewriter, Setting
from trtkit.graph.passes.row_moves import gather_moved_rows
from trtkit.graph.passes.sequence_first import project_batch_first
from trtkit.graph.passes.space_to_depth import stack_by_transpose
from trtkit.graph.passes.split_convolutions import split_convolutions
from trtkit.graph.passes.split_projections import split_projections
from trtkit.graph.passes.undone_concats import skip_undone_concats
from trtkit.graph.passes.unread_rows import skip_unread_rows
from trtkit.graph.passes.window_masks import windows_as_heads
from trtkit.graph.passes.window_pads import fold_pads

LEAST_OPSET = 13  # the passes read and write operators in the form that they have from here on
_SINCE = {"LayerNormalization": 17, "Gelu": GELU_OPSET, "RMSNormalization": RMS_OPSET}

Form = Literal["scaled scores", "flat INT8", "one bias", "three axes", "short TopK", "no Clip", "tanh epilogue"]
"""A form of graph that only some TensorRTs make fast."""


@dataclass(frozen=True)
class Pass:
    """One rewrite of the optimizer.

    Tuned plans store the `id`, so it never changes. `rewrite` edits the model and counts what it rewrote, and `name` is
    what the report calls those. A pass goes `either_way` if it can also make an engine slower, so that `tune` tries
    the model without it. One that `needs` a form is only for a TensorRT that makes that form fast.

    A `late` pass rewrites the model that TensorRT is given, with its Q/DQ pairs and casts. So calibration and its
    caches never see the tensors that it reshapes or cuts. The last one need not be `exact`, and then stays only if its
    error on the user's samples is small.
    """

    id: str
    name: str
    rewrite: Callable[[Rewriter], int]
    either_way: bool = False
    needs: Form | None = None
    late: bool = False
    exact: bool = True

    def apply(self, model: ir.Model, setting: Setting) -> tuple[ir.Model, int]:
        """Return a rewritten copy and the count, or the model itself if the pass finds nothing."""
        rewriter = Rewriter(model.clone(), setting)
        if not (count := self.rewrite(rewriter)):
            return model, 0
        result = rewriter.model
        result.graph.sort()
        RemoveUnusedNodesPass()(result)
        present = {node.name for node in result.graph}
        nodes = {name: originals for name, originals in rewriter.origins.nodes.items() if name in present}
        set_origins(result, Origins(nodes, rewriter.origins.tensors, rewriter.origins.channels))
        result = upgrade(result, max(_SINCE.get(node.op_type, 0) for node in result.graph))
        infer_types(result)
        return result, count


# In the order in which they run.
PASSES = (
    Pass("constant-nodes", "constant nodes", fold_constants),
    Pass("layernorm", "LayerNorm", fuse_layer_norms),
    Pass("rmsnorm", "RMSNorm", fuse_rms_norms),
    Pass("gelu", "GELU", fuse_gelus),
    Pass("attention-masks", "attention masks", narrow_masks),
    Pass("attention-scales", "attention scales", move_attention_scales, either_way=True, needs="scaled scores"),
    Pass("split-projections", "split projections", split_projections, either_way=True),
    Pass("patch-embeddings", "patch embeddings", patches_as_matmul, either_way=True),
    Pass("focus-layers", "Focus layers", stack_by_transpose, either_way=True),
    Pass("split-convolutions", "split convolutions", split_convolutions, either_way=True),
    Pass("dfl-tails", "DFL tails", weigh_bins_in_place),
    Pass("row-moves", "rolls and merges", gather_moved_rows, either_way=True),
    Pass("undone-concats", "undone Concats", skip_undone_concats, late=True),
    Pass("window-pads", "folded Pads", fold_pads, either_way=True, late=True),
    Pass("batch-first", "sequence-first projections", project_batch_first, either_way=True, late=True),
    Pass("unread-rows", "products with unread rows", skip_unread_rows, either_way=True, late=True),
    Pass("flat-products", "flattened products", flatten_products, either_way=True, late=True),
    Pass("flat-projections", "flattened projections", flatten_projections, True, needs="flat INT8", late=True),
    Pass("grouped-depthwise", "grouped depthwise layers", group_depthwise, either_way=True, late=True),
    Pass("projection-shortcuts", "projection shortcuts", merge_shortcuts, either_way=True, late=True),
    Pass("window-masks", "window masks", windows_as_heads, either_way=True, needs="one bias", late=True),
    Pass("merged-heads", "merged heads", merge_heads, either_way=True, needs="three axes", late=True),
    Pass("long-top-k", "long TopKs", shorten_top_k, either_way=True, needs="short TopK", late=True),
    Pass("clip-bounds", "Clips", clips_as_bounds, either_way=True, needs="no Clip", late=True),
    Pass("gelu-epilogues", "GELU epilogues", gelus_as_epilogues, needs="tanh epilogue", late=True, exact=False),
)
