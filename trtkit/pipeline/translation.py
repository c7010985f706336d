"""A recipe's repairs for the user's own layers, as a cache stores them, and for those of the optimized model.

So one cache serves a model however it is optimized. A rewritten layer has the same matrix as the user's, or some of
its rows.
"""

from dataclasses import replace

import numpy as np

from trtkit.execution.workload import Workload
from trtkit.graph.edit import tensors
from trtkit.graph.layers import WeightedLayer, find_layers
from trtkit.graph.origins import origins_of
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import smoothed_readers


def _parts(workload: Workload) -> dict[WeightedLayer, list[tuple[WeightedLayer, slice]]]:
    """Each of the user's layers that was rewritten, with the layers that it became and their rows, in order."""
    originals, channels = find_layers(workload.original)[0], origins_of(workload.model).channels
    parts: dict[WeightedLayer, list[tuple[WeightedLayer, slice]]] = {}
    for layer in sorted(workload.layers.values(), key=lambda layer: channels.get(layer.name, ())):
        if layer.name != layer.origin:
            rows = slice(*channels.get(layer.name, (0, layer.outputs)))
            parts.setdefault(originals[layer.origin], []).append((layer, rows))
    return parts


def for_optimized(recipe: Recipe, workload: Workload) -> Recipe:
    weights, known = dict(recipe.weights), tensors(workload.model)
    biases, scales = dict(recipe.biases), dict(recipe.scales)
    for whole, parts in _parts(workload).items():
        if whole.name in weights:
            matrix = whole.as_matrix(weights.pop(whole.name))
            weights |= {part.name: part.from_matrix(matrix[:, rows]) for part, rows in parts}
        for by_output in (biases, scales):
            if (array := by_output.pop(whole.name, None)) is not None:
                by_output |= {part.name: array[rows] for part, rows in parts}
    # The layers of a branch that is never taken may be gone.
    smoothing = {
        name: each for name, each in recipe.smoothing.items() if name in known and any(smoothed_readers(known[name]))
    }
    return replace(recipe, smoothing=smoothing, weights=weights, biases=biases, scales=scales)


def for_original(recipe: Recipe, workload: Workload) -> Recipe:
    weights, biases, scales = dict(recipe.weights), dict(recipe.biases), dict(recipe.scales)
    for whole, parts in _parts(workload).items():
        if all(part.name in weights for part, _ in parts):
            matrices = [part.as_matrix(weights.pop(part.name)) for part, _ in parts]
            weights[whole.name] = whole.from_matrix(np.concatenate(matrices, axis=1))
        for by_output in (biases, scales):
            if all(part.name in by_output for part, _ in parts):
                by_output[whole.name] = np.concatenate([by_output.pop(part.name) for part, _ in parts])
    return replace(recipe, weights=weights, biases=biases, scales=scales)
