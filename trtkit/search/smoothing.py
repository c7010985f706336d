"""Choosing the scales and shifts that even out a tensor's channels.

The scales are SmoothQuant's (Xiao et al., 2022). A depthwise layer has a scale of its own for each channel's weights,
so it absorbs any of them at no loss.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.moments import Moments
from trtkit.core import progress
from trtkit.core.arrays import Array, peak
from trtkit.execution.workload import Workload
from trtkit.graph.attention import Attention, find_attention, projection_of
from trtkit.graph.edit import Editor, all_values, name_of, tensors
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.graph.origins import origins_of
from trtkit.graph.patterns import made_by
from trtkit.quantization.biases import bias_slot
from trtkit.quantization.formats import FP16, INT8
from trtkit.quantization.placement import place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import (
    attention_by_result,
    can_shift,
    excitation_before,
    find_folds,
    is_private,
    own_bias,
    rescale,
    rescaled_name,
    smoothed_readers,
)

Item = TypeVar("Item")

# The last steps of an activation function. What follows them element by element can join their kernel.
_POINTWISE = ("Clip", "Div", "Elu", "Gelu", "HardSwish", "Mish", "Mul")
# The exponents of a channel's peak and of its largest weight.
_EXPONENTS = ((0.5, 0), (0.75, 0), (1, 0), (0.5, 0.5), (0.75, 0.25))
_FLOORS = (1, 1 / 16, 1e-4)  # under a channel's peak, relative to the median
# The exponents of a channel's typical value and of its mean weight.
_BLOCK_CHOICES = ((0.25, 0), (0.5, 0), (0.25, 0.25), (0.5, 0.5), (0.25, 0.5), (0.375, 0.625))
_ROWS = 256  # of a matrix, which are enough to predict its noise
WORTHWHILE = 0.9  # of the noise without smoothing; the prediction is too rough to trust a smaller gain
LARGEST_OFFSET = FP16.largest / 16  # that centring may add to a layer's sums, which half precision must hold
# Of a result's variance. A few confident answers can hide such noise from a trial, so a node that removes it stays.
LARGE_GAIN = 0.05
SELDOM_ACTIVE = 0.01  # the share of values under which a channel's peak rests on too few to be trusted


@dataclass(frozen=True)
class Proposal:
    """A `recipe` with all the scales and shifts that are predicted to help.

    `floors` has the lowest value of each tensor that is worth centring, as its scales leave it. The shift that does so
    depends on its range. `gains` has the tensors whose change needs a node after an activation function, and may be
    left out. Each has the noise that it is predicted to take from its readers' results, relative to their variance.
    """

    recipe: Recipe
    floors: dict[str, float] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)

    def without(self, names: Collection[str]) -> "Proposal":
        """Return the proposal with these tensors left as they are."""

        def kept(by_tensor: Mapping[str, Item]) -> dict[str, Item]:
            return {name: each for name, each in by_tensor.items() if name not in names}

        old = self.recipe
        new = replace(old, smoothing=kept(old.smoothing), shifts=kept(old.shifts))
        return Proposal(replace(new, value_channels=kept(old.value_channels)), kept(self.floors), kept(self.gains))


def choose_smoothing(model: ir.Model, start: Recipe, moments: Mapping[str, Moments]) -> Proposal:
    """Propose scales and shifts for the layers' inputs. Tensors that have a range in `start` stay as they are.

    FP8 gets none, since it is as precise for a small channel as for a large one.
    """
    plan, value_channels = start.plan, start.value_channels
    known, placement = tensors(model), place(model, plan)
    in_use = {each.name for each in all_values(model)} | {node.name for node in model.graph.all_nodes()}
    barred = {edge.tensor for edge in placement.edges if edge.node not in moments}.union(*placement.ties, start.ranges)
    barred |= {edge.tensor for edge in placement.edges if plan.quantized[edge.owner] is not INT8}
    # A Mul there would come between a fused kernel and the Q that it ends in.
    barred |= {name_of(block.path_to_result()[-1]) for block in find_attention(model)} - value_channels.keys()
    origins, blocks = origins_of(model), attention_by_result(model)
    inputs = [origins.of_tensor(layer.input) for layer in placement.layers.values()]
    rounded, changes = placement.tensors, dict[str, _Change]()
    for name in progress.each("Choosing SmoothQuant's scales", dict.fromkeys([*rounded, *inputs])):
        value, readers = known[name], list(smoothed_readers(known[name]))
        passed = [block.source, block.pool.outputs[0]] if (block := excitation_before(value)) else []
        renamed = [name, *map(name_of, passed)]
        taken = any(rescaled_name(each) in in_use or each in start.ranges for each in renamed)
        if name in barred or taken or len({layer.channel_axis for _, layer in readers}) != 1:
            continue
        quantized = [(placement.layers[each.name], weight_of(node)) for node, each in readers if each.name in moments]
        if not quantized:
            continue
        first, seen = quantized[0][0], moments[quantized[0][0].name]
        if name not in rounded:
            changes[name] = _Change(_scales_for_blocks(quantized, seen, plan.quantized[first.origin].block))
        elif seen.peaks.any(1).all() and np.isfinite(seen.peaks).all():
            shiftable = len(quantized) == len(readers) and can_shift(value)
            block_before = blocks[name] if name in value_channels else None
            changes[name] = _best_change(value, first, _Noise(quantized, seen), block_before, shiftable)
    scales = {name: each.scales for name, each in changes.items() if each.scales is not None}
    shifts = {name: each.shifts for name, each in changes.items() if each.shifts is not None}
    value_channels = {name: each for name, each in value_channels.items() if name in scales or name in shifts}
    return Proposal(
        replace(start, smoothing=scales, shifts=shifts, value_channels=value_channels),
        {name: each.floor for name, each in changes.items() if each.floor is not None},
        {name: each.gain for name, each in changes.items() if each.gain is not None},
    )


@dataclass(frozen=True)
class _Change:
    """What a `Proposal` has for one tensor."""

    scales: Array | None = None
    shifts: Array | None = None
    floor: float | None = None
    gain: float | None = None


def _best_change(
    value: ir.Value, reader: WeightedLayer, noise: "_Noise", attention: Attention | None, shiftable: bool
) -> _Change:
    seen = noise.moments
    if attention or find_folds(value, reader):
        scales, least = noise.best_scales(seen.peaks)
        projection = projection_of(attention.path_from_projection()[0])[0] if attention else None
        if shiftable and (bias_slot(projection) if projection else own_bias(value, reader)):
            # Rounded probabilities add up to less than 1, which does no harm to values whose mean is zero.
            middles = seen.means.reshape(-1) if attention else (seen.lows.min(0) + seen.highs.max(0)) / 2
            shifted, less = noise.best_scales(np.maximum(seen.highs - middles, middles - seen.lows))
            if less < (1 / WORTHWHILE if attention else WORTHWHILE) * least:
                return _Change(shifted, middles if shifted is None else middles / shifted)
        return _Change(scales)
    # A node before a MatMul joins the kernel that quantizes. One between convolutions needs an activation's kernel.
    activated = bool(made_by(value, *_POINTWISE)) and is_private(value)
    takes_mul = not reader.is_convolution or (activated and (reader.groups > 1 or excitation_before(value)))
    scales, least = noise.best_scales(seen.peaks) if takes_mul else (None, noise.of(seen.peaks))
    divisors = np.ones(reader.inputs, np.float32) if scales is None else scales
    low, high = min(float((seen.lows / divisors).min()), 0), float((seen.highs / divisors).max())
    floor = None
    if activated and shiftable and -low < high / 2 and noise.offset(divisors) * high < LARGEST_OFFSET:
        floor, least = low, noise.of(seen.peaks * (high - low) / high / 2, divisors)
    gain = (noise.of(seen.peaks) - least) / noise.signal / (12 * INT8.largest**2)
    optional = activated and gain < LARGE_GAIN and not (scales is None and floor is None)
    return _Change(scales, floor=floor, gain=gain if optional else None)


def smoothed_nodes(model: ir.Model, recipe: Recipe, moments: Mapping[str, Moments]) -> dict[str, ir.Node]:
    """Return the nodes that have `moments`, with their weights as the recipe's smoothing leaves them.

    Those that read a rescaled squeeze-excitation's mean are left out: their scales go when another layer is in float.
    """
    known = tensors(model)
    blocks = filter(None, (excitation_before(known[name]) for name in recipe.smoothing))
    names = moments.keys() - {node.name for block in blocks for node in block.pool.outputs[0].consumers()}
    return {name_of(node): node for node in rescale(model, recipe).graph if node.name in names}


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


class _Noise:
    """A model of the noise that rounding a tensor, and the weights that read it, puts into its readers' results."""

    def __init__(self, readers: Sequence[tuple[WeightedLayer, Array]], moments: Moments) -> None:
        self.moments, self._readers = moments, readers
        self._gains = sum(np.square(_by_channel(layer, weight)).sum((1, 3)).reshape(-1) for layer, weight in readers)
        self._magnitudes = [(layer, np.abs(_by_channel(layer, weight)).max(3)) for layer, weight in readers]
        self.signal = float(np.sum(self._gains * moments.variances.astype(np.float64))) + 1e-300

    def of(self, peaks: Array, scales: Array | None = None) -> float:
        """Return the noise if channels with these peaks are divided by the scales."""
        scales = np.ones(peaks.shape[-1]) if scales is None else scales.astype(np.float64)
        total = (peaks / scales).max() ** 2 * (scales**2 * self._gains * self.moments.active).sum()
        for layer, magnitude in self._magnitudes:
            steps = (magnitude * scales.astype(np.float32).reshape(layer.groups, 1, -1)).max(2).astype(np.float64)
            energy = (self.moments.variances / scales**2).reshape(layer.groups, -1).sum(1) * layer.taps
            total += np.square(steps).sum(1) @ energy
        return float(total)

    def offset(self, scales: Array) -> float:
        """Return the most that a result moves if each scaled channel does by 1."""
        return max(peak(layer.as_matrix(each) @ layer.per_column(scales)[..., None]) for layer, each in self._readers)

    def best_scales(self, halves: Array) -> tuple[Array | None, float]:
        """Try ways to share the unevenness between activation and weights. `halves` has the peaks of half the samples.

        Return the scales, if any are worthwhile, and the noise.
        """
        halves = halves.astype(np.float64)
        peaks, plain = halves.max(0), self.of(halves)
        if not halves.any(1).all():
            return None, plain
        columns = np.max([magnitude.max(1).reshape(-1) for _, magnitude in self._magnitudes], axis=0)
        columns = np.maximum(columns, columns.max() * 1e-4 + 1e-30)

        def scales_from(seen: Array, exponents: tuple[float, float], floor: float) -> Array:
            # A channel that was quiet in these samples may be loud in others, so none is taken to be under a floor.
            typical = np.median(seen[seen > 0])
            lowest = np.where(self.moments.active < SELDOM_ACTIVE, max(floor, 1), floor) * typical
            result: Array = np.maximum(seen, lowest) ** exponents[0] / columns ** exponents[1]
            return result

        choice, least = None, plain
        for floor in _FLOORS:  # each is less safe than the last, and so must be worthwhile beside it
            # Scales made from half of the samples are judged on the peaks of all, which shows when they trust too much.
            noise, exponents = min((self.of(peaks, scales_from(halves[0], each, floor)), each) for each in _EXPONENTS)
            if noise < WORTHWHILE * least:
                choice, least = (exponents, floor), noise
        if choice is None:
            return None, plain
        best = scales_from(peaks, *choice)
        best = best / np.median(best)
        # Where most channels are all but dead, the median would take the live ones down to where FP16 has no digits.
        if (shrunk := (peaks / best).max() / min(peaks.max(), 1)) < 1 / 64:
            best *= shrunk
        return best.astype(np.float32), least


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
