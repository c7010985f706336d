"""The convolution that cuts a picture into patches, as a matrix product.

TensorRT has no good kernel for a large window over three channels. For ViT-B/16 the product takes half the time of
the convolution in FP16, and a sixth in INT8.
"""

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import name_of, operand
from trtkit.graph.layers import is_weighted, weight_of
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import only_reader
from trtkit.graph.symbolic.algebra import product

MIN_PATCH = 4
MIN_PATCH_FOR_MAPS = 8  # where the result must be transposed back into a feature map


def patches_as_matmul(rewriter: Rewriter) -> int:
    stems, computed = [], set[ir.Node]()
    for node in rewriter.model.graph:
        is_first = not computed.intersection(node.predecessors())
        if is_weighted(node) or not is_first:
            computed.add(node)
        if is_first and node.op_type == "Conv" and is_weighted(node):
            stems.append(node)
    return sum(_rewrite(rewriter, node) for node in stems if _takes_patches(node))


def _takes_patches(conv: ir.Node) -> bool:
    weight, attributes = weight_of(conv), conv.attributes
    return (
        weight.ndim == 4
        and weight.dtype == np.float32
        and min(weight.shape[2:]) >= MIN_PATCH
        and tuple(attributes.get_ints("strides", ())) == weight.shape[2:]
        and attributes.get_int("group", 1) == 1
        and set(attributes.get_ints("dilations", [1])) == {1}
        and not any(attributes.get_ints("pads", ()))
        and attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    )


def _rewrite(rewriter: Rewriter, conv: ir.Node) -> bool:
    picture, bias, weight, result = conv.inputs[0], operand(conv, 2), weight_of(conv), conv.outputs[0]
    height, width = rewriter.known.size(picture, 2), rewriter.known.size(picture, 3)
    outputs, channels, tall, wide = weight.shape
    to_tokens = _to_channels_last(result, rewriter)
    if picture is None or not height or not width or (min(tall, wide) < MIN_PATCH_FOR_MAPS and not to_tokens):
        return False
    rows, columns = height // tall, width // wide

    def reshape(value: ir.Value, role: str, *shape: int) -> ir.Value:
        return rewriter.add("Reshape", [value, np.array([0, *shape], np.int64)], [conv], role)

    value = picture
    if height % tall or width % wide:
        bounds = ([0, 0], [rows * tall, columns * wide], [2, 3])
        value = rewriter.add("Slice", [value, *(np.array(each, np.int64) for each in bounds)], [conv], "cropped")
    value = reshape(value, "grid", channels, rows, tall, columns, wide)
    value = rewriter.add("Transpose", [value], [conv], "by_patch", perm=[0, 2, 4, 1, 3, 5])
    value = reshape(value, "patches", rows * columns, channels * tall * wide)
    rewriter.origins.tensors[name_of(value)] = name_of(picture)
    value = rewriter.add("MatMul", [value, np.ascontiguousarray(weight.reshape(outputs, -1).T)], [conv], "product")
    if bias is not None:
        value = rewriter.add("Add", [value, bias], [conv], "biased")
    as_map = reshape(value, "map", rows, columns, outputs)
    if to_tokens:
        rewriter.replace(to_tokens[-1].outputs[0], value if len(to_tokens) == 2 else as_map)
    # The convolution's own result is now unused, unless it is a feature map or its shape is read.
    rewriter.replace(result, rewriter.add("Transpose", [as_map], [conv], "planar", perm=[0, 3, 1, 2]))
    return True


def _to_channels_last(result: ir.Value, rewriter: Rewriter) -> list[ir.Node]:
    """The Transpose that follows, with the Reshape before it if that flattens the map into tokens."""
    nodes, order = [], [0, 2, 3, 1]
    if flatten := only_reader(result, "Reshape"):
        planar = rewriter.known.shape(result)
        if planar is None or rewriter.known.shape(flatten.outputs[0]) != (*planar[:2], product(planar[2:])):
            return []
        nodes, order = [flatten], [0, 2, 1]
    transpose = only_reader(nodes[0].outputs[0] if nodes else result, "Transpose")
    if transpose is None or list(transpose.attributes.get_ints("perm", ())) != order:
        return []
    return [*nodes, transpose] if result.name not in rewriter.kept and rewriter.may_remove(nodes) else []
