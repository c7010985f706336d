"""Two experiments on a model: running each node on given inputs, and planting one error to see what it does."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.arrays import Array, Arrays
from trtkit.data.tensor_files.encoding import widen
from trtkit.debugging.comparison.difference import error_of
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import Editor, name_of, reads, redirect, tensors

Edge = tuple[str, int]
"""A node's name, and which of its inputs."""


@dataclass(frozen=True)
class Fault:
    """An error to add to a tensor: on `edges`, or with none, wherever the tensor is used."""

    tensor: str
    edges: Sequence[Edge]
    delta: Array


def replay(model: ir.Model, names: Collection[str], given: Arrays, on_edges: Mapping[Edge, Array]) -> dict[str, Array]:
    """Compute each of `names` from the `given` values of the tensors before it, in one run.

    One that needs a graph input which is not given is left out.
    """
    model = model.clone()
    editor, values, feed = Editor(model), tensors(model), {}
    nodes = {name_of(node): node for node in model.graph}
    for (node_name, index), array in on_edges.items():
        value = nodes[node_name].inputs[index]
        assert value is not None
        entry = _new_input(editor, value, array)
        feed[name_of(entry)] = array
        nodes[node_name].replace_input_with(index, entry)
    unknown = {value for value in model.graph.inputs if value.name in values and value.name not in given}
    for name, value in values.items():
        if name in given and value.is_graph_input():
            feed[name] = given[name]
        elif name in given and value.uses():
            entry = _new_input(editor, value, given[name])
            feed[name_of(entry)] = given[name]
            for node, index in list(value.uses()):
                node.replace_input_with(index, entry)
    for node in model.graph:
        if unknown.intersection(reads(node)):
            unknown.update(node.outputs)
    results = OnnxRunner(model, [name for name in names if values[name] not in unknown]).run(feed)
    return {name: widen(array) for name, array in results.items()}


def output_errors(model: ir.Model, feed: Arrays, faults: Sequence[Fault]) -> list[float]:
    """Return the error of the model's worst output under each fault alone."""
    model = model.clone()
    editor, values = Editor(model), tensors(model)
    nodes = {name_of(node): node for node in model.graph}
    entries = []
    for fault in faults:
        tensor = values[fault.tensor]
        uses = [(nodes[name], index) for name, index in fault.edges] or list(tensor.uses())
        # On an edge, the tensor may have passed through casts or the reference's own Q/DQ.
        source = (uses[0][0].inputs[uses[0][1]] if fault.edges else None) or tensor
        entries.append(_new_input(editor, source, fault.delta))
        faulty = editor.insert(None, "Add", [source, entries[-1]], "faulty")
        for node, index in uses:
            node.replace_input_with(index, faulty)
        if not fault.edges:
            redirect(tensor, faulty)
    model.graph.sort()
    outputs = [value for value in model.graph.outputs if isinstance(value.type, ir.TensorType | None)]
    runner = OnnxRunner(model, [name_of(value) for value in outputs])
    sound = {**feed, **{name_of(entry): np.zeros((), np.float32) for entry in entries}}
    want = runner.run(sound)
    errors = []
    for entry, fault in progress.each("Trying each suspect alone", list(zip(entries, faults, strict=True))):
        got = runner.run({**sound, name_of(entry): fault.delta})
        errors.append(max((error_of(widen(got[name]), widen(want[name])) for name in want), default=0.0))
    return errors


def _new_input(editor: Editor, like: ir.Value, array: Array) -> ir.Value:
    entry = ir.val(editor.name(f"{like.name}/given"), like.dtype or ir.DataType.from_numpy(array.dtype))
    editor.model.graph.inputs.append(entry)
    return entry
