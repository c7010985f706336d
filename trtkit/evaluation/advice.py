"""Warnings about scores that do not mean what they seem to."""

import logging
from collections.abc import Mapping, Sequence

from trtkit.core.scores import Figure, TaskScore

log = logging.getLogger(__name__)


def warn_of_chance(tasks: Sequence[TaskScore], metrics: Mapping[str, Figure]) -> bool:
    """Whether the float model is near chance, and so nothing should be blamed on precision."""
    for task in tasks:
        if task.near_chance and task.metric:
            from trtkit.evaluation.tasks import TASKS  # too slow to import for each reuse of an engine

            figure = metrics[task.metric]
            subject, score = ("model", figure.value) if figure.reference is None else ("reference", figure.reference)
            log.warning(
                "The %s scores near chance: its %s is %.3g. Before you blame precision, check %s.",
                *(subject, task.metric, score, TASKS[task.kind].chance_causes),
            )
    return any(task.near_chance for task in tasks)


def warn_about(tasks: Sequence[TaskScore], metrics: Mapping[str, Figure], default_preset: bool) -> None:
    warn_of_chance(tasks, metrics)
    for task in tasks:
        if task.metric is None:
            continue
        figure, output = metrics[task.metric], task.outputs[0]
        if task.collapsed and not task.near_chance:
            log.warning("ACCURACY COLLAPSED: '%s' is far from the reference's. `trtkit compare` finds where.", output)
        if figure.value is None:
            cause = "there were no boxes to find" if task.kind == "detect" else "no sample could be judged"
            log.warning("%s has no value: %s.", task.metric, "it gave NaN" if task.judged else cause)
        if task.kind == "classify" and default_preset:
            log.warning(
                "This is a classifier, but the pictures get the default preset, yolo. "
                "Pass --preprocess imagenet, or --preprocess yolo if that is right."
            )
