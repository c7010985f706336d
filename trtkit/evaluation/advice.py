"""Warnings about scores that do not mean what they seem to."""

import logging
from collections.abc import Mapping, Sequence

from trtkit.core.scores import Figure, TaskScore

log = logging.getLogger(__name__)

_CAUSES = {
    "classify": "the preprocessing (--preprocess, --mean, --std, --bgr) and the labels' class order",
    "detect": "the preprocessing (--preprocess, --bgr, --no-scale), the labels' class order, and that the outputs "
    "are read as they should be",
}


def warn_about(tasks: Sequence[TaskScore], metrics: Mapping[str, Figure], default_preset: bool) -> None:
    """A float model that is near chance comes first, and then nothing is blamed on precision."""
    for task in tasks:
        if task.metric is None:
            continue
        figure, output = metrics[task.metric], task.outputs[0]
        if task.near_chance:
            subject, score = ("model", figure.value) if figure.reference is None else ("reference", figure.reference)
            log.warning(
                "The %s scores near chance: its %s is %.3g. Before you blame precision, check %s.",
                *(subject, task.metric, score, _CAUSES.get(task.kind, _CAUSES["classify"])),
            )
        elif task.collapsed:
            log.warning("ACCURACY COLLAPSED: '%s' is far from the reference's. `trtkit compare` finds where.", output)
        if figure.value is None:
            cause = "there were no boxes to find" if task.kind == "detect" else "no sample could be judged"
            log.warning("%s has no value: %s.", task.metric, "it gave NaN" if task.judged else cause)
        if task.kind == "classify" and default_preset:
            log.warning(
                "This is a classifier, but the pictures get the default preset, yolo. "
                "Pass --preprocess imagenet, or --preprocess yolo if that is right."
            )
