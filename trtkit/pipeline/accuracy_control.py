"""Accuracy control: returning the most sensitive layers to float until a gate holds or, with none, a collapse ends."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from trtkit.core import progress
from trtkit.core.reasons import Reason
from trtkit.core.results import Accuracy, Split
from trtkit.evaluation.check import Simulator
from trtkit.evaluation.evaluator import Outcome
from trtkit.evaluation.gates import missed, missed_deviation, unfounded
from trtkit.pipeline.calibrate import recalibrate
from trtkit.pipeline.candidate import Candidate, Verdict
from trtkit.pipeline.validate import FAULTY, Validator, simulate
from trtkit.quantization.formats import label_of
from trtkit.quantization.placement import place
from trtkit.quantization.rewrite import typed_model
from trtkit.quantization.selection import select
from trtkit.search.ranges import samples_to_search
from trtkit.search.sensitivity import Layers, Ranking, fewest, worst_layers
from trtkit.spec.build import BuildSpec

log = logging.getLogger(__name__)

# Each layer's sensitivity takes a simulation of its own, so few samples measure it, and half as many in a model of
# over LARGE_MODEL multiply-adds per sample.
RANKING_SAMPLES, LARGE_MODEL = 8, 1e10
WORST_SHOWN = 5  # layers, enough for a message

ATTEMPTS = 4  # choices of layers that the test samples may refuse. With each, their figure says less
TIGHTER = 0.75  # of a refused choice's loss, so that the next one differs by more than the noise

MAX_COLLAPSING = 24  # layers; a collapse that more of them share is no matter of a few bad ones
# Layers that do not end a collapse return only if they leave less than this of the loss, and then only so many that
# it stays near that least loss. Else much would be in float, and the model still wrong.
COLLAPSE_LEFT, NEAR_LEAST = 0.25, 1.25
NEW_VALUES_LEFT = 0.5  # of the error, if values that calibration never saw are what caused most of it

# A detector loses points of mAP long before it collapses, and few pictures show that better by their box loss. With
# these, YOLOX-nano goes from 25.7 mAP to its float model's 33.9 on 128 pictures of COCO, and stays 96.8% INT8.
POOR_BOXES, GOOD_BOXES = 0.05, 0.025
LEAST_PART_OF_POOR_BOXES = 0.02  # of the loss, for a layer of such a detector to return
# Nobody asked for more than an end to the collapse. So another layer returns only if it causes LEAST_PART of the loss,
# LOSS_PER_WORK times its part of the work, and AMPLE_SHARE of the work stays quantized.
LEAST_PART, LOSS_PER_WORK, AMPLE_SHARE = 0.5, 2, 0.9
LEAST_LEFT = 0.25  # of the loss, after one layer. What it causes alone can exceed the whole, as errors partly cancel


def control_accuracy(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict:
    """Return the verdict with the fewest layers in float that it needs. The `simulator` is the one that gave it."""
    candidate, accuracy = verdict.candidate, verdict.accuracy
    assert accuracy is not None
    if spec.plan or candidate.timing_only or not candidate.recipe.plan.quantized:
        return verdict
    if missed(accuracy, spec.check) and not unfounded(accuracy):
        return _meet_gate(spec, verdict, simulator)
    return _recover(spec, verdict, simulator) if not spec.check.gated and _is_poor(verdict) else verdict


def after_narrow_miss(spec: BuildSpec, simulated: Verdict, on_engine: Verdict, validator: Validator) -> Verdict | None:
    """Return more layers to float if the engine narrowly misses a gate that its simulation met, and any help.

    The fewest layers leave little to spare, and TensorRT's half precision does not round as the simulation does.
    """
    candidate, before, after = simulated.candidate, simulated.accuracy, on_engine.accuracy
    if spec.plan or not (before and after and candidate.recipe.plan.quantized and missed(after, spec.check)):
        return None
    if after.collapsed or not 0 < after.error < FAULTY * before.error:
        return None
    assert candidate.splits is not None
    simulator = validator.simulator(candidate.splits.test)
    search = _LayerSearch.of(spec, candidate, simulator, after)
    most = TIGHTER * min(before.error / after.error, 1) ** 2 * search.outcome([]).loss
    layers = fewest(search.ranking, lambda each: search.outcome(each).loss <= most, search.allowed)
    # Where --min-int8-share allows less than that margin, it may still be enough.
    if not search.outcome(layers).loss < search.outcome([]).loss:
        return None
    safer = search.verdict(layers, Reason.GATE_RETRY, simulator)
    return replace(safer, worst_layers={**simulated.worst_layers, **safer.worst_layers})


def explain_collapse(spec: BuildSpec, verdict: Verdict) -> Verdict:
    """Add the most sensitive layers to the verdict, if it has collapsed and does not name them yet."""
    accuracy, candidate = verdict.accuracy, verdict.candidate
    assert accuracy is not None and candidate.check_data is not None
    if verdict.worst_layers or not (accuracy.collapsed and candidate.recipe.plan.quantized) or candidate.timing_only:
        return verdict
    worst = worst_layers(candidate.workload, candidate.check_data, spec.check.mask, candidate.recipe)
    return replace(verdict, worst_layers=worst)


class _LayerSearch:
    """Measures a candidate on the selection samples, with one set of its layers after another in float.

    `returned` has the layers that went to float for good, with the error that each caused.
    """

    def __init__(
        self,
        spec: BuildSpec,
        candidate: Candidate,
        simulator: Simulator,
        ranker: Simulator,
        returned: Mapping[str, float],
    ) -> None:
        self.spec, self.candidate, self.returned = spec, candidate, returned
        self._simulator, self._ranker = simulator, ranker
        self.ranking = Ranking(ranker, candidate.recipe)
        self._outcomes: dict[frozenset[str], Outcome] = {}

    @classmethod
    def of(
        cls, spec: BuildSpec, candidate: Candidate, checked: Simulator, refused: Accuracy | None = None
    ) -> "_LayerSearch":
        """Start from the candidate as it is, with the tasks of the simulator that `checked` it.

        If a gate `refused` it for values that no metric speaks for, the layers are ranked by those too.
        """
        workload, splits, tasks = candidate.workload, candidate.splits, checked.tasks
        assert splits is not None and splits.selection is not None
        data, work = splits.selection, sum(workload.work.values())
        if not spec.check.gated:
            tasks = tasks and tasks.without_labels()
            data = data.split(samples_to_search(work))[0]
        simulator = Simulator.for_check(workload, data, spec.check, tasks)
        ranking = data.split(RANKING_SAMPLES // 2 if work > LARGE_MODEL else RANKING_SAMPLES)[0]
        deviates = bool(refused and missed_deviation(refused, spec.check))
        ranker = Simulator.for_search(workload, ranking, spec.check.mask, tasks if deviates else None)
        simulator.follows_deviations = ranker.follows_deviations = deviates
        return cls(spec, candidate, simulator, ranker, {})

    def outcome(self, layers: Layers) -> Outcome:
        """Simulate the candidate with these layers in float."""
        if (key := frozenset(layers)) not in self._outcomes:
            model = typed_model(self.candidate.workload.model, self.candidate.recipe.with_float(layers))
            self._outcomes[key] = self._simulator.simulate(model)
        return self._outcomes[key]

    def share(self, layers: Layers) -> float:
        """Return the share of multiply-adds that stays quantized if these layers run in float."""
        return self.candidate.recipe.with_float(layers).plan.share(self.candidate.workload.work)

    def allowed(self, layers: Layers) -> bool:
        """Return whether `--min-int8-share` allows these layers in float. Something always stays quantized."""
        return (share := self.share(layers)) > 0 and share >= self.spec.check.min_int8_share

    def after(self, layers: Layers, reason: Reason, detail: str = "") -> "_LayerSearch":
        """Put these layers in float for good. Their error drowned all else, so calibration searches again."""
        first = replace(self.candidate, recipe=self.candidate.recipe.with_float(layers, reason, detail))
        searches = [
            _LayerSearch(self.spec, each, self._simulator, self._ranker, self._errors(layers))
            for each in (first, recalibrate(self.spec, first) if first.recipe.method == "auto" else None)
            if each
        ]
        return min(searches, key=lambda each: each.outcome([]).loss)

    def verdict(self, layers: Layers, reason: Reason, simulator: Simulator, detail: str = "") -> Verdict:
        """Check the candidate with these layers in float on the test samples, which the `simulator` has."""
        splits, recipe = self.candidate.splits, self.candidate.recipe.with_float(layers, reason, detail)
        assert splits is not None
        used_for = splits.used_for | Split.of(selection=reason is Reason.GATE_RETRY or splits.selection is splits.test)
        candidate = replace(self.candidate, recipe=recipe).checked_on(splits, used_for)
        return replace(simulate(candidate, simulator), worst_layers=self._errors(layers))

    def with_worst_layers(self, verdict: Verdict) -> Verdict:
        worst = islice(self._errors(list(self.ranking.errors)).items(), WORST_SHOWN)
        return replace(verdict, worst_layers=dict(worst))

    def _errors(self, layers: Layers) -> dict[str, float]:
        errors = self.ranking.errors
        return {**self.returned, **{name: errors[name] for name in layers if name in errors}}


def _meet_gate(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict:
    """Return the fewest layers to float that hold the gate. If none do, the `verdict` gains the worst layers."""
    candidate, check, splits = verdict.candidate, spec.check, verdict.candidate.splits
    assert splits is not None and splits.test is not None and verdict.accuracy is not None
    search = _LayerSearch.of(spec, candidate, simulator, verdict.accuracy)

    def holds(layers: Layers, most: float = math.inf) -> bool:
        outcome = search.outcome(layers)
        # These samples may lack the boxes that the others have.
        judges = check.min_agreement is None or outcome.accuracy.agreement is not None
        return judges and not missed(outcome.accuracy, check) and not outcome.loss > most

    # If half precision alone misses the gate, no choice of quantized layers can meet it.
    if not holds(list(candidate.recipe.plan.quantized)):
        if candidate.recipe.plan.half and not any(task.near_chance for task in verdict.accuracy.tasks):
            log.warning("The gate is missed with no layer quantized too, so half precision may be the cause.")
        return verdict
    if splits.test is not splits.check:
        simulator = Simulator.for_check(candidate.workload, splits.test, check, simulator.tasks)
    refused: Layers | None = []
    if not holds([]) and (collapsing := _collapsing_layers(search, (), holds)):
        search, refused = search.after(collapsing, Reason.GATE), None
    for attempt in range(ATTEMPTS):
        # Where the selection samples are content and the test samples are not, only a smaller loss can help.
        most = TIGHTER * search.outcome(refused).loss if refused is not None and holds(refused) else math.inf
        enough = refused is None and holds([])
        layers = [] if enough else fewest(search.ranking, partial(holds, most=most), search.allowed)
        if layers == refused or not holds(layers):
            break
        tested = search.verdict(layers, Reason.GATE_RETRY if attempt else Reason.GATE, simulator)
        assert tested.accuracy is not None
        if not missed(tested.accuracy, check):
            return tested
        refused = layers
    return search.with_worst_layers(verdict)


def _is_poor(result: Verdict | Outcome) -> bool:
    return bool(result.accuracy and result.accuracy.collapsed) or result.box_loss > POOR_BOXES


def _recover(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict:
    """With no gate, return the layers to float that cause a collapse. If no few do, the `verdict` stays as it was."""
    candidate, plan = verdict.candidate, verdict.candidate.recipe.plan
    fixed = _set_by_hand(spec, candidate)
    free = [name for name in plan.quantized if name not in fixed]
    if spec.check.min_int8_share >= plan.share(candidate.workload.work) or not free:
        return verdict
    search, formats = _LayerSearch.of(spec, candidate, simulator), label_of(plan.formats)
    if not search.outcome([]).accuracy.collapsed and (wider := _on_all_samples(spec, verdict, simulator)):
        return wider
    if _is_poor(search.outcome(free)):
        return verdict
    if search.outcome([]).accuracy.collapsed:
        if not (collapsing := _collapsing_layers(search, fixed, lambda _: False)):
            return search.with_worst_layers(verdict)
        search = search.after(collapsing, Reason.ACCURACY, formats)
    layers = _cheap_gains(search, fixed)
    return search.verdict(layers, Reason.ACCURACY, simulator, formats) if layers or search.returned else verdict


def _on_all_samples(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict | None:
    """Calibrate on the test samples too, if only they collapse: they may have values that calibration never saw."""
    candidate, splits = verdict.candidate, verdict.candidate.splits
    assert splits is not None and verdict.accuracy is not None
    if not verdict.accuracy.collapsed or Split.CALIBRATION in splits.used_for or spec.validation is not None:
        return None
    everything = replace(splits, calibration=candidate.workload.data, used_for=splits.used_for | Split.CALIBRATION)
    wider = recalibrate(spec, replace(candidate, splits=everything))
    result = wider and simulate(wider, simulator)
    if not (result and result.accuracy and result.accuracy.error < NEW_VALUES_LEFT * verdict.accuracy.error):
        return None
    log.warning(
        "Some samples are unlike the rest, and came out wrong until they calibrated too. So the check is on samples "
        "that calibrated, and others like them may still come out wrong. Give more data."
    )
    return result


def _set_by_hand(spec: BuildSpec, candidate: Candidate) -> set[str]:
    """Return the layers that the user asked to have quantized, or gave a range for."""
    workload = candidate.workload
    edges = place(workload.model, candidate.recipe.plan).edges
    ranged = {edge.owner for edge in edges if edge.tensor in spec.precision.tensor_ranges}
    return ranged.union(select(workload.original, spec.precision, workload.removed_nodes).quantized)


def _collapsing_layers(search: _LayerSearch, fixed: Collection[str], enough: Callable[[Layers], bool]) -> Layers:
    """Return the few layers that cause a collapse, or at least most of its loss. Without a collapse there are none."""

    def ends_it(layers: Layers) -> bool:
        return not search.outcome(layers).accuracy.collapsed or enough(layers)

    if ends_it([]):
        return []
    worst = islice((name for name in search.ranking if name not in fixed), MAX_COLLAPSING)
    layers = fewest(worst, ends_it, search.allowed, MAX_COLLAPSING)
    if ends_it(layers) or search.spec.check.gated:
        return layers if ends_it(layers) else []
    least = search.outcome(layers).loss
    if not least < COLLAPSE_LEFT * search.outcome([]).loss:
        return []
    return fewest(layers, lambda each: search.outcome(each).loss <= NEAR_LEAST * least, search.allowed)


def _cheap_gains(search: _LayerSearch, fixed: Collection[str]) -> Layers:
    """Return the layers that cause far more of the loss than they do of the work.

    On few samples, a run with one layer more or less is mostly noise. What a layer causes alone is not, and adds up.
    """
    start = search.outcome([])
    chosen: list[str] = []
    left = start.loss
    with progress.track("Returning layers to float", len(search.ranking), at_most=True) as advance:
        for name in search.ranking:
            part = search.ranking.losses[name] / (left or 1)
            poor_boxes = start.box_loss * left > GOOD_BOXES * start.loss
            if not part >= (LEAST_PART_OF_POOR_BOXES if poor_boxes else LEAST_PART):
                break
            share = search.share(more := [*chosen, name])
            cheap = share >= AMPLE_SHARE and part >= LOSS_PER_WORK * (search.share(chosen) - share)
            if cheap and name not in fixed and search.allowed(more):
                chosen, left = more, left * max(1 - part, LEAST_LEFT)
            advance(1)
    return chosen if search.outcome(chosen).loss < start.loss else []
