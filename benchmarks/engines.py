"""Building a model's engines one at a time, and timing them in turns."""

import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import trtkit
from benchmarks.measure import Row
from benchmarks.suite import Case
from trtkit.core.shapes import ShapeRange
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building.compile import Job, WeakTyping, compile_engine
from trtkit.search import fastest

# TensorRT's choice of kernels varies, so a form that has gone wrong in some builds is built three times.
_INT8 = ("int8", "int8-second", "int8-third", "int8-io-fp16")
NAMES = ("flags", "implicit", "modelopt", "fp16", *_INT8)
ROUNDS = 5


def compare(case: Case, names: Sequence[str], deadline: float) -> dict[str, Row]:
    """The engines that are built by the `deadline`, or were earlier. `ratio` is to the first one's time."""
    paths = {name: case.folder / f"{name}.trt" for name in names}
    rows: dict[str, Row] = {}
    for name, path in paths.items():
        if not path.exists() and time.monotonic() > deadline:
            continue
        started = time.monotonic()
        try:
            rows[name] = _build(case, name, path)
            with trtkit.Engine(path) as engine:
                rows[name] |= case.score(engine)
        except trtkit.TrtkitError as error:
            rows[name] = {"failed": str(error)}
        print(f"{case.folder.name} {name}: {time.monotonic() - started:.0f} s", rows[name], file=sys.stderr, flush=True)
    built = [name for name, row in rows.items() if "failed" not in row]
    medians = in_turns({name: paths[name] for name in built})
    return rows | {name: {"ms": ms, "ratio": ms / medians[built[0]]} | rows[name] for name, ms in medians.items()}


def in_turns(paths: Mapping[str, Path]) -> dict[str, float]:
    """Each engine's latency. Taking turns spreads any drift of the GPU's clocks over them all."""
    times = fastest.in_turns([nullcontext(partial(_latency, path)) for path in paths.values()], ROUNDS)
    return dict(zip(paths, map(statistics.median, times), strict=True))


def _build(case: Case, name: str, path: Path) -> Row:
    """A shared timing cache gives equal layers equal kernels."""
    shared = case.folder.with_name("timing.cache")
    options = trtkit.BuilderOptions(timing_cache=None if name in _INT8[1:3] else shared)
    if name not in ("fp16", *_INT8):
        if not path.exists():
            source = case.peer_model if name == "modelopt" else case.model
            path.write_bytes(by_flags(source, case.shapes, options, name))
        return {}
    precision = trtkit.Precision(
        fp16=True,
        int8=name in _INT8,
        calib_cache=case.cache if name in _INT8 else None,
        io_type="fp16" if name == "int8-io-fp16" else "model",
    )
    built = trtkit.build(
        case.model, path, precision=precision, data=case.data, shapes=case.shapes, check=case.check, options=options
    )
    accuracy = built.record.accuracy
    errors = {"error": accuracy and accuracy.error, "error in simulation": name in _INT8 and case.simulated_error}
    return {column: error for column, error in errors.items() if error}


def by_flags(
    source: Path, shapes: Mapping[str, tuple[int, ...]], options: trtkit.BuilderOptions, name: str = "flags"
) -> bytes:
    """As trtexec builds: the file as it is, and the builder's precision flags."""
    backend = load_backend()
    backend.require(
        backend.can.precision_flags, "the precision flags that this baseline needs", "Use TensorRT 8.6 or 10"
    )

    @contextmanager
    def made_up_ranges(builder: Any, network: Any, config: Any) -> Iterator[None]:
        """The answers are wrong, but TensorRT may use INT8 wherever that is quickest: the floor for a CNN."""
        computed = (layer.get_output(index) for layer in network for index in range(layer.num_outputs))
        for tensor in (*map(network.get_input, range(network.num_inputs)), *computed):
            if tensor.dtype == backend.trt.float32:
                tensor.dynamic_range = (-1, 1)
        yield

    job = Job(
        source,
        [{input: ShapeRange(shape, shape, shape) for input, shape in shapes.items()}],
        options,
        weak_typing=WeakTyping(["FP16"] if name == "flags" else ["FP16", "INT8"]),
        prepare=made_up_ranges if name == "implicit" else None,
    )
    return compile_engine(backend, job).serialized


def _latency(path: Path) -> float:
    latency = trtkit.profile(path, timing=trtkit.Timing(duration=0.2, warmup=100)).latency
    assert latency is not None
    return latency.median_ms
