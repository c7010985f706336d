"""Running jobs side by side until a deadline. Each has a process, since TensorRT may crash and cannot be stopped."""

import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path


def run_jobs(jobs: Mapping[Path, Callable[[], None]], at_once: int, deadline: float) -> Iterator[tuple[Path, str]]:
    """Run jobs, each named by its log. Yield those that end in time, with what went wrong, if anything."""
    waiting, running = list(jobs), dict[Path, BaseProcess]()
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < at_once:
                (log := waiting.pop(0)).write_text("")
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


def _logged(job: Callable[[], None], log: Path) -> None:
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("trtkit.tensorrt").setLevel(logging.ERROR)
    job()
