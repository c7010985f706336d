"""Work on the CPU that goes on while TensorRT builds, and stands still while an engine is timed."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Condition
from typing import TypeVar

from trtkit.core import progress

Result = TypeVar("Result")
LONGEST_WAIT = 10  # seconds, for a job to reach its next step. A timing then starts beside it


class Abandoned(BaseException):
    """Ends a job whose result is no longer wanted. Like an interrupt, it passes the handlers of errors."""


class Background:
    """Runs jobs one after another on a thread. A job pauses or ends at the next step of its progress."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="trtkit-background")
        self._changed = Condition()
        self._busy = self._paused = self._closed = False

    def start(self, job: Callable[[], Result]) -> Future[Result]:
        def run() -> Result:
            try:
                self._step()
                with progress.at_each_step(self._step):
                    return job()
            finally:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()

        return self._pool.submit(run)

    @contextmanager
    def paused(self) -> Iterator[None]:
        try:
            with self._changed:
                self._paused = True
                self._changed.wait_for(lambda: not self._busy, LONGEST_WAIT)
            yield
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()

    def close(self) -> None:
        """Abandon the jobs that are not done, and wait until the thread has ended."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._pool.shutdown(cancel_futures=True)

    def _step(self) -> None:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or not self._paused)
            if self._closed:
                raise Abandoned
            self._busy = True
