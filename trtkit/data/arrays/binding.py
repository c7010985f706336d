"""Feeds of arrays as samples: binds them to inputs by name, and finds which axis counts samples."""

import hashlib
import logging
import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing, suggest
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.data.arrays.feeds import DiskFeed
from trtkit.data.arrays.storage import DiskArray, Spool
from trtkit.data.samples import batch_inputs, fixed_batch, is_float, is_mask, repeat_to, require_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Block:
    """One feed. Each array holds `pieces` of `shapes`, spread evenly over its samples."""

    label: str
    arrays: Mapping[str, DiskArray]
    shapes: Mapping[str, Dims]
    pieces: Mapping[str, int]
    samples: int
    whole: bool


class ArraySamples:
    def __init__(self, feeds: Iterable[tuple[str, DiskFeed]], inputs: Sequence[TensorSpec], spool: Spool) -> None:
        self._spool = spool  # its file lasts as long as it does
        self._inputs = inputs
        self._batched = batch_inputs(inputs)
        self._unused: set[str] = set()
        self._blocks = [self._divide(label, self._bind(label, feed)) for label, feed in feeds]
        self._starts = [0, *accumulate(block.samples for block in self._blocks)]
        if self._unused:
            log.warning("The data has arrays that no input takes: %s.", listing(sorted(self._unused)))
        for spec in inputs:
            given_bytes = any(block.arrays[spec.name].dtype == np.uint8 for block in self._blocks)
            if given_bytes and "float" in spec.dtype and not is_mask(spec.name):
                log.warning("The data for '%s' is uint8. It is used as it is, with no normalisation.", spec.name)

    def _bind(self, label: str, feed: DiskFeed) -> Mapping[str, DiskArray]:
        names = [spec.name for spec in self._inputs]
        if not isinstance(feed, DiskArray) and list(feed) == ["arr_0"] != names:
            feed = feed["arr_0"] or feed  # numpy.savez's name for an array that was given none
        if isinstance(feed, DiskArray):
            if len(names) != 1:
                raise InputError(
                    f"{label} is one array, and the model has {len(names)} inputs: {listing(names)}. "
                    "Give the arrays by name, in a .npz file or a dict."
                )
            return {names[0]: feed}
        for name in names:
            if name not in feed:
                raise InputError(f"{label} has no array for the input '{name}'. {suggest(name, feed)}")
        self._unused.update(set(feed) - set(names))
        return {name: array for name in names if (array := feed[name])}

    def _divide(self, label: str, arrays: Mapping[str, DiskArray]) -> _Block:
        shapes, pieces = {}, {}
        for spec in self._inputs:
            given, batched = arrays[spec.name].shape, spec.name in self._batched
            declared = spec.shape[1:] if batched else spec.shape
            # What comes before the sample's own axes counts samples: nothing, the batch, or a stack of batches.
            lead = len(given) - len(declared)
            if not 0 <= lead <= 1 + batched or any(
                want not in (-1, size) for want, size in zip(declared, given[lead:], strict=True)
            ):
                raise InputError(f"'{spec.name}' is {show(given)} in {label}, but the input is {show(spec.shape)}.")
            shapes[spec.name] = (1, *given[lead:]) if batched else given[lead:]
            require_size(spec, shapes[spec.name])
            pieces[spec.name] = math.prod(given[:lead])
        sizes = {pieces[name] for name in self._batched}
        as_declared = all(len(arrays[spec.name].shape) == len(spec.shape) for spec in self._inputs)
        if len(sizes) > 1 and as_declared and not fixed_batch(self._inputs):
            shapes = {name: array.shape for name, array in arrays.items()}
            return _Block(label, arrays, shapes, dict.fromkeys(arrays, 1), 1, whole=True)
        samples = max(sizes or pieces.values(), default=1)
        if len(sizes) > 1 or any(samples and (not count or samples % count) for count in pieces.values()):
            counts = ", ".join(f"{count} for '{name}'" for name, count in pieces.items())
            raise InputError(f"The arrays in {label} disagree on the number of samples: {counts}.")
        return _Block(label, arrays, shapes, pieces, samples, whole=not self._batched)

    def _find(self, index: int) -> tuple[_Block, int]:
        position = bisect_right(self._starts, index) - 1
        return self._blocks[position], index - self._starts[position]

    def __len__(self) -> int:
        return self._starts[-1]

    def label(self, index: int) -> str:
        block, row = self._find(index)
        return block.label if block.samples == 1 else f"{block.label}[{row}]"

    def shapes(self, index: int) -> Mapping[str, Dims]:
        return self._find(index)[0].shapes

    def kind(self, index: int) -> Hashable | None:
        block, row = self._find(index)
        if block.whole:
            return None
        # A batch has room for only one value of an input with no batch axis.
        shared = (_read(block, row, name) for name in block.arrays if name not in self._batched)
        return *block.shapes.values(), *(hashlib.sha256(value.tobytes()).digest() for value in shared)

    def adjoin(self, indices: Sequence[int]) -> bool:
        """Return whether `fill_all` can read these samples in one piece for each input."""
        block, row = self._find(indices[0])
        as_stored = all(
            block.pieces[spec.name] == block.samples and block.arrays[spec.name].dtype == spec.dtype
            for spec in self._inputs
        )
        in_a_row = list(indices) == list(range(indices[0], indices[0] + min(len(indices), block.samples - row)))
        return as_stored and in_a_row and len(self._batched) == len(self._inputs)

    def fill_all(self, indices: Sequence[int], feed: Mapping[str, Array]) -> None:
        block, row = self._find(indices[0])
        for name, out in feed.items():
            block.arrays[name].read(row, out, len(indices))
            if is_float(out.dtype) and not np.isfinite(out).all():
                for index, part in zip(indices, out[:, np.newaxis], strict=True):
                    self.fill(index, name, part)  # which names the sample

    def fill(self, index: int, name: str, out: Array) -> None:
        block, row = self._find(index)
        if (block.arrays[name].dtype, block.shapes[name]) == (out.dtype, out.shape):
            _read(block, row, name, out)
        else:
            values = repeat_to(_read(block, row, name), out.shape)
            with np.errstate(invalid="ignore", over="ignore"):
                out[...] = values
            if not is_float(out.dtype) and not np.array_equal(out, values):
                raise InputError(f"'{name}' has values in {self.label(index)} that its type, {out.dtype}, cannot hold.")
        if is_float(out.dtype) and not np.isfinite(out).all():
            if np.isnan(out).any():
                raise InputError(f"'{name}' has NaN in {self.label(index)}. Mend or remove that sample.")
            # An additive attention mask hides positions with minus infinity.
            if not is_mask(name) or (out == np.inf).any():
                raise InputError(
                    f"'{name}' has a value that is infinite as {out.dtype} in {self.label(index)}. "
                    "Mend or remove that sample."
                )


def _read(block: _Block, row: int, name: str, out: Array | None = None) -> Array:
    out = np.empty(block.shapes[name], block.arrays[name].dtype) if out is None else out
    block.arrays[name].read(row * block.pieces[name] // block.samples, out)
    return out
