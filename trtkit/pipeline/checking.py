"""Checking a candidate against its float model, in simulation or on its engine, and holding it to the gates."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trtkit.core.errors import GateError, InputError, UnsupportedError
from trtkit.core.names import listing
from trtkit.core.options import Check
from trtkit.core.record import Target
from trtkit.core.results import Accuracy, Int8Summary
from trtkit.evaluation.engine_check import check_engine
from trtkit.evaluation.gates import missed
from trtkit.evaluation.reference import Reference
from trtkit.execution.engine_runner import EngineRunner
from trtkit.execution.onnx_runner import CannotRun
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.spec import BuildSpec
from trtkit.quantization.existing import is_quantized
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import typed_model
from trtkit.runtime.target import usable_gpu
from trtkit.search import sensitivity

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """A candidate with what its check found. `worst_layers` has the error that each causes alone."""

    candidate: Candidate
    accuracy: Accuracy | None = None
    worst_layers: Mapping[str, float] = field(default_factory=dict)

    @property
    def summary(self) -> Int8Summary | None:
        recipe, calibration = self.candidate.recipe, self.candidate.calibration
        plan = recipe.plan
        if not plan.needs_ranges:
            return None
        work = {} if plan.implicit else self.candidate.workload.work
        return Int8Summary(
            method="native" if plan.implicit else recipe.method,
            source=calibration.source,
            samples=calibration.samples,
            layers=None if plan.implicit else len(plan.quantized.keys() & work.keys()),
            share=None if plan.implicit else plan.share(work),
            repairs=recipe.repairs,
            float_nodes=dict(plan.float_nodes),
            worst_layers=dict(self.worst_layers),
            attention=len(plan.quantized.keys() - work.keys()),
        )


def checks_on_engine(spec: BuildSpec, candidate: Candidate, target: Target) -> bool:
    if candidate.check_data is None or not usable_gpu(target, spec.options.device):
        return False
    if candidate.recipe.plan.implicit or spec.check.check_on != "auto":
        return candidate.recipe.plan.implicit or spec.check.check_on == "engine"
    # Past NMS, a plugin or not, the slightest change reorders the outputs. What goes into it compares better.
    return not (candidate.workload.unchecked and candidate.workload.checked)


def check_in_simulation(check: Check, candidate: Candidate, engine_follows: bool = False) -> Verdict:
    """Layers return to float until the gates hold. If the `engine_follows`, only that needs a simulation."""
    workload, plan, samples = candidate.workload, candidate.recipe.plan, candidate.samples
    needed = not engine_follows or (check.gated and bool(plan.quantized))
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
        reference = Reference.simulated(workload, samples.check, check.mask)
        accuracy = reference.simulate(candidate.typed, samples.held_out)
    except CannotRun as error:
        if check.gated and check.check_on != "engine":
            raise UnsupportedError(f"The gate cannot be simulated: {error} Use --check-on engine.") from error
        log.warning("Accuracy is not simulated: %s", error)
        return Verdict(candidate)
    if workload.unchecked:
        stop = "the first plugin" if workload.beyond_cpu else "the final NMS, TopK or ArgMax"
        log.info("The simulation stops at %s, and compares %s.", stop, listing(workload.checked))
    verdict = Verdict(candidate, accuracy)
    if missed(accuracy, check) and plan.quantized:
        verdict = _return_layers_to_float(check, verdict, reference)
    return _enforce(check, verdict)


def check_on_engine(spec: BuildSpec, verdict: Verdict, engine: bytes) -> Verdict:
    check, workload, samples = spec.check, verdict.candidate.workload, verdict.candidate.samples
    assert samples is not None and samples.check is not None
    try:
        with EngineRunner(engine, spec.options) as runner:
            accuracy = check_engine(runner, workload, samples.check, check.mask, samples.held_out)
    except CannotRun as error:
        if check.gated or check.check_on == "engine":
            raise
        log.warning("Accuracy is not checked: %s", error)
        return verdict
    return _enforce(check, replace(verdict, accuracy=accuracy))


def _return_layers_to_float(check: Check, verdict: Verdict, reference: Reference) -> Verdict:
    candidate = verdict.candidate
    workload, samples = candidate.workload, candidate.samples
    assert samples is not None
    measured: dict[frozenset[str], Accuracy] = {}

    def passes(recipe: Recipe) -> bool:
        accuracy = reference.compare(typed_model(workload.model, recipe)).accuracy("simulation", samples.held_out)
        measured[frozenset(recipe.plan.quantized)] = accuracy
        return not missed(accuracy, check)

    def allowed(recipe: Recipe) -> bool:
        return recipe.plan.share(workload.work) >= max(check.min_int8_share, 1e-12)

    # If half precision alone misses the gate, no choice of INT8 layers can mend it.
    if not passes(sensitivity.with_float(candidate.recipe, list(candidate.recipe.plan.quantized))):
        return verdict
    ranking = Reference.simulated(workload, samples.calibration.split(8)[0], check.mask)
    recipe, worst_layers = sensitivity.relax(ranking, candidate.recipe, passes, allowed)
    if recipe is None:
        return replace(verdict, worst_layers=dict(list(worst_layers.items())[:5]))
    return Verdict(replace(candidate, recipe=recipe), measured[frozenset(recipe.plan.quantized)], worst_layers)


def _enforce(check: Check, verdict: Verdict) -> Verdict:
    """Raise if a gate is missed, and look for the cause of a collapse."""
    accuracy, candidate = verdict.accuracy, verdict.candidate
    assert accuracy is not None and candidate.check_data is not None
    if reason := missed(accuracy, check):
        if verdict.worst_layers and accuracy.ran_on == "simulation":
            remedy = (
                f"Meeting it would leave less INT8 than --min-int8-share {check.min_int8_share:g}. "
                f"The worst layers are {listing(verdict.worst_layers)}."
            )
        else:
            remedy = "Keep more in higher precision with --keep-float or --keep-fp32, or loosen the gate."
        result = {"accuracy": accuracy, "int8": verdict.summary}
        raise GateError(f"The gate is missed in {accuracy.ran_on}: {reason}. {remedy} Nothing was written.", result)
    workload, recipe, data = candidate.workload, candidate.recipe, candidate.check_data
    if not (accuracy.collapsed and recipe.plan.quantized and workload.checked) or candidate.timing_only:
        return verdict
    if accuracy.ran_on == "engine":
        simulated = Reference.simulated(workload, data, check.mask).simulate(candidate.typed, False)
        if not simulated.collapsed and simulated.error < accuracy.error / 2:
            log.warning(
                "In simulation the error is only %.3g, so the fault may lie with this TensorRT. "
                "Try fewer precision flags, or another TensorRT.",
                simulated.error,
            )
            return verdict
    worst_layers = verdict.worst_layers or sensitivity.worst_layers(workload, data, check.mask, recipe)
    return replace(verdict, worst_layers=worst_layers)
