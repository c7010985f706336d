"""The `grid_sampler` of mmdeploy and mmcv, which is older than ONNX's GridSample and computes the same."""

import onnx_ir as ir

from trtkit.graph.inference import infer_types
from trtkit.graph.opsets import opset_of, upgrade

_OPSET, _RENAMED_IN = 16, 20
_PADDINGS = ("zeros", "border", "reflection")  # in torch's numbering, as are the modes


def with_standard_grid_sample(model: ir.Model) -> ir.Model:
    """Replace the plugin with GridSample. A model that samples volumes, as TensorRT's own layer cannot, keeps it."""
    operands = [value for node in _samplers(model) for value in node.inputs]
    if not operands or any(value is None or (value.shape is not None and len(value.shape) != 4) for value in operands):
        return model
    model = upgrade(model, _OPSET)
    modes = ("linear", "nearest", "cubic") if opset_of(model) >= _RENAMED_IN else ("bilinear", "nearest", "bicubic")
    for node in _samplers(model):
        mode, padding, corners = (
            node.attributes.get_int(name, 0) for name in ("interpolation_mode", "padding_mode", "align_corners")
        )
        node.domain, node.op_type = "", "GridSample"
        node.attributes.clear()
        node.attributes.add(ir.AttrString("mode", modes[mode]))
        node.attributes.add(ir.AttrString("padding_mode", _PADDINGS[padding]))
        node.attributes.add(ir.AttrInt64("align_corners", corners))
    infer_types(model)
    return model


def _samplers(model: ir.Model) -> list[ir.Node]:
    nodes = model.graph.all_nodes()
    return [node for node in nodes if node.op_type == "grid_sampler" and node.domain in ("mmdeploy", "mmcv")]
