"""Results that stay on the GPU, and the reuse of their memory once nobody holds them."""

import math
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.core.shapes import Dims, show
from trtkit.runtime.cuda import dlpack
from trtkit.runtime.cuda.device import Device
from trtkit.runtime.cuda.interop import DEFAULT_STREAM

# Below _SPARE free blocks, a new one is better than waiting for their readers. _MOST_SPARE bounds the idle memory.
_SPARE, _MOST_SPARE = 4, 8


@dataclass(eq=False)
class _Block:
    """A piece of GPU memory. `readers` are the streams on which work that reads it may still be queued."""

    pointer: int
    capacity: int
    readers: set[int] = field(default_factory=set)


class ResultPool:
    """The memory for one context's results, and the order of its calls across streams. Use it in the active device."""

    def __init__(self, device: Device, index: int) -> None:
        self.device, self.index = device, index
        self._free: dict[str, list[_Block]] = {}
        self._done, self._marker = device.create_event(), device.create_event()
        self._pending = self._closed = False
        # Results are shared and collected in any thread, the latter even while this lock is held.
        self._lock = threading.RLock()

    def take(self, name: str, shape: Dims, dtype: np.dtype[Any], stream: int, callers: object) -> "GpuTensor":
        """Return a tensor that `stream` may write. `callers` is the caller's object for the stream, if any."""
        size, free = math.prod(shape) * dtype.itemsize, self._free.setdefault(name, [])
        harmless = {stream, DEFAULT_STREAM}
        # The last one given back comes first, so that addresses repeat and a graph can be replayed.
        block = next((each for each in reversed(free) if each.capacity >= size and each.readers <= harmless), None)
        if len(free) >= (_MOST_SPARE if block else _SPARE):
            block = self._tidy(free, size)
        if block is None:
            block = _Block(self.device.allocate(size), size)
        else:
            free.remove(block)
            if DEFAULT_STREAM in block.readers:
                self.order(stream, DEFAULT_STREAM)
        block.readers = set() if callers is None else {stream}
        return GpuTensor(self, name, block, shape, dtype, None if callers is None else stream, callers)

    def _tidy(self, free: list[_Block], size: int) -> _Block | None:
        """Free the small and the surplus blocks. It waits for the whole GPU, as a reader's stream may be gone."""
        blocks = list(free)
        self.device.synchronize_all()
        kept = [block for block in blocks if block.capacity >= size][:_SPARE]
        for block in blocks:
            block.readers.clear()
            if block not in kept:
                free.remove(block)
                self.device.free(block.pointer)
        return kept[0] if kept else None

    def give_back(self, name: str, block: _Block) -> None:
        """Take back the memory of a tensor that has been collected."""
        with self._lock:
            if not self._closed:
                self._free[name].append(block)
            elif not sys.is_finalizing():
                with self.device.active():
                    self.device.free(block.pointer)

    def order(self, stream: int, earlier: int) -> None:
        """Hold a stream's later work until what is now on the `earlier` one is done."""
        if stream != earlier:
            self.device.record(self._marker, earlier)
            self.device.order_after(stream, self._marker)

    def leave_running(self, stream: int) -> None:
        """Note that a call returns before its work on this stream has ended."""
        self.device.record(self._done, stream)
        self._pending = True

    def after_last_call(self, stream: int | None) -> None:
        """Make a stream, or with None the host, wait for the calls that were left running."""
        with self._lock:
            if self._pending and stream is not None:
                self.device.order_after(stream, self._done)
            elif self._pending:
                self._pending = False
                self.device.wait(self._done)

    def close(self) -> None:
        """Free the spare memory. Results that are still held stay valid, and free their own."""
        with self._lock:
            try:
                self.after_last_call(None)
            finally:
                self._closed = True
                for block in (block for free in self._free.values() for block in free):
                    self.device.free(block.pointer)
                self.device.free_event(self._done)
                self.device.free_event(self._marker)


class GpuTensor:
    """A result of `Engine.infer` on the GPU. `torch.from_dlpack` and `cupy.asarray` take it without a copy.

    Its memory is not used again while it, or any tensor that shares it, is alive.
    """

    __slots__ = ("__weakref__", "_block", "_name", "_pool", "_stream", "_stream_owner", "dtype", "pointer", "shape")

    def __init__(
        self,
        pool: ResultPool,
        name: str,
        block: _Block,
        shape: Dims,
        dtype: np.dtype[Any],
        stream: int | None,
        stream_owner: object,
    ) -> None:
        self.pointer, self.shape, self.dtype = block.pointer, shape, dtype
        self._pool, self._name, self._block, self._stream, self._stream_owner = pool, name, block, stream, stream_owner

    def __del__(self) -> None:
        self._pool.give_back(self._name, self._block)

    def __reduce__(self) -> Any:
        raise TypeError("A GpuTensor cannot be copied or pickled. Take its `.numpy()`.")

    def __repr__(self) -> str:
        return f"GpuTensor({self.dtype} {show(self.shape)} on GPU {self._pool.index})"

    def numpy(self) -> NDArray[Any]:
        """Wait for the result, and return a copy on the host."""
        array, device = np.empty(self.shape, self.dtype), self._pool.device
        with device.active():
            self._pool.after_last_call(None)
            device.download(array, self.pointer, DEFAULT_STREAM)
            device.synchronize(DEFAULT_STREAM)
        return array

    def __array__(self, *_: object, **__: object) -> NDArray[Any]:
        raise TypeError("A GpuTensor is on the GPU. `.numpy()` copies it to the host.")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype.name not in ("float32", "float16", "bool") and self.dtype.kind not in "iu":
            raise AttributeError(f"The CUDA Array Interface has no {self.dtype}. Use DLPack.")
        self._block.readers.add(DEFAULT_STREAM)  # the consumer does not say which it uses
        data = (self.pointer if math.prod(self.shape) else 0, False)
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": None}
        return {"version": 3, "data": data, "stream": self._stream, **layout}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._pool.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A GpuTensor is shared where it is, and never copied. `.numpy()` copies it to the host.")
        if stream != -1:  # by which the consumer takes the order upon itself
            reader = stream or DEFAULT_STREAM
            self._block.readers.add(reader)
            if self._stream not in (None, reader):
                with self._pool.device.active():
                    self._pool.after_last_call(reader)
        return dlpack.capsule_of(self.pointer, self.shape, self.dtype, self._pool.index, self)
