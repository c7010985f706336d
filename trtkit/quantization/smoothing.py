"""Evening out a tensor's channels before it is quantized, with the inverse folded into the weights that read it.

One scale serves all channels of an activation, so a few large channels leave the rest with a level or two. The float
model computes the same afterwards. A tensor whose values change is renamed, so that nobody compares it with the old.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.moments import Moments
from trtkit.core.arrays import Array
from trtkit.graph.edit import Editor, constant, name_of, operand, tensors
from trtkit.graph.layers import WeightedLayer, describe, is_weighted, weight_of
from trtkit.quantization.placement import Placement

_COMMUTE = {"Relu", "LeakyRelu", "PRelu", "MaxPool"}  # f(k * x) == k * f(x) for k > 0
# The exponents of a channel's peak and of its largest weight, and the floor under peaks relative to the median.
_CHOICES = [
    (*exponents, floor) for exponents in ((0.5, 0), (0.75, 0), (1, 0), (0.5, 0.5), (0.75, 0.25)) for floor in (1e-4, 1)
]

Fold = tuple[ir.Node, int, int]
"""A node, the index of a constant input, and the axis of that constant which runs over channels."""


def rescaled_name(tensor: str) -> str:
    return f"{tensor}/rescaled"


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, WeightedLayer]]:
    for node, index in value.uses():
        if index == 0 and node.graph is value.graph and is_weighted(node):
            layer = describe(node)
            if isinstance(layer, WeightedLayer) and layer.op_type != "ConvTranspose":
                yield node, layer


def _folds(value: ir.Value, reader: WeightedLayer) -> tuple[list[Fold], list[ir.Value]] | None:
    """The constants upstream that can absorb a factor per channel, and the tensors that then change."""
    folds: list[Fold] = []
    changed: list[ir.Value] = []
    allowed_uses = len(list(_readers(value)))
    while (node := value.producer()) and len(value.uses()) == allowed_uses and not value.is_graph_output():
        if node.domain or value is not node.outputs[0]:
            return None
        changed.append(value)
        allowed_uses = 1
        fixed = [index for index, given in enumerate(node.inputs) if constant(given) is not None]
        if node.op_type in _COMMUTE and (reader.is_convolution or node.op_type != "MaxPool"):
            source = node.inputs[0]
        elif node.op_type in ("Add", "Mul") and len(fixed) == 1 and not reader.is_convolution:
            folds.append((node, fixed[0], -1))
            if node.op_type == "Mul":
                return folds, changed
            source = node.inputs[1 - fixed[0]]
        else:
            own = _own_folds(node, reader, fixed)
            return (folds + own, changed) if own else None
        assert source is not None
        value = source
    return None


def _own_folds(node: ir.Node, reader: WeightedLayer, fixed: Sequence[int]) -> list[Fold]:
    """The weight and bias of the node that makes the channels."""
    if 1 not in fixed or (operand(node, 2) is not None and 2 not in fixed):
        return []
    bias = [(node, 2, -1)] if 2 in fixed else []
    if node.op_type == "LayerNormalization" and not reader.is_convolution:
        return [(node, 1, -1), *bias]
    if node.op_type == "BatchNormalization" and reader.is_convolution:
        return [(node, 1, 0), *bias]
    layer = describe(node) if is_weighted(node) else None
    if (
        isinstance(layer, WeightedLayer)
        and layer.op_type != "ConvTranspose"
        and layer.channel_axis == reader.channel_axis
    ):
        return [(node, 1, layer.axis), *bias] if layer.outputs == reader.inputs else []
    return []


def choose_factors(model: ir.Model, placement: Placement, moments: Mapping[str, Moments]) -> dict[str, Array]:
    """Factors for each quantized tensor where they cost nothing at run time and are predicted to help."""
    editor, known = Editor(model), tensors(model)
    barred = {edge.tensor for edge in placement.edges if edge.node not in moments}.union(*placement.ties)
    factors = {}
    for name in placement.tensors:
        readers = list(_readers(known[name]))
        taken = editor.name(rescaled_name(name)) != rescaled_name(name)
        if name in barred or taken or len({layer.channel_axis for _, layer in readers}) != 1:
            continue
        # Before a MatMul, a Mul joins the kernel that quantizes. Between convolutions it would split a fused kernel.
        if readers[0][1].is_convolution and not _folds(known[name], readers[0][1]):
            continue
        quantized = [(layer, weight_of(node)) for node, layer in readers if layer.name in moments]
        if (best := _best_factors(quantized, moments[quantized[0][0].name])) is not None:
            factors[name] = best
    return factors


def _best_factors(readers: Sequence[tuple[WeightedLayer, Array]], moments: Moments) -> Array | None:
    """Try ways to share the unevenness between activation and weights, under a model of rounding noise."""
    halves = moments.peaks.astype(np.float64)
    peaks = halves.max(0)
    if not halves.any(1).all() or not np.isfinite(peaks).all():
        return None
    gains = sum(np.square(_by_channel(layer, weight)).sum((1, 3)).reshape(-1) for layer, weight in readers)
    magnitudes = [(layer, np.abs(_by_channel(layer, weight)).max(3)) for layer, weight in readers]
    columns = np.max([magnitude.max(1).reshape(-1) for _, magnitude in magnitudes], axis=0)
    columns = np.maximum(columns, columns.max() * 1e-4 + 1e-30)

    def factors_from(seen: Array, activation: float, weight: float, floor: float) -> Array:
        # A channel that was quiet in these samples may be loud in others, so none is taken to be under a floor.
        typical = np.median(seen[seen > 0])
        lowest = np.where(moments.active < 0.01, max(floor, 1), floor) * typical
        result: Array = np.maximum(seen, lowest) ** activation / columns**weight
        return result

    def noise(factors: Array) -> float:
        total = (peaks / factors).max() ** 2 * (factors**2 * gains * moments.active).sum()
        for layer, magnitude in magnitudes:
            steps = (magnitude * factors.astype(np.float32).reshape(layer.groups, 1, -1)).max(2).astype(np.float64)
            energy = (moments.variances / factors**2).reshape(layer.groups, -1).sum(1) * layer.taps
            total += np.square(steps).sum(1) @ energy
        return float(total)

    # Factors made from half of the samples are judged on the peaks of all, which shows when they trust too much.
    predicted = {choice: noise(factors_from(halves[0], *choice)) for choice in _CHOICES}
    choice = min(predicted, key=predicted.__getitem__)
    if not predicted[choice] < 0.9 * noise(np.ones_like(peaks)):
        return None
    best = factors_from(peaks, *choice)
    best = best / np.median(best)
    # Where most channels are all but dead, the median would take the live ones down to where FP16 has no digits.
    if (shrunk := (peaks / best).max() / min(peaks.max(), 1)) < 1 / 64:
        best *= shrunk
    result: Array = best.astype(np.float32)
    return result


def _by_channel(layer: WeightedLayer, weight: Array) -> Array:
    """Groups x outputs x inputs x taps."""
    matrix = layer.as_matrix(weight)
    return matrix.reshape(*matrix.shape[:2], -1, layer.taps)


def inverse_for(value: ir.Value, factors: Array) -> Array:
    """What to multiply the tensor by, shaped to broadcast against it."""
    _, layer = next(_readers(value))
    return (1 / factors).reshape(-1, *(1,) * (len(layer.shape) - 2))


def rescale(model: ir.Model, factors: Mapping[str, Array]) -> ir.Model:
    """A copy in which each named tensor is divided by its factors."""
    model = model.clone()
    editor, known = Editor(model), tensors(model)

    def replace(node: ir.Node, index: int, array: Array) -> None:
        node.replace_input_with(index, editor.constant(f"{name_of(node)}/rescaled_{index}", array))

    for name, by_channel in factors.items():
        value = known[name]
        readers = list(_readers(value))
        if found := _folds(value, readers[0][1]):
            for node, index, axis in found[0]:
                array = constant(node.inputs[index])
                assert array is not None
                replace(node, index, array / by_channel.reshape(-1, *(1,) * (array.ndim - 1 if axis == 0 else 0)))
            for changed in found[1]:
                changed.name = editor.name(rescaled_name(name_of(changed)))
        else:
            inverse = editor.constant(f"{name}/factors", inverse_for(value, by_channel))
            names = {node for node, _ in readers}
            first = next(node for node in model.graph if node in names)
            value = editor.insert(first, "Mul", [value, inverse], f"{name}/rescale")
            value.name = editor.name(rescaled_name(name))
        for node, layer in readers:
            node.replace_input_with(0, value)
            scaled = layer.as_matrix(weight_of(node)) * layer.per_column(by_channel)[:, None]
            replace(node, 1, layer.from_matrix(scaled))
    return model
