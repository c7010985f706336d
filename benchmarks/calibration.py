"""How quickly images become ranges on a machine with a GPU, and how well the CPU's and the GPU's ranges agree."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from benchmarks.measure import Row, print_table
from benchmarks.workload import Workload, add_arguments
from trtkit import Precision
from trtkit.calibrators.methods import choose_range
from trtkit.calibrators.observe import count_on_gpu, exposing, observe_tensors
from trtkit.execution.workload import Workload as Measured
from trtkit.pipeline.calibrate import calibrate
from trtkit.pipeline.planning import plan_precision
from trtkit.pipeline.prepare import prepare
from trtkit.quantization.dialect import PORTABLE
from trtkit.quantization.placement import place
from trtkit.spec.build import BuildSpec

Result = TypeVar("Result")
BATCH, REPEATS = 32, 24


def timed(job: Callable[[], Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def spec_of(work: Workload, precision: Precision) -> BuildSpec:
    return BuildSpec(work.model, precision=precision, data=work.images(work.calibration))


def to_ranges(work: Workload, precision: Precision) -> Row:
    """From opening the model to the finished recipe, by the path that trtkit picks."""
    spec = spec_of(work, precision)
    return {"seconds": timed(lambda: calibrate(spec, prepare(spec), PORTABLE))[1]}


def on_gpu(subject: Measured) -> tuple[dict[str, Row], dict[str, Row]]:
    """Rates once the helper engine is built, and the largest difference between the two paths' ranges."""
    names, files = place(subject.model, plan_precision(subject, Precision(int8=True), PORTABLE)).tensors, subject.data
    decoded = np.concatenate([next(iter(batch.feed.values()))[: batch.count] for batch in files.batches(BATCH)])
    arrays = replace(subject, source=[decoded]).data
    runner = subject.runner(subject.model, names, len(files))
    on_cpu, seconds = timed(lambda: observe_tensors(runner, names, [], files, subject.batch_size()))
    rates: dict[str, Row] = {"CPU, JPEG files": {"images/s": len(files) / seconds}}
    repeated = {
        kind: data.subset(list(range(len(data) // BATCH * BATCH)) * REPEATS)
        for kind, data in (("arrays", arrays), ("JPEG files", files))
    }
    profile = files.profile(BATCH)
    profile = {name: replace(shapes, min=(1, *shapes.min[1:])) for name, shapes in profile.items()}
    with exposing(subject.model, names, profile, subject.options) as engine:
        counted = count_on_gpu(engine, names, [], files, BATCH)
        for kind, data in repeated.items():
            seconds = timed(lambda data=data: count_on_gpu(engine, names, [], data, BATCH))[1]  # type: ignore[misc]
            rates[f"GPU, {kind}"] = {"images/s": len(data) / seconds}
    differences: dict[str, Row] = {}
    for method in ("entropy", "percentile", "mse", "max"):
        ours, theirs = (np.array([choose_range(s.histograms[n], method) for n in names]) for s in (counted, on_cpu))
        differences[method] = {"largest difference %": 100 * float(np.abs(ours / theirs - 1).max())}
    return rates, differences


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    add_arguments(parser)
    given = parser.parse_args()
    work = Workload(given.model, given.calibration, given.calibration, given.style)
    methods = {"auto": Precision(int8=True), "entropy": Precision(int8=True, method="entropy")}
    print_table("Images to ranges", {name: to_ranges(work, precision) for name, precision in methods.items()})
    rates, differences = on_gpu(prepare(spec_of(work, methods["auto"])))
    print_table("Steady state", rates)
    print_table("GPU against CPU", differences)


if __name__ == "__main__":
    main()
