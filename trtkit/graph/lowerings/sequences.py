"""Lowers sequences, which TensorRT lacks, to separate tensors. A piece of a split whose length varies is a Slice."""

import onnx_ir as ir

from trtkit.graph.edit import operand, source_of
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.patterns import made_by

RESOLVED_OPERATORS = (
    "ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength", "SplitToSequence",
)  # fmt: skip
SEQUENCE_OPERATORS = (*RESOLVED_OPERATORS, "SequenceConstruct", "SequenceEmpty", "SequenceMap")


def resolve_sequence(op: Expansion, node: ir.Node) -> bool:
    """Turn a node that makes a sequence into a SequenceConstruct, and one that reads it into its tensors."""
    if node.op_type == "SplitToSequence":
        parts = _split(op)
        return parts is not None and op.finish(op("SequenceConstruct", *parts))
    sequence = source_of(node.inputs[0], "Identity")
    if node.op_type in ("SequenceAt", "SequenceLength") and (split := made_by(sequence, "SplitToSequence")):
        return _read_split(op, split)
    source = made_by(sequence, "SequenceConstruct", "SequenceEmpty")
    given = operand(node, 2 if node.op_type == "SequenceInsert" else 1)
    position = op.settled.value(given)
    if source is None or (given is not None and position is None):
        return False
    items, index = list(source.inputs), None if position is None else int(position.item())
    if node.op_type == "SequenceLength":
        return op.finish(op.tensor(len(items)))
    if node.op_type == "ConcatFromSequence":
        axis = node.attributes["axis"].as_int()
        stacked = node.attributes.get_int("new_axis", 0)
        return op.finish(op("Concat", *(op("Unsqueeze", v, [axis]) if stacked else v for v in items), axis=axis))
    if node.op_type == "SequenceInsert":
        items.insert(len(items) if index is None else index, node.inputs[1])
        return op.finish(op("SequenceConstruct", *items))
    if not -len(items) <= (index := -1 if index is None else index) < len(items):
        return False
    item = items.pop(index)
    return op.finish(item if node.op_type == "SequenceAt" else op("SequenceConstruct", *items))


def _split(op: Expansion) -> list[ir.Value] | None:
    source, given = op.node.inputs[0], operand(op.node, 1)
    axis, sizes = op.node.attributes.get_int("axis", 0), op.settled.value(given)
    if given is not None and (sizes is None or sizes.ndim):
        count = op.settled.shape(given)
        if not count or count[0] < 0:
            return None
        return op.several("Split", [source, given if sizes is None else sizes.tolist()], count[0], axis=axis)
    shape, step = op.settled.shape(source, [axis]), 1 if sizes is None else int(sizes)
    if shape is None or shape[axis] <= 0:
        return None
    lengths = [min(step, shape[axis] - start) for start in range(0, shape[axis], step)]
    parts = op.several("Split", [source, lengths], len(lengths), axis=axis)
    return [op("Squeeze", part, [axis]) for part in parts] if _drops_axis(op, op.node) else parts


def _drops_axis(op: Expansion, split: ir.Node) -> bool:
    """Return whether a split drops its axis.

    torch's unbind gives a size of 1 and no keepdims, which ONNX says to ignore then. onnxruntime obeys it.
    """
    given = operand(split, 1)
    return split.attributes.get_int("keepdims") == 0 and (given is None or op.settled.value(given) == 1)


def _read_split(op: Expansion, split: ir.Node) -> bool:
    """Lower a read of a split into equal pieces: one of the pieces, or their number."""
    source, given, axis = split.inputs[0], operand(split, 1), split.attributes.get_int("axis", 0)
    if source is None or (given is not None and op.settled.shape(given) != ()):
        return False
    step = op.tensor(1) if given is None else op("Cast", given, to=ir.DataType.INT64)
    count = op("Div", op("Add", op.size(source, axis), op("Sub", step, 1)), step)
    if op.node.op_type == "SequenceLength":
        return op.finish(count)
    position = op("Cast", op.node.inputs[1], to=ir.DataType.INT64)
    if (known := op.settled.value(op.node.inputs[1])) is None or known.item() < 0:
        position = op("Where", op("Less", position, 0), op("Add", position, count), position)
    start = op("Reshape", op("Mul", position, step), [1])
    piece = op("Slice", source, start, op("Add", start, step), [axis])
    return op.finish(op("Squeeze", piece, [axis]) if _drops_axis(op, split) else piece)
