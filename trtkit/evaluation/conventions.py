"""Finding how a model's pictures are prepared, where neither the user nor a file says.

The model narrows the usual conventions down, and labels choose among the rest. Confidence is no evidence: a scale that
is far too large saturates the scores.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtkit.core import progress
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import fits_any
from trtkit.core.shapes import Dims, Shapes, TensorSpec
from trtkit.data import batching
from trtkit.data.dataset import Batch, Dataset
from trtkit.data.images.folder import find_layout
from trtkit.evaluation.evaluator import Evaluator, Reference
from trtkit.evaluation.recognition import find_tasks, seen_outputs
from trtkit.evaluation.sample import Case
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.task_set import FIRST_SAMPLES, TaskSet
from trtkit.evaluation.tasks.detect import Detect
from trtkit.execution.input_values import Probe, Scale, layers_after
from trtkit.execution.onnx_runner import CannotRun, OnnxRunner
from trtkit.execution.runner import Runner
from trtkit.graph.edit import input_specs, output_shapes
from trtkit.spec.data import Data, FoundImages, ImageFolder, Layout, Preprocess, Resize, lacks_preprocessing
from trtkit.spec.tasks import TaskOptions

# The labelled samples in each round, and the lead over a convention that ends its chances. Two conventions that differ
# on a fifth of the samples are then two standard errors apart, or about that.
ROUNDS = ((FIRST_SAMPLES, 0.25), (128, 0.08))
_CAFFE_MEAN = (123.68, 116.78, 103.94)

Left = tuple[Sequence[Preprocess], str]
"""The conventions that are left, the likeliest first, and the evidence."""


class Evidence(NamedTuple):
    """The `conventions` that a model leaves, and the `rest`. Their scale is `certain` if the model shows it."""

    conventions: Sequence[Preprocess]
    text: str
    certain: bool
    rest: Sequence[Preprocess]


class _Usual:
    """The conventions in common use. A model that gives one row for a picture takes a centre crop."""

    def __init__(self, outputs: Mapping[str, Dims], grey: bool) -> None:
        whole = all(len(shape) >= 2 and set(shape[2:]) <= {1} for shape in outputs.values())
        fitted: Resize | None = "crop" if whole else None
        normalized: Resize | None = None if whole else "stretch"
        self.grey, self.unit = grey, Preprocess("yolo", fitted)
        signed = Preprocess("imagenet", normalized, mean=(0.5,), std=(0.5,))
        self.near_one = [signed, self.unit] if grey else [Preprocess("imagenet", normalized), signed, self.unit]
        self.bytes = [Preprocess("yolo", fitted, scale=False)]
        self.bytes += [] if grey else [Preprocess("yolo", fitted, bgr=True, scale=False)]
        caffe = Preprocess("yolo", fitted, mean=_CAFFE_MEAN, bgr=True, scale=False)
        self.large = self.bytes if grey else [*self.bytes, caffe]


def find_conventions(
    model: ir.Model, data: ImageFolder, shapes: Mapping[str, Dims], task: TaskOptions, labelled: ImageFolder | None
) -> FoundImages | None:
    """Return the pictures with the conventions that the model and the labels of the `labelled` pictures leave.

    Return None if there is nothing to find, or if the data does not suit the model, which its own use will explain.
    """
    pictures = [spec for spec in input_specs(model) if not fits_any(spec.name, data.feed)]
    if not all("float" in spec.dtype for spec in pictures):
        return None
    assert isinstance(data.preprocess, Preprocess)
    layout = data.preprocess.layout

    def open_under(source: ImageFolder, convention: Preprocess) -> Dataset:
        source = replace(source, preprocess=replace(convention, layout=layout))
        return batching.open_data(source, input_specs(model), shapes, None)

    def first(convention: Preprocess) -> Batch:
        return next(open_under(replace(data, samples=None), convention).subset([0]).batches(1))

    if not (found := conventions_by_model(model, [spec.name for spec in pictures], first, layout)):
        return None
    left, evidence = found.conventions, found.text
    if len(left) > 1 and labelled and task.labels is not None:
        with suppress(TrtkitError), np.errstate(all="ignore"):  # the check reads the same labels, and explains
            score = partial(_score, OnnxRunner(model), partial(open_under, labelled), shapes, task)
            left, evidence = _by_labels(left, score) or _by_labels(found.rest, score) or (left, evidence)
    return FoundImages.of(data, [replace(each, layout=layout) for each in left], evidence)


def as_the_model_takes(data: Data, model: ir.Model | None, shapes: Shapes) -> Data:
    """Return pictures that lack preprocessing under the conventions that the model leaves, and other data as it is."""
    if model is None or not lacks_preprocessing(data):
        return data
    wanted = batching.wanted_shapes(input_specs(model), shapes)
    return find_conventions(model, data, wanted, TaskOptions(), None) or data


def conventions_by_model(
    model: ir.Model, names: Sequence[str], first: Callable[[Preprocess], Batch], layout: Layout | None
) -> Evidence | None:
    """Return what the model shows of these picture inputs, if anything. `first` gives a sample under a convention."""
    if not (layers := layers_after(model, names)):
        return None

    def picture(convention: Preprocess) -> Case:
        got = probe.runner.run((batch := first(convention)).feed)
        return Case(batch, {name: got[name] for name in output_shapes(model)}, input_specs(model))

    try:
        feed = first(Preprocess("yolo")).feed
    except InputError:
        return None
    layouts = {name: find_layout(name, feed[name].shape, layout) for name in names}
    usual = _Usual(output_shapes(model), any(feed[n].shape[-3 if layouts[n] == "nchw" else -1] == 1 for n in names))
    with progress.track("Finding the preprocessing", 1), np.errstate(all="ignore"):
        try:
            probe = Probe(model, layers, layouts, feed)
            left, text, certain = _by_the_model(probe, usual, picture)
        except CannotRun:
            left, text, certain = usual.near_one, "the model does not run on the CPU", False
        except TrtkitError:
            return None
    return Evidence(left, text, certain, [each for each in (*usual.near_one, *usual.large) if each not in left])


def narrow_by_labels(
    found: FoundImages, runner: Runner, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims], task: TaskOptions
) -> FoundImages:
    """Return the pictures with those of their conventions that their labels leave."""

    def open_under(convention: Preprocess) -> Dataset:
        return batching.open_data(replace(found, preprocess=convention, others=()), inputs, shapes, None)

    left = _by_labels(found.conventions, partial(_score, runner, open_under, shapes, task))
    return FoundImages.of(found, *left) if left else found


def _by_the_model(
    probe: Probe, usual: _Usual, picture: Callable[[Preprocess], Case]
) -> tuple[Sequence[Preprocess], str, bool]:
    own = probe.own_scale()
    needs_bytes = own is Scale.BYTES if own else probe.needs_bytes()
    if own:
        evidence = f"the graph normalizes {own.value} itself"
    else:
        evidence = f"the layers {'barely ' * needs_bytes}respond to values near 1"
    yolo = Preprocess("yolox" if needs_bytes and not usual.grey else "yolo", scale=not needs_bytes)
    if _has_yolo_head(picture(yolo)):
        return [yolo], f"the head is a YOLO's, and {evidence}", True
    if own:
        return usual.bytes if needs_bytes else [usual.unit], evidence, True
    if needs_bytes:
        return usual.large, evidence, False
    left = [each for each in usual.near_one if each == usual.unit or not probe.explodes(each)]
    evidence = evidence if left == usual.near_one else "the activations explode under others"
    # One channel may be a spectrogram, whose values lie between the two scales.
    return left, evidence, not usual.grey and probe.refuses_bytes()


def _has_yolo_head(case: Case) -> bool:
    """Return whether one table holds the boxes and the class scores, before NMS. That family has two conventions."""
    layouts = [task.layout for task in find_tasks(seen_outputs([case], case.want), {}) if isinstance(task, Detect)]
    return any(each.needs_nms and each.classes and each.boxes.output == each.scores.output for each in layouts)


def _by_labels(left: Sequence[Preprocess], score: Callable[[Preprocess, int], float | None]) -> Left | None:
    """Return the conventions that score within noise of the best, or None if all are near chance."""
    for count, lead in ROUNDS:
        scores = {each: value for each in left if (value := score(each, count)) is not None}
        if not scores:
            return None
        best = max(scores.values())
        close = [each for each in scores if scores[each] >= best - lead * max(1, abs(best))]
        left = sorted(close, key=lambda each: -scores[each])
        if len(left) == 1:
            break
    return left, "the best on the labels" if len(left) == 1 else "about as good on the labels"


def _score(
    runner: Runner,
    open_under: Callable[[Preprocess], Dataset],
    shapes: Mapping[str, Dims],
    options: TaskOptions,
    convention: Preprocess,
    count: int,
) -> float | None:
    """Return the main metric on a draw of the labelled samples, higher being better, or None if it is near chance."""
    data = open_under(convention).split(count)[0]
    reference = Reference(runner, partial(batching.batches, data, shapes), len(data), data.inputs)
    first = [reference.case(next(iter(reference.batches())))]
    tasks = TaskSet.of(replace(options, metric=None), data, first, runner.outputs, None)
    card = Scorecard(tasks, has_reference=False)
    with progress.track("Scoring a convention", len(data)) as advance:
        Evaluator(replace(reference, runner=None), {}, tasks).tally(runner, advance, card)
    by_task, metrics = card.summary()
    assert tasks.labelled  # or the labels have been refused
    found = by_task[tasks.labelled]
    value = metrics[found.metric].value if found.metric else None
    if value is None or found.near_chance or not math.isfinite(value):
        return None
    return value if found.higher_is_better else -value
