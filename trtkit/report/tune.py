"""What `tune` prints."""

from rich.console import Console

from trtkit.core.results import Accuracy
from trtkit.evaluation.gates import gated_tasks, nearest_limit
from trtkit.report.build import show_record
from trtkit.report.text import number, print_line, print_prose, print_rows, size
from trtkit.spec.build import built_with
from trtkit.spec.options import Check, flag
from trtkit.tuning.results import TunedCandidate, TuneResult

VERDICTS = {"missed": "misses the gate", "untried": "not tried"}
_STYLES = {"winner": "bold", "untried": "dim"}


def show_tuning(console: Console, result: TuneResult) -> None:
    if result.engine and result.record:
        print_line(console, f"Built {result.engine} ({size(result.engine.stat().st_size)})", "bold")
        show_record(console, result.record)
        console.print()
    print_prose(console, f"Gate: {gate_of(result)}")
    rows = [([*cells_of(each, result.gate), each.name], _STYLES.get(each.verdict)) for each in result.candidates]
    print_rows(console, (*headings_of(result), "Candidate"), rows)
    for each in result.candidates:
        if each.reason:
            print_prose(console, f"  {each.name}: {each.reason}", "dim")
    if note := note_of(result):
        print_prose(console, note)
    if result.command and result.config:
        console.print()
        print_line(console, "To build it again with no search:")
        print_line(console, f"  {result.command}")
        print_line(console, "Or, in trtkit.toml:")
        for line in result.config.rstrip("\n").split("\n"):
            print_line(console, f"  {line}")
    console.print()
    print_prose(console, result.conclusion, "bold")


def gate_of(result: TuneResult) -> str:
    if not result.gate.gated:
        return "the default for the task" if result.default_gate else "none"
    limits = {name: getattr(result.gate, name) for name in ("max_drop", "min_agreement", "max_error")}
    return " ".join(f"{flag(name)} {limit:g}" for name, limit in limits.items() if limit is not None)


def note_of(result: TuneResult) -> str | None:
    cause = {"budget": "The budget ran out", "interrupted": "The search was interrupted"}.get(result.stopped)
    if cause and result.record and (built_with(result.record).judged_by_code or result.record.key.get("data") is None):
        return f"{cause}. Since your own code has a say, the same command starts afresh."
    return cause and f"{cause}. The same command goes on from here."


def loss_of(accuracy: Accuracy, gate: Check) -> tuple[str, float | None, float]:
    """Return the figure that the gate holds, where less is better: its name, its value and its limit."""
    if gate.by_default:
        nearest = nearest_limit(accuracy, gate)
        return "Loss / limit", nearest.value / nearest.most if nearest else None, 1
    if gate.max_drop is not None:
        tasks = [task for task in gated_tasks(accuracy.tasks) if task.drop is not None]
        worst = max(tasks, key=lambda task: task.drop or 0, default=None)
        name = f"Drop of {tasks[0].metric}" if len(tasks) == 1 else "Drop"
        return name, worst.drop if worst else None, gate.max_drop
    if gate.min_agreement is not None:
        return "Disagreement", None if accuracy.agreement is None else 1 - accuracy.agreement, 1 - gate.min_agreement
    return "Error", accuracy.error, gate.max_error or 0


def loss_name(result: TuneResult) -> str:
    return next((loss_of(each.accuracy, result.gate)[0] for each in result.candidates if each.accuracy), "Loss")


def _shows_loss(gate: Check) -> bool:
    return gate.by_default or gate.max_drop is not None or gate.min_agreement is not None


def headings_of(result: TuneResult) -> list[str]:
    return ["Latency, ms", *[loss_name(result)] * _shows_loss(result.gate), "Error", "Size", "Build, s", "Verdict"]


def cells_of(row: TunedCandidate, gate: Check) -> list[str]:
    accuracy = row.accuracy
    return [
        number(row.latency_ms, "#.4g"),
        *[number(loss_of(accuracy, gate)[1] if accuracy else None, ".4f")] * _shows_loss(gate),
        number(accuracy.error if accuracy else None, ".3g"),
        size(row.size) if row.size else "",
        number(row.seconds if row.size else None, ".0f"),
        VERDICTS.get(row.verdict, row.verdict),
    ]
