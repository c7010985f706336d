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
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.graph.lowerings import Lowering
from trtkit.graph.opsets import opset_of, upgrade
from trtkit.graph.passes import LEAST_OPSET
from trtkit.graph.widening import widen

log = logging.getLogger(__name__)

MAX_ROUNDS = 16  # a round can settle more for the next, as a branch that is inlined does for those inside it
_LAYER_NORM_OPSET = 17


def lower(
    workload: Workload, lowerings: Sequence[Lowering], profiles: Sequence[ShapeProfile], within_ranges: bool
) -> Workload:
    """Return the workload with a model that TensorRT has every operator for, as far as the passes can make it so.

    A pass may rely on a size that the `profiles` fix, which then becomes static. See `Settled` for `within_ranges`.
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
            try:
                rewritten, count, fixed = each.apply(model, profiles, within_ranges)
            except Exception as error:  # a malformed node may raise anything, and is for the parser to explain
                log.warning("The rewrite of %s is dropped, since it failed: %s", each.name, error)
                pending.remove(each)
                continue
            if not count:
                continue
            if change := _change(workload.runnable, workload.model, rewritten, shapes):
                log.warning("The rewrite of %s is dropped, since it %s.", each.name, change)
                pending.remove(each)
                continue
            if fixed:
                sizes = listing(f"axis {axis} of '{name}' at {size}" for (name, axis), size in fixed.items())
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
