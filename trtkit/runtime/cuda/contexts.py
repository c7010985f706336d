"""Opening a GPU's primary context, through pycuda or cuda-bindings."""

import functools
import importlib.util
import os

from trtkit.core.errors import InputError
from trtkit.runtime.cuda.device import Device
from trtkit.runtime.cuda.driver import call, driver, require_gpu
from trtkit.runtime.cuda.pycuda_device import PycudaDevice


def device_library() -> str:
    """Return `pycuda` or `cuda-bindings`: TRTKIT_DEVICE_LIBRARY's choice, or else pycuda if it is installed."""
    name = os.environ.get("TRTKIT_DEVICE_LIBRARY", "").strip()
    if name not in ("", "pycuda", "cuda-bindings"):
        raise InputError(f"TRTKIT_DEVICE_LIBRARY must be pycuda or cuda-bindings, not '{name}'.")
    return name or ("pycuda" if importlib.util.find_spec("pycuda") else "cuda-bindings")


def open_device(index: int = 0, purpose: str = "Running an engine") -> Device:
    """Return the primary context of a GPU, which is the one that torch and the CUDA runtime use."""
    require_gpu(index, purpose)
    return _open(driver(), index, device_library())


@functools.cache
def _open(bindings: object, index: int, library: str) -> Device:
    """Retain a primary context once for each `bindings`, since a context belongs to the bindings that made it."""
    context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))
    return Device(context) if library == "cuda-bindings" else PycudaDevice(context, index)
