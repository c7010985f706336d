"""Comparing the engine itself with the float model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from trtkit.core import progress
from trtkit.core.options import Check
from trtkit.core.results import Accuracy
from trtkit.data.dataset import Batch, Dataset, batch_inputs
from trtkit.evaluation.baseline import Baseline, Case
from trtkit.evaluation.corners import corner_shapes, label_of
from trtkit.evaluation.options import TaskOptions
from trtkit.execution.engine_runner import EngineRunner, float_engine
from trtkit.execution.runner import Runner
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of

log = logging.getLogger(__name__)


@contextmanager
def engine_baseline(workload: Workload, data: Dataset, check: Check, task: TaskOptions) -> Iterator[Baseline]:
    """For engines: the samples, and then the minimum, optimum and maximum of every profile."""
    outputs = [name_of(value) for value in workload.model.graph.outputs]
    with _float_runner(workload) as original:
        baseline = Baseline.of(workload, data, check, task, original, outputs, lambda: _fitting(workload, data), ())
        seen = {label_of(case.batch.feed) for case in baseline.held}
        feeds = (data.feed(shapes) for shapes in corner_shapes(workload) if label_of(shapes) not in seen)
        yield replace(baseline, corners=[Case(Batch(feed, 0, []), original.run(feed)) for feed in feeds])


def check_engine(runner: Runner, baseline: Baseline, held_out: bool) -> Accuracy:
    """`gates.missed` then says whether the engine meets the gates. Of the profiles' ends, the worst error counts."""
    with progress.track("Checking the engine", baseline.steps) as advance:
        tally = baseline.compare(runner, advance)
    accuracy = tally.accuracy("engine", held_out, intervals=True)
    shapes = {label_of(case.batch.feed) for case in (*baseline.held, *baseline.corners)}
    return replace(accuracy, shapes=tuple(sorted(shapes)))


def _float_runner(workload: Workload) -> Runner:
    if not workload.beyond_cpu:
        return workload.runner(workload.original)
    log.info("onnxruntime cannot run this model's plugins, so the reference is an FP32 engine.")
    return EngineRunner(float_engine(workload.model, workload.profiles, workload.options), workload.options)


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
            feed = data.subset(range(start, start + batch.count)).feed({name: first[name].opt for name in feed})
        start += batch.count
        yield replace(batch, feed=feed)
