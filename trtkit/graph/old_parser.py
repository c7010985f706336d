"""What the parser of TensorRT 8.6 silently ignores in a node, by builtin_op_importers.cpp of onnx-tensorrt's 8.6-EA.

It drops a reduction's axes input and a Shape's range, which torch's exporter writes into nearly every model.
"""

from collections.abc import Callable, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from trtkit.core.errors import UnsupportedError
from trtkit.graph.edit import operand
from trtkit.graph.lowerings.antialiasing import is_antialiased
from trtkit.graph.opsets import opset_of
from trtkit.graph.parser_forms import NodeEditor, Rule, for_every_parser, reduces_nothing, rewritten
from trtkit.graph.patterns import integers

OPSET = 17  # the last that it reads whole
INT64 = ir.DataType.INT64
_ASSUMED = {  # attributes that it never reads, with the value that it assumes
    **dict.fromkeys(("GRU", "LSTM", "RNN"), ("layout", 0)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), ("reduction", "none")),
    "Resize": ("keep_aspect_ratio_policy", "stretch"),
    "SpaceToDepth": ("mode", "DCR"),
}
_LATER = {"Cast": ("saturate",), "Resize": ("antialias", "keep_aspect_ratio_policy")}  # idle, or else refused


def for_old_parser(model: ir.Model) -> ir.Model:
    """Return a copy at opset 17 or lower with the same names, or the model itself if the parser reads it rightly."""
    result = rewritten(model, _rules)
    if opset_of(model) > OPSET:
        result = model.clone() if result is model else result
        result.opset_imports[""] = OPSET
        for node in result.graph.all_nodes():
            for name in _LATER.get("" if node.domain else node.op_type, ()):
                node.attributes.pop(name, None)
    return result


def require_old_spellings(model: ir.Model) -> None:
    """Fail on a node that the parser would misread."""
    _refuse(model, ignored_part)


def require_portable(model: ir.Model) -> None:
    """Fail on a node that the parser would misread, or that opset 17 cannot hold."""
    require_old_spellings(model := for_every_parser(model))
    if opset_of(model) > OPSET:
        _refuse(for_old_parser(model), _later_part)


def _refuse(model: ir.Model, part_of: Callable[[ir.Node], str | None]) -> None:
    for node in model.graph.all_nodes():
        if not node.domain and (part := part_of(node)):
            raise UnsupportedError(
                f"TensorRT 8.6 does not read the {part} of node '{node.name}' ({node.op_type}). "
                "Export the model without it, or use a later TensorRT and no --portable."
            )


def _later_part(node: ir.Node) -> str | None:
    """Return what the node has that its operator lacks, or means otherwise, at opset 17."""
    if not onnx.defs.has(node.op_type, OPSET):
        return "operator"
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    if len(node.inputs) > schema.max_input or (node.op_type == "DFT" and "axis" not in node.attributes):
        return "last input"
    if node.op_type == "Pad" and node.attributes.get_string("mode") == "wrap":
        return "mode"
    return next((name for name in node.attributes if name not in schema.attributes), None)


def ignored_part(node: ir.Node) -> str | None:
    """Return the attribute or input that the parser would ignore, if `for_old_parser` has no other spelling for it."""
    op, attributes = "" if node.domain else node.op_type, node.attributes
    name, assumed = _ASSUMED.get(op, ("", None))
    if name in attributes and attributes[name].value != assumed:
        return name
    if is_antialiased(node):
        return "antialias"
    if op == "Resize" and (axes := list(attributes.get_ints("axes", ()))) != sorted(axes):
        return "axes"  # it refuses a list of fewer than all by itself
    if op.startswith("Reduce"):
        if operand(node, 1) is not None and integers(node, "axes", 1) is None:
            return None if op == "ReduceSum" else "axes"
        if reduces_nothing(node):
            return "noop_with_empty_axes"
    return None


def _rules(node: ir.Node, opset: int) -> Iterator[Rule]:
    op, attributes = "" if node.domain else node.op_type, node.attributes
    if op.startswith("Reduce") and op != "ReduceSum" and opset >= 18 and not ignored_part(node):
        yield _axes_as_attribute
    elif op == "Shape" and attributes:
        yield _sliced_shape
    elif op == "Split" and "num_outputs" in attributes:
        yield _listed_sizes


def _axes_as_attribute(edit: NodeEditor) -> None:
    node = edit.node
    if axes := integers(node, "axes", 1):
        node.attributes.add(ir.AttrInt64s("axes", axes))
    node.attributes.pop("noop_with_empty_axes", None)
    node.resize_inputs(1)


def _sliced_shape(edit: NodeEditor) -> None:
    ends = [edit.node.attributes.get_int(name, default) for name, default in (("start", 0), ("end", 1 << 30))]
    edit.become("Slice", edit.add("Shape", edit.node.inputs[0], dtype=INT64), *np.array(ends, np.int64)[:, None])


def _listed_sizes(edit: NodeEditor) -> None:
    """Give a Split its sizes. The parser rounds them down, where ONNX rounds up and leaves the last part less."""
    node, data = edit.node, edit.node.inputs[0]
    count, axis = node.attributes.pop("num_outputs").as_int(), node.attributes.get_int("axis", 0)
    last = (np.arange(count) == count - 1).astype(np.int64)
    if data is not None and data.shape is not None and isinstance(size := data.shape[axis], int):
        part = -(-size // count)
        sizes = edit.editor.constant(f"{node.name}/sizes", part + last * (size - part * count), node.graph)
    else:
        whole = edit.add("Gather", edit.add("Shape", data, dtype=INT64), np.array([axis], np.int64))
        most = edit.add("Div", edit.add("Add", whole, count - 1), count)
        sizes = edit.add("Add", edit.add("Mul", most, 1 - last * count), edit.add("Mul", whole, last))
    node.resize_inputs(2)
    node.replace_input_with(1, sizes)
