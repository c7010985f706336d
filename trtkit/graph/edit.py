"""Small building blocks for graph passes."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.ends import ends_in
from trtkit.core.errors import InputError
from trtkit.core.names import UniqueNames
from trtkit.core.shapes import TensorSpec, knowing
from trtkit.graph.ops import subgraphs

Constant = Array | np.generic | ir.TensorProtocol
IO_TYPES = "trtkit.io_types"  # in a widened model's metadata: the types that its inputs and outputs had


def name_of(item: ir.Value | ir.Node) -> str:
    """Return a name as a `str`. Loading names every node and value, which the types of onnx-ir cannot know."""
    assert item.name is not None
    return item.name


def producer_of(value: ir.Value) -> ir.Node:
    """Return the node behind a tensor that is known to be computed."""
    node = value.producer()
    assert node is not None
    return node


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """Return a node's input, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def is_used(node: ir.Node, index: int) -> bool:
    """Return whether anything reads one of a node's optional outputs."""
    return index < len(node.outputs) and bool(node.outputs[index].uses() or node.outputs[index].is_graph_output())


def constant(value: ir.Value | None) -> Array | None:
    """Return a value's content if it is an initializer, and otherwise None."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def source_of(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    """Follow a tensor back through the first operands of standard nodes of these types, and return where that ends."""
    while value is not None and (node := value.producer()) and not node.domain and node.op_type in op_types:
        value = node.inputs[0]
    return value


def with_inner(node: ir.Node) -> list[ir.Node]:
    """Return a node, and then those in its branches or its loop's body."""
    return [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]


def all_operands(node: ir.Node) -> list[ir.Value]:
    """Return a node's operands, with those that its branches or its loop's body read."""
    return [value for each in with_inner(node) for value in each.inputs if value is not None]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the values of its own graph that a node reads, also from inside its branches."""
    returned = (value for each in with_inner(node) for graph in subgraphs(each) for value in graph.outputs)
    return (value for value in (*all_operands(node), *returned) if value.graph is node.graph)


def upstream(starts: Iterable[ir.Value | None], through: Callable[[ir.Node], bool]) -> Iterator[ir.Value]:
    """Yield these tensors and all that they are computed from, going only `through` some nodes."""
    seen = {value for value in starts if value is not None}
    waiting = list(seen)
    while waiting:
        yield (value := waiting.pop())
        if (node := value.producer()) and through(node):
            waiting += (fresh := set(all_operands(node)) - seen)
            seen |= fresh


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from (value for value in node.outputs if value.name)


def tensors(model: ir.Model) -> dict[str, ir.Value]:
    """Return the main graph's inputs and computed tensors, in graph order."""
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    return {value.name: value for value in values if value.name}


def spec_of(value: ir.Value) -> TensorSpec:
    if not value.dtype or value.shape is None or not isinstance(value.type, ir.TensorType):
        raise InputError(f"'{value.name}' is not a tensor of known type and rank. Export the model with its shapes.")
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in value.shape)
    symbols = tuple(None if isinstance(size, int) else size.value for size in value.shape)
    return TensorSpec(name_of(value), value.dtype.numpy().name, shape, symbols)


def output_shapes(model: ir.Model) -> dict[str, tuple[int, ...]]:
    """Return the outputs' shapes, with -1 for an unknown size. One of unknown rank has no axes."""
    return {
        name_of(value): tuple(size if isinstance(size, int) else -1 for size in value.shape or ())
        for value in model.graph.outputs
    }


def input_specs(model: ir.Model) -> list[TensorSpec]:
    """Return the model's inputs, each with the half type that its file has, if it was widened."""
    halves = json.loads(model.metadata_props.get(IO_TYPES, "{}"))
    specs = knowing([spec_of(value) for value in model.graph.inputs], ends_in(model.metadata_props))
    return [replace(spec, _stored_as=halves.get(spec.name, "").lower() or None) for spec in specs]


class Editor:
    """Adds nodes and constants to a model under names that are unique in every scope."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.name = UniqueNames({v.name for v in all_values(model)} | {node.name for node in model.graph.all_nodes()})

    def constant(self, name: str, data: Constant, graph: ir.Graph | None = None) -> ir.Value:
        """Add an initializer to a graph, by default the main one."""
        # ir.tensor would test the array against protocols, which takes longer than all the rest.
        tensor = ir.Tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
        tensor.name = self.name(name)
        value = ir.val(tensor.name, const_value=tensor)
        (self.model.graph if graph is None else graph).register_initializer(value)
        return value

    def insert(
        self,
        before: ir.Node | None,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node before another, or last in the main graph. Its result has the first input's shape and type."""
        first = inputs[0]
        assert first is not None
        name = self.name(name)
        result = ir.val(name, dtype or first.dtype, first.shape)
        node = ir.node(op_type, inputs, attributes, outputs=[result], name=name)
        if before is None:
            self.model.graph.append(node)
        else:
            before.prepend(node)
        return result


def cast_after(value: ir.Value, dtype: ir.DataType, name: str, editor: Editor) -> ir.Value:
    """Add a Cast straight after the node that computes a value, or at the start of its graph."""
    name = editor.name(name)
    result = ir.val(name, dtype, value.shape)
    cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)
    graph = value.graph
    assert graph is not None
    if (producer := value.producer()) is not None:
        producer.append(cast)
    elif len(graph):
        graph.insert_before(graph[0], cast)
    else:
        graph.append(cast)
    return result


def remove_node(node: ir.Node) -> None:
    """Remove a node, and disconnect its subgraphs, so that what only they read becomes unused too."""
    for inner in with_inner(node)[1:]:
        inner.resize_inputs(0)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def redirect(old: ir.Value, new: ir.Value, uses: Iterable[tuple[ir.Node, int]] = ()) -> None:
    """Put a tensor that is made from `old` in its place: in these `uses`, and wherever it is a graph output."""
    for node, index in uses:
        node.replace_input_with(index, new)
    if old.is_graph_output() and (graph := old.graph) is not None:
        for index, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[index] = new
