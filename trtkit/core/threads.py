"""Sharing numpy work between the cores."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from threadpoolctl import threadpool_limits

MAX_THREADS = 16  # each thread holds its own piece of the work, so this bounds the memory on a large server
Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread, since its idle threads spin, and starve ours and onnxruntime's."""
    with threadpool_limits(1, "blas"):
        yield


@contextmanager
def thread_pool(count: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool, of a thread per core by default. What has not started when the block ends is dropped."""
    pool = ThreadPoolExecutor(count or thread_count(), thread_name_prefix="trtkit")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result]:
    """Yield as `map` does, on that many threads, each of which runs at most one item ahead of the caller."""
    pending: deque[Future[Result]] = deque()
    with thread_pool(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
