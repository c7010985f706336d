"""An antialiased Resize, which TensorRT lacks, as a matrix product along each axis whose size changes."""

import string

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, operand
from trtkit.graph.passes.expansion import Expansion
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.sizes import Settled

_MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


def is_antialiased(node: ir.Node) -> bool:
    return node.op_type == "Resize" and not node.domain and bool(node.attributes.get_int("antialias", 0))


def expand_antialiasing(rewriter: Rewriter, node: ir.Node, settled: Settled) -> bool:
    source, attributes = node.inputs[0], node.attributes
    if attributes.get_string("mode", "nearest") == "nearest":
        del attributes["antialias"]  # which means nothing there
        return True
    scales = _scales(node, settled)
    if scales is None or attributes.get_string("coordinate_transformation_mode", "half_pixel") not in _MODES:
        return False
    before, after = (settled.shape(each, list(scales)) or () for each in (source, node.outputs[0]))
    if not after or any(min(before[axis], after[axis]) < 0 for axis in scales):
        return False
    op, weight, letters = Expansion(rewriter, node), constant(source), string.ascii_lowercase[: len(before)]
    for axis, scale in scales.items():
        matrix = _matrix(node, before[axis], after[axis], scale)
        if weight is not None:
            weight = np.moveaxis(np.tensordot(matrix, weight.astype(float), (1, axis)), 0, axis)
        else:
            # As a MatMul it would count as one of the model's layers, and be quantized.
            equation = f"{letters},z{letters[axis]}->{letters.replace(letters[axis], 'z')}"
            source = op("Einsum", source, matrix.astype(op.dtype.numpy()), equation=equation)
    return op.finish(source if weight is None else op.tensor(weight.astype(op.dtype.numpy(), order="C")))


def _scales(node: ir.Node, settled: Settled) -> dict[int, float] | None:
    """By axis, for those that are resized."""
    source, given = node.inputs[0], operand(node, 2)
    if (shape := settled.shape(source, [])) is None:
        return None
    axes = [axis % len(shape) for axis in node.attributes.get_ints("axes", range(len(shape)))]
    if operand(node, 3) is None:
        scales = settled.value(given)
        return None if scales is None else {a: float(s) for a, s in zip(axes, scales, strict=True) if s != 1}
    # A batch that may vary is passed on, and not resized.
    axes = [axis for axis in axes if axis or shape[0] >= 0 or len(shape) < 3]
    before, after = (settled.shape(each, axes) for each in (source, node.outputs[0]))
    if before is None or after is None or any(min(before[axis], after[axis]) <= 0 for axis in axes):
        return None
    found = {axis: after[axis] / before[axis] for axis in axes}
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch":
        if (sizes := settled.value(node.inputs[3])) is None or len(sizes) != len(axes):
            return None
        ratios = [size / before[axis] for axis, size in zip(axes, sizes.tolist(), strict=True)]
        found = dict.fromkeys(axes, min(ratios) if policy == "not_larger" else max(ratios))
    return {axis: scale for axis, scale in found.items() if scale != 1}


def _matrix(node: ir.Node, before: int, after: int, scale: float) -> Array:
    """The share that each old position has in each new one. Shrinking widens the filter."""
    attributes = node.attributes
    centres = _centres(attributes.get_string("coordinate_transformation_mode", "half_pixel"), before, after, scale)
    reach = int(np.ceil(2 / min(scale, 1))) + 1
    places = np.arange(0, before) if attributes.get_int("exclude_outside", 0) else np.arange(-reach, before + reach)
    distance = np.abs(places - centres[:, np.newaxis]) * min(scale, 1)
    if attributes.get_string("mode") == "cubic":
        a = attributes.get_float("cubic_coeff_a", -0.75)
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        shares = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    else:
        shares = np.maximum(1 - distance, 0)
    matrix = np.zeros((before, after))
    np.add.at(matrix, places.clip(0, before - 1), (shares / shares.sum(1, keepdims=True)).T)
    return np.ascontiguousarray(matrix.T)


def _centres(mode: str, before: int, after: int, scale: float) -> Array:
    index = np.arange(after, dtype=float)
    if mode == "asymmetric":
        return index / scale
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and after == 1):
        return index * (before - 1) / max(after - 1, 1)
    shift = (before - after / scale) / 2 if mode == "half_pixel_symmetric" else 0
    return (index + 0.5) / scale - 0.5 + shift
