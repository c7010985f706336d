"""Running jobs side by side until a deadline. Each has a process, since TensorRT may crash and cannot be stopped."""

import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from filelock import FileLock

from trtkit.core import progress
from trtkit.runtime.building.compile import BUILDING


def run_jobs(jobs: Mapping[Path, Callable[[], None]], at_once: int, deadline: float) -> Iterator[tuple[Path, str]]:
    """Run jobs, each named by its log. Yield those that end in time, with what went wrong, if anything.

    Those of one folder run in order, so that each finds the timings of the last.
    """
    waiting, running = list(jobs), dict[Path, BaseProcess]()
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            for log in list(waiting):
                if len(running) == at_once or any(log.parent == other.parent for other in running):
                    continue
                waiting.remove(log)
                log.write_text("")
                process = multiprocessing.get_context("spawn").Process(target=_logged, args=(jobs[log], log))
                process.start()
                running[log] = process
            ended = wait([each.sentinel for each in running.values()], min(left, 3600))
            for log in [log for log, each in running.items() if each.sentinel in ended]:
                running[log].join()
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                failure = f"exit {code}: {last} (see {log})" if (code := running.pop(log).exitcode) else ""
                print(f"{time.strftime('%X')} {log.parent.name} {log.stem}: {failure or 'done'}", file=sys.stderr)
                yield log, failure
    finally:
        for log, each in running.items():
            each.kill()
            each.join()
            print(f"{log.parent.name} {log.stem}: stopped", file=sys.stderr)


class Turns(logging.Handler):
    """Lets one process at a time into TensorRT's builder, since two would disturb each other's choice of kernels."""

    def __init__(self, lock: Path) -> None:
        super().__init__()
        self._turn, self.waited = FileLock(lock), 0.0

    def emit(self, record: logging.LogRecord) -> None:
        activity, asked = record.__dict__["activity"], time.monotonic()
        if activity.title == BUILDING and activity.finished:
            self._turn.release()
        elif activity.title == BUILDING and not self._turn.is_locked:
            self._turn.acquire()
            self.waited += time.monotonic() - asked

    @contextmanager
    def taken(self) -> Iterator[None]:
        level = progress.log.level
        progress.log.setLevel(logging.DEBUG)
        progress.log.addHandler(self)
        try:
            yield
        finally:
            progress.log.removeHandler(self)
            progress.log.setLevel(level)


def _logged(job: Callable[[], None], log: Path) -> None:
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.root.handlers[0].setLevel(logging.INFO)  # `Turns` has each step of progress logged
    logging.getLogger("trtkit.tensorrt").setLevel(logging.ERROR)
    job()
