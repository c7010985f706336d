"""Engines on the GPU: their accuracy and latency. They are built and timed one at a time."""

import statistics
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import trtkit
from benchmarks.measure import TRTKIT, Row, run_command
from benchmarks.workload import Workload

FLAGS = {
    "fp16-engine": ["--fp16"],
    "trtkit-engine": ["--int8", "--fp16"],
    "trtkit-uint8-engine": ["--int8", "--fp16", "--input-type=uint8"],
    "tensorrt-calibrator": ["--int8", "--fp16", "--calibrator=native"],
}
ROUNDS = 3


def compare(
    work: Workload, names: Collection[str], peers: Mapping[str, Path], batch: int, folder: Path
) -> dict[str, Row]:
    """`peers` are other tools' Q/DQ models. A shared timing cache gives equal layers equal kernels."""
    jobs = {name: (work.model, flags) for name, flags in FLAGS.items() if name in names}
    jobs |= {name: (model, ["--fp16"]) for name, model in peers.items()}
    common = [*work.flags, f"--shape={work.shape_text(batch)}", f"--timing-cache={folder / 'timing.cache'}", "--force"]
    rows, built = {}, {}
    for name, (model, flags) in jobs.items():
        path = folder / f"{name}.trt"
        rows[name] = run_command([*TRTKIT, "build", model, "-o", path, *flags, *common], folder / f"{name}.build.log")
        if "failed" not in rows[name]:
            built[name] = path
            rows[name] |= _score(work, path)
        print(name, rows[name], file=sys.stderr, flush=True)
    for column, transfers in (("ms", False), ("ms with transfers", True)):
        # Taking turns spreads any drift of the GPU's clocks over all the engines.
        rounds = [{name: _latency(path, transfers) for name, path in built.items()} for _ in range(ROUNDS)]
        for name in built:
            rows[name][column] = statistics.median(times[name] for times in rounds)
    return rows


def _score(work: Workload, path: Path) -> dict[str, float]:
    with trtkit.Engine(path) as engine:
        (source,) = engine.inputs
        spec = replace(source, shape=engine.profiles[0][source.name].opt)
        return work.score(lambda batch: engine.infer({source.name: batch})[engine.outputs[0].name], spec)


def _latency(path: Path, transfers: bool) -> float:
    latency = trtkit.profile(path, timing=trtkit.Timing(transfers=transfers, duration=0.3, warmup=100)).latency
    assert latency is not None
    return latency.median_ms
