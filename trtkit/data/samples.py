"""What every kind of data looks like to a Dataset."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.shapes import MAX_ELEMENTS, Dims, TensorSpec, show

MAX_INPUT_BYTES = 4 << 30  # so that a mistyped --shape is an error, and does not use up the memory
_STATE = re.compile("state|hidden|cell|memory|^[hc][0n_]?$|^[hc]_", re.IGNORECASE)

Size = tuple[int, int]
"""Width and height."""


@dataclass(frozen=True)
class Placement:
    """A picture of `size` was `resized` and put on the input's `canvas`, with its top left at `corner`."""

    size: Size
    canvas: Size
    resized: Size
    corner: tuple[int, int] = (0, 0)
    path: Path | None = None


@dataclass(frozen=True)
class ModelInputs:
    """The inputs that a source is to fill. See `open_dataset` for their `shapes`, `largest` and `index_limits`."""

    specs: Sequence[TensorSpec]
    shapes: Mapping[str, Dims]
    largest: Mapping[str, Dims]
    index_limits: Mapping[str, int]

    def known_shapes(self) -> dict[str, Dims]:
        return {spec.name: known_shape(spec, self.shapes) for spec in self.specs}


class Samples(Protocol):
    """Numbered samples, which any thread may read in any order."""

    def __len__(self) -> int: ...

    def label(self, index: int) -> str:
        """Return what an error or a report calls this sample."""

    def shapes(self, index: int) -> Mapping[str, Dims]:
        """Return the sample's shapes, as a feed of its own."""

    def kind(self, index: int) -> Hashable | None:
        """Return what samples that can share a batch have in common, or None for a feed that must stay whole."""

    def fill(self, index: int, name: str, out: Array) -> Placement | None:
        """Write one input of the sample into the contiguous `out`, adapting it to that shape. A picture says how."""


def batch_inputs(inputs: Sequence[TensorSpec]) -> set[str]:
    """Return the inputs whose first axis is the batch: those with the commonest first size, or the highest rank's.

    With a recurrent state there are none, and every feed is taken whole.
    """
    firsts = [spec.shape[0] for spec in inputs if spec.shape]
    # A lone vector of fixed size is far more often one sample than a batch of scalars.
    candidates = [spec for spec in inputs if len(spec.shape) > 1 or spec.shape == (-1,)]
    if not candidates or any(_has_batch_second(spec, other) for spec, other in permutations(candidates, 2)):
        return set()
    leader = max(candidates, key=lambda spec: (firsts.count(spec.shape[0]), len(spec.shape), spec.shape[0] < 0))
    return {spec.name for spec in inputs if spec.shape[:1] == leader.shape[:1]}


def _has_batch_second(state: TensorSpec, other: TensorSpec) -> bool:
    """Return whether an input is laid out as layers x batch x features, judging by another input's batch."""
    if len(state.shape) < 3 or state.shape[0] < 0 or state.shape[0] == other.shape[0]:
        return False
    if state.symbol(1) and state.symbol(1) == other.symbol(1):  # the other is steps x batch x features
        return other.shape[0] < 0
    if state.symbol(1) and other.symbol(0):
        alike = state.symbol(1) == other.symbol(0)
    else:
        alike = len(state.shape) == 3 and state.shape[1] == other.shape[0]
    # A batch of one sequence, beside a table with a row for each step, looks the same.
    return alike and (state.shape[0] > 1 or len(other.shape) > 2 or bool(_STATE.search(state.name)))


def fixed_batch(inputs: Sequence[TensorSpec]) -> int | None:
    batched = batch_inputs(inputs)
    return next((spec.shape[0] for spec in inputs if spec.name in batched and spec.shape[0] > 0), None)


def known_shape(spec: TensorSpec, shapes: Mapping[str, Dims]) -> Dims:
    """Return the shape to make data at, where the data has no size of its own."""
    shape = tuple(shapes.get(spec.name, spec.shape))
    if -1 in shape[1:]:
        example = "x".join("N" if size < 0 else str(size) for size in shape)
        raise InputError(f"Input '{spec.name}' is {show(shape)}. Give its size with --shape {spec.name}:{example}.")
    shape = tuple(1 if size < 0 else size for size in shape)
    require_size(spec, shape)
    return shape


def dtype_of(spec: TensorSpec) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] | None = np.dtype(getattr(ml_dtypes, spec.dtype, spec.dtype))
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind in "OSUc":
        raise InputError(f"Input '{spec.name}' has the type {spec.dtype}, which TensorRT cannot take.")
    return dtype


def is_float(dtype: np.dtype[Any]) -> bool:
    # numpy does not count ml_dtypes' types as floating.
    return "float" in dtype.name


def is_mask(name: str) -> bool:
    return bool(re.search("mask(?!ed)", name.lower()))


def is_cache(name: str) -> bool:
    """Return whether a tensor is named as a decoder's keys and values are."""
    return bool(re.search("(?<![a-z])(presents?|past|kv|[kv]?v?cache)(?![a-z])", name.lower()))


def require_size(spec: TensorSpec, shape: Dims) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(
            f"Input '{spec.name}' at {show(shape)} has more than the {MAX_ELEMENTS:,} elements that a tensor may hold."
        )
    if (size := math.prod(shape) * dtype_of(spec).itemsize) > MAX_INPUT_BYTES:
        raise InputError(
            f"Data for '{spec.name}' at {show(shape)} would take {size / 2**30:.1f} GiB, over the limit of "
            f"{MAX_INPUT_BYTES >> 30} GiB for one input. Use a smaller --shape."
        )


def allocate(spec: TensorSpec, shape: Dims) -> Array:
    require_size(spec, shape)
    return np.empty(shape, dtype_of(spec))


def repeat_to(values: Array, shape: Dims) -> Array:
    """Repeat or crop an array along each axis, so that it holds only real values. An empty one gives zeros."""
    if not values.size:
        return np.zeros(shape, values.dtype)
    for axis, size in enumerate(shape):
        if values.shape[axis] != size:
            values = values.take(np.arange(size), axis, mode="wrap")
    return values
