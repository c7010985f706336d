"""Handling weights without copying them: those that stay on disk, and graphs serialised without them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import Editor, name_of

LARGE_MODEL = 768 << 20  # bytes of FP32 weights (200 million), past which each further copy costs most of a GB
SMALL_TENSOR = 256  # elements, well above the scales, pads and sizes whose values shape inference reads
_LARGE = "trtkit.large"


class ExternalWeight(ir.LazyTensor):
    """A tensor that is read from an external data file, or computed from one, each time that it is needed."""


def as_external(tensor: ir.TensorProtocol) -> ExternalWeight:
    """Mark a tensor so that what is derived from it is not kept in memory."""
    return ExternalWeight(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))


def data_files(model: ir.Model) -> frozenset[Path]:
    """Return the external data files that the model was loaded from, even if a pass has replaced their weights."""
    return frozenset(model.graph.meta.get("trtkit.data_files", ()))


def set_data_files(model: ir.Model, paths: Iterable[Path]) -> None:
    model.graph.meta["trtkit.data_files"] = frozenset(paths)


def derive(
    tensor: ir.TensorProtocol,
    change: Callable[[Array], Array],
    dtype: ir.DataType | None = None,
    shape: Sequence[int] | None = None,
) -> ir.TensorProtocol:
    """Apply `change` to a tensor, which gives this type and shape. External weights stay external."""

    def read() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(change(tensor.numpy()), order="C"))

    if isinstance(tensor, ExternalWeight):
        return ExternalWeight(read, dtype or tensor.dtype, ir.Shape(tensor.shape.numpy() if shape is None else shape))
    return read()


def is_large(model: ir.Model) -> bool:
    """Return whether the weights are too many to be held in several forms at once."""
    return _LARGE in model.metadata_props or 4 * sum(tensor.size for _, tensor in initializers(model)) > LARGE_MODEL


def mark_large(part: ir.Model) -> None:
    """Have a part of a large model treated as the whole is."""
    part.metadata_props[_LARGE] = ""


class WeightMaker:
    """Adds weights that are computed from others. Those of a large model are computed anew whenever they are read."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._is_lazy = editor, is_large(editor.model)

    def __call__(self, name: str, source: ir.Value | None, change: Callable[[Array], Array]) -> ir.Value:
        """Add the weight that `change` makes of `source`. It must keep the type, and the shape of a big one."""
        assert source is not None and source.const_value is not None
        tensor = source.const_value
        lazy = self._is_lazy and is_big(tensor) and len(tensor.shape) > 1 and min(tensor.shape.numpy()[:2]) > 1
        return self._editor.constant(name, derive(as_external(tensor), change) if lazy else change(tensor.numpy()))


def initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yield the weights of every graph."""
    for graph in model.graphs():
        for value in list(graph.initializers.values()):
            if value.const_value is not None:
                yield value, value.const_value


def is_big(tensor: ir.TensorProtocol) -> bool:
    """Return whether shape inference can do without the data. It reads integer vectors and all small tensors."""
    if tensor.dtype == ir.DataType.STRING or tensor.size <= SMALL_TENSOR:
        return False
    return len(tensor.shape) > 1 or tensor.dtype not in (ir.DataType.INT32, ir.DataType.INT64)


def reference(tensor: ir.TensorProtocol, location: str, offset: int = 0) -> ir.ExternalTensor:
    """Return a tensor that serialises as a pointer into a data file."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")


def skeleton(
    model: ir.Model, omit: Callable[[ir.TensorProtocol], bool] = is_big
) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Return the model with its big weights marked as external, and those weights by name."""
    omitted = {value: tensor for value, tensor in initializers(model) if omit(tensor)}
    # Swapped out and back, since a clone of the graph would cost more than serialising it.
    try:
        for value, tensor in omitted.items():
            value.const_value = reference(tensor, "omitted")
        return ir.serde.serialize_model(model), {name_of(value): tensor for value, tensor in omitted.items()}
    finally:
        for value, tensor in omitted.items():
            value.const_value = tensor
