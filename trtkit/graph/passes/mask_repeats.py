"""A mask without the repeats that its Add would broadcast anyway.

transformers repeats a padding mask for each query. Without that, DistilBERT takes 6% less time on an H200.
"""

from functools import cache

import onnx_ir as ir

from trtkit.graph.edit import source_of
from trtkit.graph.ops import ELEMENTWISE
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import either_order, made_by, scalar
from trtkit.graph.symbolic.operands import Shape

_LAYOUT = ("Expand", "Identity", "Reshape", "Unsqueeze")


class Unrepeater:
    """Gives tensors that are the same as others once both are broadcast against the `scores`."""

    def __init__(self, rewriter: Rewriter, scores: Shape) -> None:
        self._rewriter, self._known, self._scores = rewriter, rewriter.known, scores
        self.of = cache(self._of)

    def _of(self, value: ir.Value) -> ir.Value:
        node = made_by(value, "Expand", *ELEMENTWISE)
        if node is None or self._known.is_fixed(value):
            return value
        if (source := self._repeated_by(node)) and self._only_repeats(source, value):
            return self.of(source)
        operands = [each and self.of(each) for each in node.inputs]
        if node.op_type == "Expand" or operands == list(node.inputs):
            return value
        return self._rewriter.add(node.op_type, operands, [node], "once", **node.attributes)

    def _repeated_by(self, node: ir.Node) -> ir.Value | None:
        if node.op_type == "And":
            return next((other for each, other in either_order(node) if self._is_true(each)), None)
        return node.inputs[0] if node.op_type == "Expand" else None

    def _only_repeats(self, source: ir.Value, result: ir.Value) -> bool:
        """Return whether each axis that grows is known to grow to the scores' size."""
        old, new = (self._known.shape(each) or () for each in (source, result))
        sizes = zip(old[::-1], new[::-1], self._scores[::-1], strict=False)
        return 0 < len(old) == len(new) <= len(self._scores) and all(size in (own, full) for own, size, full in sizes)

    def _is_true(self, value: ir.Value | None) -> bool:
        """Return whether all its elements are, as when a token's position is compared with zero."""
        if (array := self._known.value(value := source_of(value, *_LAYOUT))) is not None:
            return bool(array.all())
        if both := made_by(value, "And"):
            return all(map(self._is_true, both.inputs))
        test = made_by(value, "GreaterOrEqual")
        places = test and made_by(source_of(test.inputs[0], *_LAYOUT), "Range")
        return bool(test and places and [*map(scalar, (test.inputs[1], *places.inputs[::2]))] == [0, 0, 1])
