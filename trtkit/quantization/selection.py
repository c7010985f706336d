"""Which nodes the user's options put in which precision."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtkit.core import names
from trtkit.core.options import Precision
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import name_of
from trtkit.graph.layers import find_layers
from trtkit.quantization.formats import Format
from trtkit.quantization.plan import Plan


@dataclass(frozen=True)
class Selection:
    """`not_int8` maps nodes to the reason. `only_half` is None when every node may go to half precision."""

    not_int8: dict[str, str]
    int8: set[str]
    fp32: set[str]
    only_half: set[str] | None


def select(model: ir.Model, precision: Precision) -> Selection:
    """A later `--layer-precision` overrides an earlier one, and the `--keep` options override them all."""
    nodes = [name_of(node) for node in model.graph.all_nodes()]
    kinds = {
        name: kind
        for glob, kind in precision.layer_precision.items()
        for name in names.select([glob], nodes, "--layer-precision", "node")
    }
    not_int8 = {name: f"--layer-precision {kind}" for name, kind in kinds.items() if kind != "int8"}
    not_int8 |= dict.fromkeys(names.select(precision.keep_float, nodes, "--keep-float", "node"), "--keep-float")
    kept = names.select(precision.keep_fp32, nodes, "--keep-fp32", "node")
    not_int8 |= dict.fromkeys(kept, "--keep-fp32")
    return Selection(
        not_int8,
        int8={name for name, kind in kinds.items() if kind == "int8"},
        fp32={*kept, *(name for name, kind in kinds.items() if kind == "fp32")},
        only_half=None
        if precision.fp16 or precision.bf16
        else {n for n, kind in kinds.items() if kind == precision.half},
    )


def plan_layers(
    model: ir.Model, format: Format, passed_over: Mapping[str, str], selection: Selection, attention: bool
) -> Plan:
    """Every layer that can be is quantized, unless a glob forbids it, or it is `passed_over` and no glob asks.

    An attention block is one layer, which answers to the names of its products and its Softmax. Without `attention`,
    it is quantized only if a glob asks.
    """
    layers, unfit = find_layers(model)
    asked, forbidden = set(selection.int8), dict(selection.not_int8)
    chosen = {name: layer.origin for name, layer in layers.items()}
    for block in find_attention(model):
        if asked.intersection(block.node_names):
            asked.add(block.name)
        if attention or block.name in asked:
            chosen[block.name] = block.name
            if reason := next(filter(None, map(forbidden.get, block.node_names)), None):
                forbidden[block.name] = reason
    in_order = [chosen[node.name] for node in model.graph if node.name in chosen]
    passed_over = {name: why for name, why in passed_over.items() if name in in_order and name not in asked}
    return Plan(dict.fromkeys(in_order, format), unfit).with_float(passed_over).with_float(forbidden)
