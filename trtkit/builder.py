"""`trtkit.build`: from a model to a checked engine, unless the one on disk will do."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtkit.core import files, progress
from trtkit.core.files import PathLike, read_bytes
from trtkit.core.record import Record, Target, read_record
from trtkit.core.shapes import Shapes
from trtkit.pipeline.advice import advise
from trtkit.pipeline.requirements import choose_tensorrt
from trtkit.pipeline.reuse import inputs_key, outputs_key, why_rebuild
from trtkit.pipeline.saved_plan import with_plan
from trtkit.runtime.backend import Backend
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Data
from trtkit.spec.options import BuilderOptions, Check, Precision
from trtkit.spec.tasks import TaskOptions

if TYPE_CHECKING:
    from trtkit.runtime.inference.engine import Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildResult:
    """`reused` says that the engine on disk was up to date; `rebuilt_because` why one that was there was not."""

    engine: Path
    record: Record
    reused: bool = False
    rebuilt_because: str | None = None


def build(
    model: PathLike,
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
    """Build an engine from an ONNX or Caffe model and check it, unless the one at `output` is up to date.

    The engine goes beside the model, as `.trt`, by default. After any error the old engine is as it was.
    `validation` is data that only checks. Without it, some of `data` is set aside. A `plan` that `tune` saved takes the
    place of `precision` and of calibration.
    """
    spec = BuildSpec(
        Path(model), output, precision, data, shapes, check, options, weights, save_onnx, force, task, validation, plan
    )
    return run_build(spec)


@files.protecting()
def run_build(spec: BuildSpec) -> BuildResult:
    read_bytes(spec.model, 1)
    spec = with_plan(spec)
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
    """`old` is the record of an engine that is up to date, if it passes its check again."""
    # onnx and onnxruntime take longer to import than a reuse may take.
    from trtkit.pipeline.candidate import reduce_precision
    from trtkit.pipeline.checking import build_and_check, check_in_simulation, checks_on_engine
    from trtkit.pipeline.compiling import compile_candidate, require_buildable, target_for
    from trtkit.pipeline.latency import time_briefly
    from trtkit.pipeline.optimizing import optimize
    from trtkit.pipeline.preparation import prepare
    from trtkit.pipeline.rechecking import candidate_key, recheck
    from trtkit.pipeline.recording import write_files
    from trtkit.quantization.dialect import dialect_of

    if old:
        log.info("Checking %s again, since your own metric or plugin may judge otherwise now.", spec.destination)
    dialect = dialect_of(backend)
    with progress.track("Preparing the model", 3) as advance:
        workload = prepare(spec, backend)
        key = inputs_key(spec, target, workload.digest) | outputs_key(spec)
        advance(1)
        target = target_for(workload, backend, target)
        require_buildable(workload, backend)
        advance(1)
        optimized = optimize(spec, workload, dialect)

    candidate = reduce_precision(spec, optimized, dialect)
    on_engine = checks_on_engine(spec, candidate, target)
    verdict = check_in_simulation(spec, candidate, engine_follows=on_engine)
    if old and (record := recheck(spec, old, verdict, on_engine)):
        return BuildResult(spec.destination, record, reused=True)
    reason = "checking it again did not confirm it" if old else None
    if reason:
        log.info("Rebuilding %s: %s.", spec.destination, reason)
    files.require_distinct(spec.written, ())  # against what the user's scripts have read
    if on_engine:
        built, verdict = build_and_check(spec, verdict, backend)
    else:
        built = compile_candidate(spec, verdict.candidate, backend)
    latency = time_briefly(spec, workload, target, built.engine)
    record = write_files(spec, target, verdict, built, latency, key | candidate_key(spec, verdict.candidate))
    return BuildResult(spec.destination, record, rebuilt_because=reason)


def load_or_build(
    model: PathLike,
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
    """`build`, and then the engine loaded on the GPU."""
    from trtkit.runtime.inference.engine import Engine

    result = build(
        model, output, precision=precision, data=data, shapes=shapes, check=check, options=options,
        weights=weights, force=force, task=task, validation=validation, plan=plan,
    )  # fmt: skip
    return Engine(result.engine, backend=options.backend, device=options.device, plugins=options.plugins)
