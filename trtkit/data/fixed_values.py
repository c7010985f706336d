"""A value of `--freeze` or `--feed` as an array of its input's type and rank."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import suggest
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.core.values import Values
from trtkit.data.arrays.storage import DiskArray, Spool, open_arrays
from trtkit.data.samples import dtype_of, is_float, is_mask


def fixed_arrays(values: Values, inputs: Sequence[TensorSpec], option: str) -> dict[str, Array]:
    """Return each value as an array of its input's rank. An axis of size 1 stands for any size, as in broadcasting."""
    specs = {spec.name: spec for spec in inputs}
    arrays = {}
    for name, value in values.items():
        if name not in specs:
            raise InputError(f"{option} '{name}' names no input of the model. {suggest(name, specs)}")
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
    array = np.empty(stored.shape, stored.dtype)
    stored.read(0, array)
    return array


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
