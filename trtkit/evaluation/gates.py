"""Whether a measured accuracy meets the user's gates, or else the default one."""

import math
from collections.abc import Iterator, Mapping, Sequence

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.results import Accuracy, Limit, OutputError
from trtkit.core.scores import MOST_FLIPS, Deviation, Figure, TaskScore
from trtkit.evaluation.advice import task_class
from trtkit.evaluation.limits import ONE_POINT, Scaled, default_limits, leniency
from trtkit.spec.options import Check

ROUNDING = 1e-12  # one sample in a hundred is a drop of 0.01, whatever the subtraction's rounding makes of it

# The deviation that a gate of one point allows. It grows with the root of the gate, as an error does with its variance.
# INT8 gave 0.08 for MiniLM, 0.09 for ResNet-18 and up to 0.07 for YOLOv8n's keypoints and mask weights. It gave 0.27
# for FastestDet and 0.37 for EfficientNet-B0, which changed 3 answers in 100. Half the size gives 0.5 or more.
POINT_DEVIATION = 0.2
SLICE_EXCESS = 2  # times that, for one slice
LEAST_DROP = 0.0025  # a gate of no changed decision is still no gate of no rounding
# Under the default gate, scores that only look like classes have the deviation of this drop, which is 0.35. Most of a
# classifier's logits hardly vary, as EfficientNet-B0's above.
GUESSED_CLASSES = 0.03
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
    if not (check.gated or check.gate):
        return None
    # The default gate goes by the values that the float model does define.
    if (reason := unfounded(accuracy)) and (check.gated or nothing_compared(accuracy)):
        return reason
    if check.min_agreement is not None and accuracy.agreement is None:
        raise InputError(
            "--min-agreement needs class scores, tokens, or a detector that finds boxes in these samples, "
            "and this model gives none of those. Use --max-error or --max-drop."
        )
    if accuracy.error == math.inf:
        where = f" at {accuracy.collapsed_at}" if accuracy.collapsed_at else ""
        return f"an output has NaN, infinity or a shape that the float model's lacks{where}"
    if check.by_default:
        worst, _ = max(_limits(accuracy, check), key=_excess, default=(Limit("", 0, 1), 1))
        over = f"{worst.name} is {worst.value:.3g}, over the default limit of {worst.most:.3g}"
        return describe_collapse(accuracy) or (None if worst.value <= worst.most + ROUNDING else over)
    if check.max_error is not None and accuracy.error > check.max_error:
        return f"the error is {accuracy.error:.4g}, over --max-error {check.max_error:g}"
    if check.min_agreement is not None and (accuracy.agreement or 0) < check.min_agreement:
        judged = [output for output in accuracy.outputs if output.agreement is not None]
        least = next(output for output in judged if output.agreement == accuracy.agreement)
        subject = f"the agreement of '{least.name}'" if len(judged) > 1 else "agreement"
        return f"{subject} is {accuracy.agreement:.4g}, under --min-agreement {check.min_agreement:g}"
    if check.max_drop is not None and (reason := missed_drop(accuracy.tasks, accuracy.metrics, check.max_drop)):
        return reason
    return describe_collapse(accuracy) or missed_deviation(accuracy, check) or _without_agreement(accuracy, check)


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
    drops = ((task, _drop_for(task, each, check)) for each in accuracy.each for task in each.tasks)
    return next(filter(None, (_deviates([task], drop) for task, drop in drops if drop is not None)), None)


def _drop_for(task: TaskScore, accuracy: Accuracy, check: Check) -> float | None:
    """Return the drop that decides how far a task's values may deviate, if the gate has one."""
    if check.by_default:
        of_classes = max(GUESSED_CLASSES, MOST_FLIPS * leniency(accuracy))
        return of_classes if task_class(task).picks_a_class else ONE_POINT
    drops = [check.max_drop, None if check.min_agreement is None else 1 - check.min_agreement]
    return min((drop for drop in drops if drop is not None), default=None)


def _limits(accuracy: Accuracy, check: Check) -> Iterator[Scaled]:
    """Yield the gate's figures with their limits."""
    if check.by_default:
        yield from default_limits(accuracy)
    if check.max_error is not None:
        yield Limit("the error", accuracy.error, check.max_error), 2
    if check.min_agreement is not None and accuracy.agreement is not None:
        yield Limit("the disagreement", 1 - accuracy.agreement, 1 - check.min_agreement), 2
    for task in gated_tasks(accuracy.tasks) if check.max_drop is not None else ():
        for name, drop in {str(task.metric): task.drop or 0.0, **task.other_drops}.items():
            yield Limit(f"the drop of {name}", drop, check.max_drop or 0.0), 2 if task_class(task).held_whole else 1
    for task in accuracy.tasks:
        for each in task.deviations if (allowed := _drop_for(task, accuracy, check)) is not None else ():
            yield Limit(f"the deviation of '{each.output}'", scaled(each), deviation_limit(allowed or 0)), 2


def _excess(figure: Scaled) -> float:
    limit, power = figure
    return math.inf if math.isnan(limit.value) else min(max(limit.value, 0) / (limit.most + ROUNDING), 1e100) ** power


def nearest_limit(accuracy: Accuracy, check: Check) -> Limit | None:
    """Return the figure that has the least room to spare, or is furthest over its limit."""
    figures = [figure for each in accuracy.each for figure in _limits(each, check)]
    return max(figures, key=_excess)[0] if figures and not nothing_compared(accuracy) else None


def excess(accuracy: Accuracy, check: Check) -> float:
    """Return the worst figure over its limit, on a scale that adds up over layers. It is over 1 if the gate is missed.

    It is infinite if no figure says by how much, or if the samples lack the boxes that `--min-agreement` counts.
    """
    if check.min_agreement is not None and accuracy.agreement is None:
        return math.inf
    worst = max((_excess(figure) for each in accuracy.each for figure in _limits(each, check)), default=0.0)
    return (worst if worst > 1 else math.inf) if missed(accuracy, check) else min(worst, 1)


def where_checked(accuracy: Accuracy) -> str:
    return "on the engine" if accuracy.ran_on == "engine" else "in simulation"


def unfounded(accuracy: Accuracy) -> str | None:
    """Return why the float model's answers are nothing to compare with, if they are not."""
    for output in accuracy.outputs:
        if output.undefined:
            return f"the float model itself gives NaN or infinity in '{output.name}', so that cannot be compared"
    if nothing_compared(accuracy):
        return "the float model gives no finite value for these samples, so nothing was compared"
    return None


def nothing_compared(accuracy: Accuracy) -> bool:
    return all(output.compared == 0 for output in accuracy.outputs)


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


def describe_collapse(accuracy: Accuracy) -> str | None:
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
    if not check.gated or accuracy.collapsed or missed_deviation(accuracy, check):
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
    if _collapsed_task(tasks) or _deviates(tasks, max_drop):
        return None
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
