"""Whether a measured accuracy meets the user's gates."""

from collections.abc import Mapping, Sequence

from trtkit.core.errors import InputError
from trtkit.core.options import Check
from trtkit.core.results import Accuracy
from trtkit.core.scores import Figure, TaskScore


def missed(accuracy: Accuracy, check: Check) -> str | None:
    """How the gates are missed, if they are."""
    if not check.gated:
        return None
    if check.min_agreement is not None and accuracy.agreement is None:
        raise InputError(
            "--min-agreement needs class scores, or a YOLO-style head that finds boxes in these samples, "
            "and this model gives neither. Use --max-error."
        )
    if accuracy.error == float("inf"):
        return "an output has NaN, infinity or a shape that the float model's lacks"
    if check.max_error is not None and accuracy.error > check.max_error:
        return f"the error is {accuracy.error:.4g}, over --max-error {check.max_error:g}"
    if check.min_agreement is not None and (accuracy.agreement or 0) < check.min_agreement:
        return f"agreement is {accuracy.agreement:.4g}, under --min-agreement {check.min_agreement:g}"
    lost = [output for output in accuracy.outputs if output.lost_channels]
    return f"'{lost[0].name}' has lost {lost[0].lost_channels} of its channels" if lost else None


def gated_tasks(tasks: Sequence[TaskScore]) -> Sequence[TaskScore]:
    """Those that `--max-drop` holds: the user's metric alone, or else all whose meaning is known, or else all."""
    return [t for t in tasks if t.kind == "metric"] or [t for t in tasks if t.chosen != "unsure"] or tasks


def missed_drop(tasks: Sequence[TaskScore], metrics: Mapping[str, Figure], max_drop: float) -> str | None:
    """How `--max-drop` is missed, if it is. A gate that compared nothing has not passed."""
    gated = gated_tasks(tasks)
    for task in gated:
        figure = metrics.get(task.metric or "", Figure(None))
        if task.drop is None or figure.value is None:
            return f"{task.metric} has no value {'' if figure.value is None else 'for the reference '}to compare"
        if task.near_chance:
            return (
                f"the reference's own {task.metric} is near chance, at {figure.reference:.3g}, so it has little to lose"
            )
        # One sample in a hundred is a drop of 0.01, whatever the subtraction's rounding makes of it.
        if task.drop > max_drop + 1e-12:
            against = "" if figure.reference is None else f" against {figure.reference:.4g}"
            return (
                f"{task.metric} is {figure.value:.4g}{against}, a drop of {task.drop:.4g}, over --max-drop {max_drop:g}"
            )
    # The error of an output that means nothing known is on another scale than points, but it may not collapse.
    collapsed = [task for task in tasks if task.collapsed and task not in gated and gated[0].kind != "metric"]
    return f"'{collapsed[0].outputs[0]}' has collapsed" if collapsed else None
