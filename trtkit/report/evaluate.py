"""What `evaluate` measured, for the terminal and as Markdown."""

from rich.console import Console

from trtkit.core.names import listing
from trtkit.evaluation.gates import gated_tasks
from trtkit.evaluation.results import Evaluation, SampleLoss
from trtkit.report.markdown import escaped, table
from trtkit.report.scores import describe, describe_held, figure_cells, shown
from trtkit.report.text import print_line, print_prose, print_rows, print_wrapped

SHOWN = 5  # of each task's classes and samples; the JSON and the page have more
FIGURE_HEADINGS = ("Value", "Reference", "Change", "95% interval")
_RAN_ON = {"simulation": "simulated on the CPU", "engine": "run on the GPU"}


def show_evaluation(console: Console, result: Evaluation) -> None:
    for label, value in facts_of(result).items():
        print_wrapped(console, f"{label}: ", value.split(" "))
    for task in result.tasks:
        print_wrapped(console, "Task: ", describe(task).split(" "))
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
    if result.max_drop is not None and not result.missed:
        console.print()
        print_prose(console, gate_verdict(result), "bold")


def evaluation_markdown(result: Evaluation) -> str:
    """Return the evaluation as Markdown, for a CI job's summary."""
    facts = [*facts_of(result).items(), *(("Task", describe(task)) for task in result.tasks)]
    rows = ([name, *figure_cells(figure)] for name, figure in result.metrics.items())
    blocks = [
        f"## Accuracy of {escaped(str(result.model))}",
        *([] if result.max_drop is None else [f"**{escaped(gate_verdict(result))}**"]),
        "\n".join(f"- {label}: {escaped(text)}" for label, text in facts),
        table(("Metric", *FIGURE_HEADINGS), rows, FIGURE_HEADINGS),
    ]
    return "\n\n".join(blocks) + "\n"


def _print_table(console: Console, headings: tuple[str, ...], rows: list[tuple[list[str], str | None]]) -> None:
    """Print a table without its empty columns, which those about a reference may be."""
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
        "Deviation": describe_held(result.tasks),
    }
    return {label: value for label, value in facts.items() if value}


def ranking(result: Evaluation) -> str:
    return "that lost most" if result.reference else "that scored worst"


def gate_verdict(result: Evaluation) -> str:
    assert result.max_drop is not None
    if result.missed:
        return f"The gate is missed: {result.missed}."
    names = listing(
        dict.fromkeys(str(name) for task in gated_tasks(result.tasks) for name in (task.metric, *task.other_drops))
    )
    return f"The gate is met: {names} lost no more than --max-drop {result.max_drop:g}."
