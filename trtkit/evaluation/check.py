"""The evaluators of a build, whose reference is its float model: for simulations on the CPU, and for its engine."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.errors import TrtkitError
from trtkit.core.names import listing
from trtkit.data.dataset import Batch, Dataset, batch_inputs
from trtkit.evaluation.corners import corner_shapes, label_of, simulated_corners
from trtkit.evaluation.evaluator import Evaluator, IsClear, Outcome, Reference
from trtkit.evaluation.recognition import seen_outputs
from trtkit.evaluation.sample import Case, require_mask_fits
from trtkit.evaluation.task_set import FIRST_SAMPLES, TaskSet
from trtkit.evaluation.tasks.tensor import Tensor
from trtkit.execution.engine_runner import EngineRunner, float_engine
from trtkit.execution.runner import Runner
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.spec.options import Check
from trtkit.spec.tasks import TaskOptions

log = logging.getLogger(__name__)

HELD_BYTES = 512 << 20  # of samples and outputs; for any more, the float model runs again in each comparison


class Simulator(Evaluator):
    """An evaluator of rewritings of the `workload`'s model, which it runs on the CPU."""

    def __init__(
        self, workload: Workload, reference: Reference, tasks: TaskSet | None, corners: Sequence[Case], **options: bool
    ) -> None:
        shapes = reference.shapes(workload.model, workload.checked)
        super().__init__(reference, shapes, tasks, corners, model=workload.model, **options)
        self.workload = workload

    @classmethod
    def for_check(
        cls, workload: Workload, data: Dataset, check: Check, task: TaskOptions | TaskSet | None
    ) -> "Simulator":
        """Measure all that a gate may ask for. `task` may be another evaluator's tasks, on the same source of data."""
        outputs = [name_of(value) for value in workload.model.graph.outputs if value.name not in workload.beyond_cpu]
        runner = workload.runner(workload.reference, [*workload.checked, *outputs], len(data))
        batches = partial(Dataset.batches, size=workload.batch_size())
        reference, corners = Reference.under_each_convention(runner, data, batches, check.mask or data.mask), []
        for feed in simulated_corners(workload, data):
            try:
                corners.append(reference.case(Batch(dict(feed), 0, [])))
            except TrtkitError as error:
                log.warning("Nothing is simulated at %s, which the profile allows. %s", label_of(feed), error)
        reference = reference.holding(HELD_BYTES)
        require_mask_fits(check.mask, reference.held[0], workload.checked)
        if isinstance(task, TaskOptions):
            task = _find_tasks(workload, data, check.mask, task, reference.held, workload.checked)
        return cls(workload, reference, task, corners, error_intervals=check.max_error is not None)

    @classmethod
    def for_search(
        cls, workload: Workload, data: Dataset, mask: str | None, tasks: TaskSet | None = None
    ) -> "Simulator":
        """Measure only the errors, the loss and any `tasks`, on a few samples that are all held."""
        runner = workload.runner(workload.model, [*workload.checked, *_read_by(tasks)], len(data))
        batches = partial(data.batches, workload.batch_size())
        reference = Reference(runner, batches, len(data), data.inputs, mask or data.mask).holding(math.inf)
        require_mask_fits(mask, reference.held[0], workload.checked)
        return cls(workload, reference, tasks, (), for_search=True)

    @property
    def outputs(self) -> list[str]:
        """The tensors that a simulation must give."""
        return list(dict.fromkeys([*self.shapes, *_read_by(self.tasks)]))

    def on_samples(self, data: Dataset, check: Check) -> "Simulator":
        """Return a check's simulator for other samples of its source. The float model runs only if it has to."""
        held, wanted = self.reference.held, set(data.positions)
        batches = [index for index, case in enumerate(held) if wanted.issuperset(case.batch.indices)]
        if self.reference.runner or wanted != {each for index in batches for each in held[index].batch.indices}:
            return Simulator.for_check(self.workload, data, check, self.tasks)
        part = self.on_part(batches)
        part.corners = self.corners
        return part

    def simulate(
        self, model: ir.Model, title: str = "Simulating", intervals: bool = False, is_clear: IsClear = None
    ) -> Outcome:
        """Open a model in onnxruntime and `evaluate` it."""
        return self.evaluate(
            self.workload.runner(model, self.outputs, self.reference.count), title, intervals, is_clear
        )


@contextmanager
def engine_evaluator(workload: Workload, data: Dataset, check: Check, task: TaskOptions) -> Iterator[Evaluator]:
    """Open an evaluator of engines: on the samples, and then at the minimum, optimum and maximum of every profile."""
    outputs = [name_of(value) for value in workload.model.graph.outputs]
    with _float_runner(workload) as runner:
        start = Reference.under_each_convention(runner, data, partial(_fitting, workload), check.mask or data.mask)
        reference = start.holding(HELD_BYTES)
        require_mask_fits(check.mask, reference.held[0], outputs)
        tasks = _find_tasks(workload, data, check.mask, task, reference.held, outputs)
        seen = {label_of(case.batch.feed) for case in reference.held}
        unseen = (each for each in corner_shapes(workload) if label_of(each) not in seen)
        corners = [start.case(Batch(data.feed(each), 0, [])) for each in unseen]
        shapes = reference.shapes(workload.model, outputs)
        yield Evaluator(
            reference, shapes, tasks, corners, model=workload.model, error_intervals=check.max_error is not None
        )


def _read_by(tasks: TaskSet | None) -> list[str]:
    return [name for task in (tasks.chosen if tasks else ()) for name in task.outputs]


def _find_tasks(
    workload: Workload,
    data: Dataset,
    mask: str | None,
    options: TaskOptions,
    cases: Sequence[Case],
    compared: Sequence[str],
) -> TaskSet | None:
    """Return the tasks of the model's outputs, or None on noise.

    Where the outputs past NMS or the like mean nothing known, the tasks are those of the `compared` tensors.
    """
    if data.synthetic and not data.lifelike:
        return None
    cases = [case for case in cases if case.batch.convention == cases[0].batch.convention]
    first = cases[: math.ceil(FIRST_SAMPLES / max(cases[0].batch.count, 1))]

    def tasks_of(names: Sequence[str]) -> TaskSet:
        return TaskSet.of(options, data, first, names, mask if mask and first[0].fits_mask(mask, names) else None)

    outputs = [name_of(value) for value in workload.model.graph.outputs]
    if any(name not in first[0].want for name in outputs):
        log.info("The tasks are those of %s, since the model's outputs lie past a plugin.", listing(compared))
        return tasks_of(compared)
    tasks = tasks_of(outputs)
    beyond = {task: how for task, how in tasks.chosen.items() if not set(task.outputs) <= set(compared)}
    if beyond and set(beyond.values()) == {"unsure"} and options == TaskOptions():
        return tasks_of(compared)
    unsure = [task for task, how in beyond.items() if how == "unsure"]
    chosen = {task: how for task, how in tasks.chosen.items() if task not in unsure}
    # Such an output, like the masks of the boxes that NMS keeps, is held by the tensors that it is picked from.
    sources = workload.picked_from([task.outputs[0] for task in unsure]) & set(compared).difference(outputs)
    chosen |= {Tensor(output): "unsure" for output in seen_outputs(first, sorted(sources))}
    return replace(tasks, chosen=chosen)


def _float_runner(workload: Workload) -> Runner:
    if not workload.beyond_cpu:
        return workload.runner(workload.original)
    log.info("onnxruntime cannot run this model's plugins, so the reference is an FP32 engine.")
    return EngineRunner(float_engine(workload.model, workload.profiles, workload.options), workload.options)


def _fitting(workload: Workload, data: Dataset) -> Iterator[Batch]:
    """Yield the samples in batches that the engine takes: filled if too few, and cut or repeated if of another size."""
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
