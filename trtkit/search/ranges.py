"""`--method auto`: ranges, SmoothQuant, GPTQ and bias correction, chosen by their effect on the outputs."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from trtkit.calibrators.histogram import Histogram
from trtkit.calibrators.methods import by_percentile, by_squared_error, choose_range
from trtkit.calibrators.moments import Moments
from trtkit.core import progress
from trtkit.data.dataset import Dataset
from trtkit.evaluation.check import Simulator
from trtkit.execution.workload import Workload
from trtkit.graph.attention import find_attention
from trtkit.graph.weights import is_large
from trtkit.quantization.formats import INT8
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import apply_recipe
from trtkit.quantization.smoothing import rescaled_name
from trtkit.search.bias_correction import measured_corrections, rounding_corrections
from trtkit.search.gptq import with_gptq
from trtkit.search.smoothing import Proposal

MOST_RUNS, MOST_WITHOUT_RANGES = 19, 4  # for the progress
MIN_GAIN = 0.03  # a change that gains less is as likely to be the luck of the samples
DOUBT = 0.25  # GPTQ seldom does harm, so a loss that is less than this much larger counts as luck in FP8 and INT4
INT8_DOUBT = 0.1  # likewise. Any change to the weights rounds every later activation anew
CLOSE = 1.1  # times the least loss: SmoothQuant that loses by less is tried again with GPTQ and bias correction
# The weights of clipping against rounding, in each direction, and the caps as multiples of the 99.9th percentile.
# DEIMv2's rare outliers mean little to its answers: the first cap takes its loss from 0.15 to 0.04.
WIDER, NARROWER, CAPS = (8, 1000), (1 / 4, 1 / 16), (4, 2)
# Most of attention's probabilities round to zero. In DINOv2-S a weight of 1/16 for them halves their error.
PROBABILITIES = 1 / 16, 1 / 64, 1
LONG_TAIL = 1.5  # times the 99.9th percentile, about the peak of a million Gaussian values
ROOM = 1.2  # for the peaks of other samples, in a tensor with a long tail
TAILS = 0.1  # the gain that narrower ranges must show, since other samples will have peaks that these lack
# A node after a GELU doubles the time of the MatMul before it, on TensorRT 8.6. So of the tensors that need one, the
# least of these shares is changed that keeps the loss small, or within `NODES_GAIN` of that with the last share.
NODE_SHARES = (0, 0.25, 0.5, 1)
SMALL_LOSS = 0.016  # DINOv2-S has a cosine of 0.995 at a loss of 0.011, so the default gate's 0.99 at 0.022
NODES_GAIN = 0.1
# All stay if a trial has fewer output values. The 22 of a DistilBERT classifier gave equally good recipes losses from
# 0.0004 to 0.02, and let one with no node pass, whose error was four times theirs.
FEWEST_VALUES = 100


class _Best:
    """The recipe that has measured best so far, with its loss."""

    def __init__(self, simulator: Simulator, first: Recipe, advance: progress.Advance) -> None:
        self._whole, self._advance = simulator, advance
        third = len(simulator.reference.held) // 3
        self._preview = simulator.on_part(range(third)) if third else None
        self.recipe, self.loss, self._previewed, self.last = first, math.inf, math.inf, math.inf
        self.values = sum(array.size for case in simulator.reference.held for array in case.want.values())
        self.offer(first)

    def offer(self, recipe: Recipe, min_gain: float = MIN_GAIN, to_beat: float | None = None) -> bool:
        """Keep the recipe if its loss is less by that share, or else less than `to_beat`, and say whether it was."""
        to_beat = self.loss * (1 - min_gain) if to_beat is None else to_beat
        self.last, previewed = self.loss_of(recipe, to_beat)
        if kept := self.last < to_beat:
            self.recipe, self.loss, self._previewed = recipe, self.last, previewed
        return kept

    def loss_of(self, recipe: Recipe, to_beat: float) -> tuple[float, float]:
        """Return the loss, and that on a third of the samples. Most recipes lose there, and then count as infinite."""
        leeway = max(to_beat / self.loss, 1) * CLOSE if 0 < self.loss < math.inf else math.inf
        loss_on = _trial(self._whole, recipe)
        previewed = loss_on(self._preview) if self._preview else 0
        loss = math.inf if previewed > self._previewed * leeway else loss_on(self._whole)
        self._advance(1)
        return loss, previewed


def _trial(simulator: Simulator, recipe: Recipe) -> Callable[[Simulator], float]:
    """Open the recipe's model, and return what gives its loss on the simulator's samples or on some of them."""
    workload = simulator.workload
    model = apply_recipe(workload.model, recipe, weight_pairs=False)
    runner = workload.runner(model, list(simulator.shapes), simulator.reference.count)
    return lambda part: part.evaluate(runner, "Simulating").loss


@dataclass(frozen=True)
class _Choice:
    """The `weight` of clipping against rounding, the `cap` on ranges, and the share of the new `nodes`.

    Attention's probabilities have a weight of their own. With no share at all, nothing is scaled or shifted.
    """

    nodes: float | None
    weight: float = 1
    cap: float = math.inf
    attention: float = PROBABILITIES[0]


class _Recipes:
    """Makes recipes from a proposal. Each has its biases corrected for the rounding of its weights."""

    def __init__(
        self,
        workload: Workload,
        proposal: Proposal,
        histograms: Mapping[str, Histogram],
        moments: Mapping[str, Moments],
        room: Mapping[str, float],
    ) -> None:
        self._workload, self._histograms, self._moments, self.room = workload, histograms, moments, room
        self.proposal, self.plain = proposal, proposal.without({*proposal.recipe.rescaled, *proposal.floors})
        blocks = find_attention(workload.model)
        self._probabilities = {block.operands[2][2].name for block in blocks}
        self.quantizes_attention = any(block.name in proposal.recipe.plan.quantized for block in blocks)
        self._by_error = cache(lambda name, weight: by_squared_error(histograms[name], weight))

    def chosen(self, choice: _Choice) -> Recipe:
        gains, own, ranges = self.proposal.gains, self.plain, {}
        if choice.nodes is not None:
            ranked = sorted(gains, key=gains.__getitem__, reverse=True)
            own = self.proposal.without(ranked[math.ceil(choice.nodes * len(ranked)) :])
        halved = {_uncentred(own.recipe, name) for name in own.floors}  # whose steps make a quarter of the error
        for name, histogram in self._histograms.items():
            weight, cap = (choice.attention, math.inf) if name in self._probabilities else (choice.weight, choice.cap)
            widest = cap * by_percentile(histogram, 99.9) if cap < math.inf and histogram.counts.any() else math.inf
            fitted = self._by_error(name, 4 * weight if name in halved else weight)
            ranges[name] = min(fitted, widest) * self.room.get(name, 1)
        ranges |= own.recipe.ranges
        return self._centred(own.recipe, ranges, {name: ranges[_uncentred(own.recipe, name)] for name in own.floors})

    def stretched(self, recipe: Recipe, names: Collection[str], factor: float) -> Recipe:
        """Multiply the ranges of these tensors. Of a centred one, only the upper end moves."""
        tops = {}
        for name in (name for name in self.proposal.floors if name in recipe.shifts):
            top = recipe.shifts[name].item() + recipe.ranges[rescaled_name(name)]
            tops[name] = top * factor if _uncentred(recipe, name) in names else top
        return self._centred(recipe, {**recipe.ranges, **{name: recipe.ranges[name] * factor for name in names}}, tops)

    def rounded(self, recipe: Recipe) -> Recipe:
        return self._corrected(with_gptq(self._workload.model, recipe, self._workload.layers, self._moments))

    def _centred(self, recipe: Recipe, ranges: Mapping[str, float], tops: Mapping[str, float]) -> Recipe:
        """Give the recipe these ranges, and centre tensors between their floors and these `tops`."""
        grids = {name: centred(self.proposal.floors[name], top) for name, top in tops.items()}
        shifts = {name: np.array([shift], np.float32) for name, (shift, _) in grids.items()}
        halves = {rescaled_name(name): half for name, (_, half) in grids.items()}
        return self._corrected(replace(recipe, ranges={**ranges, **halves}, shifts={**recipe.shifts, **shifts}))

    def _corrected(self, recipe: Recipe) -> Recipe:
        model, layers = self._workload.model, self._workload.layers
        return replace(recipe, biases=rounding_corrections(model, recipe, layers, self._moments))


def search_ranges(
    simulator: Simulator,
    proposal: Proposal,
    histograms: Mapping[str, Histogram],
    moments: Mapping[str, Moments],
    samples: Dataset,
    given: Mapping[str, float],
    room: Mapping[str, float],
) -> Recipe:
    """Keep each part of the proposal, and each change of the ranges, that measures better.

    Only INT8's tensors have `histograms`. Without any, the weights are all there is to try. The proposal's ranges are
    not searched, and those that are `given` never change. Biases are corrected on the `samples`. Ranges from
    synthetic samples are multiplied by their `room`, and no others are tried.
    """
    workload = simulator.workload
    recipes = _Recipes(workload, proposal, histograms, moments, room)
    most = MOST_RUNS if histograms else MOST_WITHOUT_RANGES
    with progress.track("Trying ranges, SmoothQuant and GPTQ", most, at_most=True) as advance:
        if not histograms:
            best = _Best(simulator, recipes.plain.recipe, advance)
            lost = bool(proposal.recipe.smoothing) and not best.offer(proposal.recipe, 0)
            close_call = lost and best.last < CLOSE * best.loss
            best.offer(recipes.rounded(best.recipe), -DOUBT)
            if close_call:  # the bias that they remove can hide what rescaling gains
                best.offer(recipes.rounded(proposal.recipe), 0)
            return best.recipe
        best = _Best(simulator, recipes.chosen(choice := _Choice(NODE_SHARES[-1])), advance)
        _choose(best, choice, recipes)
        # The search must earn its place beside what `--method mse` and `--method max` give.
        for method in () if room else ("mse", "max"):
            ranges = {name: choose_range(each, method) for name, each in histograms.items()}
            best.offer(replace(recipes.plain.recipe, ranges={**ranges, **given}), -MIN_GAIN)
        # Narrower ranges stand for louder samples than these. Wider ones add at most the square of their factor.
        tailed = [name for name, each in histograms.items() if not (room or name in given) and _has_long_tail(each)]
        most_lost = best.loss * ROOM**2
        if tailed and best.loss_of(recipes.stretched(best.recipe, tailed, 1 / ROOM), most_lost)[0] > most_lost:
            best.offer(recipes.stretched(best.recipe, tailed, ROOM), to_beat=most_lost * CLOSE)
        # What GPTQ and bias correction gain shows best once the activations' noise is least.
        best.offer(recipes.rounded(best.recipe), -INT8_DOUBT)
        # Padding would make up most of a mean: DistilBERT's loss grows tenfold by it, and MiniLM gains nothing.
        if not is_large(workload.model) and simulator.reference.mask is None:
            best.offer(replace(best.recipe, biases=measured_corrections(workload, best.recipe, samples)))
    return best.recipe


def _choose(best: _Best, choice: _Choice, recipes: _Recipes) -> None:
    """Change one thing at a time, and go on in a direction while that gains."""
    proposal = recipes.proposal

    def follow(changes: list[_Choice], min_gain: float = MIN_GAIN) -> bool:
        nonlocal choice
        before = choice
        for changed in changes:
            recipe = recipes.chosen(changed)
            if recipe.ranges != best.recipe.ranges or changed.nodes != choice.nodes:
                if not best.offer(recipe, min_gain):
                    break
                choice = changed
        return choice != before

    if recipes.quantizes_attention:
        any(follow([replace(choice, attention=weight)]) for weight in PROBABILITIES[1:])
    if not recipes.room:
        follow([replace(choice, cap=cap) for cap in CAPS], TAILS)
        if not follow([replace(choice, weight=weight) for weight in WIDER], -MIN_GAIN):
            follow([replace(choice, weight=weight) for weight in NARROWER], TAILS)
    if (proposal.recipe.rescaled or proposal.floors) and follow([replace(choice, nodes=None)], DOUBT):
        return
    to_beat = max(SMALL_LOSS, best.loss / (1 - NODES_GAIN))
    # Of shares that come to the same tensors, one is enough.
    shares = sorted({math.ceil(share * len(proposal.gains)): share for share in NODE_SHARES}.values())[:-1]
    if (
        shares
        and best.values >= FEWEST_VALUES
        and not best.offer(recipes.chosen(replace(choice, nodes=0)), to_beat=to_beat)
    ):
        for share in reversed(shares[1:]):
            if not best.offer(recipes.chosen(replace(choice, nodes=share)), to_beat=to_beat):
                break


def _uncentred(recipe: Recipe, name: str) -> str:
    """Return the name of the histogram that shows a tensor before it is centred."""
    return rescaled_name(name) if name in recipe.smoothing else name


def _has_long_tail(histogram: Histogram) -> bool:
    return bool(histogram.counts.any()) and histogram.peak > LONG_TAIL * by_percentile(histogram, 99.9)


def centred(low: float, high: float) -> tuple[float, float]:
    """Return the shift and the range that cover the values between two ends. Zero stays exact, as most are near it."""
    step = (max(high, -low) - low) / (2 * INT8.largest)
    return round((max(high, -low) + low) / 2 / step) * step, step * INT8.largest
