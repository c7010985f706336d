"""A Pad of zeros before a MaxPool as the pool's own padding, and that of any convolution beside it.

The stems of Keras's ResNet and of HGNet are exported so. TensorRT 8.6 copies the whole tensor for such a Pad, in FP32.
One that only convolutions read it folds by itself.
"""

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, operand
from trtkit.graph.ops import floats
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import made_by, scalar
from trtkit.graph.symbolic.analysis import is_static


def fold_pads(rewriter: Rewriter) -> int:
    count = 0
    for pad in rewriter.nodes("Pad"):
        source, padded, pads = pad.inputs[0], pad.outputs[0], _spatial_pads(pad)
        windows = padded.consumers()
        pools = [node for node in windows if node.op_type == "MaxPool"]
        fit = pads and pools and all(_takes(rewriter, node, padded, pads) for node in windows)
        if not fit or not rewriter.may_remove([pad]):
            continue
        for pool in () if made_by(source, "Relu") else pools:
            rewriter.follow(pool.outputs[0], "Max", [_border(rewriter, pool, padded, pads)], [pool], "border")
        for node in windows:
            own = node.attributes.get_ints("pads", [0] * len(pads))
            node.attributes["pads"] = ir.AttrInt64s("pads", np.add(own, pads).tolist())
            node.attributes.pop("auto_pad", None)
            node.replace_input_with(0, source)
        count += 1
    return count


def _spatial_pads(pad: ir.Node) -> list[int]:
    """Return the zeros that a Pad adds before and then after each spatial axis, or nothing if it does anything else."""
    pads, filler = constant(operand(pad, 1)), operand(pad, 2)
    zeros = pad.attributes.get_string("mode", "constant") == "constant" and (filler is None or scalar(filler) == 0)
    if pads is None or not zeros or operand(pad, 3) is not None or (sides := pads.reshape(2, -1))[:, :2].any():
        return []
    return sides[:, 2:].ravel().tolist() if (sides >= 0).all() else []


def _takes(rewriter: Rewriter, node: ir.Node, padded: ir.Value, pads: list[int]) -> bool:
    """Return whether a reader can pad for itself. A MaxPool needs a value of its input in each window."""
    attributes = node.attributes
    if node.domain or node.graph is not padded.graph or node.inputs[0] is not padded or padded in node.inputs[1:]:
        return False
    if attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    if node.op_type != "MaxPool" or len(node.outputs) > 1:
        return node.op_type == "Conv"
    kernel, shape = attributes.get_ints("kernel_shape", ()), rewriter.known.shape(padded) or ()
    rounds = attributes.get_int("ceil_mode", 0) and set(attributes.get_ints("strides", [1])) != {1}
    plain = not (rounds or any(attributes.get_ints("pads", ()))) and set(attributes.get_ints("dilations", [1])) == {1}
    fixed = len(shape) > 2 and is_static(shape[2:])
    return plain and fixed and bool(floats([padded])) and all(np.less(pads, [*kernel, *kernel]))


def _border(rewriter: Rewriter, pool: ir.Node, padded: ir.Value, pads: list[int]) -> Array:
    """Return the least that each window gave: 0 where it reached the zeros, which a MaxPool's own padding is not."""
    kernel = pool.attributes.get_ints("kernel_shape", ())
    strides = pool.attributes.get_ints("strides", [1] * len(kernel))
    inside = np.ones((1, 1), bool)
    for axis, (taps, stride) in enumerate(zip(kernel, strides, strict=True)):
        size = rewriter.known.size(padded, axis + 2) or 0
        starts = np.arange(0, size - taps + 1, stride)
        inside = inside[..., None] & (starts >= pads[axis]) & (starts + taps <= size - pads[axis + len(kernel)])
    assert padded.dtype is not None
    return np.where(inside, -np.inf, 0).astype(padded.dtype.numpy())
