"""Building, scoring and timing the zoo's engines. Each keeps its row of the table beside it, as NAME.row.json."""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import trtkit
from benchmarks import quantizers
from benchmarks.jobs import Turns
from benchmarks.measure import Row
from benchmarks.workload import Workload
from benchmarks.zoo import CNN, DYNAMIC, Case
from trtkit.core import files
from trtkit.core.shapes import ShapeRange
from trtkit.data.dataset import open_dataset
from trtkit.pipeline.latency import brief_latency
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building.compile import Job, WeakTyping, compile_engine
from trtkit.runtime.inference.loading import load_engine
from trtkit.runtime.timing.bench import Bench, runtime_config

ON_REQUEST = ("modelopt", "tuned")
NAMES = (*CNN, *DYNAMIC, *ON_REQUEST)
BY_FLAGS = ("flags", "implicit", "modelopt")


def read_row(case: Case, name: str) -> Row:
    path = case.folder / f"{name}.row.json"
    return dict(json.loads(path.read_text())) if path.exists() else {}


def write_row(case: Case, name: str, row: Row) -> None:
    files.write(case.folder / f"{name}.row.json", json.dumps(row, indent=1))


def is_built(case: Case, name: str) -> bool:
    return "build s" in read_row(case, name) and (case.folder / f"{name}.trt").exists()


def is_done(case: Case, name: str) -> bool:
    """Return whether the engine is built and scored. The implicit one's answers are wrong, so it has no score."""
    return is_built(case, name) and (name == "implicit" or "score" in read_row(case, name))


def calibrate(case: Case, name: str, peer_python: str) -> None:
    """Do the part of an INT8 engine's work that needs no GPU, unless it has been done."""
    if name == "modelopt" and not (case.folder / "modelopt.onnx").exists():
        pictures = Path(str(case.calibration.path))
        work = Workload(case.model, pictures, pictures, case.entry.style)
        row = quantizers.compare(work, [name], peer_python, case.folder, scored=False).get(name)
        if row is None or "failed" in row:
            raise trtkit.TrtkitError(f"ModelOpt wrote no model. See {case.folder}, and check --peer-python.")
    elif name.startswith("int8"):
        output, precision = case.folder / f"{name}.onnx", trtkit.Precision(int8=True, calib_cache=_ranges(case, name))
        shapes = shapes_of(case, name)
        trtkit.quantize(case.model, output, precision=precision, data=case.calibration, shapes=shapes, portable=True)
        output.unlink()


def build_and_score(case: Case, name: str, peer_python: str) -> None:
    """Build an engine and score it, and store its row after each step."""
    path, timings = case.folder / f"{name}.trt", case.folder / "timing.cache"
    if not is_built(case, name):
        if name == "modelopt":
            calibrate(case, name, peer_python)
        row: Row = {"timing cache": "warm" if timings.exists() else "empty"}
        started, turns = time.monotonic(), Turns(case.folder.parent / "builder.lock")
        options = trtkit.BuilderOptions(timing_cache=timings, measure_latency=name == "tuned")
        with turns.taken():
            found = _build(case, name, path, options)
        write_row(case, name, {"build s": round(time.monotonic() - started - turns.waited, 1)} | row | found)
    if name != "implicit":
        row = {column: cell for column, cell in read_row(case, name).items() if column != "failed"}
        write_row(case, name, row | score(case, path))


def _ranges(case: Case, name: str) -> Path:
    return case.folder / f"{name}.calibration.cache"


def shapes_of(case: Case, name: str) -> dict[str, str]:
    least = {input: (1, *shape[1:]) if name in DYNAMIC else shape for input, shape in case.shapes.items()}
    return {input: str(ShapeRange(least[input], shape, shape)) for input, shape in case.shapes.items()}


def _build(case: Case, name: str, path: Path, options: trtkit.BuilderOptions) -> Row:
    if name in BY_FLAGS:
        files.write(path, _by_flags(case, name, options))
        return {}
    given: dict[str, Any] = {"data": case.calibration, "shapes": shapes_of(case, name), "options": options}
    if name == "tuned":
        record = trtkit.tune(case.model, path, **given).record
    else:
        int8 = name.startswith("int8")
        precision = trtkit.Precision(fp16=True, int8=int8, calib_cache=_ranges(case, name) if int8 else None)
        record = trtkit.build(case.model, path, precision=precision, force=True, **given).record
    assert record is not None
    found: dict[str, float | str | None] = {"precision": record.precision}
    if accuracy := record.accuracy:
        found |= {"check": "collapsed" if accuracy.collapsed else "passed", "error": accuracy.error}
    if summary := record.int8:
        found |= {"ranges": f"{summary.samples} samples, from {summary.source}", "INT8 planned": summary.share}
        found |= {"INT8 run": summary.engine_share, "INT8 unknown": summary.unknown_share}
    return {column: cell for column, cell in found.items() if cell is not None}


def _by_flags(case: Case, name: str, options: trtkit.BuilderOptions) -> bytes:
    """Build as trtexec does: the file as it is, and the builder's precision flags."""
    backend = load_backend()
    backend.require(
        backend.can.precision_flags, "the precision flags that this baseline needs", "Use TensorRT 8.6 or 10"
    )

    @contextmanager
    def made_up_ranges(builder: Any, network: Any, config: Any) -> Iterator[None]:
        """The answers are wrong, but TensorRT may use INT8 wherever that is quickest: the floor for a CNN."""
        layers = map(network.get_layer, range(network.num_layers))
        computed = (layer.get_output(index) for layer in layers for index in range(layer.num_outputs))
        for tensor in (*map(network.get_input, range(network.num_inputs)), *computed):
            if tensor.dtype == backend.trt.float32:
                tensor.dynamic_range = (-1, 1)
        yield

    job = Job(
        case.folder / "modelopt.onnx" if name == "modelopt" else case.model,
        [{input: ShapeRange(shape, shape, shape) for input, shape in case.shapes.items()}],
        options,
        weak_typing=WeakTyping(["FP16"] if name == "flags" else ["FP16", "INT8"]),
        prepare=made_up_ranges if name == "implicit" else None,
    )
    return compile_engine(backend, job).serialized


def score(case: Case, path: Path) -> Row:
    """Return the main figure of the model's first task, beside the float model's, on samples that no build has seen."""
    task = trtkit.TaskOptions(labels=case.labels)
    result = trtkit.evaluate(path, reference=case.model, data=case.evaluation, shapes=case.shapes, task=task)
    metric = next(each.metric for each in result.tasks if each.metric)
    figure = result.metrics[metric]
    row: Row = {"metric": metric, "score": "none" if figure.value is None else figure.value, "samples": result.samples}
    if case.labels and figure.reference is not None:
        row["float model"] = figure.reference
    if (agreement := result.metrics.get("agreement")) and agreement.value is not None:
        row["agreement"] = agreement.value
    return row


def time_in_turns(case: Case, names: Sequence[str], rounds: int) -> None:
    """Store each engine's median latency. Taking turns spreads any drift of the GPU's clocks over them all."""
    times: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        benches = {name: stack.enter_context(_bench(case, case.folder / f"{name}.trt")) for name in names}
        for first in range(rounds):
            for name in (*names[first % len(names) :], *names[: first % len(names)]):
                times[name].append(brief_latency(benches[name]).median_ms)
        engine = benches[names[0]].engine
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, ms in medians.items():
        timed: Row = {"ms": ms}
        timed.update({f"of {base}": ms / medians[base] for base in ("flags", "implicit") if base in medians})
        rest = {column: cell for column, cell in read_row(case, name).items() if column not in timed}
        write_row(case, name, timed | rest | {"on": f"{engine.gpu.name}, {engine.backend}"})


@contextmanager
def _bench(case: Case, path: Path) -> Iterator[Bench]:
    with closing(load_engine(path)) as engine, engine.device.active(), runtime_config(engine, None) as config:
        yield Bench(engine, 0, open_dataset(case.evaluation, engine.inputs, case.shapes).feed(case.shapes), config)
