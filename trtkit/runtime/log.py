"""TensorRT's log, passed to Python's `logging` as `trtkit.tensorrt`, whose level is the severity threshold.

Its errors are collected too, and quoted as plain text in trtkit's own.
"""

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

log = logging.getLogger("trtkit.tensorrt")

MAX_REASON = 600  # characters: a few lines of a terminal
_LEVELS = {
    "INTERNAL_ERROR": logging.CRITICAL,
    "ERROR": logging.ERROR,
    "WARNING": logging.WARNING,
    "INFO": logging.INFO,
    "VERBOSE": logging.DEBUG,
}
_HARMLESS = "The timing cache will not be used!"  # 8.6.0 says so of Myelin's part, and reuses the other timings
_collectors: dict[object, list[str]] = {}
_quiet: set[object] = set()
_lock = threading.Lock()

_NOISE = re.compile(
    "|".join(
        (
            r"\[\w+\.cpp::catchCudaError.*",  # what RTX adds to any error where there is no GPU
            r"\[\w+\.(?:cpp|h)::\w+::\d+\] ",
            r"\.? ?In \w+ at /\S+?:\d+",
            r"(?:I\w+::\w+: )?Error Code \d+: ",
            r"Invalid Node - \S+ ",
        )
    )
)
# The parser prints the C++ condition that failed, and then a sentence.
_ASSERTION = re.compile(r'(?:Assertion failed: |^\().* && "(?P<quoted>.*)"|Assertion failed: .*?[^:]: (?P<plain>.*)')


def logger_of(backend: Backend) -> Any:
    return _logger(backend.trt.ILogger)


@functools.cache
def _logger(base: type) -> Any:
    """Return the one logger, since TensorRT keeps the first that it is given for the life of the process."""

    class Logger(base):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS.get(severity.name, logging.INFO)
            if _HARMLESS in message:
                level = min(level, logging.INFO)
            if level >= logging.ERROR:
                with _lock:
                    for errors in _collectors.values():
                        errors.append(message)
            log.log(logging.DEBUG if _quiet else level, "%s", message)

    return Logger()


@contextmanager
def collect_errors(quiet: bool = False) -> Iterator[list[str]]:
    """Collect the errors logged in the block, which explain a failure but do not prove one. `quiet` hides them."""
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
    """Return the first error as plain text, skipping the CUDA error 35 that RTX adds to all where there is no GPU."""
    relevant = [error for error in errors if "CUDA error 35" not in error] or errors
    return plain_reason(relevant[0])[:MAX_REASON] if relevant else "it gave no reason (try --verbose)"


def needs_newer_driver(errors: list[str]) -> bool:
    """Return whether CUDA's runtime gave cudaErrorInsufficientDriver, which is number 35."""
    return any(re.search(r"(?i)(cuda ?error|failure with error):? 35\b", error) for error in errors)


def not_started(backend: Backend, errors: list[str]) -> UnsupportedError:
    """Return the error for a null builder or runtime. The usual cause is a driver too old for TensorRT's CUDA."""
    if needs_newer_driver(errors) and (cuda := driver_cuda()):
        return UnsupportedError(f"{backend} could not start. {too_old(cuda, [backend.package])}")
    return UnsupportedError(f"{backend} could not start: {cause(errors)}. Run `trtkit doctor`.")


def plain_reason(text: str) -> str:
    """Return an error message without its source locations, error codes and C++ conditions."""
    text = _NOISE.sub("", " ".join(text.split()))
    text = _ASSERTION.sub(lambda match: match["quoted"] or match["plain"], text).strip()
    text = re.sub(r"^(?:API Usage|Internal) Error \((.*)\)$", r"\1", text)
    return text.rstrip(".! ")
