"""The one form that every pass can rely on, whichever exporter wrote the model."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import UniqueNames
from trtkit.graph.dimensions import forget_unknown_names
from trtkit.graph.edit import all_values, name_of
from trtkit.graph.inference import infer_types
from trtkit.graph.weights import derive, initializers

_PLAIN = {ir.DataType[name] for name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT32", "INT64", "BOOL")}


def normalize(model: ir.Model) -> None:
    """Inline functions, make constants initializers, sort, name uniquely, and infer types and shapes, in place."""
    # Before IR version 4 every weight had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    inline_functions(model)
    model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
    _check_connected(model)
    forget_unknown_names(model)
    model.graph.sort()
    # A model of nothing but plugins may name no opset of ONNX's own.
    model.opset_imports.setdefault("", 13)
    for node in model.graph.all_nodes():
        model.opset_imports.setdefault(node.domain, 1)
    _name_uniquely(model)
    for node in list(model.graph.all_nodes()):
        _fold(node)
    drop_unused_weights(model)
    for value, tensor in initializers(model):
        set_weight(value, tensor)
    _name_uniquely(model)
    infer_types(model)


def inline_functions(model: ir.Model) -> None:
    if model.functions:
        InlinePass()(model)
        model.functions.clear()


def set_weight(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value, value.type, value.shape = tensor, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def drop_unused_weights(model: ir.Model) -> None:
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]


def _check_connected(model: ir.Model) -> None:
    known = set(all_values(model))
    needed = [value for node in model.graph.all_nodes() for value in node.inputs]
    for value in (*needed, *(value for graph in model.graphs() for value in graph.outputs)):
        if value is not None and value not in known:
            raise InputError(f"The model uses the tensor '{value.name}', which nothing produces. Export it again.")


def _name_uniquely(model: ir.Model) -> None:
    nodes = [node for graph in model.graphs() for node in graph]
    _rename(nodes, [f"{node.op_type}_{index}" for index, node in enumerate(nodes)])
    # The first holder of a name keeps it, and callers bind inputs and outputs by name.
    values = list(dict.fromkeys([*model.graph.inputs, *model.graph.outputs, *all_values(model)]))
    _rename(values, ["value"] * len(values))


def _rename(items: Sequence[ir.Node | ir.Value], defaults: Sequence[str]) -> None:
    unique = UniqueNames(item.name for item in items)
    seen: set[str] = set()
    for item, default in zip(items, defaults, strict=True):
        if not item.name or item.name in seen:
            item.name = unique(item.name or default)
        seen.add(name_of(item))


def _fold(node: ir.Node) -> None:
    """Replace a node whose result is a weight with that weight."""
    tensor = _result(node)
    graph = node.graph
    if tensor is None or graph is None:
        return
    result = node.outputs[0]
    if result.is_graph_output() and node.op_type != "Constant":
        return
    if node.op_type == "Identity":
        weight = node.inputs[0]
        assert weight is not None
    else:
        weight = ir.Value(name=result.name)
        set_weight(weight, tensor)
    if result.is_graph_output():
        # TensorRT wants a layer behind every output.
        weight.name = f"{result.name}_value"
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, weight)
        result.const_value = None
    else:
        result.replace_all_uses_with(weight)
        graph.remove(node, safe=True)
    if not weight.is_initializer():
        graph.register_initializer(weight)


def _result(node: ir.Node) -> ir.TensorProtocol | None:
    if node.domain or len(node.outputs) != 1:
        return None
    if node.op_type == "Constant":
        return None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(node.outputs[0])
    source = node.inputs[0] if node.inputs else None
    if source is None or not source.is_initializer() or (tensor := source.const_value) is None:
        return None
    if node.op_type == "Identity":
        return tensor
    if node.op_type == "Transpose" and tensor.dtype in _PLAIN:
        shape = tensor.shape.numpy()
        order = list(node.attributes.get_ints("perm") or reversed(range(len(shape))))
        return derive(tensor, lambda array: array.transpose(order), shape=[shape[axis] for axis in order])
    if node.op_type == "Cast" and tensor.dtype in _PLAIN and node.attributes["to"].value in _PLAIN:
        target = ir.DataType(node.attributes["to"].value)

        def cast(array: Array) -> Array:
            with np.errstate(all="ignore"):
                return array.astype(target.numpy())

        return derive(tensor, cast, target)
    return None
