"""Rewriting the valid ONNX that some TensorRT misreads or refuses, into forms that every parser reads.

Each rule names what it rests on in onnxOpImporters.cpp of github.com/onnx/onnx-tensorrt, as released with 10.2.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import Editor, cast_after, constant, name_of, operand, producer_of, redirect, source_of
from trtkit.graph.layers import weight_of
from trtkit.graph.ops import FLOAT, HALF_TYPES, LAYOUT
from trtkit.graph.opsets import opset_of
from trtkit.graph.origins import origins_of, set_origins
from trtkit.graph.patterns import made_by, scalar

Operand = ir.Value | np.ndarray[Any, Any] | np.generic | float | None
Rule = Callable[["NodeEditor"], object]

_STATES = {"GRU": (5,), "LSTM": (5, 6), "RNN": (5,)}
# Keys' cubic kernel with a = -0.75: the weights of the four pixels around a point, as polynomials in its fraction.
_CUBIC = {-1: (-0.75, 1.5, -0.75, 0), 0: (1.25, -2.25, 0, 1), 1: (-1.25, 1.5, 0.75, 0), 2: (0.75, -0.75, 0, 0)}


def for_every_parser(model: ir.Model) -> ir.Model:
    """Return a copy that computes the same under the same names, or the model itself if it needs no rewrite."""
    return rewritten(model, _rules)


def rewritten(model: ir.Model, rules: Callable[[ir.Node, int], Iterator[Rule]]) -> ir.Model:
    """Apply the rules that each node has at the model's opset, in a copy, and likewise to the nodes that they add."""
    opset = opset_of(model)
    if not any(any(rules(node, opset)) for node in model.graph.all_nodes()):
        return model
    model = model.clone()
    editor, origins = Editor(model), deepcopy(origins_of(model))
    pending = list(model.graph.all_nodes())
    while pending:
        edit = NodeEditor(editor, pending.pop())
        for rule in list(rules(edit.node, opset)):
            rule(edit)
        origins.nodes.update({name_of(node): origins.of_node(name_of(edit.node)) for node in edit.added})
        pending += edit.added
    set_origins(model, origins)
    return model


def parsed_only_in_fp32(node: ir.Node, half: ir.DataType) -> bool:
    """Return whether a parser refuses or misreads the node in that half-precision type."""
    op, attributes = node.op_type, node.attributes
    if op == "IsInf":  # the sign is found by comparing with an FP32 zero
        return not (attributes.get_int("detect_negative", 1) and attributes.get_int("detect_positive", 1))
    if op in ("DeformConv", "InstanceNormalization"):  # "Inputs must be either FLOAT or FLOAT16"
        return half == ir.DataType.BFLOAT16
    return op == "Mean"  # the bytes of an FP32 1/n are stored in a constant of the half type, silently


def _rules(node: ir.Node, opset: int) -> Iterator[Rule]:
    op, attributes, data = node.op_type, node.attributes, operand(node, 0)
    if node.domain or data is None:
        return
    half = data.dtype if data.dtype in HALF_TYPES else None
    if op == "GridSample" and attributes.get_string("mode") == "linear":
        # Only "bilinear" and "bicubic" are known, still so in 10.15, and any other mode is silently read as nearest.
        # The default means linear to the parser and to every opset.
        yield lambda _: attributes.pop("mode")
    elif op == "GridSample" and attributes.get_string("mode") == "cubic":
        yield from (NodeEditor.widen, _cubic_from_nearest)
    elif op == "ReduceLogSumExp" and data.dtype in (FLOAT, *HALF_TYPES) and not reduces_nothing(node):
        yield from (NodeEditor.widen, _log_sum_exp)
    elif op == "GroupNormalization" and opset >= 21 and data.shape is not None:
        yield _group_norm_from_instance_norm
    elif op == "ScatterND" and attributes.get_string("reduction") == "none":
        yield lambda _: attributes.pop("reduction")  # refused with any value, until 10.9 by the changelog
    elif op == "Gemm" and half and any(attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        yield _gemm_without_factors
    elif half and any(operand(node, index) is None for index in _STATES.get(op, ())):
        yield _zero_states
    elif op in _STATES and not half and (source := source_of(data, *LAYOUT)) and source.dtype in HALF_TYPES:
        # TensorRT-RTX 1.7 moves the Cast into the loop, and fails on its shape. It does not move it past this.
        yield lambda edit: edit.node.replace_input_with(0, edit.add("Max", *[edit.node.inputs[0]] * 2))
    elif half and parsed_only_in_fp32(node, half):
        yield NodeEditor.widen
    elif op == "QuantizeLinear" and _mul_by_channel(data):
        yield _compute_factors


def _mul_by_channel(value: ir.Value | None) -> ir.Node | None:
    """Return the Mul by a constant for each channel that makes a feature map, if at most one number is then added."""
    if (add := made_by(value, "Add")) and scalar(add.inputs[1]) is not None:
        value = add.inputs[0]
    factors = constant(mul.inputs[1]) if (mul := made_by(value, "Mul")) else None
    return mul if factors is not None and factors.ndim > 1 and 1 < len(factors) == factors.size else None


def _compute_factors(edit: "NodeEditor") -> None:
    """Have such a Mul's factors computed, so that TensorRT 8.6 takes it into the activation's kernel.

    With constants it becomes a Scale layer, which fails an assertion beside a Q, or else needs two reformats.
    """
    mul = _mul_by_channel(edit.node.inputs[0])
    assert mul is not None
    factors = weight_of(mul)
    op_type, stored = ("Abs", factors) if factors.min() >= 0 else ("Neg", -factors)
    numbers = edit.editor.constant(f"{mul.name}/factors", stored)
    mul.replace_input_with(1, computed := edit.editor.insert(mul, op_type, [numbers], f"{mul.name}/{op_type}"))
    edit.added.append(producer_of(computed))


class NodeEditor:
    """Edits around one node, which keeps its name and its results' names."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node = editor, node
        self.added: list[ir.Node] = []

    def add(self, op_type: str, *inputs: Operand, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        """Add a node ahead of this one. Its result, and any plain number in it, has its first input's type."""
        name = f"{self.node.name}/{op_type}"
        result = self.editor.insert(self.node, op_type, self._values(inputs), name, dtype, **attributes)
        result.shape = None
        self.added.append(producer_of(result))
        return result

    def become(self, op_type: str, *inputs: Operand) -> None:
        self.node.op_type = op_type
        self.node.attributes.clear()
        self.node.resize_inputs(len(inputs))
        for index, value in enumerate(self._values(inputs)):
            self.node.replace_input_with(index, value)

    def widen(self) -> None:
        """Make the node compute in FP32, between casts."""
        for index, value in enumerate(self.node.inputs):
            if value is not None and value.dtype in HALF_TYPES:
                self.node.replace_input_with(index, self.add("Cast", value, dtype=FLOAT, to=int(FLOAT)))
        for value in self.node.outputs:
            if value.name and value.dtype and value.dtype in HALF_TYPES:
                name, uses = value.name, list(value.uses())
                narrow = cast_after(value, value.dtype, f"{self.node.name}/narrow", self.editor)
                value.name, narrow.name, value.type = self.editor.name(f"{name}_fp32"), name, ir.TensorType(FLOAT)
                redirect(value, narrow, uses)
                self.added.append(producer_of(narrow))

    def _values(self, inputs: tuple[Operand, ...]) -> list[ir.Value | None]:
        like = inputs[0].dtype if isinstance(inputs[0], ir.Value) else None
        arrays = [np.array(each, (like or FLOAT).numpy()) if isinstance(each, int | float) else each for each in inputs]
        name, graph = f"{self.node.name}/constant", self.node.graph
        return [x if isinstance(x, ir.Value | None) else self.editor.constant(name, x, graph) for x in arrays]


def _integers(*values: int) -> np.ndarray[Any, Any]:
    return np.array(values, np.int64)


def _cubic_from_nearest(edit: NodeEditor) -> None:
    """Rewrite a cubic GridSample as 16 nearest ones, since no spelling suits both opset 20 and the parser."""
    add, (data, grid), attributes = edit.add, edit.node.inputs, edit.node.attributes
    corners, padding = attributes.get_int("align_corners", 0), attributes.get_string("padding_mode", "zeros")
    shape = add("Shape", data, dtype=ir.DataType.INT64)
    size = add("Cast", add("Gather", shape, _integers(3, 2)), dtype=FLOAT, to=int(FLOAT))
    centre = add("Mul", add("Sub", size, 1), 0.5)
    half_size = add("Mul", size, 0.5)
    position = add("Add", add("Mul", grid, centre if corners else half_size), centre)
    pixel = add("Floor", position)
    fraction = add("Sub", position, pixel)
    # Only reflection depends on the corners once the pixels are known. Aligned, an axis of one pixel has no extent.
    aligned = int(bool(corners) and padding == "reflection")
    extent = add("Max", centre, 0.5) if aligned else half_size
    grids, weights = {}, {}
    for offset, (first, *rest) in _CUBIC.items():
        grids[offset] = add("Div", add("Sub", add("Add", pixel, offset), centre), extent)
        weight: Operand = first
        for coefficient in rest:
            weight = add("Add", add("Mul", fraction, weight), coefficient)
        by_axis = add("Transpose", weight, perm=[0, 3, 1, 2])
        weights[offset] = [add("Gather", by_axis, _integers(axis), axis=1) for axis in (0, 1)]
    terms = []
    for x, y in product(_CUBIC, repeat=2):
        where = add("Where", np.array([True, False]), grids[x], grids[y], dtype=FLOAT)
        values = add("GridSample", data, where, mode="nearest", padding_mode=padding, align_corners=aligned)
        terms.append(add("Mul", values, add("Mul", weights[x][0], weights[y][1])))
    edit.become("Sum", *terms)


def reduces_nothing(node: ir.Node) -> bool:
    """Return whether a reduction has no axes, and takes that to mean none and not all."""
    axes = operand(node, 1)
    empty = axes is None or ((known := constant(axes)) is not None and not known.size)
    return empty and bool(node.attributes.get_int("noop_with_empty_axes", 0))


def _log_sum_exp(edit: NodeEditor) -> None:
    """Expand ReduceLogSumExp. The importer drops the axes input and reduces all, and its Exp overflows at 89."""
    add, (data, *axes) = edit.add, edit.node.inputs
    given = {name: attribute.value for name, attribute in edit.node.attributes.items()}
    keeping: dict[str, Any] = given | {"keepdims": 1}
    largest = float(np.finfo(np.float32).max)
    # An infinite peak would turn its row into NaN.
    peak = add("Min", add("Max", add("ReduceMax", data, *axes, **keeping), -largest), largest)
    logarithm = add("ReduceLogSum", add("Exp", add("Sub", data, peak)), *axes, **given)
    edit.become("Add", logarithm, add("ReduceMax", peak, *axes, **given))


def _group_norm_from_instance_norm(edit: NodeEditor) -> None:
    """Rewrite GroupNormalization as PyTorch exports it. The changelog has per-channel scales only from 10.9."""
    add, (data, scale, bias), attributes = edit.add, edit.node.inputs, edit.node.attributes
    assert data is not None and data.shape is not None
    groups, dtype = attributes["num_groups"].as_int(), (data.dtype or FLOAT).numpy()
    grouped = add("Reshape", data, _integers(0, groups, -1))
    plain = np.ones(groups, dtype), np.zeros(groups, dtype)
    normal = add("InstanceNormalization", grouped, *plain, epsilon=attributes.get_float("epsilon", 1e-5))
    normal = add("Reshape", normal, add("Shape", data, dtype=ir.DataType.INT64))
    by_channel = _integers(-1, *[1] * (len(data.shape) - 2))
    edit.become("Add", add("Mul", normal, add("Reshape", scale, by_channel)), add("Reshape", bias, by_channel))


def _gemm_without_factors(edit: NodeEditor) -> None:
    """Move alpha and beta into Muls. The importer makes them FP32, and strong typing cannot mix that with a half."""
    add, node = edit.add, edit.node
    alpha, beta = (node.attributes.pop(name).as_float() if name in node.attributes else 1 for name in ("alpha", "beta"))
    if beta != 1 and operand(node, 2) is not None:
        node.replace_input_with(2, add("Mul", node.inputs[2], beta))
    if alpha == 1:
        return
    if not made_by(node.inputs[1], "DequantizeLinear"):
        node.replace_input_with(1, add("Mul", node.inputs[1], alpha))
        return
    # Nothing may come between quantized weights and their layer.
    result = add("Gemm", *node.inputs[:2], **{name: attribute.value for name, attribute in node.attributes.items()})
    if (bias := operand(node, 2)) is None:
        edit.become("Mul", result, alpha)
    else:
        edit.become("Add", add("Mul", result, alpha), bias)


def _zero_states(edit: NodeEditor) -> None:
    """Give a recurrent node zero initial states. The importer's are FP32 whatever the type, still so in 10.15."""
    add, node, sizes = edit.add, edit.node, ir.DataType.INT64
    data, _, recurrence, *_ = node.inputs
    assert data is not None and data.dtype is not None
    # Of steps x batch x inputs and directions x gates x hidden, a state is directions x batch x hidden.
    both = add("Concat", add("Shape", data, dtype=sizes), add("Shape", recurrence, dtype=sizes), axis=0)
    shape = add("Gather", both, _integers(0, 3, 5) if node.attributes.get_int("layout", 0) else _integers(3, 1, 5))
    zeros = add("Expand", np.zeros(1, data.dtype.numpy()), shape, dtype=data.dtype)
    node.resize_inputs(max(_STATES[node.op_type]) + 1)
    for index in _STATES[node.op_type]:
        node.replace_input_with(index, node.inputs[index] or zeros)
