"""Following the batch from a model's inputs to its outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtkit.core.record import Independence
from trtkit.core.shapes import ShapeProfile
from trtkit.graph.batching.axes import RULES
from trtkit.graph.batching.carrying import carry
from trtkit.graph.batching.contents import contents_of, is_small, unknown_content
from trtkit.graph.batching.facts import NO_RULE, USES_BATCH_SIZE, USES_POSITION, Fact, Index, Step, Unproven
from trtkit.graph.batching.indexing import INDEX_TYPES, index_of, is_lookup, look_up
from trtkit.graph.batching.reshaping import RESHAPING
from trtkit.graph.batching.symbols import BATCH, Size, Symbols, has_batch, is_symbolic, quotient
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.ops import subgraphs
from trtkit.graph.opsets import opset_of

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
    """Whether the first axis of all inputs and outputs is a batch in which no sample's answer depends on the others.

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
    batches = [BATCH] * all(spec.shape[0] < 0 for spec in specs) + [most] * (least == most > 1)
    reason = "it takes one sample at a time"
    for batch in batches:
        try:
            _Proof(model, Symbols(least, most), batch).run(profiles)
        except _Ended as ended:
            reason = str(ended)
        else:
            return Independence(True)
    return Independence(False, reason)


class _Proof:
    def __init__(self, model: ir.Model, symbols: Symbols, batch: Size) -> None:
        self._model, self._symbols, self._batch = model, symbols, batch
        self._facts: dict[ir.Value, Fact] = {}

    def run(self, profiles: Sequence[ShapeProfile]) -> None:
        graph = self._model.graph
        for value, spec in zip(graph.inputs, input_specs(self._model), strict=True):
            ends = [end for profile in profiles for end in (profile[spec.name].min, profile[spec.name].max)]
            # TensorRT holds dimensions of one name to be equal.
            sizes = [
                self._symbols.new(min(each), max(each), key=(name := spec.symbol(axis)) and (name, *each))
                for axis, each in enumerate(zip(*ends, strict=True))
            ]
            self._facts[value] = Fact((self._batch, *sizes[1:]), 0)
        for value, fact in zip(graph.outputs, self._follow(graph), strict=True):
            if fact.has_position:
                raise _Ended(f"'{value.name}' {USES_POSITION}")
            if fact.axis != 0 or fact.shape[0] != self._batch:
                raise _Ended(f"the first axis of '{value.name}' is not the batch")

    def _follow(self, graph: ir.Graph) -> list[Fact]:
        for node in _needed(graph):
            try:
                operands = {at: self._fact(value) for at, value in enumerate(node.inputs) if value is not None}
                step = Step(node, operands, opset_of(self._model), self._symbols, self._batch)
                results = self._branches(step) if node.op_type == "If" else _results(step)
                if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
                    raise Unproven(NO_RULE)
            except _Ended:
                raise
            except Exception as error:  # an operator in a form that no rule foresees may raise anything
                what = error if isinstance(error, Unproven) else NO_RULE
                raise _Ended(f"the {node.op_type} '{name_of(node)}' {what}") from error
            self._facts.update(zip(node.outputs, results, strict=False))
        return list(map(self._fact, graph.outputs))

    def _fact(self, value: ir.Value) -> Fact:
        if value not in self._facts:
            assert value.const_value is not None
            self._facts[value] = self._weight(value.const_value)
        return self._facts[value]

    def _weight(self, tensor: ir.TensorProtocol) -> Fact:
        shape = tuple(tensor.shape.numpy())
        alike = (axis for axis, size in enumerate(shape) if size == self._batch)
        uniform = frozenset(axis for axis in alike if (tensor.numpy() == tensor.numpy().take([0], axis)).all())
        content = tensor.numpy().astype(object) if is_small(shape) else None
        counts = tensor.dtype in INDEX_TYPES and tensor.size
        index = Index(0, (int(tensor.numpy().min()), int(tensor.numpy().max()))) if counts else None
        return Fact(shape, uniform=uniform, content=content, index=index)

    def _branches(self, step: Step) -> list[Fact]:
        """The results of an If. Unless shapes settle the condition, both branches must put the batch in one place."""
        if step.data.content is None:
            raise Unproven("takes one branch for the whole batch, by its values")
        [condition] = step.sizes(0)
        branches = step.attribute("then_branch"), step.attribute("else_branch")
        if not is_symbolic(condition):
            return self._follow(branches[not condition])
        results = []
        for value, first, second in zip(step.node.outputs, *map(self._follow, branches), strict=True):
            differing = [pair for pair in zip(first.shape, second.shape, strict=True) if pair[0] != pair[1]]
            if (first.axis, first.outer) != (second.axis, second.outer) or any(map(has_batch, differing)):
                raise Unproven(NO_RULE)
            if any(each.has_position or _holds_batch_size(each) for each in (first, second)):
                raise Unproven(NO_RULE)
            shape = tuple(a if a == b else self._symbols.new() for a, b in zip(first.shape, second.shape, strict=True))
            content = unknown_content(step, value, shape) if first.axis is None and is_small(shape) else None
            results.append(Fact(shape, first.axis, first.outer, content=content))
        return results


def _needed(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes that the outputs depend on, in order."""
    values: set[ir.Value | None] = set(graph.outputs)
    nodes = []
    for node in reversed(graph):
        if values.intersection(node.outputs):
            nodes.append(node)
            for each in (node, *(inner for body in subgraphs(node) for inner in body.all_nodes())):
                values.update(each.inputs)
    return reversed(nodes)


def _holds_batch_size(fact: Fact) -> bool:
    return fact.content is not None and has_batch(fact.content.flat)


def _results(step: Step) -> list[Fact]:
    """The facts of a node's outputs."""
    node, op = step.node, step.node.op_type
    if op not in RULES | RESHAPING or (node.domain and not op.endswith("_TRT")):
        raise Unproven(NO_RULE)
    if op == "CastLike":  # which reads only the type of its second operand
        step = replace(step, operands={0: step.data})
    if is_lookup(step):
        results = [look_up(step)]
    else:
        results = [RESHAPING[op](step)] if op in RESHAPING else carry(step, RULES[op](step))
        results = [replace(fact, index=index_of(step, at)) for at, fact in enumerate(results)]
    for fact in results:
        _require_whole_samples(fact, step.batch)
    if (contents := contents_of(step, results)) is not None:
        return [replace(fact, content=content) for fact, content in zip(results, contents, strict=True)]
    if any(_holds_batch_size(each) for at, each in step.operands.items() if at != _TAKES_BATCH_SIZE.get(op)):
        raise Unproven(USES_BATCH_SIZE)
    return [
        replace(fact, content=unknown_content(step, value, fact.shape))
        if fact.axis is None and is_small(fact.shape)
        else fact
        for value, fact in zip(node.outputs, results, strict=False)
    ]


def _require_whole_samples(fact: Fact, batch: Size) -> None:
    """Fail unless the batch axis has the same room for each sample, and no other size depends on the batch."""
    sizes = [size if axis != fact.axis else quotient(size, batch) for axis, size in enumerate(fact.shape)]
    if any(size is None for size in sizes) or has_batch([*sizes, fact.outer]):
        raise Unproven(USES_BATCH_SIZE)
