"""Per-layer times from TensorRT's `IProfiler` calls, in bounded memory."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trtkit.core.errors import InputError
from trtkit.runtime.callbacks import Guard
from trtkit.runtime.inference.inspector import names_in
from trtkit.runtime.timing.layer_times import attach, describe_layers

MAX_DISTINCT = 512  # times kept for a layer before they lose a digit, which bounds the memory
LEAST_DIGITS = 3  # so that rounding moves a percentile by about 0.5% at most

Key = tuple[str, int]
"""A layer's name, and how many layers before it have that name."""


@dataclass(frozen=True)
class LayerTime:
    """One layer's times. The mean and percentiles are of one invocation. `share` is a fraction of all layers' time."""

    name: str
    invocations: int
    total_ms: float
    mean_ms: float
    median_ms: float
    p95_ms: float | None
    share: float


class _Times:
    """Counts of distinct values, which lose digits as they grow many. The count and the sum stay exact."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()
        self.total = 0.0
        self.digits = 7  # all that TensorRT's floats hold

    def add(self, ms: float) -> None:
        self.total += ms
        self._count(ms, 1)

    def absorb(self, other: "_Times") -> None:
        self.total += other.total
        for ms, count in other.counts.items():
            self._count(ms, count)

    def _count(self, ms: float, count: int) -> None:
        self.counts[float(f"{ms:.{self.digits}g}")] += count
        if len(self.counts) > MAX_DISTINCT and self.digits > LEAST_DIGITS:
            fine, self.counts, self.digits = self.counts, Counter(), self.digits - 1
            for value, times in fine.items():
                self._count(value, times)

    def summary(self, name: str, whole_ms: float) -> LayerTime:
        values = sorted(self.counts)
        ranks = list(itertools.accumulate(self.counts[value] for value in values))
        if not values:
            return LayerTime(name, 0, 0.0, 0.0, 0.0, 0.0, 0.0)

        def quantile(fraction: float) -> float:
            rank = fraction * (ranks[-1] - 1)
            low, high = (values[bisect.bisect_right(ranks, near(rank))] for near in (math.floor, math.ceil))
            return low + (high - low) * (rank % 1)

        share = self.total / whole_ms if whole_ms else 0.0
        return LayerTime(name, ranks[-1], self.total, self.total / ranks[-1], quantile(0.5), quantile(0.95), share)


class Profiler:
    """Collects the layer times of one execution context. Give each context its own, and `merge` them.

    The first `warmup` iterations are dropped. `layers` names the engine's layers in order, which tells a loop that
    repeats a layer from several layers with one name; `attach` finds them out. Any other name that comes twice in an
    iteration is taken for two layers.
    """

    def __init__(self, name: str = "profile", *, warmup: int = 1, layers: Iterable[str] = ()) -> None:
        if warmup < 0:
            raise InputError(f"warmup must be at least 0, not {warmup}.")
        self.name = name
        self._warmup = warmup
        self._places = _places(layers)
        self._times: dict[Key, _Times] = defaultdict(_Times)
        self._whole = _Times()
        self._guard = Guard()
        self._adapter: Any = None
        self._information: dict[str, Any] | None = None
        self._marked = False
        self._begin()

    def _begin(self) -> None:
        self._first: str | None = None
        self._place = -1
        self._seen: Counter[str] = Counter()
        self._sum = 0.0

    def attach(self, context: Any) -> "Profiler":
        """Become the profiler of a TensorRT `IExecutionContext`."""
        if self._adapter is not None:
            raise InputError(f"The profiler '{self.name}' has a context already. Make one for each, and merge them.")
        if not self._places:
            self._information = describe_layers(context)
            self._places = _places(names_in(self._information))
        self._adapter = attach(context, self._guard.wrap(self.report_layer_time))
        return self

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        """Add one time, as TensorRT does. Outside `iteration`, a return to the first layer starts a new one."""
        if not 0 <= ms < math.inf:
            raise InputError(f"The layer '{layer_name}' cannot have taken {ms} ms.")
        places = self._places.get(layer_name, [])
        if layer_name == self._first and not self._marked and not (places and places[-1] > self._place):
            self._end()
        if self._first is None:
            self._first = layer_name
        if places:
            # The next layer of that name, or else the last: a loop has jumped back.
            index = min(bisect.bisect_right(places, self._place), len(places) - 1)
            self._place = places[index]
        else:
            index = self._seen[layer_name]
            self._seen[layer_name] += 1
        self._sum += ms
        if not self._warmup:
            self._times[layer_name, index].add(ms)

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """Mark one inference. This is needed only if the engine's first layer is inside a loop or a branch."""
        self._end()
        self._marked = True
        try:
            yield
        finally:
            self._marked = False
        self._end()

    def _end(self) -> None:
        self._guard.check()
        if self._first is None:
            return
        if self._warmup:
            self._warmup -= 1
        else:
            self._whole.add(self._sum)
        self._begin()

    def layers(self) -> tuple[LayerTime, ...]:
        """Return every layer that has run, in the order of their first runs. Call it between inferences."""
        self._end()
        return tuple(times.summary(name, self._whole.total) for (name, _), times in self._times.items())

    def total(self) -> LayerTime:
        """Return the sum of the layers in each iteration. Its `invocations` are the iterations."""
        self._end()
        return self._whole.summary("Total", self._whole.total)

    def merge(self, *others: "Profiler", name: str | None = None) -> "Profiler":
        """Return a new profiler that holds the iterations of this one and of the others."""
        merged = Profiler(name or self.name, warmup=0)
        for part in (self, *others):
            part._end()
            merged._information = merged._information or part._information
            merged._whole.absorb(part._whole)
            for key, times in part._times.items():
                merged._times[key].absorb(times)
        return merged

    def __str__(self) -> str:
        lines = [repr(self.name), "   Calls   Total ms   Mean ms Median ms    P95 ms   Share  Layer"]
        for row in (*self.layers(), self.total()):
            times = "".join(f"{ms:10.4f}" for ms in (row.mean_ms, row.median_ms, row.p95_ms))
            lines.append(f"{row.invocations:8}{row.total_ms:11.3f}{times}{row.share:8.1%}  {repr(row.name)[1:-1]}")
        return "\n".join(lines)


def _places(names: Iterable[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    return places
