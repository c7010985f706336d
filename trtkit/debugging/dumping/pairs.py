"""The Q/DQ pairs on a model's activations, in a form that a dump can carry without the model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, name_of, operand
from trtkit.graph.origins import origins_of


@dataclass(frozen=True)
class IntegerGrid:
    """The values that survive a pair: `scale` times each whole number from `low` to `high`."""

    scale: float
    low: int
    high: int

    def round(self, array: Array) -> Array:
        scale = np.float32(self.scale)
        with np.errstate(all="ignore"):
            return np.asarray(np.clip(np.rint(array.astype(np.float32) / scale), self.low, self.high) * scale)


@dataclass(frozen=True)
class Pair:
    """`readers` names the nodes that get the rounded tensor, and their results, since either name may be lost."""

    tensor: str
    node: str
    grid: IntegerGrid
    readers: tuple[str, ...]


def find_pairs(model: ir.Model) -> list[Pair]:
    """In the names of the model that the optimizer was given."""
    pairs, origins = [], origins_of(model)
    for node in model.graph:
        if node.op_type != "QuantizeLinear" or (value := operand(node, 0)) is None:
            continue
        source, scale = origin(value), constant(operand(node, 1))
        zero = np.zeros((), np.uint8) if operand(node, 2) is None else constant(operand(node, 2))
        if source.is_initializer() or scale is None or scale.size != 1 or zero is None or zero.dtype.kind not in "iu":
            continue
        limits, offset = np.iinfo(zero.dtype), int(zero.item())
        grid = IntegerGrid(float(scale.item()), limits.min - offset, limits.max - offset)
        names = (
            name
            for reader in readers(node.outputs[0])
            for name in (*origins.of_node(name_of(reader)), reader.outputs[0].name)
            if name
        )
        pairs.append(Pair(origins.of_tensor(name_of(source)), name_of(node), grid, tuple(dict.fromkeys(names))))
    return pairs


def origin(value: ir.Value) -> ir.Value:
    """The tensor that a value is a rounded copy of, or else the value itself."""
    while (node := value.producer()) is not None and _only_rounds(node) and (source := node.inputs[0]) is not None:
        value = source
    return value


def _only_rounds(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return all(value and value.dtype and value.dtype.is_floating_point() for value in (*node.inputs, *node.outputs))
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")


def readers(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that read a value, or a rounded copy of it."""
    for node in value.consumers():
        yield from readers(node.outputs[0]) if _only_rounds(node) else [node]
