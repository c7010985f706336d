"""TensorRT's debug listener: its base class, and copying a tensor while TensorRT still holds it."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.runtime.callbacks import implement
from trtkit.runtime.cuda.device import Bytes, current_device
from trtkit.runtime.cuda.driver import why_no_gpu
from trtkit.runtime.dtypes import PACKED
from trtkit.runtime.log import cause, collect_errors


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
