"""Finding the packages that are for a newer CUDA than the driver, and so build engines but cannot run them."""

import functools
from importlib import metadata

from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.runtime.backend import Backend
from trtkit.runtime.cuda.contexts import device_library
from trtkit.runtime.cuda.driver import call, cuda_version, driver
from trtkit.runtime.cuda.machine import major_of, too_old
from trtkit.runtime.log import collect_errors, logger_of, needs_newer_driver


def driver_problem(backend: Backend) -> str | None:
    """Return the message for a driver that is too old to run engines, or None. It needs a GPU."""
    packages = too_new(backend)
    return too_old(cuda_version(), packages) if packages else None


def too_new(backend: Backend) -> list[str]:
    """Return the installed packages that need a newer driver."""
    return _too_new(backend, driver(), device_library())


@functools.cache
def _too_new(backend: Backend, bindings: object, library: str) -> list[str]:
    major = major_of(cuda_version())
    packages = [backend.package] if backend.can.builds_without_gpu and _rtx_is_too_new(backend, major) else []
    newer = getattr(bindings, "CUDA_VERSION", 0) // 1000 > major
    return [*packages, "cuda-bindings"] if newer and library == "cuda-bindings" and not _has_timers() else packages


def _rtx_is_too_new(backend: Backend, major: int) -> bool:
    """Return whether the loaded build of RTX, `-cu12` or the default `-cu13`, is for a later CUDA than `major`."""
    builds = [cuda for cuda in range(12, major + 3) if any(metadata.distributions(name=f"tensorrt-rtx-cu{cuda}-libs"))]
    if builds and not min(builds) <= major < max(builds):
        return min(builds) > major
    # One build has overwritten the other, or pip installed neither. RTX adds CUDA's state to any error, so make one.
    with collect_errors(quiet=True) as errors:
        backend.trt.Runtime(logger_of(backend)).deserialize_cuda_engine(bytes(256))
    return needs_newer_driver(errors)


def _has_timers() -> bool:
    """Return whether the driver can time events for these bindings.

    cuda-bindings 13 maps this call to cuEventElapsedTime_v2 of CUDA 12.8. trtkit's other calls are far older.
    """
    try:
        call("cuEventElapsedTime", 0, 0)
    except TrtkitError as error:  # a driver that has it refuses these events
        return not isinstance(error, UnsupportedError)
    return True
