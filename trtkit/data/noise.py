"""Seeded random samples for inputs of every type."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import suggest
from trtkit.core.shapes import Dims, TensorSpec
from trtkit.data.samples import ModelInputs, Placement, batch_inputs, dtype_of, fixed_batch, is_float, is_mask
from trtkit.spec.data import RandomData

DEFAULT_SAMPLES = 32  # as many as a check takes by default
_PIECE = 1 << 16  # numbers drawn at a time, which take 512 KiB


def given_ranges(data: RandomData, names: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Return the user's bounds by input. An only input needs no name."""
    given = {names[0] if not name and len(names) == 1 else name: bounds for name, bounds in data.ranges.items()}
    for name in given:
        if name not in names:
            raise InputError(f"--range '{name}' names no input. {suggest(name, names)}")
    return given


class Noise:
    """Uniform noise within each input's `bounds`. With `whole`, no input has a batch axis."""

    def __init__(self, data: RandomData, model: ModelInputs, whole: bool = False) -> None:
        inputs, index_limits = model.specs, model.index_limits
        names = [spec.name for spec in inputs]
        self.given = given = given_ranges(data, names)
        self.bounds = {spec.name: _bounds(spec, given.get(spec.name), index_limits.get(spec.name)) for spec in inputs}
        self._seed = data.seed
        self._names = names
        self._shapes = model.known_shapes()
        self._batched = batch_inputs(inputs)
        sizes = {self._shapes[name][0] for name in self._batched}
        if len(sizes) != 1 or 0 in sizes or whole:
            self._batched = set()
        self._batch = max(sizes) if self._batched else 1
        self._shapes |= {name: (1, *self._shapes[name][1:]) for name in self._batched}
        step = fixed_batch(inputs) or 1
        self._count = data.samples or math.ceil(DEFAULT_SAMPLES / step) * step

    def __len__(self) -> int:
        return self._count

    def describe(self, names: Iterable[str]) -> str:
        return ", ".join(f"{name} {self.bounds[name][0]:g} to {self.bounds[name][1]:g}" for name in names)

    def label(self, index: int) -> str:
        return f"random sample {index}"

    def shapes(self, index: int) -> Mapping[str, Dims]:
        return self._shapes

    def kind(self, index: int) -> Hashable | None:
        if not self._batched:
            return None
        # An input with no batch axis is drawn once for each batch.
        return 0 if len(self._batched) == len(self._names) else index // self._batch

    def fill(self, index: int, name: str, out: Array) -> Placement | None:
        number = index if name in self._batched else index // self._batch
        generator = np.random.default_rng([self._seed, number, self._names.index(name)])
        low, high = self.bounds[name]
        # In pieces, since the numbers are drawn in 64 bits.
        for start in range(0, out.size, _PIECE):
            piece = out.reshape(-1)[start : start + _PIECE]
            if is_float(out.dtype):
                share = generator.random(piece.shape)
                piece[...] = low * (1 - share) + high * share if low < high else low
            else:
                wide = np.uint64 if out.dtype == np.uint64 else np.int64
                piece[...] = generator.integers(int(low), int(high), piece.shape, dtype=wide, endpoint=True)
        return None


def _bounds(spec: TensorSpec, given: tuple[float, float] | None, table: int | None) -> tuple[float, float]:
    """Return the lowest and the highest value to draw for an input."""
    dtype = dtype_of(spec)
    limits: Any = ml_dtypes  # its finfo and iinfo know numpy's types too
    least: float
    most: float
    if is_float(dtype):
        most = float(limits.finfo(dtype).max)
        least = -most
    else:
        least, most = (0, 1) if dtype.kind == "b" else (limits.iinfo(dtype).min, limits.iinfo(dtype).max)
    if given is not None:
        low, high = given if is_float(dtype) else (math.ceil(given[0]), math.floor(given[1]))
        if not least <= low <= high <= most:
            raise InputError(f"--range {given[0]:g},{given[1]:g} does not suit '{spec.name}', which is {spec.dtype}.")
        return low, high
    if is_mask(spec.name):
        return 1, 1
    if is_float(dtype):
        return -1, 1
    if table is not None:
        return 0, min(max(table - 1, 0), most)
    # Bytes are pixels. A wider integer may index a table that we cannot see, and 0 and 1 fit nearly any.
    return (least, most) if dtype.itemsize == 1 else (0, 1)
