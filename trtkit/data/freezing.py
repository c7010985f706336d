"""`--freeze`: turning inputs into constants."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import by_name, fits_any
from trtkit.core.shapes import Dims, ShapeRange, Shapes, TensorSpec, as_texts, given_shapes, parse_shape, show
from trtkit.core.values import Values
from trtkit.data.fixed_values import fixed_arrays, has_every_axis
from trtkit.data.samples import batch_inputs
from trtkit.graph.edit import Editor, input_specs
from trtkit.graph.normal_form import normalize

# What exporters call a batch when they make up a name for each axis.
_UNNAMED_BATCH = re.compile(r"unk__\d+|.*(batch|dynamic_?(axes|dim)).*", re.IGNORECASE)

Axis = tuple[str, int]
Given = Mapping[str, Sequence[ShapeRange]]


def freeze(model: ir.Model, values: Values, shapes: Shapes = ()) -> list[str]:
    """Turn inputs into constants, in place. Return the `shapes` of the inputs that are left.

    A value is repeated along a dimension that its input shares with another, such as the batch, whatever size that has.
    Any other dynamic dimension needs its size from the value or from `shapes`.
    """
    texts = as_texts(shapes)
    if not values:
        return texts
    inputs = input_specs(model)
    arrays = fixed_arrays(values, inputs, "--freeze")
    left = [spec for spec in inputs if not fits_any(spec.name, values)]
    if not left:
        raise InputError("--freeze would leave the model with no input. Use --feed to give an input one value.")
    rest = without_frozen(texts, values)
    values = by_name(values, arrays)
    own, editor = [text for text in texts if text not in rest], Editor(model)
    given = given_shapes(inputs, own) | given_shapes(left, rest) if own else {}
    for spec in inputs:
        if spec.name in values:
            array, is_whole = arrays[spec.name], has_every_axis(values[spec.name], spec)
            sizes = [_size(spec, axis, array, is_whole, left, given) for axis in range(array.ndim)]
            _replace(editor, spec, array, sizes)
    normalize(model)
    return rest


def without_frozen(shapes: Shapes, values: Values) -> list[str]:
    """Return the shapes of the inputs that are not frozen."""
    return [text for text in as_texts(shapes) if not fits_any(parse_shape(text)[0], values)]


def _size(
    spec: TensorSpec, axis: int, array: Array, is_whole: bool, others: Sequence[TensorSpec], given: Given
) -> int | Axis:
    """Return the size of one axis of a frozen input, or the other input's axis that it follows."""
    if spec.shape[axis] >= 0 or array.shape[axis] != 1:
        return max(spec.shape[axis], array.shape[axis])
    symbol, spans = spec.symbol(axis), _spans(given, spec.name, axis)
    dynamic = [(other, index) for other in others for index, size in enumerate(other.shape) if size < 0]
    if named := [(other.name, index) for other, index in dynamic if symbol and other.symbol(index) == symbol]:
        return named[0]
    if len(sizes := {size for span in spans for size in span}) == 1:
        return sizes.pop()
    if spans:
        alike = [(other, index) for other, index in dynamic if _spans(given, other.name, index) == spans]
        alike = [(other, index) for other, index in alike if index == axis] or alike
        if len({other.symbol(index) or (other.name, index) for other, index in alike}) == 1:
            return alike[0][0].name, alike[0][1]
    elif axis == 0 and (not symbol or _UNNAMED_BATCH.fullmatch(symbol)) and (batched := batch_inputs(others)):
        return next(other.name for other in others if other.name in batched), 0
    elif is_whole:
        return 1
    example = "x".join("N" if size < 0 else str(size) for size in spec.shape)
    raise InputError(
        f"--freeze needs the size of axis {axis} of '{spec.name}', which is {show(spec.shape)}. Give it one with "
        f"--shape {spec.name}:{example}, or the same range as the one axis of another input that it follows."
    )


def _spans(given: Given, name: str, axis: int) -> list[Dims]:
    return [(ranges.min[axis], ranges.opt[axis], ranges.max[axis]) for ranges in given.get(name, ())]


def _replace(editor: Editor, spec: TensorSpec, array: Array, sizes: Sequence[int | Axis]) -> None:
    graph = editor.model.graph
    inputs = {value.name: value for value in graph.inputs}
    old = inputs[spec.name]
    shared = {axis: size for axis, size in enumerate(sizes) if not isinstance(size, int)}
    shape = [size if isinstance(size, int) else 1 for size in sizes]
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
