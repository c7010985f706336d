"""Debug tensors: TensorRT's listener, copying a tensor while TensorRT holds it, and an engine that hands them over."""

import ctypes
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.shapes import Dims
from trtkit.runtime.callbacks import implement
from trtkit.runtime.cuda.device import Bytes, current_device
from trtkit.runtime.cuda.driver import why_no_gpu
from trtkit.runtime.dtypes import PACKED, numpy_type
from trtkit.runtime.inference.execution import Execution
from trtkit.runtime.inference.loading import load_engine
from trtkit.runtime.log import cause, collect_errors
from trtkit.spec.build import built_with
from trtkit.spec.options import BuilderOptions

Sink = Callable[[str, np.dtype[Any], Dims, Callable[[], Bytes]], None]
"""Takes a tensor's name, type and shape, and a function that copies its bytes, valid until the sink returns."""


def make_listener(trt: Any, callback: Callable[..., Any]) -> Any:
    """Return an `IDebugListener` of the module `trt`. Keep it alive, since not every TensorRT does."""
    if not hasattr(trt, "IDebugListener"):
        raise UnsupportedError(
            "This TensorRT has no debug listener. Make the tensors outputs of the network, as "
            "`trtkit build --debug-tensor` does, and pass their arrays to DebugWriter.write."
        )
    return implement(trt.IDebugListener, {"process_debug_tensor": callback})


def listen(context: Any, callback: Callable[..., Any], unfused: bool = True) -> Any:
    """Turn on every debug tensor of an execution context. Keep the listener that is returned while it runs."""
    # The listener must come from the same bindings as the context, whichever of them the user imported.
    listener = make_listener(sys.modules[type(context).__module__], callback)
    with collect_errors() as errors:
        if not context.set_debug_listener(listener):
            raise TrtkitError(f"TensorRT refused the debug listener: {cause(errors)}.")
        # Either may be refused by an engine without that kind of mark. Silence is reported after the run.
        context.set_all_tensors_debug_state(True)
        if unfused and hasattr(type(context), "unfused_tensors_debug_state"):
            context.unfused_tensors_debug_state = True
    return listener


def copy_tensor(address: int, on_host: bool, dtype: np.dtype[Any], shape: Sequence[int], stream: int) -> Bytes:
    """Copy a tensor's bytes to the host, after the work that is already on `stream`."""
    count = math.prod(shape)
    data = np.empty((count + 1) // 2 if dtype.name in PACKED else count * dtype.itemsize, np.uint8)
    if not data.size:
        return data
    if not address:
        raise TrtkitError("TensorRT gave a debug tensor with no address. Leave that tensor unmarked.")
    if on_host:
        if not why_no_gpu():
            # The stream may still be filling the host's memory. A thread with no context has no such work.
            with suppress(TrtkitError):
                current_device().synchronize(stream)
        ctypes.memmove(data.ctypes.data, address, data.size)
    else:
        device = current_device()
        device.download(data, address, stream)
        device.synchronize(stream)
    return data


class DebugEngine:
    """An engine whose debug tensors arrive through the listener, or as outputs on TensorRT 8.6, which has none."""

    def __init__(self, path: PathLike, options: BuilderOptions) -> None:
        self.loaded = load_engine(path, options)
        self._listener: Any = None
        with self.loaded.device.active():
            self._execution = Execution(self.loaded)

    def run(self, feed: Mapping[str, ArrayLike], sink: Sink) -> set[str]:
        """Run once, and return the names that the listener reported. The sink gets those, then the other outputs."""
        execution, record = self._execution, self.loaded.record
        heard: set[str] = set()

        def hand_over(name: str, address: int, on_host: bool, dtype: np.dtype[Any], shape: Dims, stream: int) -> None:
            sink(name, dtype, shape, lambda: copy_tensor(address, on_host, dtype, shape, stream))

        def process(address: int, location: Any, data_type: Any, shape: Any, name: str, stream: int) -> bool:
            heard.add(name)
            hand_over(name, address, location.name == "HOST", numpy_type(data_type), tuple(shape), stream)
            return True

        with execution.device.active():
            execution.choose_profile(feed)
            execution.bind(feed)
            if self.loaded.backend.can.debug_listener:
                unfused = record is None or built_with(record).options.debug_unfused
                self._listener = listen(execution.context, execution.guard.wrap(process, on_failure=False), unfused)
            execution.upload()
            with execution.guard.watching():
                execution.enqueue()
                execution.device.synchronize(execution.stream)
            # The record lists the marked tensors in the order of the graph, which the outputs are not in.
            for name in dict.fromkeys([*(record.debug_tensors if record else ()), *execution.outputs]):
                if name in execution.outputs and name not in heard:
                    out = execution.outputs[name]
                    address = out.host().ctypes.data if out.on_host and out.nbytes else out.pointer
                    hand_over(name, address, out.on_host, out.dtype, out.shape, execution.stream)
        return heard

    def close(self) -> None:
        self.loaded.close_after(self._execution.close)
