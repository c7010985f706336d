"""Adding nodes to a graph as arithmetic on tensors. What is known already is computed on the spot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import Editor
from trtkit.graph.opsets import opset_of
from trtkit.graph.symbolic.constants import compute

FLOAT, INT32, INT64, BOOL = (ir.DataType[name] for name in ("FLOAT", "INT32", "INT64", "BOOL"))
DECODING = "trtkit/decode"  # begins the name of each node of a back end that half precision would spoil
OPSET = 13  # the least that a model with ends has
_LARGEST_FOLDED = 1 << 16  # elements; a larger result would only swell the model's file
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less")


def _operator(op_type: str, swapped: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda self, other: self.op(op_type, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph, or a constant that is not in it yet. Division of integers rounds towards zero."""

    op: "Nodes"
    content: ir.Value | Array
    dtype: ir.DataType

    __add__, __sub__, __mul__, __truediv__ = _operator("Add"), _operator("Sub"), _operator("Mul"), _operator("Div")
    __radd__, __rsub__, __rmul__ = _operator("Add", True), _operator("Sub", True), _operator("Mul", True)
    __gt__, __ge__, __lt__ = _operator("Greater"), _operator("GreaterOrEqual"), _operator("Less")
    __and__, __matmul__, equals = _operator("And"), _operator("MatMul"), _operator("Equal")
    at_least, at_most = _operator("Max"), _operator("Min")

    def is_all(self, number: float) -> bool:
        """Return whether this is a constant with only that number in it."""
        return isinstance(self.content, np.ndarray) and bool((self.content == number).all())

    def cast(self, dtype: ir.DataType) -> "Tensor":
        return self if dtype == self.dtype else self.op("Cast", self, to=int(dtype))

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self.at_least(low).at_most(high)

    def where(self, chosen: Any, other: Any) -> "Tensor":
        return self.op("Where", self, chosen, other)

    def reshape(self, *sizes: "int | Tensor") -> "Tensor":
        """Reshape as ONNX does, where 0 keeps a size."""
        return self.op("Reshape", self, self.op.sizes(*sizes))

    def transpose(self, *axes: int) -> "Tensor":
        return self.op("Transpose", self, perm=list(axes))

    def unsqueeze(self, *axes: int) -> "Tensor":
        return self.op("Unsqueeze", self, np.array(axes, np.int64))

    def slice(self, start: int, stop: int, axis: int = -1) -> "Tensor":
        return self.op("Slice", self, *(np.array([each], np.int64) for each in (start, stop, axis)))

    def size(self, axis: int) -> "Tensor":
        """Return the size of an axis as a vector of one, which is a constant if the size is declared."""
        if (shape := self.content.shape) is not None and isinstance(size := shape[axis], int) and size > 0:
            return self.op.sizes(size)
        source = self.cast(FLOAT) if self.dtype == ir.DataType.UINT8 else self  # which TensorRT takes only into a Cast
        return self.op("Gather", self.op("Shape", source), np.array([axis], np.int64))

    def reduce(self, kind: str, axis: int, keep: bool = False) -> "Tensor":
        if kind == "Sum" or opset_of(self.op.model) >= 18:
            return self.op(f"Reduce{kind}", self, np.array([axis], np.int64), keepdims=int(keep))
        return self.op(f"Reduce{kind}", self, axes=[axis], keepdims=int(keep))

    def top(self, count: int) -> tuple["Tensor", "Tensor"]:
        """Return the largest values along the last axis, and their places."""
        values, places = self.op.add("TopK", [self, self.op.sizes(count)], [self.dtype, INT64], axis=-1)
        return values, places.cast(INT32)

    def padded(self, rows: int) -> "Tensor":
        """Append rows of zeros to each sample's table."""
        return self.op("Pad", self, np.array([0, 0, 0, 0, rows, 0], np.int64)) if rows else self

    def take(self, places: "Tensor", width: int | None = None) -> "Tensor":
        """Return each sample's elements at these places or, from a table of this `width`, its rows."""
        places = places if width is None else places.unsqueeze(2) + np.zeros(width, np.int32)
        return self.op("GatherElements", self, places, axis=1)


class Nodes:
    """Adds nodes whose names begin with `prefix`, `before` a node or else last. Calling it adds one."""

    def __init__(self, model: ir.Model, prefix: str, before: ir.Node | None = None) -> None:
        self.model, self._editor, self._prefix, self._before = model, Editor(model), prefix, before

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add a node. A bare number takes the type of the tensors beside it."""
        typed = [each for each in operands[op_type == "Where" :] if isinstance(each, Tensor)]
        dtype = typed[0].dtype if typed else INT32
        result = BOOL if op_type in _TESTS else INT64 if op_type in ("ArgMax", "Shape") else dtype
        inputs = [self.tensor(each, dtype) for each in operands]
        return self.add(op_type, inputs, [ir.DataType(attributes.get("to", result))], **attributes)[0]

    def add(
        self, op_type: str, inputs: Sequence[Tensor], types: Sequence[ir.DataType], **attributes: Any
    ) -> list[Tensor]:
        """Add a node with a result of each of these types."""
        known = [each.content for each in inputs if isinstance(each.content, np.ndarray)]
        if len(known) == len(inputs):
            bare = ir.node(op_type, [ir.Value() for _ in known], attributes, num_outputs=len(types))
            arrays = compute(bare, known, opset_of(self.model))
            if all(each is not None and each.size <= _LARGEST_FOLDED for each in arrays):
                return [self.tensor(each) for each in arrays]
        name = self._editor.name(f"{self._prefix}/{op_type}")
        results = [ir.val(self._editor.name(f"{name}_output"), dtype) for dtype in types]
        node = ir.node(op_type, [self.value(each) for each in inputs], attributes, outputs=results, name=name)
        (self._before.prepend if self._before else self.model.graph.append)(node)
        return [self.tensor(each) for each in results]

    def tensor(self, given: Any, dtype: ir.DataType = FLOAT) -> Tensor:
        """Return a value, an array, or numbers of this type as a tensor."""
        if isinstance(given, Tensor | ir.Value):
            return Tensor(self, given.content if isinstance(given, Tensor) else given, given.dtype or dtype)
        array = given if isinstance(given, np.ndarray) else np.array(given, dtype.numpy())
        return Tensor(self, array, ir.DataType.from_numpy(array.dtype))

    def value(self, tensor: Tensor) -> ir.Value:
        content = tensor.content
        return content if isinstance(content, ir.Value) else self._editor.constant(f"{self._prefix}/constant", content)

    def sizes(self, *sizes: int | Tensor) -> Tensor:
        if any(isinstance(each, Tensor) for each in sizes):
            return self.join([each if isinstance(each, Tensor) else self.sizes(each) for each in sizes])
        return self.tensor(sizes, INT64)

    def join(self, tensors: Sequence[Tensor], axis: int = -1) -> Tensor:
        return self("Concat", *tensors, axis=axis)

    def count(self, size: int | Tensor) -> Tensor:
        """Return the whole numbers under a size."""
        if isinstance(size, int):
            return self.tensor(range(size), INT32)
        return self("Range", 0, self("Gather", size.cast(INT64), 0), 1).cast(INT32)

    def give(self, name: str, tensor: Tensor, shape: Sequence[Any]) -> None:
        """Make a tensor an output. One of the model's own that has the name gets another."""
        graph = self.model.graph
        for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
            if value.name == name:
                value.name = self._editor.name(f"{name}_raw")
        value = self.value(self("Identity", self.value(tensor)))
        value.name, value.type, value.shape = name, ir.TensorType(tensor.dtype), ir.Shape(shape)
        graph.outputs.append(value)
