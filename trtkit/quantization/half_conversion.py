"""Writing half precision into a graph, with a Cast wherever it meets FP32."""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, peak
from trtkit.graph.edit import Editor, cast_after, constant, name_of, redirect
from trtkit.graph.inference import infer_types
from trtkit.graph.normal_form import drop_unused_weights
from trtkit.graph.ops import FLOAT, MOVING, QDQ, floats, subgraphs
from trtkit.graph.opsets import opset_of, upgrade
from trtkit.graph.patterns import made_by
from trtkit.graph.weights import derive
from trtkit.graph.widening import take_io_types
from trtkit.quantization.formats import Format
from trtkit.quantization.half_types import ANY_INPUT, half_inputs, half_outputs, obstacle

_FP16_SCALES_OPSET = 19

Rounding = Callable[[Array], Array]


def convert_half(model: ir.Model, half: Format, fp32_nodes: Collection[str]) -> ir.Model:
    """Return a strongly typed copy that computes in `half`, except in `fp32_nodes` and in ops that cannot.

    Inputs and outputs keep their types, as do those of subgraphs. Q/DQ pairs take the type of the node that they feed.
    """
    quantized = any(node.op_type in QDQ for node in model.graph.all_nodes())
    upgraded = upgrade(model, max(half.opset, _FP16_SCALES_OPSET if quantized else 0))
    model = model.clone() if upgraded is model else upgraded
    infer_types(model)
    editor = Editor(model)
    _Retyper(half, editor).run(_choose(model, half, set(fp32_nodes), editor))
    drop_unused_weights(model)
    return model


def _choose(model: ir.Model, half: Format, fp32_nodes: set[str], editor: Editor) -> set[ir.Node]:
    """Return the nodes that go to half precision."""
    nodes = list(model.graph.all_nodes())
    able = {node for node in nodes if not subgraphs(node) and not obstacle(node, half, opset_of(model))}
    chosen = {node for node in able if node.op_type in QDQ or node.name not in fp32_nodes}
    for node in reversed(nodes):
        if node not in chosen:
            continue
        uses = [use for value in node.outputs for use in value.uses() if use.node.op_type not in ("Shape", "Size")]
        in_fp32 = [use for use in uses if use.node not in chosen]
        if node.op_type in QDQ:
            # TensorRT fuses a pair into its consumer only if no Cast comes between them.
            if len(in_fp32) == len(uses) or node.outputs[0].is_graph_output():
                chosen.remove(node)
                if in_half := [use for use in uses if use.node in chosen]:
                    chosen.add(_duplicate(node, in_half, editor))
            elif in_fp32:
                _duplicate(node, in_fp32, editor)
        elif node.op_type == "Mul" and uses and all(use.node.op_type == "QuantizeLinear" for use in uses):
            # Smoothing scales that even out the channels ahead of a pair were added after the plan was made.
            scales = [array for array in map(constant, node.inputs) if array is not None]
            if scales and (in_fp32 or not _fits(scales[0], half)):
                chosen.remove(node)
        elif node.op_type in MOVING and uses and len(in_fp32) == len(uses) and _follows(node, fp32_nodes):
            chosen.remove(node)
    # A comparison of FP32 tensors would only lose by casting them first.
    return {
        node
        for node in chosen
        if node.op_type in QDQ or floats(node.outputs) or any(v.producer() in chosen for v in floats(node.inputs))
    }


def _follows(node: ir.Node, names: set[str]) -> bool:
    sources = [value.producer() for value in floats(node.inputs) if not value.is_initializer()]
    return bool(sources) and all(source is not None and source.name in names for source in sources)


def _fits(scales: Array, half: Format) -> bool:
    sizes = np.abs(scales[scales != 0])
    return peak(sizes) <= half.largest and bool(np.all(sizes >= half.smallest_normal))


def _duplicate(node: ir.Node, uses: Collection[tuple[ir.Node, int]], editor: Editor) -> ir.Node:
    """Add a second Q or DQ for those consumers that need the other precision."""
    original = node.outputs[0]
    result = ir.val(editor.name(name_of(original)), original.dtype, original.shape)
    twin = ir.Node("", node.op_type, node.inputs, list(node.attributes.values()), outputs=[result], name=result.name)
    node.append(twin)
    for user, index in uses:
        user.replace_input_with(index, result)
    return twin


class _Retyper:
    """Changes the types of nodes, with one Cast or converted weight per tensor that is needed in the other type."""

    def __init__(self, half: Format, editor: Editor) -> None:
        self.suffix, self.half, self.largest, self.editor = half.name, half.dtype, half.largest, editor
        self.casts: dict[ir.Value, ir.Value] = {}
        self.weights: dict[tuple[ir.Value, Rounding], ir.Value] = {}

    def run(self, chosen: set[ir.Node]) -> None:
        nodes = list(self.editor.model.graph.all_nodes())
        wanted = {
            (node, index): self.half if node in chosen and index in half_inputs(node) else FLOAT
            for node in nodes
            if node.op_type not in ANY_INPUT
            for index, value in enumerate(node.inputs)
            if value is not None and value.dtype == FLOAT
        }
        for node in nodes:
            if node in chosen:
                self._retype(node)
        for (node, index), dtype in wanted.items():
            value = node.inputs[index]
            assert value is not None
            if value.dtype == dtype:
                continue
            if value.is_initializer():
                node.replace_input_with(index, self._weight(value, self._rounding(node, index)))
            else:
                node.replace_input_with(index, self._cast(value, dtype))
        for (original, _), converted in self.weights.items():
            if not original.uses() and not original.is_graph_output() and (graph := original.graph) is not None:
                del graph.initializers[name_of(original)]
                converted.name = original.name

    def _retype(self, node: ir.Node) -> None:
        outputs = half_outputs(node)
        for name in ("to", "output_dtype", "precision"):
            if name in node.attributes and node.attributes[name].value == FLOAT:
                node.attributes[name] = ir.AttrInt64(name, self.half)
        if node.op_type == "ConstantOfShape" and outputs:
            fill = node.attributes.get_tensor("value") or ir.tensor(np.zeros(1, np.float32))
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(self._narrow(fill.numpy())))
        for value in outputs:
            # Clones share their type objects, so the type is replaced and not edited.
            value.type = ir.TensorType(self.half)
            if value.is_graph_output():
                name, restored = name_of(value), self._cast(value, FLOAT)
                value.name, restored.name = self.editor.name(f"{name}_{self.suffix}"), name
                redirect(value, restored)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value not in self.casts:
            name = f"{value.name}_{'fp32' if dtype == FLOAT else self.suffix}"
            self.casts[value] = cast_after(value, dtype, name, self.editor)
        return self.casts[value]

    def _weight(self, value: ir.Value, rounding: Rounding) -> ir.Value:
        if (value, rounding) not in self.weights:
            assert value.const_value is not None
            converted = derive(value.const_value, rounding, self.half)
            self.weights[value, rounding] = self.editor.constant(f"{value.name}_{self.suffix}", converted, value.graph)
        return self.weights[value, rounding]

    def _narrow(self, array: Array) -> Array:
        """Convert to half precision. Finite numbers stay finite, since zero times infinity is NaN."""
        largest = self.largest
        if peak(array) > largest:
            array = np.where(np.isfinite(array), np.clip(array, -largest, largest), array)
        return array.astype(self.half.numpy())

    def _rounding(self, node: ir.Node, index: int) -> Rounding:
        if node.op_type not in QDQ or index != 1:
            return self._narrow
        # Integers that are already stored cannot make up for a larger scale, so every layer would gain a little.
        is_stored = node.op_type == "DequantizeLinear" and constant(node.inputs[0]) is not None
        return self._nearest_scale if is_stored else self._covering_scale

    def _nearest_scale(self, scale: Array) -> Array:
        """Round a scale, but not to zero, which TensorRT rejects.

        Positive floats are in the order of their bit patterns.
        """
        bits = np.asarray(self._narrow(scale)).view(np.uint16)
        return np.asarray(np.maximum(bits, 1), np.uint16).view(self.half.numpy())

    def _covering_scale(self, scale: Array) -> Array:
        """Round a scale up, since a smaller scale would clip the peak."""
        nearest = self._nearest_scale(scale)
        short = nearest.astype(np.float32) < np.minimum(scale, np.float32(self.largest))
        return np.asarray(nearest.view(np.uint16) + short, np.uint16).view(self.half.numpy())


def convert_io(model: ir.Model, all_fp16: bool) -> None:
    """Retype the inputs and outputs in place: for `--io-type fp16`, and for a model that was stored in half precision.

    Where the graph already casts at its edge, that Cast goes; elsewhere one is added.
    """
    graph, stored = model.graph, take_io_types(model)
    ends = floats([*graph.inputs, *graph.outputs])
    types = {
        value: ir.DataType.FLOAT16 if all_fp16 else stored[name_of(value)]
        for value in ends
        if all_fp16 or value.name in stored
    }
    if not types:
        return
    editor = Editor(model)
    for value in [value for value in graph.inputs if value in types]:
        uses = [use for use in value.uses() if use.node.op_type not in ("Cast", "Shape", "Size")]
        value.type = ir.TensorType(types[value])
        for cast in [node for node in value.consumers() if node.op_type == "Cast"]:
            if cast.outputs[0].dtype == value.dtype and not cast.outputs[0].is_graph_output() and cast.graph is graph:
                cast.outputs[0].replace_all_uses_with(value)
                graph.remove(cast, safe=True)
        widened = cast_after(value, FLOAT, f"{value.name}_fp32", editor) if uses else None
        for node, index in uses:
            node.replace_input_with(index, widened)
    for value in [value for value in dict.fromkeys(floats(graph.outputs)) if value in types]:
        name, last = name_of(value), made_by(value, "Cast")
        half = last.inputs[0] if last else None
        if half is None or half.dtype != types[value] or half.is_graph_output() or not half.producer():
            half = cast_after(value, types[value], f"{name}_fp16", editor)
        value.name, half.name = editor.name(f"{name}_fp32"), name
        redirect(value, half)
        if last and not value.uses():
            graph.remove(last, safe=True)
