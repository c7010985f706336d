"""The time of a candidate's engine, whole and layer by layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from trtkit.execution.workload import Workload
from trtkit.graph.origins import origins_of
from trtkit.pipeline.latency import benched, brief_latency
from trtkit.profiling.join import join
from trtkit.profiling.measure import time_layers
from trtkit.profiling.results import Layer
from trtkit.runtime.timing.loop import Timing
from trtkit.search.fastest import Trial

_PROFILING = Timing(iterations=20)  # enough for each layer's median, which only decides what is tried


@contextmanager
def stopwatch(workload: Workload, engine: bytes) -> Iterator[Callable[[], float]]:
    with benched(workload, engine) as bench:
        yield lambda: brief_latency(bench).median_ms


def steps_of(workload: Workload, engine: bytes, trial: Trial) -> list[Layer]:
    """Profile the engine, and return its layers in the order in which they run, with the user's nodes in each."""
    assert trial.latency is not None
    with benched(workload, engine) as bench:
        profiler, information = time_layers(bench, _PROFILING, trial.latency.cuda_graph, trial.latency.median_ms)
    origins = origins_of(workload.model)
    return [
        replace(layer, nodes=tuple(own for node in layer.nodes for own in origins.of_node(node)))
        for layer in join(profiler.layers(), information)
    ]
