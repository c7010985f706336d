"""Type and shape inference that copies no big weights."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx.shape_inference import InferenceError, infer_shapes

from trtkit.graph.weights import skeleton

_MAX_RANK = 64  # numpy's own limit
_SOLE_TYPES = {"tensor(int64)": ir.DataType.INT64, "tensor(bool)": ir.DataType.BOOL}
_FAILURES = (InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def is_standard(node: ir.Node | onnx.NodeProto) -> bool:
    """Return whether ONNX defines the op. TensorRT's plugins often sit in the default domain too."""
    return not node.domain and onnx.defs.has(node.op_type)


def infer_types(model: ir.Model) -> None:
    """Refresh types and shapes in place. What cannot be inferred keeps its declared type and rank."""
    _infer_by_onnx(model)
    untyped = [node for node in model.graph.all_nodes() if is_standard(node) and _lacks_a_type(node)]
    while sum(_share_types(node, model.opset_imports.get("", 1)) for node in (*untyped, *reversed(untyped))):
        pass


def _lacks_a_type(node: ir.Node) -> bool:
    return any(value is not None and value.name and value.type is None for value in (*node.inputs, *node.outputs))


def _share_types(node: ir.Node, opset: int) -> int:
    """Give a node's untyped tensors the types that its schema leaves them, and return how many.

    ONNX's inference gives up past a plugin, or a node whose shapes it does not understand. Yet what a Conv with float
    weights reads and writes is float.
    """
    if not onnx.defs.has(node.op_type, opset):
        return 0
    schema, alike = onnx.defs.get_schema(node.op_type, opset), dict[str, list[ir.Value]]()
    stated: dict[str, ir.DataType] = {}
    for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values if parameters else ()):
            parameter = parameters[min(index, len(parameters) - 1)]  # the last may be variadic
            if value is not None and value.name and parameter.is_homogeneous:
                alike.setdefault(parameter.type_str, []).append(value)
                if len(parameter.types) == 1 and (only := _SOLE_TYPES.get(min(parameter.types))):
                    stated[parameter.type_str] = only
    if node.op_type == "Cast" and isinstance(target := node.attributes["to"].value, int):
        stated["T2"] = ir.DataType(target)
    elif node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        stated["T2"] = ir.DataType.FLOAT if fill is None else fill.dtype
    count = 0
    for name, group in alike.items():
        if known := next((value.dtype for value in group if isinstance(value.type, ir.TensorType)), stated.get(name)):
            for value in (each for each in group if each.type is None):
                value.type, count = ir.TensorType(known), count + 1
    return count


def _infer_by_onnx(model: ir.Model) -> None:
    proto, _ = skeleton(model)
    for graph in proto_graphs(proto.graph):
        _forget(graph)
    try:
        inferred = _infer(proto)
        if _hint_reshape_ranks(inferred.graph):
            inferred = _infer(inferred)
    except _FAILURES:
        return
    found = {
        info.name: info.type
        for graph in proto_graphs(inferred.graph)
        for info in (*graph.input, *graph.output, *graph.value_info)
        if info.type.WhichOneof("value")
    }
    for scope in model.graphs():
        computed = [value for node in scope for value in node.outputs]
        for value in computed if scope is model.graph else [*scope.inputs, *computed]:
            if value.name in found:
                _update(value, found[value.name])


def proto_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from proto_graphs(attribute.g)


def _infer(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return infer_shapes(proto, data_prop=True)
    except _FAILURES:
        # Data propagation gives up on some valid graphs.
        return infer_shapes(proto)


def _hint_reshape_ranks(graph: onnx.GraphProto) -> bool:
    """Give each Reshape the rank of its computed shape, where ONNX missed it. Return whether there were any."""
    types = {info.name: info.type.tensor_type for info in (*graph.input, *graph.output, *graph.value_info)}
    hinted = False
    for node in graph.node:
        if node.op_type == "Reshape" and len(node.input) == 2 and {node.input[1], *node.output} <= types.keys():
            result, entries = types[node.output[0]], types[node.input[1]].shape.dim
            if not result.HasField("shape") and len(entries) == 1 and 0 < entries[0].dim_value <= _MAX_RANK:
                result.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * entries[0].dim_value)
                hinted = True
    return hinted


def _forget(graph: onnx.GraphProto) -> None:
    """Drop the types that may be stale. Only a plugin's declared outputs cannot be worked out again."""
    stale = {name for node in graph.node if is_standard(node) for name in node.output}
    opaque = {name for node in graph.node for name in node.output} - stale
    kept = [info for info in graph.value_info if info.name in opaque]
    del graph.value_info[:]
    graph.value_info.extend(kept)
    for info in graph.output:
        if info.name in stale and info.type.HasField("tensor_type"):
            info.ClearField("type")


def _update(value: ir.Value, found: onnx.TypeProto) -> None:
    value.type = ir.serde.deserialize_type_proto_for_type(found) or value.type
    old, new = value.shape, ir.serde.deserialize_type_proto_for_shape(found)
    if new is not None:
        # Inference invents names for the sizes that it does not know.
        new = ir.Shape([None if str(size).startswith("unk__") else size for size in new])
    if old is not None and not value.is_graph_output():
        old = ir.Shape([None if isinstance(size, int) else size for size in old])
    if old is not None and new is not None and len(old) == len(new):
        new = ir.Shape([old[axis] if new.is_unknown_dim(axis) else new[axis] for axis in range(len(new))])
    value.shape = old if new is None else new
