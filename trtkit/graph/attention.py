"""Finding attention in a graph: a product of two activations, a Softmax, and a product with the values."""

from dataclasses import dataclass

import onnx_ir as ir

from trtkit.graph.edit import constant, name_of, operand
from trtkit.graph.layers import Product, describe, is_weighted
from trtkit.graph.ops import FLOAT, LAYOUT, QDQ
from trtkit.graph.patterns import either_order, made_by, only_reader, readers
from trtkit.graph.symbolic.analysis import Analysis, is_static

_SELECTORS = ("Gather", "Slice", "Split")  # which take the values out of one projection for Q, K and V


@dataclass(frozen=True)
class Attention:
    """One attention block. It goes by the name of its first product."""

    scores: ir.Node
    softmax: ir.Node
    context: ir.Node

    @property
    def name(self) -> str:
        return name_of(self.scores)

    @property
    def node_names(self) -> list[str]:
        return [name_of(node) for node in (self.scores, self.softmax, self.context)]

    @property
    def operands(self) -> list[tuple[ir.Node, int, ir.Value]]:
        """The query, the transposed key, the probabilities and the value, each with the product that reads it."""
        products = (self.scores, self.context)
        return [(node, index, value) for node in products for index, value in enumerate(node.inputs) if value]

    @property
    def masking(self) -> list[ir.Node]:
        """The nodes between the first product and the Softmax, in order."""
        nodes = [self.scores]
        while (later := readers(nodes[-1].outputs[0])[0]) is not self.softmax:
            nodes.append(later)
        return nodes[1:]

    def has_fixed_heads(self, known: Analysis) -> bool:
        """Return whether the operands share a batch and heads, all else is fixed, and the Softmax is over the keys."""
        shapes = [known.shape(value) or () for _, _, value in self.operands]
        alike = all(len(shape) == 4 and shape[:2] == shapes[0][:2] and is_static(shape[1:]) for shape in shapes)
        return alike and self.softmax.attributes.get_int("axis", -1) in (-1, 3)

    def path_to_result(self) -> list[ir.Value]:
        """The tensors from the second product to the one in which the heads are side by side again."""
        path = [self.context.outputs[0]]
        while node := only_reader(path[-1], *LAYOUT):
            path.append(node.outputs[0])
        return path

    def layout(self) -> list[ir.Node]:
        """The Reshapes and Transposes that cut the operands into heads, and join the result's heads again."""
        nodes = [node for value in self.path_to_result()[1:] if (node := made_by(value, "Reshape", "Transpose"))]
        for value in (*self.scores.inputs, self.context.inputs[1]):
            while (node := made_by(value, "Reshape", "Transpose")) and len(readers(node.outputs[0])) == 1:
                nodes.append(node)
                value = node.inputs[0]
        return nodes

    def path_from_projection(self) -> list[ir.Value]:
        """The tensors from the value projection's result to the values, if nothing else reads those channels."""
        value = self.context.inputs[1]
        assert value is not None
        path, shared = [value], False
        while not value.is_graph_output():
            # Ahead of a selector, the other readers take other channels.
            if len(readers(value)) > 1 and not (shared and all(n.op_type in _SELECTORS for n in readers(value))):
                break
            node = made_by(value, *LAYOUT, *_SELECTORS)
            if node is None:
                return path[::-1] if _projection(value) else []
            shared = node.op_type in _SELECTORS
            if (source := node.inputs[0]) is None:
                break
            path.append(value := source)
        return []


def projection_of(value: ir.Value) -> tuple[ir.Node, Product, ir.Node | None]:
    """For the start of a `path_from_projection`: the product's node and layer, and the Add of its bias, if any."""
    found = _projection(value)
    assert found is not None
    return found


def _projection(value: ir.Value) -> tuple[ir.Node, Product, ir.Node | None] | None:
    node, add = made_by(value, "Gemm", "MatMul"), made_by(value, "Add")
    for product, bias in either_order(add) if add else ():
        if bias.is_initializer() and only_reader(product, "Add"):
            node = made_by(product, "MatMul")
    if node is None or not is_weighted(node) or not isinstance(layer := describe(node), Product):
        return None
    return (node, layer, add) if operand(node, 2) is None or constant(node.inputs[2]) is not None else None


def find_attention(model: ir.Model, quantized: bool = False) -> list[Attention]:
    """Return the blocks in float and, with `quantized`, also those whose probabilities pass a Q/DQ pair."""
    found = []
    for softmax in model.graph:
        if softmax.op_type != "Softmax" or softmax.outputs[0].dtype != FLOAT:
            continue
        probabilities = softmax.outputs[0]
        while step := only_reader(probabilities, "Cast", "Identity", "Reshape", *QDQ * quantized):
            probabilities = step.outputs[0]
        context, scores = only_reader(probabilities, "MatMul"), _first_product(softmax.inputs[0])
        if scores and context and context.inputs[0] is probabilities and not is_weighted(context):
            found.append(Attention(scores, softmax, context))
    return found


def _first_product(value: ir.Value | None, depth: int = 8) -> ir.Node | None:
    """Back through the scale, the masks and any bias for positions."""
    if value is None or len(readers(value)) != 1 or value.is_graph_output():
        return None
    if product := made_by(value, "MatMul"):
        return product if all(constant(each) is None for each in product.inputs) else None
    node = made_by(value, "Add", "Sub", "Mul", "Div", "Where", "Cast", "Identity", "Reshape") if depth else None
    return next(filter(None, (_first_product(each, depth - 1) for each in (node.inputs if node else ()))), None)
