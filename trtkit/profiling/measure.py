"""Profiling an engine on the GPU: one run for latency, and another with a profiler attached for the layers."""

import logging
import math
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtkit import __version__
from trtkit.core import progress
from trtkit.core.errors import InputError
from trtkit.core.shapes import Dims, Shapes, given_shapes, opt_shapes, show
from trtkit.data.batching import open_data
from trtkit.data.dataset import batch_inputs
from trtkit.profiler import Profiler
from trtkit.profiling.findings import with_findings
from trtkit.profiling.join import join
from trtkit.profiling.latency import summarize
from trtkit.profiling.results import Profile, Setup
from trtkit.runtime.cuda.driver import cuda_version
from trtkit.runtime.inference.inspector import layer_information, names_in
from trtkit.runtime.inference.loading import LoadedEngine, load_engine
from trtkit.runtime.timing.bench import Bench, CaptureError, profiled_launcher, runtime_config, shape_values
from trtkit.runtime.timing.loop import Timeline, Timing, time_queries
from trtkit.sources.info import informed_run
from trtkit.spec.data import Data
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)

# The layer run only ranks layers, so it is kept short, with enough iterations for a median.
LAYER_RUN_MS, MIN_LAYER_ITERATIONS, MAX_LAYER_ITERATIONS = 500, 10, 500
MAX_LAYER_WARMUP = 10  # iterations. The GPU is warm by then, and only the context is new


def measure(path: Path, timing: Timing, data: Data, shapes: Shapes, options: BuilderOptions) -> Profile:
    """Load an engine, time its queries and then its layers, and return the profile."""
    with closing(load_engine(path, options)) as engine:
        index, dims = _choose_shapes(engine, timing.profile, shapes)
        dataset = open_data(informed_run([path], data, shapes)[0], engine.inputs, dims, None)
        feed = dataset.feed(dims) | (shape_values(engine, index) if dataset.synthetic else {})
        log.info("Data: %s", dataset.description)
        batched = batch_inputs(engine.inputs)
        batch = next((dims[spec.name][0] for spec in engine.inputs if spec.name in batched), 1)
        with engine.device.active(), runtime_config(engine, timing.runtime_cache) as config:
            bench = Bench(engine, index, feed, config)
            timeline, graph = _time(bench, timing)
            latency = summarize(timeline, batch)
            profiler, information = time_layers(bench, timing, graph, max(latency.compute_ms, 1e-3))
        if engine.native.num_aux_streams:
            log.info(
                "This engine runs layers side by side on auxiliary streams, which can inflate their times. To rank "
                "its layers, profile a build with --max-aux-streams 0."
            )
        setup = Setup(
            gpu=engine.gpu.name,
            compute_capability=engine.gpu.compute_capability,
            tensorrt=str(engine.backend),
            cuda=cuda_version(),
            trtkit=__version__,
            engine=str(path),
            precision=engine.record.precision if engine.record else None,
            shapes={name: show(shape) for name, shape in dims.items()},
            data=dataset.description,
            profile=index,
            cuda_graph=graph,
            transfers=timing.transfers,
            streams=timing.streams,
            warmup_ms=timing.warmup,
        )
    layers = tuple(join(profiler.layers(), information, engine.record))
    total = profiler.total() if layers else None
    return with_findings(Profile(path.name, setup, latency, layers, total, _timeline=timeline))


def _choose_shapes(engine: LoadedEngine, wanted: int | None, shapes: Shapes) -> tuple[int, dict[str, Dims]]:
    """Return an optimization profile, and its optimum for each input that was given no shape."""
    given = {}
    for name, ranges in given_shapes(engine.inputs, shapes).items():
        if len(ranges) > 1 or ranges[0].min != ranges[0].max:
            raise InputError(
                f"An engine is timed at one shape. Give '{name}' one --shape, such as {show(ranges[0].opt)}."
            )
        given[name] = ranges[0].opt
    count = len(engine.profiles)
    if wanted is not None and wanted >= count:
        raise InputError(f"The engine has no profile {wanted}: it has {count}, counted from 0.")
    candidates = range(count) if wanted is None else [wanted]
    for index in candidates:
        if all(engine.profiles[index][name].holds(shape) for name, shape in given.items()):
            return index, opt_shapes(engine.profiles[index]) | given
    takes = "; or ".join(", ".join(f"{name}:{engine.profiles[index][name]}" for name in given) for index in candidates)
    raise InputError(f"The engine takes {takes}. Choose a --shape within that, or build it again.")


def _time(bench: Bench, timing: Timing) -> tuple[Timeline, bool]:
    """Time the queries, and return the times and whether they ran as a CUDA graph."""
    seconds = timing.warmup / 1e3 + timing.least_seconds if timing.least_seconds else None
    try:
        with progress.track("Timing the engine", 1 if seconds else timing.iterations, seconds=seconds) as advance:
            return time_queries(bench, timing, (lambda _: None) if seconds else advance), timing.cuda_graph
    except CaptureError as error:
        log.warning("The engine cannot run as a CUDA graph (%s), so it is timed without one.", str(error))
    return _time(bench, replace(timing, cuda_graph=False))


def time_layers(bench: Bench, timing: Timing, graph: bool, query_ms: float) -> tuple[Profiler, dict[str, Any]]:
    """Time the layers, and return the profiler and the inspector's description of them."""
    budget_ms = min(LAYER_RUN_MS, timing.least_seconds * 1e3)
    iterations = timing.iterations or max(MIN_LAYER_ITERATIONS, min(int(budget_ms / query_ms), MAX_LAYER_ITERATIONS))
    warmup = min(math.ceil(timing.warmup / query_ms), MAX_LAYER_WARMUP)
    with bench.execution() as execution:
        information = layer_information(bench.engine, execution.context)
        profiler = Profiler(warmup=warmup, layers=names_in(information)).attach(execution.context)
        with suppress(CaptureError), profiled_launcher(execution, graph) as run:
            for _ in progress.each("Timing the layers", range(warmup + iterations)):
                with profiler.iteration():
                    if not run():
                        break
    if profiler.total().total_ms:
        return profiler, information
    if graph:
        log.info("TensorRT gives no layer times inside a CUDA graph here, so the layers are timed without one.")
        return time_layers(bench, timing, False, query_ms)
    log.warning("TensorRT gave no layer times for this engine.")
    return profiler, information
