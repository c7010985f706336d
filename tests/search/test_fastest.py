"""The search alone, against engines whose latencies are known."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from trtkit.core.errors import TrtkitError
from trtkit.core.results import BuildLatency
from trtkit.core.scores import TaskScore
from trtkit.search.fastest import Change, Choice, Search, Trial, in_turns


def change(title, saving=0.1, kind="float"):
    return Change(kind, (title,), title, saving)


class Table:
    """`times` has each candidate's latency by name. A build takes a minute, and `disturb` alters each timing."""

    def __init__(self, times, proposals=(), missing=(), disturb=lambda: 1):
        self.times, self.proposals, self.missing, self.disturb = times, tuple(proposals), missing, disturb
        self.built, self.kept, self.stored, self.drops = [], [], [], {}

    def preparing(self, bases, in_time):
        return nullcontext()

    def run(self, choice, in_time):
        self.built.append(name := str(choice))
        if self.times[name] is None:
            return Trial(choice, "failed", "no kernel")
        return Trial(
            choice,
            "missed" if name in self.missing else "met",
            accuracy=SimpleNamespace(
                error={"fp32": 0, "fp16": 0.001, "int8": 0.05}[choice.base],
                tasks=[TaskScore("detect", ("output",), "boxes", "detected", drop=self.drops.get(name, 0))],
            ),
            latency=BuildLatency(self.times[name] * self.disturb(), "GPU", {}, True),
            seconds=60,
            proposals=self.proposals if name == "INT8" else (),
        )

    @contextmanager
    def stopwatch(self, choice):
        yield lambda: self.times[str(choice)] * self.disturb()

    def remember(self, trial):
        self.stored.append(trial)

    def keep(self, trial):
        self.kept.append(str(trial.choice))

    def search(self, minutes=100, known=()):
        search = Search(self, lambda: 60 * (minutes - len(self.built)), known)
        search.run(["fp16", "int8"], "fp32")
        return search


@pytest.mark.parametrize(("int8", "winner"), [(0.6, "INT8"), (0.98, "INT8"), (0.995, "FP16"), (1.4, "FP16")])
def test_the_faster_wins_unless_the_lead_is_noise(int8, winner):
    table = Table({"FP16": 1, "INT8": int8})
    table.search()
    assert table.built == ["FP16", "INT8"] and table.kept[-1] == winner


def test_a_tie_in_time_and_error_goes_to_the_better_metric():
    table = Table({"FP16": 2, "INT8": 1, "INT8, a": 1.005}, [change("a")])
    table.drops = {"INT8": 0.07, "INT8, a": 0.05}
    assert str(table.search().kept.choice) == "INT8, a"


def test_changes_that_pay_add_up_in_order_of_promise_and_the_level_comes_last():
    times = {"FP16": 1, "INT8": 0.9, "INT8, a": 0.8, "INT8, a, b": 0.85, "INT8, a, c": 0.7, "INT8, a, c, 5": 0.699}
    table = Table(times, [change("5", 0.5, "level"), change("c", 0.1), change("a", 0.3), change("b", 0.2)])
    search = table.search()
    assert table.built == list(times) and not search.untried
    assert table.kept[:4] == ["FP16", "INT8", "INT8, a", "INT8, a, c"]
    assert table.times[table.kept[-1]] <= 0.7


@pytest.mark.parametrize(("int8", "tried"), [(1.2, True), (2, False)])
def test_a_slower_base_is_changed_only_if_it_might_catch_up(int8, tried):
    table = Table({"FP16": 1, "INT8": int8, "INT8, a": 0.9}, [change("a", 0.3)])
    table.search()
    assert table.kept[-1] == ("INT8, a" if tried else "FP16")


def test_a_fast_engine_that_misses_the_gate_never_wins():
    table = Table({"FP16": 1, "INT8": 0.8, "INT8, a": 0.5}, [change("a")], missing=["INT8, a"])
    table.search()
    assert table.kept == ["FP16", "INT8", "INT8"]


def test_a_base_that_misses_the_gate_gets_only_more_float_until_it_meets_it():
    times = {"FP16": 1, "INT8": 0.5, "INT8, head": 0.6, "INT8, head, more": 0.55}
    table = Table(times, [change("more", 0.5, "quantize"), change("head", 0.01)], missing=["INT8"])
    table.search()
    assert table.built == list(times) and table.kept[-1] == "INT8, head, more"


@pytest.mark.parametrize("missing", [["INT8"], ["INT8", "INT8, gate"]])
def test_a_change_for_the_gate_comes_before_those_for_speed(missing):
    times = {"FP16": 1, "INT8": 0.5, "INT8, gate": 0.55, "INT8, gate, a": 0.6, "INT8, a": 0.7}
    table = Table(times, [change("a", 0.3), change("gate", 0)], missing=missing)
    table.search()
    assert table.built[2] == "INT8, gate" and table.kept[-1] == ("INT8, a" if missing[1:] else "INT8, gate")


def test_fp32_is_tried_only_if_nothing_else_will_do():
    table = Table({"FP16": None, "INT8": 0.5, "FP32": 3}, missing=["INT8"])
    table.search(minutes=0)
    assert table.built == ["FP16", "INT8", "FP32"] and set(table.kept) == {"FP32"}


def test_a_second_search_goes_on_where_the_budget_ended_the_first():
    times = {"FP16": 1, "INT8": 0.9, "INT8, a": 0.8, "INT8, a, b": 0.7}
    first, second = (Table(times, [change("a", 0.3), change("b", 0.2)]) for _ in range(2))
    assert list(map(str, first.search(minutes=3).untried)) == ["INT8, a, b"] and first.kept[-1] == "INT8, a"
    second.search(known=first.stored)
    assert second.built == ["INT8, a, b"] == second.kept[-1:]


@pytest.mark.parametrize(("minutes", "untried"), [(10, ["INT8, a, 5"]), (12, [])])
def test_a_higher_level_is_built_only_if_its_slow_build_fits_in_the_budget(minutes, untried):
    times = {"FP16": 1, "INT8": 0.9, "INT8, a": 0.8, "INT8, a, 5": 0.7}
    search = Table(times, [change("a"), change("5", kind="level")]).search(minutes)
    assert list(map(str, search.untried)) == untried


def test_under_noise_an_equal_engine_seldom_wins_and_a_faster_one_does(caplog):
    random = np.random.default_rng(0)

    def wins(int8):
        tables = [Table({"FP16": 1, "INT8": int8}, disturb=lambda: random.lognormal(0, 0.03)) for _ in range(100)]
        return sum(table.search().kept.choice == Choice("int8") for table in tables)

    assert wins(1) <= 10 and wins(0.85) >= 98
    assert "something else may be using the GPU" in caplog.text


def test_a_drift_of_the_clocks_favours_no_engine():
    ticks = iter(range(100, 200))
    table = Table({"FP16": 1}, disturb=lambda: next(ticks))
    assert len({sum(times) for times in in_turns([table.stopwatch("FP16") for _ in range(3)], 3)}) == 1


def test_engines_that_do_not_fit_on_the_gpu_together_keep_their_own_times(caplog):
    class Crowded(Table):
        def stopwatch(self, choice):
            raise TrtkitError("out of memory")

    assert Crowded({"FP16": 1, "INT8": 0.7}).search().kept.choice == Choice("int8")
    assert "cannot be timed in turns" in caplog.text
