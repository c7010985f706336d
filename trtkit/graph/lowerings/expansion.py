"""Writing one node out as several, in whichever graph it lies."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import name_of, operand, remove_node
from trtkit.graph.layers import is_weighted
from trtkit.graph.ops import FLOAT
from trtkit.graph.opsets import opset_of
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.settled import Settled

Operand = ir.Value | np.ndarray[Any, Any] | np.generic | float | Sequence[int] | None
"""A Python float becomes a constant of the node's float type, and an int or a list of them one of INT64."""
Results = Sequence[ir.Value | None] | None
"""What stands for each of a node's outputs, or None if the node is of a form that is not handled."""


class Expansion:
    """Replaces one node. Calling it adds a node ahead of that one, and `finish` then removes it."""

    def __init__(self, rewriter: Rewriter, node: ir.Node, settled: Settled) -> None:
        assert node.graph is not None
        self.rewriter, self.node, self.graph, self.settled = rewriter, node, node.graph, settled
        self.dtype = _float_type(node)
        self._added: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.several(op_type, inputs, 1, **attributes)[0]

    def several(self, op_type: str, inputs: Sequence[Operand], count: int, **attributes: Any) -> list[ir.Value]:
        """Add a node with `count` outputs, and return them."""
        name = self.rewriter.name(f"{self.node.name}/{op_type}")
        results = [ir.Value(name=self.rewriter.name(f"{name}_output_{index}")) for index in range(count)]
        operands = [given if given is None else self.tensor(given) for given in inputs]
        added = ir.node(op_type, operands, attributes, outputs=results, name=name)
        self.node.prepend(added)
        self._added.append(added)
        return results

    def tensor(self, given: Operand) -> ir.Value:
        """Return an operand as a value, adding a constant if it is not one yet."""
        if isinstance(given, ir.Value):
            return given
        if not isinstance(given, np.ndarray | np.generic):
            given = np.array(given, self.dtype.numpy() if isinstance(given, float) else np.int64)
        return self.rewriter.constant(f"{self.node.name}/constant", given, self.graph)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """Return the size of one axis, as a scalar."""
        return self("Gather", self("Shape", value), axis)

    def sum(self, *indices: int, start: ir.Value | None = None) -> ir.Value:
        """Return the sum of those of the node's inputs that it has."""
        terms = (each for each in (start, *(operand(self.node, i) for i in indices)) if each is not None)
        return reduce(partial(self, "Add"), terms)

    def reduce(self, op_type: str, value: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """Add a reduction, with its axes as the model's opset wants them."""
        if op_type == "ReduceSum" or opset_of(self.rewriter.model) >= 18:
            return self(op_type, value, axes, **attributes)
        return self(op_type, value, axes=list(axes), **attributes)

    def finish(self, *results: ir.Value | None) -> bool:
        """Hand the old outputs' names and readers to `results`, and the node's name to its layer or first result."""
        node, rewriter = self.node, self.rewriter
        made = []
        for old, new in zip(node.outputs, results, strict=False):
            if new is not None and old.name:
                shared = new.producer() not in self._added or new.name in {value.name for value in node.outputs}
                made.append(self("Identity", new) if shared else new)
                rewriter.replace(old, made[-1])
        remove_node(node)
        originals = rewriter.origins.of_node(name_of(node))
        layer = next(filter(is_weighted, self._added), None)
        successor = layer or next(each for each in self._added if not made or made[0] in each.outputs)
        successor.name = node.name
        rewriter.origins.nodes.update({name_of(each): originals for each in self._added if each is not successor})
        return True


def _float_type(node: ir.Node) -> ir.DataType:
    """Return a node's float type. Types are unknown past a node that ONNX does not define, so it looks upstream."""
    while True:
        values = [value for value in (*node.inputs, *node.outputs) if value is not None]
        if known := [value.dtype for value in values if value.dtype and value.dtype.is_floating_point()]:
            return known[0]
        if (earlier := next(iter(node.predecessors()), None)) is None:
            return FLOAT
        node = earlier
