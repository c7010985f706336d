"""The three things that can be dumped: an engine, a debug engine built from a model, and a simulation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from trtkit.dumping import runners
from trtkit.dumping.like import Settings
from trtkit.dumping.pairs import Pair, find_pairs
from trtkit.dumping.runners import EngineRunner, ModelRunner
from trtkit.errors import UnsupportedError
from trtkit.files import PathLike
from trtkit.graph.edit import Array, input_specs, name_of
from trtkit.graph.load import load_model
from trtkit.names import select
from trtkit.options import BuilderOptions, Precision
from trtkit.record import read_record
from trtkit.runtime.device import why_no_gpu
from trtkit.shapes import ShapeProfile, TensorSpec

Emit = Callable[[str, Array], None]


@dataclass
class Subject:
    """What is to be run. `run` hands over the chosen tensors, and those that `--like` needs."""

    inputs: Sequence[TensorSpec]
    run: Callable[[Mapping[str, Array], Emit], None]
    precision: str | None
    profiles: Sequence[ShapeProfile] = ()
    model_path: str | None = None
    pairs: Sequence[Pair] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    changes_fusion: bool = False


def open_engine(
    path: Path, globs: Sequence[str], options: BuilderOptions, model: ir.Model | None, stack: ExitStack
) -> Subject:
    record = read_record(path)
    unfused = record is None or runners.marks_unfused(record)
    if record and not unfused and (model or not globs):
        # The record tells, with no need of a GPU.
        outputs = [name_of(value) for value in model.graph.outputs] if model else []
        extra = record.settings.get("options", {}).get("extra_outputs")
        if not extra:
            runners.require_marked(path, globs, [*record.debug_tensors, *outputs], bool(record.debug_tensors))
    runner = stack.enter_context(closing(EngineRunner(path, globs, options)))

    def run(feed: Mapping[str, Array], emit: Emit) -> None:
        runner.run(feed, emit)
        marked = [*sorted(runner.heard), *(name for name in runner.outputs if record and name in record.debug_tensors)]
        runners.require_marked(
            path, globs, [*marked, *runner.outputs], bool(marked) or _has_extra_outputs(runner, model)
        )

    subject = Subject(runner.inputs, run, record.precision if record else None, runner.profiles)
    subject.changes_fusion = record is None or bool(record.debug_tensors)
    if record and model:
        names, skipped = runners.computed_tensors(model)
        why = "fused, or renamed by TensorRT" if unfused else "not marked when the engine was built"
        subject.skipped = {
            name: "marked, but TensorRT did not report it" if name in record.debug_tensors else why for name in names
        }
        subject.skipped |= skipped
        subject.model_path = record.model
    return subject


def _has_extra_outputs(runner: EngineRunner, model: ir.Model | None) -> bool:
    return model is not None and len(runner.outputs) > len(model.graph.outputs)


def simulate(
    source: Path,
    model: ir.Model,
    globs: Sequence[str],
    kept: Sequence[str],
    settings: Settings,
    weights: PathLike | None,
    scratch: Path,
) -> Subject:
    precision = settings.precision
    if precision != Precision():
        from trtkit.quantization.api import quantize

        quantize(
            source,
            scratch / "model.onnx",
            precision=precision,
            data=settings.data,
            shapes=settings.shapes,
            check=settings.check,
            options=settings.options,
            weights=weights,
        )
        model = runners.load_runnable(scratch / "model.onnx", None, settings.options.plugins)
    names, skipped = runners.computed_tensors(model)
    inputs = input_specs(model)
    chosen = select(globs, [*(spec.name for spec in inputs), *names], "--tensor", "tensor that can be dumped") or names
    runner = ModelRunner(model, [*chosen, *kept])

    def run(feed: Mapping[str, Array], emit: Emit) -> None:
        results = runner.run(feed)
        for name in list(results):
            emit(name, results.pop(name))

    return Subject(inputs, run, precision.label, (), str(source.resolve()), find_pairs(model), skipped)


def build_debug_engine(
    source: Path,
    model: ir.Model,
    globs: Sequence[str],
    kept: Sequence[str],
    settings: Settings,
    weights: PathLike | None,
    scratch: Path,
    stack: ExitStack,
) -> Subject:
    from trtkit.builder import build

    names, skipped = runners.computed_tensors(model)
    select(globs, names, "--tensor", "tensor that can be dumped")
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
        weights=weights,
        save_onnx=scratch / "model.onnx",
    )
    runner = stack.enter_context(closing(EngineRunner(built.engine, [*globs, *kept] if globs else (), options)))
    marked = built.record.debug_tensors
    why = "fused, or renamed by TensorRT" if options.debug_unfused else "a shape, a constant, or not in the network"
    skipped = {name: "marked, but TensorRT did not report it" if name in marked else why for name in names} | skipped
    pairs = find_pairs(load_model(scratch / "model.onnx"))
    path = str(source.resolve())
    return Subject(
        runner.inputs, runner.run, built.record.precision, runner.profiles, path, pairs, skipped, bool(marked)
    )
