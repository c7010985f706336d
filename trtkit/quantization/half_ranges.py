"""How large each float tensor gets: measured where it must be, derived where it can be."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, peak
from trtkit.graph.edit import constant, name_of, operand
from trtkit.graph.ops import FLOAT, MOVING, floats
from trtkit.graph.patterns import made_by
from trtkit.quantization.half_types import half_inputs

_UNIT = {"Cos", "Erf", "HardSigmoid", "Hardmax", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"}
_NO_LARGER = MOVING | {
    "Abs", "AveragePool", "Clip", "ConstantOfShape", "Gelu", "GlobalAveragePool", "HardSwish", "Neg", "ReduceMean",
    "Resize", "Upsample",
}  # fmt: skip
# A huge operand makes a huge result, on some data.
_CARRYING = _NO_LARGER | {"Add", "Cast", "CastLike", "Mul", "ScatterElements", "ScatterND", "Sub", "Sum"}


def observed_tensors(model: ir.Model) -> list[str]:
    """Return the main graph's float tensors, inputs included, whose peak magnitude does not follow from others'."""
    nodes = (node for node in model.graph if node.op_type not in _UNIT | _NO_LARGER and not _adds_a_mask(node))
    computed = [value for node in nodes for value in node.outputs]
    return [name_of(value) for value in floats([*model.graph.inputs, *computed]) if value.name]


def _adds_a_mask(node: ir.Node) -> bool:
    """Return whether it adds only zeros and infinities. Measured on TensorRT 8.6, such a sum seems to need FP32."""
    for mask in node.inputs if node.op_type == "Add" else ():
        arrays = list(map(constant, where.inputs[1:] if (where := made_by(mask, "Where")) else [mask]))
        if all(each is not None and not peak(each) for each in arrays):
            return True
    return False


def constants_of(node: ir.Node) -> list[Array]:
    """Return the float constants that a node computes with, whether they are inputs or attributes."""
    arrays = [array for index in half_inputs(node) if (array := constant(node.inputs[index])) is not None]
    for name in {"ConstantOfShape": ["value"], "Pad": ["value"], "Clip": ["min", "max"]}.get(node.op_type, []):
        if name in node.attributes and node.outputs[0].dtype == FLOAT:
            given = node.attributes[name].value
            arrays.append(np.asarray(given) if isinstance(given, float) else given.numpy())
    return arrays


def magnitudes(model: ir.Model, peaks: Mapping[str, float]) -> dict[ir.Value, float]:
    """Return an upper estimate for each computed or input tensor about which something is known."""
    known = {value: peaks[name_of(value)] for value in model.graph.inputs if value.name in peaks}
    for node in model.graph.all_nodes():
        derived = _derive(node, known)
        for value in floats(node.outputs):
            if (size := peaks.get(name_of(value), derived)) is not None:
                known[value] = size
    return known


def huge_constants(model: ir.Model, limit: float) -> dict[ir.Node, float]:
    """Return the nodes that meet a constant beyond `limit`, or what is made from one, each with that constant's size.

    Data cannot show these: with no padding in the samples, an attention mask is all zeros.
    """
    nodes: dict[ir.Node, float] = {}
    carried: dict[ir.Value | None, float] = {}
    for node in model.graph.all_nodes():
        # A bound of Clip that is out of range stands for no bound.
        own = [] if node.op_type == "Clip" else [peak(array) for array in constants_of(node)]
        size = max([*own, *(carried.get(value, 0.0) for value in node.inputs)], default=0.0)
        if size > limit:
            nodes[node] = size
            if node.op_type in _CARRYING or (node.op_type == "Div" and node.inputs[0] in carried):
                carried.update(dict.fromkeys(floats(node.outputs), size))
    return nodes


def _derive(node: ir.Node, known: Mapping[ir.Value, float]) -> float | None:
    if node.op_type in _UNIT:
        return 1.0
    inputs = [value for index in half_inputs(node) if (value := node.inputs[index]) is not None]
    sizes = [known[value] for value in inputs if value in known]
    if node.op_type == "Clip":
        low, high = constant(operand(node, 1)), constant(operand(node, 2))
        if sizes and low is not None and high is not None:
            return min(max(*sizes, float(low.max()), -float(high.min())), float(max(abs(low).max(), abs(high).max())))
    elif node.op_type in _NO_LARGER:
        sizes += [peak(array) for array in constants_of(node)]
    # Other ops come here only if they could not be measured, as inside a Loop. Their operands are the best guess.
    return max(sizes, default=None)
