"""Comparing the engine itself with the float model."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trtkit.core import progress
from trtkit.core.arrays import Arrays
from trtkit.core.results import Accuracy
from trtkit.core.shapes import show
from trtkit.data.dataset import Batch, Dataset, batch_inputs
from trtkit.evaluation.error import COLLAPSE_ERROR
from trtkit.evaluation.options import TaskOptions
from trtkit.evaluation.reference import Reference
from trtkit.evaluation.tally import Tally
from trtkit.execution.engine_runner import EngineRunner, float_engine
from trtkit.execution.runner import Runner
from trtkit.execution.workload import Workload

log = logging.getLogger(__name__)


def check_engine(
    runner: Runner, workload: Workload, data: Dataset, mask: str | None, held_out: bool, task: TaskOptions | None = None
) -> Accuracy:
    """On the samples, and then at the minimum, optimum and maximum of every profile. The worst error counts."""
    with progress.track("Checking the engine against the float model"), _float_runner(workload) as original:
        batches = list(_fitting(workload, data))
        reference = Reference.of(workload, batches, [original.run(batch.feed) for batch in batches], mask, task)
        accuracy = reference.tally(runner.run(batch.feed) for batch in batches).accuracy(
            "engine", held_out, intervals=True
        )
        seen = {_label(batch.feed) for batch in batches}
        for feed in _corners(workload, data):
            if _label(feed) not in seen:
                seen.add(_label(feed))
                corner = Tally(reference.shapes)
                reference.add(corner, Batch(dict(feed), 0, []), runner.run(feed), original.run(feed))
                accuracy = _worse(accuracy, corner.accuracy("engine", held_out))
    return replace(accuracy, shapes=tuple(sorted(seen)))


def _float_runner(workload: Workload) -> Runner:
    if not workload.beyond_cpu:
        return workload.runner(workload.model)
    log.info("onnxruntime cannot run this model's plugins, so the reference is an FP32 engine.")
    return EngineRunner(float_engine(workload.model, workload.profiles, workload.options), workload.options)


def _label(feed: Arrays) -> str:
    return " ".join(f"{name}:{show(array.shape)}" for name, array in feed.items())


def _fitting(workload: Workload, data: Dataset) -> Iterator[Batch]:
    """The samples in batches that the engine takes: filled up if too few, and cut or repeated if of another size."""
    first, batched = workload.profiles[0], batch_inputs(data.inputs)
    rows = min((first[name].opt[0] for name in batched), default=1)
    start = 0
    for batch in data.batches(rows):
        feed = {
            name: np.resize(array, (rows, *array.shape[1:]))
            if name in batched and len(array) < first[name].min[0]
            else array
            for name, array in batch.feed.items()
        }
        if not any(all(each[name].holds(feed[name].shape) for name in feed) for each in workload.profiles):
            log.warning("Some samples do not have the engine's shapes. The check cuts or repeats them to fit.")
            feed = data.subset(range(start, start + batch.count)).feed({name: first[name].opt for name in feed})
        start += batch.count
        yield replace(batch, feed=feed)


def _corners(workload: Workload, data: Dataset) -> Iterator[Arrays]:
    for profile in workload.profiles:
        for corner in ("min", "opt", "max"):
            shapes = {name: getattr(ranges, corner) for name, ranges in profile.items()}
            if not any(0 in shape for shape in shapes.values()):
                yield data.feed(shapes)


def _worse(accuracy: Accuracy, corner: Accuracy) -> Accuracy:
    """A lone sample is no fair judge of agreement or of a channel, so only its error is taken."""
    outputs = tuple(
        replace(ours, error=max(ours.error, theirs.error))
        for ours, theirs in zip(accuracy.outputs, corner.outputs, strict=True)
    )
    error = max(accuracy.error, corner.error)
    return replace(accuracy, outputs=outputs, error=error, collapsed=accuracy.collapsed or error > COLLAPSE_ERROR)
