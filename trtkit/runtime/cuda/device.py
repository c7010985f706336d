"""The GPU through cuda-bindings. Pointers, streams, events and graphs are plain integers."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.runtime.cuda.driver import call, driver

Bytes = NDArray[np.uint8]
# Waiting for the whole context would invalidate a capture in another thread.
_capturing = threading.Lock()


def current_device() -> "Device":
    """Return the calling thread's context, for callbacks, which may run in one that the user's program made."""
    return _in_context(driver(), int(call("cuCtxGetCurrent")))


@functools.cache
def _in_context(bindings: Any, handle: int) -> "Device":
    return Device(bindings.CUcontext(handle))


class Device:
    """One CUDA context. Call everything inside `with device.active():`, and free what you create."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._functions: dict[tuple[str, str], Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            driver().cuCtxPopCurrent()

    def plain(self) -> "Device":
        """Return the same context through cuda-bindings alone."""
        return Device(self._context)

    def device_of(self, pointer: int) -> int | None:
        """Return the index of the GPU whose memory holds an address."""
        ordinal = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, index = driver().cuPointerGetAttribute(ordinal, pointer)
        return None if int(status) else int(index)

    def allocate(self, size: int) -> int:
        return int(call("cuMemAlloc", max(size, 1)))

    def free(self, pointer: int) -> None:
        driver().cuMemFree(pointer)  # unchecked like every release, which must not hide an earlier error

    def allocate_pinned(self, size: int) -> Bytes:
        """Allocate page-locked host memory. No view of it may be used after `free_pinned`."""
        size = max(size, 1)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(call("cuMemHostAlloc", size, 0))))

    def free_pinned(self, buffer: Bytes) -> None:
        driver().cuMemFreeHost(buffer.ctypes.data)

    def create_stream(self) -> int:
        return int(call("cuStreamCreate", 1))  # non-blocking: independent of the default stream

    def free_stream(self, stream: int) -> None:
        driver().cuStreamDestroy(stream)

    def owned_stream(self, stack: ExitStack) -> int:
        """Create a stream that `stack` waits for and frees."""
        stream = self.create_stream()
        stack.callback(self.free_stream, stream)
        stack.callback(self.synchronize, stream)
        return stream

    def synchronize(self, stream: int) -> None:
        call("cuStreamSynchronize", stream)

    def synchronize_all(self) -> None:
        with _capturing:
            call("cuCtxSynchronize")

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        if size:
            call("cuMemcpyDtoDAsync", target, source, size, stream)

    def upload(self, pointer: int, source: NDArray[Any], stream: int) -> None:
        if source.nbytes:
            call("cuMemcpyHtoDAsync", pointer, source.ctypes.data, source.nbytes, stream)

    def download(self, target: NDArray[Any], pointer: int, stream: int) -> None:
        if target.nbytes:
            call("cuMemcpyDtoHAsync", target.ctypes.data, pointer, target.nbytes, stream)

    def zero(self, pointer: int, size: int, stream: int) -> None:
        call("cuMemsetD8Async", pointer, 0, size, stream)

    def create_event(self) -> int:
        return int(call("cuEventCreate", 0))

    def free_event(self, event: int) -> None:
        driver().cuEventDestroy(event)

    def owned_event(self, stack: ExitStack) -> int:
        """Create an event that `stack` frees."""
        event = self.create_event()
        stack.callback(self.free_event, event)
        return event

    def record(self, event: int, stream: int) -> None:
        call("cuEventRecord", event, stream)

    def wait(self, event: int) -> None:
        """Block the host until the event."""
        call("cuEventSynchronize", event)

    def order_after(self, stream: int, event: int) -> None:
        """Hold the stream's later work until the event."""
        call("cuStreamWaitEvent", stream, event, 0)

    def elapsed_ms(self, start: int, end: int) -> float:
        return float(call("cuEventElapsedTime", start, end))

    def capture(self, stream: int, enqueue: Callable[[], object]) -> int:
        """Capture what `enqueue` puts on the stream, and return it as a CUDA graph."""
        with _capturing:
            call("cuStreamBeginCapture", stream, driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                enqueue()
            except BaseException:
                driver().cuStreamEndCapture(stream)
                raise
            graph = call("cuStreamEndCapture", stream)
        try:
            return int(call("cuGraphInstantiate", graph, 0))
        finally:
            driver().cuGraphDestroy(graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        call("cuGraphLaunch", graph, stream)

    def free_graph(self, graph: int) -> None:
        driver().cuGraphExecDestroy(graph)

    def launch(
        self, ptx: str, name: str, blocks: int, threads: int, arguments: Sequence[np.generic], stream: int
    ) -> None:
        """Start a kernel of a PTX module. Arguments are numpy scalars; a pointer is an `np.uint64`."""
        if (ptx, name) not in self._functions:
            module = call("cuModuleLoadData", ptx.encode() + b"\0")
            self._functions[ptx, name] = call("cuModuleGetFunction", module, name.encode())
        values = [np.array([argument]) for argument in arguments]
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        function = self._functions[ptx, name]
        call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, addresses.ctypes.data, 0)
