"""Computing the Q/DQ pairs on weights beforehand.

onnxruntime quantizes a matrix's columns one value at a time, which takes DINOv2-S five times as long as a picture does.
Where half precision is simulated, it would do so again for every batch.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import Editor, constant, name_of, operand, remove_node
from trtkit.graph.patterns import made_by
from trtkit.graph.weights import WeightMaker

_LIMITS = {ir.DataType.INT8: (-128, 127), ir.DataType.FLOAT8E4M3FN: (-448, 448)}


def fold_weight_pairs(model: ir.Model) -> None:
    """Replace each symmetric pair on a weight, with a scale for each channel, by its result. It works in place."""
    pairs = [
        (first, second)
        for second in model.graph
        if second.op_type == "DequantizeLinear" and (first := made_by(second.inputs[0], "QuantizeLinear"))
        if first.inputs[0] and first.inputs[0].is_initializer() and _is_plain(first, second)
    ]
    if not pairs:
        return
    make_weight = WeightMaker(Editor(model))
    for first, second in pairs:
        (weight, scales, zeros), result = first.inputs, second.outputs[0]
        assert zeros is not None and zeros.dtype is not None
        rounding = partial(_rounded, np.asarray(constant(scales)), first.attributes.get_int("axis", 1), zeros.dtype)
        result.replace_all_uses_with(make_weight(name_of(result), weight, rounding))
        remove_node(second)
        remove_node(first)


def _is_plain(first: ir.Node, second: ir.Node) -> bool:
    grid = [(constant(operand(node, 1)), constant(operand(node, 2))) for node in (first, second)]
    (scales, zeros), (later_scales, later_zeros) = grid
    if scales is None or zeros is None or later_scales is None or later_zeros is None:
        return False
    return (
        not (first.domain or second.domain or first.outputs[0].is_graph_output() or second.outputs[0].is_graph_output())
        and len(first.outputs[0].uses()) == 1
        and first.attributes.keys() == second.attributes.keys() <= {"axis"}
        and first.attributes.get_int("axis") == second.attributes.get_int("axis")
        and first.outputs[0].dtype in _LIMITS
        and first.inputs[0] is not None
        and first.inputs[0].dtype == second.outputs[0].dtype
        and scales.ndim == 1
        and np.array_equal(scales, later_scales)
        and not (zeros.astype(bool).any() or later_zeros.astype(bool).any())
    )


def _rounded(scales: Array, axis: int, dtype: ir.DataType, weight: Array) -> Array:
    steps = scales.astype(np.float32).reshape(-1, *(1,) * (weight.ndim - 1 - axis % weight.ndim))
    levels = np.clip(weight.astype(np.float32, copy=False) / steps, *_LIMITS[dtype])
    levels = np.rint(levels) if dtype.is_integer() else levels.astype(dtype.numpy()).astype(np.float32)
    return np.asarray(levels * steps).astype(weight.dtype, copy=False)
