"""The Q/DQ pairs on a model's activations, in a form that a dump can carry without the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, name_of, operand
from trtkit.graph.ops import QDQ
from trtkit.graph.origins import origins_of
from trtkit.quantization.formats import FP8


@dataclass(frozen=True)
class Grid:
    """The values that survive a pair: `scale` times each number of the `format` from `low` to `high`."""

    scale: float
    low: int
    high: int
    format: Literal["int8", "fp8"] = "int8"

    def round(self, array: Array) -> Array:
        scale = np.float32(self.scale)
        with np.errstate(all="ignore"):
            units = np.clip(array.astype(np.float32) / scale, self.low, self.high)
            return np.asarray((FP8.round(units).astype(np.float32) if self.format == "fp8" else np.rint(units)) * scale)


@dataclass(frozen=True)
class Pair:
    """A Q/DQ pair. `readers` names the nodes that get the rounded tensor and their results, as either may be lost."""

    tensor: str
    node: str
    grid: Grid
    readers: tuple[str, ...]


def find_pairs(model: ir.Model) -> list[Pair]:
    """Return the pairs on a model's activations, in the names of the model that the optimizer was given."""
    pairs, origins = [], origins_of(model)
    for node in model.graph:
        if node.op_type != "QuantizeLinear" or (value := operand(node, 0)) is None:
            continue
        if (source := origin(value)).is_initializer() or (grid := _grid(node)) is None:
            continue
        names = (
            name
            for reader in readers(node.outputs[0])
            for name in (*origins.of_node(name_of(reader)), reader.outputs[0].name)
            if name
        )
        pairs.append(Pair(origins.of_tensor(name_of(source)), name_of(node), grid, tuple(dict.fromkeys(names))))
    return pairs


def _grid(quantizer: ir.Node) -> Grid | None:
    if (scale := constant(operand(quantizer, 1))) is None or scale.size != 1:
        return None
    if quantizer.outputs[0].dtype == FP8.dtype:
        return Grid(float(scale.item()), int(FP8.lowest), int(FP8.largest), "fp8")
    zero = np.zeros((), np.uint8) if operand(quantizer, 2) is None else constant(operand(quantizer, 2))
    if zero is None or zero.dtype.kind not in "iu":
        return None
    limits, offset = np.iinfo(zero.dtype), int(zero.item())
    return Grid(float(scale.item()), limits.min - offset, limits.max - offset)


def origin(value: ir.Value) -> ir.Value:
    """Return the tensor that a value is a rounded copy of, or else the value itself."""
    while (node := value.producer()) is not None and _only_rounds(node) and (source := node.inputs[0]) is not None:
        value = source
    return value


def _only_rounds(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return all(value and value.dtype and value.dtype.is_floating_point() for value in (*node.inputs, *node.outputs))
    return node.op_type in QDQ


def readers(value: ir.Value) -> Iterator[ir.Node]:
    """Yield the nodes that read a value, or a rounded copy of it."""
    for node in value.consumers():
        yield from readers(node.outputs[0]) if _only_rounds(node) else [node]
