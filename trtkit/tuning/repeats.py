"""The blocks that a model repeats, and a cut-out with only three of them, which is quicker to build."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.graph.layers import Product
from trtkit.graph.ops import floats

LEAST_REPEATS = 6  # so that three of them are no more than half
LONGEST_BLOCK = 32  # layers; a transformer's block has about six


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
