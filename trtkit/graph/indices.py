"""Which integer inputs are indices, so that random data can stay inside their tables."""

import onnx_ir as ir

from trtkit.graph.edit import constant, name_of, operand

# Ops that pass on the values of these inputs; None stands for all of them.
_CARRIERS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Cast", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Split"), (0,)),
    **dict.fromkeys(("Squeeze", "Tile", "Transpose", "Unsqueeze", "Gather", "GatherElements", "GatherND"), (0,)),
    **dict.fromkeys(("Abs", "Clip", "Compress", "ReduceMax", "ReduceMin", "Sub"), (0,)),
    **dict.fromkeys(("Add", "Concat", "Max", "Min"), None),
    "Where": (1, 2),
}


def index_limits(model: ir.Model) -> dict[str, int]:
    """Return, for each integer input that is used as an index, the size of the smallest table that it indexes."""
    limits: dict[ir.Value, int] = {}

    def bound(value: ir.Value | None, limit: int | None) -> None:
        if value is not None and limit is not None:
            limits[value] = max(1, min(limit, limits.get(value, limit)))

    for node in reversed(list(model.graph.all_nodes())):
        bound(operand(node, 0 if node.op_type == "OneHot" else 1), _table_size(node))
        found = [limits[value] for value in node.outputs if value in limits]
        if found and node.op_type in _CARRIERS:
            offsets = [array for array in map(constant, node.inputs) if node.op_type == "Add" and array is not None]
            limit = min(found) - sum(int(array.max(initial=0)) for array in offsets)
            for index in _CARRIERS[node.op_type] or range(len(node.inputs)):
                bound(operand(node, index), limit)
    return {
        name_of(value): limits[value]
        for value in model.graph.inputs
        if value in limits and value.dtype is not None and value.dtype.is_integer()
    }


def _table_size(node: ir.Node) -> int | None:
    if node.op_type == "OneHot":
        depth = constant(operand(node, 1))
        return None if depth is None else int(depth.max())
    table, indices = operand(node, 0), operand(node, 1)
    if table is None or indices is None or table.shape is None:
        return None
    sizes = list(table.shape)
    if node.op_type in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        sizes = sizes[node.attributes.get_int("axis", 0) :][:1]
    elif node.op_type in ("GatherND", "ScatterND"):
        count = indices.shape[-1] if indices.shape else None
        sizes = sizes[node.attributes.get_int("batch_dims", 0) :][: count if isinstance(count, int) else None]
    else:
        return None
    # A table of dynamic size is only sure to have a first row.
    return min((size if isinstance(size, int) else 1 for size in sizes), default=None)
