"""Warnings about scores that do not mean what they seem to."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trtkit.core.scores import Figure, TaskScore

if TYPE_CHECKING:
    from trtkit.evaluation.task import Task

log = logging.getLogger(__name__)


def task_class(score: TaskScore) -> "type[Task]":
    """Return the class of a score's task. The tasks are too slow to import for each reuse of an engine."""
    from trtkit.evaluation.tasks import TASKS
    from trtkit.evaluation.user_metric import UserTask

    return TASKS.get(score.kind, UserTask)


def warn_of_chance(tasks: Sequence[TaskScore], metrics: Mapping[str, Figure]) -> bool:
    """Warn if the float model scores near chance, and return whether it does. Precision is then not to blame."""
    for task in tasks:
        if task.near_chance and task.metric:
            figure = metrics[task.metric]
            subject, score = ("model", figure.value) if figure.reference is None else ("reference", figure.reference)
            log.warning(
                "The %s scores near chance: its %s is %.3g. Before you blame precision, check %s.",
                *(subject, task.metric, score, task_class(task).chance_causes),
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
            cause = "there were no boxes to find" if task_class(task).has_boxes else "no sample could be judged"
            log.warning("%s has no value: %s.", task.metric, "it gave NaN" if task.judged else cause)
        if task.kind == "classify" and default_preset:
            log.warning(
                "This is a classifier, but the pictures get the default preset, yolo. "
                "Pass --preprocess imagenet, or --preprocess yolo if that is right."
            )
