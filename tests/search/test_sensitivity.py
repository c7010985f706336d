"""The search for float layers, against losses that are known."""

import math

import numpy as np
import pytest

from tests.support.progress import watching
from trtkit.search.sensitivity import fewest, worst_first

NAMES = [f"layer{index:03}" for index in range(160)]


def counted(function):
    def wrapper(layers):
        wrapper.calls += 1
        return function(layers)

    wrapper.calls = 0
    return wrapper


def adding_up(losses):
    return counted(lambda group: (loss := sum(losses[name] for name in group), loss**0.5))


def test_with_trials_to_spare_every_layer_is_measured_alone():
    losses = dict(zip(NAMES, np.random.default_rng(0).random(len(NAMES)), strict=True))
    ranked = list(worst_first(NAMES, adding_up(losses), math.inf))
    assert ranked == [(name, losses[name] ** 0.5, losses[name]) for name in sorted(NAMES, key=losses.get, reverse=True)]


def test_with_few_trials_the_culprit_is_found_and_the_rest_are_ranked_by_stretches():
    losses = dict.fromkeys(NAMES, 0.001) | dict.fromkeys(NAMES[120:], 0.1) | {NAMES[7]: 100}
    measure = adding_up(losses)
    names, errors, shares = zip(*worst_first(NAMES, measure, 20), strict=True)
    assert measure.calls == 20 and sorted(names) == NAMES
    assert (names[0], errors[0]) == (NAMES[7], 10) and set(names[1:41]) == set(NAMES[120:])
    assert set(errors[1:41]) == {None} and sum(shares) == pytest.approx(sum(losses.values()))


@pytest.mark.parametrize("needed", [1, 2, 3, 4, 5, 8, 41, 100, 159, 160])
def test_the_fewest_layers_take_few_trials(needed):
    passes = counted(lambda layers: len(layers) >= needed)
    counts = []
    with watching(lambda activity: counts.append((activity.done, activity.total))):
        assert fewest(NAMES, passes, lambda _: True) == NAMES[:needed]
    assert counts[-1][0] == passes.calls <= min(total for _, total in counts)
    assert passes.calls <= min(2 * needed + 2, 28)


def test_layers_that_were_not_needed_are_dropped():
    assert fewest(NAMES, lambda layers: {NAMES[1], NAMES[4]} <= set(layers), lambda _: True) == [NAMES[1], NAMES[4]]


def test_a_gate_that_cannot_hold_is_given_up_after_few_trials():
    passes = counted(lambda _: False)
    assert fewest(NAMES, passes, lambda layers: len(layers) <= 80 and NAMES[3] not in layers) == NAMES[:3] + NAMES[4:81]
    assert passes.calls <= 12
