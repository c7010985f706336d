"""A simulation of the other side, which can be edited as an option of `build` would change it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.debugging.comparison.sides import TracedSide
from trtkit.debugging.dumping.pairs import origin
from trtkit.execution.half_simulation import simulate_half
from trtkit.graph.edit import Editor, constant, name_of, operand, source_of
from trtkit.graph.layers import WEIGHTED, is_weighted
from trtkit.graph.ops import FLOAT, HALF_TYPES, QDQ
from trtkit.graph.opsets import upgrade
from trtkit.graph.origins import origins_of
from trtkit.graph.patterns import made_by
from trtkit.quantization.formats import FORMATS, FP8, INT8
from trtkit.quantization.half_conversion import convert_half
from trtkit.quantization.smoothing import rescaled_name


@dataclass(frozen=True)
class Adjustment:
    """The user's nodes for `--keep-float` and `--keep-fp32`, and the pairs of `--tensor-range`."""

    keep_float: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    ranges: tuple[tuple[str, float], ...] = ()

    def __add__(self, other: "Adjustment") -> "Adjustment":
        keep_float, keep_fp32 = ((*self.keep_float, *other.keep_float), (*self.keep_fp32, *other.keep_fp32))
        return Adjustment(tuple(dict.fromkeys(keep_float)), tuple(dict.fromkeys(keep_fp32)), self.ranges + other.ranges)

    @property
    def flags(self) -> tuple[str, ...]:
        given = [("--keep-float", name) for name in self.keep_float]
        given += [("--keep-fp32", name) for name in self.keep_fp32]
        given += [("--tensor-range", f"{name}:{limit:g}") for name, limit in self.ranges]
        return tuple(word for pair in given for word in pair)


class Simulation:
    """The other side as a float32 `model` that rounds where it does. `original` is the user's float model."""

    def __init__(self, original: ir.Model, side: TracedSide) -> None:
        self.original = original
        model = side.model or _rebuilt(original, side)
        self._half = {name_of(node) for node in model.graph if _is_half(node) and node.op_type != "Cast"}
        self.model = simulate_half(model) if self._half else model
        self._origins = origins_of(model)

    @property
    def half_nodes(self) -> set[str]:
        return {original for name in self._half for original in self._origins.of_node(name)}

    def quantized_readers(self) -> Iterator[tuple[str, str]]:
        """Yield each of the user's nodes that gets an activation through Q/DQ, with that tensor."""
        for node in self.model.graph:
            for _, quantizer in _quantized_inputs(node):
                source = origin(quantizer.outputs[0])
                if not source.is_initializer():
                    yield self._origins.of_node(name_of(node))[0], self._tensor(source)

    def quantized_layers(self) -> set[str]:
        """Return the user's nodes that get an activation or a weight through a DequantizeLinear."""
        layers = (node for node in self.model.graph if node.op_type in WEIGHTED)
        weighted = (node for node in layers if made_by(source_of(node.inputs[1], "Cast"), "DequantizeLinear"))
        return {self._origins.of_node(name_of(node))[0] for node in weighted} | dict(self.quantized_readers()).keys()

    def _tensor(self, value: ir.Value) -> str:
        # `simulate_half` gives a tensor's name to its rounded copy.
        return self._origins.of_tensor(name_of(value).removesuffix("_exact"))

    def adjusted(self, adjustment: Adjustment) -> ir.Model:
        model = self.model.clone()
        editor, ranges = Editor(model), dict(adjustment.ranges)
        originals = {name_of(node): node for node in self.original.graph}
        for node in list(model.graph):
            in_fp32 = self._origins.is_among(name_of(node), adjustment.keep_fp32)
            if in_fp32 or self._origins.is_among(name_of(node), adjustment.keep_float):
                for index, quantizer in list(_quantized_inputs(node)):
                    node.replace_input_with(index, quantizer.inputs[0])
                self._restore_weights(node, originals, editor)
            if in_fp32:
                for index, value in enumerate(node.inputs):
                    node.replace_input_with(index, value and self._unrounded(value, adjustment.keep_fp32))
            rounded = node.inputs[0] if node.op_type in QDQ else None
            if rounded is not None and (limit := ranges.get(self._tensor(origin(rounded)))):
                format = FP8 if FP8.dtype in (rounded.dtype, node.outputs[0].dtype) else INT8
                node.replace_input_with(1, editor.constant("scale", np.float32(limit / format.largest)))
        for output in model.graph.outputs:
            if (last := output.producer()) and last.op_type == "Cast" and (value := last.inputs[0]) is not None:
                last.replace_input_with(0, self._unrounded(value, adjustment.keep_fp32))
        return model

    def _unrounded(self, value: ir.Value, fp32_nodes: Collection[str]) -> ir.Value:
        """Return the tensor before its casts, unless a node that stays in half precision makes it."""
        source = value
        while (node := source.producer()) and node.op_type == "Cast" and origin(source) is not source:
            assert node.inputs[0] is not None
            source = node.inputs[0]
        stays = node is not None and node.name in self._half and not self._origins.is_among(name_of(node), fp32_nodes)
        return value if stays else source

    def _restore_weights(self, node: ir.Node, originals: Mapping[str, ir.Node], editor: Editor) -> None:
        """Give a node its float weights. Rescaled or re-laid ones stay rounded, so a remedy errs on the bad side."""
        original = originals.get(self._origins.of_node(name_of(node))[0])
        ends = [origin(each) for each in (operand(node, 0), node.outputs[0]) if each is not None]
        if original is None or original.op_type != node.op_type or any(rescaled_name("") in name_of(e) for e in ends):
            return
        rows = slice(*self._origins.channels.get(name_of(node), (None,))) if node.op_type == "Conv" else slice(None)
        for index, value in enumerate(node.inputs):
            ours, theirs = constant(value and origin(value)), constant(operand(original, index))
            if ours is not None and theirs is not None and theirs.dtype == np.float32:
                theirs = theirs[rows] if theirs.ndim else theirs
                if ours.shape == theirs.shape and (is_weighted(original) or node.name in self._half):
                    node.replace_input_with(index, editor.constant("restored", theirs))


def _is_half(node: ir.Node) -> bool:
    return any(value.dtype in HALF_TYPES for value in node.outputs)


def _quantized_inputs(node: ir.Node) -> Iterator[tuple[int, ir.Node]]:
    """Yield the inputs that come through a pair, each with its QuantizeLinear."""
    if node.outputs and origin(node.outputs[0]) is not node.outputs[0]:
        return
    for index, value in enumerate(node.inputs):
        while value is not None and origin(value) is not value and (maker := value.producer()) is not None:
            if maker.op_type == "QuantizeLinear":
                yield index, maker
                break
            value = maker.inputs[0]


def _rebuilt(original: ir.Model, side: TracedSide) -> ir.Model:
    """Return the float model with what a dump or an engine tells of its precision. Its weights are not quantized."""
    model = convert_half(original, side.half, side.fp32_nodes(original)) if side.half else original.clone()
    if any(pair.grid.format == FP8.name for pair in side.pairs):
        model = upgrade(model, FP8.opset)
    editor = Editor(model)
    for node in list(model.graph):
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype and (grid := side.grid_into(node, name_of(origin(value)))):
                format = FORMATS[grid.format]
                zero = np.array(-128 - grid.low if format is INT8 else 0, format.dtype.numpy())
                operands = editor.constant("scale", np.float32(grid.scale)), editor.constant("zero", zero)
                wide = editor.insert(node, "Cast", [value], "wide", FLOAT, to=FLOAT)
                rounded = editor.insert(node, "QuantizeLinear", [wide, *operands], "quantize", format.dtype)
                rounded = editor.insert(node, "DequantizeLinear", [rounded, *operands], "dequantize", FLOAT)
                narrow = editor.insert(node, "Cast", [rounded], "narrow", value.dtype, to=value.dtype)
                node.replace_input_with(index, narrow)
    return model
