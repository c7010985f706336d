"""One projection for attention's queries, keys and values, as timm has it, as one for each.

TensorRT joins the three again in the layout that its attention kernel reads. Given one, it copies each part out.
"""

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, name_of, operand
from trtkit.graph.layers import is_weighted, weight_of
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import integers, only_reader, readers, scalar, shape_is_read
from trtkit.graph.symbolic.analysis import Analysis

_PARTS_FIRST = [2, 0, 3, 1, 4]  # from batch, tokens, part, heads and channels


def split_projections(rewriter: Rewriter) -> int:
    count = 0
    for product in filter(is_weighted, rewriter.nodes("MatMul")):
        weight, add = weight_of(product), only_reader(product.outputs[0], "Add")
        bias = next((array for array in map(constant, add.inputs) if array is not None), None) if add else None
        nodes = [product, add] if add else [product]
        reshape = only_reader(nodes[-1].outputs[0], "Reshape")
        transpose = only_reader(reshape.outputs[0], "Transpose") if reshape else None
        if reshape is None or transpose is None or list(transpose.attributes.get_ints("perm", ())) != _PARTS_FIRST:
            continue
        shape = [rewriter.known.size(reshape.outputs[0], axis) or 0 for axis in (2, 3, 4)]
        if (
            weight.ndim != 2
            or shape[0] != 3
            or np.prod(shape) != weight.shape[1]
            or not _keeps_tokens(reshape, rewriter.known)
        ):
            continue
        parts, cuts = _parts(transpose.outputs[0], rewriter.known)
        chain = [*nodes, reshape, transpose, *cuts]
        if sorted(parts) != [0, 1, 2] or (add and (bias is None or bias.shape != weight.shape[1:])):
            continue
        if not rewriter.may_remove(chain, *parts.values()) or any(map(shape_is_read, chain[: -len(cuts)])):
            continue
        for index, result in parts.items():
            start, end = index * weight.shape[1] // 3, (index + 1) * weight.shape[1] // 3
            role = f"channels_{start}"
            value = rewriter.add("MatMul", [product.inputs[0], weight[:, start:end].copy()], [product], role)
            rewriter.origins.channels[name_of(value)] = start, end
            if add and bias is not None:
                value = rewriter.add("Add", [bias[start:end].copy(), value], [add], role)
            value = rewriter.add("Reshape", [value, np.array([0, 0, *shape[1:]], np.int64)], [reshape], role)
            rewriter.replace(result, rewriter.add("Transpose", [value], [transpose], role, perm=[0, 2, 1, 3]))
        count += 1
    return count


def _keeps_tokens(reshape: ir.Node, known: Analysis) -> bool:
    """Whether the Reshape only cuts up the channels."""
    source, result = known.shape(reshape.inputs[0]) or (), known.shape(reshape.outputs[0]) or ()
    return len(source) == 3 and source[:2] == result[:2]


def _parts(stacked: ir.Value, known: Analysis) -> tuple[dict[int, ir.Value], list[ir.Node]]:
    """The tensors that are taken from the first axis, by their index, and the nodes that take them."""
    pieces: list[tuple[float | None, ir.Value]] = []
    parts: list[tuple[float | None, ir.Value]] = []
    cuts = readers(stacked)
    for cut in cuts:
        first_axis = cut.attributes.get_int("axis", 0) == 0
        if cut.op_type == "Gather" and first_axis and known.shape(cut.inputs[1]) == ():
            parts.append((scalar(cut.inputs[1]), cut.outputs[0]))
        elif cut.op_type == "Split" and first_axis and len(cut.outputs) == 3:
            pieces += enumerate(cut.outputs)
        elif cut.op_type == "Slice" and scalar(operand(cut, 3)) == 0 and known.size(cut.outputs[0], 0) == 1:
            pieces.append((scalar(cut.inputs[1]), cut.outputs[0]))
        else:
            return {}, []
    for index, piece in pieces:
        squeeze = only_reader(piece, "Squeeze")
        if squeeze is None or integers(squeeze, "axes", 1) != [0]:
            return {}, []
        parts.append((index, squeeze.outputs[0]))
        cuts.append(squeeze)
    return {int(index): value for index, value in parts if index is not None and len(parts) == 3}, cuts
