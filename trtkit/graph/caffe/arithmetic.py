"""Layers that compute on single values, channels or whole axes."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.shapes import show
from trtkit.graph.caffe.layer import Blob, CaffeLayer, fixed, require
from trtkit.graph.caffe.schema import choice
from trtkit.graph.edit import constant, operand


def inner_product(layer: CaffeLayer) -> Blob:
    settings, x = layer.settings.inner_product_param, layer.bottom
    axis, outputs = x.axis(settings.axis), settings.num_output
    require(outputs, "needs a num_output above zero.")
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    fixed(width)
    shape = (width, outputs) if settings.transpose else (outputs, width)
    weights = map(layer.constant, ("weight", "bias"), layer.weights(shape, *[(outputs,)] * settings.bias_term))
    flat = layer.reshape(x, (rows, width))
    y = layer.add("Gemm", flat, *weights, shape=(rows, outputs), transB=int(not settings.transpose))
    return layer.reshape(y, (*x.shape[:axis], outputs))


def _channels(x: Blob) -> int:
    require(len(x.shape) > 1, f"needs a bottom with channels, not {show(x.shape)}.")
    fixed(x.shape[1])
    return x.shape[1]


def _per_channel(layer: CaffeLayer, gain: Array, shift: Array) -> Blob:
    """Add `x * gain + shift`, folded where possible. Raw variances overflow FP16 and prevent INT8 fusion."""
    x = layer.bottom
    node = x.value.producer()
    if not (layer.in_place and node and node.op_type in ("Conv", "BatchNormalization") and not x.value.uses()):
        roles = {"gain": gain, "shift": shift, "mean": np.zeros_like(gain), "variance": np.ones_like(gain)}
        return layer.add("BatchNormalization", x, *map(layer.constant, roles, roles.values()), epsilon=1e-12)
    # Nothing has read the blob that this layer overwrites, so its producer can do the work.
    weight, bias = constant(node.inputs[1]), constant(operand(node, 2))
    assert weight is not None
    if bias is None:
        node.resize_inputs(3)
        node.replace_input_with(2, layer.constant("bias", shift))
    folded = weight * gain.reshape(-1, *[1] * (weight.ndim - 1)), shift if bias is None else bias * gain + shift
    for value, array in zip(node.inputs[1:], folded, strict=False):
        assert value is not None
        value.const_value = ir.tensor(array.astype(np.float32), name=value.name)
    return x


def batch_norm(layer: CaffeLayer) -> Blob:
    settings, channels = layer.settings.batch_norm_param, _channels(layer.bottom)
    require(settings.use_global_stats, "normalizes by each batch's own statistics. Set use_global_stats: true.")
    mean, variance, count = (array.astype(np.float64) for array in layer.weights((channels,), (channels,), (1,)))
    factor = 1 / count[0] if count[0] else 0
    variance = variance * factor + settings.eps
    require((variance > 0).all(), "has a variance that is not positive, even with its eps.")
    return _per_channel(layer, variance**-0.5, -mean * factor * variance**-0.5)


def scale(layer: CaffeLayer, bias_only: bool = False) -> Blob:
    """Convert Scale or Bias, whose operand is a weight or a second bottom that lines up from `axis` on."""
    settings = layer.settings.bias_param if bias_only else layer.settings.scale_param
    require(len(layer.bottoms) in (1, 2), f"takes one or two bottoms, not {len(layer.bottoms)}.")
    x, *others = layer.bottoms
    count = len(others[0].shape) if others else settings.num_axes
    axis = x.axis(settings.axis) if count else 0
    shape = x.shape[axis:] if count == -1 else x.shape[axis : axis + count]
    require(count in (-1, len(shape)), f"spans {count} axes from axis {axis}, but its bottom is {show(x.shape)}.")
    for other in others:
        require(other.shape == shape, f"needs a second bottom of {show(shape)}, not {show(other.shape)}.")

    steps = ["Add"] if bias_only else ["Mul", "Add"] if settings.bias_term else ["Mul"]
    arrays = layer.weights(*[shape] * (len(steps) - len(others)))
    if not others and axis == len(shape) == 1:
        given = dict(zip(steps, arrays, strict=True))
        return _per_channel(layer, given.get("Mul", np.ones(shape)), given.get("Add", np.zeros(shape)))
    aligned = (*shape, *[1] * (len(x.shape) - axis - len(shape)))
    operands = [layer.reshape(other, aligned).value for other in others]
    operands += [layer.constant("weight", array.reshape(aligned)) for array in arrays]
    for step, value in zip(steps, operands, strict=True):
        x = layer.add(step, x, value)
    return x


def relu(layer: CaffeLayer) -> Blob:
    slope = layer.settings.relu_param.negative_slope
    return layer.add("LeakyRelu", layer.bottom, alpha=slope) if slope else layer.add("Relu", layer.bottom)


def prelu(layer: CaffeLayer) -> Blob:
    x, channels = layer.bottom, _channels(layer.bottom)
    [slope] = layer.weights((1 if layer.settings.prelu_param.channel_shared else channels,))
    return layer.add("PRelu", x, layer.constant("slope", slope.reshape(-1, *[1] * (len(x.shape) - 2))))


def power(layer: CaffeLayer) -> Blob:
    settings, x = layer.settings.power_param, layer.bottom
    for op_type, field, neutral in (("Mul", "scale", 1), ("Add", "shift", 0), ("Pow", "power", 1)):
        if getattr(settings, field) != neutral:
            x = layer.add(op_type, x, layer.constant(field, getattr(settings, field)))
    return x


def dropout(layer: CaffeLayer) -> Blob:
    settings = layer.settings.dropout_param
    if settings.scale_train:
        return layer.bottom
    # Faster R-CNN's fork can leave the scaling until the test phase.
    return layer.add("Mul", layer.bottom, layer.constant("kept", 1 - settings.dropout_ratio))


def eltwise(layer: CaffeLayer) -> Blob:
    settings, terms = layer.settings.eltwise_param, layer.bottoms
    op_type = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[choice(settings, "operation")]
    shapes = [term.shape for term in terms]
    require(
        len(terms) > 1 and len(set(shapes)) == 1,
        f"needs two or more bottoms of one shape, not {' and '.join(map(show, shapes)) or 'none'}.",
    )
    require(len(settings.coeff) in (0, len(terms)), "needs one coeff for each bottom, or none.")
    require(not settings.coeff or op_type != "Mul", "cannot take a coeff for a product.")
    if settings.coeff and op_type == "Add":
        terms = [
            term if coeff == 1 else layer.add("Mul", term, layer.constant("coeff", coeff), helper=True)
            for term, coeff in zip(terms, settings.coeff, strict=True)
        ]
    return reduce(lambda total, term: layer.add(op_type, total, term), terms)


def softmax(layer: CaffeLayer) -> Blob:
    return layer.add("Softmax", layer.bottom, axis=layer.bottom.axis(layer.settings.softmax_param.axis))


def argmax(layer: CaffeLayer) -> Blob:
    """Convert ArgMax. Its indices are floats, like every Caffe blob."""
    settings, bottom = layer.settings.argmax_param, layer.bottom
    k, along_axis = settings.top_k, settings.HasField("axis")
    x = bottom if along_axis else layer.reshape(bottom, (bottom.shape[bottom.axis(0)], math.prod(bottom.shape[1:])))
    axis = x.axis(settings.axis) if along_axis else 1
    require(1 <= k <= x.shape[axis], f"has top_k {k}, but {x.shape[axis]} values to choose from.")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    values, indices = layer.result(shape), layer.result(shape, ir.DataType.INT64)
    if k == 1 and not settings.out_max_val:
        layer.add("ArgMax", x, results=[indices], axis=axis, select_last_index=1)  # Caffe's choice among ties
    else:
        layer.add("TopK", x, layer.constant("k", [k], np.int64), results=[values, indices], axis=axis)
    if along_axis and settings.out_max_val:
        return values
    y = layer.add("Cast", indices, to=ir.DataType.FLOAT)
    if along_axis:
        return y
    if settings.out_max_val:
        y = layer.add("Concat", y, values, shape=(shape[0], 2 * k), axis=1)
    return layer.reshape(y, (shape[0], 1 + settings.out_max_val, k, *[1] * (len(bottom.shape) - 3)))
