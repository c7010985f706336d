"""Indices that count the samples, with which `x[arange(batch), i]` and `x[..., :2] = y` are exported.

They depend on a sample's place in the batch, which is harmless as long as each only ever points into its own sample.
"""

from dataclasses import replace

import onnx_ir as ir

from trtkit.graph.batching.facts import ACROSS_SAMPLES, Fact, Index, Step, Unproven
from trtkit.graph.symbolic.algebra import Size, exact_quotient, is_whole, tidy

INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)

_KEEP_VALUES = ("Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_PLACE = Index(1, (0, 0))


def index_of(step: Step, output: int) -> Index | None:
    """Return what is known of the values in one of a node's results. Whatever is made from a place depends on it."""
    op = step.node.op_type
    found = _of_integers(step, output) if step.node.outputs[output].dtype in INDEX_TYPES else None
    counts = op == "Range" and step.has_batch(step.sizes(1))
    inherits = op not in ("Shape", "Size") and any(each.has_position for each in step.operands.values())
    return Index(1, None) if (counts or inherits) and (found is None or found.stride == 0) else found


def _of_integers(step: Step, output: int) -> Index | None:
    op = step.node.op_type
    if op == "Range":
        [start], [limit], [delta] = map(step.sizes, range(3))
        return _PLACE if step.has_batch([limit]) else Index(0, (start, tidy(limit - 1))) if delta == 1 else None
    if op in ("ArgMax", "ArgMin") or (op == "TopK" and output == 1):
        return Index(0, (0, tidy(step.data.shape[step.axis(-1 if op == "TopK" else 0)] - 1)))
    if op in ("Cast", "Identity"):
        return step.data.index
    first, *others = indices = [_index(each) for each in step.operands.values()]
    if any(each.tuples for each in indices):
        return None
    if op in _KEEP_VALUES:
        return first
    if op == "Add":
        a, b = first.offsets, others[0].offsets
        return Index(tidy(first.stride + others[0].stride), (tidy(a[0] + b[0]), tidy(a[1] + b[1])) if a and b else None)
    if op == "Mul":
        return _scaled(step, first, _number(step.operands[1])) or _scaled(step, others[0], _number(step.data))
    if op == "Concat" and first == _PLACE and step.axis(0) == step.data.rank - 1 and step.data.shape[-1] == 1:
        return None if any(each.stride != 0 for each in others) else replace(_PLACE, tuples=True)
    return None


def _number(fact: Fact) -> Size | None:
    """Return the only entry of a tensor, if that is a whole number."""
    entry: Size = fact.content.item() if fact.content is not None and fact.content.size == 1 else None
    return entry if is_whole(entry) else None


def _index(fact: Fact) -> Index:
    number = _number(fact)
    return Index(0, (number, number)) if number is not None else fact.index or Index(0, None)


def _scaled(step: Step, index: Index, factor: Size | None) -> Index | None:
    if factor is None or index.offsets is None or not step.algebra.at_most(0, factor):
        return None
    low, high = index.offsets
    return Index(tidy(index.stride * factor), (tidy(low * factor), tidy(high * factor)))


def is_lookup(step: Step) -> bool:
    """Return whether a node reads or writes at indices that count the samples."""
    return step.node.op_type in ("Gather", "GatherND", "ScatterND") and step.operands[1].has_position


def look_up(step: Step) -> Fact:
    """Return the result of such a node, which must keep each index within its own sample."""
    op, data, indices = step.node.op_type, step.data, step.operands[1]
    index, axis = indices.index, step.axis(0)
    assert index is not None and indices.axis is not None
    rows: Size = exact_quotient(data.shape[axis], step.batch)
    if not (
        (data.axis, data.outer, index.stride) == (axis, 1, rows)
        and index.offsets is not None
        and step.algebra.at_most(0, index.offsets[0])
        and step.algebra.at_most(index.offsets[1], rows - 1)
        and (not index.tuples if op == "Gather" else index.tuples or indices.shape[-1] == 1)
        and not step.attribute("batch_dims")
        and not any(each.has_position for at, each in step.operands.items() if at != 1)
    ):
        raise Unproven(ACROSS_SAMPLES)
    if op == "Gather":
        return Fact((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), axis + indices.axis, indices.outer)
    if op == "GatherND":
        return Fact((*indices.shape[:-1], *data.shape[indices.shape[-1] :]), indices.axis, indices.outer)
    if (step.operands[2].axis, step.operands[2].outer) != (indices.axis, indices.outer):
        raise Unproven(ACROSS_SAMPLES)
    return Fact(data.shape, 0)
