"""Refusing data that would calibrate a wrong engine, or pass a gate that it should not."""

import hashlib
import logging
from collections.abc import Iterator

import numpy as np

from trtkit.core import progress
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.shapes import opt_shapes
from trtkit.data.dataset import Dataset, batch_inputs
from trtkit.evaluation.corners import label_of
from trtkit.execution.workload import Workload

log = logging.getLogger(__name__)

ALIKE = 0.01  # of a sample's own spread: what a still camera's noise comes to
MIN_FLAT_SIZE = 64  # values; a sample with fewer may be a few features that are rightly all equal


def require_fitting(workload: Workload, data: Dataset, gated: bool) -> None:
    """Warn of arrays whose sizes the engine does not take, or fail if a gate has no others. The batch may differ."""
    batched = batch_inputs(data.inputs)
    sizes = [opt_shapes(data.subset([i]).profile(1)) for i in range(len(data))]
    unfit = [
        shapes
        for shapes in sizes
        if not any(
            all(
                profile[name].holds((profile[name].min[0], *shape[1:]) if name in batched else shape)
                for name, shape in shapes.items()
            )
            for profile in workload.profiles
        )
    ]
    if not unfit:
        return
    takes = " ".join(f"{name}:{ranges}" for name, ranges in workload.profiles[0].items())
    fault = f"have sizes that the engine does not take, such as {label_of(unfit[0])} where it takes {takes}"
    remedy = "Give data of the engine's sizes, or widen --shape."
    if gated and len(unfit) == len(data):
        raise InputError(f"All the samples {fault}, so they cannot judge a gate. {remedy}")
    log.warning("%d of the %d samples %s. %s", len(unfit), len(data), fault, remedy)


def require_variety(data: Dataset, gated: bool) -> bool:
    """Return whether the samples differ. If not, their ranges suit them alone, and they would never show it."""
    if len(data) < 2:
        return True
    order = np.random.default_rng(0).permutation(len(data)).tolist()
    first, alike, flat = None, True, True
    for arrays in _samples(data.subset(order)):
        first = first or arrays
        alike = alike and all(map(_are_alike, arrays, first))
        flat = flat and max(array.size for array in arrays) >= MIN_FLAT_SIZE and all(map(_is_flat, arrays))
        if not (alike or flat):
            return True
    fault = "all the samples are the same, or nearly" if alike else "each sample is one value or one colour all over"
    message = f"The data is too uniform to calibrate from: {fault}. Give samples like those that the model will see."
    if gated and alike:
        raise InputError(message)
    log.warning("%s", message)
    return not alike


def without_copies(data: Dataset, *others: Dataset) -> Dataset:
    """Return the samples that none of the `others` has."""
    with progress.track("Looking for copies among the samples", sum(map(len, (data, *others)))) as advance:

        def digests(source: Dataset) -> Iterator[bytes]:
            for arrays in _samples(source):
                yield b"".join(hashlib.sha256(array.tobytes()).digest() for array in arrays)
                advance(1)

        known = {digest for other in others for digest in digests(other)}
        step = 1 + data.paired  # a pair with one such text goes whole
        copies = {index // step for index, digest in enumerate(digests(data)) if digest in known}
        fresh = data.subset(index for index in range(len(data)) if index // step not in copies)
    if 0 < len(fresh) < len(data):
        log.info("%d samples are left out of the check, as they are copies of others.", len(data) - len(fresh))
    return fresh


def _samples(data: Dataset) -> Iterator[list[Array]]:
    batched = batch_inputs(data.inputs)
    for batch in data.by_convention()[0].batches(1):
        for row in range(batch.count):
            yield [each[row] if name in batched and not batch.whole else each for name, each in batch.feed.items()]


def _are_alike(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype.kind in "ib":  # a token that differs is no small change
        return np.array_equal(first, second)
    ours, theirs = (np.nan_to_num(array.astype(np.float64), neginf=-1e4) for array in (first, second))
    return bool(not ours.size or np.abs(ours - theirs).max() <= ALIKE * np.ptp(ours))


def _is_flat(array: Array) -> bool:
    """Return whether it is one value, or one for each of three channels."""
    planes = [array.reshape(1, -1)]
    planes += [np.moveaxis(array, axis, 0).reshape(3, -1) for axis in range(array.ndim) if array.shape[axis] == 3]
    return any(bool((each == each[:, :1]).all()) for each in planes)
