"""What a pass edits a model with, so that the user's names keep their meaning."""

from collections.abc import Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import Editor, name_of, producer_of
from trtkit.graph.layers import WEIGHTED
from trtkit.graph.origins import origins_of
from trtkit.graph.symbolic.analysis import Analysis

Operand = ir.Value | np.ndarray[Any, Any] | np.generic | None


@dataclass(frozen=True)
class Setting:
    """What a pass must know of the build.

    The `kept` tensors must survive, and no operator may be newer than `opset`. Only a model that is `reduced` in
    precision may get a rewrite that is nearly exact. With `half`, all but the `fp32_nodes` run in half precision.
    `before_int8`, its Q/DQ pairs are still to come. With `own_pairs` they have come from trtkit and not from the user,
    so their weights may be rounded anew. `shapes_vary` if a profile has a range of them.
    """

    kept: Collection[str] = ()
    opset: int = 17
    reduced: bool = False
    half: bool = False
    fp32_nodes: Collection[str] = ()
    before_int8: bool = False
    own_pairs: bool = False
    shapes_vary: bool = False


class Rewriter(Editor):
    """Adds nodes to a model and redirects readers to them. What is then unused is removed after the pass.

    `known` has what is proved of the tensors at every shape that the model declares.
    """

    def __init__(self, model: ir.Model, setting: Setting) -> None:
        super().__init__(model)
        self.kept, self.opset, self.reduced, self.setting = setting.kept, setting.opset, setting.reduced, setting
        self.known, self.origins = Analysis(model), deepcopy(origins_of(model))
        self._places = {node: place for place, node in enumerate(model.graph)}

    def is_half(self, node: ir.Node) -> bool:
        return self.setting.half and node.name not in self.setting.fp32_nodes

    def nodes(self, *op_types: str) -> list[ir.Node]:
        """The main graph's standard nodes of these types, as they are now."""
        return [node for node in self.model.graph if node.op_type in op_types and not node.domain]

    def may_remove(self, nodes: Iterable[ir.Node], *results: ir.Value) -> bool:
        """Whether the user needs none of the tensors that these nodes make on the way to their `results`."""
        inner = [value for node in nodes for value in node.outputs if value not in results]
        return not any(value.name in self.kept or value.is_graph_output() for value in inner)

    def add(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        replaces: Sequence[ir.Node],
        role: str,
        **attributes: Any,
    ) -> ir.Value:
        """A node that does some of the work of those it `replaces`. It is named after the first, and its `role`."""
        name = self.name(f"{replaces[0].name}/{role}")
        result = ir.Value(name=name)
        self.model.graph.append(ir.node(op_type, self._values(name, inputs), attributes, outputs=[result], name=name))
        # A layer goes by its first original. Of other nodes' originals, the last is the one that made the result.
        ordered = replaces if op_type in WEIGHTED else sorted(replaces, key=lambda node: self._places.get(node, -1))
        originals = (original for node in ordered for original in self.origins.of_node(name_of(node)))
        self.origins.nodes[name] = tuple(dict.fromkeys(originals))
        return result

    def redo(self, node: ir.Node, inputs: Sequence[Operand], role: str) -> Sequence[ir.Value]:
        """Add a node's operator on other operands. The new node takes its name, and the results are named anew."""
        name = name_of(node)
        node.name = self.name(f"{name}/replaced")
        self.origins.nodes[node.name] = self.origins.of_node(name)
        results = [ir.Value(name=self.name(f"{value.name}/{role}")) for value in node.outputs]
        operands = self._values(f"{name}/{role}", inputs)
        self.model.graph.append(ir.node(node.op_type, operands, dict(node.attributes), outputs=results, name=name))
        return results

    def _values(self, name: str, inputs: Sequence[Operand]) -> list[ir.Value | None]:
        return [
            given if isinstance(given, ir.Value | None) else self.constant(f"{name}/{index}", given)
            for index, given in enumerate(inputs)
        ]

    def follow(
        self,
        value: ir.Value,
        op_type: str,
        others: Sequence[Operand],
        replaces: Sequence[ir.Node],
        role: str,
        position: int = 0,
    ) -> ir.Value:
        """Put a node between a tensor, its operand at `position`, and its readers. Its result takes the name."""
        result = self.add(op_type, [*others[:position], None, *others[position:]], replaces, role)
        self.replace(value, result)
        value.name = self.name(f"{name_of(result)}/before_{role}")
        producer_of(result).replace_input_with(position, value)
        return result

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give a new tensor the name and the readers of one that has the same values."""
        name = name_of(old)
        old.name, new.name = self.name(f"{name}/replaced"), name
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
