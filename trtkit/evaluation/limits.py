"""The default gate's figures with their limits: about one point of each task's metric, or a cosine of 0.99."""

import math
from collections.abc import Iterator

from trtkit.core.results import Accuracy, Limit
from trtkit.core.scores import FLIPS, SCORE_ERROR, TaskScore
from trtkit.evaluation.advice import task_class
from trtkit.evaluation.error import DEFAULT_ERROR

ONE_POINT = 0.01
# A figure from N samples must be under its limit by its scatter over the root of N, which is about a standard error.
# The expected share of changed answers scatters by 1.2 for ResNet-18 and EfficientNet-B0. An error is steadier.
STAND_IN_SCATTER, ERROR_SCATTER = 1.0, 0.5
CHANGING = 0.03  # of the answers, in a model that meets the gate. Chance decides how many of those turn wrong
# On synthetic pictures a classifier's scores move further than on photographs, and further still under another
# convention. ResNet-50 in INT8, with a KL divergence of 0.003 on photographs, has an expected share of changed
# answers of 0.047 under its own and 0.12 under another. For ResNet-18 and DistilBERT the figure is about the real one.
UNSURE, UNSURE_UNDER_SEVERAL = 3, 6
# There the error of a detector's log scores is 0.13 for YOLOX-nano and 0.21 for YOLOv8n, whose boxes on photographs
# change by 0.036 and 0.028. It is 0.33 for a YOLOX-nano that changes them by 0.076, whose outputs' error is then 0.22.
MOST_SCORE_ERROR, MOST_HEAD_ERROR = 0.3, 0.2

Scaled = tuple[Limit, int]
"""A limit, and the power of its figure that adds up over the layers."""


def default_limits(accuracy: Accuracy) -> Iterator[Scaled]:
    """Yield what the default gate holds, besides the deviations. An output with no figure is held by its error."""
    held: set[str] = set()
    for task in accuracy.tasks:
        prefix = f"in '{task.outputs[0]}', " if sum(each.kind != "metric" for each in accuracy.tasks) > 1 else ""
        for limit, power in _against_reference(task, accuracy):
            held.update(task.outputs)
            yield Limit(prefix + limit.name, limit.value, limit.most), power
        yield from _against_labels(task, accuracy)
    named = {name for task in accuracy.tasks if task.kind != "metric" for name in task.outputs}
    # What goes into a final NMS is judged by the boxes that come of it.
    inner_held = any(task.stand_ins for task in accuracy.tasks)
    for output in accuracy.outputs:
        if output.name not in held and (output.name in named or not inner_held):
            yield Limit(f"the error of '{output.name}'", output.error, DEFAULT_ERROR), 2


def leniency(accuracy: Accuracy) -> float:
    """Return how many times the usual share of changed answers these samples may show."""
    return 1 if not accuracy.synthetic else UNSURE_UNDER_SEVERAL if accuracy.convention else UNSURE


def _against_reference(task: TaskScore, accuracy: Accuracy) -> Iterator[Scaled]:
    kind, root = task_class(task), math.sqrt(accuracy.samples)
    for name, value in task.stand_ins.items():
        most = MOST_SCORE_ERROR if name == SCORE_ERROR else kind.default_drop
        most *= leniency(accuracy) if name == FLIPS else 1
        yield Limit(name, value, most / (1 + STAND_IN_SCATTER / root)), 2 if name in (SCORE_ERROR, FLIPS) else 1
    for output in accuracy.outputs if SCORE_ERROR in task.stand_ins else ():  # which says nothing of the coordinates
        if output.name in task.outputs:
            yield Limit(f"the error of '{output.name}'", output.error, MOST_HEAD_ERROR), 2
    for name, (drop, decisions) in task.unlabelled_drops.items():
        if decisions:  # a count passes unless it is too high to be bad luck
            yield Limit(f"the drop of {name}", drop, kind.default_drop + math.sqrt(kind.default_drop / decisions)), 2
        else:
            title = {"cosine": "1 - cosine", "psnr": "the error over the full scale"}.get(name, "the error")
            power = 1 if name == "cosine" else 2
            yield Limit(title, drop, kind.default_drop / (1 + ERROR_SCATTER / root) ** (1 / power)), power


def _against_labels(task: TaskScore, accuracy: Accuracy) -> Iterator[Scaled]:
    """Yield the drop of a labelled metric or the user's own. It fails only by more than two standard errors."""
    if (task.labelled or task.kind == "metric") and task.drop is not None and not task.near_chance:
        unit = max(abs(accuracy.metrics[task.metric or ""].reference or 0), 1)
        most = unit * (ONE_POINT + 2 * math.sqrt(CHANGING / max(task.judged, 1)))
        yield Limit(f"the drop of {task.metric}", task.drop, most), 1
