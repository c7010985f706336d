"""A batch with its reference outputs, and each sample's part in them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.ends import Ends
from trtkit.core.errors import InputError
from trtkit.core.names import suggest
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import Batch, batch_inputs
from trtkit.data.images.frames import onto_input
from trtkit.data.samples import Placement, is_cache, is_mask
from trtkit.data.tensor_files.encoding import widen


@dataclass(frozen=True)
class Sample:
    """One sample: row `row` of the `rows` in `feed`, and number `index` in its source. `mask` is false at padding."""

    name: str
    index: int
    feed: Arrays
    row: int = 0
    rows: int = 1
    placement: Placement | None = None
    mask: Array | None = None

    def part(self, array: Array) -> Array:
        """Return this sample's part, as a batch of one. An output may have the batch second, or none."""
        if self.rows > 1 and array.shape[:1] == (self.rows,):
            array = array[self.row : self.row + 1]
        elif self.rows > 1 and array.ndim == 3 and array.shape[1] == self.rows:
            array = array[:, self.row : self.row + 1]
        return array.astype(np.float32) if array.dtype == np.float16 else widen(array)

    def is_padded(self, part: Array) -> bool:
        """Return whether the part begins with the mask's axes."""
        return self.mask is not None and part.shape[: self.mask.ndim] == self.mask.shape

    def unpadded(self, array: Array) -> Array:
        """Return `part` without its padding. The positions that remain lie along the second axis."""
        part = self.part(array)
        return part[self.mask][np.newaxis] if self.is_padded(part) else part


@dataclass(frozen=True)
class Case:
    """A batch with the outputs that the reference gives it. `mask` is the input that is 0 at padding."""

    batch: Batch
    want: Arrays
    inputs: Sequence[TensorSpec]
    mask: str | None = None

    @cached_property
    def samples(self) -> list[Sample]:
        """The batch's samples, without the rows that only fill it."""
        batch, rows = self.batch, 1 if self.batch.whole else self._rows or 1
        as_given = _placement_of(batch.feed)
        samples, ends = [], max((spec._ends for spec in self.inputs), key=bool, default=Ends())
        for row, (name, index) in enumerate(zip(batch.labels, batch.indices, strict=True)):
            placement = batch.placements.get(row, as_given)
            if placement and ends.front and ends.front.size and not ends.back:  # the outputs know nothing of the frame
                placement = onto_input(placement, ends.front)
            sample = Sample(name, index, batch.feed, row, rows, placement)
            samples.append(replace(sample, mask=sample.part(batch.feed[self.mask]) != 0) if self.mask else sample)
        return samples

    @cached_property
    def _rows(self) -> int:
        return min((len(self.batch.feed[name]) for name in batch_inputs(self.inputs)), default=0)

    def real_rows(self, array: Array) -> Array:
        """Return the array without the rows that only fill the batch."""
        return array[: self.batch.count] if self.batch.count and array.shape[:1] == (self._rows,) else array

    def fits_mask(self, mask: str, names: Iterable[str]) -> bool:
        """Return whether any of these outputs begins with the axes of the input `mask`."""
        leading = self.batch.feed[mask].shape
        return any(self.want[name].shape[: len(leading)] == leading for name in names)

    def is_padded(self, name: str) -> bool:
        """Return whether an output has positions that the mask leaves out."""
        return self.mask is not None and self.fits_mask(self.mask, [name])

    def pair(self, got: Arrays, name: str) -> tuple[Array, Array]:
        """Return an output and the reference's, without filling rows. If padded, each real position becomes a row."""
        ours, theirs = self.real_rows(got[name]), self.real_rows(self.want[name])
        if self.mask is None or ours.shape != theirs.shape or not self.is_padded(name):
            return ours, theirs
        real = self.real_rows(self.batch.feed[self.mask]) != 0
        return ours[real], theirs[real]


def require_mask_fits(mask: str | None, case: Case, names: Iterable[str]) -> None:
    """Fail if `--mask` is given and fits none of these outputs."""
    if mask is not None and not case.fits_mask(mask, names):
        raise InputError(f"--mask '{mask}' fits no output: none begins with that input's dimensions.")


def find_mask(given: str | None, feed: Arrays) -> str | None:
    """Return the input that is 0 at padding: that of `--mask`, or else one that is plainly an attention mask."""
    if given is not None:
        if given not in feed:
            raise InputError(f"--mask '{given}' names no input. {suggest(given, feed)}")
        return given
    # PyTorch's padding masks are true at padding, and an additive mask is 0 everywhere else.
    found = [
        name
        for name, array in feed.items()
        if is_mask(name) and not re.search("pad|ignore", name.lower()) and array.ndim == 2
        if np.isin(array, (0, 1)).all() and array.any(1).all()
    ]
    return found[0] if len(found) == 1 else None


def _placement_of(feed: Arrays) -> Placement | None:
    """Return the placement of an array that looks like a picture, which fills its input."""
    shape = next(
        (each.shape for name, each in feed.items() if each.ndim == 4 and each.size and not is_cache(name)), None
    )
    # Beside token ids, four axes with more channels than a picture has are a decoder's keys or values.
    tokens = any(array.dtype.kind == "i" and array.ndim == 2 for array in feed.values())
    if shape is None or (tokens and not {shape[1], shape[3]} & {1, 3}):
        return None
    height, width = shape[1:3] if shape[3] in (1, 3) and shape[1] not in (1, 3) else shape[2:]
    return Placement((width, height), (width, height), (width, height))
