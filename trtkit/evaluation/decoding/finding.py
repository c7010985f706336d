"""Choosing a model's back end, by the task that its outputs have on a few samples."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, get_args

from trtkit.core.ends import BENCHMARK_CONFIDENCE, DETECTIONS, BackEnd
from trtkit.core.errors import InputError
from trtkit.core.names import listing, select
from trtkit.core.serialization import plain
from trtkit.core.shapes import show
from trtkit.data.dataset import batch_inputs
from trtkit.evaluation.boxes.geometry import CONFIDENT
from trtkit.evaluation.decoding.detections import BoxHead
from trtkit.evaluation.recognition import seen_outputs
from trtkit.evaluation.sample import Case
from trtkit.evaluation.task import Output, Task
from trtkit.evaluation.task_set import FIRST_SAMPLES, TaskSet
from trtkit.evaluation.tasks.detect import AGREEMENT_OVERLAP, MAX_BOXES, Detect
from trtkit.evaluation.tasks.embed import Embed
from trtkit.evaluation.tasks.instances import Instances
from trtkit.evaluation.tasks.pose import Pose
from trtkit.evaluation.vectors import are_probabilities
from trtkit.execution.workload import Workload
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.ends.own_nms import OwnNms
from trtkit.graph.ends.vectors import Pooling, VectorHead
from trtkit.graph.lowerings.partial_sort import MAX_K
from trtkit.graph.sizes import SIZED_BY_DATA
from trtkit.spec.options import BuilderOptions, flag
from trtkit.spec.tasks import TaskOptions

log = logging.getLogger(__name__)

# That enter NMS, which compares every pair. On 128 COCO pictures YOLOv8n has at most 339 from a score of 0.1, and on
# nine in ten under 1,800 from 0.001.
CANDIDATES = 1024
BEST_CLASSES = 5
_EXTRAS = {"pose": ("keypoints",), "rotated": ("angles",), "instances": ("mask_weights", "prototypes", "prototype_box")}


def find_back_end(workload: Workload, names: Sequence[str], options: TaskOptions) -> BackEnd:
    """Return the back end for the main task of these outputs, with the settings that the workload's options ask for."""
    model, data, asked = workload.model, workload.data, workload.options
    if workload.beyond_cpu:
        raise InputError("--decode must run the model to read its outputs, which come from a plugin. Leave it out.")
    own = None
    if nms := OwnNms.of(model := model.clone()):
        name = name_of(nms.nodes[0].inputs[1])  # type: ignore[arg-type]
        classes = workload.runner(model, [name]).run(next(data.batches(1)).feed)[name].shape[1]
        own = _settings(asked, nms.confidence or CONFIDENT, nms.overlap, classes)
        nms.replace(model, replace(own, confidence=0), classes)  # so that there are boxes, whatever the samples show
    rows = min(2, *(ranges.max[0] for ranges in workload.profiles[0].values() if ranges.max))
    runner = workload.runner(model)
    cases = [
        Case(each, runner.run(each.feed), data.inputs) for each in islice(data.batches(rows), FIRST_SAMPLES // rows)
    ]
    kept = select(asked.extra_outputs, [*runner.outputs], "--extra-output", "tensor")
    tasks = TaskSet.of(replace(options, labels=None, metric=None), data, cases, names, None)
    outputs = {each.name: each for each in seen_outputs([replace(case, mask=tasks.mask) for case in cases], names)}
    task = _main_task(tasks, outputs)
    if isinstance(task, Detect):
        back = _for_boxes(task, workload, cases, own)
    else:
        back = _for_vectors(task, tasks, outputs[task.outputs[0]], asked)
    for name in ("confidence", "overlap", "max_detections"):
        if getattr(asked, name) is not None and getattr(back, name) is None:
            log.warning(
                "%s is not used: this model (%s: %s) has no need of it.", flag(name), task.kind, task.description
            )
    log.info("Decoding %s as %s: %s.", listing(map(repr, task.outputs)), task.kind, task.description)
    if dropped := [name for name in names if name not in (*task.outputs, *kept)]:
        log.info("The engine no longer gives %s. --extra-output keeps an output.", listing(map(repr, dropped)))
    if clash := [name for name in kept if name in back.outputs]:
        raise InputError(f"--extra-output '{clash[0]}' has the name of an output of --decode. Leave it out.")
    return replace(back, head=back.head | {"kept": kept})


def _main_task(tasks: TaskSet, outputs: dict[str, Output]) -> Task:
    """Return the task that is named, or else the first of boxes, an embedding that is already pooled, and the rest."""

    def place(task: Task) -> tuple[bool, ...]:
        # BERT's pooler is no sentence's embedding, though it is one vector.
        pooler = tasks.mask is not None and task.outputs[0] == "pooler_output"
        return not tasks.confirms(task), not task.has_boxes, pooler, isinstance(task, Embed) and task.by_token

    able = [
        task
        for task in tasks.chosen
        if task.has_boxes or task.kind == "embed" or (task.kind in ("classify", "multilabel") and task.classes)
    ]
    able.sort(key=place)
    found = listing(
        f"'{task.outputs[0]}' ({show(outputs[task.outputs[0]].shape)}) is {task.kind}" for task in tasks.chosen
    )
    if not able or (not tasks.confirms(able[0]) and "given" in tasks.chosen.values()):
        raise InputError(
            f"--decode is for detectors, classifiers and embedders, but {found}. Name the task with --task if that is "
            "wrong, or leave out --decode."
        )
    if len(able) > 1 and place(able[0]) == place(able[1]):
        raise InputError(f"--decode gives one task's answers, but {found}. Choose with --task OUTPUT:KIND.")
    return able[0]


def _candidates(most: int, confidence: float) -> int:
    least = CANDIDATES * (2 if confidence < BENCHMARK_CONFIDENCE else 1)
    return min(MAX_K, max(least, CANDIDATES * most // MAX_BOXES))


def _settings(asked: BuilderOptions, confidence: float, overlap: float, classes: int | None) -> BackEnd:
    confidence = confidence if asked.confidence is None else asked.confidence
    most, overlap = asked.max_detections or MAX_BOXES, overlap if asked.overlap is None else asked.overlap
    return BackEnd("detect", DETECTIONS, classes, confidence, overlap, most, _candidates(most, confidence))


def _for_boxes(task: Detect, workload: Workload, cases: Sequence[Case], own: BackEnd | None) -> BackEnd:
    layout, case, specs = task.layout, cases[0], input_specs(workload.model)
    picture = max(specs, key=lambda spec: len(spec.shape))
    if not any(layout.candidates(each.want, sample).have_area.any() for each in cases for sample in each.samples):
        raise InputError(
            "--decode needs boxes to tell their form, and the model finds none. Give --images with objects."
        )
    sample, boxes = case.samples[0], case.want[layout.boxes.output]
    if picture.name not in batch_inputs(specs) or (
        sample.rows > 1 and not layout.picture and len(boxes) != sample.rows
    ):
        raise InputError("--decode needs the batch along the first axis of the model's input and of its boxes.")
    fixed = -1 not in picture.shape[1:] or workload.options.frame is not None
    if layout.strides and not fixed:
        raise InputError("--decode needs one height and width for this head's grid. Export it so, or add --frame.")
    fixed &= not any(node.op_type in SIZED_BY_DATA for node in workload.model.graph.all_nodes())
    planar = picture.shape[1] in (1, 3) or picture.shape[-1] not in (1, 3)
    head = BoxHead(
        layout,
        picture.name,
        ((2, 3) if planar else (1, 2)) if len(picture.shape) == 4 else None,
        len(layout.boxes.of(sample.part(boxes))) if fixed and not layout.picture else None,
        own.classes if own else None,
        task.step if isinstance(task, Pose) else None,
        (task.prototypes, task.axis) if isinstance(task, Instances) else None,
    )
    back = own or _settings(workload.options, CONFIDENT, AGREEMENT_OVERLAP, layout.classes)
    most, candidates = back.max_detections, back.candidates
    assert most and candidates
    if not (own or layout.needs_nms):
        back = replace(back, overlap=None, candidates=most)
    elif head.rows:
        pairs = head.rows * (layout.classes or 1)
        back = replace(back, candidates=min(candidates, max(pairs, most)))
    # An NMS of one class may have been given boxes that are moved apart by their classes.
    classes = None if own and own.classes == 1 else back.classes
    return replace(
        back, task=task.kind, outputs=DETECTIONS + _EXTRAS.get(task.kind, ()), classes=classes, head=plain(head)
    )


def _for_vectors(task: Task, tasks: TaskSet, output: Output, asked: BuilderOptions) -> BackEnd:
    if isinstance(task, Embed):
        width = output.shape[-1] if task.by_token else output.parts[0].size
        pooling: Any = None
        if task.by_token:
            pooling = tasks.info.pooling_mode or ("mean" if output.padded else "cls")
            if pooling not in get_args(Pooling):
                raise InputError(f"--decode cannot pool by {pooling}. Export the model with its pooling.")
            source = tasks.info.sources.get("pooling", "default, since the model's files name none")
            log.info("The tokens' pooling is '%s', by %s.", pooling, source)
        head = VectorHead(output.name, width, pooling=pooling, mask=tasks.mask if output.padded else None)
        return BackEnd(task.kind, ("embedding",), head=plain(head))
    assert task.classes
    width = output.parts[0].size
    rows = output.vectors(output.shape.index(width))
    if task.kind == "multilabel" or width == 1:
        head = VectorHead(output.name, width, None if 0 <= rows.min() <= rows.max() <= 1 else "Sigmoid")
    else:
        head = VectorHead(
            output.name, width, "Softmax" if not are_probabilities(rows) else "Exp" if rows.max() <= 0 else None
        )
    most = min(task.classes, asked.max_detections or (MAX_BOXES if task.kind == "multilabel" else BEST_CLASSES))
    kind = "classify" if width == 1 else task.kind
    return BackEnd(kind, ("classes", "scores"), max(2, width), max_detections=most, head=plain(head))
