"""Which layers are most sensitive to quantization, and how few must return to float for a gate to hold."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from trtkit.core import progress
from trtkit.data.dataset import Dataset
from trtkit.evaluation.reference import Reference
from trtkit.execution.workload import Workload
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import apply_recipe


def worst_first(reference: Reference, recipe: Recipe, trials: float = math.inf) -> Iterator[tuple[str, float, float]]:
    """Layers with the output error and the loss that each causes when it alone is INT8, the largest loss first.

    The stretch of the graph that is most sensitive is halved until it is one layer, so the worst of N layers takes
    about 2 log2 N trials.
    """
    workload = reference.workload
    layers = list(recipe.plan.quantized)
    queue: list[tuple[float, Sequence[str], float]] = []

    def measure(group: Sequence[str]) -> None:
        others = dict.fromkeys(recipe.plan.quantized.keys() - set(group), "")
        tally = reference.compare(apply_recipe(workload.model, recipe.with_float(others), weight_pairs=False))
        heapq.heappush(queue, (-tally.loss(), group, tally.accuracy("simulation", held_out=False).error))

    if len(layers) == 1:
        measure(layers)
    elif layers:
        queue.append((0, layers, 0))
    while queue:
        negated, group, error = heapq.heappop(queue)
        if len(group) == 1:
            yield group[0], error, -negated
        elif trials > 0:
            trials -= 2
            measure(group[: len(group) // 2])
            measure(group[len(group) // 2 :])
        else:
            return


def worst_layers(workload: Workload, data: Dataset, mask: str | None, recipe: Recipe) -> dict[str, float]:
    """The few worst, found quickly enough to go with a warning."""
    cheap = sum(workload.work.values()) < 1e9 and len(workload.model.graph) < 1000
    trials = 2 * math.ceil(math.log2(len(recipe.plan.quantized) + 1)) * (3 if cheap else 1)
    with progress.track("Looking for the worst layers"):
        reference = Reference.simulated(workload, data.split(16 if cheap else 3)[0], mask)
        return {name: error for name, error, _ in islice(worst_first(reference, recipe, trials), 3)}


class Ranking:
    """`worst_first`, measured only once and as far as it is read. `errors` and `losses` have the layers so far."""

    def __init__(self, reference: Reference, recipe: Recipe) -> None:
        self.errors: dict[str, float] = {}
        self.losses: dict[str, float] = {}
        self._rest = worst_first(reference, recipe)

    def __iter__(self) -> Iterator[str]:
        yield from list(self.errors)
        for name, error, loss in self._rest:
            self.errors[name], self.losses[name] = error, loss
            yield name


Layers = Sequence[str]


def fewest(ranking: Iterable[str], passes: Callable[[Layers], bool], allowed: Callable[[Layers], bool]) -> Layers:
    """Few layers that, in float, make `passes` hold. If none that are `allowed` do, as many as are."""
    chosen: list[str] = []
    with progress.track("Returning layers to float") as advance:
        for name in ranking:
            if allowed([*chosen, name]):
                chosen.append(name)
                advance(1)
                if passes(chosen):
                    break
        else:
            return chosen
        # The last one may have been enough without some that came before.
        for name in reversed(chosen[:-1]):
            if passes(fewer := [other for other in chosen if other != name]):
                chosen = fewer
    return chosen
