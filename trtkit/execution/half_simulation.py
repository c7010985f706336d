"""Half precision as a float32 graph, since onnxruntime on a CPU computes FP16 in FP32 and has little BF16."""

import onnx_ir as ir

from trtkit.graph.edit import Editor, cast_after, name_of, redirect
from trtkit.graph.ops import FLOAT, MOVING
from trtkit.graph.widening import widen


def simulate_half(model: ir.Model) -> ir.Model:
    """Return a float32 copy that rounds wherever the model holds a half-precision tensor, under its name.

    Inputs and outputs of half type become float32 too.
    """
    model = model.clone()
    editor = Editor(model)
    halves = widen(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type not in MOVING:
            for value in node.outputs:
                if (half := halves.get(value)) and isinstance(value.type, ir.TensorType):
                    _round(value, half, editor)
    return model


def _round(value: ir.Value, half: ir.DataType, editor: Editor) -> None:
    name, uses = name_of(value), list(value.uses())
    rounded = cast_after(cast_after(value, half, f"{name}_half", editor), FLOAT, f"{name}_rounded", editor)
    value.name, rounded.name = editor.name(f"{name}_exact"), name
    redirect(value, rounded, uses)
