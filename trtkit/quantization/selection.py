"""Which nodes the user's options put in which precision."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtkit.core import names
from trtkit.core.errors import InputError
from trtkit.core.reasons import InFloat, Reason
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import name_of
from trtkit.graph.layers import find_layers
from trtkit.graph.modules import nodes_by_module, nodes_for
from trtkit.quantization.formats import FORMATS, Format
from trtkit.quantization.plan import Plan
from trtkit.spec.options import QUANTIZED, Precision


@dataclass(frozen=True)
class Selection:
    """The nodes that the user's globs name.

    `unquantized` maps nodes to the option that asks for it, and `quantized` to the format that a glob asks for.
    `half` has those that a glob puts in half precision, and `only_half` is None when every node may go there.
    """

    unquantized: dict[str, InFloat]
    quantized: dict[str, Format]
    fp32: set[str]
    half: set[str]
    only_half: set[str] | None


def select(model: ir.Model, precision: Precision, removed: Sequence[str]) -> Selection:
    """Match the globs of the precision options against the model's nodes.

    A later `--layer-precision` overrides an earlier one, and the `--keep` options override them all.
    A glob may name the user's nodes that were `removed`, to no effect. One that matches no node's name is matched
    against the paths of the torch modules.
    """
    nodes = dict.fromkeys(name_of(node) for node in model.graph.all_nodes())

    def matching(globs: Iterable[str], option: str) -> list[str]:
        known, chosen = [*nodes, *removed], set()
        for glob in globs:
            if not (found := nodes_for(glob, known, model)):
                offer = names.suggest(glob, [*known, *nodes_by_module(model)])
                raise InputError(f"{option} '{glob}' matches no node. {offer}")
            chosen.update(found)
        return [name for name in nodes if name in chosen]

    asked = precision.layer_precision.items()
    kinds = {name: kind for glob, kind in asked for name in matching([glob], "--layer-precision")}
    unquantized = {name: f"--layer-precision {kind}" for name, kind in kinds.items() if kind not in QUANTIZED}
    unquantized |= dict.fromkeys(matching(precision.keep_float, "--keep-float"), "--keep-float")
    kept = matching(precision.keep_fp32, "--keep-fp32")
    unquantized |= dict.fromkeys(kept, "--keep-fp32")
    half = {name for name, kind in kinds.items() if kind == precision.half}
    return Selection(
        {name: InFloat(Reason.OPTION, option) for name, option in unquantized.items()},
        quantized={name: FORMATS[kind] for name, kind in kinds.items() if kind in QUANTIZED},
        fp32={*kept, *(name for name, kind in kinds.items() if kind == "fp32")},
        half=half,
        only_half=None if precision.fp16 or precision.bf16 else half,
    )


def plan_layers(
    model: ir.Model, format: Format, passed_over: Mapping[str, str], selection: Selection, attention: bool
) -> Plan:
    """Quantize every layer that can be, unless a glob forbids it, or it is `passed_over` and no glob asks.

    It gets `format`, or the one that a glob asks for, if it can take that. An attention block is one layer, which
    answers to the names of its products and its Softmax. Without `attention`, it is quantized only if a glob asks.
    """
    layers, unfit = find_layers(model)
    asked, forbidden = dict(selection.quantized), dict(selection.unquantized)
    chosen = {name: layer.origin for name, layer in layers.items()}
    for layer in layers.values():
        if obstacle := asked.get(layer.origin, format).obstacle(layer):
            forbidden.setdefault(layer.origin, InFloat(Reason.PLACEMENT, obstacle))
    for block in find_attention(model):
        own = [each for name in block.node_names if (each := asked.pop(name, None)) and not each.weights_only]
        if own:
            asked[block.name] = own[0]
        if attention or own:
            chosen[block.name] = block.name
            if reason := next(filter(None, map(forbidden.get, block.node_names)), None):
                forbidden[block.name] = reason
    in_order = [chosen[node.name] for node in model.graph if node.name in chosen]
    passed_over = {name: why for name, why in passed_over.items() if name in in_order and name not in asked}
    quantized = {name: asked.get(name, format) for name in in_order}
    return Plan(quantized, _by_placement(unfit)).with_reasons(_by_placement(passed_over) | forbidden)


def _by_placement(rules: Mapping[str, str]) -> dict[str, InFloat]:
    return {name: InFloat(Reason.PLACEMENT, rule) for name, rule in rules.items()}
