"""The three things that can be dumped: an engine, a debug engine built from a model, and a simulation."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from trtkit.builder import run_build, run_quantize
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.record import read_record
from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.debug_writer import HOW_TO_MARK
from trtkit.debugging.dumping import selection
from trtkit.debugging.dumping.pairs import Pair, find_pairs
from trtkit.execution.engine_runner import DebugRunner
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runnable import load_runnable
from trtkit.execution.runner import Runner
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.load import load_model
from trtkit.pipeline.ends import outer
from trtkit.pipeline.prepare import prepare
from trtkit.runtime.cuda.driver import why_no_gpu
from trtkit.spec.build import BuildSpec, built_with
from trtkit.spec.options import BuilderOptions


@dataclass(frozen=True)
class DumpSource:
    """What a dump runs. `runner` gives the chosen tensors and those that `--like` needs; `verify` follows its run."""

    inputs: Sequence[TensorSpec]
    runner: Runner
    precision: str | None
    profiles: Sequence[ShapeProfile] = ()
    model_path: PathLike | None = None
    weights: PathLike | None = None
    pairs: Sequence[Pair] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    changes_fusion: bool = False
    verify: Callable[[], None] = lambda: None
    marked: Sequence[str] = ()  # the debug tensors that an engine's record names


def open_engine(
    path: Path, globs: Sequence[str], options: BuilderOptions, model: ir.Model | None, stack: ExitStack
) -> DumpSource:
    """Open an existing engine, and fail if it has no marked tensor for a glob."""
    record = read_record(path)
    built = built_with(record)
    unfused, extra_outputs = record is None or built.options.debug_unfused, bool(built.options.extra_outputs)
    if record and not unfused and not extra_outputs and (model or not globs):
        # The record tells, with no need of a GPU.
        outputs = [name_of(value) for value in model.graph.outputs] if model else []
        _require_marked(path, globs, [*record.debug_tensors, *outputs], bool(record.debug_tensors))
    runner = stack.enter_context(DebugRunner(path, partial(selection.matches, globs=globs), options))

    def verify() -> None:
        marked = [*sorted(runner.heard), *(name for name in runner.outputs if record and name in record.debug_tensors)]
        _require_marked(path, globs, [*marked, *runner.outputs], bool(marked) or extra_outputs)

    opened = _engine_source(runner, model, "not marked when the engine was built")
    return replace(opened, changes_fusion=opened.changes_fusion or extra_outputs, verify=verify)


def _require_marked(path: Path, globs: Sequence[str], known: Sequence[str], marked: bool) -> None:
    """Fail on a name that the engine cannot give, since silence would look like success."""
    if not marked and not globs:
        raise InputError(f"{path} has no debug tensors. {HOW_TO_MARK}, or give dump-tensors the model instead.")
    try:
        selection.choose(globs, known, f"debug tensor or output of {path}")
    except InputError as error:
        raise InputError(f"{error} {HOW_TO_MARK} to mark others.") from None


def _engine_source(runner: DebugRunner, model: ir.Model | None, unmarked: str) -> DumpSource:
    """Describe an engine by its record. `unmarked` is the reason to give for the model's tensors that have no mark."""
    if (record := runner.record) is None:
        return DumpSource(runner.inputs, runner, None, runner.profiles, changes_fusion=True)
    built, marks = built_with(record), record.debug_tensors
    source = DumpSource(
        runner.inputs, runner, record.precision, runner.profiles, changes_fusion=bool(marks), marked=marks
    )
    if model is None:
        return source
    names, skipped = selection.computed_tensors(model)
    marked = {name.removesuffix(selection.RESCALED) for name in marks}
    why = "fused, or renamed by TensorRT" if built.options.debug_unfused else unmarked
    absent = {name: "marked, but TensorRT did not report it" if name in marked else why for name in names}
    return replace(source, model_path=record.model, weights=built.weights, skipped=absent | skipped)


def simulate(spec: BuildSpec, model: ir.Model, globs: Sequence[str], kept: Sequence[str], scratch: Path) -> DumpSource:
    """Write the model in the spec's precision, and open it in onnxruntime."""
    precision, label = spec.precision, "FP32"
    if precision.calibrator == "native":
        raise InputError(
            "TensorRT's own calibrator cannot be simulated. Give its cache with --int8 --calib-cache FILE, "
            "or dump on a GPU."
        )
    if precision.label != "FP32":
        options = replace(spec.options, debug_tensors=globs or ["*"])  # so that they survive the optimizer
        check = replace(spec.check, check_on="auto")
        simulated = replace(spec, output=scratch / "model.onnx", check=check, options=options)
        label = run_quantize(simulated).precision
        model = load_runnable(scratch / "model.onnx", None, (), spec.options.plugins)
    elif spec.front_option or spec.options.decode:
        prepared = outer(prepare(replace(spec, output=scratch / "model.onnx")))
        model = prepared.runnable(prepared.model)
    names, skipped = selection.computed_tensors(model)
    inputs = input_specs(model)
    chosen = selection.choose(globs, [*(spec.name for spec in inputs if globs), *names], "tensor that can be dumped")
    runner = OnnxRunner(model, [*chosen, *kept])
    return DumpSource(inputs, runner, label, (), spec.model, spec.weights, find_pairs(model), skipped)


def build_debug_engine(
    spec: BuildSpec, model: ir.Model, globs: Sequence[str], kept: Sequence[str], scratch: Path, stack: ExitStack
) -> DumpSource:
    """Build and open an engine in which the chosen tensors are marked."""
    selection.choose(globs, selection.computed_tensors(model)[0], "tensor that can be dumped")
    if reason := why_no_gpu():
        raise UnsupportedError(
            f"Running an engine needs an NVIDIA GPU, but {reason}. Add --runtime onnxruntime to dump from the CPU."
        )
    options = replace(spec.options, measure_latency=False)
    if not options.debug_unfused:
        options = replace(options, debug_tensors=globs or ["*"])
    built = run_build(replace(spec, output=scratch / "debug.trt", options=options, save_onnx=scratch / "model.onnx"))
    runner = stack.enter_context(
        DebugRunner(built.engine, lambda name: name in kept or selection.matches(name, globs), options)
    )
    source = _engine_source(runner, model, "a shape, a constant, or not in the network")
    pairs = find_pairs(load_model(scratch / "model.onnx"))
    return replace(source, model_path=spec.model, weights=spec.weights, pairs=pairs)
