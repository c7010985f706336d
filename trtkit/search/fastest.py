"""The search for the fastest engine that meets a gate. It knows engines only through `Trials`."""

import logging
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from trtkit.core import progress
from trtkit.core.errors import TrtkitError
from trtkit.core.results import Accuracy, BuildLatency
from trtkit.evaluation.gates import gated_tasks

log = logging.getLogger(__name__)

NOISE = 0.01  # the least difference in latency that counts, however steady the GPU
CLOSE = 0.1  # how far one brief timing may be off, so that a candidate further behind is not timed in turns
# A round takes a third of a second for each engine, so the final of four with their bases fits in about ten seconds.
DUEL_ROUNDS, FINAL_ROUNDS, FINALISTS = 3, 5, 4
MAY_LOSE = 0.25  # of the rounds, so that one disturbed round in five decides nothing
UNSTEADY = 0.05  # a spread between rounds that is five times the least difference which the search decides on
LEVEL_COST = 8  # in builds of the base: on an H100, MiniLM takes 237 s at level 5 and 30 s at the default

Stopwatch = AbstractContextManager[Callable[[], float]]
"""While it is open, a function that times one engine once more."""


@dataclass(frozen=True)
class Change:
    """One departure from a base, made to all of `names` at once.

    `float` and `quantize` name layers, `unsmooth` tensors, `skip` the ids of passes, `level` an optimization level, and
    `streams` a number of auxiliary streams. `saving` is the share of the time that it might save, which only decides
    what is tried, and when. A change with none is there to meet the gate.
    """

    kind: Literal["float", "quantize", "unsmooth", "skip", "level", "streams"]
    names: tuple[str, ...]
    title: str
    saving: float = field(default=0, compare=False)


@dataclass(frozen=True)
class Choice:
    """What a trial builds: the engine that `build` makes for the format `base`, with `changes`."""

    base: str
    changes: tuple[Change, ...] = ()

    def __str__(self) -> str:
        return ", ".join([self.base.upper(), *(change.title for change in self.changes)])

    @property
    def parent(self) -> "Choice":
        return Choice(self.base, self.changes[:-1])

    def names(self, kind: str) -> list[str]:
        return [name for change in self.changes if change.kind == kind for name in change.names]


@dataclass(frozen=True)
class Trial:
    """One candidate that `tune` has tried. One that is `met` has an engine, an `accuracy` and a `latency`.

    A base that was built has `proposals`. Any other choice has `improved` if it beat the one without its last change.
    """

    choice: Choice
    outcome: Literal["met", "missed", "failed", "unpromising"]
    reason: str = ""
    accuracy: Accuracy | None = None
    precision: str | None = None
    size: int | None = None
    latency: BuildLatency | None = None
    seconds: float = 0
    proposals: tuple[Change, ...] = ()
    improved: bool = False


class Trials(Protocol):
    """What the search needs of a model and a GPU."""

    def preparing(self, bases: Sequence[Choice], in_time: Callable[[], bool]) -> AbstractContextManager[None]:
        """While it is open, calibrate these bases ahead of their trials. Each starts only if it is still `in_time`."""

    def run(self, choice: Choice, in_time: Callable[[], bool]) -> Trial | None:
        """Simulate, build, check and time. Return None if it was no longer `in_time` when the build was to start."""

    def stopwatch(self, choice: Choice) -> Stopwatch:
        """Return a stopwatch for the engine of a trial that met the gate."""

    def remember(self, trial: Trial) -> None:
        """Store a trial for a later run."""

    def keep(self, trial: Trial) -> None:
        """Write out the best engine so far."""


def ms_of(trial: Trial) -> float:
    assert trial.latency is not None
    return trial.latency.median_ms


def _retimed(trial: Trial, times: Sequence[float]) -> Trial:
    assert trial.latency is not None
    return replace(trial, latency=replace(trial.latency, median_ms=statistics.median(times)))


def beats(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Return whether our times are shorter by more than the noise, in three quarters of the rounds."""
    return bool(np.quantile(np.divide(theirs, ours), MAY_LOSE) > 1 + NOISE)


def in_turns(stopwatches: Sequence[Stopwatch], rounds: int) -> list[list[float]]:
    """Return each one's latency in each round. The order rotates, so that a drift of the clocks favours none."""
    times: list[list[float]] = [[] for _ in stopwatches]
    with ExitStack() as stack, progress.track("Timing in turns", rounds) as advance:
        watches = list(map(stack.enter_context, stopwatches))
        for first in range(rounds):
            for index in np.roll(range(len(watches)), -first):
                times[index].append(watches[index]())
            advance(1)
    return times


class Search:
    """Tries each base, and then changes it in one way at a time. A change stays if it wins when timed in turns.

    A base whose engine misses the gate is given only changes that return layers to float, until one meets it.

    `seconds_left` tells what remains of the budget. `known` has the trials of an earlier run, which cost no time.
    Whatever stops `run`, `done` has the trials so far, `untried` what was still to come, and `kept` the engine that was
    last written. `tied` has the finalists that were as fast as any, within the noise.
    """

    def __init__(self, trials: Trials, seconds_left: Callable[[], float], known: Iterable[Trial] = ()) -> None:
        self._trials, self._seconds_left = trials, seconds_left
        self.done = {trial.choice: trial for trial in known}
        self.kept: Trial | None = None
        self.tied: list[Choice] = []
        self._bases: list[Choice] = []
        self._leaders: dict[str, Trial] = {}
        self._pending: dict[str, list[Change]] = {}

    def run(self, bases: Sequence[str], fallback: str) -> None:
        """Search, and try `fallback` if no base meets the gate. The time limit holds once there is an answer."""
        self._bases = [Choice(base) for base in bases]
        later = [choice for choice in self._bases[1:] if choice not in self.done]
        with (
            progress.track("Trying formats", len(self._bases), outline=True) as advance,
            self._trials.preparing(later, lambda: self._seconds_left() > 0),
        ):
            for choice in self._bases:
                self._start(choice)
                advance(1)
        if not self.met:
            self._start(Choice(fallback))
        proposed = sum(map(len, self._pending.values()))
        with progress.track("Trying changes", proposed, at_most=True, outline=True) as advance:
            while any(self._try(*step) for step in self._steps()):
                advance(1)
        if self.met:
            self._hold_final()

    @property
    def met(self) -> list[Trial]:
        """Return the trials that met the gate, the fastest first."""
        return sorted((trial for trial in self.done.values() if trial.outcome == "met"), key=ms_of)

    @property
    def untried(self) -> list[Choice]:
        choices = [*self._bases, *(_changed(leader, change) for leader, change in self._steps())]
        return [choice for choice in choices if choice not in self.done]

    def seconds_needed(self, choice: Choice) -> float:
        """Return the budget that must be left for a build to start. One at a higher level could overrun by an hour."""
        return LEVEL_COST * self.done[Choice(choice.base)].seconds if choice.names("level") else 0

    def keep_fastest(self) -> None:
        if (met := self.met) and (self.kept is None or ms_of(met[0]) * (1 + NOISE) < ms_of(self.kept)):
            self._keep(met[0])

    def _keep(self, trial: Trial) -> None:
        self._trials.keep(trial)
        self.kept = trial

    def _start(self, choice: Choice) -> None:
        if (trial := self._trial(choice, None)) and trial.latency:
            self._leaders[choice.base], self._pending[choice.base] = trial, list(trial.proposals)

    def _steps(self) -> list[tuple[Trial, Change]]:
        """Return the changes still worth a build, the most promising first."""
        best = min(map(ms_of, self.met), default=np.inf)
        steps = []
        for base, leader in self._leaders.items():
            new = [each for each in self._pending[base] if not set(each.names) <= set(leader.choice.names(each.kind))]
            new = [each for each in new if (each.saving if leader.outcome == "met" else each.kind == "float")]
            if ms_of(leader) * np.prod([1 - change.saving for change in new]) <= best * (1 + NOISE):
                steps += [(leader, change) for change in new]
        return sorted(steps, key=lambda step: _priority(*step))

    def _try(self, leader: Trial, change: Change) -> bool:
        if (trial := self._trial(_changed(leader, change), leader)) is None:
            return False
        self._pending[leader.choice.base].remove(change)
        if trial.improved:
            self._leaders[leader.choice.base] = trial
        return True

    def _trial(self, choice: Choice, leader: Trial | None) -> Trial | None:
        if choice in self.done:
            return self.done[choice]

        def in_time() -> bool:
            return not self.met or self._seconds_left() > self.seconds_needed(choice)

        if not in_time() or (trial := self._trials.run(choice, in_time)) is None:
            return None
        if leader and trial.outcome == "met" and leader.outcome != "met":
            trial = replace(trial, improved=True)
        elif leader and trial.outcome == "met" and ms_of(trial) < ms_of(leader) * (1 + CLOSE):
            ours, theirs = self._in_turns([trial, leader], DUEL_ROUNDS)
            trial = replace(_retimed(trial, ours), improved=beats(ours, theirs))
        log.info("%s: %s", choice, f"{ms_of(trial):.4g} ms" if trial.outcome == "met" else trial.reason)
        self.done[choice] = trial
        self._trials.remember(trial)
        self.keep_fastest()
        return trial

    def _hold_final(self) -> None:
        """Time the fastest in turns, and keep the winner. The bases take part, since the gain is told against them."""
        met = self.met
        close = [trial for trial in met if ms_of(trial) <= ms_of(met[0]) * (1 + CLOSE)][:FINALISTS]
        finalists = close + [trial for trial in met if trial not in close and not trial.choice.changes]
        times = dict(zip([each.choice for each in finalists], self._in_turns(finalists, FINAL_ROUNDS), strict=True))
        for choice, own in times.items():
            self.done[choice] = _retimed(self.done[choice], own)
        if (spread := max(max(own) / min(own) - 1 for own in times.values())) > UNSTEADY:
            log.warning(
                "One engine's latency varied by %s between rounds, so something else may be using the GPU, or its "
                "clocks are changing. Small differences are lost in that. Stop other work, and run again with --force.",
                f"{spread:.0%}",
            )
        fastest = min(times.values(), key=statistics.median)
        self.tied = [choice for choice, own in times.items() if not beats(fastest, own)]
        self._keep(min((self.done[choice] for choice in self.tied), key=_among_tied))

    def _in_turns(self, trials: Sequence[Trial], rounds: int) -> list[list[float]]:
        try:
            return in_turns([self._trials.stopwatch(trial.choice) for trial in trials], rounds)
        except TrtkitError as error:  # such as when the GPU cannot hold them all
            log.warning("The engines cannot be timed in turns, so their earlier times count: %s", error)
            return [[ms_of(trial)] for trial in trials]


def _priority(leader: Trial, change: Change) -> tuple[bool, bool, float]:
    """Sort a change for the gate first, and a higher level last, since that would slow every later build."""
    return change.saving > 0, change.kind == "level", ms_of(leader) * (1 - change.saving)


def _changed(leader: Trial, change: Change) -> Choice:
    return Choice(leader.choice.base, (*leader.choice.changes, change))


def _among_tied(trial: Trial) -> tuple[float, float, int, float]:
    """Sort the more accurate first, and then the plainer, since a change may cost memory or build time.

    On few samples, the outputs' error tells accuracy better than a task's metric. Its third digit tells nothing.
    """
    assert trial.accuracy is not None
    drop = max((task.drop or 0 for task in gated_tasks(trial.accuracy.tasks)), default=0)
    return float(f"{trial.accuracy.error:.2g}"), drop, len(trial.choice.changes), ms_of(trial)
