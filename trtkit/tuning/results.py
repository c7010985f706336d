"""What `tune` returns."""

from dataclasses import dataclass
from pathlib import Path

from trtkit.core.record import Record
from trtkit.core.results import Accuracy
from trtkit.spec.options import Check


@dataclass(frozen=True)
class TunedCandidate:
    """One row of the table. `size` is the engine's, in bytes, and `seconds` what the candidate took to try.

    `verdict` is `winner`, `tied`, `slower`, `missed`, `failed` or `untried`, and `reason` says more.
    """

    name: str
    verdict: str
    reason: str = ""
    precision: str | None = None
    latency_ms: float | None = None
    accuracy: Accuracy | None = None
    size: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class TuneResult:
    """The fastest engine that met the gate, and a row for each of the `candidates`.

    `build(model, plan=result.plan)` makes the `engine` again, and with the `timing_cache` of the same kernels.
    `gate` is the one that was used, and `default_gate` says that trtkit chose it. `stopped` is `finished`, `budget` or
    `interrupted`. Only the command line fills in `command` and `config`. The engine, its record and its plan are None
    in the result of an error, if no candidate met the gate.
    """

    engine: Path | None
    record: Record | None
    plan: Path | None
    timing_cache: Path | None
    gate: Check
    default_gate: bool
    candidates: tuple[TunedCandidate, ...]
    conclusion: str
    stopped: str
    seconds: float
    command: str | None = None
    config: str | None = None


class TuningInterrupted(KeyboardInterrupt):
    """Ctrl-C during the search. `result` has the best engine so far, which is on disk."""

    def __init__(self, result: TuneResult) -> None:
        super().__init__()
        self.result = result
