"""Inputs and outputs in half precision: for `--io-type fp16`, and for a model that was stored so."""

import onnx_ir as ir

from trtkit.graph.edit import Editor, cast_after, name_of, replace_output
from trtkit.graph.ops import FLOAT, floats
from trtkit.graph.patterns import made_by
from trtkit.graph.widening import take_io_types


def convert_io(model: ir.Model, all_fp16: bool) -> None:
    """Retype the inputs and outputs in place.

    Where the graph already casts at its edge, that Cast goes; elsewhere one is added.
    """
    graph, stored = model.graph, take_io_types(model)
    ends = floats([*graph.inputs, *graph.outputs])
    types = {
        value: ir.DataType.FLOAT16 if all_fp16 else stored[name_of(value)]
        for value in ends
        if all_fp16 or value.name in stored
    }
    if not types:
        return
    editor = Editor(model)
    for value in [value for value in graph.inputs if value in types]:
        uses = [use for use in value.uses() if use.node.op_type not in ("Cast", "Shape", "Size")]
        value.type = ir.TensorType(types[value])
        for cast in [node for node in value.consumers() if node.op_type == "Cast"]:
            if cast.outputs[0].dtype == value.dtype and not cast.outputs[0].is_graph_output() and cast.graph is graph:
                cast.outputs[0].replace_all_uses_with(value)
                graph.remove(cast, safe=True)
        widened = cast_after(value, FLOAT, f"{value.name}_fp32", editor) if uses else None
        for node, index in uses:
            node.replace_input_with(index, widened)
    for value in [value for value in dict.fromkeys(floats(graph.outputs)) if value in types]:
        name, last = name_of(value), made_by(value, "Cast")
        half = last.inputs[0] if last else None
        if half is None or half.dtype != types[value] or half.is_graph_output() or not half.producer():
            half = cast_after(value, types[value], f"{name}_fp16", editor)
        value.name, half.name = editor.name(f"{name}_fp32"), name
        replace_output(value, half)
        if last and not value.uses():
            graph.remove(last, safe=True)
