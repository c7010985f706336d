"""Writing a recipe into a graph, as Q/DQ pairs. INT8's form is one that every TensorRT reads."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import Editor, name_of
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.graph.normal_form import drop_unused_weights
from trtkit.graph.ops import FLOAT
from trtkit.graph.opsets import upgrade
from trtkit.graph.weights import WeightMaker
from trtkit.quantization.biases import add_to_bias, bias_slot
from trtkit.quantization.formats import MIN_SCALE, Format
from trtkit.quantization.half_conversion import convert_half, convert_io
from trtkit.quantization.placement import Placement, place
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescale
from trtkit.quantization.sparsity import has_pattern


def portable_model(model: ir.Model, recipe: Recipe) -> ir.Model:
    """Return a copy with Q/DQ pairs in an FP32 graph, which leaves half precision to the builder's flags."""
    return typed_model(model, replace(recipe, plan=replace(recipe.plan, half=None)))


def typed_model(model: ir.Model, recipe: Recipe) -> ir.Model:
    """Return a quantized copy with half precision written into the graph as well, as strong typing needs."""
    plan = recipe.plan
    result = apply_recipe(model, recipe) if plan.quantized else model.clone()
    if plan.half:
        result = convert_half(result, plan.half, pinned_nodes(model, result, plan))
    convert_io(result, plan.half_io)
    return result


def pinned_nodes(original: ir.Model, rewritten: ir.Model, plan: Plan) -> set[str]:
    """Return the plan's FP32 nodes, with any rescaling that was added in front of them."""
    originals, pinned = {node.name for node in original.graph}, set(plan.fp32_nodes)
    for node in reversed(rewritten.graph):
        if node.name not in originals and any(later.name in pinned for later in node.successors()):
            pinned.add(name_of(node))
    return pinned


def apply_recipe(model: ir.Model, recipe: Recipe, *, weight_pairs: bool = True) -> ir.Model:
    """Return a quantized copy.

    Without `weight_pairs` the weights are only rounded, which simulates the same and quicker.
    """
    model = float_model(model, recipe)
    write_pairs(model, place(model, recipe.plan), recipe, weight_pairs=weight_pairs)
    return model


def float_model(model: ir.Model, recipe: Recipe) -> ir.Model:
    """Return the copy that the pairs go into. It computes what the model does."""
    model = rescale(model, recipe)
    return upgrade(model, max((format.opset for format in recipe.plan.formats), default=0))


def tied_ranges(placement: Placement, recipe: Recipe) -> dict[str, float]:
    """Return the range of each quantized tensor. Those that share a scale get the largest of theirs."""
    ranges = {name: recipe.ranges[name] for name in placement.tensors if name in recipe.ranges}
    for tied in placement.ties:
        known = tied & ranges.keys()
        ranges |= dict.fromkeys(known, max((ranges[name] for name in known), default=0))
    return ranges


def write_pairs(model: ir.Model, placement: Placement, recipe: Recipe, *, weight_pairs: bool) -> None:
    """Quantize a `float_model` in place, or one stage of it, with the `placement` of just that stage."""
    editor, formats, ranges = Editor(model), recipe.plan.quantized, tied_ranges(placement, recipe)
    make_weight = WeightMaker(editor)
    nodes = {name_of(node): node for node in model.graph}
    dequantized: dict[tuple[ir.Value, Format], ir.Value] = {}
    for edge in placement.edges:
        node, source, format = nodes[edge.node], nodes[edge.node].inputs[edge.index], formats[edge.owner]
        if source is not None and edge.tensor in ranges:
            if (source, format) not in dequantized:
                scale = np.array(max(ranges[edge.tensor] / format.largest, MIN_SCALE), np.float32)
                dequantized[source, format] = _pair(editor, node, source, name_of(source), format, scale)
            node.replace_input_with(edge.index, dequantized[source, format])
    for name, layer in placement.layers.items():
        node, weight, format = nodes[name], weight_of(nodes[name]), formats[layer.origin]
        scales = weight_scales(recipe, layer, weight)
        if format.weights_only:
            rounded = _stored(editor, node, layer, format, quantized_weights(recipe, layer, scales, weight), scales)
        else:
            # Weights that lie on the grid carry our rounding through TensorRT's own.
            rounded = make_weight(f"{name}/weight", node.inputs[1], partial(rounded_weights, recipe, layer, scales))
            if weight_pairs:
                rounded = _pair(editor, node, rounded, name_of(rounded), format, scales.reshape(-1), axis=layer.axis)
        node.replace_input_with(1, rounded)
        if layer.is_convolution:  # TensorRT 8.6 reads the size only from weights that are constants
            node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", layer.shape[2:])
        if name in recipe.biases and (slot := bias_slot(node)):
            add_to_bias(editor, slot, recipe.biases[name])
    drop_unused_weights(model)


def weight_scales(recipe: Recipe, layer: WeightedLayer, weight: Array) -> Array:
    format = recipe.plan.quantized[layer.origin]
    if (fitted := recipe.scales.get(layer.name)) is None:
        return format.weight_scales(layer, weight)
    return fitted if format.block else fitted.reshape([-1 if axis == layer.axis else 1 for axis in range(weight.ndim)])


def quantized_weights(recipe: Recipe, layer: WeightedLayer, scales: Array, weight: Array) -> Array:
    """Return the recipe's own rounding of a layer's weight, or else the nearest values."""
    format, own = recipe.plan.quantized[layer.origin], recipe.weights.get(layer.name)
    # A cache may be from a build without --sparsity, whose rounding has moved the zeros.
    if own is None or (stays_sparse(recipe.plan, layer, weight) and (own[weight == 0] != 0).any()):
        return format.round(weight / format.spread(layer, scales))
    return own


def rounded_weights(recipe: Recipe, layer: WeightedLayer, scales: Array, weight: Array) -> Array:
    """Return what the quantized weights stand for, in float32."""
    steps = recipe.plan.quantized[layer.origin].spread(layer, scales)
    return np.asarray(quantized_weights(recipe, layer, scales, weight).astype(np.float32) * steps)


def stays_sparse(plan: Plan, layer: WeightedLayer, weight: Array) -> bool:
    return plan.sparse and has_pattern(weight, 1 - layer.axis)


def _stored(
    editor: Editor, node: ir.Node, layer: WeightedLayer, format: Format, weights: Array, scales: Array
) -> ir.Value:
    """Store quantized weights, two to a byte, behind a DequantizeLinear alone."""
    name, summed = f"{layer.name}/weight", 1 - layer.axis
    packed = ir.Tensor(weights.astype(format.dtype.numpy())).tobytes()
    tensor = ir.PackedTensor(np.frombuffer(packed, np.uint8), format.dtype, shape=layer.shape)
    stored = editor.constant(name, tensor)
    inputs = [stored, editor.constant(f"{name}/scale", np.ascontiguousarray(np.moveaxis(scales, 1, summed)))]
    return editor.insert(
        node, "DequantizeLinear", inputs, f"{name}/dequantize", FLOAT, axis=summed, block_size=format.block
    )


def _pair(
    editor: Editor, before: ir.Node, source: ir.Value, name: str, format: Format, scale: Array, **axis: int
) -> ir.Value:
    zero = np.zeros(scale.shape, format.dtype.numpy())
    grid = editor.constant(f"{name}/scale", scale), editor.constant(f"{name}/zero", zero)
    quantized = editor.insert(before, "QuantizeLinear", [source, *grid], f"{name}/quantize", format.dtype, **axis)
    return editor.insert(before, "DequantizeLinear", [quantized, *grid], f"{name}/dequantize", FLOAT, **axis)
