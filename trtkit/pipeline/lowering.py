"""Running the passes that a build needs, and holding each to the model's answers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtkit.core.arrays import Arrays
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import listing
from trtkit.core.shapes import Dims, ShapeProfile
from trtkit.execution.equivalence import changed_output, is_random, trial_feed
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.settled import SettledByProfiles
from trtkit.execution.workload import Workload
from trtkit.graph.dimensions import fix_sizes
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.opsets import opset_of, upgrade
from trtkit.graph.passes import LEAST_OPSET
from trtkit.graph.passes.lowerings import Lowering
from trtkit.graph.widening import widen

log = logging.getLogger(__name__)

MAX_ROUNDS = 16  # a round can settle more for the next, as a branch that is inlined does for those inside it
_LAYER_NORM_OPSET = 17

Axis = tuple[str, int]
"""An input's name and one of its axes."""


def lower(workload: Workload, lowerings: Sequence[Lowering], may_fix_sizes: bool) -> Workload:
    """The workload with a model that TensorRT has every operator for, as far as the passes can make it so.

    A pass may rely on a size that the profiles fix, if it `may_fix_sizes`. That size then becomes static.
    """
    model, rewrites = workload.model, dict[str, int]()
    # onnxruntime's optimizer writes LayerNormalization into opsets that do not have it.
    early = opset_of(model) < _LAYER_NORM_OPSET and any(n.op_type == "LayerNormalization" for n in model.graph)
    if not (early or any(_wanted(model, each) for each in lowerings)):
        return workload
    try:
        model = upgrade(model, _LAYER_NORM_OPSET if early else LEAST_OPSET)
    except InputError as error:
        log.info("The model is not rewritten. %s", error)
        return workload
    shapes = {name: ranges.opt for name, ranges in workload.profiles[0].items()}
    pending = list(lowerings)
    for _ in range(MAX_ROUNDS):
        before = model
        for each in list(pending):
            if not _wanted(model, each):
                continue
            settled = SettledByProfiles(workload.runnable(model), workload.profiles)
            try:
                rewritten, count = each.apply(model, settled)
            except Exception as error:  # a malformed node may raise anything, and is for the parser to explain
                log.warning("The rewrite of %s is dropped, since it failed: %s", each.name, error)
                pending.remove(each)
                continue
            relied_on = _sizes_relied_on(model, settled, workload.profiles) if count else {}
            if not count or (relied_on and not may_fix_sizes):
                continue
            if change := _change(workload.runnable, workload.model, rewritten, shapes):
                log.warning("The rewrite of %s is dropped, since it %s.", each.name, change)
                pending.remove(each)
                continue
            if relied_on:
                fix_sizes(rewritten, relied_on)
                sizes = listing(f"axis {axis} of '{name}' at {size}" for (name, axis), size in relied_on.items())
                log.info("The rewrite of %s fixes %s.", each.name, sizes)
            model, rewrites[each.name] = rewritten, rewrites.get(each.name, 0) + count
        if model is before:
            break
    if not (rewrites or early):
        return workload
    present = {node.name for node in model.graph.all_nodes()}
    removed = [name_of(node) for node in workload.model.graph.all_nodes() if node.name not in present]
    return replace(workload, original=model, model=model, rewrites=rewrites, removed_nodes=removed)


def _wanted(model: ir.Model, lowering: Lowering) -> bool:
    return any(map(lowering.matches, model.graph.all_nodes()))


def _sizes_relied_on(model: ir.Model, settled: SettledByProfiles, profiles: Sequence[ShapeProfile]) -> dict[Axis, int]:
    """The dynamic dimensions that the profiles fix, and at other sizes of which a rewrite would be wrong."""
    groups: dict[str | Axis, list[Axis]] = {}
    for spec in input_specs(model):
        ends = [end for profile in profiles for end in (profile[spec.name].min, profile[spec.name].max)]
        for axis, size in enumerate(spec.shape):
            if size < 0 and len({end[axis] for end in ends}) == 1:
                groups.setdefault(spec.symbol(axis) or (spec.name, axis), []).append((spec.name, axis))
    shapes, found = {name: ranges.opt for name, ranges in profiles[0].items()}, dict[Axis, int]()
    for axes in groups.values():
        size = shapes[axes[0][0]][axes[0][1]]
        # Exporters treat a batch of one apart.
        others = {2 * size, 1} - {size} if any(axis == 0 for _, axis in axes) else {2 * size}
        if not all(settled.holds_at(_resized(shapes, axes, other)) for other in others):
            found |= dict.fromkeys(axes, size)
    return found


def _resized(shapes: Mapping[str, Dims], axes: Sequence[Axis], size: int) -> dict[str, Dims]:
    return {
        name: tuple(size if (name, axis) in axes else old for axis, old in enumerate(shape))
        for name, shape in shapes.items()
    }


def _change(
    runnable: Callable[[ir.Model], ir.Model], original: ir.Model, rewritten: ir.Model, shapes: Mapping[str, Dims]
) -> str | None:
    """How the answers differ, if they do. In half precision the two would round at different places."""

    def answers(model: ir.Model) -> Arrays:
        widen(model := runnable(model).clone())
        return OnnxRunner(model).run(trial_feed(model, shapes))

    try:
        if is_random(original):
            raise TrtkitError("Its outputs are random.")
        expected = answers(original)
    except TrtkitError as error:
        log.info("The rewritten model is not compared with the original. %s", error)
        return None
    try:
        name = changed_output(answers(rewritten), expected)
    except TrtkitError as error:
        return f"breaks the model: {str(error).rstrip('.')}"
    return name and f"changes '{name}'"
