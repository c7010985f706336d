"""Bias correction: a change to each layer's bias that cancels the mean error of its rounded weights."""

from collections.abc import Mapping

import onnx_ir as ir

from trtkit.calibrators.moments import Moments
from trtkit.core import progress
from trtkit.core.arrays import Array
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import bias_slot, rounded_weights, weight_scales
from trtkit.search.smoothing import column_factors, smoothed_nodes


def bias_corrections(
    model: ir.Model, recipe: Recipe, layers: Mapping[str, WeightedLayer], moments: Mapping[str, Moments]
) -> dict[str, Array]:
    """Return each layer's rounding error times its mean float input. Matching output means in turn diverges."""
    corrections = {}
    for name, node in progress.each("Correcting biases", smoothed_nodes(model, recipe, moments).items()):
        if bias_slot(node):
            layer, weight = layers[name], weight_of(node)
            lost = weight - rounded_weights(recipe, layer, weight_scales(recipe, layer, weight), weight)
            means = moments[name].means * column_factors(layer, recipe)
            corrections[name] = (layer.as_matrix(lost) @ means[..., None]).reshape(-1)
    return corrections
