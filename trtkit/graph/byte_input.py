"""Making a model take a picture's bytes, and normalise them itself."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtkit.core.errors import InputError
from trtkit.graph.edit import Editor, name_of


def take_bytes(
    model: ir.Model,
    input_name: str,
    *,
    multiplier: Sequence[float],
    offset: Sequence[float],
    channels_first: bool,
    reverse_channels: bool,
) -> str:
    """Replace a float picture input with a uint8, channels-last one of the same name.

    The model then sees `bytes * multiplier + offset`, both given in its own channel order, under the returned name.
    """
    graph = model.graph
    position, old = next((index, value) for index, value in enumerate(graph.inputs) if value.name == input_name)
    assert old.shape is not None and old.dtype is not None
    if old.is_graph_output():
        raise InputError(f"Input '{input_name}' is also an output, so it cannot become uint8. Leave out --input-type.")
    dims = list(old.shape)
    lead = list(range(len(dims) - 3))  # the batch axis, if there is one
    axis = len(lead) if channels_first else len(dims) - 1
    dims[axis] = len(multiplier)
    packed = [*dims[:axis], *dims[axis + 1 :], dims[axis]]
    editor, first = Editor(model), next(iter(graph))
    raw = ir.val(input_name, ir.DataType.UINT8, ir.Shape(packed))

    # TensorRT takes uint8 only into a Cast.
    value = editor.insert(first, "Cast", [raw], f"{input_name}/float", ir.DataType.FLOAT, to=int(ir.DataType.FLOAT))
    if channels_first:
        value = editor.insert(
            first, "Transpose", [value], f"{input_name}/planar", perm=[*lead, axis + 2, axis, axis + 1]
        )
        value.shape = ir.Shape(dims)
    if reverse_channels:
        order = editor.constant(f"{input_name}/order", np.arange(len(multiplier))[::-1].copy().astype(np.int64))
        value = editor.insert(first, "Gather", [value, order], f"{input_name}/reversed", axis=axis)
    # The arithmetic comes last, with one constant per channel at full rank: that is the form which TensorRT
    # takes for a scale layer, next to the QuantizeLinear that may follow.
    per_channel = [-1 if index == axis else 1 for index in range(len(dims))]
    for op_type, name, numbers, neutral in (("Mul", "scaled", multiplier, 1), ("Add", "shifted", offset, 0)):
        if set(numbers) != {neutral}:
            operand = editor.constant(f"{input_name}/{name}_by", np.array(numbers, np.float32).reshape(per_channel))
            value = editor.insert(first, op_type, [value, operand], f"{input_name}/{name}")
    if old.dtype != ir.DataType.FLOAT:
        value = editor.insert(first, "Cast", [value], f"{input_name}/typed", old.dtype, to=int(old.dtype))
    old.replace_all_uses_with(value)
    graph.inputs[position] = raw
    return name_of(value)
