"""The arithmetic that makes the places at which a tensor is sampled. FP16 has steps of a whole pixel from 1024 on."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from trtkit.graph.ops import MOVING, floats
from trtkit.graph.sizes import sizing_operands

# Their second operand holds coordinates or indices.
_SAMPLERS = ("GridSample", "MaxRoiPool", "RoiAlign", "Resize")
_INDEXERS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
# Pooling and Relu belong to the layers that predict an offset, which is small and loses little.
_ARITHMETIC = MOVING - {"GlobalMaxPool", "MaxPool", "Relu", "TopK"} | {
    "Abs", "Add", "AffineGrid", "Atan", "Cast", "Ceil", "Clip", "Cos", "Div", "Floor", "Log", "Mod", "Mul", "Neg",
    "Pow", "Reciprocal", "Resize", "Round", "ScatterND", "Sigmoid", "Sin", "Sqrt", "Sub", "Sum", "Tanh",
}  # fmt: skip
MAX_TRANSFORM = 4  # the side of a homogeneous matrix in three dimensions


def coordinate_nodes(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Yield the nodes that lead to a sampler's grid, or to an index or size, from the layers that predict them."""
    places: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if places.intersection(node.outputs) and (node.op_type in _ARITHMETIC or _is_transform(node)):
            yield node
            places.update(floats(node.inputs) or node.inputs)
        places.update(value for value in sizing_operands(node) if not floats([value]))
        if node.op_type in (*_SAMPLERS, *_INDEXERS):
            places.update(node.inputs[1:2])
        elif node.op_type == "NonMaxSuppression":  # whose boxes are often moved apart by their classes
            places.add(node.inputs[0])


def _is_transform(node: ir.Node) -> bool:
    """Return whether it multiplies points by a camera's or an affine matrix."""
    shapes = [list(value.shape or ()) if value else [] for value in node.inputs]
    summed = (*shapes[0][-1:], *shapes[1][-2:-1]) if node.op_type == "MatMul" else ()
    return any(isinstance(size, int) and size <= MAX_TRANSFORM for size in summed)
