"""The deviation: an error over how much the values vary between samples. One answer for every input scores 1."""

import math
from collections.abc import Iterator

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.scores import Deviation
from trtkit.evaluation.error import channel_axis, root_ratio
from trtkit.evaluation.task import FEW

COLLAPSE_DEVIATION = 0.9  # one answer for every input scores 1, or 0.94 on as few as 8 samples
# On samples that are much alike, plain rounding can exceed that. So a collapse must also show as this relative error,
# or as values that follow less than this part of the reference's changes from sample to sample.
LARGE_ERROR, FOLLOWS = 0.1, 0.5
DEAD = 1e-4  # a channel this small, both as it is and beside the others, is near where FP16 starts to lose digits
CONSTANT = 1e-3  # of their size: values that vary less are within a step of FP16, and are measured against that size
SPARSE = 0.5  # of a channel's mean square; one whose squared mean is less rests near zero, as a rare class's score does
RARE = 0.25  # of such channels' mean variance, the least that one is measured against: half their usual spread
# Times what luck makes of the median slice. In good INT8 models of ResNet-18, EfficientNet-B0, MiniLM, FastestDet and
# YOLOv8n's masks and pose, the worst slice stays under twice that on 8 to 96 samples, and often passes once.
STANDS_OUT = 2


class DeviationSums:
    """The running sums for each place in one output's values. An axis whose length varies is added up along itself."""

    def __init__(self, output: str) -> None:
        self._output, self._broken = output, False
        self._sums: Array | None = None

    def add(self, got: Array, want: Array) -> None:
        """Count values whose first axis runs over alike things, such as samples or boxes."""
        if got.shape != want.shape:
            self._broken = True
        if self._broken or not want.size:
            return
        known = np.isfinite(want)
        got, want = (np.where(known, each, 0).astype(np.float64) for each in (got, want))
        if not np.isfinite(got).all():
            self._broken = True
            return
        terms = known, want, np.square(want), np.square(got - want), want < 0, got, got * want
        sums = np.stack([each.sum(0) for each in terms])
        if self._sums is None:
            self._sums = sums
            return
        if sums.ndim != self._sums.ndim:
            sums, self._sums = (each.reshape(len(each), -1).sum(1, keepdims=True) for each in (sums, self._sums))
        axes = tuple(axis for axis in range(1, sums.ndim) if sums.shape[axis] != self._sums.shape[axis])
        self._sums = self._sums.sum(axes, keepdims=True) + sums.sum(axes, keepdims=True) if axes else self._sums + sums

    def summary(self) -> Deviation:
        if self._broken or self._sums is None:
            return Deviation(self._output, math.inf if self._broken else 0.0, collapsed=self._broken)
        count, total, size, error, negative, ours, product = self._sums[:, np.newaxis]  # each as a batch of one
        freedom = np.maximum(count - 1, 0)
        variation = np.maximum(count * size - np.square(total), 0) / np.maximum(freedom, 1) * (freedom > 0)
        followed = (count * product - ours * total) / np.maximum(freedom, 1) * (freedom > 0)

        def collapsed(deviation: float, where: tuple[slice | int, ...] = ()) -> bool:
            large = error[where].sum() > LARGE_ERROR**2 * size[where].sum()
            ignores_input = followed[where].sum() < FOLLOWS * variation[where].sum()
            return deviation > COLLAPSE_DEVIATION and bool(large or ignores_input)

        varies = freedom.sum() >= FEW - 1 and variation.sum() > CONSTANT**2 * size.sum()
        whole = float(root_ratio(error.sum(), (variation if varies else size).sum()))
        worst, worst_at, lost = 0.0, None, collapsed(whole)
        for axis, found in _slices(count, total, size, error, negative, variation) if count.max() >= FEW else ():
            order = np.argsort(found).tolist()
            middle, last = order[(len(order) - 1) // 2], order[-1]
            # The logarithm of a ratio of two estimates from N samples scatters by 1 / sqrt(N - 1).
            luck = math.exp(math.sqrt(2 * math.log(len(found)) / (count.max() - 1)))
            stands_out = found[last] > STANDS_OUT * luck * found[middle]
            # The large values drown the small in the whole, though those may be the most.
            whole = max(whole, float(found[middle]))
            if stands_out and found[last] > worst:
                worst, worst_at = float(found[last]), f"[{':, ' * axis}{last}]"
            for index in (middle, last) if stands_out else (middle,):
                lost |= collapsed(float(found[index]), (*[slice(None)] * axis, index))
        return Deviation(self._output, whole, worst, worst_at, lost)


def _slices(
    count: Array, total: Array, size: Array, error: Array, negative: Array, variation: Array
) -> Iterator[tuple[int, Array]]:
    """Yield each axis with the deviation of every slice along it."""
    channel = channel_axis(tuple(length if length > 1 else -1 for length in count.shape))

    def along(values: Array, axis: int | None) -> Array:
        return np.asarray(values.sum(tuple(each for each in range(count.ndim) if each != axis), keepdims=True))

    # Channels may each have a unit of their own, so each is measured against itself.
    counts, totals, sizes, scale = (along(each, channel) for each in (count, total, size, variation))
    constant = scale <= CONSTANT**2 * sizes
    scale = np.where(constant, sizes, scale)
    scale = np.where(sizes > 0, np.maximum(scale, DEAD**2 * np.minimum(counts, sizes.mean())), 0)
    # What seldom fires has shown no range of its own in these samples, and takes that of the others like it.
    unsigned, small = along(negative, channel) == 0, sizes <= counts
    sparse = unsigned & (np.square(totals) <= SPARSE * sizes * counts)
    for alike in (unsigned & small, sparse & ~small):  # probabilities, and what a ReLU lets through
        if (alike & sparse).any():
            scale = np.where(alike, np.maximum(scale, RARE * scale[alike & sparse].mean()), scale)
    scale = np.where(scale > 0, scale, scale.mean())
    for axis in (axis for axis, length in enumerate(count.shape) if length > 1 and scale.all()):
        if axis == channel:
            yield axis, root_ratio(along(error, axis), scale).ravel()
        else:
            # A place that hardly varies, such as a letterbox's padding, counts as an average one.
            average = along(count / np.maximum(counts, 1), axis)
            spread = np.maximum(along(variation / scale, axis), average)
            yield axis, root_ratio(along(error / scale, axis), spread).ravel()
