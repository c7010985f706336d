"""Lowers an operator that a TensorRT lacks to the function body by which ONNX defines it."""

import onnx
import onnx_ir as ir

from trtkit.graph.inference import is_standard
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.ops import subgraphs
from trtkit.graph.opsets import opset_of


def has_definition(node: ir.Node) -> bool:
    """Return whether ONNX defines a node's operator as a function of others."""
    # This one's result is quantized in a way that TensorRT cannot use, which is the better thing to tell.
    if not is_standard(node) or node.op_type == "DynamicQuantizeLinear":
        return False
    schema = onnx.defs.get_schema(node.op_type)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def expand_definition(op: Expansion, node: ir.Node) -> bool:
    if (body := _body(node, opset_of(op.rewriter.model))) is None or any(map(subgraphs, body)):
        return False
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(body.inputs, node.inputs, strict=False))
    for inner in body:
        given = {
            name: ir.Attr(name, each.type, each.value)
            for name, written in inner.attributes.items()
            if (each := _resolved(written, node)) is not None
        }
        results = op.several(inner.op_type, [values.get(v) for v in inner.inputs], len(inner.outputs), **given)
        values |= dict(zip(inner.outputs, results, strict=True))
    return op.finish(*(values[value] for value in body.outputs))


def _resolved(attribute: ir.Attr, node: ir.Node) -> ir.Attr | None:
    if not (name := attribute.ref_attr_name):
        return attribute
    default = onnx.defs.get_schema(node.op_type).attributes[name].default_value
    return node.attributes.get(name) or (ir.serde.deserialize_attribute(default) if default.name else None)


def _body(node: ir.Node, opset: int) -> ir.Function | None:
    schema = onnx.defs.get_schema(node.op_type, opset)
    fixed, typed = (
        max((version for version in getattr(schema, f"{kind}function_opset_versions") if version <= opset), default=0)
        for kind in ("", "context_dependent_")
    )
    if fixed:
        text = schema.get_function_with_opset_version(fixed)  # type: ignore[attr-defined]
    elif typed and all(value is None or value.type for value in node.inputs):
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            typed, ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        return None
    if not text:
        return None
    proto = onnx.FunctionProto.FromString(text)
    # It declares the optional outputs that the node leaves off its end, but may not compute them.
    del proto.output[len(node.outputs) :]
    return ir.serde.deserialize_function(proto)
