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
def serial_blas() -> Iterator[None]:
    """BLAS's idle threads spin, and starve ours and onnxruntime's."""
    with threadpool_limits(1, "blas"):
        yield


@contextmanager
def thread_pool(count: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """A thread per core, by default. What has not started when the block ends is dropped."""
    pool = ThreadPoolExecutor(count or thread_count(), thread_name_prefix="trtkit")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """`map` on that many threads, which runs ahead of the caller by no more than one item each."""
    pending: deque[Future[Result]] = deque()
    with thread_pool(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
