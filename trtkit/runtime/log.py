"""TensorRT's log, passed to Python's `logging` as `trtkit.tensorrt`, whose level is the severity threshold."""

import functools
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trtkit.core.errors import UnsupportedError
from trtkit.runtime.backend import Backend
from trtkit.runtime.cuda.machine import driver_cuda, too_old
from trtkit.runtime.error_text import plain_reason

log = logging.getLogger("trtkit.tensorrt")

_LEVELS = {
    "INTERNAL_ERROR": logging.CRITICAL,
    "ERROR": logging.ERROR,
    "WARNING": logging.WARNING,
    "INFO": logging.INFO,
    "VERBOSE": logging.DEBUG,
}
_collectors: dict[object, list[str]] = {}
_quiet: set[object] = set()
_lock = threading.Lock()


def logger_of(backend: Backend) -> Any:
    return _logger(backend.trt.ILogger)


@functools.cache
def _logger(base: type) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process, so there is only one."""

    class Logger(base):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS.get(severity.name, logging.INFO)
            if level >= logging.ERROR:
                with _lock:
                    for errors in _collectors.values():
                        errors.append(message)
            log.log(logging.DEBUG if _quiet else level, "%s", message)

    return Logger()


@contextmanager
def collect_errors(quiet: bool = False) -> Iterator[list[str]]:
    """The errors logged during the block, which explain a failure but do not prove one. `quiet` shows none."""
    key = object()
    errors: list[str] = []
    with _lock:
        _collectors[key] = errors
        if quiet:
            _quiet.add(key)
    try:
        yield errors
    finally:
        with _lock:
            del _collectors[key]
            _quiet.discard(key)


def cause(errors: list[str]) -> str:
    """The first error is the cause. Without a GPU, RTX adds CUDA error 35 to whatever went wrong."""
    relevant = [error for error in errors if "CUDA error 35" not in error] or errors
    return plain_reason(relevant[0])[:600] if relevant else "it gave no reason (try --verbose)"


def needs_newer_driver(errors: list[str]) -> bool:
    """Whether CUDA's runtime gave cudaErrorInsufficientDriver, which is number 35."""
    return any(re.search(r"(?i)(cuda ?error|failure with error):? 35\b", error) for error in errors)


def not_started(backend: Backend, errors: list[str]) -> UnsupportedError:
    """For a null builder or runtime. The usual cause is a driver older than the CUDA that TensorRT was built for."""
    if needs_newer_driver(errors) and (cuda := driver_cuda()):
        return UnsupportedError(f"{backend} could not start. {too_old(cuda, [backend.package])}")
    return UnsupportedError(f"{backend} could not start: {cause(errors)}. Run `trtkit doctor`.")
