"""Returning layers to float: until a gate holds or, with no gate, to mend a collapse."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import islice

from trtkit.core import progress
from trtkit.core.results import GATE_REASON, RETRY_REASON, Accuracy, mend_reason
from trtkit.evaluation.check import Simulator
from trtkit.evaluation.evaluator import Outcome
from trtkit.evaluation.gates import missed
from trtkit.pipeline.candidate import Candidate, recalibrated
from trtkit.pipeline.float_trials import FloatTrials
from trtkit.pipeline.verdict import Verdict, judged
from trtkit.quantization.formats import label_of
from trtkit.quantization.placement import place
from trtkit.quantization.selection import select
from trtkit.search.sensitivity import Layers, fewest
from trtkit.spec.build import BuildSpec

log = logging.getLogger(__name__)

ATTEMPTS = 4  # how often the samples that judge may refuse a choice of layers
TIGHTER = 0.75  # of the loss of a choice that they refused
FAULTY = 2  # an engine with this many times its simulation's error is no matter of rounding
MAX_CULPRITS = 24  # a collapse that more layers share is no matter of a few bad ones
AMPLE_SHARE = 0.9  # the INT8 that is kept once the collapse is gone
# A detector loses points of mAP long before it collapses, and few pictures show that better by their box loss.
POOR_BOXES, GOOD_BOXES = 0.05, 0.025


def needs_mending(outcome: Outcome) -> bool:
    return outcome.accuracy.collapsed or outcome.box_loss > POOR_BOXES


def meet_gate(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict:
    """With the fewest layers in float that hold the gate. If none do, the `verdict` gains the worst layers."""
    candidate, check, samples = verdict.candidate, spec.check, verdict.candidate.samples
    assert samples is not None and samples.judge is not None
    trials = FloatTrials.of(spec, candidate, simulator)

    def holds(layers: Layers, most: float = math.inf) -> bool:
        outcome = trials.outcome(layers)
        # These samples may lack the boxes that the others have.
        judges = check.min_agreement is None or outcome.accuracy.agreement is not None
        return judges and not missed(outcome.accuracy, check) and not outcome.loss > most

    # If half precision alone misses the gate, no choice of INT8 layers can mend it.
    if not holds(list(candidate.recipe.plan.quantized)):
        return verdict
    if samples.judge is not samples.check:
        simulator = Simulator.for_check(candidate.workload, samples.judge, check, simulator.tasks)
    refused: Layers | None = []
    if not holds([]) and (culprits := _culprits(trials, (), holds)):
        trials, refused = trials.after(culprits, GATE_REASON), None
    for attempt in range(ATTEMPTS):
        # Where the samples that choose are content and those that judge are not, only a smaller loss can help.
        most = TIGHTER * trials.outcome(refused).loss if refused is not None and holds(refused) else math.inf
        enough = refused is None and holds([])
        layers = [] if enough else fewest(trials.ranking, partial(holds, most=most), trials.allowed)
        if layers == refused or not holds(layers):
            break
        mended = trials.verdict(layers, RETRY_REASON if attempt else GATE_REASON, simulator, attempt > 0)
        assert mended.accuracy is not None
        if not missed(mended.accuracy, check):
            return mended
        refused = layers
    return trials.with_worst_layers(verdict)


def is_narrow_miss(spec: BuildSpec, verdict: Verdict, on_engine: Accuracy) -> bool:
    """Whether the engine misses a gate that the `verdict` met, and more layers in float may mend that.

    The fewest layers leave little to spare, and TensorRT's half precision does not round as the simulation does.
    """
    simulated = verdict.accuracy
    if spec.plan or not (simulated and verdict.candidate.recipe.plan.quantized and missed(on_engine, spec.check)):
        return False
    return not on_engine.collapsed and 0 < on_engine.error < FAULTY * simulated.error


def with_margin(spec: BuildSpec, verdict: Verdict, simulator: Simulator, on_engine: Accuracy) -> Verdict | None:
    """With more layers in float after a narrow miss, if any help. The `simulator` has the samples that judge."""
    candidate, simulated = verdict.candidate, verdict.accuracy
    assert simulated is not None
    trials = FloatTrials.of(spec, candidate, simulator)
    most = TIGHTER * min(simulated.error / on_engine.error, 1) ** 2 * trials.outcome([]).loss
    layers = fewest(trials.ranking, lambda each: trials.outcome(each).loss <= most, trials.allowed)
    # Where --min-int8-share allows less than that margin, it may still be enough.
    if not trials.outcome(layers).loss < trials.outcome([]).loss:
        return None
    safer = trials.verdict(layers, RETRY_REASON, simulator, helped_choose=True)
    return replace(safer, worst_layers={**verdict.worst_layers, **safer.worst_layers})


def mend(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict:
    """With the layers in float that cause a collapse, or the `verdict` as it was if no few layers do."""
    candidate, plan = verdict.candidate, verdict.candidate.recipe.plan
    fixed = _set_by_hand(spec, candidate)
    free = [name for name in plan.quantized if name not in fixed]
    if spec.check.min_int8_share >= plan.share(candidate.workload.work) or not free:
        return verdict
    trials, reason = FloatTrials.of(spec, candidate, simulator), mend_reason(label_of(plan.formats))
    if not trials.outcome([]).accuracy.collapsed and (wider := _on_all_samples(spec, verdict, simulator)):
        return wider
    if needs_mending(trials.outcome(free)):
        return verdict
    if trials.outcome([]).accuracy.collapsed:
        if not (culprits := _culprits(trials, fixed, lambda _: False)):
            return trials.with_worst_layers(verdict)
        trials = trials.after(culprits, reason)
    layers = _cheap_gains(trials, fixed)
    return trials.verdict(layers, reason, simulator) if layers or trials.returned else verdict


def _on_all_samples(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict | None:
    """Where only the samples that were set aside collapse, they may have values that calibration never saw."""
    candidate, samples = verdict.candidate, verdict.candidate.samples
    assert samples is not None and verdict.accuracy is not None
    if not (verdict.accuracy.collapsed and samples.held_out) or spec.validation is not None:
        return None
    everything = replace(samples, calibration=candidate.workload.data, held_out=False)
    wider = recalibrated(spec, replace(candidate, samples=everything))
    result, outcome = judged(wider, simulator, {}) if wider else (None, None)
    if outcome is None or not outcome.accuracy.error < verdict.accuracy.error / 2:
        return None
    log.warning(
        "Some samples are unlike the rest, and came out wrong until they calibrated too. So the check is on samples "
        "that calibrated, and others like them may still come out wrong. Give more data."
    )
    return result


def _set_by_hand(spec: BuildSpec, candidate: Candidate) -> set[str]:
    """The layers that the user asked to have quantized, or gave a range for."""
    workload = candidate.workload
    edges = place(workload.model, candidate.recipe.plan).edges
    ranged = {edge.owner for edge in edges if edge.tensor in spec.precision.tensor_ranges}
    return ranged.union(select(workload.original, spec.precision, workload.removed_nodes).quantized)


def _culprits(trials: FloatTrials, fixed: Collection[str], enough: Callable[[Layers], bool]) -> Layers:
    """The few layers that end a collapse, or at least take most of the loss away. Without a collapse there are none."""

    def cured(layers: Layers) -> bool:
        return not trials.outcome(layers).accuracy.collapsed or enough(layers)

    if cured([]):
        return []
    worst = islice((name for name in trials.ranking if name not in fixed), MAX_CULPRITS)
    layers = fewest(worst, cured, trials.allowed, MAX_CULPRITS)
    if cured(layers) or trials.spec.check.gated:
        return layers if cured(layers) else []
    least = trials.outcome(layers).loss
    if not least < trials.outcome([]).loss / 4:
        return []
    return fewest(layers, lambda each: trials.outcome(each).loss <= 1.25 * least, trials.allowed)


def _cheap_gains(trials: FloatTrials, fixed: Collection[str]) -> Layers:
    """Layers that cause far more of the loss than they do of the work.

    On few samples, a trial with one layer more or less is mostly noise. What a layer causes alone is not, and adds up.
    """
    start = trials.outcome([])
    chosen: list[str] = []
    left = start.loss
    with progress.track("Returning layers to float", len(trials.ranking), at_most=True) as advance:
        for name in trials.ranking:
            part = trials.ranking.losses[name] / (left or 1)
            poor_boxes = start.box_loss * left > GOOD_BOXES * start.loss
            if not part >= (0.02 if poor_boxes else 0.5):
                break
            share = trials.share(more := [*chosen, name])
            cheap = share >= AMPLE_SHARE and part >= 2 * (trials.share(chosen) - share)
            if cheap and name not in fixed and trials.allowed(more):
                chosen, left = more, left * max(1 - part, 0.25)
            advance(1)
    return chosen if trials.outcome(chosen).loss < start.loss else []
