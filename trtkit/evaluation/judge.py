"""A model's tasks with their labels: what turns outputs into answers that can be scored."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Arrays
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.shapes import TensorSpec, show
from trtkit.data.dataset import Batch, Dataset
from trtkit.evaluation.labels.labels import Labels
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.labels.reading import find_reader
from trtkit.evaluation.options import TaskOptions, given_kinds
from trtkit.evaluation.recognition import find_tasks
from trtkit.evaluation.sample import Sample, find_mask, samples_of
from trtkit.evaluation.task import Output, Task
from trtkit.evaluation.user_metric import UserMetric, UserTask, load_metric

log = logging.getLogger(__name__)

FIRST_SAMPLES = 16  # from which the tasks are detected


@dataclass(frozen=True)
class Expected:
    """What one task expects of one sample: the reference's `answer`, the `label`, and how those two `measured`.

    Each may be None. None of it depends on the model, so it serves any number of them.
    """

    task: Task
    sample: Sample
    answer: Any
    label: Any
    measured: Any


@dataclass(frozen=True)
class Judge:
    """`tasks` says how each was chosen. The `labels` are those of the task `labelled`, and of the user's metric."""

    tasks: Mapping[Task, str]
    inputs: Sequence[TensorSpec]
    mask: str | None = None
    labels: Labels | None = None
    labelled: Task | None = None

    @classmethod
    def of(
        cls, options: TaskOptions, data: Dataset, batches: Sequence[Batch], outputs: Sequence[Arrays], mask: str | None
    ) -> "Judge":
        """From the float model's `outputs` for a few batches of `data`. `mask` is that of `--mask`."""
        found_mask = find_mask(mask, batches[0].feed)
        seen = seen_outputs(batches, outputs, data.inputs, found_mask)
        if not any(output.padded for output in seen):
            if mask is not None:
                raise InputError(f"--mask '{mask}' fits no output: none begins with that input's dimensions.")
            found_mask = None
        user: dict[Task, str] = {}
        if function := load_metric(options):
            metric = UserMetric(function)
            if "label" in metric.needs and options.labels is None:
                raise InputError(f"The metric {metric.name} takes a label. Give --labels.")
            user[UserTask(metric, list(outputs[0]))] = "given"
        if options.labels is None:
            return cls({**user, **find_tasks(seen, given_kinds(options))}, data.inputs, found_mask)
        path, samples = Path(options.labels), SampleFiles(data.source_names(), data.path)
        kind, read = find_reader(path, samples)
        tasks = find_tasks(seen, given_kinds(options), kind)
        labelled = _labelled_task(tasks, kind, path)
        if labelled is None and not user:
            found = listing(f"'{task.outputs[0]}' is {task.kind} ({task.description})" for task in tasks)
            raise InputError(
                f"{path} holds labels for the task {kind}, but {found}. Check --task, or score it with --metric."
            )
        if labelled and kind == "detect" and seen[0].canvas is None:
            raise InputError(f"The boxes in {path} need pictures, and the model's input is none. Use --metric.")
        if data.transformed and kind in ("detect", "segment"):
            log.warning(
                "The labels are placed as if your preprocessing stretches each picture, with no crop or padding."
            )
        return cls({**user, **tasks}, data.inputs, found_mask, read(path, samples, labelled), labelled)

    def without_labels(self) -> "Judge":
        """For samples from another source, which the labels and the user's metric may know nothing of."""
        return Judge({task: how for task, how in self.tasks.items() if task.kind != "metric"}, self.inputs, self.mask)

    def expect(self, batch: Batch, reference: Arrays | None) -> Iterator[Expected]:
        """For each sample and task. `reference` has the reference's outputs for the batch."""
        for sample in samples_of(batch, self.inputs, self.mask):
            known = self.labels.of(sample) if self.labels else None
            for task in self.tasks:
                answer = None if reference is None else task.read(reference, sample)
                label = known if task is self.labelled else None
                if isinstance(task, UserTask) and (known is not None or "label" not in task.with_labels.needs):
                    label = answer, known
                scored = answer is not None and label is not None
                measured = task.with_labels.measure(answer, label) if task.with_labels and scored else None
                yield Expected(task, sample, answer, label, measured)

    def require_alike(self, got: Arrays, want: Arrays) -> None:
        """Fail if a model's outputs cannot be read as the reference's are."""
        for task in self.tasks:
            for name in task.outputs:
                if got[name].ndim != want[name].ndim or not (task.ragged or got[name].shape == want[name].shape):
                    raise InputError(
                        f"The output '{name}' is {show(got[name].shape)}, and the reference's is "
                        f"{show(want[name].shape)}. Compare two forms of one model, or evaluate each alone."
                    )


def has_nan(sample: Sample, outputs: Arrays) -> bool:
    return any(np.isnan(sample.unpadded(array)).any() for array in outputs.values())


def seen_outputs(
    batches: Sequence[Batch], outputs: Sequence[Arrays], inputs: Sequence[TensorSpec], mask: str | None
) -> list[Output]:
    pairs = [
        (sample, arrays)
        for batch, arrays in zip(batches, outputs, strict=True)
        for sample in samples_of(batch, inputs, mask)
    ]
    placement = pairs[0][0].placement
    found = []
    for name in outputs[0]:
        padded = all(sample.is_padded(sample.part(arrays[name])) for sample, arrays in pairs)
        parts = [sample.unpadded(arrays[name]) if padded else sample.part(arrays[name]) for sample, arrays in pairs]
        found.append(Output(name, parts, placement.canvas if placement else None, padded))
    return found


def _labelled_task(tasks: Mapping[Task, str], kind: str, path: Path) -> Task | None:
    suited = sorted((task for task in tasks if task.kind == kind), key=lambda task: tasks[task] != "given")
    if len(suited) > 1 and tasks[suited[0]] == tasks[suited[1]]:
        log.warning(
            "%s is taken as the labels of '%s'. If they are for %s, name that output in --task OUTPUT:%s.",
            *(path, suited[0].outputs[0], listing(f"'{task.outputs[0]}'" for task in suited[1:]), kind),
        )
    return next(iter(suited), None)
