"""Sharing numpy work between the cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from threadpoolctl import threadpool_limits

MAX_THREADS = 16
Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


@contextmanager
def workers() -> Iterator[ThreadPoolExecutor]:
    """A thread per core. BLAS is held to one, since its idle threads spin and starve onnxruntime's."""
    pool = ThreadPoolExecutor(thread_count(), thread_name_prefix="trtkit")
    with threadpool_limits(1, "blas"):
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def in_lanes(function: Callable[[Item], Result], items: Iterable[Item], lanes: int) -> Iterator[Result]:
    """`map` on that many threads, which runs ahead of the caller by no more than one item each."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(lanes, thread_name_prefix="trtkit-lane")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > lanes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
