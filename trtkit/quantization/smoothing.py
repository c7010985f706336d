"""SmoothQuant: evening out a tensor's channels, with the inverse folded into the weights that read it.

One scale serves all channels of an activation, so a few large channels leave the rest with a level or two. The float
model computes the same afterwards. A tensor whose values change is renamed, so that nobody compares it with the old.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.attention import Attention, find_attention, projection_of
from trtkit.graph.edit import Editor, constant, name_of, operand, tensors
from trtkit.graph.layers import Product, describe, is_weighted
from trtkit.graph.patterns import readers, scalar
from trtkit.graph.weights import WeightMaker

_COMMUTE = {"Relu", "LeakyRelu", "PRelu", "MaxPool"}  # f(k * x) == k * f(x) for k > 0

Fold = tuple[ir.Node, int, int]
"""A node, the index of a constant input, and the axis of that constant which runs over channels."""


def rescaled_name(tensor: str) -> str:
    return f"{tensor}/rescaled"


def smoothed_readers(value: ir.Value) -> Iterator[tuple[ir.Node, Product]]:
    for node, index in value.uses():
        if index == 0 and node.graph is value.graph and is_weighted(node):
            layer = describe(node)
            if isinstance(layer, Product) and layer.op_type != "ConvTranspose":
                yield node, layer


def find_folds(value: ir.Value, reader: Product) -> tuple[list[Fold], list[ir.Value]] | None:
    """Return the constants upstream that can absorb a scale per channel, and the tensors that then change."""
    folds: list[Fold] = []
    changed: list[ir.Value] = []
    allowed_uses = len(list(smoothed_readers(value)))
    while (node := value.producer()) and _reads(value) == allowed_uses and not value.is_graph_output():
        if node.domain or value is not node.outputs[0]:
            return None
        changed.append(value)
        allowed_uses = 1
        fixed = [index for index, given in enumerate(node.inputs) if constant(given) is not None]
        if node.op_type in _COMMUTE and (reader.is_convolution or node.op_type != "MaxPool"):
            source = node.inputs[0]
        elif node.op_type in ("Add", "Mul") and len(fixed) == 1 and not reader.is_convolution:
            # GELU ends in a Mul by one half, and joins the kernel before it only in that form.
            if node.op_type == "Mul" and scalar(node.inputs[fixed[0]]) == 0.5:
                return None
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


def _reads(value: ir.Value) -> int:
    return sum(node.op_type not in ("Shape", "Size") for node, _ in value.uses())


def _own_folds(node: ir.Node, reader: Product, fixed: Sequence[int]) -> list[Fold]:
    """Return the weight and bias of the node that makes the channels."""
    if 1 not in fixed or (operand(node, 2) is not None and 2 not in fixed):
        return []
    bias = [(node, 2, -1)] if 2 in fixed else []
    if node.op_type in ("LayerNormalization", "RMSNormalization") and not reader.is_convolution:
        return [(node, 1, -1), *bias]
    if node.op_type == "BatchNormalization" and reader.is_convolution:
        return [(node, 1, 0), *bias]
    layer = describe(node) if is_weighted(node) else None
    if isinstance(layer, Product) and layer.op_type != "ConvTranspose" and layer.channel_axis == reader.channel_axis:
        return [(node, 1, layer.axis), *bias] if layer.outputs == reader.inputs else []
    return []


def inverse_for(value: ir.Value, scales: Array) -> Array:
    """Return what to multiply the tensor by, shaped to broadcast against it."""
    _, layer = next(smoothed_readers(value))
    return (1 / scales).reshape(-1, *(1,) * (len(layer.shape) - 2))


def attention_by_result(model: ir.Model) -> dict[str, Attention]:
    """Return the blocks whose result can be rescaled through their value projection, by the name of that result."""
    return {
        name_of(result): block
        for block in find_attention(model)
        if block.path_from_projection()
        and not (result := block.path_to_result()[-1]).is_graph_output()
        and len(readers(result)) == len(list(smoothed_readers(result)))
    }


def _value_folds(block: Attention, channels: Array, scales: Array) -> tuple[list[Fold], list[ir.Value], Array]:
    """Return the folds for scales on attention's result.

    Attention mixes positions and not channels, so scales on its result fold into the projection of its values.
    """
    path = block.path_from_projection()
    node, layer, add = projection_of(path[0])
    folds = [(node, 1, layer.axis), *([(node, 2, -1)] if operand(node, 2) is not None else [])]
    if add is not None:
        folds.append((add, int(constant(add.inputs[0]) is None), -1))
    spread = np.ones(layer.outputs, np.float32)
    spread[channels] = scales
    return folds, list(dict.fromkeys([node.outputs[0], *path, *block.path_to_result()])), spread


def rescale(model: ir.Model, smoothing: Mapping[str, Array], value_channels: Mapping[str, Array]) -> ir.Model:
    """Return a copy in which each named tensor is divided by its smoothing scales.

    See `Recipe` for `value_channels`.
    """
    model = model.clone()
    editor, known = Editor(model), tensors(model)
    make_weight = WeightMaker(editor)
    attention = attention_by_result(model) if value_channels else {}

    def replace(node: ir.Node, index: int, change: Callable[[Array], Array]) -> None:
        node.replace_input_with(index, make_weight(f"{name_of(node)}/rescaled_{index}", node.inputs[index], change))

    def fold(folds: Sequence[Fold], changed: Sequence[ir.Value], scales: Array) -> None:
        for node, index, axis in folds:
            replace(node, index, partial(_divided, scales, axis))
        for each in changed:
            each.name = editor.name(rescaled_name(name_of(each)))

    for name, scales in smoothing.items():
        value = known[name]
        layers = list(smoothed_readers(value))
        if name in attention and name in value_channels:
            fold(*_value_folds(attention[name], value_channels[name], scales))
        elif found := find_folds(value, layers[0][1]):
            fold(*found, scales)
        else:
            inverse = editor.constant(f"{name}/factors", inverse_for(value, scales))
            nodes = {node for node, _ in layers}
            first = next(node for node in model.graph if node in nodes)
            value = editor.insert(first, "Mul", [value, inverse], f"{name}/rescale")
            value.name = editor.name(rescaled_name(name))
        for node, layer in layers:
            node.replace_input_with(0, value)
            replace(node, 1, partial(_with_columns_scaled, layer, scales))
    return model


def _divided(scales: Array, axis: int, array: Array) -> Array:
    return np.asarray(array / scales.reshape(-1, *(1,) * (array.ndim - 1 if axis == 0 else 0)))


def _with_columns_scaled(layer: Product, scales: Array, weight: Array) -> Array:
    return layer.from_matrix(layer.as_matrix(weight) * layer.per_column(scales)[:, None])


def with_rescaled(model: ir.Model, smoothing: Mapping[str, Array], value_channels: Mapping[str, Array]) -> ir.Model:
    """Return a copy that has each rescaled tensor beside its original, so that one pass can measure both."""
    model = model.clone()
    editor, known, blocks = Editor(model), tensors(model), attention_by_result(model)
    for name, by_channel in smoothing.items():
        inverse = editor.constant(f"{name}/factors", inverse_for(known[name], by_channel))
        editor.insert(None, "Mul", [known[name], inverse], rescaled_name(name))
    for name, block in blocks.items():
        if name in smoothing and name in value_channels:
            # The same numbers as the rescaled values have, though not yet cut into heads.
            path = block.path_from_projection()
            channels = editor.constant(f"{name}/channels", value_channels[name])
            own = editor.insert(None, "Gather", [path[0], channels], f"{name}/values", axis=-1)
            own.shape = None
            inverse = editor.constant(f"{name}/factors", 1 / smoothing[name])
            editor.insert(None, "Mul", [own, inverse], rescaled_name(name_of(path[-1])))
    return model
