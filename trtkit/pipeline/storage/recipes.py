"""A recipe as it is stored, and back.

What is stored is for the user's own layers, so that it serves a model however that is optimized. A rewritten layer has
the same matrix as the user's, or some of its rows.
"""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trtkit.core.arrays import Array, Arrays, peak
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.execution.workload import Workload
from trtkit.graph.attention import find_attention, projection_of
from trtkit.graph.edit import name_of, tensors
from trtkit.graph.layers import WeightedLayer, find_layers
from trtkit.graph.origins import origins_of
from trtkit.graph.patterns import scaling
from trtkit.pipeline.storage.archive import StoredRecipe, numbered
from trtkit.quantization.formats import FORMATS, FP8
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import attention_by_result, can_shift, rescaled_name, smoothed_readers
from trtkit.search.smoothing import trace_value_channels

_ARRAY_FIELDS = [item.name for item in fields(Recipe) if item.type == Mapping[str, Array]]


def pack_recipe(recipe: Recipe) -> tuple[StoredRecipe, Arrays]:
    """Return the recipe's JSON, and its arrays by their entries in the archive."""
    plan, entries = recipe.plan, {kind: numbered(kind, getattr(recipe, kind)) for kind in _ARRAY_FIELDS}
    formats, half = {name: each.name for name, each in plan.quantized.items()}, plan.half.name if plan.half else None
    stored = StoredRecipe(
        recipe.method, dict(recipe.ranges), formats, dict(plan.float_nodes), entries, half, dict(plan.fp32_nodes)
    )
    arrays = {entry: getattr(recipe, kind)[name] for kind, own in entries.items() for name, entry in own.items()}
    # NumPy's files have no FP8, and no other array of a recipe is unsigned.
    return stored, {entry: _viewed(array, FP8.dtype.numpy(), np.uint8) for entry, array in arrays.items()}


def unpack_recipe(stored: StoredRecipe, arrays: Arrays, path: PathLike) -> Recipe:
    named = {*stored.quantized.values(), *filter(None, [stored.half])}
    if unknown := (named - FORMATS.keys()) | (stored.entries.keys() - set(_ARRAY_FIELDS)):
        raise InputError(f"{path} uses {listing(sorted(unknown))}, which this trtkit lacks. Upgrade trtkit.")
    formats = {name: FORMATS[each] for name, each in stored.quantized.items()}
    plan = Plan(formats, stored.float_nodes, FORMATS[stored.half] if stored.half else None, stored.fp32_nodes)
    corrections = {
        kind: {name: _viewed(arrays[entry], np.uint8, FP8.dtype.numpy()) for name, entry in own.items()}
        for kind, own in stored.entries.items()
    }
    return Recipe(plan, stored.method, stored.ranges, **corrections)


def _viewed(array: Array, old: DTypeLike, new: DTypeLike) -> Array:
    return array.view(new) if array.dtype == old else array


def _parts(workload: Workload) -> dict[WeightedLayer, list[tuple[WeightedLayer, slice]]]:
    """Return each of the user's layers that was rewritten, with the layers that it became and their rows."""
    originals, channels = find_layers(workload.original)[0], origins_of(workload.model).channels
    parts: dict[WeightedLayer, list[tuple[WeightedLayer, slice]]] = {}
    for layer in sorted(workload.layers.values(), key=lambda layer: channels.get(layer.name, ())):
        if layer.name != layer.origin:
            rows = slice(*channels.get(layer.name, (0, layer.outputs)))
            parts.setdefault(originals[layer.origin], []).append((layer, rows))
    return parts


def for_optimized(recipe: Recipe, workload: Workload) -> Recipe:
    """Translate a recipe for the user's layers into one for those of the optimized model."""
    if front := workload.ends.front:
        ranges, smoothing = _on_input(recipe.ranges, front.input), _on_input(recipe.smoothing, front.input)
        recipe = replace(recipe, ranges=ranges, smoothing=smoothing)
    weights, biases, scales = dict(recipe.weights), dict(recipe.biases), dict(recipe.scales)
    for whole, parts in _parts(workload).items():
        if whole.name in weights:
            matrix = whole.as_matrix(weights.pop(whole.name))
            weights |= {part.name: part.from_matrix(matrix[:, rows]) for part, rows in parts}
        for by_output in (biases, scales):
            if (array := by_output.pop(whole.name, None)) is not None:
                by_output |= {part.name: array[rows] for part, rows in parts}
    ranges = {**_across_scales(recipe.ranges, workload), **recipe.ranges}
    return _rescalable(replace(recipe, ranges=ranges, weights=weights, biases=biases, scales=scales), workload)


def _on_input(by_tensor: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Give the input what trtkit 0.1 and 0.2 stored for the last tensor of `--input-type uint8`."""
    old = re.compile(f"^({re.escape(name)})/(float|planar|reversed|scaled|shifted|typed)(?=$|/rescaled$)")
    return {old.sub(r"\1", tensor): each for tensor, each in by_tensor.items()}


def _rescalable(recipe: Recipe, workload: Workload) -> Recipe:
    """Fit the scales and shifts to this form of the model."""
    known, ranges, biases = tensors(workload.model), dict(recipe.ranges), dict(recipe.biases)
    # The layers of a branch that is never taken may be gone.
    read = {name for name in recipe.rescaled if name in known and any(smoothed_readers(known[name]))}
    smoothing, shifts = ({name: own[name] for name in own if name in read} for own in (recipe.smoothing, recipe.shifts))
    for name in [name for name in shifts if not can_shift(known[name])]:  # a bias is no longer folded into a constant
        shift, key = shifts.pop(name), rescaled_name(name)
        ranges[key] = ranges[key] + peak(shift)
        for _, layer in smoothed_readers(known[name]):
            biases.pop(layer.name, None)
    channels = dict(recipe.value_channels)
    for name, block in (attention_by_result(workload.model) if channels else {}).items():
        # One form has a projection for the values alone, and another has one for the queries and keys too.
        if name in channels and projection_of(block.path_from_projection()[0])[1].outputs != len(channels[name]):
            channels |= trace_value_channels(workload)
            break
        if name in channels:
            channels[name] = channels[name] - channels[name].min()
    channels = {name: each for name, each in channels.items() if name in recipe.value_channels}
    return replace(recipe, ranges=ranges, smoothing=smoothing, shifts=shifts, biases=biases, value_channels=channels)


def _across_scales(ranges: Mapping[str, float], workload: Workload) -> dict[str, float]:
    """Derive the ranges of attention's queries and keys on the other side of their factor, which a pass may move."""
    products = [node for node in (*workload.original.graph, *workload.model.graph) if node.op_type == "MatMul"]
    derived: dict[str, float] = {}
    for value in (value for node in products for value in node.inputs if value is not None):
        if found := scaling(value):
            scaled, source, factor = name_of(value), name_of(found[1]), abs(found[2])
            derived |= {scaled: ranges[source] * factor} if source in ranges else {}
            derived |= {source: ranges[scaled] / factor} if scaled in ranges else {}
    operands = {name_of(value) for block in find_attention(workload.model) for _, _, value in block.operands}
    return {name: limit for name, limit in derived.items() if name in operands}


def for_original(recipe: Recipe, workload: Workload) -> Recipe:
    """Translate a recipe for the optimized model's layers into one for the user's."""
    weights, biases, scales = dict(recipe.weights), dict(recipe.biases), dict(recipe.scales)
    for whole, parts in _parts(workload).items():
        if all(part.name in weights for part, _ in parts):
            matrices = [part.as_matrix(weights.pop(part.name)) for part, _ in parts]
            weights[whole.name] = whole.from_matrix(np.concatenate(matrices, axis=1))
        for by_output in (biases, scales):
            if all(part.name in by_output for part, _ in parts):
                by_output[whole.name] = np.concatenate([by_output.pop(part.name) for part, _ in parts])
    return replace(recipe, weights=weights, biases=biases, scales=scales)
