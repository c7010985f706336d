"""What a layer's converter works with: its settings, bottoms and weights, and the graph that it adds to.

Shapes are tracked exactly. A negative size -k stands for k times the dynamic batch, so that products, sums and
comparisons of sizes need no special case. Converters raise InputError with the rest of a sentence that
starts with the layer's name and type.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import UniqueNames
from trtkit.core.shapes import MAX_ELEMENTS, Dims, show
from trtkit.graph.caffe.reading import MAX_RANK, blob_array


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InputError(problem)


def fixed(*sizes: int) -> None:
    """Fail if any of these sizes depends on the dynamic batch."""
    require(min(sizes, default=0) >= 0, "works along the batch axis, so the batch cannot be dynamic.")


@dataclass(frozen=True)
class Blob:
    value: ir.Value
    shape: Dims

    @classmethod
    def new(cls, name: str, shape: Sequence[int], dtype: ir.DataType = ir.DataType.FLOAT) -> "Blob":
        require(
            len(shape) <= MAX_RANK and 0 < abs(math.prod(shape)) <= MAX_ELEMENTS,
            f"has the shape {show(shape)}. A tensor holds 1 to {MAX_ELEMENTS:,} elements in up to {MAX_RANK} axes.",
        )
        sizes = [size if size > 0 else "batch" if size == -1 else f"batch_x{-size}" for size in shape]
        return cls(ir.val(name, dtype, ir.Shape(sizes)), tuple(shape))

    def axis(self, axis: int) -> int:
        require(-len(self.shape) <= axis < len(self.shape), f"has axis {axis}, but its bottom is {show(self.shape)}.")
        return axis % len(self.shape)


@dataclass
class CaffeLayer:
    """One layer that is being converted, with the graph that its nodes go into."""

    name: str
    settings: Any
    bottoms: list[Blob]
    stored: Sequence[Any]
    source: str
    """Where the stored blobs were looked for."""
    graph: ir.Graph
    node_names: UniqueNames
    value_names: UniqueNames

    @property
    def bottom(self) -> Blob:
        require(len(self.bottoms) == 1, f"takes one bottom, not {len(self.bottoms)}.")
        return self.bottoms[0]

    @property
    def in_place(self) -> bool:
        return bool(self.settings.top[:1] == self.settings.bottom[:1])

    def weights(self, *shapes: Sequence[int]) -> list[Array]:
        """Return all of the layer's blobs, which must have these shapes."""
        require(self.stored or not shapes, f"has no weights {self.source}. Give the right caffemodel with --weights.")
        arrays = [blob_array(blob) for blob in self.stored]
        require(
            len(arrays) == len(shapes) and all(map(_fits, arrays, shapes)),
            f"needs weights of {' and '.join(map(show, shapes)) or 'no kind'}, but those {self.source} are "
            f"{' and '.join(show(array.shape) for array in arrays)}. Check that the files belong together, "
            "and that the input has the size that the network was trained for.",
        )
        require(all(np.isfinite(array).all() for array in arrays), f"has NaN or infinite weights {self.source}.")
        return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]

    def constant(self, role: str, array: ArrayLike, dtype: type = np.float32) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, dtype), name=self.value_names(f"{self.name}/{role}"))
        value = ir.val(tensor.name, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def result(self, shape: Sequence[int], dtype: ir.DataType = ir.DataType.FLOAT) -> Blob:
        return Blob.new(self.value_names(f"{self.name}/output"), shape, dtype)

    def add(
        self,
        op_type: str,
        *inputs: Blob | ir.Value,
        results: Sequence[Blob] = (),
        shape: Sequence[int] | None = None,
        helper: bool = False,
        **attributes: Any,
    ) -> Blob:
        """Add a node, whose result has the first input's shape unless told. A helper leaves the layer's name free."""
        if not results:
            assert isinstance(inputs[0], Blob)
            results = [self.result(inputs[0].shape if shape is None else shape)]
        name = self.node_names(f"{self.name}/{op_type}" if helper or self._named else self.name)
        self._named |= not helper
        values = [item.value if isinstance(item, Blob) else item for item in inputs]
        self.graph.append(ir.node(op_type, values, attributes, outputs=[blob.value for blob in results], name=name))
        return results[0]

    _named = False

    def reshape(self, blob: Blob, shape: Sequence[int], helper: bool = True) -> Blob:
        if helper and blob.shape == tuple(shape):
            return blob
        target = self.constant("shape", [max(size, -1) for size in shape], np.int64)
        return self.add("Reshape", blob, target, shape=shape, helper=helper)


def _fits(array: Array, shape: Sequence[int]) -> bool:
    """Return whether a blob has a shape. Old files pad it to four axes, and forks keep vectors as 1xCx1x1."""
    if len(shape) <= 1:
        return bool(array.size == math.prod(shape) == max(array.shape, default=1))
    return (1,) * (MAX_RANK - array.ndim) + array.shape == (1,) * (MAX_RANK - len(shape)) + tuple(shape)
