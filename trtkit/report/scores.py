"""Tasks and their figures in words."""

from collections.abc import Sequence

from trtkit.core.names import listing
from trtkit.core.scores import Figure, TaskScore
from trtkit.evaluation.gates import describe_deviation, scaled


def describe(task: TaskScore) -> str:
    if task.kind == "metric":
        return f"your own metric, {task.description}"
    return describe_task(task) + ("" if task.metric else ". It is not judged, as there is no --reference")


def describe_task(task: TaskScore) -> str:
    text = f"{task.kind} for {listing(task.outputs)} ({task.description})"
    if task.chosen == "unsure":
        text += ", since trtkit is unsure what it means. Name its task with --task"
    elif task.chosen == "detected":
        text += f", by {task.source}" if task.source else ", detected"
    return text


def describe_held(tasks: Sequence[TaskScore]) -> str | None:
    """Describe the furthest off of the values that no metric speaks for, if there are any."""
    found = [each for task in tasks for each in task.deviations]
    worst = max(found, key=scaled, default=None)
    return describe_deviation(worst) if worst else None


def shown(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if 0.001 <= abs(value) < 1e6 or not value else f"{value:.2e}"


def figure_cells(figure: Figure) -> list[str]:
    if figure.value is None:
        return ["none", shown(figure.reference), "", ""]
    change = "" if figure.reference is None else _signed(figure.value - figure.reference)
    ends = (_signed(end) if change else f"{end:.4f}" for end in (figure.low, figure.high) if end is not None)
    return [shown(figure.value), shown(figure.reference), change, " to ".join(ends)]


def _signed(change: float) -> str:
    return f"{round(change, 4) + 0.0:+.4f}"  # adding zero takes the sign from one that rounds to it
