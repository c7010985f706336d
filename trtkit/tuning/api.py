"""`trtkit.tune`: the fastest engine that meets a gate, by measurement."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import GateError, InputError, TrtkitError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.messages import without_repeats
from trtkit.core.record import Record, Target, record_path
from trtkit.core.serialization import digest_of
from trtkit.core.shapes import Shapes
from trtkit.data.fingerprints import fingerprint
from trtkit.execution.outputs import require_outputs
from trtkit.pipeline import splits
from trtkit.pipeline.advice import advise
from trtkit.pipeline.compile import require_buildable
from trtkit.pipeline.preflight.requirements import choose_tensorrt, inputs_of, require_writable
from trtkit.pipeline.prepare import prepare
from trtkit.pipeline.reuse import inputs_key, shaping_options
from trtkit.pipeline.storage.tuned_plan import plan_path
from trtkit.pipeline.validate import Validator
from trtkit.quantization.selection import select
from trtkit.runtime.backend import Backend
from trtkit.runtime.building.timing_cache import default_cache, keeps_timings
from trtkit.runtime.cuda.processes import other_processes
from trtkit.runtime.target import usable_gpu, why_no_engines
from trtkit.search.fastest import Search
from trtkit.sources.info import informed
from trtkit.sources.resolve import as_path, output_for, resolved
from trtkit.spec.build import BuildSpec, built_with
from trtkit.spec.data import Data, with_found
from trtkit.spec.models import Model
from trtkit.spec.options import BuilderOptions, Check, Precision, changed, flag
from trtkit.spec.tasks import TaskOptions
from trtkit.tuning.bases import FP32, bases_of, spec_of
from trtkit.tuning.candidates import Candidates
from trtkit.tuning.journal import Journal, index_path, journal_folder
from trtkit.tuning.results import TuneResult, TuningInterrupted
from trtkit.tuning.trials import EngineTrials
from trtkit.tuning.verdicts import conclusion_of, rows_of

log = logging.getLogger(__name__)

TRIALS_SINCE = "0.2.0"  # the first release whose trials still hold. Each was built, checked and timed, so they go on

# Of the budget, what is kept for timing the finalists: as long as their rounds take, but no more than a tenth.
FINAL_SECONDS, FINAL_SHARE = 10, 0.1


def tune(
    model: Model,
    output: PathLike | None = None,
    *,
    data: Data,
    shapes: Shapes = (),
    check: Check = Check(),
    task: TaskOptions = TaskOptions(),
    validation: Data = None,
    budget: float = 10,
    precision: Precision = Precision(int8=True),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
    force: bool = False,
) -> TuneResult:
    """Build and time several plans for a model, and write the fastest engine that meets the gate, with its plan.

    No build starts after `budget` minutes, once there is an answer. A later call goes on from this one, unless `force`.
    The best engine so far is always on disk, and a KeyboardInterrupt has the `result` so far. If no candidate meets the
    gate, so has the GateError.
    """
    path, data = as_path(model, data, shapes)
    output = output_for(model, output)
    spec = BuildSpec(path, output, precision, data, shapes, check, options, weights, None, force, task, validation)
    return run_tune(spec, budget)


@files.protecting()
def run_tune(spec: BuildSpec, budget: float) -> TuneResult:
    spec = resolved(spec)
    started = time.perf_counter()
    _require_tunable(spec, budget)
    spec = informed(spec)
    backend, target = _choose_tensorrt(spec)
    if not spec.has_real_data:
        raise InputError(
            "A gate means nothing on random data, so tuning needs your own. Give --images, --data or --text."
        )
    bases = bases_of(spec)
    candidates = _candidates(spec, backend, target, bases[0])
    spec, deadline = candidates.spec, started + 60 * budget - min(FINAL_SECONDS, FINAL_SHARE * 60 * budget)
    shared = _report_other_work(spec.options.device)
    # Every format splits the same data.
    with without_repeats(splits.log), Validator(spec, candidates.first) as validator:
        trials = EngineTrials(candidates, validator)
        search = Search(trials, lambda: deadline - time.perf_counter(), candidates.journal.trials)

        def result(stopped: str) -> TuneResult:
            record = trials.record
            return TuneResult(
                engine=spec.destination if record else None,
                record=record,
                plan=plan_path(spec.destination) if record else None,
                timing_cache=_timing_cache(spec, backend, record),
                gate=spec.check,
                default_gate=spec.check.by_default,
                candidates=rows_of(search),
                conclusion=conclusion_of(search, bases),
                stopped=stopped,
                seconds=time.perf_counter() - started,
            )

        try:
            search.run(bases, FP32)
        except KeyboardInterrupt as interrupt:
            search.keep_fastest()
            if search.kept is None:
                raise
            raise TuningInterrupted(result("interrupted")) from interrupt
    done = result("budget" if search.untried else "finished")
    if trials.record is None:
        reasons = " ".join(f"{each.name}: {each.reason.rstrip('.')}." for each in done.candidates)
        if any(each.verdict == "missed" for each in done.candidates):
            raise GateError(f"No candidate meets the gate. {reasons} No engine was written.", done)
        raise TrtkitError(f"No candidate could be built and run. {reasons}")
    if not shared:
        _report_other_work(spec.options.device)
    advise(replace(spec, precision=Precision(), plan=done.plan), backend, trials.record)
    return done


def tuning_files(spec: BuildSpec) -> list[Path]:
    """Return the files that tuning writes, besides the caches and the engines in its folder."""
    engine = spec.destination
    return [engine, record_path(engine), plan_path(engine), index_path(journal_folder(engine))]


def _require_tunable(spec: BuildSpec, budget: float) -> None:
    files.read_bytes(spec.model, 1)
    if not 0 <= budget < math.inf:
        raise InputError(f"--budget must be a number of minutes from 0 up, not {budget:g}.")
    if spec.check.check_on == "simulation":
        raise InputError("Tuning runs the engines, so it does not take --check-on simulation. Leave that out.")
    for name in (*changed(spec.precision), *changed(spec.options)):
        if name in ("calibrator", "debug_tensors", "debug_unfused", "measure_latency"):
            raise InputError(f"Tuning does not take {flag(name)}. Leave it out, or use `trtkit build`.")


def _choose_tensorrt(spec: BuildSpec) -> tuple[Backend, Target]:
    remedy = "Run it on the GPU that the engine is for. `trtkit build` needs none with TensorRT-RTX."
    if reason := why_no_engines(spec.options):
        raise UnsupportedError(f"Tuning times engines, so it needs a GPU that runs them, but {reason}. {remedy}")
    backend, target = choose_tensorrt(spec)
    if not usable_gpu(target, spec.options.device):
        raise UnsupportedError(f"Tuning times engines, but this machine's GPU runs none for {target}. {remedy}")
    return backend, target


def _candidates(spec: BuildSpec, backend: Backend, target: Target, half: str) -> Candidates:
    """Prepare the model and open the journal. All that can be wrong with the request shows here, before a build."""
    folder = journal_folder(spec.destination)
    require_outputs(tuning_files(spec), inputs_of(spec))
    if isinstance(spec.data, Iterator):
        spec = replace(spec, data=list(spec.data))
    if isinstance(spec.validation, Iterator):
        spec = replace(spec, validation=list(spec.validation))
    if backend.can.timing_cache and spec.options.timing_cache is None:
        cache = folder / f"timing-{digest_of([target.backend, target.version, target.gpu])[:8]}.cache"
        # The builds must share their timings, also where the default cache would not keep them.
        if cache.is_file() or not keeps_timings(spec.options.device):
            spec = replace(spec, options=replace(spec.options, timing_cache=cache))
    workload = prepare(spec_of(spec, half), backend)
    require_writable(spec, workload.files)
    require_buildable(workload, backend)
    select(workload.original, spec.precision, workload.removed_nodes)
    inputs = inputs_key(spec, target, workload.digest) | {"trtkit": TRIALS_SINCE}
    inputs["data"] = fingerprint(with_found(spec.data, workload.found))
    # Nothing shows that the user's code gives the same data, or the same verdicts, again.
    key = None if inputs["data"] is None or spec.judged_by_code else digest_of([inputs, shaping_options(spec)])
    return Candidates(spec, backend, target, Journal(folder, key, afresh=spec.force), half, workload)


def _timing_cache(spec: BuildSpec, backend: Backend, record: Record | None) -> Path | None:
    """Return the file that has the winner's timings."""
    if spec.options.timing_cache:
        return Path(spec.options.timing_cache)
    cache = record and default_cache(backend, built_with(record).options, spec.precision.sparsity)
    return cache if cache and cache.is_file() else None


def _report_other_work(device: int) -> bool:
    if count := other_processes(device):
        log.warning(
            "%s using this GPU. Any work there disturbs the timing, and TensorRT's choice of kernels.",
            "Another process is" if count == 1 else f"{count} other processes are",
        )
    return bool(count)
