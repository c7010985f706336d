"""Other libraries' GPU tensors and streams, through DLPack and the CUDA Array Interface."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trtkit.core.errors import InputError
from trtkit.core.shapes import Dims, show
from trtkit.runtime.cuda import dlpack

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY, which is also how both protocols spell it


class Borrowed(NamedTuple):
    """Another library's contiguous GPU tensor, valid while `owner` lives. `device` is None if it does not say.

    Its values are ready once the work now on the stream `after` is done. That is None if the lender has seen to it.
    """

    pointer: int
    shape: Dims
    dtype: str
    device: int | None
    after: int | None
    writable: bool
    owner: object


def stream_handle(stream: Any) -> int:
    """Return the handle of an integer, or of a stream of torch, CuPy, pycuda or anything with `__cuda_stream__`."""
    if hasattr(stream, "__cuda_stream__"):
        found = stream.__cuda_stream__
        handle = (found() if callable(found) else found)[1]
    else:
        names = ("cuda_stream", "ptr", "handle")
        handle = next((getattr(stream, name) for name in names if hasattr(stream, name)), stream)
    if isinstance(handle, bool | float | np.ndarray) or not hasattr(handle, "__int__") or int(handle) < 0:
        raise InputError(f"`stream` must be a CUDA stream or its handle, not {stream!r}.")
    return int(handle) or DEFAULT_STREAM


def borrow(value: Any, title: str, stream: int, own_stream: bool) -> Borrowed | None:
    """Borrow a GPU tensor for use on `stream`, or return None if it is on the host. `title` names it in errors."""
    if isinstance(value, np.ndarray):
        return None
    try:
        if hasattr(value, "__dlpack_device__"):
            return _from_dlpack(value, title, stream)
        interface = getattr(value, "__cuda_array_interface__", None)
    except (BufferError, RuntimeError, TypeError) as error:  # as torch does for a tensor that requires a gradient
        raise InputError(f"{title} cannot be shared: {error}") from error
    if interface is None:
        return None
    (pointer, read_only), shape = interface["data"], tuple(interface["shape"])
    name, size = _type_of(interface["typestr"])
    if interface.get("mask") is not None:
        raise InputError(f"{title} has a mask, which an engine cannot apply. Fill it first.")
    _require_contiguous(title, shape, interface.get("strides"), size)
    # A lender that names no stream has most likely used the default one, unless the caller has a stream for it all.
    after = interface.get("stream") or (DEFAULT_STREAM if own_stream else None)
    return Borrowed(int(pointer or 0), shape, name, None, after, not read_only, value)


def _from_dlpack(value: Any, title: str, stream: int) -> Borrowed | None:
    kind, device = value.__dlpack_device__()
    if kind in dlpack.ON_HOST:
        return None
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise InputError(f"{title} is on a device that is not CUDA's (DLPack's type {int(kind)}). Move it to the GPU.")
    capsule = value.__dlpack__(stream=stream)  # which makes the stream wait for the values
    lent = dlpack.tensor_in(capsule)
    rank, strides = lent.ndim, lent.strides
    shape = tuple(lent.shape[:rank]) if rank else ()
    _require_contiguous(title, shape, strides[:rank] if strides else None, 1)
    name = dlpack.NAMES.get((lent.code, lent.bits * lent.lanes), f"of DLPack's type {lent.code}")
    return Borrowed((lent.data or 0) + lent.byte_offset, shape, name, device, None, True, capsule)


@functools.cache
def _type_of(text: str) -> tuple[str, int]:
    dtype = np.dtype(text)
    return dtype.name if dtype.isnative else f"big-endian {dtype.name}", dtype.itemsize


def _require_contiguous(title: str, shape: Dims, strides: Sequence[int] | None, step: int) -> None:
    if strides is None or not math.prod(shape):
        return
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step:
            raise InputError(
                f"{title} is {show(shape)} with the strides {tuple(strides)}, but the engine needs it in row-major "
                "order with no gaps. Make it contiguous, as torch's `.contiguous()` does."
            )
        step *= size
