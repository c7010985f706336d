"""Where Q/DQ pairs go, so that TensorRT can fuse them away."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtkit.core.shapes import Dims
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import constant, name_of
from trtkit.graph.excitation import Excitation, excitation_at
from trtkit.graph.layers import WeightedLayer, before_layers, find_layers, is_large_depthwise
from trtkit.graph.origins import origins_of
from trtkit.graph.patterns import only_reader, readers, scalar
from trtkit.quantization.formats import FP8, INT8, Format
from trtkit.quantization.plan import Plan

_ACTIVATIONS = {"Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish", "Mish", "Elu", "BatchNormalization"}
_GATES = {"Sigmoid", "HardSigmoid"}
_AVERAGES = {"AveragePool", "GlobalAveragePool"}
_KEEP_SCALE = {"MaxPool", "Concat"}

# INT8 kernels pad the channels, so a convolution with fewer than these is mostly padding. A stem, which reads a
# picture's own channels, is let through.
MIN_CHANNELS, STEM_CHANNELS = 8, 4
MOST_PASSED_OVER = 0.05  # of the work. Where such layers are more, they are what the user asked to quantize
FP8_FEWEST_CHANNELS, FP8_MOST_TAPS = 17, 32  # as in NVIDIA's own quantizer
# What TensorRT's fused attention kernels take. NVIDIA also lists INT8 heads of 16 and 32, but on an H100 those do not
# fuse, and then take twice as long as in FP16.
FP8_HEADS, INT8_HEAD, INT8_MOST_KEYS = range(9, 257), 64, 512


@dataclass(frozen=True)
class QuantizedInput:
    """An activation that reaches input `index` of `node` through Q/DQ, for the sake of the plan's layer `owner`.

    `tensor` is the name that its range goes by, which is one of the user's. An `optional` pair only makes the engine
    faster, so a cache or the user's ranges need not cover it.
    """

    tensor: str
    node: str
    index: int
    owner: str
    optional: bool = False


@dataclass(frozen=True)
class Placement:
    """The quantized layers and inputs of a model. Each set in `ties` holds tensors that share one scale."""

    layers: dict[str, WeightedLayer]
    edges: tuple[QuantizedInput, ...]
    ties: tuple[frozenset[str], ...]

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(edge.tensor for edge in self.edges))

    @property
    def required_tensors(self) -> set[str]:
        return {edge.tensor for edge in self.edges if not edge.optional}


def place(model: ir.Model, plan: Plan) -> Placement:
    layers = {name: layer for name, layer in find_layers(model)[0].items() if layer.origin in plan.quantized}
    origins = origins_of(model)
    attention = {block.scores: block for block in find_attention(model) if block.name in plan.quantized}
    order = {node: index for index, node in enumerate(model.graph)}
    # Past the last weighted layer lies the decoding tail, where boxes and scores of unlike sizes meet.
    body = before_layers(model)
    edges: list[QuantizedInput] = []
    fused: dict[ir.Value, str] = {}  # the results that come out of a quantized convolution's kernel, with its name
    for node in model.graph:
        name, result = name_of(node), node.outputs[0]
        if name in layers:
            if not plan.quantized[layers[name].origin].weights_only:
                edges.append(QuantizedInput(origins.of_tensor(layers[name].input), name, 0, layers[name].origin))
            if node.op_type == "Conv":
                fused[result] = layers[name].origin
        elif node in attention:
            block = attention[node]
            edges += [
                QuantizedInput(name_of(value), name_of(reader), index, name) for reader, index, value in block.operands
            ]
        elif origins.is_among(name, plan.float_nodes):
            continue
        elif (source := _activated(node)) in fused or (
            node.op_type == "Mul" and name_of(result).endswith("/rescaled") and (source := _scaled(node)) in fused
        ):
            fused[result] = fused[source]
        elif node.op_type == "Add" and node in body and (edge := _skip_edge(node, fused, order)):
            edges += [edge, *(_branch_edges(node, edge) if plan.quantized[edge.owner] is INT8 else ())]
            fused[result] = edge.owner
        elif (excited := excitation_at(node)) and plan.quantized.get(owner := fused.get(excited.source, "")) is INT8:
            edges += _excitation_edges(excited, owner, layers)
        elif not any(value in fused and plan.quantized[fused[value]] is INT8 for value in node.inputs[:1] if value):
            continue  # only INT8 has kernels that pool and upsample
        elif _is_nearest(node) and node in body and (source := node.inputs[0]) in fused and len(readers(source)) > 1:
            # With one reader in float, the convolution writes FP16, and each other reader quantizes that for itself.
            edges.append(QuantizedInput(name_of(source), name, 0, fused[source], optional=True))
        elif node.op_type in _AVERAGES and node in body and (source := node.inputs[0]) in fused and _used_once(source):
            edges.append(QuantizedInput(name_of(source), name, 0, fused[source]))
    return Placement(layers, tuple(edges), _ties(model, {edge.tensor for edge in edges}))


def not_worth_it(
    format: Format, layers: Mapping[str, WeightedLayer], sizes: Mapping[str, int], work: Mapping[str, float]
) -> dict[str, str]:
    """Return the layers that the format would not speed up. `sizes` has each input's elements per sample."""
    reasons = {}
    for index, layer in enumerate(() if format.weights_only else layers.values()):
        stem = index == 0 and layer.inputs <= STEM_CHANNELS
        if layer.is_convolution and (layer.outputs < MIN_CHANNELS or (layer.inputs < MIN_CHANNELS and not stem)):
            reasons[layer.origin] = f"too narrow to gain from {format}"
        elif sizes[layer.input] == layer.inputs:
            reasons[layer.origin] = f"a matrix-vector product gains nothing from {format}"
    return reasons if sum(work[name] for name in reasons) <= MOST_PASSED_OVER * sum(work.values()) else {}


def quicker_in_half(layers: Iterable[WeightedLayer]) -> dict[str, str]:
    """Return the large depthwise convolutions, which the optimizer groups for half precision's tensor cores."""
    large = (layer for layer in layers if layer.op_type == "Conv" and is_large_depthwise(layer.shape, layer.groups))
    return {layer.origin: "a large depthwise kernel is quicker in half precision" for layer in large}


def without_fp8_kernel(layers: Iterable[WeightedLayer]) -> dict[str, str]:
    """Return the convolutions that NVIDIA's own quantizer keeps out of FP8."""
    reasons = {}
    for layer in layers:
        if layer.op_type == "ConvTranspose":
            reasons[layer.origin] = "FP8 is not for transposed convolutions"
        elif layer.groups > 1:
            reasons[layer.origin] = "FP8 is not for grouped convolutions"
        elif layer.is_convolution and (min(layer.shape[:2]) < FP8_FEWEST_CHANNELS or layer.taps > FP8_MOST_TAPS):
            reasons[layer.origin] = "FP8 is for convolutions of over 16 channels and up to 32 taps"
    return reasons


def unfusable_in_fp8(model: ir.Model) -> dict[str, str]:
    """Return the attention blocks that have more than a scale and then an Add between the product and the Softmax."""
    reason, fused = "FP8 attention fuses only with one scale and one added mask", ("", "*", "+", "*+")
    signs = {"Mul": "*", "Div": "*", "Add": "+", "Cast": "", "Identity": "", "Reshape": ""}
    steps = {block.name: (signs.get(node.op_type, "?") for node in block.masking) for block in find_attention(model)}
    return {name: reason for name, each in steps.items() if "".join(each) not in fused}


def unfusable_attention(format: Format, keys: Mapping[str, Dims]) -> dict[str, str]:
    """Return the blocks that TensorRT has no fused kernel for. `keys` has the shape of each one's transposed keys."""
    if format is FP8:
        unfit = (name for name, shape in keys.items() if len(shape) < 3 or shape[-2] not in FP8_HEADS)
        return dict.fromkeys(unfit, "FP8 attention fuses only for heads of over 8 and up to 256")
    return {
        name: "INT8 attention fuses only for heads of 64 and up to 512 keys"
        for name, shape in keys.items()
        if len(shape) < 3 or shape[-2] != INT8_HEAD or shape[-1] > INT8_MOST_KEYS
    }


def _used_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _activated(node: ir.Node) -> ir.Value | None:
    """Return the input of an activation function that ends in this node."""
    if node.op_type in _ACTIVATIONS:
        return node.inputs[0]
    if node.op_type == "Mul":  # SiLU and hard-swish are x * gate(x)
        for value, gate in (node.inputs, node.inputs[::-1]):
            maker = gate.producer() if gate else None
            if maker and maker.op_type in _GATES and maker.inputs[0] is value:
                return value
    return None


def _scaled(node: ir.Node) -> ir.Value | None:
    """Return what SmoothQuant's Mul scales, which is still a part of the activation before it."""
    return node.inputs[0] if constant(node.inputs[1]) is not None else None


def _skip_edge(add: ir.Node, fused: dict[ir.Value, str], order: dict[ir.Node, int]) -> QuantizedInput | None:
    """Return the skip input to quantize.

    A residual Add joins the kernel of the convolution on one side if the other side arrives in INT8.
    """
    first, second = add.inputs
    assert first is not None and second is not None
    if first is second or first.const_value is not None or second.const_value is not None or _broadcasts(first, second):
        return None
    sides = [(index, value) for index, value in enumerate((first, second)) if value in fused and _used_once(value)]
    if not sides:
        return None
    index, branch = max(sides, key=lambda side: (len(list(_chain(side[1]))), order[next(_chain(side[1]))]))
    return QuantizedInput(name_of((second, first)[index]), name_of(add), 1 - index, fused[branch])


def _branch_edges(add: ir.Node, skip: QuantizedInput) -> list[QuantizedInput]:
    """Return the branch's input too, where that pays.

    After an activation, as in YOLO, the Add cannot join the convolution. It is then quickest wholly in INT8.
    """
    branch = add.inputs[1 - skip.index]
    assert branch is not None
    if (last := branch.producer()) is None or last.op_type == "BatchNormalization" or _activated(last) is None:
        return []
    return [QuantizedInput(name_of(branch), name_of(add), 1 - skip.index, skip.owner, optional=True)]


def _excitation_edges(block: Excitation, owner: str, layers: Mapping[str, WeightedLayer]) -> list[QuantizedInput]:
    """Return the inputs that keep a squeeze-excitation block's feature map in INT8, if its result is quantized anyway.

    A depthwise kernel and a pool read INT8 only if they also write it, and the Mul only if both its inputs are INT8.
    """
    result = block.scaling.outputs[0]
    if (add := only_reader(result, "Add")) and scalar(add.inputs[1]) is not None:  # which centres it
        result = add.outputs[0]
    if not all(name_of(node) in layers for node in readers(result)):
        return []
    pooled = [use for use in block.pool.outputs[0].uses() if name_of(use.node) not in layers]
    uses = [(block.pool, 0), (block.scaling, 0), (block.scaling, 1), *pooled]
    read = ((node.inputs[index], name_of(node), index) for node, index in uses)
    return [QuantizedInput(name_of(value), name, index, owner, optional=True) for value, name, index in read if value]


def _is_nearest(node: ir.Node) -> bool:
    return node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"


def _chain(value: ir.Value | None) -> Iterator[ir.Node]:
    """Yield the nodes that lead to a value, back to the nearest fork. A block's branch is longer than its shortcut."""
    while value is not None and (node := value.producer()):
        yield node
        value = _activated(node) or (node.inputs[0] if node.inputs else None)
        if value is None or (len(value.uses()) > 1 and node.op_type != "Mul"):
            return


def _broadcasts(first: ir.Value, second: ir.Value) -> bool:
    if first.shape is None or second.shape is None:
        return False
    pairs = zip(first.shape[1:], second.shape[1:], strict=False)
    return len(first.shape) != len(second.shape) or any(a != b and 1 in (a, b) for a, b in pairs)


def _ties(model: ir.Model, quantized: set[str]) -> tuple[frozenset[str], ...]:
    """Group the tensors that share a scale.

    TensorRT moves a Q back through MaxPool and Concat, and requantizes where it meets another scale.
    """
    upstream: dict[str, set[str]] = {}
    groups: dict[str, frozenset[str]] = {}
    for node in model.graph:
        if node.op_type in _KEEP_SCALE:
            inputs = {name_of(value) for value in node.inputs if value is not None}
            result = name_of(node.outputs[0])
            upstream[result] = (inputs & quantized).union(*(upstream.get(name, ()) for name in inputs))
            if result in quantized and upstream[result]:
                group = frozenset({result}).union(*(groups.get(name, {name}) for name in upstream[result]))
                groups.update(dict.fromkeys(group, group))
    return tuple(dict.fromkeys(groups.values()))
