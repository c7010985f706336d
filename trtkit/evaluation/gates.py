"""Whether a measured accuracy meets the user's gates."""

import math
from collections.abc import Iterator, Mapping, Sequence

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.results import Accuracy, OutputError
from trtkit.core.scores import Figure, TaskScore
from trtkit.evaluation.advice import task_class
from trtkit.evaluation.error import COLLAPSE_ERROR
from trtkit.spec.options import Check

ROUNDING = 1e-12  # one sample in a hundred is a drop of 0.01, whatever the subtraction's rounding makes of it


def missed(accuracy: Accuracy, check: Check) -> str | None:
    """Return how the gates are missed, if they are."""
    if not check.gated:
        return None
    if reason := unfounded(accuracy):
        return reason
    if check.min_agreement is not None and accuracy.agreement is None:
        raise InputError(
            "--min-agreement needs class scores, tokens, or a detector that finds boxes in these samples, "
            "and this model gives none of those. Use --max-error or --max-drop."
        )
    if accuracy.error == math.inf:
        where = f" at {accuracy.collapsed_at}" if accuracy.collapsed_at else ""
        return f"an output has NaN, infinity or a shape that the float model's lacks{where}"
    if check.max_error is not None and accuracy.error > check.max_error:
        return f"the error is {accuracy.error:.4g}, over --max-error {check.max_error:g}"
    if check.min_agreement is not None and (accuracy.agreement or 0) < check.min_agreement:
        judged = [output for output in accuracy.outputs if output.agreement is not None]
        worst = next(output for output in judged if output.agreement == accuracy.agreement)
        subject = f"the agreement of '{worst.name}'" if len(judged) > 1 else "agreement"
        return f"{subject} is {accuracy.agreement:.4g}, under --min-agreement {check.min_agreement:g}"
    if check.max_drop is not None and (reason := missed_drop(accuracy.tasks, accuracy.metrics, check.max_drop)):
        return reason
    return _collapse_beside(accuracy, check)


def where_checked(accuracy: Accuracy) -> str:
    return "on the engine" if accuracy.ran_on == "engine" else "in simulation"


def unfounded(accuracy: Accuracy) -> str | None:
    """Return why the float model's answers are nothing to compare with, if they are not."""
    for output in accuracy.outputs:
        if output.undefined:
            return f"the float model itself gives NaN or infinity in '{output.name}', so that cannot be compared"
    if all(output.compared == 0 for output in accuracy.outputs):
        return "the float model gives no finite value for these samples, so nothing was compared"
    return None


def _held_by_decisions(accuracy: Accuracy, check: Check) -> set[str]:
    """Return the outputs that a gate holds in the terms of their task."""
    held = {each.name for each in accuracy.outputs if check.min_agreement is not None and each.agreement is not None}
    tasks = gated_tasks(accuracy.tasks) if check.max_drop is not None else ()
    held.update(name for task in tasks for name in task.outputs)
    compared = {output.name for output in accuracy.outputs}
    # What goes into NMS or the like is held with what comes of it.
    inner = compared.difference(*(task.outputs for task in accuracy.tasks))
    return held | inner if held - compared else held


def _collapse_beside(accuracy: Accuracy, check: Check) -> str | None:
    """Describe a collapse where the gates' own figures do not look, if there is one."""
    held = _held_by_decisions(accuracy, check)
    if accuracy.collapsed_at and check.max_error is None:
        return f"the error is {accuracy.error:.4g} at {accuracy.collapsed_at}"
    for task in accuracy.tasks:
        # The error of a detector's head is that of its coordinates, and says nothing of its scores.
        if task.collapsed and held.isdisjoint(task.outputs) and (check.max_error is None or task_class(task).has_boxes):
            return f"'{task.outputs[0]}' has collapsed"
    by_error = accuracy.collapsed and not any(task.collapsed or task.kind == "metric" for task in accuracy.tasks)
    if by_error and check.max_error is None and accuracy.error > COLLAPSE_ERROR:
        return f"the error is {accuracy.error:.4g}, which is a collapse unless --task says what the outputs mean"
    dropped = held if check.max_drop is not None else set()
    lost = [output for output in accuracy.outputs if output.lost_channels and output.name not in dropped]
    return f"'{lost[0].name}' has lost {lost[0].lost_channels} of its channels" if lost else None


def loosely_held(accuracy: Accuracy, check: Check) -> list[str]:
    """Return the outputs of which the gates ask only that they do not collapse."""
    held = _held_by_decisions(accuracy, check)
    loose = check.gated and check.max_error is None
    return [output.name for output in accuracy.outputs if loose and output.name not in held]


def undecided(accuracy: Accuracy, check: Check) -> str | None:
    """Return a sentence, if a 95% interval has a gate inside it and no other gate is clearly missed."""
    intervals = list(_drop_intervals(accuracy.tasks, check.max_drop))
    for output in accuracy.outputs:
        if check.max_error is not None and accuracy.samples == 1:
            intervals.append((f"the error of '{output.name}'", 0, math.inf, check.max_error))
        elif check.max_error is not None and output.low is not None and output.high is not None:
            intervals.append((f"the error of '{output.name}'", output.low, output.high, check.max_error))
        if check.min_agreement is not None and output.agreement is not None:
            intervals.append((f"the disagreement of '{output.name}'", *_disagreement(output), 1 - check.min_agreement))
    return _doubt(accuracy.samples, intervals)


def undecided_drop(tasks: Sequence[TaskScore], samples: int, max_drop: float) -> str | None:
    return _doubt(samples, list(_drop_intervals(tasks, max_drop)))


_Interval = tuple[str, float, float, float]  # what it is of, its ends, and the most that the gate allows


def _drop_intervals(tasks: Sequence[TaskScore], max_drop: float | None) -> Iterator[_Interval]:
    for task in gated_tasks(tasks):
        if max_drop is not None and task.drop is not None and math.isfinite(task.drop):
            low, high = (0, math.inf) if task.drop_low is None else (task.drop_low, task.drop_high or 0)
            yield f"the drop of {task.metric}", low, high, max_drop


def _disagreement(output: OutputError) -> tuple[float, float]:
    """Return Wilson's 95% interval for the share of decisions that differ."""
    share, spread = 1 - (output.agreement or 0), 1.96**2 / output.decisions
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max(share + spread / 2 - half, 0) / (1 + spread), (share + spread / 2 + half) / (1 + spread)


def _doubt(samples: int, intervals: Sequence[_Interval]) -> str | None:
    if any(low > limit + ROUNDING for _, low, _, limit in intervals):
        return None
    doubts = [
        f"{name} may be anything" if math.isinf(high) else f"{name} may be from {low:.3g} to {high:.3g}"
        for name, low, high, limit in intervals
        if high > limit + ROUNDING
    ]
    subject = "1 sample is" if samples == 1 else f"{samples:,} samples are"
    return f"{subject} too few to decide the gate: {listing(doubts, 3)}." if doubts else None


def gated_tasks(tasks: Sequence[TaskScore]) -> Sequence[TaskScore]:
    """Return the tasks that `--max-drop` holds: the user's metric, or else those with a known meaning, or all."""
    return [t for t in tasks if t.kind == "metric"] or [t for t in tasks if t.chosen != "unsure"] or tasks


def missed_drop(tasks: Sequence[TaskScore], metrics: Mapping[str, Figure], max_drop: float) -> str | None:
    """Return how `--max-drop` is missed, if it is. A gate that compared nothing has not passed."""
    gated = gated_tasks(tasks)
    for task in gated:
        figure = metrics.get(task.metric or "", Figure(None))
        if task.drop is None or figure.value is None:
            return f"{task.metric} has no value {'' if figure.value is None else 'for the reference '}to compare"
        if task.near_chance:
            return (
                f"the reference's own {task.metric} is near chance, at {figure.reference:.3g}, so it has little to lose"
            )
        if task.drop > max_drop + ROUNDING:
            against = "" if figure.reference is None else f" against {figure.reference:.4g}"
            return (
                f"{task.metric} is {figure.value:.4g}{against}, a drop of {task.drop:.4g}, over --max-drop {max_drop:g}"
            )
    # The error of an output that means nothing known is on another scale than points, but it may not collapse.
    collapsed = [task for task in tasks if task.collapsed and task not in gated and gated[0].kind != "metric"]
    return f"'{collapsed[0].outputs[0]}' has collapsed" if collapsed else None
