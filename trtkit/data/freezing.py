"""`--freeze`: turning inputs into constants."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.shapes import Shapes, TensorSpec, as_texts, given_shapes, parse_shape
from trtkit.core.values import Values
from trtkit.data.fixed_values import fixed_arrays
from trtkit.graph.edit import Editor, input_specs
from trtkit.graph.normal_form import normalize


def freeze(model: ir.Model, values: Values, shapes: Shapes = ()) -> list[str]:
    """In place. Returns the `shapes` of the inputs that are left.

    A value is repeated along a dimension that its input shares with another, such as the batch, whatever size that has.
    """
    texts = as_texts(shapes)
    if not values:
        return texts
    inputs = input_specs(model)
    arrays, left = fixed_arrays(values, inputs, "--freeze"), [spec for spec in inputs if spec.name not in values]
    if not left:
        raise InputError("--freeze would leave the model with no input. Use --feed to give an input one value.")
    own = [text for text in texts if parse_shape(text)[0] in values]
    given, editor = given_shapes(inputs, own), Editor(model)
    for spec in inputs:
        if spec.name in values:
            sizes = given[spec.name][0].opt if spec.name in given else spec.shape
            _replace(editor, spec, arrays[spec.name], sizes, left)
    normalize(model)
    return [text for text in texts if text not in own]


def _replace(editor: Editor, spec: TensorSpec, array: Array, sizes: Sequence[int], left: Sequence[TensorSpec]) -> None:
    graph = editor.model.graph
    inputs = {value.name: value for value in graph.inputs}
    old = inputs[spec.name]
    shared = {
        axis: found for axis in range(array.ndim) if array.shape[axis] == 1 and (found := _twin(spec, axis, left))
    }
    shape = [
        1 if axis in shared else want if size == 1 and want > 0 else size
        for axis, (size, want) in enumerate(zip(array.shape, sizes, strict=True))
    ]
    new = editor.constant(f"{spec.name}/frozen", np.broadcast_to(array, shape).copy())

    def add(op_type: str, operands: Sequence[ir.Value], **attributes: int) -> ir.Value:
        return editor.insert(None, op_type, operands, f"{spec.name}/{op_type}", None, **attributes)

    def integers(number: int) -> ir.Value:
        return editor.constant(f"{spec.name}/size", np.array([number], np.int64))

    if shared:
        parts = [
            add("Gather", [add("Shape", [inputs[shared[axis][0]]]), integers(shared[axis][1])])
            if axis in shared
            else integers(1)
            for axis in range(array.ndim)
        ]
        new = add("Expand", [new, add("Concat", parts, axis=0)])
        new.shape = old.shape
    elif old.is_graph_output():
        new = add("Identity", [new])
    graph.inputs.remove(old)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name = spec.name


def _twin(spec: TensorSpec, axis: int, others: Sequence[TensorSpec]) -> tuple[str, int] | None:
    """Another input's dynamic dimension of the same name or, for a batch with no name, the other's batch."""
    if spec.shape[axis] >= 0:
        return None
    symbol = spec.symbol(axis)
    for other in others:
        for index, size in enumerate(other.shape):
            same = other.symbol(index) == symbol if symbol else index == axis == 0
            if size < 0 and same:
                return other.name, index
    return None
