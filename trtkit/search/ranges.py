"""`--method auto`: ranges, SmoothQuant, GPTQ and bias correction, chosen by their effect on the outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from trtkit.calibrators.histogram import Histogram
from trtkit.calibrators.methods import by_squared_error, choose_range
from trtkit.calibrators.moments import Moments
from trtkit.core import progress
from trtkit.core.arrays import Array
from trtkit.core.threads import map_ahead, thread_count
from trtkit.evaluation.check import Simulator
from trtkit.quantization.placement import place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import apply_recipe
from trtkit.quantization.smoothing import rescale
from trtkit.search.bias_correction import bias_corrections
from trtkit.search.gptq import with_gptq

# The search is bounded by arithmetic and not by the clock, so that its result is the same on any machine.
BUDGET = 5e11  # multiply-adds
FEWEST_SAMPLES, MOST_SAMPLES = 8, 96
MAX_REFINEMENTS = 8
# How many runs `search_ranges` makes before the refinements, for its progress.
FEWEST_RUNS, MOST_RUNS, MOST_WITHOUT_RANGES = 6, 9, 4
SMALL_MODEL = 64e6  # weights, of which several copies at once are no burden
MIN_GAIN = 0.03  # a change of ranges that gains less is as likely to be the luck of the samples
DOUBT = 0.25  # GPTQ seldom harms FP8 and INT4, so a loss that is less than this much larger counts as luck
CLOSE = 1.1  # times the least loss: SmoothQuant that loses by less is tried again with GPTQ and bias correction
REFINEMENTS = (0.75, 1.5)  # what a refinement multiplies its ranges by


def samples_to_search(work: float) -> int:
    """Return how many samples a search runs on: fewer for a model with more `work`, in multiply-adds."""
    return int(np.clip(BUDGET / 8 / max(work, 1), FEWEST_SAMPLES, MOST_SAMPLES))


def _loss(simulator: Simulator, recipe: Recipe) -> float:
    return simulator.simulate(apply_recipe(simulator.workload.model, recipe, weight_pairs=False)).loss


class _Best:
    """The recipe that has measured best so far."""

    def __init__(self, simulator: Simulator, first: Recipe, advance: progress.Advance) -> None:
        self.simulator, self.advance = simulator, advance
        self.losses: list[float] = []
        self.recipe, self.loss = first, math.inf

    def offer(self, *makers: Callable[[], Recipe], min_gain: float = 0) -> bool:
        """Try each recipe, and say whether one was kept."""
        # With cores to spare, one run's model is rewritten and opened while another's runs.
        weights = sum(math.prod(layer.shape) for layer in self.simulator.workload.layers.values())
        workers = 3 if thread_count() >= 8 and weights < SMALL_MODEL else 1
        before = self.recipe
        for recipe, loss in map_ahead(lambda make: (made := make(), _loss(self.simulator, made)), makers, workers):
            self.losses.append(loss)
            self.advance(1)
            if loss < self.loss * (1 - min_gain):
                self.recipe, self.loss = recipe, loss
        return self.recipe is not before


def search_ranges(
    simulator: Simulator,
    start: Recipe,
    histograms: Mapping[str, Histogram],
    moments: Mapping[str, Moments],
    smoothing: Mapping[str, Array],
) -> Recipe:
    """Start from entropy and keep each change that measures better. Ranges in `start` stay.

    Only INT8's tensors have `histograms`. Without any, the weights are all there is to try.
    """
    workload = simulator.workload

    @cache
    def weighted(weight: float) -> dict[str, float]:
        return {name: by_squared_error(histogram, weight) for name, histogram in histograms.items()} | {**start.ranges}

    def reweighted(recipe: Recipe, *weights: float) -> list[Callable[[], Recipe]]:
        return [partial(replace, recipe, ranges=weighted(weight)) for weight in weights]

    def rounded(recipe: Recipe) -> Recipe:
        return with_gptq(workload.model, recipe, workload.layers, moments)

    def corrected(recipe: Recipe) -> Recipe:
        return replace(recipe, biases=bias_corrections(workload.model, recipe, workload.layers, moments))

    def refinements(made: int) -> int:
        """Return how many stretches of the graph the budget allows, with two runs each, after `made` runs."""
        cost = sum(workload.work.values()) * simulator.reference.count
        return max(min(MAX_REFINEMENTS, int(BUDGET / max(cost, 1)) - made) // 2, 0)

    most = MOST_RUNS + 2 * refinements(FEWEST_RUNS) if histograms else MOST_WITHOUT_RANGES
    with progress.track("Trying ranges, SmoothQuant and GPTQ", most, at_most=True) as advance:
        entropy = {name: choose_range(each, "entropy") for name, each in histograms.items()} | {**start.ranges}
        best = _Best(simulator, replace(start, ranges=entropy), advance)
        rescaled = reweighted(replace(start, smoothing=smoothing), 1) if smoothing else []
        best.offer(partial(replace, best.recipe), *(reweighted(start, 1) if histograms else ()), *rescaled)
        close_call = bool(rescaled and not best.recipe.smoothing and best.losses[-1] < CLOSE * best.loss)
        if histograms and best.offer(*reweighted(best.recipe, 1 / 4, 4), min_gain=MIN_GAIN):
            further = 1 / 16 if best.recipe.ranges == weighted(1 / 4) else 32
            best.offer(*reweighted(best.recipe, further), min_gain=MIN_GAIN)
        # What GPTQ and bias correction gain shows best once the activations' noise is least.
        plain = best.recipe
        corrections = [lambda: corrected(plain), lambda: corrected(rounded(plain))]
        if close_call:  # the bias that they remove can hide what rescaling gains
            corrections.append(lambda: corrected(rounded(replace(plain, smoothing=smoothing))))
        if histograms:
            best.offer(*corrections)
        else:
            best.offer(corrections[1], min_gain=-DOUBT)
            best.offer(*corrections[2:])
        used = place(rescale(workload.model, best.recipe.smoothing, start.value_channels), start.plan).tensors
        names, groups = [name for name in used if name not in start.ranges], refinements(len(best.losses))
        advance(0, left=2 * min(groups, len(names)))
        _refine(best, names, histograms, groups)
    return best.recipe


def _refine(best: _Best, names: Sequence[str], histograms: Mapping[str, Histogram], groups: int) -> None:
    """Narrow or widen the ranges of one stretch of the graph at a time: of single tensors, in a small model.

    Most such changes lose, and a third of the samples shows that.
    """
    groups, whole = min(groups, len(names)), best.simulator
    third = len(whole.reference.held) // 3
    preview = whole.on_part(range(third))
    to_beat = _loss(preview, best.recipe) if third and groups > 0 else math.inf
    for index in range(groups):
        stretch = names[index * len(names) // groups : (index + 1) * len(names) // groups]
        for change in REFINEMENTS:
            ranges = best.recipe.ranges
            moved = {name: min(ranges[name] * change, histograms[name].peak or 1.0) for name in stretch}
            if not moved.items() - ranges.items():
                continue
            changed = replace(best.recipe, ranges={**ranges, **moved})
            loss = _loss(preview, changed) if third else math.inf
            if not loss <= to_beat:
                best.advance(1)
            elif best.offer(partial(replace, changed), min_gain=MIN_GAIN):
                to_beat = loss
                break
