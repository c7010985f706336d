"""Sharing numpy work between the cores."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

MAX_THREADS = 16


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
