"""Whether a rewritten model still gives its original's answers."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.core.shapes import Dims
from trtkit.graph import ops
from trtkit.graph.edit import input_specs

TOLERANCE = 1e-3  # of an output's largest magnitude
MIN_CHANNEL = 32  # elements; fewer may all be near zero by chance


def is_random(model: ir.Model) -> bool:
    return any(map(ops.is_random, model.graph.all_nodes()))


def trial_feed(model: ir.Model, shapes: Mapping[str, Dims] | None = None) -> Arrays:
    """Seeded inputs that nearly any model takes, at `shapes` if those are given."""
    random, feed = np.random.default_rng(0), {}
    for spec in input_specs(model):
        usual = tuple(size if size >= 0 else 64 if axis else 1 for axis, size in enumerate(spec.shape))
        shape = shapes[spec.name] if shapes else usual
        feed[spec.name] = (random.uniform(0, 1, shape) if "float" in spec.dtype else np.ones(shape)).astype(spec.dtype)
    return feed


def changed_output(got: Arrays, expected: Arrays, by_channel: bool = False) -> str | None:
    """The first output that differs by more than rounding explains.

    `by_channel` holds each channel to its own size, so that a detector's boxes cannot hide a change in its scores.
    """
    for name, want in expected.items():
        if isinstance(want, np.ndarray) and want.dtype.kind in "fiub":
            ours, slack = got[name], TOLERANCE * _sizes(want, by_channel)
            if ours.shape != want.shape or not np.isclose(ours, want, rtol=0, atol=slack, equal_nan=True).all():
                return name
    return None


def _sizes(array: Array, by_channel: bool) -> Array:
    """For each element, the largest magnitude of the tensor, or of the quietest channel that it lies in."""
    magnitudes = np.where(np.isfinite(array), np.abs(array.astype(np.float32)), 0)
    sizes = whole = np.asarray(magnitudes.max(initial=0))
    for axis, count in enumerate(array.shape if by_channel else ()):
        if array.size >= MIN_CHANNEL * count > 0:
            others = tuple(index for index in range(array.ndim) if index != axis)
            sizes = np.minimum(sizes, magnitudes.max(others, keepdims=True))
    return np.asarray(np.maximum(sizes, whole * 1e-3))
