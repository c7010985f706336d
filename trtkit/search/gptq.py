"""GPTQ: rounding each layer's weights so that their errors cancel at its output.

FP8's and INT4's scales are first fitted to the weights, with each error counted by the variance of its input.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.moments import Moments, blocked
from trtkit.core import progress
from trtkit.core.arrays import Array
from trtkit.core.threads import thread_pool
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.quantization.biases import bias_slot
from trtkit.quantization.formats import FP8, INT8, Format
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import stays_sparse
from trtkit.search.smoothing import column_factors, smoothed_nodes

# What is added to a column's variance: a share of its own, and of a typical one. A wide block's covariance is known
# less well, and a column that was quiet in the samples must not take the errors of all the others.
DAMPING, COARSE_DAMPING = (0.05, 1e-3), (0.5, 0.5)
_STRIP = 24  # columns rounded one by one before their errors are passed on in a single product
_PART = 4 << 20  # weights rounded at a time, each of which is then held in several forms
_NARROWINGS = (1.0, 0.94, 0.88, 0.82)  # of a block's scale
_SHIFTS = np.arange(32, 64, dtype=np.float32) / 32  # of a channel's scale: six bits, which BF16 holds too
_MANTISSA_BITS = 9


def with_gptq(
    model: ir.Model, recipe: Recipe, layers: Mapping[str, WeightedLayer], moments: Mapping[str, Moments]
) -> Recipe:
    """Return the recipe with rounded weights for each layer with `moments`, and fitted scales in FP8 and INT4."""
    nodes = smoothed_nodes(model, recipe, moments)
    with thread_pool(2) as pool:  # the loop over columns is mostly Python, so more threads only wait on each other
        jobs = {name: pool.submit(_round_layer, nodes[name], layers[name], recipe, moments[name]) for name in nodes}
        rounded = {name: job.result() for name, job in progress.each("Rounding weights with GPTQ", jobs.items())}
    weights = {name: own for name, (own, _) in rounded.items()}
    return replace(recipe, weights=weights, scales={name: own for name, (_, own) in rounded.items() if own is not None})


def _round_layer(node: ir.Node, layer: WeightedLayer, recipe: Recipe, moments: Moments) -> tuple[Array, Array | None]:
    format, weight = recipe.plan.quantized[layer.origin], weight_of(node)
    covariances = moments.covariances
    if format is not INT8 and not bias_slot(node):  # no bias will make up for the error on the mean input
        means = blocked(moments.means, moments.block)
        covariances = covariances + means[..., None] * means[..., None, :]
    shrink = blocked(column_factors(layer, recipe), moments.block)
    covariances = covariances * shrink[..., None] * shrink[..., None, :]
    rounder = FeedbackRounder(covariances, moments.block, format, stays_sparse(recipe.plan, layer, weight))
    scales, variances = format.weight_scales(layer, weight), np.einsum("gbii->gbi", covariances)
    if format is FP8:
        by_group = zip(layer.as_matrix(weight), scales.reshape(layer.groups, -1), variances, strict=True)
        fitted = [fit_channels(np.ascontiguousarray(rows), own, seen.reshape(-1), FP8) for rows, own, seen in by_group]
        scales = np.concatenate(fitted).reshape(scales.shape)
    matrix = layer.as_matrix(weight if format.block else weight / scales)
    parts, rows = [], max(1, _PART // matrix[:, 0].size)
    for start in range(0, matrix.shape[1], rows):
        part, steps = np.ascontiguousarray(matrix[:, start : start + rows]), None
        if format.block:
            own = scales[start : start + rows]
            own[:] = fit_blocks(part[0], own, variances.reshape(-1), format)
            steps = np.repeat(own, format.block, axis=1)[None]
        parts.append(rounder.round(part, steps))
    rounded = layer.from_matrix(np.concatenate(parts, axis=1))
    return rounded, None if format is INT8 else scales if format.block else scales.reshape(-1)


class FeedbackRounder:
    """Rounds column by column, letting each make up for the errors so far as well as its correlation with them allows.

    This is the rounding of GPTQ (Frantar et al., 2022) in its LDL form, within each block of at most `block` columns.
    With `keep_zeros`, a weight of zero stays so.
    """

    def __init__(self, covariances: Array, block: int, format: Format, keep_zeros: bool = False) -> None:
        self._block, self._format, self._keep_zeros = block, format, keep_zeros
        size = covariances.shape[-1]
        spread = np.einsum("gbii->gbi", covariances).astype(np.float64)
        own, shared = DAMPING if format is INT8 else COARSE_DAMPING
        # A language model's few loud columns make up most of the mean variance, and INT4 needs the others' feedback.
        power = 0.5 if format.block else 1
        typical = (np.abs(spread) ** power).mean(-1, keepdims=True) ** (1 / power)
        damping = own * np.abs(spread) + shared * typical + 1e-30
        damped = covariances + damping[..., None] * np.eye(size)
        # In the coarser formats the loudest columns go first, so that the most others can make up for them.
        self._order = np.argsort(np.zeros_like(spread) if format is INT8 else -spread, kind="stable")[..., None]
        damped = np.take_along_axis(np.take_along_axis(damped, self._order, 2), self._order.swapaxes(2, 3), 3)
        try:
            upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]
        except np.linalg.LinAlgError:  # sums that overflowed or lost their precision
            upper = np.broadcast_to(np.eye(size), damped.shape)
        feedback = (upper / np.einsum("gbii->gbi", upper)[..., None, :]).swapaxes(2, 3)
        self._feedback = np.ascontiguousarray(feedback, np.float32)

    def _by_column(self, matrix: Array) -> Array:
        """Lay out a matrix as groups x blocks x columns x outputs, in the order of rounding."""
        columns = blocked(matrix, self._block).transpose(0, 2, 3, 1)
        return _reordered(columns, self._order[..., 0])

    def round(self, matrix: Array, steps: Array | None = None) -> Array:
        """Quantize weights of groups x outputs x columns. `steps` has the scale of each, unless that is 1."""
        feedback, exact = self._feedback, self._by_column(matrix)
        steps = None if steps is None else np.maximum(self._by_column(steps), np.finfo(np.float32).tiny)
        errors = np.zeros_like(exact)
        rounded = self._format.round(errors)
        for start in range(0, exact.shape[2], _STRIP):
            strip = slice(start, start + _STRIP)
            wanted = exact[:, :, strip] + feedback[:, :, strip, :start] @ errors[:, :, :start]
            for column in range(start, start + wanted.shape[2]):
                recent = feedback[:, :, column, None, start:column] @ errors[:, :, start:column]
                target = wanted[:, :, column - start] + recent[:, :, 0]
                if self._keep_zeros:
                    target[exact[:, :, column] == 0] = 0
                step = np.float32(1) if steps is None else steps[:, :, column]
                rounded[:, :, column] = nearest = self._format.round(target / step)
                errors[:, :, column] = exact[:, :, column] - nearest.astype(np.float32) * step
        rounded = _reordered(rounded, np.argsort(self._order[..., 0]))
        return rounded.transpose(0, 3, 1, 2).reshape(*matrix.shape[:2], -1)[..., : matrix.shape[2]]


def _reordered(columns: Array, order: Array) -> Array:
    """Put each block's columns in its own order. Whole rows move, which is far quicker than `take_along_axis`."""
    groups, blocks = np.arange(order.shape[0])[:, None, None], np.arange(order.shape[1])[:, None]
    return np.ascontiguousarray(columns[groups, blocks, order])


def fit_blocks(matrix: Array, scales: Array, variances: Array, format: Format) -> Array:
    """Narrow the `scales`, outputs x blocks. With so few levels, it pays to clip a block's largest weight."""
    units = matrix.reshape(*scales.shape, -1) / scales[..., None]
    importance = (np.maximum(variances[: matrix.shape[1]], 0) + np.float32(1e-30)).reshape(-1, format.block)
    losses = []
    for narrowing in _NARROWINGS:
        wanted = units / narrowing
        wanted -= np.rint(wanted).clip(format.lowest, format.largest)
        losses.append(np.einsum("obi,obi,bi->ob", wanted, wanted, importance) * narrowing**2)
    return np.asarray(scales * np.array(_NARROWINGS, np.float32)[np.argmin(losses, axis=0)])


def fit_channels(matrix: Array, scales: Array, variances: Array, format: Format) -> Array:
    """Return the scale within an octave that puts each channel's largest weights nearest to a float grid.

    `matrix` is outputs x columns, and `scales` has a power of two for each output. A weight's relative error then
    depends on its mantissa alone, so one histogram of the mantissas tells the loss of every scale.
    """
    bins = 1 << _MANTISSA_BITS
    variances = np.maximum(variances[: matrix.shape[1]], 0)
    importance = np.square(matrix / scales[:, None]) * (variances + variances.mean() / 2 + 1e-30)
    places = (matrix.view(np.int32) >> (23 - _MANTISSA_BITS) & (bins - 1)) + bins * np.arange(len(matrix))[:, None]
    histograms = np.bincount(places.ravel(), importance.ravel(), bins * len(matrix)).reshape(-1, bins)
    shifted = (1 + (np.arange(bins)[:, None] + 0.5) / bins) / _SHIFTS
    losses = histograms @ np.square(format.round(shifted).astype(np.float64) / shifted - 1)
    choices = scales[:, None] * _SHIFTS
    with np.errstate(over="ignore"):
        losses[:, 1:][(choices.astype(np.float16) != choices)[:, 1:]] = np.inf
    return np.asarray(scales * _SHIFTS[losses.argmin(1)])
