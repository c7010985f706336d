"""`evaluate`: a model's or an engine's accuracy, in the terms of its task."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from trtkit.core import files, progress
from trtkit.core.arrays import Arrays
from trtkit.core.ends import BENCHMARK_CONFIDENCE
from trtkit.core.errors import GateError, InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.record import is_engine, read_record
from trtkit.core.shapes import Dims, Shapes, show
from trtkit.core.threads import serial_blas
from trtkit.data import batching
from trtkit.data.dataset import Dataset
from trtkit.evaluation.advice import warn_about
from trtkit.evaluation.conventions import find_conventions, narrow_by_labels
from trtkit.evaluation.evaluator import Evaluator, Reference
from trtkit.evaluation.gates import missed_drop, undecided_drop, under
from trtkit.evaluation.pairing import open_runners, takes_bytes, with_recorded_preprocessing, with_same_ends
from trtkit.evaluation.results import Evaluation
from trtkit.evaluation.sample import Case
from trtkit.evaluation.task_set import FIRST_SAMPLES, TaskSet
from trtkit.evaluation.user_metric import UserMetric, load_metric
from trtkit.evaluation.worst import DetailedScorecard
from trtkit.execution.loader import Loader, Side
from trtkit.execution.noise import own_noise
from trtkit.execution.runnable import recorded_model
from trtkit.graph.load import is_caffe
from trtkit.sources.info import informed_run
from trtkit.sources.resolve import as_path, resolve
from trtkit.spec.build import built_with
from trtkit.spec.data import Data, FoundImages, RandomData, lacks_preprocessing
from trtkit.spec.models import Model
from trtkit.spec.options import BuilderOptions
from trtkit.spec.tasks import TaskOptions, require_task_options

log = logging.getLogger(__name__)

FIRST_BYTES = 64 << 20  # the samples from which the tasks are detected are held until then


@files.protecting()
def evaluate(
    model: Model,
    *,
    data: Data = None,
    reference: Model | None = None,
    task: TaskOptions = TaskOptions(),
    max_drop: float | None = None,
    mask: str | None = None,
    shapes: Shapes = (),
    weights: PathLike | None = None,
    options: BuilderOptions = BuilderOptions(),
) -> Evaluation:
    """Score a model, simulated on the CPU, or an engine: against labels, beside a `reference`, or both.

    Where a reference is needed, an engine's is by default the model that it was built from. `weights` are those of
    the first Caffe network. Raises GateError if a task's main metric loses more than `max_drop`.
    """
    _check_request(data, task, max_drop)
    paths = []
    for each in (model,) if reference is None else (model, reference):
        path, data = as_path(each, data, shapes)
        paths.append(resolve(path))
    record = next((read_record(path) for path in paths if is_engine(path)), None)
    data, shapes, info = informed_run(paths[::-1], data, shapes)
    data = with_recorded_preprocessing(data, record)
    function = load_metric(task)
    task = replace(task, metric=function, _info=info)
    stands_alone = "reference" not in UserMetric(function).needs if function else task.labels is not None
    sides = []
    if reference is None and (max_drop is not None or not stands_alone):
        if record is None or (original := recorded_model(record, options.plugins)) is None:
            raise InputError(
                f"There is nothing to compare {paths[0]} with. Give the float model as --reference"
                + ("." if task.labels or function or max_drop is not None else ", or give --labels.")
            )
        log.info("The reference is %s, which the engine was built from.", record.model)
        sides.append(Side.of_model(record.model, original))
    with ExitStack() as stack:
        loader = Loader.of(paths, weights, shapes, options, stack)
        sides.insert(0, loader.open(paths[0]))
        if reference is not None:
            sides.append((replace(loader, weights=None) if is_caffe(paths[0]) else loader).open(paths[1]))
        data = _with_preprocessing(data, sides, loader, task)
        sides = with_same_ends(sides, data)
        dataset, wanted = loader.data(sides, data, None, task)
        results = [_score(sides, each, wanted, task, mask, max_drop) for each in dataset.by_convention()]
    # Under a convention that is not the model's, a detector may find no boxes to compare.
    result = max(results, key=lambda each: (bool(_drops(each)), bool(each.missed), _drops(each)))
    back = sides[0].ends.back
    if back and task.labels is not None and (back.confidence or 0) >= BENCHMARK_CONFIDENCE:
        log.info(
            "Boxes under a score of %g are left out. For mAP as it is published, build with --confidence 0.001.",
            back.confidence,
        )
    warn_about(result.tasks, result.metrics, dataset.default_preset)
    if max_drop is not None and (doubt := undecided_drop(result.tasks, result.samples, max_drop)):
        log.warning("%s Give more data.", doubt)
    if result.missed:
        raise GateError(f"The gate is missed: {result.missed}.", result)
    return result


def _drops(result: Evaluation) -> list[float]:
    return [task.drop for task in result.tasks if task.drop is not None]


def _check_request(data: Data, task: TaskOptions, max_drop: float | None) -> None:
    require_task_options(task)
    if max_drop is not None and not max_drop >= 0:
        raise InputError(f"--max-drop must be at least 0, not {max_drop:g}.")
    if data is None or isinstance(data, RandomData):
        raise InputError("Accuracy cannot be measured on random data. Give --images, --data or --text.")


def _with_preprocessing(data: Data, sides: Sequence[Side], loader: Loader, task: TaskOptions) -> Data:
    """Find the preprocessing of pictures that have none, from the reference if there is one. Labels leave only one."""
    side = next((each for each in reversed(sides) if not takes_bytes(each)), None)
    if any(each.ends.front for each in sides):
        return data
    # An engine that was built with the default preset, as trtkit 0.2 had it, keeps that.
    if side is None or any(lacks_preprocessing(built_with(each.record).data) for each in sides):
        return data
    if not (lacks_preprocessing(data) or isinstance(data, FoundImages)):
        return data
    shapes = batching.wanted_shapes(side.inputs, loader.data_shapes, sides[0].profiles)
    if isinstance(data, FoundImages):  # as an engine's record has them
        if data.others and task.labels is not None:
            data = narrow_by_labels(data, open_runners([side])[0], side.inputs, shapes, task)
        found = data
    elif side.model and (from_model := find_conventions(side.model, data, shapes, task, data)):
        found = from_model
    else:
        return data
    if any(map(takes_bytes, sides)):
        found.require_one("Comparing with a model that takes uint8")
    if found.others and task.labels is not None:
        log.info("The labels leave a choice, of which the first is scored: %s.", found.choices)
        return replace(found, others=(), evidence="the likeliest of several")
    return found


def _first_cases(reference: Reference) -> list[Case]:
    """Run the reference on the samples from which the tasks are detected."""
    first: list[Case] = []
    with closing(reference.rest()) as cases:
        for case in cases:
            first.append(case)
            size = sum(array.nbytes for each in first for array in each.want.values())
            if sum(each.batch.count for each in first) >= FIRST_SAMPLES or size >= FIRST_BYTES:
                break
    return first


def _require_alike(tasks: TaskSet, got: Arrays, want: Arrays) -> None:
    """Fail if a model's outputs cannot be read as the reference's are."""
    for task in tasks.chosen:
        for name in task.outputs:
            if got[name].ndim != want[name].ndim or not (task.ragged or got[name].shape == want[name].shape):
                raise InputError(
                    f"The output '{name}' is {show(got[name].shape)}, and the reference's is "
                    f"{show(want[name].shape)}. Compare two forms of one model, or evaluate each alone."
                )


@serial_blas()
def _score(
    sides: Sequence[Side],
    dataset: Dataset,
    shapes: Mapping[str, Dims],
    options: TaskOptions,
    mask: str | None,
    max_drop: float | None,
) -> Evaluation:
    other = sides[1] if len(sides) > 1 else None
    runners = open_runners(sides)
    graph = sides[-1].model or sides[0].model
    if noise := other and own_noise(graph, on_engine=any(side.model is None for side in sides)):
        log.warning("%s", noise)
    model, original = runners[0], runners[-1]
    reference = Reference(original, partial(batching.batches, dataset, shapes), len(dataset), dataset.inputs)
    with progress.track("Evaluating", len(dataset)) as advance:
        first = _first_cases(reference)
        tasks = TaskSet.of(options, dataset, first, original.outputs, mask)
        if other:
            _require_alike(tasks, model.run(first[0].batch.feed), first[0].want)
        reference = replace(reference, held=first) if other else replace(reference, runner=None)
        card = DetailedScorecard(tasks, has_reference=other is not None)
        Evaluator(reference, {}, tasks, model=graph).tally(model, advance, card)
    for side, names in zip(sides, card.with_nan, strict=False):
        if names:
            log.warning("%s gives NaN for %d of the samples: %s.", side.name, len(names), listing(names, 4))
    by_task, metrics = card.summary(intervals=True)
    scores, main = tuple(by_task.values()), {task: score.metric for task, score in by_task.items() if score.metric}
    missed = None if max_drop is None else missed_drop(scores, metrics, max_drop)
    if max_drop is not None and not missed and card.with_nan[1]:
        missed = f"the reference itself gives NaN for {listing(card.with_nan[1], 4)}, which cannot be compared"
    return Evaluation(
        model=sides[0].name,
        ran_on=model.ran_on,
        reference=other.name if other else None,
        reference_ran_on=original.ran_on if other else None,
        data=dataset.description + (f"; the worst is {dataset.convention}" if dataset.convention else ""),
        samples=len(dataset),
        labels=tasks.labels.description if tasks.labels else None,
        mask=tasks.mask,
        tasks=scores,
        metrics=metrics,
        max_drop=max_drop,
        missed=missed and under(dataset.convention, missed),
        worst_classes=tuple(card.worst_classes(main)),
        worst_samples=tuple(card.worst_samples(main)),
    )
