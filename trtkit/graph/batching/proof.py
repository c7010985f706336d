"""Following the batch from a model's inputs to its outputs."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtkit.core.record import Independence
from trtkit.core.shapes import ShapeProfile
from trtkit.graph.batching.axes import RULES, Axes
from trtkit.graph.batching.facts import (
    ACROSS_SAMPLES,
    ALONG_THE_BATCH,
    NO_RULE,
    USES_BATCH_SIZE,
    USES_POSITION,
    Fact,
    Index,
    Step,
    Unproven,
)
from trtkit.graph.batching.indexing import INDEX_TYPES, index_of, is_lookup, look_up
from trtkit.graph.batching.reshaping import RESHAPING
from trtkit.graph.edit import input_specs, name_of, upstream
from trtkit.graph.opsets import opset_of
from trtkit.graph.symbolic.algebra import Size, exact_quotient
from trtkit.graph.symbolic.analysis import Analysis

# The operand that may hold the size of the batch, since the operator's rule deals with that.
_TAKES_BATCH_SIZE = {
    **dict.fromkeys(("AffineGrid", "Expand", "Range", "Reshape", "Tile"), 1),
    "ConstantOfShape": 0,
    "Resize": 3,
    "Slice": 2,
}


class _Ended(Exception):
    """The proof has failed. The message is the whole reason."""


def prove_independence(model: ir.Model, profiles: Sequence[ShapeProfile]) -> Independence:
    """Prove that the first axis of all inputs and outputs is a batch in which no sample's answer depends on another.

    A proof also shows that no output's shape depends on the data.
    """
    if scalars := [name for name, ranges in profiles[0].items() if not ranges.min]:
        return Independence(False, f"the input '{scalars[0]}' is a scalar")
    firsts = [{(ranges.min[0], ranges.max[0]) for ranges in profile.values()} for profile in profiles]
    if any(len(each) != 1 for each in firsts):
        return Independence(False, "the inputs' first axes have different ranges")
    specs = input_specs(model)
    batch_names = {spec.symbol(0) for spec in specs} - {None}
    if tied := [spec.name for spec in specs if batch_names.intersection(map(spec.symbol, range(1, len(spec.shape))))]:
        return Independence(False, f"a later axis of '{tied[0]}' has the size of the first")
    ends = [end for each in firsts for pair in each for end in pair]
    least, most = max(min(ends), 1), max(ends)
    # A model that is built for one batch size may have that number among its constants.
    attempts = [False] * all(spec.shape[0] < 0 for spec in specs) + [True] * (least == most > 1)
    reason = "it takes one sample at a time"
    for as_number in attempts:
        known = Analysis(model)
        try:
            _Proof(model, known, most if as_number else known.algebra.variable(least, most)).run(profiles)
        except _Ended as ended:
            reason = str(ended)
        else:
            return Independence(True)
    return Independence(False, reason)


class _Proof:
    def __init__(self, model: ir.Model, known: Analysis, batch: Size) -> None:
        self._model, self._known, self._batch = model, known, batch
        self._facts: dict[ir.Value, Fact] = {}

    def run(self, profiles: Sequence[ShapeProfile]) -> None:
        graph = self._model.graph
        for value, spec in zip(graph.inputs, input_specs(self._model), strict=True):
            ends = [end for profile in profiles for end in (profile[spec.name].min, profile[spec.name].max)]
            # TensorRT holds dimensions of one name to be equal.
            sizes = [
                self._known.algebra.symbol(min(each), max(each), key=(name := spec.symbol(axis)) and (name, *each))
                for axis, each in enumerate(zip(*ends, strict=True))
            ]
            self._note(value, Fact((self._batch, *sizes[1:]), 0))
        for value, fact in zip(graph.outputs, self._follow(graph), strict=True):
            if fact.has_position:
                raise _Ended(f"'{value.name}' {USES_POSITION}")
            if fact.axis != 0 or fact.shape[0] != self._batch:
                raise _Ended(f"the first axis of '{value.name}' is not the batch")

    def _follow(self, graph: ir.Graph) -> list[Fact]:
        needed = {value.producer() for value in upstream(graph.outputs, lambda node: node.graph is graph)}
        for node in filter(needed.__contains__, graph):
            try:
                operands = {at: self._fact(value) for at, value in enumerate(node.inputs) if value is not None}
                step = Step(node, self._known, operands, opset_of(self._model), self._batch)
                results = self._branches(step) if node.op_type == "If" else _results(step, self._known)
                if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
                    raise Unproven(NO_RULE)
                for value, fact in zip(node.outputs, results, strict=False):
                    self._note(value, fact)
            except _Ended:
                raise
            except Exception as error:  # an operator in a form that no rule foresees may raise anything
                what = error if isinstance(error, Unproven) else NO_RULE
                raise _Ended(f"the {node.op_type} '{name_of(node)}' {what}") from error
        return list(map(self._fact, graph.outputs))

    def _note(self, value: ir.Value, fact: Fact) -> None:
        self._known.assume(value, fact.shape)
        self._facts[value] = replace(fact, content=self._known.entries(value) if fact.axis is None else None)

    def _fact(self, value: ir.Value) -> Fact:
        if value not in self._facts:
            assert value.const_value is not None
            self._note(value, self._weight(value.const_value))
        return self._facts[value]

    def _weight(self, tensor: ir.TensorProtocol) -> Fact:
        shape = tuple(tensor.shape.numpy())
        alike = (axis for axis, size in enumerate(shape) if size == self._batch)
        uniform = frozenset(axis for axis in alike if (tensor.numpy() == tensor.numpy().take([0], axis)).all())
        counts = tensor.dtype in INDEX_TYPES and tensor.size
        index = Index(0, (int(tensor.numpy().min()), int(tensor.numpy().max()))) if counts else None
        return Fact(shape, uniform=uniform, index=index)

    def _branches(self, step: Step) -> list[Fact]:
        """Return an If's results. Unless shapes settle the condition, both branches must put the batch in one place."""
        if step.data.content is None:
            raise Unproven("takes one branch for the whole batch, by its values")
        if step.holds_batch_size(step.data):
            raise Unproven(USES_BATCH_SIZE)
        branches = step.attribute("then_branch"), step.attribute("else_branch")
        if (condition := self._known.value(step.node.inputs[0])) is not None:
            return self._follow(branches[not condition])
        results = []
        for first, second in zip(*map(self._follow, branches), strict=True):
            pairs = list(zip(first.shape, second.shape, strict=True))
            if (first.axis, first.outer) != (second.axis, second.outer):
                raise Unproven(NO_RULE)
            if any(a != b and step.has_batch([a, b]) for a, b in pairs):
                raise Unproven(NO_RULE)
            if any(each.has_position or step.holds_batch_size(each) for each in (first, second)):
                raise Unproven(NO_RULE)
            shape = tuple(a if a == b else step.algebra.symbol() for a, b in pairs)
            results.append(Fact(shape, first.axis, first.outer))
        return results


def _results(step: Step, known: Analysis) -> list[Fact]:
    """Return the facts of a node's outputs."""
    node, op = step.node, step.node.op_type
    if op not in RULES | RESHAPING or (node.domain and not op.endswith("_TRT")):
        raise Unproven(NO_RULE)
    if op == "CastLike":  # which reads only the type of its second operand
        step = replace(step, operands={0: step.data})
    if is_lookup(step):
        results = [look_up(step)]
    else:
        results = [RESHAPING[op](step)] if op in RESHAPING else _carry(step, RULES[op](step))
        results = [replace(fact, index=index_of(step, at)) for at, fact in enumerate(results)]
    for fact in results:
        _require_whole_samples(step, fact)
    # The batch size may go on only where it stays in sight, in the entries of a small shared tensor.
    in_sight = all(fact.axis is None for fact in results) and all(map(known.is_derived, node.outputs))
    readers = (at for at, each in step.operands.items() if step.holds_batch_size(each))
    if not in_sight and any(at != _TAKES_BATCH_SIZE.get(op) for at in readers):
        raise Unproven(USES_BATCH_SIZE)
    return results


def _require_whole_samples(step: Step, fact: Fact) -> None:
    """Fail unless the batch axis has the same room for each sample, and no other size depends on the batch."""
    sizes = [size if axis != fact.axis else exact_quotient(size, step.batch) for axis, size in enumerate(fact.shape)]
    if any(size is None for size in sizes) or step.has_batch([*sizes, fact.outer]):
        raise Unproven(USES_BATCH_SIZE)


def _carry(step: Step, axes: Axes) -> list[Fact]:
    """Carry the batch axis through a node whose axes have labels. Return the facts of the outputs that have them."""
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
