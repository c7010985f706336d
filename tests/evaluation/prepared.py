"""The evaluator on outputs that are given, with no model."""

import math

from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import Batch
from trtkit.evaluation.evaluator import Evaluator, Reference
from trtkit.evaluation.recognition import find_tasks, seen_outputs
from trtkit.evaluation.task_set import TaskSet
from trtkit.execution.runner import Runner


class Prepared(Runner):
    """Gives these outputs, one after another."""

    def __init__(self, answers):
        self._answers = iter(answers)

    def run(self, feed):
        return next(self._answers)


def evaluator(feed, answers, shapes=None, mask=None, with_tasks=False, kinds=None, **options):
    """Each of the reference's `answers` is to one batch, and every batch is `feed`."""
    rows = len(next(iter(feed.values())))
    inputs = [TensorSpec(name, array.dtype.name, (-1, *array.shape[1:])) for name, array in feed.items()]
    batches = [Batch(feed, rows, [""] * rows, range(rows))] * len(answers)
    reference = Reference(Prepared(answers), lambda: batches, rows * len(answers), inputs, mask).holding(math.inf)
    shapes = shapes or {name: (-1, *array.shape[1:]) for name, array in answers[0].items()}
    tasks = TaskSet(find_tasks(seen_outputs(reference.held, shapes), kinds or {})) if with_tasks else None
    return Evaluator(reference, shapes, tasks, **options)


def outcome(evaluator, *answers):
    return evaluator.evaluate(Prepared(answers), "Comparing")
