"""What `evaluate` measured, for the terminal."""

from rich.console import Console

from trtkit.core.names import listing
from trtkit.core.scores import Figure, TaskScore
from trtkit.evaluation.gates import gated_tasks, missed_drop
from trtkit.evaluation.results import Evaluation, SampleLoss
from trtkit.report.text import print_line, print_rows

SHOWN = 5  # of each task's classes and samples; the JSON and the page have more
FIGURE_HEADINGS = ("Value", "Reference", "Change", "95% interval")
_RAN_ON = {"simulation": "simulated on the CPU", "engine": "run on the GPU"}


def show_evaluation(console: Console, result: Evaluation) -> None:
    for label, value in facts_of(result).items():
        print_line(console, f"{label}: {value}")
    for task in result.tasks:
        print_line(console, f"Task: {describe(task)}")
    console.print()
    main = [task.metric for task in result.tasks]
    rows = [([*figure_cells(each), name], "bold" if name in main else None) for name, each in result.metrics.items()]
    _print_table(console, (*FIGURE_HEADINGS, "Metric"), rows)
    for metric in main:
        if classes := [each for each in result.worst_classes if each.metric == metric][:SHOWN]:
            console.print()
            print_line(console, f"The classes {ranking(result)}, by {metric}")
            cells = ([shown(each.value), shown(each.reference), str(each.count), each.name] for each in classes)
            _print_table(console, ("Value", "Reference", "Count", "Class"), [(row, None) for row in cells])
        if samples := [each for each in result.worst_samples if each.metric == metric][:SHOWN]:
            console.print()
            print_line(console, f"The samples {ranking(result)}, by {metric}")
            cells = ([shown(each.value), shown(each.reference), _with_answers(each)] for each in samples)
            _print_table(console, ("Value", "Reference", "Sample"), [(row, None) for row in cells])
    if result.max_drop is not None and not missed_drop(result.tasks, result.metrics, result.max_drop):
        console.print()
        print_line(console, gate_verdict(result), "bold")


def _print_table(console: Console, headings: tuple[str, ...], rows: list[tuple[list[str], str | None]]) -> None:
    """Without the columns that are empty, as those about a reference may be."""
    used = [column for column in range(len(headings)) if any(cells[column] for cells, _ in rows)]
    print_rows(console, [headings[i] for i in used], (([cells[i] for i in used], style) for cells, style in rows))


def _with_answers(sample: SampleLoss) -> str:
    answers = "; ".join(f"{side}: {text}" for side, text in sample.answers.items())
    return f"{sample.name}  ({answers})" if answers else sample.name


def facts_of(result: Evaluation) -> dict[str, str]:
    facts = {
        "Model": f"{result.model}, {_RAN_ON[result.ran_on]}",
        "Reference": result.reference_ran_on and f"{result.reference}, {_RAN_ON[result.reference_ran_on]}",
        "Data": result.data,
        "Labels": result.labels,
        "Padding": result.mask and f"left out where {result.mask} is 0",
    }
    return {label: value for label, value in facts.items() if value}


def describe(task: TaskScore) -> str:
    if task.kind == "metric":
        return f"your own metric, {task.description}"
    text = f"{task.kind} for {listing(task.outputs)} ({task.description})"
    if task.chosen == "unsure":
        text += ", since trtkit is unsure what it means. Name its task with --task"
    elif task.chosen == "detected":
        text += ", detected"
    return text if task.metric else f"{text}. It is not judged, as there is no --reference"


def ranking(result: Evaluation) -> str:
    return "that lost most" if result.reference else "that scored worst"


def shown(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if 0.001 <= abs(value) < 1e6 or not value else f"{value:.2e}"


def figure_cells(figure: Figure) -> list[str]:
    if figure.value is None:
        return ["none", shown(figure.reference), "", ""]
    change, form = ("", ".4f") if figure.reference is None else (f"{figure.value - figure.reference:+.4f}", "+.4f")
    interval = "" if figure.low is None else f"{figure.low:{form}} to {figure.high:{form}}"
    return [shown(figure.value), shown(figure.reference), change, interval]


def gate_verdict(result: Evaluation) -> str:
    assert result.max_drop is not None
    if reason := missed_drop(result.tasks, result.metrics, result.max_drop):
        return f"The gate is missed: {reason}."
    names = listing(str(task.metric) for task in gated_tasks(result.tasks))
    return f"The gate is met: {names} lost no more than --max-drop {result.max_drop:g}."
