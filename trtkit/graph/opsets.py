"""Moving a model to a later opset."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from trtkit.core.errors import InputError
from trtkit.graph.edit import Editor, name_of
from trtkit.graph.inference import is_standard, proto_graphs
from trtkit.graph.normal_form import normalize, set_weight
from trtkit.graph.weights import data_files, initializers, set_data_files, skeleton

_HIDDEN = "trtkit.plugins"
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 1)


def upgrade(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy at `opset` with the same names, or the model itself if it is there already or later."""
    if opset_of(model) >= opset:
        return model
    result = _convert(model, min(opset, 13)) if opset_of(model) < 13 else model.clone()
    # From 13 on few ops change their meaning, so they are adapted here: ONNX's converter takes quadratic time.
    editor = Editor(result)
    for node in list(result.graph.all_nodes()):
        if not node.domain:
            _adapt(node, range(opset_of(result) + 1, opset + 1), editor)
    result.opset_imports[""] = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    result.ir_version = max(result.ir_version, needed)
    return result


def _adapt(node: ir.Node, crossed: range, editor: Editor) -> None:
    op, attributes = node.op_type, node.attributes

    def to_input(index: int, name: str, value: object) -> None:
        attributes.pop(name, None)
        node.resize_inputs(index + 1)
        node.replace_input_with(index, editor.constant(f"{node.name}_{name}", np.array(value, np.int64), node.graph))

    if op == "RoiAlign" and 16 in crossed:
        attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
    elif op.startswith("Reduce") and 18 in crossed and "axes" in attributes and is_standard(node):
        to_input(1, "axes", attributes["axes"].value)
    elif op == "Split" and 18 in crossed and not any(value is not None for value in node.inputs[1:]):
        node.resize_inputs(1)
        attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
    elif op == "GridSample" and 20 in crossed and (mode := attributes.get_string("mode")) in _GRID_MODES:
        attributes.add(ir.AttrString("mode", _GRID_MODES[mode or ""]))
    elif op == "DFT" and 20 in crossed:
        to_input(2, "axis", attributes.get_int("axis", 1))
    elif op == "GroupNormalization" and 21 in crossed:
        _spread_over_channels(node, editor)


def _spread_over_channels(node: ir.Node, editor: Editor) -> None:
    """Repeat GroupNormalization's scale and bias, which were per group, and are per channel from opset 21."""
    data = node.inputs[0]
    channels = data.shape[1] if data is not None and data.shape is not None else None
    for index, value in enumerate(node.inputs[1:], 1):
        if value is None or value.const_value is None or not isinstance(channels, int):
            raise InputError(f"Cannot upgrade the GroupNormalization '{node.name}'. Export the model at opset 21.")
        spread = np.repeat(value.const_value.numpy(), channels // value.const_value.size)
        node.replace_input_with(index, editor.constant(f"{value.name}_per_channel", spread, node.graph))


def _convert(model: ir.Model, opset: int) -> ir.Model:
    proto, omitted = skeleton(model)
    # The converter passes over other domains, but stops at an unknown op in the default one.
    proto.opset_import.add(domain=_HIDDEN, version=1)
    for graph in proto_graphs(proto.graph):
        for op in graph.node:
            if not op.domain and not onnx.defs.has(op.op_type, opset_of(model)):
                op.domain = _HIDDEN
    try:
        result = ir.serde.deserialize_model(version_converter.convert_version(proto, opset))
    except (RuntimeError, ValueError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).strip().splitlines()[0].rpartition("failed: ")[2].rstrip(".")
        raise InputError(
            f"Cannot upgrade the model from opset {opset_of(model)}: {reason}. Export it at opset 13 or later."
        ) from error
    result.opset_imports.pop(_HIDDEN, None)
    result.metadata_props.update(model.metadata_props)
    set_data_files(result, data_files(model))
    for value, tensor in initializers(result):
        set_weight(value, omitted.get(name_of(value), tensor))
    _restore_names(model, result)
    for node in result.graph.all_nodes():
        if node.domain == _HIDDEN:
            node.domain = ""
        if node.op_type == "Resize" and opset_of(model) < 11 <= opset:
            # The converter leaves the defaults of opset 11, which sample elsewhere.
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    normalize(result)
    return result


def _restore_names(old: ir.Model, new: ir.Model) -> None:
    """Give back their names to the nodes that the converter made anew, for the ops that ONNX renamed."""
    for family in (("Upsample", "Resize"), ("Scatter", "ScatterElements")):
        before, after = ([node for node in model.graph.all_nodes() if node.op_type in family] for model in (old, new))
        for original, node in zip(before, after, strict=True):
            node.name, node.outputs[0].name = original.name, original.outputs[0].name
