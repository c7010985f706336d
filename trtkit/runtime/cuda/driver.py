"""NVIDIA's driver through cuda-bindings, and the GPUs that it lists."""

import functools
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.runtime.cuda.machine import driver_cuda, too_old


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: str
    memory: int
    multiprocessors: int

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


def driver() -> Any:
    return sys.modules.get("cuda.bindings.driver") or import_module("cuda.bindings.driver")  # the first is quicker


def call(function: str, *arguments: Any) -> Any:
    """Call one of the driver's functions and return its result. A status other than success is an error."""
    try:
        status, *results = getattr(driver(), function)(*arguments)
    except RuntimeError as error:  # the bindings look each function up in the driver, in the version that they know
        if not (cuda := driver_cuda()):
            raise
        raise UnsupportedError(too_old(cuda, ["cuda-bindings"])) from error
    if int(status):
        raise TrtkitError(f"CUDA's {function} failed with {status.name}.")
    return results[0] if results else None


def why_no_gpu() -> str | None:
    """Return why no GPU can be used, as a clause, or None if one can."""
    try:
        return _start(driver())
    except ImportError:
        return "cuda-bindings is not installed"


@functools.cache
def _start(bindings: object) -> str | None:
    """Initialize the driver, and return why it has no GPU, or None. Cached, since looking for a driver is slow."""
    try:
        call("cuInit", 0)
        return None if call("cuDeviceGetCount") else "the driver lists no device"
    except TrtkitError as error:
        return str(error).rstrip(".")
    except Exception:  # the type raised for a missing driver differs between releases of cuda-bindings
        return "no NVIDIA driver was found"


def cuda_version() -> str:
    """Return the newest CUDA that the driver supports."""
    version = call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


def gpus() -> list[Gpu]:
    """Return every visible GPU. This creates no context."""
    return [] if why_no_gpu() else [_describe(call("cuDeviceGet", i)) for i in range(call("cuDeviceGetCount"))]


def _describe(device: Any) -> Gpu:
    def attribute(name: str) -> int:
        key = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, device))

    return Gpu(
        name=call("cuDeviceGetName", 256, device).split(b"\0")[0].decode().strip(),
        compute_capability=f"{attribute('COMPUTE_CAPABILITY_MAJOR')}.{attribute('COMPUTE_CAPABILITY_MINOR')}",
        memory=int(call("cuDeviceTotalMem", device)),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
    )


def find_gpu(index: int) -> Gpu | None:
    """Return the GPU with that index, or None on a machine that has none."""
    found = gpus()
    if index and not 0 <= index < len(found):
        raise UnsupportedError(f"There is no GPU {index}: this machine shows {len(found)}. Choose another --device.")
    return found[index] if found else None


def require_gpu(index: int, purpose: str) -> Gpu:
    gpu = find_gpu(index)
    if gpu is None:
        raise UnsupportedError(f"{purpose} needs an NVIDIA GPU, but {why_no_gpu()}. Run it on a machine with one.")
    return gpu
