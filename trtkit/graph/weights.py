"""Handling weights without copying them: those that stay on disk, and graphs serialised without them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import name_of


class ExternalWeight(ir.LazyTensor):
    """A tensor that is read from an external data file, or computed from one, each time that it is needed."""

    def __init__(self, read: Callable[[], ir.TensorProtocol], dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(read, dtype, ir.Shape(shape))


def data_files(model: ir.Model) -> frozenset[Path]:
    """The external data files that the model was loaded from, even if a pass has replaced all their weights."""
    return frozenset(model.graph.meta.get("trtkit.data_files", ()))


def set_data_files(model: ir.Model, paths: Iterable[Path]) -> None:
    model.graph.meta["trtkit.data_files"] = frozenset(paths)


def derive(
    tensor: ir.TensorProtocol,
    change: Callable[[Array], Array],
    dtype: ir.DataType | None = None,
    shape: Sequence[int] | None = None,
) -> ir.TensorProtocol:
    """`change` applied to a tensor, with the type and shape that it gives. External weights stay external."""

    def read() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(change(tensor.numpy()), order="C"))

    if isinstance(tensor, ExternalWeight):
        return ExternalWeight(read, dtype or tensor.dtype, tensor.shape.numpy() if shape is None else shape)
    return read()


def initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """The weights of every graph."""
    for graph in model.graphs():
        for value in list(graph.initializers.values()):
            if value.const_value is not None:
                yield value, value.const_value


def is_big(tensor: ir.TensorProtocol) -> bool:
    """Whether shape inference can do without the data. It reads integer vectors, and small tensors of any type."""
    if tensor.dtype == ir.DataType.STRING or tensor.size <= 256:
        return False
    return len(tensor.shape) > 1 or tensor.dtype not in (ir.DataType.INT32, ir.DataType.INT64)


def reference(tensor: ir.TensorProtocol, location: str, offset: int = 0) -> ir.ExternalTensor:
    """A tensor that serialises as a pointer into a data file."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")


def skeleton(
    model: ir.Model, omit: Callable[[ir.TensorProtocol], bool] = is_big
) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The model with its big weights marked as external, and those weights by name."""
    omitted = {value: tensor for value, tensor in initializers(model) if omit(tensor)}
    # Swapped out and back, since a clone of the graph would cost more than serialising it.
    try:
        for value, tensor in omitted.items():
            value.const_value = reference(tensor, "omitted")
        return ir.serde.serialize_model(model), {name_of(value): tensor for value, tensor in omitted.items()}
    finally:
        for value, tensor in omitted.items():
            value.const_value = tensor
