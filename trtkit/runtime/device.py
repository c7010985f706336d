"""The GPU through cuda-bindings. Pointers, streams, events and graphs are plain integers."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.core.errors import InputError, TrtkitError, UnsupportedError

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: str
    memory: int
    multiprocessors: int

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if int(status):
        raise TrtkitError(f"CUDA's {function} failed with {status.name}.")
    return results[0] if results else None


@functools.cache
def why_no_gpu() -> str | None:
    try:
        _call("cuInit", 0)
        return None if _call("cuDeviceGetCount") else "the driver lists no device"
    except ImportError:
        return "cuda-bindings is not installed"
    except TrtkitError as error:
        return str(error).rstrip(".")
    except Exception:  # the type raised for a missing driver differs between releases of cuda-bindings
        return "no NVIDIA driver was found"


def cuda_version() -> str:
    """The newest CUDA that the driver supports."""
    version = _call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


def gpus() -> list[Gpu]:
    """Every visible GPU. This creates no context."""
    return [] if why_no_gpu() else [_describe(_call("cuDeviceGet", i)) for i in range(_call("cuDeviceGetCount"))]


def _describe(device: Any) -> Gpu:
    def attribute(name: str) -> int:
        key = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", key, device))

    return Gpu(
        name=_call("cuDeviceGetName", 256, device).split(b"\0")[0].decode().strip(),
        compute_capability=f"{attribute('COMPUTE_CAPABILITY_MAJOR')}.{attribute('COMPUTE_CAPABILITY_MINOR')}",
        memory=int(_call("cuDeviceTotalMem", device)),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
    )


def find_gpu(index: int) -> Gpu | None:
    """The GPU with that index, or None on a machine that has none."""
    found = gpus()
    if index and not 0 <= index < len(found):
        raise UnsupportedError(f"There is no GPU {index}: this machine shows {len(found)}. Choose another --device.")
    return found[index] if found else None


def require_gpu(index: int, purpose: str) -> Gpu:
    gpu = find_gpu(index)
    if gpu is None:
        raise UnsupportedError(f"{purpose} needs an NVIDIA GPU, but {why_no_gpu()}. Run it on a machine with one.")
    return gpu


def device_library() -> str:
    name = os.environ.get("TRTKIT_DEVICE_LIBRARY", "").strip()
    if name not in ("", "pycuda", "cuda-bindings"):
        raise InputError(f"TRTKIT_DEVICE_LIBRARY must be pycuda or cuda-bindings, not '{name}'.")
    return name or ("pycuda" if importlib.util.find_spec("pycuda") else "cuda-bindings")


def open_device(index: int = 0, purpose: str = "Running an engine") -> "Device":
    """The primary context of a GPU, which is the one that torch and the CUDA runtime use."""
    require_gpu(index, purpose)
    return _open(index, device_library())


@functools.cache
def _open(index: int, library: str) -> "Device":
    context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
    if library == "cuda-bindings":
        return Device(context)
    from trtkit.runtime.pycuda_device import PycudaDevice

    return PycudaDevice(context, index)


def current_device() -> "Device":
    """The calling thread's context. For callbacks, which may run in a context that the user's program made."""
    return _in_context(int(_call("cuCtxGetCurrent")))


@functools.cache
def _in_context(handle: int) -> "Device":
    return Device(_driver().CUcontext(handle))


class Device:
    """One CUDA context. Call everything inside `with device.active():`, and free what you create."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._functions: dict[tuple[str, str], Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver().cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return int(_call("cuMemAlloc", max(size, 1)))

    def free(self, pointer: int) -> None:
        _driver().cuMemFree(pointer)  # unchecked like every release, which must not hide an earlier error

    def allocate_pinned(self, size: int) -> Bytes:
        """Page-locked host memory. No view of it may be used after `free_pinned`."""
        size = max(size, 1)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(_call("cuMemHostAlloc", size, 0))))

    def free_pinned(self, buffer: Bytes) -> None:
        _driver().cuMemFreeHost(buffer.ctypes.data)

    def create_stream(self) -> int:
        return int(_call("cuStreamCreate", 1))  # non-blocking: independent of the default stream

    def free_stream(self, stream: int) -> None:
        _driver().cuStreamDestroy(stream)

    def synchronize(self, stream: int) -> None:
        _call("cuStreamSynchronize", stream)

    def upload(self, pointer: int, source: NDArray[Any], stream: int) -> None:
        if source.nbytes:
            _call("cuMemcpyHtoDAsync", pointer, source.ctypes.data, source.nbytes, stream)

    def download(self, target: NDArray[Any], pointer: int, stream: int) -> None:
        if target.nbytes:
            _call("cuMemcpyDtoHAsync", target.ctypes.data, pointer, target.nbytes, stream)

    def zero(self, pointer: int, size: int, stream: int) -> None:
        _call("cuMemsetD8Async", pointer, 0, size, stream)

    def create_event(self) -> int:
        return int(_call("cuEventCreate", 0))

    def free_event(self, event: int) -> None:
        _driver().cuEventDestroy(event)

    def record(self, event: int, stream: int) -> None:
        _call("cuEventRecord", event, stream)

    def wait(self, event: int) -> None:
        """Block the host until the event."""
        _call("cuEventSynchronize", event)

    def order_after(self, stream: int, event: int) -> None:
        """Hold the stream's later work until the event."""
        _call("cuStreamWaitEvent", stream, event, 0)

    def elapsed_ms(self, start: int, end: int) -> float:
        return float(_call("cuEventElapsedTime", start, end))

    def capture(self, stream: int, enqueue: Callable[[], object]) -> int:
        """What `enqueue` puts on the stream, as a CUDA graph."""
        _call("cuStreamBeginCapture", stream, _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        except BaseException:
            _driver().cuStreamEndCapture(stream)
            raise
        graph = _call("cuStreamEndCapture", stream)
        try:
            return int(_call("cuGraphInstantiate", graph, 0))
        finally:
            _driver().cuGraphDestroy(graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        _call("cuGraphLaunch", graph, stream)

    def free_graph(self, graph: int) -> None:
        _driver().cuGraphExecDestroy(graph)

    def launch(
        self, ptx: str, name: str, blocks: int, threads: int, arguments: Sequence[np.generic], stream: int
    ) -> None:
        """Start a kernel of a PTX module. Arguments are numpy scalars; a pointer is an `np.uint64`."""
        if (ptx, name) not in self._functions:
            module = _call("cuModuleLoadData", ptx.encode() + b"\0")
            self._functions[ptx, name] = _call("cuModuleGetFunction", module, name.encode())
        values = [np.array([argument]) for argument in arguments]
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        function = self._functions[ptx, name]
        _call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, addresses.ctypes.data, 0)
