"""The timing loop: inferences queued ahead of the GPU, each between two CUDA events."""

import math
import time
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.runtime.inference.execution import Execution
from trtkit.runtime.timing.bench import Bench, launcher
from trtkit.spec.options import flag

COLUMNS = (
    "stream",
    "enqueue_start", "enqueue_ms",
    "upload_start", "upload_ms",
    "compute_start", "compute_ms",
    "download_start", "download_ms",
)  # fmt: skip
MAX_ROWS = 1 << 18  # 18 MiB of rows, which still leaves over 1,000 of them beyond the 99th percentile
PROGRESS_QUERIES = 100  # between reports of progress, so that logging does not disturb the timing
MAX_STREAMS = 64  # each has a context and its memory, and one thread feeds them all


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How an engine is timed. Each field is the command-line option of the same name.

    `warmup` is in milliseconds and `duration` in seconds, as in trtexec. With neither `iterations` nor `duration` a
    run has at least 10 iterations and 3 seconds. `profile` defaults to the first that covers the shapes.
    """

    cuda_graph: bool = True
    transfers: bool = False
    streams: int = 1
    warmup: float = 200
    iterations: int | None = None
    duration: float | None = None
    profile: int | None = None
    runtime_cache: PathLike | None = None

    def __post_init__(self) -> None:
        for name, least in (("streams", 1), ("warmup", 0), ("iterations", 1), ("duration", 0), ("profile", 0)):
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise InputError(f"{flag(name)} must be a number from {least} up, not {value}.")
        if self.streams > MAX_STREAMS:
            raise InputError(f"--streams must be at most {MAX_STREAMS}, not {self.streams}.")

    @property
    def least_iterations(self) -> int:
        return self.iterations or 10

    @property
    def least_seconds(self) -> float:
        return self.duration if self.duration is not None else 0 if self.iterations else 3


@dataclass(frozen=True, eq=False)
class Timeline:
    """A row of COLUMNS for each query, in milliseconds. Of a long run, the rows are an even sample."""

    rows: NDArray[np.float64]
    queries: int
    span_ms: float

    def __getitem__(self, column: str) -> NDArray[np.float64]:
        return self.rows[:, COLUMNS.index(column)]


class _Rows:
    """Collects the queries' rows, and drops every other one whenever there are more than MAX_ROWS."""

    def __init__(self) -> None:
        self.values = array("d")
        self.queries, self.stride = 0, 1
        self.start, self.end = float("inf"), 0.0

    def add(self, row: tuple[float, ...]) -> None:
        self.start, self.end = min(self.start, row[3]), max(self.end, row[7] + row[8])
        if self.queries % self.stride == 0:
            self.values.extend(row)
            if len(self.values) > MAX_ROWS * len(COLUMNS):
                self.values, self.stride = array("d", self._table()[::2].tobytes()), self.stride * 2
        self.queries += 1

    def _table(self) -> NDArray[np.float64]:
        return np.array(self.values).reshape(-1, len(COLUMNS))

    def timeline(self) -> Timeline:
        return Timeline(self._table(), self.queries, self.end - self.start)


class _Queue:
    """One context's queries in flight. Transfers have streams of their own, and overlap other queries' compute."""

    def __init__(self, stack: ExitStack, index: int, execution: Execution, timing: Timing, rows: _Rows) -> None:
        self.index, self.execution, self.device, self.rows = index, execution, execution.device, rows
        execution.shorten_markers()
        self.launch = stack.enter_context(launcher(execution, timing.cuda_graph))
        self.copy_streams = [self.device.owned_stream(stack) for _ in range(2 if timing.transfers else 0)]
        # Deep enough that the GPU never waits for Python. Without a graph a query is hundreds of launches, and more
        # than two would fill the driver's queue, whose wait would count as enqueue time.
        depth, events = 4 if timing.cuda_graph else 2, 6 if timing.transfers else 2
        self.idle = [[self.device.owned_event(stack) for _ in range(events)] for _ in range(depth)]
        self.flying: deque[tuple[list[int], float, float, bool]] = deque()
        self.origin, self.zero = 0, 0.0

    def submit(self, counted: bool) -> None:
        if not self.idle:
            self.collect()
        device, stream, events = self.device, self.execution.stream, self.idle.pop()
        if self.copy_streams:
            self._copy(self.execution.upload, self.copy_streams[0], events[2], events[3])
            device.order_after(stream, events[3])
        device.record(events[0], stream)
        before = time.perf_counter()
        self.launch()
        after = time.perf_counter()
        device.record(events[1], stream)
        if self.copy_streams:
            device.order_after(self.copy_streams[1], events[1])
            self._copy(self.execution.download, self.copy_streams[1], events[4], events[5])
        self.flying.append((events, (before - self.zero) * 1e3, (after - before) * 1e3, counted))

    def _copy(self, copy: Callable[[int], None], stream: int, start: int, end: int) -> None:
        self.device.record(start, stream)
        copy(stream)
        self.device.record(end, stream)

    def collect(self) -> None:
        events, enqueue_start, enqueue_ms, counted = self.flying.popleft()
        self.device.wait(events[-1])
        if counted:
            start, length = self._span(*events[:2])
            upload = self._span(*events[2:4]) if self.copy_streams else (start, 0.0)
            download = self._span(*events[4:]) if self.copy_streams else (start + length, 0.0)
            self.rows.add((self.index, enqueue_start, enqueue_ms, *upload, start, length, *download))
        self.idle.append(events)

    def _span(self, start: int, end: int) -> tuple[float, float]:
        # CUDA answers in float32, so a length is asked for, never taken as the difference of two late moments.
        return self.device.elapsed_ms(self.origin, start), self.device.elapsed_ms(start, end)


def time_queries(bench: Bench, timing: Timing, advance: Callable[[int], None] = lambda _: None) -> Timeline:
    """Warm up, then time queries on each stream until they are both as many and as long as `timing` asks."""
    device, rows = bench.engine.device, _Rows()
    with ExitStack() as stack:
        queues = [
            _Queue(stack, index, stack.enter_context(bench.execution(first=not index)), timing, rows)
            for index in range(timing.streams)
        ]
        origin = device.owned_event(stack)
        device.record(origin, queues[0].execution.stream)
        device.wait(origin)
        zero = time.perf_counter()
        for queue in queues:
            queue.origin, queue.zero = origin, zero
        warmup = False, int(timing.warmup > 0), timing.warmup / 1e3
        # The timed queries follow the warm-up with no pause in which the GPU could idle.
        for counted, least, length in (warmup, (True, timing.least_iterations, timing.least_seconds)):
            done, deadline = 0, time.perf_counter() + length
            while done < least or time.perf_counter() < deadline:
                for queue in queues:
                    queue.submit(counted)
                done += 1
                if counted and not done % PROGRESS_QUERIES:
                    advance(PROGRESS_QUERIES)
        advance(done % PROGRESS_QUERIES)
        while queues[0].flying:
            for queue in queues:
                queue.collect()
    return rows.timeline()
