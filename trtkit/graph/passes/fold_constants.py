"""Compute once what does not depend on the inputs, and drop what changes nothing, such as a Cast to the same type."""

import logging

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtkit.graph.edit import constant, operand
from trtkit.graph.layers import is_weighted
from trtkit.graph.normal_form import normalize
from trtkit.graph.ops import QDQ
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import made_by, scalar

MAX_ROUNDS = 4
_HIDDEN = "trtkit.kept"


def fold_constants(rewriter: Rewriter) -> int:
    model = rewriter.model
    before = {node.name for node in model.graph.all_nodes()}
    if not any(map(_may_fold, model.graph.all_nodes())):
        return 0  # which spares a plain CNN the import
    import onnxscript.optimizer

    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    # Calibration caches name the inputs of layers, so those stay too.
    kept = {*rewriter.kept, *(node.inputs[0].name for node in model.graph if is_weighted(node) and node.inputs[0])}
    kept.update(value.name for value in model.graph.outputs)
    for _ in range(MAX_ROUNDS):  # each round can settle shapes that the next one folds
        sliced = _fold_slices_of_shapes(rewriter)
        hidden = [node for node in model.graph if not node.domain and any(v.name in kept for v in node.outputs)]
        for node in hidden:
            node.domain = _HIDDEN
        model.opset_imports[_HIDDEN] = 1
        try:
            folded = onnxscript.optimizer.fold_constants(model, should_fold=_should_fold).modified
        finally:
            del model.opset_imports[_HIDDEN]
            for node in hidden:
                node.domain = ""
        if not (sliced or folded):
            break
        normalize(model)
    RemoveUnusedNodesPass()(model)
    return len(before - {node.name for node in model.graph.all_nodes()})


def _may_fold(node: ir.Node) -> bool:
    fixed = all(value is None or value.is_initializer() for value in node.inputs)
    return fixed or node.op_type in (
        "Cast",
        "CastLike",
        "Dropout",
        "Identity",
        "If",
        "Shape",
        "Size",
        "SplitToSequence",
    )


def _should_fold(node: ir.Node) -> bool | None:
    """None leaves it to the library's limits on size."""
    return False if node.op_type in QDQ or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) else None


def _fold_slices_of_shapes(rewriter: Rewriter) -> bool:
    """The fixed part of a shape that is partly dynamic, such as a head's size. The library folds only Gather there."""
    folded = False
    for node in rewriter.nodes("Slice"):
        shape, start, end = made_by(node.inputs[0], "Shape"), scalar(operand(node, 1)), constant(operand(node, 2))
        source = shape.inputs[0] if shape and not shape.attributes else None
        if source is None or source.shape is None or start is None or end is None or not rewriter.may_remove([node]):
            continue
        sizes = source.shape[int(start) : int(end.item())]
        if (operand(node, 4) is None or scalar(operand(node, 4)) == 1) and all(isinstance(each, int) for each in sizes):
            folded |= bool(node.outputs[0].uses())
            node.outputs[0].replace_all_uses_with(rewriter.constant(f"{node.name}/sizes", np.array(sizes, np.int64)))
    return folded
