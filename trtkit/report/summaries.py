"""Builds and evaluations as Markdown, for a CI job's summary."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from trtkit.core.errors import GateError
from trtkit.report.markdown import escaped, table

if TYPE_CHECKING:
    from trtkit.builder import BuildResult
    from trtkit.evaluation.results import Evaluation


def builds_markdown(results: Mapping[str, "BuildResult"], missed: GateError | None = None) -> str:
    from trtkit.report.build import headline, record_rows

    blocks = []
    for name, result in results.items():
        blocks += [f"## {escaped(name)}", escaped(headline(result)), table(("", "Engine"), record_rows(result.record))]
    if missed:
        blocks += ["## A gate was missed", escaped(str(missed).replace("\n", " "))]
    return "\n\n".join(blocks) + "\n"


def evaluation_markdown(result: "Evaluation") -> str:
    from trtkit.report.evaluate import FIGURE_HEADINGS, facts_of, gate_verdict
    from trtkit.report.scores import describe, figure_cells

    facts = [*facts_of(result).items(), *(("Task", describe(task)) for task in result.tasks)]
    rows = ([name, *figure_cells(figure)] for name, figure in result.metrics.items())
    blocks = [
        f"## Accuracy of {escaped(str(result.model))}",
        *([] if result.max_drop is None else [f"**{escaped(gate_verdict(result))}**"]),
        "\n".join(f"- {label}: {escaped(text)}" for label, text in facts),
        table(("Metric", *FIGURE_HEADINGS), rows, FIGURE_HEADINGS),
    ]
    return "\n\n".join(blocks) + "\n"
