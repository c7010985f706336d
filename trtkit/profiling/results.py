"""What a profile holds. These are stored in saved profiles, so a new field needs a default."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trtkit.profiler import LayerTime


@dataclass(frozen=True)
class Layer(LayerTime):
    """A layer's times, with what the engine says of it. `reason` is why the build kept it at its precision.

    `modules` has torch's path for those of its `nodes` whose names do not say it.
    """

    type: str | None = None
    precision: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    tactic: str | None = None
    nodes: tuple[str, ...] = ()
    reason: str | None = None
    modules: dict[str, str] = field(default_factory=dict, hash=False)


def share_of(layers: Iterable[Layer]) -> float:
    return sum(layer.share for layer in layers)


@dataclass(frozen=True)
class Latency:
    """The times of one query: its compute, and its transfers if they were on. The last four are medians.

    `variation` is the deviation over the mean. Noise leaves the true median between `median_low_ms` and
    `median_high_ms`, which are None if there were too few queries to tell.
    """

    queries: int
    queries_per_second: float
    samples_per_second: float | None
    min_ms: float
    median_ms: float
    mean_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    max_ms: float
    variation: float
    median_low_ms: float | None
    median_high_ms: float | None
    enqueue_ms: float
    upload_ms: float
    compute_ms: float
    download_ms: float


@dataclass(frozen=True)
class Setup:
    """Where and how a profile was measured. `cuda_graph` is what ran, which may not be what was asked for."""

    gpu: str
    compute_capability: str
    tensorrt: str
    cuda: str
    trtkit: str
    engine: str
    precision: str | None
    shapes: dict[str, str]
    data: str
    profile: int
    cuda_graph: bool
    transfers: bool
    streams: int
    warmup_ms: float


@dataclass(frozen=True)
class LayerChange:
    """Layers that do the same work in the baseline and now, with their time in one iteration."""

    nodes: tuple[str, ...]
    baseline_layers: tuple[str, ...]
    layers: tuple[str, ...]
    baseline_ms: float
    ms: float
    baseline_precision: str | None
    precision: str | None


@dataclass(frozen=True)
class Regression:
    """A profile against its baseline. Slowdowns are in percent, and noise allows any from `least` to `most`.

    `basis` is `latency`, or `layers` if a side has only layer times. `verdict` is `passed`, `failed`, `undecided`,
    or None with no limit.
    """

    baseline: str
    basis: str
    baseline_ms: float
    ms: float
    slowdown: float
    least_slowdown: float | None
    most_slowdown: float | None
    max_slowdown: float | None
    verdict: str | None
    mismatches: tuple[str, ...]
    changes: tuple[LayerChange, ...]


@dataclass(frozen=True)
class Profile:
    """An engine's times. `layers` and `total` come from a run with a profiler, and `latency` from one without.

    trtexec's files and a `Profiler` give only one of the two, and no `setup`.
    """

    name: str
    setup: Setup | None = None
    latency: Latency | None = None
    layers: tuple[Layer, ...] = ()
    total: LayerTime | None = None
    findings: tuple[str, ...] = ()
    regression: Regression | None = None
    _timeline: Any = field(default=None, repr=False, compare=False)

    @property
    def iterations(self) -> int:
        """The number of iterations that the layer times cover."""
        return self.total.invocations if self.total else 0
