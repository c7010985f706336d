"""Writing a recipe into a graph, in the Q/DQ form that every TensorRT reads."""

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.methods import LEVELS
from trtkit.core.arrays import Array
from trtkit.graph.edit import Editor, constant, name_of, operand
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.graph.normal_form import drop_unused_weights
from trtkit.quantization.placement import place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescale

MIN_SCALE = 1e-30


def nearest_codes(layer: WeightedLayer, weight: Array) -> Array:
    codes: Array = np.rint(weight / layer.weight_scales(weight)).astype(np.int8)
    return codes


def apply_recipe(model: ir.Model, recipe: Recipe, *, weight_pairs: bool = True) -> ir.Model:
    """A quantized copy. Without `weight_pairs` the weights are only rounded, which simulates the same and quicker."""
    model = rescale(model, recipe.factors)
    placement = place(model, recipe.float_nodes)
    editor = Editor(model)
    nodes = {name_of(node): node for node in model.graph}
    ranges = {name: recipe.ranges[name] for name in placement.tensors if name in recipe.ranges}
    for tied in placement.ties:
        known = tied & ranges.keys()
        ranges |= dict.fromkeys(known, max((ranges[name] for name in known), default=0))
    dequantized: dict[str, ir.Value] = {}
    for edge in placement.edges:
        node, source = nodes[edge.node], nodes[edge.node].inputs[edge.index]
        if source is not None and edge.tensor in ranges:
            if edge.tensor not in dequantized:
                scale = np.array(max(ranges[edge.tensor] / LEVELS, MIN_SCALE), np.float32)
                dequantized[edge.tensor] = _pair(editor, node, source, edge.tensor, scale)
            node.replace_input_with(edge.index, dequantized[edge.tensor])
    for name, layer in placement.layers.items():
        node, weight = nodes[name], weight_of(nodes[name])
        scales = layer.weight_scales(weight)
        # Weights that lie on the grid carry our rounding through TensorRT's own.
        codes = recipe.codes[name] if name in recipe.codes else nearest_codes(layer, weight)
        rounded = editor.constant(f"{name}/weight", codes * scales)
        if weight_pairs:
            rounded = _pair(editor, node, rounded, name_of(rounded), scales.reshape(-1), axis=layer.axis)
        node.replace_input_with(1, rounded)
        if layer.is_convolution:  # TensorRT 8.6 reads the size only from weights that are constants
            node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", layer.shape[2:])
        if name in recipe.biases:
            _add_to_bias(editor, node, recipe.biases[name])
    drop_unused_weights(model)
    return model


def _pair(editor: Editor, before: ir.Node, source: ir.Value, name: str, scale: Array, **axis: int) -> ir.Value:
    grid = editor.constant(f"{name}/scale", scale), editor.constant(f"{name}/zero", np.zeros(scale.shape, np.int8))
    codes = editor.insert(before, "QuantizeLinear", [source, *grid], f"{name}/quantize", ir.DataType.INT8, **axis)
    return editor.insert(before, "DequantizeLinear", [codes, *grid], f"{name}/dequantize", ir.DataType.FLOAT, **axis)


def bias_slot(node: ir.Node) -> tuple[ir.Node, int] | None:
    """The node and input that hold a layer's bias, or could. A MatMul's is in the Add that follows it."""
    if node.op_type != "MatMul":
        plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        return (node, 2) if plain and (operand(node, 2) is None or constant(node.inputs[2]) is not None) else None
    uses = list(node.outputs[0].uses())
    if len(uses) != 1 or node.outputs[0].is_graph_output() or uses[0].node.op_type != "Add":
        return None
    add, index = uses[0]
    return (add, 1 - index) if add.graph is node.graph and constant(add.inputs[1 - index]) is not None else None


def _add_to_bias(editor: Editor, layer: ir.Node, correction: Array) -> None:
    if slot := bias_slot(layer):
        node, index = slot
        bias = constant(operand(node, index))
        node.resize_inputs(max(len(node.inputs), index + 1))
        corrected = correction if bias is None else bias + correction
        node.replace_input_with(index, editor.constant(f"{name_of(layer)}/bias", corrected.astype(np.float32)))
