"""Lowers AffineGrid, which TensorRT lacks, to a sum of the positions along each axis times a column of the matrix."""

import numpy as np
import onnx_ir as ir

from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.ops import FLOAT


def expand_affine_grid(op: Expansion, node: ir.Node) -> bool:
    matrix, size = node.inputs
    if (rank := (op.settled.shape(size) or (-1,))[0] - 2) < 0:
        return False
    one = np.float32(1)
    # The columns are for the width first, and the last is the shift.
    spread = op("Unsqueeze", op("Cast", matrix, to=FLOAT), list(range(1, rank + 1)))
    grid = op("Gather", spread, rank, axis=-1)
    for column in range(rank):
        count = op("Gather", size, rank + 1 - column)
        length, doubled = (op("Cast", each, to=FLOAT) for each in (count, op("Mul", op("Range", 0, count, 1), 2)))
        if node.attributes.get_int("align_corners", 0):
            places = op("Div", doubled, op("Max", op("Sub", length, one), one))
        else:
            places = op("Div", op("Add", doubled, one), length)
        places = op("Reshape", op("Sub", places, one), [-1] + [1] * (column + 1))
        grid = op("Add", grid, op("Mul", places, op("Gather", spread, column, axis=-1)))
    return op.finish(op("Cast", grid, to=op.dtype))
