"""Choosing the layers that return to float: the cheapest that make a gate hold, in few trials.

The losses that layers cause alone add up to about their loss together. So one trial tells how much of that sum may
stay, and the next one lands near the gate.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from trtkit.core import progress

Layers = Sequence[str]
Excess = Callable[[Layers], float]
"""The gate's figure over its limit with these layers in float, so that 1 or less meets it."""

# Of the limit, so that a guess which is slightly off still holds: from misses alone, and between a miss and a pass.
AIM, CLOSE_AIM = 0.92, 0.97
BLIND_STEP = 4  # the loss is divided by this after a miss that does not say by how much
NEGLIGIBLE = 0.005  # of the work: a choice that costs only this much less is not worth a trial
MOST_TRIALS = 8  # after which the first choice that holds is taken
LAST_TRIALS = 2  # of cheaper choices that depart from the order


def cheapest(
    losses: Mapping[str, float], costs: Mapping[str, float], excess: Excess, allowed: Callable[[Layers], bool]
) -> Layers:
    """Return layers of little cost that, in float, meet the gate. If none that are `allowed` do, as many as are."""
    with progress.track("Returning layers to float", MOST_TRIALS + LAST_TRIALS, at_most=True) as advance:

        def counted(layers: Layers) -> float:
            found = excess(layers)
            advance(1)
            return found

        order = _while_allowed(sorted(losses, key=lambda name: -losses[name] / costs[name]), allowed)
        if (chosen := _first_that_hold(order, losses, costs, counted)) is None:
            # Cheap layers may have used up the share that the worst one needs.
            worst = _while_allowed(sorted(losses, key=lambda name: -losses[name]), allowed)
            chosen = None if {*worst} == {*order} else _first_that_hold(worst, losses, costs, counted)
    return order if chosen is None else chosen


def _while_allowed(names: Layers, allowed: Callable[[Layers], bool]) -> Layers:
    chosen: list[str] = []
    for name in names:
        chosen += [name] if allowed([*chosen, name]) else []
    return chosen


def _first_that_hold(
    order: Layers, losses: Mapping[str, float], costs: Mapping[str, float], excess: Excess
) -> Layers | None:
    """Return the first few layers of the `order` that meet the gate, or a cheaper choice near them."""
    staying = sum(losses[name] for name in losses.keys() - set(order))
    left = list(accumulate((losses[name] for name in reversed(order)), initial=staying))[::-1]
    spent = list(accumulate((costs[name] for name in order), initial=0.0))
    found = {0: excess([])}
    if found[0] <= 1:
        return []
    few, enough = 0, None
    while few < len(order) and (enough is None or (few + 1 < enough and len(found) < MOST_TRIALS)):
        if enough is None:
            # Each miss makes the next step longer, in case the figure falls more slowly than the loss.
            part = AIM / found[few] if math.isfinite(found[few]) else 1 / BLIND_STEP
            target = left[few] * min(part, AIM ** (2 ** len(found) - 1))
        else:
            target = _between(left[few], found[few], left[enough], found[enough])
        count = next((count for count in range(few + 1, len(order)) if left[count] <= target), len(order))
        if not left[few]:  # the samples that ranked the layers say nothing about the rest
            count = min(2 * few + 1, len(order)) if enough is None else (few + enough) // 2
        elif enough is not None and not (found[enough] and math.isfinite(found[few])):
            count = min(count, enough - 1)
        if enough is not None and spent[enough] - spent[count] < NEGLIGIBLE:
            break
        found[count] = excess(order[:count])
        few, enough = (few, count) if found[count] <= 1 else (count, enough)
    if enough is None:
        return None
    target = _between(left[few], found[few], left[enough], found[enough])
    gap = spent[enough] - spent[few]
    others = [
        _without_spare(order[:enough], losses, target - left[enough]),
        *(_topped_up(order, few, losses, costs, left[few] - target, gap * part) for part in (1 / 4, 1 / 2, 3 / 4)),
    ]
    prices = {tuple(each): sum(costs[name] for name in each) for each in others if each}
    cheaper = sorted((each for each in prices if prices[each] <= spent[enough] - NEGLIGIBLE), key=prices.__getitem__)
    return next((list(each) for each in cheaper[:LAST_TRIALS] if excess(each) <= 1), order[:enough])


def _without_spare(chosen: Layers, losses: Mapping[str, float], room: float) -> Layers:
    """Drop the layers whose losses fit in the `room`. A large last one may do alone what those before could not."""
    fewer = list(chosen)
    for name in reversed(chosen[:-1]):
        if losses[name] <= room:
            room -= losses[name]
            fewer.remove(name)
    return fewer


def _topped_up(
    order: Layers, count: int, losses: Mapping[str, float], costs: Mapping[str, float], lacking: float, budget: float
) -> Layers:
    """Return the first `count` layers with later ones that have the `lacking` loss within the budget, or else none.

    That passes over a large layer, of whose loss only a part is needed.
    """
    chosen = list(order[:count])
    for name in order[count:]:
        if costs[name] <= budget:
            chosen.append(name)
            budget -= costs[name]
            if (lacking := lacking - losses[name]) <= 0:
                return chosen
    return []


def _between(missing: float, over: float, holding: float, under: float) -> float:
    """Return the loss that should just hold, from one that was `over` the limit and one that was `under` it."""
    if not holding:
        return missing * (AIM / over if math.isfinite(over) else 1 / BLIND_STEP)
    if not under:
        return math.sqrt(missing * holding)
    if not math.isfinite(over):
        return min(holding * AIM / under, math.sqrt(missing * holding))
    return holding * float((missing / holding) ** (math.log(CLOSE_AIM / under) / math.log(over / under)))
