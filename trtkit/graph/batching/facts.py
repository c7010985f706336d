"""What is known of a tensor while the batch is followed through a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trtkit.core.arrays import Array
from trtkit.graph.symbolic.algebra import Size
from trtkit.graph.symbolic.analysis import is_static
from trtkit.graph.symbolic.operands import Operands, Shape, UnknownError

ALONG_THE_BATCH = "works along the first axis"
ACROSS_SAMPLES = "combines rows of different samples"
USES_BATCH_SIZE = "depends on the size of the batch"
USES_POSITION = "depends on a sample's place in the batch"
NO_RULE = "may mix samples, as far as trtkit can tell"


class Unproven(Exception):
    """The proof ends at a node. The message says what that node does."""


@dataclass(frozen=True)
class Index:
    """Integers that are `stride` times their sample's place in the batch, plus a number within `offsets`.

    Without `offsets`, a `stride` says only that the values depend on the place, and they need not be integers.
    With `tuples`, all this holds only for the first entry of the last axis, as in the indices of a GatherND.
    """

    stride: Size
    offsets: tuple[Size, Size] | None
    tuples: bool = False


@dataclass(frozen=True)
class Fact:
    """A tensor with an `axis` has a part for each sample, and each part is the same function of its own sample alone.

    That axis reads as `outer` x batch x the rest, which is how a Reshape merges axes. A tensor without one is shared by
    all samples: it owes nothing to the inputs' values, and is the same along its `uniform` axes. A small shared tensor
    has its `content` as an array of sizes. Only `content` may depend on the batch size, and only `index` on the place.
    """

    shape: Shape
    axis: int | None = None
    outer: Size = 1
    uniform: frozenset[int] = frozenset()
    content: Array | None = None
    index: Index | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def has_position(self) -> bool:
        return self.index is not None and self.index.stride != 0


@dataclass(frozen=True)
class Step(Operands):
    """A node with the facts of the operands that it has, by position. `batch` is a number only if that is fixed."""

    operands: dict[int, Fact]
    opset: int
    batch: Size

    @property
    def data(self) -> Fact:
        return self.operands[0]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def axis(self, default: int) -> int:
        """Return the attribute `axis`, counted from the first operand's first."""
        return int(self.attribute("axis", default)) % self.data.rank

    def has_batch(self, sizes: Iterable[Size]) -> bool:
        """Return whether any of these sizes depends on the size of a dynamic batch."""
        return self.batch in self.algebra.sources(list(sizes))

    def holds_batch_size(self, fact: Fact) -> bool:
        return fact.content is not None and self.has_batch(fact.content.flat)

    def result_shape(self) -> Shape:
        if (shape := self.known.shape(self.node.outputs[0])) is None:
            raise UnknownError
        return shape

    def entries(self, index: int) -> Array:
        if (content := self.operands[index].content) is None:
            raise Unproven("takes a size or an axis from the data")
        return content

    def sizes(self, position: int, name: str = "") -> list[Size]:
        """Return the entries of an operand, or of the attribute that stood for it in an earlier opset, or none."""
        if position in self.operands:
            return list(self.entries(position).flat)
        given = self.attribute(name, ())
        return list(given) if isinstance(given, Sequence) else [given]

    def axes(self, position: int, rank: int | None = None) -> list[int]:
        """Return the operand or attribute `axes`, counted from the first of `rank`, by default the first operand's."""
        if not is_static(axes := self.sizes(position, "axes")):
            raise Unproven(NO_RULE)
        return [axis % (rank or self.data.rank) for axis in axes]
