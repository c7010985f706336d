"""Reading a graph by its structure, whichever way an exporter spelt it."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, operand
from trtkit.graph.symbolic.analysis import Analysis, is_static
from trtkit.graph.symbolic.operands import Operands, Shape, UnknownError
from trtkit.graph.symbolic.shapes import slices


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes a value, if it is a standard one of these types."""
    node = None if value is None else value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a tensor's values, and not only its shape."""
    return [node for node in value.consumers() if node.op_type not in ("Shape", "Size")]


def shape_is_read(node: ir.Node) -> bool:
    """If so, the node stays in the graph even once nothing reads its values."""
    return len(readers(node.outputs[0])) != len(node.outputs[0].consumers())


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads a tensor, if it is a standard one of these types and the tensor is no output."""
    found = readers(value)
    if len(found) != 1 or value.is_graph_output() or found[0].graph is not value.graph:
        return None
    return found[0] if not found[0].domain and found[0].op_type in op_types else None


def scalar(value: ir.Value | None) -> float | None:
    """A constant that holds one number, and adds no axis when it is broadcast against a tensor that has any."""
    if value is None or value.const_value is None or value.const_value.size != 1 or len(value.const_value.shape) > 1:
        return None
    return float(value.const_value.numpy().item())


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The two operands of an Add or a Mul, both ways round."""
    first, second = node.inputs
    assert first is not None and second is not None
    yield first, second
    yield second, first


def integers(node: ir.Node, attribute: str, index: int) -> list[int] | None:
    """Axes or sizes, which are an attribute in older opsets and an input in newer ones. None if they are not fixed."""
    if attribute in node.attributes:
        return list(node.attributes[attribute].as_ints())
    array = constant(operand(node, index))
    return None if array is None else [int(number) for number in array.reshape(-1)]


def fixed_cuts(node: ir.Node, known: Analysis) -> dict[int, slice]:
    """Return a Slice's cuts by axis if all are fixed and run forwards, and otherwise none."""
    try:
        cuts = slices(Operands(node, known))
    except UnknownError:
        return {}
    plain = all(is_static(cut) and cut[2] > 0 for cut in cuts.values())
    return {axis: slice(*cut) for axis, cut in cuts.items()} if plain else {}


def scaling(value: ir.Value | None) -> tuple[ir.Node, ir.Value, float] | None:
    """Return the node that makes a tensor for one reader by scaling another, with that other and the factor."""
    node = made_by(value, "Mul", "Div")
    if node is None or len(readers(node.outputs[0])) != 1:
        return None
    for source, other in either_order(node):
        if (number := scalar(other)) and (node.op_type == "Mul" or other is node.inputs[1]):
            return node, source, number if node.op_type == "Mul" else 1 / number
    return None


def constant_shape(old: Shape, new: Shape | None) -> Array | None:
    """Return the constant with which a Reshape gives a tensor a new shape, if there is one.

    0 or -1 stands for each size that varies. Never both, which fails on an empty tensor.
    """
    if not new or 0 in new:
        return None
    varying = [axis for axis, size in enumerate(new) if not isinstance(size, int)]
    copied = all(old[axis : axis + 1] == new[axis : axis + 1] for axis in varying)
    if not copied and len(varying) > 1:
        return None
    return np.array([(0 if copied else -1) if axis in varying else size for axis, size in enumerate(new)], np.int64)
