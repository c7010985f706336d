"""Running a large model a few layers at a time.

onnxruntime copies a session's weights, and then copies them again in its own layout. So here the weights are inputs,
which it reads where they lie, and those that must first be computed exist only while their stage runs.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import name_of, reads

STAGE_BYTES = 96 << 20  # of weights in FP32


@dataclass(frozen=True)
class _Stage:
    session: Any
    inputs: Sequence[str]
    outputs: Sequence[str]


class StagedSession:
    """Runs as onnxruntime's session does. `proto` is the `model` without the `weights`."""

    def __init__(
        self,
        model: ir.Model,
        proto: onnx.ModelProto,
        weights: Mapping[str, ir.TensorProtocol],
        open_session: Callable[[onnx.ModelProto], Any],
    ) -> None:
        self._weights, self._stages = weights, list[_Stage]()
        groups = list(_groups(model))
        nodes = dict(zip(model.graph, proto.graph.node, strict=True))
        stored = {tensor.name: tensor for tensor in proto.graph.initializer if tensor.name not in weights}
        declared = {info.name: info for info in proto.graph.input}
        wanted = set(model.graph.outputs)
        for group in reversed(groups):
            made = {value: None for node in group for value in node.outputs if value.name}
            read = dict.fromkeys(value for node in group for value in reads(node) if value not in made)
            outputs = [name_of(value) for value in made if value in wanted]
            inputs = [declared.get(name_of(value)) or _info(value) for value in read if value.name not in stored]
            wanted = wanted.difference(made).union(read)
            graph = onnx.helper.make_graph(
                [nodes[node] for node in group],
                "stage",
                inputs,
                [onnx.ValueInfoProto(name=name) for name in outputs],
                [stored[name_of(value)] for value in read if value.name in stored],
            )
            part = onnx.helper.make_model(graph, opset_imports=proto.opset_import, ir_version=proto.ir_version)
            self._stages.insert(0, _Stage(open_session(part), [info.name for info in inputs], outputs))

    def run(self, outputs: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        values = dict(feed)
        for index, stage in enumerate(self._stages):
            results = stage.session.run(stage.outputs, {name: self._read(name, values) for name in stage.inputs})
            values |= zip(stage.outputs, results, strict=True)
            needed = {*outputs, *(name for later in self._stages[index + 1 :] for name in later.inputs)}
            values = {name: array for name, array in values.items() if name in needed}
        return [values[name] for name in outputs]

    def _read(self, name: str, values: Mapping[str, Array]) -> Array:
        return values[name] if name in values else np.require(self._weights[name].numpy(), requirements=["C", "A"])


def _info(value: ir.Value) -> onnx.ValueInfoProto:
    assert value.dtype is not None
    return onnx.helper.make_tensor_value_info(name_of(value), int(value.dtype), None)


def can_cross(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype is not None and value.dtype.numpy().isbuiltin == 1


def _groups(model: ir.Model) -> Iterator[list[ir.Node]]:
    """Yield the nodes of each stage. One that only prepares a weight goes with each that reads it."""
    preparing: set[ir.Node | None] = set()
    for node in model.graph:
        is_fixed = all(value.is_initializer() or value.producer() in preparing for value in reads(node))
        is_inner = not any(value.is_graph_output() for value in node.outputs)
        if is_fixed and is_inner and node.op_type in ("Cast", "DequantizeLinear", "QuantizeLinear", "Transpose"):
            preparing.add(node)

    def with_preparations(nodes: Iterable[Any]) -> Iterator[ir.Node]:
        for node in nodes:
            yield from with_preparations(value.producer() for value in reads(node) if value.producer() in preparing)
            yield node

    main = [node for node in model.graph if node not in preparing]
    last_read = {value: index for index, node in enumerate(main) for value in reads(node)}
    group: dict[ir.Node, None] = {}
    size = closed_until = 0
    for index, node in enumerate(main):
        own = list(with_preparations([node]))
        weights = (value.const_value for each in own for value in reads(each))
        added = sum(4 * weight.size for weight in weights if weight is not None)
        if size and size + added > STAGE_BYTES and index > closed_until:
            yield list(group)
            group, size = {}, 0
        group |= dict.fromkeys(own)
        size += added
        closed_until = max([closed_until, *(last_read.get(value, 0) for value in node.outputs if not can_cross(value))])
    yield list(group)
