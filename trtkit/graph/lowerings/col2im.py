"""Lowers Col2Im, which TensorRT lacks, to a Transpose if the blocks tile the picture, and else to a ConvTranspose."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.lowerings.expansion import Expansion


def expand_col2im(op: Expansion, node: ir.Node) -> bool:
    columns, size_operand, block_operand = node.inputs
    block, shape = op.settled.value(block_operand), op.settled.shape(columns, [1])
    if block is None or len(block) > 3 or shape is None or shape[1] < 0:
        return False
    rank, taps = len(block), math.prod(block.tolist())
    strides, dilations = (np.array(node.attributes.get_ints(name, [1] * rank)) for name in ("strides", "dilations"))
    before, after = np.reshape(node.attributes.get_ints("pads", [0] * 2 * rank), (2, rank))
    # The number of blocks along each axis is (size + slack) // stride.
    slack = before + after - dilations * (block - 1) - 1 + strides
    fixed = op.settled.value(size_operand)
    size = op.tensor(size_operand if fixed is None else fixed)
    counts = (
        op("Div", op("Add", size, slack.tolist()), strides.tolist()) if fixed is None else (fixed + slack) // strides
    )
    channels = shape[1] // taps
    if np.array_equal(strides, block) and np.all(dilations == 1):
        blocks = op("Reshape", columns, _shape(op, [-1, *block.tolist()], counts))
        order = [0, *(axis for index in range(1, rank + 1) for axis in (rank + index, index))]
        covered = op("Mul", counts, block) if isinstance(counts, ir.Value) else counts * block
        canvas = op("Reshape", op("Transpose", blocks, perm=order), _shape(op, [-1, 1], covered))
    else:
        # TensorRT-RTX cannot both stride and dilate, so the kernel has the gaps itself.
        kernel = np.zeros((taps, 1, *(dilations * (block - 1) + 1)), op.dtype.numpy())
        kernel[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = np.eye(taps).reshape(taps, 1, *block)
        planes = op("Reshape", columns, _shape(op, [-1, taps], counts))
        canvas = op("ConvTranspose", planes, kernel, strides=strides.tolist())
    # The blocks may stop short of the picture's end, by less than a stride.
    if fixed is None or before.any() or after.any() or np.any((fixed + slack) % strides):
        canvas = op("Pad", canvas, [0] * (rank + 4) + (strides - 1).tolist())
        ends = op("Add", size, before.tolist()) if fixed is None else fixed + before
        canvas = op("Slice", canvas, before.tolist(), ends, list(range(2, rank + 2)))
    return op.finish(op("Reshape", canvas, _shape(op, [-1, channels], size if fixed is None else fixed)))


def _shape(op: Expansion, first: Sequence[int], rest: ir.Value | Array) -> ir.Value | list[int]:
    return op("Concat", first, rest, axis=0) if isinstance(rest, ir.Value) else [*first, *rest.tolist()]
