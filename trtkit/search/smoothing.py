"""Choosing the smoothing scales that even out a tensor's channels, as SmoothQuant does (Xiao et al., 2022)."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.moments import Moments
from trtkit.core import progress
from trtkit.core.arrays import Array
from trtkit.execution.workload import Workload
from trtkit.graph.attention import find_attention, projection_of
from trtkit.graph.edit import Editor, name_of, tensors
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.graph.origins import origins_of
from trtkit.quantization.formats import INT8
from trtkit.quantization.placement import place
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import attention_by_result, find_folds, rescale, rescaled_name, smoothed_readers

# The exponents of a channel's peak and of its largest weight, and the floor under peaks relative to the median.
_CHOICES = [
    (*exponents, floor) for exponents in ((0.5, 0), (0.75, 0), (1, 0), (0.5, 0.5), (0.75, 0.25)) for floor in (1e-4, 1)
]
# The exponents of a channel's typical value and of its mean weight.
_BLOCK_CHOICES = ((0.25, 0), (0.5, 0), (0.25, 0.25), (0.5, 0.5), (0.25, 0.5), (0.375, 0.625))
_ROWS = 256  # of a matrix, which are enough to predict its noise
WORTHWHILE = 0.9  # of the noise without smoothing; the prediction is too rough to trust a smaller gain
SELDOM_ACTIVE = 0.01  # the share of values under which a channel's peak rests on too few to be trusted


def choose_smoothing(
    model: ir.Model, plan: Plan, moments: Mapping[str, Moments], value_channels: Mapping[str, Array]
) -> dict[str, Array]:
    """Return smoothing scales for each layer's input where they are nearly free to run and predicted to help.

    FP8 gets none, since it is as precise for a small channel as for a large one.
    """
    editor, known, placement = Editor(model), tensors(model), place(model, plan)
    barred = {edge.tensor for edge in placement.edges if edge.node not in moments}.union(*placement.ties)
    barred |= {edge.tensor for edge in placement.edges if plan.quantized[edge.owner] is not INT8}
    # A Mul there would come between a fused kernel and the Q that it ends in.
    barred |= {name_of(block.path_to_result()[-1]) for block in find_attention(model)} - value_channels.keys()
    origins = origins_of(model)
    inputs = [origins.of_tensor(layer.input) for layer in placement.layers.values()]
    rounded, scales = placement.tensors, {}
    for name in progress.each("Choosing SmoothQuant's scales", dict.fromkeys([*rounded, *inputs])):
        readers = list(smoothed_readers(known[name]))
        taken = editor.name(rescaled_name(name)) != rescaled_name(name)
        if name in barred or taken or len({layer.channel_axis for _, layer in readers}) != 1:
            continue
        # Before a MatMul, a Mul joins the kernel that quantizes. Between convolutions it would split a fused kernel.
        if readers[0][1].is_convolution and not find_folds(known[name], readers[0][1]):
            continue
        quantized = [(placement.layers[each.name], weight_of(node)) for node, each in readers if each.name in moments]
        if not quantized:
            continue
        seen, block = moments[quantized[0][0].name], plan.quantized[quantized[0][0].origin].block
        best = _best_scales(quantized, seen) if name in rounded else _scales_for_blocks(quantized, seen, block)
        if best is not None:
            scales[name] = best
    return scales


def smoothed_nodes(model: ir.Model, recipe: Recipe, moments: Mapping[str, Moments]) -> dict[str, ir.Node]:
    """Return the nodes that have `moments`, with their weights as the recipe's smoothing leaves them."""
    rescaled = rescale(model, recipe.smoothing, recipe.value_channels)
    return {name_of(node): node for node in rescaled.graph if node.name in moments}


def column_factors(layer: WeightedLayer, recipe: Recipe) -> Array:
    """Return what the recipe's smoothing multiplies each column of the layer's input by."""
    return 1 / layer.per_column(recipe.smoothing.get(layer.input, np.ones(layer.inputs, np.float32)))


def trace_value_channels(workload: Workload) -> dict[str, Array]:
    """Return, by attention block, the channel of the value projection behind each channel of its result.

    Exporters lay out the heads in many ways, so this is measured. Probabilities add up to 1, so if each channel of the
    projection holds its own number, the block gives that number back.
    """
    model = workload.model.clone()
    editor = Editor(model)
    blocks = {name: block for name, block in attention_by_result(model).items() if name not in workload.beyond_cpu}
    if not blocks:
        return {}
    for block in blocks.values():
        projected = block.path_from_projection()[0]
        uses, count = list(projected.uses()), projection_of(projected)[1].outputs
        zero, numbers = (
            editor.constant("numbers", each) for each in (np.float32(0), np.arange(count, dtype=np.float32))
        )
        numbered = editor.insert(
            None, "Add", [editor.insert(None, "Mul", [projected, zero], "blank"), numbers], "numbered"
        )
        for reader, index in uses:
            reader.replace_input_with(index, numbered)
    model.graph.sort()
    traced = {}
    for name, array in workload.runner(model, list(blocks)).run(next(workload.data.batches(1)).feed).items():
        rows = array.reshape(-1, array.shape[-1])
        channels = np.rint(np.nan_to_num(np.median(rows, axis=0)))
        if np.allclose(rows, channels, atol=0.25) and len(np.unique(channels)) == len(channels):
            traced[name] = channels.astype(np.int64)
    return traced


def _best_scales(readers: Sequence[tuple[WeightedLayer, Array]], moments: Moments) -> Array | None:
    """Try ways to share the unevenness between activation and weights, under a model of rounding noise."""
    halves = moments.peaks.astype(np.float64)
    peaks = halves.max(0)
    if not halves.any(1).all() or not np.isfinite(peaks).all():
        return None
    gains = sum(np.square(_by_channel(layer, weight)).sum((1, 3)).reshape(-1) for layer, weight in readers)
    magnitudes = [(layer, np.abs(_by_channel(layer, weight)).max(3)) for layer, weight in readers]
    columns = np.max([magnitude.max(1).reshape(-1) for _, magnitude in magnitudes], axis=0)
    columns = np.maximum(columns, columns.max() * 1e-4 + 1e-30)

    def scales_from(seen: Array, activation: float, weight: float, floor: float) -> Array:
        # A channel that was quiet in these samples may be loud in others, so none is taken to be under a floor.
        typical = np.median(seen[seen > 0])
        lowest = np.where(moments.active < SELDOM_ACTIVE, max(floor, 1), floor) * typical
        result: Array = np.maximum(seen, lowest) ** activation / columns**weight
        return result

    def noise(scales: Array) -> float:
        total = (peaks / scales).max() ** 2 * (scales**2 * gains * moments.active).sum()
        for layer, magnitude in magnitudes:
            steps = (magnitude * scales.astype(np.float32).reshape(layer.groups, 1, -1)).max(2).astype(np.float64)
            energy = (moments.variances / scales**2).reshape(layer.groups, -1).sum(1) * layer.taps
            total += np.square(steps).sum(1) @ energy
        return float(total)

    # Scales made from half of the samples are judged on the peaks of all, which shows when they trust too much.
    predicted = {choice: noise(scales_from(halves[0], *choice)) for choice in _CHOICES}
    choice = min(predicted, key=predicted.__getitem__)
    if not predicted[choice] < WORTHWHILE * noise(np.ones_like(peaks)):
        return None
    best = scales_from(peaks, *choice)
    best = best / np.median(best)
    # Where most channels are all but dead, the median would take the live ones down to where FP16 has no digits.
    if (shrunk := (peaks / best).max() / min(peaks.max(), 1)) < 1 / 64:
        best *= shrunk
    result: Array = best.astype(np.float32)
    return result


def _scales_for_blocks(readers: Sequence[tuple[WeightedLayer, Array]], moments: Moments, block: int) -> Array | None:
    """Return AWQ's scales for rounding weights alone: those that meet a loud channel grow, and get finer steps."""
    energies = moments.variances.astype(np.float64) + np.square(moments.means[0])
    rows = np.abs(np.concatenate([layer.as_matrix(each)[0, :: -(-layer.outputs // _ROWS)] for layer, each in readers]))
    if not (np.isfinite(energies).all() and energies.any() and rows.any()):
        return None
    starts = np.arange(0, len(energies), block)
    # Neither a quiet channel nor a dead column counts as far below the rest, since other samples may wake it.
    loudness, sizes = (np.maximum(each, np.median(each[each > 0]) / 16) for each in (energies**0.5, rows.mean(0)))

    def noise(scales: Array) -> float:
        steps = np.maximum.reduceat(rows * scales, starts, axis=1).astype(np.float64)
        return float(np.square(steps).sum(0) @ np.add.reduceat(energies / np.square(scales), starts))

    choices = (loudness**activation / sizes**weight for activation, weight in _BLOCK_CHOICES)
    best = min((np.clip(each / np.median(each), 1 / 32, 32).astype(np.float32) for each in choices), key=noise)
    return np.asarray(best) if noise(best) < WORTHWHILE * noise(np.ones_like(best)) else None


def _by_channel(layer: WeightedLayer, weight: Array) -> Array:
    """Lay out a weight as groups x outputs x inputs x taps."""
    matrix = layer.as_matrix(weight)
    return matrix.reshape(*matrix.shape[:2], -1, layer.taps)
