"""Repairs to the weights: rounding that cancels its own error, and a bias for the error that remains on average."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.methods import LEVELS
from trtkit.calibrators.moments import Moments, blocked
from trtkit.core.arrays import Array
from trtkit.core.threads import thread_pool
from trtkit.graph.edit import name_of
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import bias_slot, quantized_weights
from trtkit.quantization.smoothing import rescale

DAMPING = 0.05
_STRIP = 24  # columns rounded one by one before their errors are passed on in a single product


def _shrink(layer: WeightedLayer, recipe: Recipe) -> Array:
    """What rescaling multiplies each column of the layer's input by."""
    return 1 / layer.per_column(recipe.smoothing.get(layer.input, np.ones(layer.inputs, np.float32)))


def gptq_weights(
    model: ir.Model, recipe: Recipe, layers: Mapping[str, WeightedLayer], moments: Mapping[str, Moments]
) -> dict[str, Array]:
    """Quantized weights by node, for each layer that has `moments`."""
    nodes = {
        name_of(node): node
        for node in rescale(model, recipe.smoothing, recipe.value_channels).graph
        if node.name in moments
    }

    def rounded(name: str) -> Array:
        layer, weight = layers[name], weight_of(nodes[name])
        shrink = blocked(_shrink(layer, recipe))
        covariances = moments[name].covariances * shrink[..., None] * shrink[..., None, :]
        matrix = layer.as_matrix(weight / recipe.plan.quantized[layer.origin].weight_scales(layer, weight))
        return layer.from_matrix(round_with_feedback(matrix, covariances))

    with thread_pool(2) as pool:  # the loop over columns is mostly Python, so more threads only wait on each other
        return dict(zip(nodes, pool.map(rounded, nodes), strict=True))


def bias_corrections(
    model: ir.Model, recipe: Recipe, layers: Mapping[str, WeightedLayer], moments: Mapping[str, Moments]
) -> dict[str, Array]:
    """Each layer's rounding error times its mean float input. Matching output means layer after layer diverges."""
    corrections = {}
    for node in rescale(model, recipe.smoothing, recipe.value_channels).graph:
        if (name := name_of(node)) in moments and bias_slot(node):
            layer, weight = layers[name], weight_of(node)
            scales = recipe.plan.quantized[layer.origin].weight_scales(layer, weight)
            lost = layer.as_matrix(weight - quantized_weights(recipe, layer, weight) * scales)
            corrections[name] = (lost @ (moments[name].means * _shrink(layer, recipe))[..., None]).reshape(-1)
    return corrections


def round_with_feedback(matrix: Array, covariances: Array) -> Array:
    """Round column by column, letting each make up for the errors so far as well as its correlation with them allows.

    This is the rounding of GPTQ (Frantar et al., 2022) in its LDL form, within each block of columns.
    """
    groups, outputs, width = matrix.shape
    size = covariances.shape[-1]
    spread = np.einsum("gbii->gbi", covariances).astype(np.float64)
    damping = DAMPING * np.abs(spread) + 1e-3 * np.abs(spread).mean(-1, keepdims=True) + 1e-30
    damped = covariances + damping[..., None] * np.eye(size)
    try:
        upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]
    except np.linalg.LinAlgError:  # sums that overflowed or lost their precision
        return np.rint(matrix).astype(np.int8)
    feedback = np.ascontiguousarray((upper / np.einsum("gbii->gbi", upper)[..., None, :]).swapaxes(2, 3), np.float32)
    exact = np.ascontiguousarray(blocked(matrix).transpose(0, 2, 3, 1))
    errors = np.zeros_like(exact)
    for start in range(0, size, _STRIP):
        strip = slice(start, start + _STRIP)
        wanted = exact[:, :, strip] + feedback[:, :, strip, :start] @ errors[:, :, :start]
        for column in range(start, min(start + _STRIP, size)):
            recent = feedback[:, :, column, None, start:column] @ errors[:, :, start:column]
            nearest = np.rint(wanted[:, :, column - start] + recent[:, :, 0]).clip(-LEVELS, LEVELS)
            errors[:, :, column] = exact[:, :, column] - nearest
    rounded = np.rint(exact - errors).astype(np.int8)
    return np.ascontiguousarray(rounded.transpose(0, 3, 1, 2).reshape(groups, outputs, -1)[..., :width])
