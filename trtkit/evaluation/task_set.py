"""A model's tasks with their labels: what turns outputs into answers that can be scored."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtkit.core.errors import InputError
from trtkit.core.model_info import ModelInfo
from trtkit.core.names import listing
from trtkit.data.dataset import Dataset
from trtkit.evaluation.labels.classes import aligned, by_names
from trtkit.evaluation.labels.columns import Wanted
from trtkit.evaluation.labels.labels import Labels
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.labels.objects import with_models_classes
from trtkit.evaluation.labels.reading import find_reader
from trtkit.evaluation.recognition import Chosen, find_tasks, seen_outputs
from trtkit.evaluation.sample import Case, Sample, find_mask
from trtkit.evaluation.task import Output, Task
from trtkit.evaluation.tasks.classify import Classify
from trtkit.evaluation.tasks.embed import Embed
from trtkit.evaluation.user_metric import UserMetric, UserTask, load_metric
from trtkit.evaluation.vectors import EMBEDDING_NAMES
from trtkit.spec.tasks import TaskOptions, given_kinds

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
class TaskSet:
    """A model's tasks, each with how it was `chosen`. `mask` is the input that marks their padding.

    The `labels` are those of the task `labelled`, and of the user's metric.
    """

    chosen: Chosen
    mask: str | None = None
    labels: Labels | None = None
    labelled: Task | None = None
    info: ModelInfo = ModelInfo()  # noqa: RUF009, it is frozen

    @classmethod
    def of(
        cls, options: TaskOptions, data: Dataset | None, cases: Sequence[Case], outputs: Sequence[str], mask: str | None
    ) -> "TaskSet":
        """Find the tasks of the reference's `outputs` in a few cases of `data`. `mask` is that of `--mask`."""
        found_mask = find_mask(mask, cases[0].batch.feed)
        seen = seen_outputs([replace(case, mask=found_mask) for case in cases], outputs)
        if not any(output.padded for output in seen):
            if mask is not None:
                raise InputError(f"--mask '{mask}' fits no output: none begins with that input's dimensions.")
            found_mask = None
        user: dict[Task, str] = {}
        if function := load_metric(options):
            metric = UserMetric(function)
            if "label" in metric.needs and options.labels is None:
                raise InputError(f"The metric {metric.name} takes a label. Give --labels.")
            user[UserTask(metric, outputs)] = "given"
        info = replace(options._info, task=None) if options.tasks else options._info
        if options.labels is None or data is None:
            return cls({**user, **find_tasks(seen, given_kinds(options), info.task)}, found_mask, info=info)
        path, samples = Path(options.labels), SampleFiles(data.source_names(), data.path, data.of_texts)
        lone = any(each.is_float and each.parts[0].size == 1 and not each.padded for each in seen)
        kinds = {*given_kinds(options).values(), *["multilabel"] * (info.task == "multilabel")}
        kind, read = find_reader(path, samples, Wanted(kinds, lone, data.paired, _most_classes(seen)))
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
        labels = with_models_classes(read(path, samples, labelled), labelled, cases)
        labels = by_names(labels, labelled, info) or aligned(labels, labelled, cases)
        return cls({**user, **tasks}, found_mask, labels, labelled, info)

    def confirms(self, task: Task) -> bool:
        """Return whether the user, the labels or the model's files name this task.

        Only the user confirms a ranking, since a regressor has scores too, and their size counts.
        """
        named = task is self.labelled or task.kind == self.info.task
        return self.chosen[task] == "given" or (named and task.kind != "rank")

    def class_names(self, task: Task) -> Mapping[int, str]:
        """Return the names of a task's classes: those of its labels, or else of the model's files."""
        if task is self.labelled and self.labels and self.labels.names:
            return self.labels.names
        fits = task.kind == self.info.task or task.classes == len(self.info.class_names)
        return dict(enumerate(self.info.class_names)) if fits else {}

    def expect(self, case: Case) -> Iterator[Expected]:
        """Yield what each task expects of each sample."""
        for sample in replace(case, mask=self.mask).samples:
            known = self.labels.of(sample) if self.labels else None
            for task in self.chosen:
                answer = task.read(case.want, sample) if case.want else None
                label = known if task is self.labelled else None
                if isinstance(task, UserTask) and (known is not None or "label" not in task.with_labels.needs):
                    label = answer, known
                scored = answer is not None and label is not None
                measured = task.with_labels.measure(answer, label) if task.with_labels and scored else None
                yield Expected(task, sample, answer, label, measured)


def _most_classes(outputs: Sequence[Output]) -> float:
    """Return the most classes that an output can name, other than by a lone score."""
    several = (each for each in outputs if not each.is_float or each.parts[0].size > 1)
    found = (Classify.find(each, (), given=not each.is_named(EMBEDDING_NAMES)) for each in several)
    return max((task.classes or math.inf for task in found if task), default=0)


def _labelled_task(tasks: Mapping[Task, str], kind: str, path: Path) -> Task | None:
    def place(task: Task) -> tuple[bool, bool]:
        return tasks[task] != "given", isinstance(task, Embed) and task.by_token  # a model's own pooling goes first

    suited = sorted((task for task in tasks if task.is_a(kind) and task.with_labels), key=place)
    if len(suited) > 1 and place(suited[0]) == place(suited[1]):
        log.warning(
            "%s is taken as the labels of '%s'. If they are for %s, name that output in --task OUTPUT:%s.",
            *(path, suited[0].outputs[0], listing(f"'{task.outputs[0]}'" for task in suited[1:]), kind),
        )
    return next(iter(suited), None)
