"""The process's standard output and error, which may be closed, full or a pipe that nobody reads."""

import io
import os
import sys
from typing import Any, TextIO


class Sink(io.FileIO):
    """A descriptor whose first failure is kept in `error`, so that the work goes on. Later writes are dropped."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "wb", closefd=False)
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                return super().write(data)
            except OSError as error:
                self.error = error
        return len(data)

    def seekable(self) -> bool:
        return False  # a position means nothing once writes are dropped


def fill_closed_descriptors() -> None:
    """Reopen the closed standard streams.

    Call this first, or the next file that is opened gets the number of a closed stream.
    """
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_WRONLY if descriptor == 2 else os.O_RDONLY)  # writing results must still fail


def take_over_streams() -> Sink:
    """Replace `sys.stdout` and `sys.stderr` with streams that never raise, and return the former's sink."""
    # TensorRT, plugins and data scripts print to descriptor 1. Only results may reach standard output.
    results = Sink(os.dup(1))
    os.dup2(2, 1)
    sys.stdout, sys.stderr = _as_text(results, sys.stdout), _as_text(Sink(2), sys.stderr)
    return results


def _as_text(sink: Sink, like: TextIO | None) -> TextIO:
    encoding = like.encoding if like else None
    return io.TextIOWrapper(io.BufferedWriter(sink), encoding, "backslashreplace", line_buffering=True)
