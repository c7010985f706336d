"""What each layer's input looks like, channel by channel: the statistics for SmoothQuant, GPTQ and bias correction."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtkit.core import progress
from trtkit.core.arrays import Array, peak
from trtkit.core.threads import map_ahead, thread_pool
from trtkit.data.dataset import Dataset
from trtkit.execution.workload import Workload
from trtkit.graph.layers import WeightedLayer

BLOCK = 288  # columns whose covariance is kept together: 32 channels of a 3x3 kernel
ROWS = 4096  # patches drawn for each layer, over all samples: 14 to each column of a block, for a steady covariance
FEWEST_ROWS = 1024  # for a layer with few columns, such as a depthwise one
# Coarser formats leave more error to make up for, and so are worth more columns to do it with.
WIDE_BLOCK, WIDE_ROWS = 1024, 8192


@dataclass(frozen=True)
class Moments:
    """The statistics of a layer's input.

    By channel: the lowest and the highest value in each half of the samples, the share of values that are not zero,
    and the variance.

    By column of the layer's matrix: `means`, and `covariances` as groups x blocks x columns x columns. A block
    has at most `block` columns.
    """

    lows: Array
    highs: Array
    active: Array
    variances: Array
    means: Array
    covariances: Array
    block: int

    @property
    def peaks(self) -> Array:
        """Return the largest magnitude in each half of the samples."""
        return np.maximum(self.highs, -self.lows)


def blocked(columns: Array, most: int) -> Array:
    """Cut the last axis into equal blocks, padded with zeros."""
    width = columns.shape[-1]
    count = math.ceil(width / most)
    size = math.ceil(width / count)
    if count * size > width:
        columns = np.pad(columns, [(0, 0)] * (columns.ndim - 1) + [(0, count * size - width)])
    return columns.reshape(*columns.shape[:-1], count, size)


class _Sums:
    def __init__(self, layer: WeightedLayer, block: int) -> None:
        self.layer, self.block = layer, block
        columns = layer.inputs // layer.groups * layer.taps
        self.wanted = WIDE_ROWS if block == WIDE_BLOCK else min(max(ROWS * columns // BLOCK, FEWEST_ROWS), ROWS)
        self.rows = 0
        self.batches = 0
        self.lows, self.highs = (np.full((2, layer.inputs), end, np.float32) for end in (np.inf, -np.inf))
        self.active: Array | float = 0.0
        self.first: Array | float = 0.0
        self.second: Array | float = 0.0
        self.origin: Array | None = None
        self.waiting: list[Array] = []

    def add(self, array: Array, share: float, real: Array | None = None) -> None:
        """Count a batch, which has this share of the samples. Its positions that are not `real` are padding."""
        layer, count = self.layer, math.ceil(self.wanted * share)
        if real is not None and not layer.is_convolution and array.shape[:-1] == real.shape:
            array = array[real][np.newaxis]
        if not array.size:
            return
        others = tuple(axis for axis in range(array.ndim) if axis != layer.channel_axis % array.ndim)
        lows, highs = self.lows[self.batches % 2], self.highs[self.batches % 2]
        np.minimum(lows, array.min(others), out=lows)
        np.maximum(highs, array.max(others), out=highs)
        self.batches += 1
        patches = _patches(layer, array, count, np.random.default_rng(self.batches))
        self.rows += len(patches)
        self.active += np.count_nonzero(patches.reshape(len(patches), layer.inputs, -1)[..., layer.taps // 2], axis=0)
        patches = patches.reshape(len(patches), layer.groups, -1)
        # Sums taken about a rough mean keep their precision when a channel has a large offset.
        if self.origin is None:
            self.origin = patches.mean(0)
        patches = patches - self.origin
        self.first += patches.sum(0)
        self.waiting.append(patches)
        if sum(map(len, self.waiting)) >= self.block:  # a product of fewer rows costs less than adding it up does
            self._multiply()

    def _multiply(self) -> None:
        blocks = np.ascontiguousarray(blocked(np.concatenate(self.waiting), self.block).transpose(1, 2, 0, 3))
        self.second += blocks.swapaxes(2, 3) @ blocks
        self.waiting.clear()

    def moments(self) -> Moments:
        assert self.origin is not None
        if self.waiting:
            self._multiply()
        offset = np.asarray(self.first) / self.rows
        blocks = blocked(offset, self.block)
        covariances = self.second / self.rows - blocks[..., None] * blocks[..., None, :]
        self.second = 0.0
        by_column = np.einsum("gbii->gbi", covariances).reshape(self.layer.groups, -1)[:, : offset.shape[1]]
        variances = np.maximum(by_column, 0).reshape(self.layer.inputs, -1).mean(1)
        halves = [0, int(self.batches > 1)]
        active = np.asarray(self.active) / self.rows
        return Moments(
            self.lows[halves], self.highs[halves], active, variances, self.origin + offset, covariances, self.block
        )


def _patches(layer: WeightedLayer, array: Array, count: int, generator: np.random.Generator) -> Array:
    """Draw up to `count` of the rows that the layer multiplies by its matrix.

    Windows are centred and padded with zeros.
    """
    shape = (len(array), *array.shape[2:]) if layer.is_convolution else (array.size // layer.inputs,)
    chosen = np.sort(generator.choice(math.prod(shape), min(count, math.prod(shape)), replace=False))
    if not layer.is_convolution:
        return array.reshape(-1, layer.inputs)[chosen]
    sample, *centre = np.unravel_index(chosen, shape)
    kernel = np.array(layer.shape[2:])[:, None]
    offsets = (np.indices(layer.shape[2:]).reshape(len(kernel), -1) - kernel // 2) * np.array(layer.dilations)[:, None]
    spots = np.array(centre)[:, :, None] + offsets[:, None, :]
    inside = ((spots >= 0) & (spots < np.array(shape[1:])[:, None, None])).all(0)
    flat = np.ravel_multi_index(tuple(spots), shape[1:], mode="clip")
    patches = array.reshape(*array.shape[:2], -1)[sample[:, None], :, flat] * inside[..., None]
    return np.ascontiguousarray(patches.swapaxes(1, 2)).reshape(len(chosen), -1)


def measure_moments(
    workload: Workload,
    layers: Mapping[str, WeightedLayer],
    data: Dataset,
    wide: Collection[str] = (),
    watched: Sequence[str] = (),
    mask: str | None = None,
) -> tuple[dict[str, Moments], dict[str, float]]:
    """Return the moments by layer, and the peaks of the `watched` tensors.

    The `wide` layers get larger blocks, from more rows. Positions where the input `mask` is 0 are left out: they are
    most of a short text, and made the error of a DistilBERT classifier 1.4 times as large.
    """
    # Layers that read one tensor through the same window, as query, key and value do, share their sums.
    views = {
        name: (layer.input, layer.channel_axis, layer.shape[2:], layer.groups, layer.dilations, name in wide)
        for name, layer in layers.items()
        if layer.op_type != "ConvTranspose"
    }
    sums = {view: _Sums(layers[name], WIDE_BLOCK if name in wide else BLOCK) for name, view in views.items()}
    runner = workload.runner(workload.model, [*(total.layer.input for total in sums.values()), *watched], len(data))
    peaks = dict.fromkeys(watched, 0.0)
    batches = data.batches(min(workload.batch_size(), math.ceil(len(data) / 2)))
    with thread_pool() as pool, progress.track("Measuring channels", len(data)) as advance:
        for batch, arrays in map_ahead(lambda batch: (batch, runner.run(batch.feed)), batches, runner.workers):
            share, real = batch.count / len(data), batch.feed[mask] != 0 if mask else None
            for job in [pool.submit(each.add, arrays[each.layer.input], share, real) for each in sums.values()]:
                job.result()
            peaks = {name: max(size, peak(arrays[name])) for name, size in peaks.items()}
            advance(batch.count)
    found = {view: total.moments() for view, total in sums.items() if total.rows}
    return {name: found[view] for name, view in views.items() if view in found}, peaks
