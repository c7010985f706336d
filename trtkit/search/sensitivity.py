"""Which layers are most sensitive to quantization, and how few must return to float for a gate to hold."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import length_hint

from trtkit.core import progress
from trtkit.data.dataset import Dataset
from trtkit.evaluation.check import Simulator
from trtkit.execution.workload import Workload
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import apply_recipe

Layers = Sequence[str]
Measure = Callable[[Layers], tuple[float, float]]
"""The loss and the output error with only these layers quantized."""

RANKING_BUDGET = 3e12  # multiply-adds, in all of a ranking's runs
PRUNING_RUNS = 8  # spent on dropping layers that were not needed, in groups if there are more
CHEAP_WORK, CHEAP_NODES = 1e9, 1000  # a model under both is quick to run and to open, so a warning affords more runs


def worst_first(layers: Layers, measure: Measure, runs: float) -> Iterator[tuple[str, float | None, float]]:
    """Yield layers with the output error and the loss that each causes if quantized alone, the worst first.

    The stretch of the graph that is most sensitive is halved until it is one layer, so the worst of N layers takes
    about 2 log2 N runs. Once the `runs` are spent, the layers of a stretch share its loss, and have no error.
    """
    queue: list[tuple[float, Layers, float]] = []

    def add(group: Layers) -> None:
        loss, error = measure(group)
        heapq.heappush(queue, (-loss, group, error))

    if len(layers) == 1:
        add(layers)
    elif layers:
        queue.append((0, layers, 0))
    while queue and (runs > 0 or len(queue[0][1]) == 1):
        negated, group, error = heapq.heappop(queue)
        if len(group) == 1:
            yield group[0], error, -negated
        else:
            runs -= 2
            add(group[: len(group) // 2])
            add(group[len(group) // 2 :])
    for negated, group, error in sorted(queue, key=lambda stretch: stretch[0] / len(stretch[1])):
        yield from ((name, error if len(group) == 1 else None, -negated / len(group)) for name in group)


def _runs_to_find_one(recipe: Recipe) -> int:
    return 2 * math.ceil(math.log2(len(recipe.plan.quantized) + 1))


def _ranked(simulator: Simulator, recipe: Recipe, runs: float) -> Iterator[tuple[str, float | None, float]]:
    """Yield `worst_first`. Its runs are an activity only while the next layer is being looked for."""
    layers, made = list(recipe.plan.quantized), 0
    most = min(2 * math.ceil(runs / 2), max(2 * len(layers) - 2, 1))

    def alone(group: Layers) -> tuple[float, float]:
        nonlocal made
        model = apply_recipe(simulator.workload.model, recipe.with_float({*layers} - {*group}), weight_pairs=False)
        outcome, made = simulator.simulate(model), made + 1
        advance(1)
        return outcome.loss, outcome.accuracy.error

    ranked = worst_first(layers, alone, runs)
    for _ in layers:
        with progress.track("Measuring the layers' sensitivity", most - made, at_most=True) as advance:
            found = next(ranked)
        yield found


def worst_layers(workload: Workload, data: Dataset, mask: str | None, recipe: Recipe) -> dict[str, float]:
    """Return the few most sensitive layers with their errors, quickly enough to go with a warning."""
    cheap = sum(workload.work.values()) < CHEAP_WORK and len(workload.model.graph) < CHEAP_NODES
    simulator = Simulator.for_search(workload, data.split(16 if cheap else 3)[0], mask)
    ranked = _ranked(simulator, recipe, _runs_to_find_one(recipe) * (3 if cheap else 1))
    return {name: error for name, error, _ in islice(ranked, 3) if error is not None}


class Ranking:
    """The layers by sensitivity, as `worst_first` yields them: measured only once, and as far as they are read.

    `losses` has the layers so far, and `errors` those of them that were measured alone.
    """

    def __init__(self, simulator: Simulator, recipe: Recipe) -> None:
        self._count = len(recipe.plan.quantized)
        self.errors: dict[str, float] = {}
        self.losses: dict[str, float] = {}
        cost = sum(simulator.workload.work.values()) * simulator.reference.count
        runs = max(2 * _runs_to_find_one(recipe), RANKING_BUDGET / max(cost, 1))
        self._rest = _ranked(simulator, recipe, runs)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        yield from list(self.losses)
        for name, error, loss in self._rest:
            self.losses[name] = loss
            if error is not None:
                self.errors[name] = error
            yield name


def _most_runs(count: int) -> int:
    """Return an upper bound on the runs of `fewest` among `count` layers: to grow, to bisect and to prune."""
    growing, size = 1, 1
    while size < count:
        growing, size = growing + 1, max(size + 1, size * 3 // 2)
    return growing + count.bit_length() + min(count, PRUNING_RUNS)


def fewest(
    ranking: Iterable[str], passes: Callable[[Layers], bool], allowed: Callable[[Layers], bool], count: int = 0
) -> Layers:
    """Return few layers that, in float, make `passes` hold. If none that are `allowed` do, as many as are.

    The runs grow with the logarithm of the number of layers, which `count` bounds for a ranking with no length.
    """
    chosen: list[str] = []
    too_few = 0

    def holds(layers: Layers) -> bool:
        result = passes(layers)
        advance(1)
        return result

    with progress.track("Returning layers to float", _most_runs(length_hint(ranking, count)), at_most=True) as advance:
        for name in ranking:
            if not allowed([*chosen, name]):
                continue
            chosen.append(name)
            if len(chosen) >= too_few * 3 // 2:
                if holds(chosen):
                    break
                too_few = len(chosen)
        else:
            if len(chosen) == too_few or not holds(chosen):
                return chosen
        advance(0, left=(len(chosen) - too_few).bit_length() + min(len(chosen), PRUNING_RUNS))
        chosen = chosen[: bisect_left(range(len(chosen)), True, too_few + 1, key=lambda size: holds(chosen[:size]))]
        # The last one may have been enough without some that came before.
        earlier, step = chosen[-2::-1], math.ceil(len(chosen) / PRUNING_RUNS)
        for start in range(0, len(earlier), step):
            if holds(fewer := [name for name in chosen if name not in earlier[start : start + step]]):
                chosen = fewer
    return chosen
