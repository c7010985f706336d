"""Carrying the batch axis through a node whose axes have labels."""

from collections.abc import Hashable

from trtkit.graph.batching.axes import Axes
from trtkit.graph.batching.facts import ACROSS_SAMPLES, ALONG_THE_BATCH, USES_POSITION, Fact, Step, Unproven


def carry(step: Step, axes: Axes) -> list[Fact]:
    """Return the facts of the outputs that have labels."""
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
    for label, leader in batched.items():
        if label in axes.along or any(label not in labels for labels in axes.outputs):
            raise Unproven(ALONG_THE_BATCH)
        for fact, axis in places[label]:
            _require_aligned(fact, axis, leader, axes.broadcasts)

    uniform = {label for label, held in places.items() if all(_is_uniform(*each) for each in held)} - set(axes.along)
    # A plugin's sizes, and those that ONNX's inference drops.
    sizes = {**axes.sizes, **{label: fact.shape[fact.axis or 0] for label, fact in batched.items()}}
    results = []
    for output, labels in zip(step.node.outputs, axes.outputs, strict=False):
        inferred = step.known.shape(output) or [step.algebra.symbol() for _ in labels]
        shape = tuple(sizes.get(label, size) for label, size in zip(labels, inferred, strict=True))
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
    elif not (_is_uniform(fact, axis) if same_size else broadcasts and fact.shape[axis] == 1):
        raise Unproven(USES_POSITION)
