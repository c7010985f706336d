"""Whether a measured accuracy meets the user's gates."""

import math
from collections.abc import Iterator, Mapping, Sequence

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.results import Accuracy, OutputError
from trtkit.core.scores import Deviation, Figure, TaskScore
from trtkit.evaluation.advice import task_class
from trtkit.spec.options import Check

ROUNDING = 1e-12  # one sample in a hundred is a drop of 0.01, whatever the subtraction's rounding makes of it

# The deviation that a gate of one point allows. It grows with the root of the gate, as an error does with its variance.
# INT8 gave 0.08 for MiniLM, 0.09 for ResNet-18 and up to 0.07 for YOLOv8n's keypoints and mask weights. It gave 0.27
# for FastestDet and 0.37 for EfficientNet-B0, which changed 3 answers in 100. Half the size gives 0.5 or more.
POINT_DEVIATION = 0.2
SLICE_EXCESS = 2  # times that, for one slice
LEAST_DROP = 0.0025  # a gate of no changed decision is still no gate of no rounding
MOST_DEVIATION = 0.9  # for any gate of decisions, since one answer for every input has about 1


def missed(accuracy: Accuracy, check: Check) -> str | None:
    """Return how the gates are missed, if they are under any convention of preprocessing."""
    for each in accuracy.each:
        if reason := _missed_alone(each, check):
            return under(each.convention, reason)
    return None


def under(convention: str | None, reason: str) -> str:
    return f"under {convention}, {reason}" if convention else reason


def _missed_alone(accuracy: Accuracy, check: Check) -> str | None:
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
    return _collapse(accuracy) or missed_deviation(accuracy, check) or _without_agreement(accuracy, check)


def _without_agreement(accuracy: Accuracy, check: Check) -> str | None:
    """Describe an output that misses `--min-agreement` by its task's metric, where it has no agreement of its own."""
    if check.min_agreement is None or check.max_drop is not None:
        return None
    agreeing, most = {each.name for each in accuracy.outputs if each.agreement is not None}, 1 - check.min_agreement
    for task in (each for each in accuracy.tasks if each.certain and each.kind != "metric"):
        held = task_class(task).has_boxes or task_class(task).held_whole or agreeing.intersection(task.outputs)
        if not held and (task.drop or 0) > max(most, LEAST_DROP) + ROUNDING:
            return f"{task.metric} has dropped by {task.drop:.4g}, and --min-agreement allows {most:.4g}"
    return None


def missed_deviation(accuracy: Accuracy, check: Check) -> str | None:
    """Return how the values that no metric speaks for miss the gates, if they do. `--max-error` has its own limit."""
    drops = [check.max_drop, None if check.min_agreement is None else 1 - check.min_agreement]
    given = [drop for drop in drops if drop is not None]
    return _deviates([task for each in accuracy.each for task in each.tasks], min(given)) if given else None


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


def scaled(deviation: Deviation) -> float:
    """Return the whole's deviation or, if that is nearer its limit, the worst slice's on the same scale."""
    return max(deviation.value, deviation.worst / SLICE_EXCESS)


def describe_deviation(deviation: Deviation) -> str:
    text = f"the error of '{deviation.output}' is {deviation.value:.3g} times its variation between samples"
    return text + (f", and {deviation.worst:.3g} times in the slice {deviation.worst_at}" if deviation.worst_at else "")


def deviation_limit(drop: float) -> float:
    """Return the deviation that a gate of this drop allows the values which no metric speaks for."""
    return min(POINT_DEVIATION * math.sqrt(max(drop, LEAST_DROP) / 0.01), MOST_DEVIATION)


def _deviates(tasks: Sequence[TaskScore], drop: float) -> str | None:
    """Describe values that no metric speaks for and that are further off than a gate of this drop allows, if any."""
    whole = deviation_limit(drop)
    one_slice = min(SLICE_EXCESS * whole, MOST_DEVIATION)
    for task, each in ((score, found) for score in tasks for found in score.deviations):
        if each.value > whole or each.worst > one_slice:
            limit = f"{whole:.2g}" if each.value > whole else f"{one_slice:.2g} in a slice"
            kind = task_class(task)
            named = task.chosen != "detected" or task.source or (task.labelled and task.certain)
            guess = not (named or kind.has_boxes or kind.held_whole)
            excuse = f", unless --task {task.kind} confirms that guess" if guess else " where no metric speaks"
            return f"{describe_deviation(each)}; the gate allows {limit}{excuse}"
    return None


def _collapsed_task(tasks: Sequence[TaskScore]) -> str | None:
    for each in (each for task in tasks for each in task.deviations if each.collapsed):
        if math.isinf(each.value):
            return f"'{each.output}' has NaN, infinity, or a shape or values that the reference's lacks"
        return f"{describe_deviation(each)}, which is a collapse"
    return next((f"'{task.outputs[0]}' has collapsed" for task in tasks if task.collapsed), None)


def _collapse(accuracy: Accuracy) -> str | None:
    """Describe the collapse, if there is one. It passes no gate."""
    if not accuracy.collapsed:
        return None
    if accuracy.collapsed_at:
        return f"the error is {accuracy.error:.4g} at {accuracy.collapsed_at}"
    if lost := next((output for output in accuracy.outputs if output.lost_channels), None):
        return f"'{lost.name}' has lost {lost.lost_channels} of its channels"
    signs = f"the error is {accuracy.error:.4g}"
    signs += "" if accuracy.agreement is None else f" and the agreement {accuracy.agreement:.3g}"
    return _collapsed_task(accuracy.tasks) or f"{signs}, which is a collapse unless --task says what the outputs mean"


def undecided(accuracy: Accuracy, check: Check) -> str | None:
    """Return a sentence, if a 95% interval has a gate inside it and no other gate is clearly missed."""
    if accuracy.collapsed or missed_deviation(accuracy, check):
        return None
    accuracy = next((each for each in accuracy.others if _missed_alone(each, check)), accuracy)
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
    return (
        None
        if _collapsed_task(tasks) or _deviates(tasks, max_drop)
        else _doubt(samples, list(_drop_intervals(tasks, max_drop)))
    )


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
    for task in gated_tasks(tasks):
        figure = metrics.get(task.metric or "", Figure(None))
        if task.drop is None or figure.value is None:
            cause = ", as there are no boxes to find in these samples" if task_class(task).has_boxes else ""
            return f"{task.metric} has no value {'' if figure.value is None else 'for the reference '}to compare{cause}"
        if task.near_chance:
            return (
                f"the reference's own {task.metric} is near chance, at {figure.reference:.3g}, so it has little to lose"
            )
        for name, drop in {str(task.metric): task.drop, **task.other_drops}.items():
            if drop > max_drop + ROUNDING:
                value, reference = metrics[name].value, metrics[name].reference
                against = "" if reference is None else f" against {reference:.4g}"
                return f"{name} is {value:.4g}{against}, a drop of {drop:.4g}, over --max-drop {max_drop:g}"
    return _collapsed_task(tasks) or _deviates(tasks, max_drop)
