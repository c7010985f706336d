"""Compute once what does not depend on the inputs, and drop what changes nothing, such as a Cast to the same type."""

import math

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtkit.graph.edit import is_used, name_of, operand
from trtkit.graph.layers import is_weighted
from trtkit.graph.ops import QDQ, is_random
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import constant_shape, made_by
from trtkit.graph.symbolic.analysis import Analysis, is_static

MAX_STORED = 1 << 22  # elements of a new constant: three times the shift mask of Swin-L at 384 pixels


def fold_constants(rewriter: Rewriter) -> int:
    model = rewriter.model
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    before = {node.name for node in model.graph.all_nodes()}
    # Calibration caches name the inputs of layers, so those stay too.
    kept = {*rewriter.kept, *(node.inputs[0].name for node in model.graph if is_weighted(node) and node.inputs[0])}
    free = {node for node in nodes if not any(value.name in kept or value.is_graph_output() for value in node.outputs)}
    for node in nodes:
        _simplify(rewriter, node)
        if node in free and _changes_nothing(node, rewriter.known):
            assert node.inputs[0] is not None
            node.outputs[0].replace_all_uses_with(node.inputs[0])
    _store_constants(rewriter, nodes, free)
    RemoveUnusedNodesPass()(model)
    return len(before - {node.name for node in model.graph.all_nodes()})


def _simplify(rewriter: Rewriter, node: ir.Node) -> None:
    """Free a node from an operand of which it needs only what is known."""
    known = rewriter.known
    if node.op_type == "CastLike" and (dtype := known.dtype(node.inputs[1])):
        node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", dtype)
        node.resize_inputs(1)
    elif node.op_type == "Reshape" and (source := _transposed_in_pieces(rewriter, node)):
        rank = known.rank(source)
        node.op_type = "Transpose"
        node.attributes.clear()
        node.attributes["perm"] = ir.AttrInt64s("perm", [*range(rank - 2), rank - 1, rank - 2])
        node.resize_inputs(1)
        node.replace_input_with(0, source)
    elif node.op_type == "Reshape" and not known.is_fixed(node.inputs[1]):
        shape = constant_shape(known.shape(node.inputs[0]) or (), known.shape(node.outputs[0]))
        if shape is not None:
            node.replace_input_with(1, rewriter.constant(f"{node.name}/shape", shape))
            node.attributes.pop("allowzero", None)


def _transposed_in_pieces(rewriter: Rewriter, reshape: ir.Node) -> ir.Value | None:
    """Return the tensor whose last two axes a Reshape ends up swapping, as torch's default exporter writes keys."""
    known, turn = rewriter.known, made_by(reshape.inputs[0], "Transpose")
    merge = turn and made_by(turn.inputs[0], "Reshape")
    if not (turn and merge) or list(turn.attributes.get_ints("perm", ())) != [0, 2, 1]:
        return None
    source, merged = known.shape(merge.inputs[0]) or (), known.shape(merge.outputs[0]) or ()
    swapped = len(source) > 2 and known.shape(reshape.outputs[0]) == (*source[:-2], source[-1], source[-2])
    return merge.inputs[0] if swapped and merged[1:] == source[-2:] and rewriter.may_remove([merge, turn]) else None


def _changes_nothing(node: ir.Node, known: Analysis) -> bool:
    if node.op_type in ("Dropout", "Identity"):
        return not (is_random(node) or is_used(node, 1))
    if node.op_type == "Cast":
        return known.dtype(node.inputs[0]) == node.attributes["to"].as_int()
    if node.op_type == "Pad":
        return (pads := known.value(operand(node, 1))) is not None and not pads.any()
    if node.op_type == "Slice":
        forwards = operand(node, 4) is None or ((steps := known.value(node.inputs[4])) is not None and min(steps) > 0)
        return forwards and (shape := known.shape(node.inputs[0])) is not None and shape == known.shape(node.outputs[0])
    if node.op_type in ("Expand", "Reshape") or (node.op_type == "Concat" and len(node.inputs) == 1):
        return (shape := known.shape(node.inputs[0])) is not None and shape == known.shape(node.outputs[0])
    return False


def _store_constants(rewriter: Rewriter, nodes: list[ir.Node], free: set[ir.Node]) -> None:
    """Replace the last tensors of each constant computation. What follows a Q/DQ pair or a kept tensor is not one."""
    known, staying = rewriter.known, set[ir.Node]()
    for node in nodes:
        follows = node.op_type not in ("Shape", "Size") and staying.intersection(node.predecessors())
        if (node not in free or node.op_type in QDQ or follows) and known.is_fixed(node.outputs[0]):
            staying.add(node)
    gone: set[ir.Node] = set()
    for node in reversed(nodes):
        if node not in free or node in staying:
            continue
        for value in node.outputs:
            if gone.issuperset(value.consumers()) or not known.is_fixed(value):
                continue
            small = is_static(shape := known.shape(value)) and math.prod(shape or ()) <= MAX_STORED
            if small and (array := known.value(value)) is not None:
                name, value.name = name_of(value), rewriter.name(f"{value.name}/replaced")
                value.replace_all_uses_with(stored := rewriter.constant(f"{name}/stored", array))
                stored.name = name
        if gone.issuperset(node.successors()):
            gone.add(node)
