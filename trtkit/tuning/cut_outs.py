"""The blocks that a model repeats, and trying a change on three of them, where the whole is slow to build."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtkit.core.errors import TrtkitError
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of, tensors
from trtkit.graph.layers import Product
from trtkit.graph.ops import floats
from trtkit.pipeline.storage.recipes import for_optimized, for_original
from trtkit.pipeline.storage.tuned_plan import TUNED_OPTIONS
from trtkit.search.fastest import DUEL_ROUNDS, Choice, Trial, beats, in_turns
from trtkit.tuning.candidates import Candidates
from trtkit.tuning.timing import stopwatch

LEAST_REPEATS = 6  # so that three of them are no more than half
LONGEST_BLOCK = 32  # layers; a transformer's block has about six
log = logging.getLogger(__name__)

SLOW_BUILD_SECONDS = 30  # below this, building two cut-outs would save little over building the whole


def role_of(workload: Workload, layer: Product) -> Hashable:
    """Return what a layer has in common with its like in the other repeats of a block."""
    return layer.op_type, layer.shape, layer.groups, layer.strides, layer.dilations, workload.sizes[layer.input]


def longest_repeat(roles: Sequence[Hashable]) -> range:
    """Return where each repeat starts, for the block whose repeats cover most of the layers."""
    best = range(0)
    for period in range(1, min(LONGEST_BLOCK, len(roles) // LEAST_REPEATS) + 1):
        start = 0
        for index in range(period, len(roles) + 1):
            if index == len(roles) or roles[index] != roles[index - period]:
                count = (index - start) // period
                if count >= LEAST_REPEATS and count * period > len(best) * best.step:
                    best = range(start, start + count * period, period)
                start = index - period + 1
    return best


def cut_out(workload: Workload) -> Workload | None:
    """Wire the second repeat to the last, if that takes away half of the layers. The result is only for timing."""
    layers = list(workload.layers.values())
    starts = longest_repeat([role_of(workload, layer) for layer in layers])
    if not starts or 2 * (starts[-1] - starts[2]) < len(layers):
        return None
    model = workload.model.clone()
    nodes = list(model.graph)
    place = {name_of(node): index for index, node in enumerate(nodes)}
    second, third, previous, last = (place[layers[starts[index]].name] for index in (1, 2, -2, -1))
    given, taken = _handed_on(nodes[second:third], nodes[third:]), _handed_on(nodes[previous:last], nodes[last:])
    if not given or list(map(_form, given)) != list(map(_form, taken)):
        return None
    sources = dict(zip(taken, given, strict=True))
    for node in nodes[last:]:
        for index, value in enumerate(node.inputs):
            if value in sources:
                node.replace_input_with(index, sources[value])
    RemoveUnusedNodesPass()(model)
    shorter = replace(workload, model=model)
    # Something else may read the repeats in between, as a head does that takes several of their results.
    return shorter if 2 * len(shorter.layers) <= len(layers) else None


def _handed_on(block: Sequence[ir.Node], rest: Sequence[ir.Node]) -> list[ir.Value]:
    read = {value for node in rest for value in node.inputs}
    return [value for node in block for value in floats(node.outputs) if value in read]


def _form(value: ir.Value) -> object:
    maker = value.producer()
    return maker and maker.op_type, [size if isinstance(size, int) else None for size in value.shape or ()]


class CutOuts:
    """Times changes on cut-outs. Each choice's is built once."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self._engine = cache(self._build)

    def refusal(self, choice: Choice, in_time: Callable[[], bool]) -> Trial | None:
        """Return the trial, if a cut-out shows that the choice's last change does not pay."""
        if not self._can_tell(choice):
            return None
        engines = []
        for each in (choice, choice.parent):
            if not in_time() or (engine := self._engine(each)) is None:
                return None
            engines.append(engine)
        ours, theirs = in_turns([stopwatch(self._candidates.first, engine) for engine in engines], DUEL_ROUNDS)
        if beats(ours, theirs):
            return None
        ratio = sum(ours) / sum(theirs)
        return Trial(choice, "unpromising", f"on three of the blocks, it takes {ratio:.2f} of the time")

    def _can_tell(self, choice: Choice) -> bool:
        base = self._candidates.journal.trial(Choice(choice.base))
        if not choice.changes or not base or base.outcome != "met" or base.seconds < SLOW_BUILD_SECONDS:
            return False
        change = choice.changes[-1]
        if change.kind in TUNED_OPTIONS or not (shorter := cut_out(self._candidates.get(choice.parent).workload)):
            return False
        present = {*tensors(shorter.model), *shorter.work, *map(name_of, shorter.model.graph)}
        return change.kind == "skip" or not present.isdisjoint(change.names)

    def _build(self, choice: Choice) -> bytes | None:
        whole = self._candidates.get(choice)
        if shorter := cut_out(whole.workload):
            recipe = for_optimized(for_original(whole.recipe, whole.workload), shorter)
            try:
                return self._candidates.build(choice, replace(whole, workload=shorter, recipe=recipe)).engine
            except TrtkitError as error:
                log.info("The whole model is built, since a cut-out of it cannot be: %s", error)
        return None
