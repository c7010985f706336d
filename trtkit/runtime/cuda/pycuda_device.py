"""A `Device` through pycuda. Graphs, and streams that pycuda did not make, still go through cuda-bindings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.runtime.cuda.device import Bytes, Device


class PycudaDevice(Device):
    def __init__(self, context: Any, index: int) -> None:
        super().__init__(context)
        try:
            from pycuda import driver
        except ImportError as error:
            raise UnsupportedError(
                f"pycuda is installed but does not load: {error}. Set TRTKIT_DEVICE_LIBRARY=cuda-bindings."
            ) from error
        driver.init()
        self._cuda = driver
        self._primary = driver.Device(index).retain_primary_context()
        self._memory: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}
        self._events: dict[int, Any] = {}
        self._kernels: dict[tuple[str, str], Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        # pycuda aborts the process if a thread ends with a context still pushed.
        self._primary.push()
        try:
            yield
        except self._cuda.Error as error:
            raise TrtkitError(f"CUDA failed: {error}.") from error
        finally:
            self._cuda.Context.pop()

    def allocate(self, size: int) -> int:
        allocation = self._cuda.mem_alloc(max(size, 1))
        self._memory[int(allocation)] = allocation
        return int(allocation)

    def free(self, pointer: int) -> None:
        with suppress(self._cuda.Error):
            self._memory.pop(pointer).free()

    def allocate_pinned(self, size: int) -> Bytes:
        buffer: Bytes = self._cuda.pagelocked_empty(max(size, 1), np.uint8)
        return buffer

    def free_pinned(self, buffer: Bytes) -> None:
        allocation: Any = buffer.base
        with suppress(self._cuda.Error):
            allocation.free()

    def create_stream(self) -> int:
        stream = self._cuda.Stream(1)
        self._streams[stream.handle] = stream
        return int(stream.handle)

    def free_stream(self, stream: int) -> None:
        del self._streams[stream]

    def synchronize(self, stream: int) -> None:
        if stream in self._streams:
            self._streams[stream].synchronize()
        else:
            super().synchronize(stream)

    def upload(self, pointer: int, source: NDArray[Any], stream: int) -> None:
        if stream in self._streams and source.nbytes:
            self._cuda.memcpy_htod_async(pointer, source.reshape(-1).view(np.uint8), self._streams[stream])
        else:
            super().upload(pointer, source, stream)

    def download(self, target: NDArray[Any], pointer: int, stream: int) -> None:
        if stream in self._streams and target.nbytes:
            self._cuda.memcpy_dtoh_async(target.reshape(-1).view(np.uint8), pointer, self._streams[stream])
        else:
            super().download(target, pointer, stream)

    def create_event(self) -> int:
        event = self._cuda.Event()
        self._events[id(event)] = event
        return id(event)

    def free_event(self, event: int) -> None:
        del self._events[event]

    def record(self, event: int, stream: int) -> None:
        self._events[event].record(self._streams[stream])

    def wait(self, event: int) -> None:
        self._events[event].synchronize()

    def order_after(self, stream: int, event: int) -> None:
        self._streams[stream].wait_for_event(self._events[event])

    def elapsed_ms(self, start: int, end: int) -> float:
        return float(self._events[end].time_since(self._events[start]))

    def launch(
        self, ptx: str, name: str, blocks: int, threads: int, arguments: Sequence[np.generic], stream: int
    ) -> None:
        if stream not in self._streams:
            return super().launch(ptx, name, blocks, threads, arguments, stream)
        if (ptx, name) not in self._kernels:
            module = self._cuda.module_from_buffer(ptx.encode() + b"\0")
            self._kernels[ptx, name] = module, module.get_function(name)
        _, kernel = self._kernels[ptx, name]
        kernel(*arguments, grid=(blocks, 1), block=(threads, 1, 1), stream=self._streams[stream])
