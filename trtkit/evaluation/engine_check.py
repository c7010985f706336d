"""Comparing the engine itself with the float model."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from trtkit.calibrators.observe_gpu import float_engine
from trtkit.core import progress
from trtkit.core.arrays import Arrays
from trtkit.core.results import Accuracy
from trtkit.core.shapes import show
from trtkit.data.dataset import Batch, Dataset, batch_inputs
from trtkit.evaluation.reference import Reference, Runner
from trtkit.evaluation.tally import COLLAPSE_ERROR, Tally
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.workload import Workload
from trtkit.runtime.engine import Engine

log = logging.getLogger(__name__)


def check_engine(plan: bytes, workload: Workload, data: Dataset, mask: str | None, held_out: bool) -> Accuracy:
    """On the samples, and then at the minimum, optimum and maximum of every profile. The worst error counts."""
    options = workload.options
    with ExitStack() as stack, progress.track("Checking the engine against the float model"):

        def runner(plan: bytes) -> Runner:
            engine = Engine(plan, backend=options.backend, device=options.device, plugins=options.plugins)
            return stack.enter_context(engine).infer

        if workload.beyond_cpu:
            log.info("onnxruntime cannot run this model's plugins, so the reference is an FP32 engine.")
            run_float = runner(float_engine(workload.model, workload.profiles, options))
        else:
            run_float = OnnxRunner(workload.runnable(workload.model)).run
        run = runner(plan)
        batches = list(_fitting(workload, data))
        reference = Reference.of(workload, batches, [run_float(batch.feed) for batch in batches], mask)
        accuracy = reference.tally(run(batch.feed) for batch in batches).accuracy("engine", held_out)
        seen = {_label(batch.feed) for batch in batches}
        for feed in _corners(workload, data):
            if _label(feed) not in seen:
                seen.add(_label(feed))
                corner = Tally(reference.shapes)
                reference.add(corner, Batch(dict(feed), 0, []), run(feed), run_float(feed))
                accuracy = _worse(accuracy, corner.accuracy("engine", held_out))
    return replace(accuracy, shapes=tuple(sorted(seen)))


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
