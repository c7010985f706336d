"""`trtkit.build` and `trtkit.quantize`, and the one sequence of steps that they and `tune` take.

    prepare -> optimize -> calibrate -> validate -> accuracy control -> compile -> validate -> write

Each function imports its steps itself, since onnx and onnxruntime take longer to import than a reuse may take.
"""

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtkit.core import files, progress
from trtkit.core.ends import Ends
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike, read_bytes
from trtkit.core.record import Record, Target, read_record
from trtkit.core.results import Accuracy, FormatSummary, Gate, Sparsity
from trtkit.core.shapes import Shapes
from trtkit.pipeline.advice import advise, warn_of_accuracy, warn_of_lost_formats
from trtkit.pipeline.preflight.requirements import choose_tensorrt
from trtkit.pipeline.reuse import build_key, why_rebuild
from trtkit.pipeline.storage.tuned_plan import with_plan
from trtkit.runtime.backend import Backend
from trtkit.sources.info import informed
from trtkit.sources.resolve import as_path, output_for, resolved
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Data
from trtkit.spec.models import Model
from trtkit.spec.options import BuilderOptions, Check, Precision
from trtkit.spec.tasks import TaskOptions

if TYPE_CHECKING:
    from trtkit.execution.workload import Workload
    from trtkit.pipeline.candidate import Verdict
    from trtkit.pipeline.compile import Built
    from trtkit.pipeline.splits import Splits
    from trtkit.pipeline.validate import Validator
    from trtkit.quantization.dialect import Dialect
    from trtkit.runtime.inference.engine import Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildResult:
    """An engine with its record.

    `reused` says that the engine on disk was up to date, and `rebuilt_because` why one that was there was not.
    """

    engine: Path
    record: Record
    reused: bool = False
    rebuilt_because: str | None = None


@dataclass(frozen=True)
class QuantizeResult:
    """The `model` that was written. The other fields are as in an engine's record."""

    model: Path
    precision: str
    timing_only: bool
    data: str
    int8: FormatSummary | None
    fp32_nodes: dict[str, str]
    accuracy: Accuracy | None
    rewrites: dict[str, int] = field(default_factory=dict)
    fp8: FormatSummary | None = None
    int4: FormatSummary | None = None
    sparsity: Sparsity | None = None
    modules: dict[str, str] = field(default_factory=dict)
    ends: Ends = field(default_factory=Ends)
    gate: Gate | None = None


def build(
    model: Model,
    output: PathLike | None = None,
    *,
    precision: Precision = Precision(),
    data: Data = None,
    shapes: Shapes = (),
    check: Check = Check(),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
    save_onnx: PathLike | None = None,
    force: bool = False,
    task: TaskOptions = TaskOptions(),
    validation: Data = None,
    plan: PathLike | None = None,
) -> BuildResult:
    """Build an engine from a model and check it, unless the one at `output` is up to date.

    The model is an ONNX or Caffe file, a folder, `hf://OWNER/NAME`, a ModelProto, a torch module or an exported
    program. By default the engine goes beside a file, or else in the working directory. After any error the old engine
    is as it was.
    `validation` is data that only checks. Without it, some of `data` is set aside. A `plan` that `tune` saved takes the
    place of `precision` and of calibration.
    """
    path, data = as_path(model, data, shapes)
    output = output_for(model, output)
    spec = BuildSpec(
        path, output, precision, data, shapes, check, options, weights, save_onnx, force, task, validation, plan
    )
    return run_build(spec)


@files.protecting()
def run_build(spec: BuildSpec) -> BuildResult:
    """Reuse the engine at the spec's destination, or else make it."""
    spec = resolved(spec)
    read_bytes(spec.model, 1)
    spec = informed(with_plan(spec))
    spec = replace(spec, precision=spec.precision.with_default_fp16())
    backend, target = choose_tensorrt(spec)
    engine = spec.destination
    old = read_record(engine)
    reason = why_rebuild(spec, target, old) if os.path.isfile(engine) else None  # noqa: PTH113
    if reason:
        log.info("Rebuilding %s: %s.", engine, reason)
        result = replace(_make_engine(spec, backend, target, None), rebuilt_because=reason)
    elif old and not spec.judged_by_code:
        result = BuildResult(engine, old, reused=True)
    else:
        result = _make_engine(spec, backend, target, old)
    advise(spec, backend, result.record)
    return result


def _make_engine(spec: BuildSpec, backend: Backend, target: Target, old: Record | None) -> BuildResult:
    """Take all the steps. `old` is the record of an engine that is up to date, if it passes its check again."""
    from trtkit.pipeline.compile import require_buildable, target_for
    from trtkit.pipeline.latency import time_briefly
    from trtkit.pipeline.optimize import optimize
    from trtkit.pipeline.prepare import prepare
    from trtkit.pipeline.recheck import recheck
    from trtkit.pipeline.validate import Validator, checks_on_engine
    from trtkit.pipeline.write import write_files
    from trtkit.quantization.dialect import dialect_of

    if old:
        log.info("Checking %s again, since your own metric or plugin may judge otherwise now.", spec.destination)
    dialect = dialect_of(backend)
    with progress.track("Preparing the model", 3) as advance:
        workload = prepare(spec, backend)
        key = build_key(spec, target, workload.digest)
        advance(1)
        target = target_for(workload, backend, target)
        require_buildable(workload, backend)
        advance(1)
        optimized = optimize(spec, workload, dialect)

    verdict = reduce_precision(spec, optimized, dialect, target)
    with Validator(spec, optimized) as validator:
        on_engine = validator if checks_on_engine(spec, verdict.candidate, target) else None
        if old and (record := recheck(spec, old, verdict, on_engine)):
            return BuildResult(spec.destination, record, reused=True)
        reason = "checking it again did not confirm it" if old else None
        if reason:
            log.info("Rebuilding %s: %s.", spec.destination, reason)
        files.require_distinct(spec.written, ())  # against what the user's scripts have read
        built, verdict = _compile_and_check(spec, verdict, backend, target, validator)
    latency = time_briefly(spec, workload, target, built.engine)
    record = write_files(spec, target, verdict, built, latency, key)
    return BuildResult(spec.destination, record, rebuilt_because=reason)


def reduce_precision(
    spec: BuildSpec,
    workload: "Workload",
    dialect: "Dialect",
    target: Target | None = None,
    splits: "Splits | None" = None,
) -> "Verdict":
    """Calibrate and simulate, and return layers to a wider type until the gate holds, or else raise GateError.

    `target` is that of the engine, if one follows. The test samples of `splits` take the place of the spec's own.
    """
    from trtkit.pipeline.accuracy_control import control_accuracy, explain_collapse
    from trtkit.pipeline.calibrate import calibrate
    from trtkit.pipeline.candidate import Verdict
    from trtkit.pipeline.validate import check_in_simulation, require_gates

    candidate = calibrate(spec, workload, dialect)
    if splits:
        candidate = candidate.checked_on(splits, candidate.used_for)
    if not (simulated := check_in_simulation(spec, candidate, target)):
        return Verdict(candidate)
    verdict = control_accuracy(spec, *simulated)
    require_gates(spec, verdict)
    return explain_collapse(spec, verdict)


def _compile_and_check(
    spec: BuildSpec, simulated: "Verdict", backend: Backend, target: Target, validator: "Validator"
) -> "tuple[Built, Verdict]":
    """Compile and check the engine. One that misses the gate is built again, with more layers in a wider type."""
    from trtkit.pipeline.compile import compile_candidate
    from trtkit.pipeline.engine_miss import after_engine_miss
    from trtkit.pipeline.validate import require_gates

    retries = 0
    while True:
        built = compile_candidate(spec, simulated.candidate, backend)
        verdict = validator.judge(simulated, built.engine, target)
        reason = verdict.missed(spec.check)
        if not (reason and (safer := after_engine_miss(spec, simulated, verdict, validator, retries))):
            require_gates(spec, verdict)
            return built, verdict
        log.info("On the engine, %s. Building again with more layers in a wider type.", reason)
        simulated, retries = safer, retries + 1


def load_or_build(
    model: Model,
    output: PathLike | None = None,
    *,
    precision: Precision = Precision(),
    data: Data = None,
    shapes: Shapes = (),
    check: Check = Check(),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
    force: bool = False,
    task: TaskOptions = TaskOptions(),
    validation: Data = None,
    plan: PathLike | None = None,
) -> "Engine":
    """Build an engine as `build` does, and load it on the GPU."""
    from trtkit.runtime.inference.engine import Engine

    result = build(
        model, output, precision=precision, data=data, shapes=shapes, check=check, options=options,
        weights=weights, force=force, task=task, validation=validation, plan=plan,
    )  # fmt: skip
    return Engine(result.engine, backend=options.backend, device=options.device, plugins=options.plugins)


def quantize(
    model: Model,
    output: PathLike,
    *,
    precision: Precision = Precision(int8=True),
    data: Data = None,
    shapes: Shapes = (),
    check: Check = Check(),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
    portable: bool = False,
    task: TaskOptions = TaskOptions(),
    validation: Data = None,
) -> QuantizeResult:
    """Write `model` in reduced precision, INT8 if `precision` names none, and check it by simulation.

    `portable` insists on the form that TensorRT 8.6 reads too. `options` matter only for plugins, extra outputs, the
    optimizer and calibration on the GPU.
    """
    path, data = as_path(model, data, shapes)
    spec = BuildSpec(path, output, precision, data, shapes, check, options, weights, task=task, validation=validation)
    return run_quantize(spec, portable)


@files.protecting()
def run_quantize(spec: BuildSpec, portable: bool = False) -> QuantizeResult:
    """Take the steps up to the compiler, and write the model."""
    from trtkit.evaluation.decoding.attach import with_ends
    from trtkit.graph.old_parser import for_old_parser, require_portable
    from trtkit.graph.save import save_model
    from trtkit.pipeline.compile import built_formats
    from trtkit.pipeline.optimize import optimize
    from trtkit.pipeline.prepare import prepare
    from trtkit.pipeline.write import findings, save_cache
    from trtkit.quantization.dialect import PORTABLE, TYPED
    from trtkit.quantization.formats import label_of

    if spec.precision.label == "FP32":
        spec = replace(spec, precision=replace(spec.precision, int8=True))
    if spec.precision.calibrator == "native" or spec.check.check_on == "engine":
        raise InputError("--calibrator native and --check-on engine need an engine. Use `trtkit build`.")
    if portable and {*spec.precision.quantized} - {"int8"}:
        raise InputError("The portable form is for TensorRT 8.6, which has neither FP8 nor INT4. Leave out --portable.")
    if portable and spec.precision.half:
        raise InputError("The portable form holds no half precision. Leave that to the builder's FP16 flag.")
    spec = informed(resolved(spec))
    workload = replace(prepare(spec, opset=PORTABLE.opset), half_nodes={}) if portable else prepare(spec)
    dialect = PORTABLE if portable else TYPED
    workload = optimize(spec, workload, dialect)
    if portable:
        require_portable(workload.model)
    verdict = reduce_precision(spec, workload, dialect)
    candidate = verdict.candidate
    model = with_ends(candidate.typed, workload.ends)
    save_model(for_old_parser(model) if portable else model, spec.destination)
    save_cache(spec, candidate)
    found, formats = findings(spec, verdict, candidate.typed), built_formats(candidate.typed, candidate.recipe.plan)
    found["data"] = found["data"] or "none"
    warn_of_lost_formats(spec, label_of(formats), found["gate"])
    warn_of_accuracy(spec.check, candidate.timing_only, verdict.accuracy, verdict.summaries)
    return QuantizeResult(spec.destination, label_of(formats), **found)
