"""Accuracy control: returning the most sensitive layers to a wider type until the gate holds.

Quantized layers return to float, and nodes in half precision to FP32. The selection samples choose them, and the test
samples judge each choice.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice, tee

from trtkit.core.reasons import FP32_FOR_A_GATE, Reason
from trtkit.core.results import Accuracy, Split
from trtkit.evaluation.check import Simulator
from trtkit.evaluation.evaluator import IsClear, Outcome
from trtkit.evaluation.gates import excess, missed_deviation, unfounded
from trtkit.graph.origins import origins_of
from trtkit.pipeline.calibrate import recalibrate
from trtkit.pipeline.candidate import Candidate, Verdict
from trtkit.pipeline.validate import simulate
from trtkit.quantization.half_plan import nodes_in_half
from trtkit.quantization.placement import place
from trtkit.quantization.rewrite import typed_model
from trtkit.quantization.selection import select
from trtkit.search.selection import Excess, Layers, cheapest
from trtkit.search.sensitivity import OFFERED_SAMPLES, Ranking, fewest, worst_first
from trtkit.search.simulation import Simulation
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import GATED_SHARE

log = logging.getLogger(__name__)

WORST_SHOWN = 3  # layers, enough for a message
MAX_COLLAPSING = 24  # layers; a collapse that more of them share is no matter of a few bad ones
HALF_SUSPECTS = 6  # nodes that are looked for one by one; the others return to FP32 by stretches of the graph

AIM = 0.85  # of the default gate. A choice that only just meets it would miss it on every second set of other samples
# What each further choice leaves of the loss of the last, which the test samples refused. Then all layers return.
TIGHTER = (0.75, 0.5, 0.25)
# A trial ends after a quarter of the samples if that is this far over the gate, or under it. The quarter's error alone
# then misses the gate, even in a figure that is squared.
# Where answers are counted, none may have changed so far, so only a model as good as exact passes early.
CLEAR_MISS, CLEAR_PASS, AS_EXACT = 16, 0.25, 1e-4
MOST_FOR_HALF = 0.5  # of the gate, that the choice of layers leaves for half precision, which its trials leave out


def control_accuracy(spec: BuildSpec, verdict: Verdict, simulator: Simulator) -> Verdict:
    """Return the verdict with the fewest layers in a wider type that meet the gate. The `simulator` gave it.

    If the user's options allow no such choice, the verdict stays as it was.
    """
    candidate, accuracy, splits = verdict.candidate, verdict.accuracy, verdict.candidate.splits
    assert accuracy is not None and splits is not None and splits.test is not None
    if spec.plan or not (reason := verdict.missed(spec.check)) or is_hopeless(spec, accuracy):
        return verdict
    log.info("The gate is missed: %s. Looking for the layers that cause it.", reason)
    search = LayerSearch.of(spec, candidate, simulator, accuracy)
    if splits.test is not splits.check:
        simulator = simulator.on_samples(splits.test, spec.check)
    for attempt, (chooser, layers) in enumerate(_choices(search, any(each.collapsed for each in accuracy.each))):
        tested = chooser.verdict(layers, Reason.GATE_RETRY if attempt else Reason.GATE, simulator)
        if not tested.missed(spec.check):
            return replace(tested, first_miss=reason)
    return replace(verdict, worst_layers=search.errors(list(islice(search.ranking.losses, WORST_SHOWN))))


def explain_collapse(spec: BuildSpec, verdict: Verdict) -> Verdict:
    """Add the most sensitive layers to the verdict, if it has collapsed and does not name them yet."""
    accuracy, candidate = verdict.accuracy, verdict.candidate
    assert accuracy is not None and candidate.check_data is not None
    if verdict.worst_layers or not (accuracy.collapsed and candidate.recipe.plan.quantized) or candidate.timing_only:
        return verdict
    ranker = Simulator.for_search(candidate.workload, candidate.check_data.split(OFFERED_SAMPLES)[0], spec.check.mask)
    return replace(verdict, worst_layers=dict(islice(Ranking(ranker, candidate.recipe).errors.items(), WORST_SHOWN)))


def is_hopeless(spec: BuildSpec, accuracy: Accuracy) -> bool:
    """Return whether the float model itself is why the user's gate is missed."""
    return spec.check.gated and bool(unfounded(accuracy) or any(task.near_chance for task in accuracy.tasks))


def free_layers(spec: BuildSpec, candidate: Candidate) -> list[str]:
    """Return the quantized layers that may return. The default gate yields to a layer's name, or to its range."""
    workload, plan, fixed = candidate.workload, candidate.recipe.plan, set[str]()
    if not spec.check.gated:
        edges = place(workload.model, plan).edges if spec.precision.tensor_ranges else ()
        fixed = {edge.owner for edge in edges if edge.tensor in spec.precision.tensor_ranges}
        fixed.update(select(workload.original, spec.precision, workload.removed_nodes).quantized)
    return [name for name in plan.quantized if name not in fixed]


def free_nodes(spec: BuildSpec, candidate: Candidate) -> list[str]:
    """Return the nodes in half precision that the user has not asked for by name."""
    workload, plan = candidate.workload, candidate.recipe.plan
    fixed, origins = select(workload.original, spec.precision, workload.removed_nodes).half, origins_of(workload.model)
    nodes = nodes_in_half(workload.model, plan.fp32_nodes) if plan.half else []
    return [name for name in nodes if not origins.is_among(name, fixed)]


def with_fp32(candidate: Candidate, nodes: Iterable[str]) -> Candidate:
    """Return the candidate with these nodes in FP32 for the gate. With all of them, it has no half precision."""
    plan, model = candidate.recipe.plan, candidate.workload.model
    pinned = {**plan.fp32_nodes, **dict.fromkeys(nodes, FP32_FOR_A_GATE)}
    plan = replace(plan, fp32_nodes=pinned, half=plan.half if nodes_in_half(model, pinned) else None)
    return replace(candidate, recipe=replace(candidate.recipe, plan=plan))


def keeps_enough_half(spec: BuildSpec, candidate: Candidate) -> bool:
    """Return whether enough work is left in half precision. Only the user's own gate asks for any, if that is all."""
    workload, plan = candidate.workload, candidate.recipe.plan
    least = min(spec.check.least_share, GATED_SHARE) if spec.check.gated and not spec.precision.quantized else 0
    pinned = {layer.origin for name, layer in workload.layers.items() if name in plan.fp32_nodes}
    in_fp32 = sum(workload.work[name] for name in pinned)
    return not least or (plan.half is not None and in_fp32 <= (1 - least) * sum(workload.work.values()))


@dataclass(eq=False)
class Search(ABC):
    """Measures a candidate on the selection samples, with one set after another of its `free` layers in a wider type.

    `returned` has the layers that went to float for good, with the error that each caused.
    """

    spec: BuildSpec
    candidate: Candidate
    simulator: Simulator
    ranker: Simulator
    returned: Mapping[str, float]
    reserved: float = field(default=0.0, init=False)  # of the gate
    _outcomes: dict[frozenset[str], Outcome] = field(default_factory=dict, init=False)

    @cached_property
    @abstractmethod
    def free(self) -> Layers:
        """The layers that may return."""

    @abstractmethod
    def widened(self, layers: Layers, reason: Reason = Reason.GATE) -> Candidate:
        """Return the candidate with these layers in the wider type."""

    @abstractmethod
    def choose(self, excess: Excess) -> Layers:
        """Return few layers that bring the excess down to 1 or, if none do, as many as are allowed."""

    @abstractmethod
    def _simulate(self, layers: Layers, is_clear: IsClear) -> Outcome: ...

    @abstractmethod
    def allowed(self, layers: Layers) -> bool:
        """Return whether the user's options allow these layers in the wider type."""

    def errors(self, layers: Layers) -> dict[str, float]:
        """Return the error that each layer in float caused alone, where that is known."""
        return dict(self.returned)

    def outcome(self, layers: Layers, is_clear: IsClear = None) -> Outcome:
        """Simulate the candidate with these layers in the wider type, on all samples unless a preview `is_clear`."""
        known = self._outcomes.get(key := frozenset(layers))
        if known is None or (known.is_preview and not (is_clear and is_clear(known))):
            self._outcomes[key] = self._simulate(layers, is_clear)
        return self._outcomes[key]

    def excess(self, layers: Layers, most: float = math.inf) -> float:
        """Return 1 or less if these layers meet the gate with room to spare, and leave a loss of at `most` this."""
        check = self.spec.check

        def of(outcome: Outcome) -> float:
            own = excess(outcome.accuracy, check) / (1 if check.gated else AIM) / (1 - self.reserved)
            return own if most == math.inf or not outcome.loss else max(own, outcome.loss / (most or math.ulp(1)))

        def is_clear(outcome: Outcome) -> bool:
            found, error = of(outcome), outcome.accuracy.error
            smooth = check.max_drop is None and check.min_agreement is None
            passes = found < CLEAR_PASS and (smooth or error < AS_EXACT)
            return passes or CLEAR_MISS < found < math.inf or error == math.inf

        return of(self.outcome(layers, is_clear))

    def holds(self, layers: Layers) -> bool:
        return self.excess(layers) <= 1

    def choices(self) -> Iterator[Layers]:
        """Yield ever more layers, for as long as the test samples refuse them. The last are all that may return."""
        refused: Layers = []
        if self.free and self.holds(self.free):
            # Where the selection samples are content and the test samples are not, only a smaller loss can help.
            for part in TIGHTER if self.holds([]) else (math.inf, *TIGHTER):
                most = part * self.outcome(refused).loss if math.isfinite(part) else part
                layers = self.choose(partial(self.excess, most=most))
                if {*layers} == {*refused} or not self.holds(layers):
                    break
                yield (refused := layers)
        if len(refused) < len(self.free) and self.allowed(self.free):
            yield self.free

    def verdict(self, layers: Layers, reason: Reason, simulator: Simulator) -> Verdict:
        """Check the candidate with these layers in the wider type on the test samples, which the `simulator` has."""
        candidate, splits = self.widened(layers, reason), self.candidate.splits
        assert splits is not None
        used_for = splits.used_for | Split.of(selection=reason is Reason.GATE_RETRY or splits.selection is splits.test)
        return replace(simulate(candidate.checked_on(splits, used_for), simulator), worst_layers=self.errors(layers))


class LayerSearch(Search):
    """Chooses the quantized layers that return to float."""

    @classmethod
    def of(cls, spec: BuildSpec, candidate: Candidate, checked: Simulator, refused: Accuracy) -> "LayerSearch":
        """Start from the candidate as it is, with the tasks of the simulator that `checked` it.

        If the gate `refused` it for values that no metric speaks for, the layers are ranked by those too.
        """
        workload, splits, tasks = candidate.workload, candidate.splits, checked.tasks
        assert splits is not None and splits.selection is not None
        simulator = checked.on_samples(splits.selection, spec.check)
        ranking = splits.selection.split(OFFERED_SAMPLES)[0]
        deviates = bool(missed_deviation(refused, spec.check))
        ranker = Simulator.for_search(workload, ranking, spec.check.mask, tasks if deviates else None)
        simulator.follows_deviations = ranker.follows_deviations = deviates
        return cls(spec, candidate, simulator, ranker, {})

    @cached_property
    def free(self) -> Layers:
        return free_layers(self.spec, self.candidate)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.ranker, self.candidate.recipe)

    def widened(self, layers: Layers, reason: Reason = Reason.GATE) -> Candidate:
        return replace(self.candidate, recipe=self.candidate.recipe.with_float(layers, reason))

    def choose(self, excess: Excess) -> Layers:
        return cheapest(self.ranking.losses, self.ranking.costs, excess, self.allowed)

    @cached_property
    def _simulation(self) -> Simulation:
        return Simulation(self.simulator, self.candidate.recipe)

    def _simulate(self, layers: Layers, is_clear: IsClear) -> Outcome:
        return self._simulation.outcome(layers, is_clear)

    def allowed(self, layers: Layers) -> bool:
        share = self.widened(layers).recipe.plan.share(self.candidate.workload.work)
        return {*layers} <= {*self.free} and share >= self.spec.check.least_share

    def errors(self, layers: Layers) -> dict[str, float]:
        errors = self.ranking.errors
        return {**self.returned, **{name: errors[name] for name in layers if name in errors}}

    def after_collapse(self) -> "LayerSearch | None":
        """Put the few layers that cause a collapse in float for good, if there is one and they do.

        Their error drowned all else, so calibration searches again.
        """

        def ends_it(layers: Layers) -> bool:
            return not self.outcome(layers, lambda preview: preview.accuracy.collapsed).accuracy.collapsed

        if self.candidate.recipe.method != "auto" or ends_it([]) or not self.holds(self.free):
            return None
        layers = fewest(islice(self.ranking.losses, MAX_COLLAPSING), ends_it, self.allowed, MAX_COLLAPSING)
        if not ends_it(layers) or len(layers) == len(self.free):
            return None
        first = self.widened(layers)
        candidates = filter(None, (first, recalibrate(self.spec, first)))
        searches = (replace(self, candidate=each, returned=self.errors(layers)) for each in candidates)
        return min(searches, key=lambda each: each.outcome([]).loss)


class HalfSearch(Search):
    """Chooses the nodes in half precision that return to FP32."""

    @classmethod
    def after(cls, search: LayerSearch, layers: Layers) -> "HalfSearch":
        """Start from the candidate of another search, with these of its layers in float."""
        return cls(search.spec, search.widened(layers), search.simulator, search.ranker, search.errors(layers))

    @cached_property
    def free(self) -> Layers:
        return free_nodes(self.spec, self.candidate)

    def widened(self, layers: Layers, reason: Reason = Reason.GATE) -> Candidate:
        return with_fp32(self.candidate, layers)

    def allowed(self, layers: Layers) -> bool:
        return keeps_enough_half(self.spec, self.widened(layers))

    def choose(self, excess: Excess) -> Layers:
        self._ranking, ranking = tee(self._ranking)
        return fewest(ranking, lambda nodes: excess(nodes) <= 1, self.allowed, len(self.free))

    def _simulate(self, layers: Layers, is_clear: IsClear) -> Outcome:
        model = typed_model(self.candidate.workload.model, self.widened(layers).recipe)
        return self.simulator.simulate(model, is_clear=is_clear)

    @cached_property
    def _ranking(self) -> Iterator[str]:
        runs = 2 * HALF_SUSPECTS * len(self.free).bit_length()

        def alone(nodes: Layers) -> tuple[float, float]:
            recipe = self.widened(sorted({*self.free} - {*nodes})).recipe
            outcome = self.ranker.simulate(typed_model(self.candidate.workload.model, recipe), "Trying half precision")
            return outcome.loss, outcome.accuracy.error

        return (name for name, *_ in worst_first(self.free, alone, runs))


def _choices(search: LayerSearch, collapsed: bool) -> Iterator[tuple[Search, Layers]]:
    """Yield ever wider choices, each with the search that made it. The first check may have `collapsed`."""
    half = HalfSearch.after(search, search.free)
    nodes: Layers = []
    if search.free and half.free and not half.holds([]) and half.holds(half.free):
        # Half precision alone misses the gate. Once that is mended, most layers may well stay quantized.
        candidate = with_fp32(search.candidate, nodes := next(half.choices(), []))
        search = replace(search, candidate=candidate, returned={})
        if search.holds([]):
            yield search, []
    if collapsed and (recalibrated := search.after_collapse()):
        search = recalibrated
        if search.holds([]):
            yield search, []
    if search.free and half.free and half.holds(nodes):
        search.reserved = min(half.excess(nodes), MOST_FOR_HALF)
    layers: Layers = []
    for layers in search.choices():
        yield search, layers
    half = HalfSearch.after(search, layers)
    yield from ((half, each) for each in half.choices())
