"""Giving every output a task: the one that the user names, or the one that it looks like."""

from collections.abc import Iterable, Mapping, Sequence

from trtkit.core.errors import InputError
from trtkit.core.names import listing, suggest
from trtkit.core.shapes import Dims, show
from trtkit.evaluation.metric import Agreement, Loss
from trtkit.evaluation.sample import Case
from trtkit.evaluation.task import Output, Task
from trtkit.evaluation.tasks import TASKS
from trtkit.evaluation.tasks.classify import TopClassAgreement, TopClassLoss, find_class_scores
from trtkit.evaluation.tasks.decoded import find_decoded
from trtkit.evaluation.tasks.tensor import Tensor

Chosen = Mapping[Task, str]
"""Tasks, each with how it was chosen: `given`, `detected` or `unsure`."""


def seen_outputs(cases: Sequence[Case], names: Iterable[str]) -> list[Output]:
    """Return these outputs of the reference, as the cases' samples show them."""
    pairs = [(sample, case.want) for case in cases for sample in case.samples]
    placement = pairs[0][0].placement
    found = []
    for name in names:
        padded = all(sample.is_padded(sample.part(arrays[name])) for sample, arrays in pairs)
        parts = [sample.unpadded(arrays[name]) if padded else sample.part(arrays[name]) for sample, arrays in pairs]
        found.append(Output(name, parts, placement.canvas if placement else None, padded))
    return found


def find_agreements(case: Case, shapes: Mapping[str, Dims], tasks: Chosen, detected: Chosen) -> list[Agreement]:
    """Return the agreements that hold the tensors in `shapes`. A detector's boxes also hold what goes into its NMS.

    Random data has no `tasks`, but the boxes of one that is `detected` still show a collapse.
    """
    tasks = tasks or {task: how for task, how in detected.items() if task.has_boxes}
    own = [task.agreement for task in tasks if task.has_boxes or shapes.keys() >= set(task.outputs)]
    return [*filter(None, own), *map(TopClassAgreement, find_class_scores(case, shapes, tasks))]


def find_losses(cases: Sequence[Case], shapes: Mapping[str, Dims], tasks: Chosen, detected: Chosen) -> list[Loss]:
    """Return the losses that a search follows. They are those of the tasks `detected` in the tensors of `shapes`."""
    losses = [loss for task in detected if (loss := task.search_loss(cases))]
    of_boxes = [loss for loss in losses if loss.of_boxes]
    return of_boxes[:1] or [*losses, *map(TopClassLoss, find_class_scores(cases[0], shapes, tasks)[:1])]


def find_tasks(outputs: Sequence[Output], kinds: Mapping[str, str], implied: str | None = None) -> Chosen:
    """Give each output a task, in order. A kind with no name, or `implied` by labels, is for those that suit it."""
    free = {output.name: output for output in outputs}
    decoded = find_decoded(outputs, kinds.get("", implied))
    if decoded and all(kind == decoded.kind and name in ("", *decoded.outputs) for name, kind in kinds.items()):
        others: Chosen = {Tensor(output): "unsure" for output in outputs if output.name not in decoded.outputs}
        return {decoded: "given" if kinds else "detected", **others}
    named: dict[Task, str] = {}
    for name, kind in kinds.items():
        if name and name not in (known := [output.name for output in outputs]):
            raise InputError(f"--task '{name}:{kind}' names no output. {suggest(name, known)}")
        if name in free:
            # A detector answers to the name of any of its outputs.
            partners = [output for output in free.values() if kinds.get(output.name, kind) == kind]
            leaders = [free[name], *(partners if TASKS[kind].has_boxes else ())]
            found = (TASKS[kind].find(each, _without(partners, each), True) for each in leaders)
            task = next((task for task in found if task and name in task.outputs), None)
            if task is None:
                raise _misfit(f"--task {name}:{kind}", kind, [free[name]])
            named[task] = "given"
            free = {key: output for key, output in free.items() if key not in task.outputs}
    rest = list(free.values())
    chosen = _detect(rest)
    if kind := kinds.get("", ""):
        chosen = _insist(kind, rest, chosen)
        if not any(task.kind == kind for task in (*named, *chosen)):
            raise _misfit(f"--task {kind}", kind, rest or outputs)
        chosen = {task: "given" if task.kind == kind else how for task, how in chosen.items()}
    elif implied and not any(task.is_a(implied) for task in (*named, *chosen)):
        chosen = _insist(implied, rest, chosen)
    order = [output.name for output in outputs]
    return dict(sorted({**named, **chosen}.items(), key=lambda item: order.index(item[0].outputs[0])))


def _without(outputs: Sequence[Output], one: Output) -> list[Output]:
    return [output for output in outputs if output is not one]


def _claim(kind: str, outputs: Sequence[Output], given: bool) -> tuple[list[Task], list[Output]]:
    """Return the tasks of one kind, and the outputs that they leave."""
    tasks, free = [], list(outputs)
    for output in outputs:
        if any(output is each for each in free) and (task := TASKS[kind].find(output, _without(free, output), given)):
            tasks.append(task)
            free = [each for each in free if each.name not in task.outputs]
    return tasks, free


def _detect(outputs: Sequence[Output]) -> Chosen:
    chosen: dict[Task, str] = {Tensor(output): "unsure" for output in outputs if output.is_cache}
    outputs = [output for output in outputs if not output.is_cache]
    for kind in TASKS:
        if TASKS[kind].has_boxes or TASKS[kind].beside_boxes or not any(task.has_boxes for task in chosen):
            tasks, outputs = _claim(kind, outputs, given=False)
            chosen |= dict.fromkeys(tasks, "unsure" if kind == "tensor" else "detected")
    return chosen


def _insist(kind: str, outputs: Sequence[Output], detected: Chosen) -> Chosen:
    """Give a kind that no output looks like to those whose task was unsure, or failing that to any that fit."""
    if kind != "tensor" and any(task.kind == kind for task in detected):
        return detected
    unsure = {task.outputs[0] for task, how in detected.items() if how == "unsure" and kind != "tensor"}
    fitting = [output for output in outputs if kind == "tensor" or not output.is_cache]
    for candidates in ([output for output in fitting if output.name in unsure], fitting):
        if tasks := _claim(kind, candidates, given=True)[0]:
            taken = {name for task in tasks for name in task.outputs}
            return {**dict.fromkeys(tasks, "detected"), **_detect([each for each in outputs if each.name not in taken])}
    return detected


def _misfit(option: str, kind: str, outputs: Sequence[Output]) -> InputError:
    shapes = listing(f"'{output.name}' ({output.parts[0].dtype} {show(output.shape)})" for output in outputs)
    return InputError(
        f"{option} does not fit {shapes}: that is no form of {kind} that trtkit knows. "
        "Choose another task, or score it yourself with --metric."
    )
