"""Which layers are most sensitive to quantization, and how few must return to float for a gate to hold."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from trtkit.core import progress
from trtkit.data.dataset import Dataset
from trtkit.evaluation.reference import Reference
from trtkit.execution.workload import Workload
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import apply_recipe

GATE_REASON = "returned to float to meet the gate"


def worst_first(reference: Reference, recipe: Recipe, trials: float = math.inf) -> Iterator[tuple[str, float]]:
    """Layers by the output error that each causes when it alone is INT8.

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
        _, group, error = heapq.heappop(queue)
        if len(group) == 1:
            yield group[0], error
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
        return dict(islice(worst_first(reference, recipe, trials), 3))


def with_float(recipe: Recipe, layers: Sequence[str]) -> Recipe:
    return recipe.with_float(dict.fromkeys(layers, GATE_REASON))


def relax(
    reference: Reference, recipe: Recipe, passes: Callable[[Recipe], bool], allowed: Callable[[Recipe], bool]
) -> tuple[Recipe | None, dict[str, float]]:
    """A recipe that `passes` with few more float layers, or None if no `allowed` one does; and the layers tried."""
    ranked: dict[str, float] = {}
    chosen: list[str] = []
    with progress.track("Returning layers to float") as advance:
        for name, error in worst_first(reference, recipe):
            ranked[name] = error
            if not allowed(with_float(recipe, [*chosen, name])):
                continue
            chosen.append(name)
            advance(1)
            if passes(with_float(recipe, chosen)):
                break
        else:
            return None, ranked
        # The last one may have been enough without some that came before.
        for name in reversed(chosen[:-1]):
            if passes(with_float(recipe, fewer := [other for other in chosen if other != name])):
                chosen = fewer
    return with_float(recipe, chosen), {name: ranked[name] for name in chosen}
