"""Which layers are most sensitive to quantization, and how few must return to float for a gate to hold."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import length_hint

from trtkit.core import progress
from trtkit.evaluation.check import Simulator
from trtkit.quantization.recipe import Recipe
from trtkit.search.selection import Layers
from trtkit.search.simulation import Simulation

Measure = Callable[[Layers], tuple[float, float]]
"""The loss and the output error with only these layers quantized."""

# On YOLOX-nano, DEIMv2 and EfficientNet-B0, layers that two pictures chose left as little loss on other pictures as
# those that four chose, to within a tenth. Outputs of few values need more samples, and a cheap model affords them all.
FEWEST_SAMPLES, FEWEST_VALUES, OFFERED_SAMPLES = 2, 16, 8
AMPLE_BUDGET, RANKING_BUDGET = 1e11, 3e12  # in `cpu_work`: what more samples may take, and what all the runs may
SWITCH_COST = 0.2  # of the mean layer's work: an estimate of what the reformats around a layer in float cost
MOST_LOSS = 1e6  # stands for NaN and infinity, so that losses add up
PRUNING_RUNS = 8  # spent on dropping layers that were not needed, in groups if there are more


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


class Ranking:
    """The loss that each quantized layer causes alone, and what it `costs` in float, as a share of the work.

    The losses are measured when first read, on the worst of the simulator's samples and a few others.
    """

    def __init__(self, simulator: Simulator, recipe: Recipe) -> None:
        self._simulator, self._recipe = simulator, recipe
        work, layers = simulator.workload.work, recipe.plan.quantized
        total, mean = sum(work.values()) or 1, 1 / max(len(layers), 1)
        # Attention has no part in the share of the work, and counts as a layer like the others.
        self.costs = {name: (work[name] / total if name in work else mean) + SWITCH_COST * mean for name in layers}

    @cached_property
    def losses(self) -> dict[str, float]:
        """Each layer's loss, the largest first."""
        return {name: loss for name, _, loss in self._measured}

    @cached_property
    def errors(self) -> dict[str, float]:
        """The output error of each layer that was measured alone, in the order of the losses."""
        return {name: error for name, error, _ in self._measured if error is not None}

    @cached_property
    def _measured(self) -> list[tuple[str, float | None, float]]:
        layers, workload = list(self.costs), self._simulator.workload
        # A run starts at the layer's own stage, which on average saves half of it.
        work = max(sum(map(workload.cpu_work, workload.layers.values())) / 2, 1)
        with progress.track("Measuring the layers' sensitivity", len(layers), at_most=True) as advance:
            simulation = Simulation(self._simulator, self._recipe, len(layers))
            batches = self._batches(simulation, AMPLE_BUDGET / work / max(len(layers), 1))
            runs = RANKING_BUDGET / work / self._simulator.on_part(batches).reference.count

            def measure(groups: Iterable[Layers]) -> Iterator[tuple[float, float]]:
                for outcome in simulation.each_alone(groups, batches):
                    advance(1)
                    yield outcome.loss if outcome.loss < MOST_LOSS else MOST_LOSS, outcome.accuracy.error

            found: list[tuple[str, float | None, float]]
            if (runs := max(runs, 4 * len(layers).bit_length())) < len(layers):
                advance(0, left=math.ceil(runs) + 1)
                found = list(worst_first(layers, lambda group: next(measure([group])), runs))
            else:
                each = zip(layers, measure([name] for name in layers), strict=True)
                found = [(name, error, loss) for name, (loss, error) in each]
        return sorted(found, key=lambda each: -each[2])

    def _batches(self, simulation: Simulation, affordable: float) -> list[int]:
        """Return the batches to measure on. The worst has any rare value that ruins a layer."""
        simulator, held = self._simulator, self._simulator.reference.held
        values = sum(held[0].want[name].size for name in simulator.shapes) / held[0].batch.count
        # A deviation is measured against the variation between samples.
        samples = max(
            FEWEST_SAMPLES * (1 + simulator.follows_deviations), FEWEST_VALUES / max(values, 1), int(affordable)
        )
        if (count := math.ceil(samples * len(held) / simulator.reference.count)) >= len(held):
            return list(range(len(held)))
        losses = simulation.by_batch()
        order = sorted(range(len(held)), key=lambda index: -losses[index] if losses[index] < MOST_LOSS else -MOST_LOSS)
        return sorted(order[index * len(held) // count] for index in range(count))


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

    most = 3 * length_hint(ranking, count).bit_length() + PRUNING_RUNS  # to grow, to bisect and to prune
    with progress.track("Returning layers to float", most, at_most=True) as advance:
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
