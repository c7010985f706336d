"""`--io-type fp16`: inputs and outputs in half precision, for callers that already hold such tensors."""

import onnx_ir as ir

from trtkit.graph.edit import Editor, cast_after, name_of, replace_output
from trtkit.graph.ops import FLOAT, floats
from trtkit.graph.patterns import made_by

HALF = ir.DataType.FLOAT16


def convert_io(model: ir.Model) -> None:
    """In place. Where the graph already casts to or from FP16 at its edge, that Cast goes; elsewhere one is added."""
    graph, editor = model.graph, Editor(model)
    for value in floats(graph.inputs):
        uses = [use for use in value.uses() if use.node.op_type not in ("Cast", "Shape", "Size")]
        value.type = ir.TensorType(HALF)
        for cast in [node for node in value.consumers() if node.op_type == "Cast"]:
            if cast.outputs[0].dtype == HALF and not cast.outputs[0].is_graph_output() and cast.graph is graph:
                cast.outputs[0].replace_all_uses_with(value)
                graph.remove(cast, safe=True)
        widened = cast_after(value, FLOAT, f"{value.name}_fp32", editor) if uses else None
        for node, index in uses:
            node.replace_input_with(index, widened)
    for value in dict.fromkeys(floats(graph.outputs)):
        name, last = name_of(value), made_by(value, "Cast")
        half = last.inputs[0] if last else None
        if half is None or half.dtype != HALF or half.is_graph_output() or not half.producer():
            half = cast_after(value, HALF, f"{name}_fp16", editor)
        value.name, half.name = editor.name(f"{name}_fp32"), name
        replace_output(value, half)
        if last and not value.uses():
            graph.remove(last, safe=True)
