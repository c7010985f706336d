"""Choosing the nodes that must stay in FP32 when the rest of a model goes to half precision."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import peak
from trtkit.data.samples import is_mask
from trtkit.graph.edit import constant, name_of, operand, source_of, with_inner
from trtkit.graph.ends.tensors import DECODING
from trtkit.graph.inference import is_standard
from trtkit.graph.ops import MOVING, QDQ, floats, subgraphs
from trtkit.graph.opsets import opset_of
from trtkit.graph.patterns import made_by, readers
from trtkit.quantization.formats import BF16, Format
from trtkit.quantization.half_coordinates import coordinate_nodes
from trtkit.quantization.half_ranges import constants_of, huge_constants, magnitudes
from trtkit.quantization.half_types import half_inputs, obstacle

# Real data may exceed what the samples showed, and a sum's partial results may exceed the sum.
HEADROOM = 4
SUBNORMAL_SLACK = 8  # subnormal numbers lose a bit at each halving, and the first three do not matter
LEAST_STRIDE = 8  # pixels, that of a YOLO head's finest grid

_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_POINTWISE = MOVING | _ARITHMETIC | {"Abs", "Cast", "Clip", "Exp", "Neg", "Pow", "Sigmoid", "Sqrt", "Tanh"}
_HEAVY = {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_SUMS = {"GlobalAveragePool", "ReduceMean", "ReduceSum"}
_TOWARDS_DIVISOR = MOVING | _SUMS | {"Cast", "Clip", "Pow", "Reciprocal", "Sqrt", "Sub"}
_TOWARDS_SOFTMAX = MOVING | _ARITHMETIC | {"Cast", "Clip", "ScatterND"}
_GUARDED = _ARITHMETIC | {"Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Where"}

Findings = Iterator[tuple[ir.Node, str]]


def nodes_for_fp32(
    model: ir.Model,
    half: Format,
    peaks: Mapping[str, float],
    keep: Collection[str] = (),
    only: Collection[str] | None = None,
) -> dict[str, str]:
    """Return the nodes that must stay FP32, in graph order, each with the reason.

    `peaks` has the largest finite magnitude of those `observed_tensors` that could be measured. `keep` and `only`
    hold node names; a node with subgraphs stands for all the nodes inside it.
    """
    nodes = list(model.graph.all_nodes())
    candidates = {node for node in nodes if _computes_floats(node)}
    largest, smallest = half.largest / HEADROOM, half.smallest_normal
    opset = max(opset_of(model), half.opset)
    fixed, counted = _independent_of_floats(model)
    chosen = set(nodes) if only is None else _named(nodes, only)
    rules: list[Findings] = [
        ((node, "kept on request") for node in _named(nodes, keep)),
        ((node, "not selected") for node in candidates - chosen),
        ((node, why) for node in candidates if (why := obstacle(node, half, opset))),
        # TensorRT-RTX fails to build a Scan with casts in its body.
        ((inner, "inside a Scan") for node in nodes if node.op_type == "Scan" for inner in with_inner(node)),
        ((node, f"constant of size {size:.3g}") for node, size in huge_constants(model, largest).items()),
        _variances(nodes, fixed),
        _epsilons(nodes, fixed, smallest),
        _out_of_range(nodes, magnitudes(model, peaks), smallest, largest),
        _shape_arithmetic(nodes, fixed, counted),
        ((node, "coordinates") for node in coordinate_nodes(nodes)),
        ((node, "decoding") for node in nodes if name_of(node).startswith(DECODING)),
        _coordinates(model, counted) if half is BF16 else iter(()),
    ]
    reasons: dict[ir.Node, str] = {}
    for rule in rules:
        for node, reason in rule:
            if node in candidates:
                reasons.setdefault(node, reason)
    if only is None:
        reasons.update(
            dict.fromkeys(_gaps([node for node in nodes if node in candidates], reasons), "between FP32 nodes")
        )
    return {name_of(node): reasons[node] for node in nodes if node in reasons}


def nodes_in_half(model: ir.Model, fp32_nodes: Collection[str]) -> list[str]:
    """Return the nodes that compute in half precision if these stay FP32, in graph order."""
    return [name_of(node) for node in model.graph.all_nodes() if node.name not in fp32_nodes and _computes_floats(node)]


def _computes_floats(node: ir.Node) -> bool:
    if node.op_type in (*QDQ, "Shape", "Size") or subgraphs(node):
        return False
    return bool(floats([*node.inputs, *node.outputs]))


def _named(nodes: Sequence[ir.Node], names: Collection[str]) -> set[ir.Node]:
    wanted = set(names)
    return {inner for node in nodes if node.name in wanted for inner in with_inner(node)}


def _independent_of_floats(model: ir.Model) -> tuple[set[ir.Value], set[ir.Value]]:
    """Return the float tensors that owe nothing to the float data, and those of them made from sizes and positions."""
    fixed = {value for graph in model.graphs() for value in graph.initializers.values()}
    counted: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        inputs = floats(node.inputs)
        if not fixed.issuperset(inputs) or subgraphs(node) or not is_standard(node):
            continue
        # A layer with weights turns token numbers into data. An outer product of positions and frequencies does not.
        weights = [array for array in map(constant, inputs) if array is not None and array.ndim > 1]
        if node.op_type in _HEAVY | {"Gather"} and any(array.size > max(array.shape) for array in weights):
            continue
        source = operand(node, 0)
        from_integers = (
            source is not None and source.dtype in (ir.DataType.INT32, ir.DataType.INT64) and not _casts_mask(node)
        )
        if node.op_type == "Range" or (node.op_type in ("Cast", "CastLike") and from_integers):
            counted.update(floats(node.outputs))
        elif not inputs and node.op_type != "ConstantOfShape":
            continue
        elif counted.intersection(inputs):
            counted.update(floats(node.outputs))
        fixed.update(floats(node.outputs))
    return fixed, counted


def _casts_mask(node: ir.Node) -> bool:
    """Return whether a node reads an input that holds only ones and zeros, and so counts nothing."""
    source = source_of(operand(node, 0), "Cast", "Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze")
    return source is not None and source.is_graph_input() and (is_mask(name_of(source)) or _ends_in_softmax(node))


def _ends_in_softmax(start: ir.Node) -> bool:
    """Return whether a node's result goes into Softmaxes, and otherwise only into tests for equality."""
    ends, seen, waiting = set[str](), {start}, [start]
    while waiting:
        for value in floats(waiting.pop().outputs):
            fresh = set(readers(value)) - seen
            seen |= fresh
            waiting += (node for node in fresh if node.op_type in _TOWARDS_SOFTMAX)
            ends.update(node.op_type for node in fresh if node.op_type not in _TOWARDS_SOFTMAX)
            if value.is_graph_output():
                return False
    return ends - {"Equal"} == {"Softmax"}


def _shape_arithmetic(nodes: Sequence[ir.Node], fixed: set[ir.Value], counted: set[ir.Value]) -> Findings:
    """Yield the nodes that compute sizes and positions. FP16 cannot count past 2048, nor BF16 past 256."""
    sizes: set[ir.Value] = set()
    for node in reversed(nodes):
        inputs = floats(node.inputs)
        to_integer = not floats(node.outputs) and fixed.issuperset(inputs) and counted.intersection(inputs)
        if counted.intersection(node.outputs) or to_integer or sizes.intersection(node.outputs):
            yield node, "arithmetic on shapes or indices"
            sizes.update(fixed.intersection(inputs))
        # Resize's scales, for example.
        sizes.update(fixed.intersection(inputs).difference(node.inputs[index] for index in half_inputs(node)))


def _out_of_range(nodes: Sequence[ir.Node], sizes: Mapping[ir.Value, float], least: float, most: float) -> Findings:
    for node in nodes:
        seen = [sizes[value] for value in floats([*node.inputs, *node.outputs]) if value in sizes]
        if (size := max(seen, default=0.0)) > most:
            yield from ((inner, f"values reach {size:.3g}") for inner in with_inner(node))
        elif faint := [size for size in seen if 0 < size < least]:
            yield node, f"values stay below {min(faint):.3g}"


def _variances(nodes: Sequence[ir.Node], fixed: set[ir.Value]) -> Findings:
    """Yield the nodes of each normalization.

    A sum of squares overflows FP16 from inputs of 256, so samples that happened to be small prove nothing.
    """
    starts = []
    for node in nodes:
        if node.op_type in ("ReduceL2", "ReduceSumSquare"):
            starts.append(node)
        elif node.op_type == "LpNormalization":
            yield node, "normalization"
        elif _is_square(node) and any(user.op_type in _SUMS for user in _users(node)):
            starts.append(node)
            # Subtracting the mean cancels the leading digits, so it belongs with the square.
            centred = made_by(source_of(operand(node, 0), "Cast"), "Sub")
            if centred and (mean := made_by(source_of(operand(centred, 1), "Cast"), *_SUMS)):
                yield from ((part, "normalization") for part in (mean, centred))
    yield from ((node, "normalization") for node in _up_to_division(nodes, starts, fixed))


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        exponent = constant(operand(node, 1))
        return exponent is not None and bool(np.all(exponent >= 2))
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _users(node: ir.Node) -> list[ir.Node]:
    """Return the nodes that read a node's result, directly or through a Cast."""
    direct = node.successors()
    return [*direct, *(user for cast in direct if cast.op_type == "Cast" for user in cast.successors())]


def _epsilons(nodes: Sequence[ir.Node], fixed: set[ir.Value], smallest: float) -> Findings:
    least = smallest / SUBNORMAL_SLACK
    starts = []
    for node in nodes:
        for array in constants_of(node) if node.op_type in _GUARDED else ():
            is_divisor = node.op_type == "Div" and bool(np.any((array != 0) & (np.abs(array) < least)))
            if is_divisor or (0 < peak(array) < least and array.min() == array.max()):
                starts.append(node)
    yield from ((node, "constant too small") for node in _up_to_division(nodes, starts, fixed))


def _up_to_division(nodes: Sequence[ir.Node], starts: Collection[ir.Node], fixed: set[ir.Value]) -> Iterator[ir.Node]:
    """Yield the nodes from each start up to the one, such as a division, that brings its result back to the data."""
    starts = set(starts)
    delicate: set[ir.Value] = set()
    for node in nodes:
        inputs = floats(node.inputs)
        if node in starts or (delicate.intersection(inputs) and node.op_type not in _HEAVY):
            yield node
            alone = node.op_type in _ARITHMETIC and all(value in delicate or value in fixed for value in inputs)
            if node in starts or alone or node.op_type in _TOWARDS_DIVISOR:
                delicate.update(node.outputs)


def _coordinates(model: ir.Model, counted: set[ir.Value]) -> Findings:
    """Yield the tail of a detector, which adds a grid and multiplies by strides. BF16 has steps of 4 pixels at 640."""
    ends = set(model.graph.outputs)
    tail = []
    for node in reversed(model.graph):
        if node.op_type == "NonMaxSuppression" or not is_standard(node):
            ends.update(floats(node.inputs))
        elif node.op_type in _POINTWISE and ends.intersection(node.outputs):
            tail.append(node)
            ends.update(floats(node.inputs))
    for node in tail:
        in_pixels = any(peak(array) >= LEAST_STRIDE and np.all(array * 2 % 1 == 0) for array in constants_of(node))
        if node.op_type in _ARITHMETIC and (in_pixels or counted.intersection(node.inputs)):
            yield from ((part, "coordinates") for part in tail)
            return


def _gaps(nodes: Sequence[ir.Node], reasons: Collection[ir.Node]) -> set[ir.Node]:
    """Return the cheap nodes with only FP32 before and after them, where half precision would only add casts."""
    cheap = [node for node in nodes if node not in reasons and node.op_type not in _HEAVY]
    after, before = set(reasons), set(reasons)
    for node in cheap:
        sources = [value.producer() for value in floats(node.inputs) if not value.is_initializer()]
        if sources and after.issuperset(sources):
            after.add(node)
    for node in reversed(cheap):
        users = [use.node for value in floats(node.outputs) for use in value.uses()]
        if all(user in before or user.op_type in ("Shape", "Size") for user in users):
            before.add(node)
    return (after & before).difference(reasons)
