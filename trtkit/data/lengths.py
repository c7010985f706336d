"""The inputs that say how long each sequence of a batch is."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

import onnx_ir as ir

from trtkit.core.shapes import Dims, TensorSpec
from trtkit.graph.edit import name_of, operand, source_of, upstream
from trtkit.graph.layers import is_recurrent
from trtkit.graph.symbolic.analysis import Analysis

# A decoder's past and total lengths are those of its cache, and a limit is no length.
_NAMED = re.compile(r"(?!.*(past|total|cache|max|min)).*(?<![a-z])(seq)?len(gth)?s?(?![a-z])")
_SAME_VALUES = ("Cast", "Identity", "Gather", "Reshape", "Squeeze", "TopK")  # torch sorts the lengths to pack them


def sequence_lengths(
    inputs: Sequence[TensorSpec], model: ir.Model | None, shapes: Mapping[str, Dims]
) -> dict[str, tuple[int, int]]:
    """Return the shortest and the longest usual value of each input that holds lengths, at these shapes.

    A recurrent layer takes any up to its number of steps. Any other reader gets the full length, since it may size a
    mask by the longest.
    """
    vectors = [spec.name for spec in inputs if "int" in spec.dtype and len(spec.shape) == 1]
    names, steps = [name for name in vectors if _NAMED.match(name.lower())], dict[str, int]()
    for node in filter(is_recurrent, model.graph if model and vectors else ()):
        assert model is not None
        reaching = upstream([operand(node, 4)], lambda each: each.op_type != "Shape")
        names += [name_of(value) for value in reaching if value.name in vectors]
        if (source := source_of(operand(node, 4), *_SAME_VALUES)) and (name := name_of(source)) in vectors:
            sizes = {(key, axis): (size, size) for key, shape in shapes.items() for axis, size in enumerate(shape)}
            if count := Analysis(model, sizes).size(node.inputs[0], node.attributes.get_int("layout", 0)):
                steps[name] = min(count, steps.get(name, count))
    full = {name: (size, size) for name in names if (size := _sequence_beside(name, inputs, shapes))}
    return full | {name: ((count + 1) // 2, count) for name, count in steps.items()}


def _sequence_beside(name: str, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]) -> int | None:
    """Return the length of the input whose name is most like this one. Of its axes, the shortest open one is safe."""
    others = [spec for spec in inputs if len(spec.shape) > 1]
    if not (spec := max(others, key=lambda each: SequenceMatcher(None, each.name, name).ratio(), default=None)):
        return None
    axes = list(zip(spec.shape, shapes.get(spec.name, spec.shape), strict=True))[1:]
    return min([size for own, size in axes if own < 0 < size] or [size for _, size in axes if size > 1], default=None)
