"""`evaluate`: a model's or an engine's accuracy, in the terms of its task."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from trtkit.core import files, progress
from trtkit.core.arrays import Arrays
from trtkit.core.errors import GateError, InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.options import BuilderOptions
from trtkit.core.record import is_engine, read_record
from trtkit.core.shapes import Shapes
from trtkit.core.threads import map_ahead, serial_blas
from trtkit.data import batching
from trtkit.data.dataset import Batch, Dataset
from trtkit.data.freezing import without_frozen
from trtkit.data.sources import Data, RandomData
from trtkit.evaluation.advice import warn_about
from trtkit.evaluation.gates import missed_drop, undecided_drop
from trtkit.evaluation.judge import FIRST_SAMPLES, Judge, has_nan
from trtkit.evaluation.losses import Losses
from trtkit.evaluation.options import TaskOptions, require_task_options
from trtkit.evaluation.results import Evaluation
from trtkit.evaluation.sample import samples_of
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.sides import (
    Side,
    open_sides,
    output_names,
    recorded_side,
    share_data,
    with_recorded_preprocessing,
)
from trtkit.evaluation.user_metric import UserMetric, load_metric
from trtkit.execution.runnable import with_recorded_freezing

log = logging.getLogger(__name__)

FIRST_BYTES = 64 << 20  # the samples from which the tasks are detected are held until then


class _Run(NamedTuple):
    batch: Batch
    got: Arrays
    want: Arrays | None

    @property
    def original(self) -> Arrays:
        return self.got if self.want is None else self.want


@files.protecting()
def evaluate(
    model: PathLike,
    *,
    data: Data,
    reference: PathLike | None = None,
    task: TaskOptions = TaskOptions(),
    max_drop: float | None = None,
    mask: str | None = None,
    shapes: Shapes = (),
    weights: PathLike | None = None,
    options: BuilderOptions = BuilderOptions(),
) -> Evaluation:
    """Score a model, simulated on the CPU, or an engine: against labels, beside a `reference`, or both.

    Where a reference is needed, an engine's is by default the model that it was built from. `weights` are those of
    whichever is a Caffe network. Raises GateError if a task's main metric loses more than `max_drop`.
    """
    _check_request(data, task, max_drop)
    paths = [Path(path) for path in (model, reference) if path is not None]
    record = next((read_record(path) for path in paths if is_engine(path)), None)
    data = with_recorded_preprocessing(data, record)
    function = load_metric(task)
    task = replace(task, metric=function)
    stands_alone = "reference" not in UserMetric(function).needs if function else task.labels is not None
    recorded = None
    if reference is None and (max_drop is not None or not stands_alone):
        recorded = recorded_side(record, options)
        if recorded is None:
            raise InputError(
                f"There is nothing to compare {model} with. Give the float model as --reference"
                + ("." if task.labels or function or max_drop is not None else ", or give --labels.")
            )
    with ExitStack() as stack:
        options, shapes = with_recorded_freezing(options, shapes, paths)
        sides = open_sides(paths, weights, shapes, options, stack)
        sides, data = share_data([*sides, recorded] if recorded else sides, data)
        dataset, runs = _runs(sides, data, without_frozen(shapes, options.freeze), stack)
        result = _score(sides, dataset, runs, task, mask, max_drop)
    warn_about(result.tasks, result.metrics, dataset.default_preset)
    if max_drop is not None and (doubt := undecided_drop(result.tasks, result.samples, max_drop)):
        log.warning("%s Give more data.", doubt)
    if result.missed:
        raise GateError(f"The gate is missed: {result.missed}.", result)
    return result


def _check_request(data: Data, task: TaskOptions, max_drop: float | None) -> None:
    require_task_options(task)
    if max_drop is not None and not max_drop >= 0:
        raise InputError(f"--max-drop must be at least 0, not {max_drop:g}.")
    if data is None or isinstance(data, RandomData):
        raise InputError("Accuracy cannot be measured on random data. Give --images or --data.")


def _runs(sides: Sequence[Side], data: Data, shapes: Shapes, stack: ExitStack) -> tuple[Dataset, Iterator[_Run]]:
    model, reference = sides[0], sides[1] if len(sides) > 1 else None
    names = output_names(model, reference)
    # An engine's inputs are the stricter: they have ranges, and may be static where the model's are not.
    strict = max(sides, key=lambda side: (bool(side.profiles), -sum(spec.shape.count(-1) for spec in side.inputs)))
    wanted = batching.wanted_shapes(strict.inputs, shapes, strict.profiles)
    dataset = batching.open_data(data, strict.inputs, wanted, None)

    def run(batch: Batch) -> _Run:
        got, want = model.run(batch.feed), reference.run(batch.feed) if reference else None
        return _Run(batch, {name: got[ours] for name, ours in names.items()}, want)

    def runs() -> Generator[_Run, None, None]:
        yield from map_ahead(run, batching.batches(dataset, wanted), max(side.runner.workers for side in sides))

    # Its threads must have ended before an engine is closed.
    return dataset, stack.enter_context(closing(runs()))


def _first_runs(runs: Iterator[_Run]) -> list[_Run]:
    first: list[_Run] = []
    for run in runs:
        first.append(run)
        size = sum(array.nbytes for each in first for array in each.original.values())
        if sum(each.batch.count for each in first) >= FIRST_SAMPLES or size >= FIRST_BYTES:
            break
    return first


def _score(
    sides: Sequence[Side],
    dataset: Dataset,
    runs: Iterator[_Run],
    task: TaskOptions,
    mask: str | None,
    max_drop: float | None,
) -> Evaluation:
    reference = sides[1] if len(sides) > 1 else None
    with serial_blas(), progress.track("Evaluating", len(dataset)) as advance:
        first = _first_runs(runs)
        judge = Judge.of(task, dataset, [run.batch for run in first], [run.original for run in first], mask)
        judge.require_alike(first[0].got, first[0].original)
        card = Scorecard(judge, has_reference=reference is not None)
        losses = Losses(card)
        with_nan: tuple[list[str], list[str]] = [], []
        for batch, got, want in chain(first, runs):
            for expected in judge.expect(batch, want):
                losses.add(expected, *card.add(expected, got))
            for names, outputs in zip(with_nan, (got, want or {}), strict=True):
                names += [each.name for each in samples_of(batch, judge.inputs, judge.mask) if has_nan(each, outputs)]
            advance(batch.count)
        for side, names in zip(sides, with_nan, strict=False):
            if names:
                log.warning("%s gives NaN for %d of the samples: %s.", side.name, len(names), listing(names, 4))
    with serial_blas():
        tasks, metrics = card.summary(intervals=True)
    main = {each: score.metric for each, score in zip(judge.tasks, tasks, strict=True) if score.metric}
    missed = None if max_drop is None else missed_drop(tasks, metrics, max_drop)
    if max_drop is not None and not missed and with_nan[1]:
        missed = f"the reference itself gives NaN for {listing(with_nan[1], 4)}, which cannot be compared"
    return Evaluation(
        model=sides[0].name,
        ran_on=sides[0].ran_on,
        reference=reference.name if reference else None,
        reference_ran_on=reference.ran_on if reference else None,
        data=dataset.description,
        samples=len(dataset),
        labels=judge.labels.description if judge.labels else None,
        mask=judge.mask,
        tasks=tasks,
        metrics=metrics,
        max_drop=max_drop,
        missed=missed,
        worst_classes=tuple(losses.classes(main)),
        worst_samples=tuple(losses.samples(main)),
    )
