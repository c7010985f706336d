"""TensorRT's own FP8 operators, which ModelOpt writes through `torch.onnx.export`, as the standard ones."""

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import Editor
from trtkit.graph.inference import infer_types
from trtkit.graph.opsets import upgrade

_STANDARD = {"TRT_FP8QuantizeLinear": "QuantizeLinear", "TRT_FP8DequantizeLinear": "DequantizeLinear"}
_FP8, _OPSET = ir.DataType.FLOAT8E4M3FN, 19


def with_standard_fp8(model: ir.Model) -> ir.Model:
    """Replace TensorRT's FP8 operators with Q/DQ, which can be simulated. A model with none is returned as is."""
    if not any(node.op_type in _STANDARD for node in model.graph.all_nodes()):
        return model
    model = upgrade(model, _OPSET)
    editor = Editor(model)
    for node in model.graph.all_nodes():
        if node.op_type in _STANDARD and len(node.inputs) == 2 and (scale := node.inputs[1]) is not None:
            node.domain, node.op_type = "", _STANDARD[node.op_type]
            zero = np.zeros(() if scale.const_value is None else scale.const_value.shape.numpy(), _FP8.numpy())
            node.resize_inputs(3)
            node.replace_input_with(2, editor.constant(f"{node.name}/zero", zero, node.graph))
            if node.op_type == "QuantizeLinear":  # the exporter has no FP8 type, and declares UINT8
                node.outputs[0].type = ir.TensorType(_FP8)
    infer_types(model)
    return model
