"""What a call of `Engine.infer` costs, beside the engine's own latency and Polygraphy's runner.

Each figure is the median of several rounds, in which the ways of calling take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import trtkit
from benchmarks.measure import Row, print_table
from benchmarks.workload import Array
from trtkit.runtime.backend import load_backend
from trtkit.runtime.cuda.contexts import open_device
from trtkit.runtime.cuda.device import Device

ROUNDS, CALLS, WARMUP = 5, 100, 10


def on_gpu(array: Array, device: Device, stream: int, stack: ExitStack) -> Any:
    """A copy that has `__cuda_array_interface__`, as any library's tensor would."""
    stack.callback(device.free, pointer := device.allocate(array.nbytes))
    device.upload(pointer, array, stream)
    device.synchronize(stream)
    return SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | {"data": (pointer, False)})


def milliseconds(call: Callable[[], object], finish: Callable[[], None]) -> float:
    """For one call, by the host's clock, until the GPU has done them all."""
    for count in (WARMUP, CALLS):
        start = time.perf_counter()
        for _ in range(count):
            call()
        finish()
    return (time.perf_counter() - start) * 1e3 / CALLS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
    parser.add_argument("engine", type=Path)
    path = parser.parse_args().engine
    latency = trtkit.profile(path, timing=trtkit.Timing(duration=1)).latency
    assert latency is not None
    device = open_device().plain()
    with ExitStack() as stack:
        engine = stack.enter_context(trtkit.Engine(path))
        stack.enter_context(device.active())
        stack.callback(device.free_stream, stream := device.create_stream())
        random = np.random.default_rng(0)
        shapes = engine.profiles[0]
        arrays = {spec.name: random.random(shapes[spec.name].opt).astype(spec.dtype) for spec in engine.inputs}
        tensors = {name: on_gpu(array, device, stream, stack) for name, array in arrays.items()}
        ways: dict[str, Callable[[], Any]] = {
            "GPU tensors, on the caller's stream": lambda: engine.infer(tensors, stream=stream),
            "GPU tensors, waiting for each call": lambda: engine.infer(tensors),
            "arrays": lambda: engine.infer(arrays),
        }
        if load_backend().name == "tensorrt":  # the only one that Polygraphy runs
            from polygraphy.backend.trt import EngineFromBytes, TrtRunner

            runner = stack.enter_context(TrtRunner(EngineFromBytes(path.read_bytes())))
            ways["arrays, Polygraphy's runner"] = lambda: runner.infer(arrays, check_inputs=False)
        rounds = [
            {name: milliseconds(call, lambda: device.synchronize(stream)) for name, call in ways.items()}
            for _ in range(ROUNDS)
        ]
        expected = engine.infer(arrays)
        for name, call in ways.items():
            for output, result in call().items():
                got = result.numpy() if isinstance(result, trtkit.GpuTensor) else result
                np.testing.assert_allclose(got, expected[output], rtol=1e-3, atol=1e-5, err_msg=name)
    times = {name: statistics.median(each[name] for each in rounds) for name in ways}
    rows: dict[str, Row] = {"the engine alone, by `profile`": {"ms": f"{latency.median_ms:.3f}"}}
    for name, ms in times.items():
        rows[name] = {"ms": f"{ms:.3f}", "of the engine's": f"{ms / latency.median_ms:.3f}"}
        if name.startswith("arrays") and (peer := times.get("arrays, Polygraphy's runner")):
            rows[name]["of Polygraphy's"] = f"{ms / peer:.3f}"
    print_table(f"{path.name}, one call", rows)


if __name__ == "__main__":
    main()
