"""The choice of float layers, against losses and gates that are known."""

import math

import numpy as np
import pytest

from trtkit.search.selection import LAST_TRIALS, MOST_TRIALS, cheapest

MOST = MOST_TRIALS + LAST_TRIALS
NAMES = [f"layer{index:03}" for index in range(120)]


def choose(losses, costs, figure, allowed=lambda _: True, ranked=None):
    """Return the choice and the trials. `figure` turns the loss that is left into the gate's excess."""
    trials = []

    def excess(layers):
        trials.append(layers)
        return figure(sum(loss for name, loss in losses.items() if name not in layers))

    chosen = cheapest(ranked or losses, costs, excess, allowed)
    return chosen, len(trials), excess(chosen) <= 1


FIGURES = {
    "in proportion": (lambda part: part, 4),
    "a root": (math.sqrt, MOST),
    "a square": (lambda part: part**2, MOST),
    "over a floor": (lambda part: 0.8 + 0.2 * part, MOST),
    "counted": (lambda part: math.floor(part) * 2, MOST),
    "yes or no": (lambda part: math.inf if part > 1 else 0, MOST),
}


@pytest.mark.parametrize("kind", FIGURES)
@pytest.mark.parametrize("seed", range(8))
def test_few_trials_find_a_choice_near_the_best_of_the_order(kind, seed):
    random, (figure, most) = np.random.default_rng(seed), FIGURES[kind]
    losses, costs = (dict(zip(NAMES, each, strict=True)) for each in random.lognormal(0, [[2], [1]], (2, len(NAMES))))
    costs = {name: cost / sum(costs.values()) for name, cost in costs.items()}
    limit = sum(losses.values()) / random.choice([1.5, 4, 20])
    chosen, trials, holds = choose(losses, costs, lambda left: figure(left / limit))
    order = sorted(NAMES, key=lambda name: -losses[name] / costs[name])
    ample = next(count for count in range(121) if sum(map(losses.get, order[count:])) <= 0.7 * limit)
    assert holds and trials <= most and sum(map(costs.get, chosen)) <= sum(map(costs.get, order[:ample])) + 0.01


def test_a_large_layer_that_is_enough_alone_takes_no_small_ones_with_it():
    losses, costs = {"large": 100, "a": 1, "b": 1, "c": 1}, {"large": 0.9, "a": 0.005, "b": 0.005, "c": 0.09}
    assert choose(losses, costs, lambda left: left / 10)[0] == ["large"]
    assert choose(losses, costs, lambda left: left / 10, lambda each: sum(map(costs.get, each)) <= 0.9)[0] == ["large"]


def test_small_layers_take_the_place_of_a_large_one_of_which_little_is_needed():
    losses, costs = {"large": 10, "a": 1, "b": 0.9, "c": 0.8}, {"large": 0.4, "a": 0.1, "b": 0.1, "c": 0.4}
    assert choose(losses, costs, lambda left: left / 11.5)[0] == ["a", "b"]


def test_a_ranking_that_saw_nothing_still_ends_in_a_choice_that_holds():
    losses, costs = dict.fromkeys(NAMES, 0) | {NAMES[40]: 5}, dict.fromkeys(NAMES, 1 / 120)
    chosen, trials, holds = choose(losses, costs, float, ranked=dict.fromkeys(NAMES, 0))
    assert holds and len(chosen) < 64 and trials <= MOST


def test_a_gate_that_cannot_hold_is_given_up_after_few_trials():
    losses, costs = dict.fromkeys(NAMES, 1), dict.fromkeys(NAMES, 1 / 120)
    chosen, trials, _ = choose(losses, costs, lambda _: 1.01, lambda each: len(each) <= 80 and NAMES[3] not in each)
    assert chosen == NAMES[:3] + NAMES[4:81] and trials <= 5
