"""A stand-in for `cuda.bindings.driver`. Work is done at once in the host's memory, and only its time is queued."""

import ctypes
import functools
import itertools
import threading
from enum import IntEnum
from types import SimpleNamespace

import numpy as np

CALL_MS = 0.002
CUresult = IntEnum(
    "CUresult",
    "CUDA_SUCCESS CUDA_ERROR_INVALID_VALUE CUDA_ERROR_INVALID_CONTEXT CUDA_ERROR_NOT_READY CUDA_ERROR_NOT_FOUND "
    "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
    start=0,
)
_PRIMARY, _BINS = 1, 1 << 15


class CudaError(Exception):
    """Its argument is the status."""


def _entry(method, needs_context=True):
    """The bindings return a status and then the result."""

    @functools.wraps(method)
    def function(driver, *arguments):
        if driver.gpu is None:
            raise RuntimeError("Failed to dlopen libcuda.so.1")
        try:
            if needs_context:
                driver.require_context()
            return CUresult.CUDA_SUCCESS, method(driver, *arguments)
        except CudaError as error:
            return error.args[0], None

    return function


_global_entry = functools.partial(_entry, needs_context=False)


def _number(version):
    major, minor = map(int, version.split("."))
    return major * 1000 + minor * 10


class Driver:
    """`now` is the host's clock in milliseconds, and `copy_ms` what an upload takes; a download takes a tenth.

    `live` has whatever is not freed, by its handle. A stream or an event is the moment at which its work ends.
    """

    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT=2,
    )
    CUpointer_attribute = SimpleNamespace(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9)
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)

    def __init__(self, gpu, cuda="13.0", bindings="13.0"):
        self.gpu, self.version, self.CUDA_VERSION = gpu, _number(cuda), _number(bindings)
        self.now, self.copy_ms, self.live = 0.0, 0.05, {}
        self._handles, self._thread, self._captures = itertools.count(16), threading.local(), {}
        self.default_stream, self.graph_launches = 0.0, 0

    # What the stand-in for TensorRT uses

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def require_context(self):
        if not self.contexts:
            raise CudaError(CUresult.CUDA_ERROR_INVALID_CONTEXT)

    def memory(self, pointer, size):
        """Those bytes, which must lie within one allocation."""
        for start, item in list(self.live.items()):
            if isinstance(item, np.ndarray) and start <= pointer <= start + item.size - size:
                return item[pointer - start :][:size]
        raise CudaError(CUresult.CUDA_ERROR_INVALID_VALUE)

    def submit(self, stream, work):
        """`work` returns the milliseconds that it takes. While the stream is captured, it goes into the graph."""
        if self.is_capturing(stream):
            self._captures[stream].append(work)
            return
        self.now += CALL_MS
        self._hold(stream, max(self.end_of(stream), self.now) + (work() or 0))

    def end_of(self, handle):
        return self.default_stream if handle == 1 else self.live[handle]

    def _hold(self, stream, until):
        if stream == 1:
            self.default_stream = until
        else:
            self.live[stream] = until

    def is_capturing(self, stream):
        return stream in self._captures

    def library(self):
        """What ctypes finds in libcuda."""
        if self.gpu is None:
            raise OSError("libcuda.so.1: cannot open shared object file")

        def get_version(reference):
            reference._obj.value = self.version
            return 0

        return SimpleNamespace(cuDriverGetVersion=get_version)

    # The device and its context

    cuInit = _global_entry(lambda self, flags: None)
    cuDriverGetVersion = _global_entry(lambda self: self.version)
    cuDeviceGetCount = _global_entry(lambda self: 1)
    cuDeviceGet = _global_entry(lambda self, index: index)
    cuDeviceGetName = _global_entry(lambda self, size, device: self.gpu.name.encode().ljust(size, b"\0"))
    cuDeviceGetPCIBusId = _global_entry(lambda self, length, device: b"0000:01:00.0".ljust(length, b"\0"))
    cuDeviceTotalMem = _global_entry(lambda self, device: self.gpu.memory)
    cuDevicePrimaryCtxRetain = _global_entry(lambda self, device: self.CUcontext(_PRIMARY))
    cuCtxPushCurrent = _global_entry(lambda self, context: self.contexts.append(context.handle))
    cuCtxPopCurrent = _entry(lambda self: self.contexts.pop())
    cuCtxGetCurrent = _global_entry(lambda self: self.contexts[-1] if self.contexts else 0)

    @staticmethod
    def CUcontext(handle):
        """No integer, so that the real bindings could never take it for an address."""
        return SimpleNamespace(handle=handle)

    @_global_entry
    def cuDeviceGetAttribute(self, attribute, device):
        return (*map(int, self.gpu.compute_capability.split(".")), self.gpu.multiprocessors)[attribute]

    # Memory

    def _create(self, item):
        handle = item.ctypes.data if isinstance(item, np.ndarray) else next(self._handles)
        self.live[handle] = item
        return handle

    @_entry
    def cuMemAlloc(self, size, flags=0):
        memory = np.full(size + 256, 0xFF, np.uint8)  # NaN, if it is read before it is written
        return self._create(memory[-memory.ctypes.data % 256 :][:size])

    @_entry
    def cuMemFree(self, handle):
        del self.live[handle]

    cuMemHostAlloc = cuMemAlloc
    cuMemFreeHost = cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = cuMemFree

    @_entry
    def cuMemcpyHtoDAsync(self, pointer, source, size, stream):
        self._copy(self.memory(pointer, size).ctypes.data, source, size, stream, self.copy_ms)

    @_entry
    def cuMemcpyDtoHAsync(self, target, pointer, size, stream):
        self._copy(target, self.memory(pointer, size).ctypes.data, size, stream, self.copy_ms / 10)

    @_entry
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._copy(*(self.memory(each, size).ctypes.data for each in (target, source)), size, stream, 0)

    @_entry
    def cuPointerGetAttribute(self, attribute, pointer):
        self.memory(pointer, 1)
        return 0

    def _copy(self, target, source, size, stream, ms):
        def work():
            ctypes.memmove(target, source, size)
            return ms

        self.submit(stream, work)

    @_entry
    def cuMemsetD8Async(self, pointer, value, size, stream):
        self.submit(stream, lambda: self.memory(pointer, size).fill(value))

    # Streams, events and graphs

    cuStreamCreate = cuEventCreate = _entry(lambda self, flags: self._create(0.0))
    cuGraphInstantiate = _entry(lambda self, graph, flags: self._create(self.live[graph]))

    @_entry
    def cuStreamSynchronize(self, handle):
        self.now = max(self.now, self.end_of(handle))

    cuEventSynchronize = cuStreamSynchronize

    @_entry
    def cuCtxSynchronize(self):
        self.now = max(self.now, self.default_stream, *(end for end in self.live.values() if isinstance(end, float)))

    @_entry
    def cuEventRecord(self, event, stream):
        assert event in self.live
        self.submit(stream, lambda: 0)
        self.live[event] = self.end_of(stream)

    @_entry
    def cuStreamWaitEvent(self, stream, event, flags):
        self._hold(stream, max(self.end_of(stream), self.live[event]))

    @_global_entry
    def cuEventElapsedTime(self, start, end):
        # As cuda-bindings 13.5 does on a libcuda that has nothing later than CUDA 12.6.
        if self.CUDA_VERSION >= 13000 and self.version < 12080:
            raise RuntimeError("function cuEventElapsedTime_v2 is not found")
        if end not in self.live:
            raise CudaError(CUresult.CUDA_ERROR_INVALID_VALUE)
        if self.live[end] > self.now:
            raise CudaError(CUresult.CUDA_ERROR_NOT_READY)
        return self.live[end] - self.live[start]

    @_entry
    def cuStreamBeginCapture(self, stream, mode):
        self._captures[stream] = []

    @_entry
    def cuStreamEndCapture(self, stream):
        """Work that is None stands for a call that a capture does not allow."""
        graph = self._captures.pop(stream)
        if None in graph:
            raise CudaError(CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        return self._create(graph)

    @_entry
    def cuGraphLaunch(self, graph, stream):
        self.graph_launches += 1
        self.submit(stream, lambda: sum(work() for work in self.live[graph]))

    # Kernels: only that of histogram.cu

    cuModuleLoadData = _entry(lambda self, ptx: ptx)

    @_entry
    def cuModuleGetFunction(self, module, name):
        if name != b"count":
            raise CudaError(CUresult.CUDA_ERROR_NOT_FOUND)
        return self._count

    @_entry
    def cuLaunchKernel(self, kernel, blocks, *launch):
        *_, stream, arguments, _ = launch
        table, share = (ctypes.c_uint64 * 2).from_address(arguments)
        table, share = ctypes.c_uint64.from_address(table).value, ctypes.c_uint32.from_address(share).value
        self.submit(stream, lambda: kernel(table, blocks // share))

    def _count(self, table, tensors):
        for values, size, row in self.memory(table, tensors * 24).view(np.uint64).reshape(-1, 3).tolist():
            magnitudes = self.memory(values, size * 4).view(np.uint32) & 0x7FFFFFFF
            counts = self.memory(row, (_BINS + 1) * 8).view(np.int64)
            counts[1:_BINS] += np.bincount(magnitudes >> 16, minlength=_BINS)[1:]
            counts[_BINS] = max(counts[_BINS], magnitudes[magnitudes < 0x7F800000].max(initial=0))
