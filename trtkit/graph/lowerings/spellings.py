"""Lowers the forms of an operator that differ only in spelling from one that TensorRT and ONNX's inference take."""

import re
from string import ascii_lowercase

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant, operand, source_of
from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.patterns import made_by

_MIDDLE = 128  # of UINT8, which is 0 in INT8


def has_capitals(node: ir.Node) -> bool:
    return node.op_type == "Einsum" and bool(re.search("[A-Z]", node.attributes.get_string("equation", "")))


def rename_letters(op: Expansion, node: ir.Node) -> bool:
    """Give an Einsum small letters. They keep their order, which is that of the axes of a result that is not named."""
    equation = node.attributes["equation"].as_string()
    if len(letters := sorted(filter(str.isalpha, set(equation)))) > len(ascii_lowercase):
        return False
    renamed = equation.translate(dict(zip(map(ord, letters), ascii_lowercase, strict=False)))
    return op.finish(op("Einsum", *node.inputs, equation=renamed))


def has_flat_signal(node: ir.Node) -> bool:
    signal = operand(node, 0) if node.op_type == "STFT" else None
    return signal is not None and signal.shape is not None and len(signal.shape) == 2


def add_signal_axis(op: Expansion, node: ir.Node) -> bool:
    """Give an STFT's signal the last axis that says that it is real, which PyTorch has left out."""
    return op.finish(op("STFT", op("Unsqueeze", node.inputs[0], [2]), *node.inputs[1:], **node.attributes))


def has_zero_point(node: ir.Node) -> bool:
    zero = constant(operand(node, 2)) if node.op_type == "DequantizeLinear" else None
    return zero is not None and (zero.dtype == np.uint8 or (zero.dtype == np.int8 and bool(zero.any())))


def centre_on_zero(op: Expansion, node: ir.Node) -> bool:
    """Make a pair in UINT8 around 128 one in INT8 around 0, and likewise stored weights that fit. Both are exact."""
    source, scale, zero = node.inputs[0], node.inputs[1], constant(node.inputs[2])
    assert zero is not None
    # PyTorch's exporter puts a Cast that changes nothing between the two.
    if (uncast := source_of(source, "Cast", "Identity")) and source and uncast.dtype == source.dtype:
        source = uncast
    if first := made_by(source, "QuantizeLinear"):
        own = constant(operand(first, 2))
        if own is None or (own != _MIDDLE).any() or (zero != _MIDDLE).any():
            return False
        attributes = {name: each for name, each in first.attributes.items() if name != "output_dtype"}
        centred = op("QuantizeLinear", *first.inputs[:2], np.zeros(own.shape, np.int8), **attributes)
    elif (stored := constant(source)) is not None and zero.ndim <= 1 and "block_size" not in node.attributes:
        axis = node.attributes.get_int("axis", 1) % max(stored.ndim, 1)
        steps = stored.astype(np.int16) - zero.reshape([-1 if each == axis else 1 for each in range(stored.ndim)])
        if not np.array_equal(steps, steps.astype(np.int8)):
            return False
        centred = op.tensor(steps.astype(np.int8))
    else:
        return False
    return op.finish(op("DequantizeLinear", centred, scale, np.zeros(zero.shape, np.int8), **node.attributes))
