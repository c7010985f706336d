"""Carrying the batch axis through a node whose axes have labels."""

from collections.abc import Hashable

import numpy as np
import onnx
from onnx_ir import serde

from trtkit.graph.batching.axes import Axes
from trtkit.graph.batching.facts import ACROSS_SAMPLES, ALONG_THE_BATCH, USES_POSITION, Fact, Step, Unproven
from trtkit.graph.batching.symbols import Size, is_symbolic
from trtkit.graph.edit import name_of


def carry(step: Step, axes: Axes) -> list[Fact]:
    """The facts of the outputs that have labels."""
    places: dict[Hashable, list[tuple[Fact, int]]] = {}
    batched: dict[Hashable, Fact] = {}
    for position, fact in step.operands.items():
        if position < len(axes.inputs):
            for axis, label in zip(range(fact.rank), axes.inputs[position], strict=True):
                places.setdefault(label, []).append((fact, axis))
                if axis == fact.axis:
                    batched[label] = fact
        elif fact.axis is not None:
            raise Unproven(ACROSS_SAMPLES)
    if len(batched) > 1:
        raise Unproven(ACROSS_SAMPLES)
    worked = {*axes.mixed, *axes.resized}
    for label, leader in batched.items():
        if label in worked or any(label not in labels for labels in axes.outputs):
            raise Unproven(ALONG_THE_BATCH)
        for fact, axis in places[label]:
            _require_aligned(fact, axis, leader, axes.broadcasts)

    sizes = {label: step.symbols.broadcast(fact.shape[at] for fact, at in held) for label, held in places.items()}
    sizes |= axes.resized
    uniform = {label for label, held in places.items() if all(_is_uniform(*each) for each in held)} - worked
    results = []
    for output, labels in zip(step.node.outputs, axes.outputs, strict=False):
        inferred = [] if sizes.keys() >= set(labels) else _inferred_shape(step, output.name, len(labels))
        shape = tuple(sizes[label] if label in sizes else inferred[axis] for axis, label in enumerate(labels))
        if batched:
            [(label, leader)] = batched.items()
            results.append(Fact(shape, list(labels).index(label), leader.outer))
        else:
            results.append(Fact(shape, uniform=frozenset(at for at, each in enumerate(labels) if each in uniform)))
    return results


def _is_uniform(fact: Fact, axis: int) -> bool:
    return axis in fact.uniform or fact.shape[axis] == 1


def _require_aligned(fact: Fact, axis: int, leader: Fact, broadcasts: bool) -> None:
    """Fail unless an axis that goes with the leader's batch axis has the same samples in order, or is uniform."""
    assert leader.axis is not None
    same_size = fact.shape[axis] == leader.shape[leader.axis]
    if fact.axis is not None:
        if not (fact.axis == axis and same_size and fact.outer == leader.outer):
            raise Unproven(ACROSS_SAMPLES)
    elif not (_is_uniform(fact, axis) and (same_size or broadcasts)):
        raise Unproven(USES_POSITION)


def _inferred_shape(step: Step, output: str | None, rank: int) -> list[Size]:
    """An output's shape by ONNX's own inference, with a new symbol for each size that it cannot tell."""
    node, types, contents, named = step.node, {}, {}, dict[str, Size]()
    for position, fact in step.operands.items():
        value = node.inputs[position]
        assert value is not None
        named |= {str(size): size for size in fact.shape if is_symbolic(size)}
        dims = [str(size) if is_symbolic(size) else size for size in fact.shape]
        types[name_of(value)] = onnx.helper.make_tensor_type_proto(value.dtype or onnx.TensorProto.FLOAT, dims)
        if value.dtype and fact.content is not None and not any(map(is_symbolic, fact.content.flat)):
            contents[name_of(value)] = onnx.numpy_helper.from_array(np.asarray(fact.content, value.dtype.numpy()))
    schema, opsets = onnx.defs.get_schema(node.op_type, step.opset), [onnx.helper.make_opsetid("", step.opset)]
    found = onnx.shape_inference.infer_node_outputs(schema, serde.serialize_node(node), types, contents, None, opsets)
    given = found[output].tensor_type.shape.dim if output in found else ()
    known = [size.dim_value or named.get(size.dim_param) for size in given] or [None] * rank
    return [step.symbols.new() if size is None else size for size in known]
