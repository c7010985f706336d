"""The names of dynamic dimensions. TensorRT takes two dimensions of one name to be equal."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from trtkit.graph.edit import all_values

# What exporters and converters write where they only mean that a size is not known.
_UNKNOWN = {"", "?", "*", "-1", "none", "null", "unk", "unknown", "dyn", "dynamic"}


def forget_unknown_names(model: ir.Model) -> None:
    names = {size.value for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}
    forget_names(model, {name for name in names if name is not None and name.strip().lower() in _UNKNOWN})


def forget_names(model: ir.Model, names: Collection[str]) -> None:
    """Remove these names from the model, in place. Their dimensions stay dynamic, and are tied to no other."""
    for value in all_values(model) if names else ():
        if value.shape is not None:
            value.shape = ir.Shape([None if getattr(size, "value", None) in names else size for size in value.shape])


def fix_sizes(model: ir.Model, sizes: Mapping[tuple[str, int], int]) -> None:
    """Make dimensions static, in place. `sizes` goes by input and axis."""
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get((str(value.name), axis), old) for axis, old in enumerate(value.shape)])
