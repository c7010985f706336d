"""Timing an engine briefly, as soon as it is built."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from trtkit.core import progress
from trtkit.core.errors import TrtkitError
from trtkit.core.record import Target
from trtkit.core.results import BuildLatency
from trtkit.core.shapes import opt_shapes, show
from trtkit.execution.workload import Workload
from trtkit.pipeline.ends import outer_profiles
from trtkit.runtime.inference.loading import load_engine
from trtkit.runtime.target import usable_gpu
from trtkit.runtime.timing.bench import Bench, CaptureError, runtime_config
from trtkit.runtime.timing.loop import Timing, time_queries
from trtkit.spec.build import BuildSpec

log = logging.getLogger(__name__)

# Brief, since every build pays for it and `tune` does for each round. `trtkit profile` times for 3 seconds.
BRIEF = Timing(warmup=100, duration=0.25, iterations=5)


def time_briefly(spec: BuildSpec, workload: Workload, target: Target, serialized: bytes) -> BuildLatency | None:
    """Time the engine, if it can run and is to be timed. A failure costs the figure, and not the engine."""
    options = spec.options
    if not options.measure_latency or spec.check.check_on == "simulation" or not usable_gpu(target, options.device):
        return None
    try:
        with progress.track("Timing the engine", 1), benched(workload, serialized) as bench:
            return brief_latency(bench)
    except TrtkitError as error:
        log.warning("The engine is not timed: %s", error)
        return None


@contextmanager
def benched(workload: Workload, serialized: bytes) -> Iterator[Bench]:
    """Load an engine on the GPU, with the workload's data at the optimum of the first profile."""
    options = workload.options
    first = outer_profiles(workload.profiles, workload.ends.front)[0]
    feed = workload.data.frames.feed(opt_shapes(first))
    with (
        closing(load_engine(serialized, options)) as engine,
        engine.device.active(),
        runtime_config(engine, None) as config,
    ):
        yield Bench(engine, 0, feed, config)


def brief_latency(bench: Bench) -> BuildLatency:
    """Measure the median latency, as a CUDA graph if the engine can run as one."""
    try:
        median, graph = _median_ms(bench, graph=True), True
    except CaptureError:
        median, graph = _median_ms(bench, graph=False), False
    shapes = {name: show(array.shape) for name, array in bench.feed.items()}
    return BuildLatency(median, bench.engine.gpu.name, shapes, graph)


def _median_ms(bench: Bench, graph: bool) -> float:
    return float(np.median(time_queries(bench, replace(BRIEF, cuda_graph=graph))["compute_ms"]))
