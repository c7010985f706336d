"""The three things that can be dumped: an engine, a debug engine built from a model, and a simulation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from trtkit.builder import build
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.options import BuilderOptions
from trtkit.core.record import Record, read_record
from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.debug_writer import HOW_TO_MARK
from trtkit.debugging.dumping import runners
from trtkit.debugging.dumping.like import Settings
from trtkit.debugging.dumping.pairs import Pair, find_pairs
from trtkit.debugging.dumping.runners import EngineRunner, ModelRunner
from trtkit.execution.workload import prepare
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.load import load_model
from trtkit.pipeline.quantizing import quantize
from trtkit.runtime.debug_engine import marks_unfused
from trtkit.runtime.driver import why_no_gpu

Emit = Callable[[str, Array], None]


@dataclass
class Dumpable:
    """What is to be run. `run` hands over the chosen tensors, and those that `--like` needs."""

    inputs: Sequence[TensorSpec]
    run: Callable[[Mapping[str, Array], Emit], None]
    precision: str | None
    profiles: Sequence[ShapeProfile] = ()
    model_path: PathLike | None = None
    weights: PathLike | None = None
    pairs: Sequence[Pair] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    changes_fusion: bool = False


def open_engine(
    path: Path, globs: Sequence[str], options: BuilderOptions, model: ir.Model | None, stack: ExitStack
) -> Dumpable:
    record = read_record(path)
    unfused = record is None or marks_unfused(record)
    extra_outputs = bool(record and record.settings.get("options", {}).get("extra_outputs"))
    if record and not unfused and not extra_outputs and (model or not globs):
        # The record tells, with no need of a GPU.
        outputs = [name_of(value) for value in model.graph.outputs] if model else []
        _require_marked(path, globs, [*record.debug_tensors, *outputs], bool(record.debug_tensors))
    runner = stack.enter_context(closing(EngineRunner(path, globs, options)))

    def run(feed: Mapping[str, Array], emit: Emit) -> None:
        runner.run(feed, emit)
        marked = [*sorted(runner.heard), *(name for name in runner.outputs if record and name in record.debug_tensors)]
        _require_marked(path, globs, [*marked, *runner.outputs], bool(marked) or extra_outputs)

    dumpable = Dumpable(runner.inputs, run, record.precision if record else None, runner.profiles)
    dumpable.changes_fusion = record is None or bool(record.debug_tensors) or extra_outputs
    if record and model:
        dumpable.skipped = _absent(model, record, "not marked when the engine was built")
        dumpable.model_path, dumpable.weights = record.model, record.settings.get("weights")
    return dumpable


def _require_marked(path: Path, globs: Sequence[str], known: Sequence[str], marked: bool) -> None:
    """Silence would look like success, so a name that the engine cannot give is an error."""
    if not marked and not globs:
        raise InputError(f"{path} has no debug tensors. {HOW_TO_MARK}, or give dump-tensors the model instead.")
    try:
        runners.choose(globs, known, f"debug tensor or output of {path}")
    except InputError as error:
        raise InputError(f"{error} {HOW_TO_MARK} to mark others.") from None


def _absent(model: ir.Model, record: Record, unmarked: str) -> dict[str, str]:
    """For each of the model's tensors, the reason to give if the engine does not hand it over."""
    names, skipped = runners.computed_tensors(model)
    marked = {name.removesuffix(runners.RESCALED) for name in record.debug_tensors}
    why = "fused, or renamed by TensorRT" if marks_unfused(record) else unmarked
    return {name: "marked, but TensorRT did not report it" if name in marked else why for name in names} | skipped


def simulate(
    source: Path,
    model: ir.Model,
    globs: Sequence[str],
    kept: Sequence[str],
    settings: Settings,
    scratch: Path,
) -> Dumpable:
    precision, weights = settings.precision, settings.weights
    if precision.calibrator == "native":
        raise InputError(
            "TensorRT's own calibrator cannot be simulated. Give its cache with --int8 --calib-cache FILE, "
            "or dump on a GPU."
        )
    if precision.label != "FP32":
        quantize(
            source,
            scratch / "model.onnx",
            precision=precision,
            data=settings.data,
            shapes=settings.shapes,
            check=replace(settings.check, check_on="auto"),
            options=settings.options,
            weights=weights,
        )
        model = runners.load_runnable(scratch / "model.onnx", None, (), settings.options.plugins)
    elif precision.input_type != "model":
        prepared = prepare(source, weights, precision, settings.data, settings.shapes, settings.options)
        model = prepared.runnable(prepared.model)
    names, skipped = runners.computed_tensors(model)
    inputs = input_specs(model)
    chosen = runners.choose(globs, [*(spec.name for spec in inputs if globs), *names], "tensor that can be dumped")
    runner = ModelRunner(model, [*chosen, *kept])

    def run(feed: Mapping[str, Array], emit: Emit) -> None:
        results = runner.run(feed)
        for name in list(results):
            emit(name, results.pop(name))

    return Dumpable(
        inputs, run, precision.label, model_path=source, weights=weights, pairs=find_pairs(model), skipped=skipped
    )


def build_debug_engine(
    source: Path,
    model: ir.Model,
    globs: Sequence[str],
    kept: Sequence[str],
    settings: Settings,
    scratch: Path,
    stack: ExitStack,
) -> Dumpable:
    runners.choose(globs, runners.computed_tensors(model)[0], "tensor that can be dumped")
    if reason := why_no_gpu():
        raise UnsupportedError(
            f"Running an engine needs an NVIDIA GPU, but {reason}. Add --runtime onnxruntime to dump from the CPU."
        )
    options = settings.options
    if not options.debug_unfused:
        options = replace(options, debug_tensors=globs or ["*"])
    built = build(
        source,
        scratch / "debug.trt",
        precision=settings.precision,
        data=settings.data,
        shapes=settings.shapes,
        check=settings.check,
        options=options,
        weights=settings.weights,
        save_onnx=scratch / "model.onnx",
    )
    runner = stack.enter_context(closing(EngineRunner(built.engine, [*globs, *kept] if globs else (), options)))
    return Dumpable(
        runner.inputs,
        runner.run,
        built.record.precision,
        runner.profiles,
        model_path=source,
        weights=settings.weights,
        pairs=find_pairs(load_model(scratch / "model.onnx")),
        skipped=_absent(model, built.record, "a shape, a constant, or not in the network"),
        changes_fusion=bool(built.record.debug_tensors),
    )
