"""The constant that hides positions from a Softmax, brought into FP16's range.

Exporters use the most negative float32, or minus infinity, which would pin every attention block to FP32. The result
is the same unless a row hides every position, where it has no meaning anyway.
"""

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant
from trtkit.graph.ops import FLOAT, MOVING
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import made_by, readers

HIDDEN = 1e4
_HUGE = 16_000  # half precision is trusted up to a quarter of its range
_CARRYING = MOVING | {"Add", "Sub", "Mul", "Div", "Cast", "Clip", "ScatterND"}


def clamp_masks(rewriter: Rewriter) -> int:
    count, scores = 0, _from_products(rewriter.model)
    for node in rewriter.nodes(*_CARRYING, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value") if node.op_type == "ConstantOfShape" else None
        masks = {index: array for index, value in enumerate(node.inputs) if _is_mask(array := constant(value))}
        if not (masks or (fill is not None and _is_mask(fill.numpy()))):
            continue
        # A large factor on the scores themselves is a temperature.
        if (node.op_type in ("Mul", "Div") and scores.intersection(node.inputs)) or not (ends := softmax_ends(node)):
            continue
        if fill is not None:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(_clamped(fill.numpy())))
        for each in (node, *ends):  # a test for hidden positions must look for the new constant
            for index, value in enumerate(each.inputs):
                if (array := constant(value)) is not None and _is_mask(array):
                    each.replace_input_with(index, rewriter.constant(f"{each.name}/mask", _clamped(array)))
        for end in ends:
            _drop_nan_guard(end, rewriter)
        count += 1
    return count


def _clamped(array: Array) -> Array:
    return np.asarray(array.clip(-HIDDEN, HIDDEN), np.float32)  # numpy 1 widens an array with no axes


def _is_mask(array: Array | None) -> bool:
    """Whether a constant has huge entries, all alike."""
    if array is None or array.dtype != np.float32:
        return False
    sizes = np.abs(array)
    return len(np.unique(array[sizes > _HUGE])) == 1 and not np.any((sizes > HIDDEN) & (sizes <= _HUGE))


def _from_products(model: ir.Model) -> set[ir.Value]:
    """The float tensors that are computed from a matrix product or a convolution."""
    found: set[ir.Value] = set()
    for node in model.graph:
        if node.op_type in ("Conv", "Einsum", "Gemm", "MatMul") or found.intersection(node.inputs):
            found.update(value for value in node.outputs if value.dtype == FLOAT)
    return found


def softmax_ends(start: ir.Node) -> list[ir.Node]:
    """The Softmaxes and comparisons that a node's result ends in, or nothing if it also goes anywhere else."""
    ends, seen, waiting = list[ir.Node](), {start}, [start]
    while waiting:
        for value in waiting.pop().outputs:
            if value.is_graph_output():
                return []
            for node in readers(value) if value.dtype in (FLOAT, None) else ():
                if node in seen:
                    continue
                seen.add(node)
                if node.domain or node.op_type not in (*_CARRYING, "Softmax", "Equal"):
                    return []
                (waiting if node.op_type in _CARRYING else ends).append(node)
    return ends if any(node.op_type == "Softmax" for node in ends) else []


def _drop_nan_guard(softmax: ir.Node, rewriter: Rewriter) -> None:
    """torch replaces the NaN that a row of minus infinity gives. There is none now, and the guard would stop fusion."""
    result = softmax.outputs[0]
    for guard in readers(result):
        test = made_by(guard.inputs[0], "IsNaN") if guard.op_type == "Where" else None
        if test and test.inputs[0] is result and guard.inputs[2] is result and rewriter.may_remove([guard, test]):
            guard.outputs[0].replace_all_uses_with(result)
