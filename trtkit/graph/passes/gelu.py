"""GELU, however it is spelt, as the one form that TensorRT fuses into the layer before it.

That is the Gelu operator where the parser has it, and otherwise the pieces in the order that TensorRT 8.6 knows.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.graph.ops import FLOAT
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import made_by, readers, scalar

GELU_OPSET = 20
_ARITHMETIC = ("Add", "Mul", "Div", "Pow")
# How far a coefficient may be off: by FP32's rounding or, in reduced precision, as far as 1.414 is from sqrt(2).
EXACT, ROUNDED = 1e-6, 2e-4
ROOT, CUBIC = math.sqrt(2 / math.pi), 0.044715
SATURATED = 8  # an input at which the Erf and the Tanh have reached 1 in FP32

Polynomial = dict[tuple[int, int], float]
"""Coefficients, by the power of the input and the power of its Erf or Tanh."""
_INNER: dict[str, Polynomial] = {"Erf": {(1, 0): math.sqrt(0.5)}, "Tanh": {(1, 0): ROOT, (3, 0): ROOT * CUBIC}}
_OUTER: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}


@dataclass(frozen=True)
class Gelu:
    source: ir.Value
    result: ir.Value
    approximate: bool
    nodes: list[ir.Node]

    def step(self, rewriter: Rewriter, op_type: str, *inputs: ir.Value | float) -> ir.Value:
        """Add a node of another spelling. A plain number gets the source's type."""
        dtype = (self.source.dtype or FLOAT).numpy()
        operands = [each if isinstance(each, ir.Value) else np.array(each, dtype) for each in inputs]
        return rewriter.add(op_type, operands, self.nodes, op_type.lower())


def fuse_gelus(rewriter: Rewriter) -> int:
    count = 0
    for gelu in list(find_gelus(rewriter.model, ROUNDED if rewriter.reduced else EXACT)):
        whole = rewriter.opset >= GELU_OPSET
        if gelu.source.dtype == FLOAT and not _has_form(gelu, whole) and rewriter.may_remove(gelu.nodes, gelu.result):
            rewriter.replace(gelu.result, _as_operator(rewriter, gelu) if whole else _as_pieces(rewriter, gelu))
            count += 1
    return count


def find_gelus(model: ir.Model, tolerance: float) -> Iterator[Gelu]:
    for node in model.graph:
        source = node.inputs[0] if node.op_type in ("Gelu", *_INNER) and not node.domain else None
        if source is None or source.dtype not in (FLOAT, ir.DataType.FLOAT16):
            continue
        if node.op_type == "Gelu":
            yield Gelu(source, node.outputs[0], node.attributes.get_string("approximate") == "tanh", [node])
        elif gelu := _around(node, tolerance):
            yield gelu


def _around(curve: ir.Node, tolerance: float) -> Gelu | None:
    """The GELU whose Erf or Tanh this is. Comparing polynomials covers every order of the sums and products."""
    argument = curve.inputs[0]
    assert argument is not None
    for source in _upstream(argument, 5):
        nodes = [curve]
        if not _equal(_expand(argument, source, None, nodes), _INNER[curve.op_type], tolerance):
            continue
        result = curve.outputs[0]
        for _ in range(3):
            if len(later := readers(result)) != 1:
                break
            result, outer = later[0].outputs[0], list[ir.Node]()
            # An error in the outer coefficients would grow with the input.
            if _equal(_expand(result, source, curve.outputs[0], outer), _OUTER, 0):
                return Gelu(source, result, curve.op_type == "Tanh", [*outer, *nodes])
    return None


def _upstream(value: ir.Value, depth: int) -> Iterator[ir.Value]:
    node = made_by(value, *_ARITHMETIC, "Clip") if depth else None
    for source in node.inputs if node else ():
        if source is not None and not source.is_initializer():
            yield source
            yield from _upstream(source, depth - 1)


def _expand(
    value: ir.Value | None, source: ir.Value, curve: ir.Value | None, nodes: list[ir.Node], depth: int = 6
) -> Polynomial | None:
    """A value as a polynomial, if it is one. The nodes that compute it are added to `nodes`."""
    if value is source or (value is curve and curve is not None):
        return {(1, 0) if value is source else (0, 1): 1}
    if (number := scalar(value)) is not None:
        return {(0, 0): number}
    clip = made_by(value, "Clip") if curve is None else None
    if clip and clip.inputs[0] is source and list(map(scalar, clip.inputs[1:])) == [-SATURATED, SATURATED]:
        nodes.append(clip)
        return {(1, 0): 1}
    if not depth or (node := made_by(value, *_ARITHMETIC)) is None:
        return None
    nodes.append(node)
    left, right = (_expand(each, source, curve, nodes, depth - 1) for each in node.inputs)
    if left is None or right is None:
        return None
    number = scalar(node.inputs[1])
    if node.op_type == "Add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if node.op_type == "Mul":
        return _product(left, right)
    if node.op_type == "Div":
        return _product(left, {(0, 0): 1 / number}) if number else None
    return _product(left, left) if number == 2 else _product(_product(left, left), left) if number == 3 else None


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (a, b), first in left.items():
        for (c, d), second in right.items():
            result[a + c, b + d] += first * second
    return result


def _equal(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted)


def _has_form(gelu: Gelu, whole: bool) -> bool:
    last = gelu.nodes[0]
    if whole or last.op_type == "Gelu":
        return whole and last.op_type == "Gelu"
    return not gelu.approximate and last.op_type == "Mul" and scalar(last.inputs[1]) == 0.5


def _as_operator(rewriter: Rewriter, gelu: Gelu) -> ir.Value:
    return rewriter.add("Gelu", [gelu.source], gelu.nodes, "gelu", approximate="tanh" if gelu.approximate else "none")


def _as_pieces(rewriter: Rewriter, gelu: Gelu) -> ir.Value:
    step = partial(gelu.step, rewriter)
    if gelu.approximate:
        bounded = step("Clip", gelu.source, -SATURATED, SATURATED)  # the cube would overflow FP16
        slope = step("Add", step("Mul", step("Mul", bounded, bounded), ROOT * CUBIC), ROOT)
        curve = step("Tanh", step("Mul", bounded, slope))
    else:
        curve = step("Erf", step("Div", gelu.source, math.sqrt(2)))
    return step("Mul", step("Mul", gelu.source, step("Add", curve, 1)), 0.5)
