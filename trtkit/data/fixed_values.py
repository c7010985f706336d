"""A value of `--freeze` or `--feed` as an array of its input's type and rank, and samples that have such values."""

import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import by_name, fits, suggest
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.core.values import Values
from trtkit.data.arrays.storage import DiskArray, Spool, open_arrays
from trtkit.data.samples import Placement, Samples, batch_inputs, dtype_of, is_float, is_mask, repeat_to


def fixed_arrays(values: Values, inputs: Sequence[TensorSpec], option: str) -> dict[str, Array]:
    """Return each value as an array of its input's rank. An axis of size 1 stands for any size, as in broadcasting."""
    specs = {spec.name: spec for spec in inputs}
    for glob in values:
        if not any(fits(name, glob) for name in specs):
            raise InputError(f"{option} '{glob}' names no input of the model. {suggest(glob, specs)}")
    arrays = {}
    for name, value in by_name(values, specs).items():
        subject = f"{option} for '{name}'"
        arrays[name] = _shaped(_typed(_read(value, subject), specs[name], subject), specs[name].shape, subject)
    return arrays


def has_every_axis(value: Any, spec: TensorSpec) -> bool:
    """Return whether a value was given with all its input's axes, so that a size of 1 is the user's own."""
    return _read(value, f"The value of '{spec.name}'").ndim == len(spec.shape)


def _read(value: Any, subject: str) -> Array:
    if not isinstance(value, Path):
        try:
            return np.array(value)
        except ValueError as error:
            raise InputError(f"{subject} has rows of different lengths.") from error
    spool = Spool()
    stored = open_arrays(value, spool, [])
    if not isinstance(stored, DiskArray):
        raise InputError(f"{subject} needs one array, and {value} is an archive. Write it with numpy.save.")
    return stored.load()


def _typed(array: Array, spec: TensorSpec, subject: str) -> Array:
    dtype = dtype_of(spec)
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            typed = array.astype(dtype)
        # An additive attention mask hides positions with minus infinity.
        finite = np.isfinite(typed) | (is_mask(spec.name) & (array == -np.inf))
        if finite.all() and (is_float(dtype) or np.array_equal(typed, array)):
            return typed
    raise InputError(f"{subject} has a value that its type, {spec.dtype}, cannot hold.")


def _shaped(array: Array, declared: Dims, subject: str) -> Array:
    padded = (1,) * (len(declared) - array.ndim) + array.shape
    if len(padded) == len(declared) and all(
        want == -1 or size in (1, want) for size, want in zip(padded, declared, strict=True)
    ):
        return array.reshape(padded)
    # Numbers with commas fill one sample, or the whole input, row by row.
    sizes = tuple(max(size, 1) for size in declared)
    for shape in (sizes, (1, *sizes[1:])):
        if array.size == math.prod(shape) and (array.ndim <= 1 or array.size == 1):
            return array.reshape(shape)
    given = f"{array.size} numbers" if array.ndim == 1 else f"the shape {show(array.shape)}"
    raise InputError(f"{subject} has {given}, but the input is {show(declared)}.")


class WithFedInputs:
    """Samples with the values of `--feed` added. `source` has the other inputs.

    Where the two cannot share a batch, several of its samples make one whole feed.
    """

    def __init__(
        self, source: Samples, fed: Mapping[str, Array], inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]
    ) -> None:
        self._source, self._fed, self._inputs, self._wanted = source, fed, inputs, shapes
        rest = [spec for spec in inputs if spec.name not in fed]
        self._batched, theirs = batch_inputs(inputs), batch_inputs(rest)
        self._whole = self._batched - fed.keys() != theirs or not theirs
        self._stacked = theirs if self._whole and len(source) and source.kind(0) is not None else set()
        sizes = (shapes.get(spec.name, spec.shape)[0] for spec in rest if spec.name in self._stacked)
        self._rows = max(1, *sizes, 1)

    def __len__(self) -> int:
        return math.ceil(len(self._source) / self._rows)

    def label(self, index: int) -> str:
        return self._source.label(index * self._rows)

    def shapes(self, index: int) -> Mapping[str, Dims]:
        own = self._source.shapes(index * self._rows)
        shapes = {name: (self._rows, *shape[1:]) if name in self._stacked else shape for name, shape in own.items()}
        named = {
            spec.symbol(axis): size
            for spec in self._inputs
            for axis, size in enumerate(shapes.get(spec.name, ()))
            if spec.symbol(axis)
        }
        for spec in self._inputs:
            if (array := self._fed.get(spec.name)) is not None:
                wanted = self._wanted.get(spec.name, spec.shape)
                sizes = [
                    named.get(spec.symbol(axis), wanted[axis]) if size == 1 else size
                    for axis, size in enumerate(array.shape)
                ]
                if spec.name in self._batched and self.kind(index) is not None:
                    sizes[0] = 1
                shapes[spec.name] = tuple(1 if size < 0 else size for size in sizes)
        return shapes

    def kind(self, index: int) -> Hashable | None:
        return None if self._whole else self._source.kind(index)

    def fill(self, index: int, name: str, out: Array) -> Placement | None:
        if name in self._fed:
            array = self._fed[name]
            if name in self._batched and len(out) == 1 < len(array):  # a value for each row of a batch
                array = array[index % len(array), None]
            out[...] = repeat_to(array, out.shape)
            return None
        if name not in self._stacked:
            return self._source.fill(index * self._rows, name, out)
        rows = [(index * self._rows + row) % len(self._source) for row in range(len(out))]
        return [self._source.fill(sample, name, out[row : row + 1]) for row, sample in enumerate(rows)][0]  # noqa: RUF015
