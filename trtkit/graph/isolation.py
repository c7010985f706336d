"""One node as a model of its own, to ask a parser about that node alone."""

import onnx_ir as ir

from trtkit.graph.edit import name_of
from trtkit.graph.ops import subgraphs
from trtkit.graph.sizes import sizing_operands


def form_of(node: ir.Node) -> object:
    """Return a key that is equal for nodes which a parser either all takes or all refuses."""
    types = tuple(value and (value.dtype, len(value.shape or ()), value.is_initializer()) for value in node.inputs)
    return node.domain, node.op_type, str(list(node.attributes.values())), types, len(node.outputs)


def alone(model: ir.Model, node: ir.Node) -> ir.Model | None:
    """Return a model of this node alone, or None if it cannot be judged without those around it."""
    operands = list(dict.fromkeys(value for value in node.inputs if value is not None))
    known = all(isinstance(value.type, ir.TensorType) and value.shape is not None for value in operands)
    if subgraphs(node) or not known or not all(value.is_initializer() for value in sizing_operands(node)):
        return None
    copies = {v: ir.Value(name=name_of(v), type=v.type, shape=v.shape, const_value=v.const_value) for v in operands}
    results = [ir.Value(name=value.name, type=value.type) for value in node.outputs]
    inputs = [None if value is None else copies[value] for value in node.inputs]
    graph = ir.Graph(
        [value for value in copies.values() if value.const_value is None],
        [value for value in results if value.name and isinstance(value.type, ir.TensorType)],
        nodes=[ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=results, name=node.name)],
        initializers=[value for value in copies.values() if value.const_value is not None],
        opset_imports=dict(model.opset_imports),
        name="alone",
    )
    return ir.Model(graph, ir_version=model.ir_version) if graph.outputs else None
