"""A search as the rows of a table, and in one sentence."""

import math
from collections.abc import Sequence

from trtkit.search.fastest import Choice, Search, Trial, ms_of
from trtkit.tuning.results import TunedCandidate


def rows_of(search: Search) -> tuple[TunedCandidate, ...]:
    """Return a row for each candidate, in the order in which they were tried."""
    tried = (_row(search, each) for each in search.done.values())
    return (*tried, *(_untried_row(search, choice) for choice in search.untried))


def _untried_row(search: Search, choice: Choice) -> TunedCandidate:
    minutes = math.ceil(search.seconds_needed(choice) / 60)
    reason = f"its build is slow, so it starts only with {minutes} min of --budget left" if minutes else ""
    return TunedCandidate(str(choice), "untried", reason)


def _row(search: Search, trial: Trial) -> TunedCandidate:
    ms = trial.latency.median_ms if trial.latency else None
    verdict, reason = _verdict(search, trial)
    return TunedCandidate(
        str(trial.choice), verdict, reason, trial.precision, ms, trial.accuracy, trial.size, trial.seconds
    )


def _verdict(search: Search, trial: Trial) -> tuple[str, str]:
    if trial.outcome != "met":
        return "slower" if trial.outcome == "unpromising" else trial.outcome, trial.reason
    if search.kept and trial.choice == search.kept.choice:
        return "winner", ""
    # Only the finalists are timed closely enough to tell a small lead from the noise.
    if trial.choice in search.tied or (search.kept and ms_of(trial) <= ms_of(search.kept)):
        return "tied", "within the noise of the winner" + (", and no more accurate" * (trial.choice in search.tied))
    return "slower", ""


def conclusion_of(search: Search, bases: Sequence[str]) -> str:
    """Sum the search up. The first of the `bases` is the half precision that the others are compared with."""
    if (winner := search.kept) is None:
        return "No candidate meets the gate; no engine is written."
    half, own = bases[0].upper(), winner.choice.base
    findings = [_finding(search, base, winner) for base in (bases if own not in bases else bases[1:]) if base != own]
    if own in bases[1:] or winner.choice.changes:
        plain = search.done.get(Choice(bases[0]))
        subject = f"{'tuned ' * bool(winner.choice.changes)}{own.upper()}"
        if plain and plain.outcome == "met":
            findings.append(f"{subject} takes {ms_of(winner) / ms_of(plain):.2f} of the time of plain {half}")
        elif own in bases[1:]:
            findings.append(_finding(search, bases[0], winner))
    sentence = f"{', and '.join(findings)} here; the" if findings else "the"
    engine = ", ".join([winner.precision or "", *(change.title for change in winner.choice.changes)])
    return f"{sentence[0].upper()}{sentence[1:]} engine is {engine}."


def _finding(search: Search, base: str, winner: Trial) -> str:
    name, rival, first = base.upper(), winner.choice.base.upper(), search.done.get(Choice(base))
    if first is None:
        return f"{name} is not yet tried"
    if not any(trial.choice.base == base for trial in search.met):
        return {"missed": f"{name} misses the gate", "failed": f"{name} fails"}.get(
            first.outcome, f"{name} has nothing to quantize"
        )
    if any(_verdict(search, trial)[0] == "tied" for trial in search.met if trial.choice.base == base):
        return f"{name} is no faster than {rival} beyond the noise"
    return f"{name} is slower than {rival}"
