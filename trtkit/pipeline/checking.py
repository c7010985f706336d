"""Checking a candidate against its float model, in simulation or on its engine, and holding it to the gates."""

import logging
from dataclasses import replace

from trtkit.core.errors import GateError, InputError, UnsupportedError
from trtkit.core.names import listing
from trtkit.core.record import Target
from trtkit.core.results import Accuracy
from trtkit.data.dataset import Dataset
from trtkit.evaluation.check import Simulator, engine_evaluator
from trtkit.evaluation.corners import beyond_simulation
from trtkit.evaluation.gates import missed, undecided, unfounded, where_checked
from trtkit.execution.engine_runner import EngineRunner
from trtkit.execution.onnx_runner import CannotRun
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.compiling import Built, compile_candidate
from trtkit.pipeline.mending import FAULTY, is_narrow_miss, meet_gate, mend, needs_mending, with_margin
from trtkit.pipeline.verdict import Verdict, judged
from trtkit.quantization.existing import is_quantized
from trtkit.quantization.formats import label_of
from trtkit.runtime.backend import Backend
from trtkit.runtime.target import usable_gpu
from trtkit.search import sensitivity
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Check

log = logging.getLogger(__name__)


def checks_on_engine(spec: BuildSpec, candidate: Candidate, target: Target) -> bool:
    if candidate.check_data is None or not usable_gpu(target, spec.options.device):
        return False
    if candidate.recipe.plan.implicit or spec.check.check_on != "auto":
        return candidate.recipe.plan.implicit or spec.check.check_on == "engine"
    # Past NMS, a plugin or not, the slightest change reorders the outputs. What goes into it compares better.
    return not (candidate.workload.unchecked and candidate.workload.checked)


def check_in_simulation(spec: BuildSpec, candidate: Candidate, engine_follows: bool = False) -> Verdict:
    """Layers return to float for a gate or after a collapse. If the `engine_follows`, only that needs a simulation."""
    check = spec.check
    workload, plan, samples = candidate.workload, candidate.recipe.plan, candidate.samples
    may_change = bool(plan.quantized) and not spec.plan
    needed = not engine_follows or (may_change and not candidate.timing_only)
    if samples is None or samples.check is None or plan.implicit or not needed:
        return Verdict(candidate)
    if is_quantized(workload.model) and not plan.half:
        if check.gated:
            raise InputError(
                "The model is already quantized, so a simulation has nothing to compare it with. "
                "Start from the float model, or use --check-on engine."
            )
        return Verdict(candidate)
    try:
        if not workload.checked:
            raise CannotRun("onnxruntime cannot run the model's plugins.")
        simulator = Simulator.for_check(workload, samples.check, check, spec.task)
        verdict, outcome = judged(candidate, simulator, {})
    except CannotRun as error:
        if check.gated and check.check_on != "engine":
            raise UnsupportedError(f"The gate cannot be simulated: {error} Use --check-on engine.") from error
        log.log(logging.INFO if engine_follows else logging.WARNING, "Accuracy is not simulated: %s", error)
        return Verdict(candidate)
    if not engine_follows:
        _note_limits(check, candidate, samples.check)
    assert verdict.accuracy is not None
    if may_change and missed(verdict.accuracy, check) and not unfounded(verdict.accuracy):
        verdict = meet_gate(spec, verdict, simulator)
    elif may_change and not (check.gated or candidate.timing_only) and needs_mending(outcome):
        verdict = mend(spec, verdict, simulator)
    return _enforce(check, verdict)


def _note_limits(check: Check, candidate: Candidate, data: Dataset) -> None:
    """Say what the simulation cannot show."""
    workload, plan = candidate.workload, candidate.recipe.plan
    if workload.unchecked:
        stop = "the first plugin" if workload.beyond_cpu else "the final NMS, TopK or ArgMax"
        log.info("The simulation stops at %s, and compares %s.", stop, listing(workload.checked))
    if large := beyond_simulation(workload, data):
        log.warning(
            "%s is too large to simulate, so an overflow there would go unseen. On a GPU, the check runs there too.",
            listing(large),
        )
    if not (plan.quantized or plan.half or plan.half_io):
        log.warning(
            "No precision is reduced, so the simulation compares the model with itself. "
            "Only --check-on engine checks TensorRT's own arithmetic."
        )


def build_and_check(spec: BuildSpec, simulated: Verdict, backend: Backend) -> tuple[Built, Verdict]:
    """The check is on the engine. One that narrowly misses a gate is built once more, with more layers in float."""
    built = compile_candidate(spec, simulated.candidate, backend)
    verdict = check_on_engine(spec, simulated, built.engine)
    if verdict.accuracy and (safer := _after_narrow_miss(spec, simulated, verdict.accuracy)):
        log.info("On the engine, %s. Building again with more layers in float.", missed(verdict.accuracy, spec.check))
        built = compile_candidate(spec, safer.candidate, backend)
        verdict = check_on_engine(spec, safer, built.engine)
    if spec.check.gated:
        _require_gates(spec.check, verdict)
    return built, verdict


def _after_narrow_miss(spec: BuildSpec, simulated: Verdict, on_engine: Accuracy) -> Verdict | None:
    if not is_narrow_miss(spec, simulated, on_engine):
        return None
    workload, samples = simulated.candidate.workload, simulated.candidate.samples
    assert samples is not None and samples.judge is not None
    return with_margin(spec, simulated, Simulator.for_check(workload, samples.judge, spec.check, spec.task), on_engine)


def check_on_engine(spec: BuildSpec, verdict: Verdict, engine: bytes) -> Verdict:
    """Return the verdict with the accuracy that the engine has."""
    check, workload, samples = spec.check, verdict.candidate.workload, verdict.candidate.samples
    assert samples is not None and samples.check is not None
    try:
        with (
            EngineRunner(engine, spec.options) as runner,
            engine_evaluator(workload, samples.check, check, spec.task) as evaluator,
        ):
            accuracy = evaluator.evaluate(runner, "Checking the engine", intervals=True).accuracy
    except CannotRun as error:
        if check.gated or check.check_on == "engine":
            raise
        log.warning("Accuracy is not checked: %s", error)
        return verdict
    simulated = verdict.accuracy
    if accuracy.collapsed and simulated and not simulated.collapsed and FAULTY * simulated.error < accuracy.error:
        log.warning(
            "In simulation the error is only %.3g, so the fault may lie with this TensorRT. "
            "Try fewer precision flags, or another TensorRT.",
            simulated.error,
        )
    return replace(verdict, accuracy=replace(accuracy, held_out=samples.held_out, helped_choose=samples.helped_choose))


def _require_gates(check: Check, verdict: Verdict) -> None:
    accuracy = verdict.accuracy
    assert accuracy is not None
    if not (reason := missed(accuracy, check)):
        return
    if unfounded(accuracy):
        remedy = "Give data that the model can take: --images, --data, or --range for random data."
    elif any(task.near_chance for task in accuracy.tasks):
        remedy = "Check the preprocessing and the labels' class order."
    elif verdict.worst_layers and accuracy.ran_on == "simulation":
        remedy = (
            f"Meeting it would leave less {label_of(verdict.candidate.recipe.plan.formats)} than "
            f"--min-int8-share {check.min_int8_share:g}. "
            f"The worst layers are {listing(verdict.worst_layers)}."
        )
    else:
        remedy = "Keep more in higher precision with --keep-float or --keep-fp32, or loosen the gate."
    if doubt := undecided(accuracy, check):
        remedy = f"{doubt} {remedy}"
    result = {"accuracy": accuracy, "int8": None, **verdict.summaries}
    raise GateError(f"The gate is missed {where_checked(accuracy)}: {reason}. {remedy} Nothing was written.", result)


def _enforce(check: Check, verdict: Verdict) -> Verdict:
    """Raise if a gate is missed, and look for the cause of a collapse."""
    _require_gates(check, verdict)
    accuracy, candidate = verdict.accuracy, verdict.candidate
    assert accuracy is not None and candidate.check_data is not None
    if verdict.worst_layers or not (accuracy.collapsed and candidate.recipe.plan.quantized) or candidate.timing_only:
        return verdict
    worst_layers = sensitivity.worst_layers(candidate.workload, candidate.check_data, check.mask, candidate.recipe)
    return replace(verdict, worst_layers=worst_layers)
