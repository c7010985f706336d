"""What the rules of symbolic inference know of a node's operands."""

from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import operand
from trtkit.graph.symbolic.algebra import Algebra, Size

Shape = tuple[Size, ...]


class UnknownError(Exception):
    """A rule needs something that is not known, so it proves nothing."""


class Knowledge(Protocol):
    algebra: Algebra

    def shape(self, tensor: ir.Value | None) -> Shape | None: ...

    def entries(self, tensor: ir.Value | None) -> Array | None: ...

    def value(self, tensor: ir.Value | None) -> Array | None: ...


@dataclass(frozen=True)
class Operands:
    """Answers by an operand's position, and raises UnknownError where there is no answer."""

    node: ir.Node
    known: Knowledge

    @property
    def algebra(self) -> Algebra:
        return self.known.algebra

    @property
    def given(self) -> list[int]:
        return [index for index, value in enumerate(self.node.inputs) if value is not None]

    def shape(self, index: int) -> Shape:
        if (shape := self.known.shape(operand(self.node, index))) is None:
            raise UnknownError
        return shape

    def entries(self, index: int) -> Array:
        """Return a small tensor as an array of sizes."""
        if (entries := self.known.entries(operand(self.node, index))) is None:
            raise UnknownError
        return entries

    def value(self, index: int) -> Array:
        if (array := self.known.value(operand(self.node, index))) is None:
            raise UnknownError
        return array

    def integers(self, attribute: str, index: int) -> list[int] | None:
        """Return fixed axes or steps, which older opsets have as an attribute. None if the node has none."""
        if attribute in self.node.attributes:
            return list(self.node.attributes[attribute].as_ints())
        return self.value(index).reshape(-1).tolist() if index in self.given else None
