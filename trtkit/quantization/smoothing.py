"""SmoothQuant: scaling and shifting a tensor's channels, with the inverse folded into the layers that read it.

One symmetric range serves all channels of an activation, so a few large channels leave the rest with a level or two,
and a tensor that is seldom negative wastes half of the levels. The float model computes the same afterwards. A tensor
whose values change is renamed, so that nobody compares it with the old.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.attention import Attention, find_attention, projection_of
from trtkit.graph.edit import Editor, constant, name_of, operand, tensors
from trtkit.graph.excitation import Excitation, excitation_at
from trtkit.graph.layers import Product, describe, is_weighted, weight_of
from trtkit.graph.origins import origins_of
from trtkit.graph.patterns import made_by, readers, scalar
from trtkit.graph.weights import WeightMaker
from trtkit.quantization.biases import Slot, absorbs_shift, add_to_bias, bias_slot
from trtkit.quantization.recipe import Recipe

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


def is_private(value: ir.Value) -> bool:
    """Return whether nothing reads a tensor but the layers that can make up for a change to it."""
    return _reads(value) == len(list(smoothed_readers(value))) and not value.is_graph_output()


def can_shift(value: ir.Value) -> bool:
    return all(absorbs_shift(node) for node, _ in smoothed_readers(value))


def own_bias(value: ir.Value, reader: Product) -> Slot | None:
    """Return the slot of a constant that is added to each channel as a tensor's last step."""
    node = value.producer()
    if node is None or node.domain or value is not node.outputs[0] or not is_private(value):
        return None
    fixed = [index for index, given in enumerate(node.inputs) if constant(given) is not None]
    if node.op_type == "Add":
        return (node, fixed[0]) if len(fixed) == 1 and not reader.is_convolution else None
    has_bias = node.op_type not in ("MatMul", "RMSNormalization") and _own_folds(node, reader, fixed)
    return bias_slot(node) if has_bias else None


def excitation_before(value: ir.Value) -> Excitation | None:
    """Return the squeeze-excitation that makes a tensor, if scales on its feature map can pass through to that tensor.

    They also reach the mean, so the layers which read that must take them too.
    """
    block = excitation_at(node) if (node := made_by(value, "Mul")) and is_private(value) else None
    if block is None or not is_private(mean := block.pool.outputs[0]):
        return None
    layers = [layer for each in (value, mean) for _, layer in smoothed_readers(each)]
    alike = len({layer.inputs for layer in layers}) == 1 and all(each.is_convolution for each in layers)
    return block if alike and all(node.graph is value.graph for node in readers(block.source)) else None


def _by_channel(numbers: Array, reader: Product) -> Array:
    """Shape a number for each channel, or one for all, to broadcast against the layer's input."""
    return numbers.reshape(()) if numbers.size == 1 else numbers.reshape(-1, *(1,) * (len(reader.shape) - 2))


def attention_by_result(model: ir.Model) -> dict[str, Attention]:
    """Return the blocks whose result can be rescaled through their value projection, by the name of that result."""
    return {
        name_of(result): block
        for block in find_attention(model)
        if block.path_from_projection() and is_private(result := block.path_to_result()[-1])
    }


class _Rescaler:
    """Scales and shifts the tensors of a model in place."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._editor = model, Editor(model)
        self._make_weight = WeightMaker(self._editor)

    def through_attention(self, block: Attention, channels: Array, scales: Array, shift: Array | None) -> None:
        """Change attention's result in the projection of its values.

        Attention mixes positions and not channels, by weights that add up to 1.
        """
        path = block.path_from_projection()
        node, layer, add = projection_of(path[0])
        folds = [(node, 1, layer.axis), *([(node, 2, -1)] if operand(node, 2) is not None else [])]
        if add is not None:
            folds.append((add, int(constant(add.inputs[0]) is None), -1))
        spread = np.stack([np.ones(layer.outputs, np.float32), np.zeros(layer.outputs, np.float32)])
        spread[0, channels], spread[1, channels] = scales, 0 if shift is None else shift
        self._fold(folds, spread[0])
        if shift is not None:
            add_to_bias(self._editor, bias_slot(node), -spread[1])
        self._undo(block.path_to_result()[-1], None, scales, shift)
        self._rename([node.outputs[0], *path, *block.path_to_result()])

    def change(self, value: ir.Value, scales: Array | None, shift: Array | None, may_insert: bool) -> None:
        """Change any other tensor: in the constants before it where they allow that, and else with new nodes."""
        name, reader = name_of(value), next(smoothed_readers(value))[1]
        folds, bias = find_folds(value, reader), own_bias(value, reader)
        if not may_insert and scales is not None and not folds:
            return
        result, changed = value, list[ir.Value]()
        if scales is not None and folds:
            self._fold(folds[0], scales)
            changed = folds[1]
        elif scales is not None and (block := excitation_before(value)):
            scaled = self._insert(block.pool, "Mul", block.source, name_of(block.source), 1 / scales, reader)
            scaled.name = self._editor.name(rescaled_name(name_of(block.source)))
            block.pool.replace_input_with(0, scaled)
            block.scaling.replace_input_with(list(block.scaling.inputs).index(block.source), scaled)
            self._undo(block.pool.outputs[0], None, scales, None)
            changed = [value, block.pool.outputs[0]]
        elif scales is not None:
            result = self._insert(self._first_reader(value), "Mul", value, name, 1 / scales, reader)
        if shift is not None and bias and result is value:
            add_to_bias(self._editor, bias, -np.broadcast_to(shift, reader.inputs))
            changed = [value, *changed]
        elif shift is not None and may_insert:
            result = self._insert(self._first_reader(value), "Add", result, name, -shift, reader)
        else:
            shift = None
        self._undo(value, result, scales, shift)
        if result is not value:
            result.name = self._editor.name(rescaled_name(name))
        self._rename(changed)

    def _undo(self, value: ir.Value, result: ir.Value | None, scales: Array | None, shift: Array | None) -> None:
        """Let the layers read `result` in place of the tensor, and make up for the change."""
        for node, layer in list(smoothed_readers(value)):
            node.replace_input_with(0, result or value)
            if scales is not None:
                self._replace(node, 1, partial(_with_columns_scaled, layer, scales))
            if shift is not None:
                columns = layer.per_column(np.broadcast_to(shift, layer.inputs))[..., None]
                add_to_bias(self._editor, bias_slot(node), (layer.as_matrix(weight_of(node)) @ columns).reshape(-1))

    def _first_reader(self, value: ir.Value) -> ir.Node:
        nodes = {node for node, _ in smoothed_readers(value)}
        return next(node for node in self._model.graph if node in nodes)

    def _insert(
        self, before: ir.Node, op_type: str, value: ir.Value | None, name: str, numbers: Array, reader: Product
    ) -> ir.Value:
        fixed = self._editor.constant(f"{name}/factors", _by_channel(numbers, reader))
        return self._editor.insert(before, op_type, [value, fixed], f"{name}/rescale")

    def _replace(self, node: ir.Node, index: int, change: Callable[[Array], Array]) -> None:
        made = self._make_weight(f"{name_of(node)}/rescaled_{index}", node.inputs[index], change)
        node.replace_input_with(index, made)

    def _fold(self, folds: Sequence[Fold], scales: Array) -> None:
        for node, index, axis in folds:
            self._replace(node, index, partial(_divided, scales, axis))

    def _rename(self, changed: Sequence[ir.Value]) -> None:
        for each in dict.fromkeys(changed):
            each.name = self._editor.name(rescaled_name(name_of(each)))


def rescale(model: ir.Model, recipe: Recipe) -> ir.Model:
    """Return a copy with the recipe's tensors scaled and shifted. No node is added for layers that are in float."""
    model = model.clone()
    rescaler, known, origins = _Rescaler(model), tensors(model), origins_of(model)
    attention = attention_by_result(model) if recipe.value_channels else {}
    for name in recipe.rescaled:
        scales, shift = recipe.smoothing.get(name), recipe.shifts.get(name)
        if name in attention and (channels := recipe.value_channels.get(name)) is not None:
            scales = np.ones(len(channels), np.float32) if scales is None else scales
            rescaler.through_attention(attention[name], channels, scales, shift)
        else:
            nodes = (name_of(node) for node, _ in smoothed_readers(known[name]))
            rescaler.change(known[name], scales, shift, any(origins.is_among(n, recipe.plan.quantized) for n in nodes))
    return model


def _divided(scales: Array, axis: int, array: Array) -> Array:
    return np.asarray(array / scales.reshape(-1, *(1,) * (array.ndim - 1 if axis == 0 else 0)))


def _with_columns_scaled(layer: Product, scales: Array, weight: Array) -> Array:
    return layer.from_matrix(layer.as_matrix(weight) * layer.per_column(scales)[:, None])


def with_rescaled(model: ir.Model, recipe: Recipe) -> ir.Model:
    """Return a copy that has each rescaled tensor beside its original, so that one pass can measure both."""
    model = model.clone()
    editor, known, blocks = Editor(model), tensors(model), attention_by_result(model)
    excitations = {name: excitation_before(known[name]) for name in recipe.smoothing}

    def add_changed(value: ir.Value, name: str, stands_for: str, shifted: bool = True) -> None:
        reader = next(smoothed_readers(known[name]))[1]
        steps = [("Mul", 1 / recipe.smoothing[name])] if name in recipe.smoothing else []
        for op_type, numbers in steps + ([("Add", -recipe.shifts[name])] if shifted and name in recipe.shifts else []):
            fixed = editor.constant(f"{name}/factors", _by_channel(numbers, reader))
            value = editor.insert(None, op_type, [value, fixed], f"{name}/rescale")
        value.name = editor.name(rescaled_name(stands_for))

    for name in recipe.rescaled:
        add_changed(known[name], name, name)
        if excited := excitations.get(name):
            for value in (excited.source, excited.pool.outputs[0]):
                add_changed(value, name, name_of(value), shifted=False)
        if name in blocks and name in recipe.value_channels:
            # The same numbers as the rescaled values have, though not yet cut into heads.
            path = blocks[name].path_from_projection()
            channels = editor.constant(f"{name}/channels", recipe.value_channels[name])
            own = editor.insert(None, "Gather", [path[0], channels], f"{name}/values", axis=-1)
            own.shape = None
            add_changed(own, name, name_of(path[-1]))
    return model
