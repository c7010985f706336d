"""Linear layers as products of two matrices.

TensorRT gives a MatMul on four axes slow batched kernels, which are 60% of ConvNeXt's time. Where 8.6 joins INT8
products on three axes, it adds small copies to every run, which take a tenth of DINOv2-S's time. What follows a
product element by element is flattened with it, so that it still joins the product's kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import name_of, producer_of
from trtkit.graph.ops import ELEMENTWISE, QDQ
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import constant_shape, made_by, readers
from trtkit.graph.symbolic.operands import Shape


class _Rows(NamedTuple):
    """A result as a `matrix`. It had this `shape`, whose leading axes the tensor `root` still has."""

    matrix: ir.Value
    shape: Shape
    root: ir.Value


def flatten_products(rewriter: Rewriter) -> int:
    """Flatten the products on four axes or more."""
    return _flatten(rewriter, lambda source: rewriter.known.rank(source) > 3)


def flatten_projections(rewriter: Rewriter) -> int:
    """Flatten the INT8 products that share an input, as attention's do. In FP16 that would cost time."""

    def is_shared(source: ir.Value) -> bool:
        products = sum(node.op_type == "MatMul" for node in readers(source))
        quantized = rewriter.setting.before_int8 or made_by(source, "DequantizeLinear")
        return bool(quantized) and products > 1 and rewriter.known.rank(source) == 3

    return _flatten(rewriter, is_shared)


def _flatten(rewriter: Rewriter, is_chosen: Callable[[ir.Value], bool]) -> int:
    """Run each product whose input is chosen, and the nodes that go with it, on a tensor of rows."""
    known, nodes = rewriter.known, rewriter.nodes("MatMul", *ELEMENTWISE, *QDQ)
    sources = {node: found for node in nodes if (found := _row_operands(rewriter, node))}
    products = [node for node in sources if node.op_type == "MatMul" and is_chosen(sources[node][0])]
    entries = {first for product in products for first in _with_quantization(product, sources)}
    flat: dict[ir.Value, ir.Value] = {}  # the tensors that later nodes may read as rows
    results: dict[ir.Value, _Rows] = {}
    for node, operands in sources.items():
        first, result = operands[0], node.outputs[0]
        if node in entries and first not in flat:
            shape = np.array([-1, known.size(first, -1)], np.int64)
            flat[first] = rewriter.add("Reshape", [first, shape], [node], "as_rows")
        if node in entries or (node.op_type not in QDQ and all(each in flat and each in results for each in operands)):
            (rows,) = rewriter.redo(node, [flat[each] if each in operands else each for each in node.inputs], "rows")
            results[result] = _Rows(rows, known.shape(result) or (), results[first].root if first in results else first)
            if result.name not in rewriter.kept:
                flat[result] = rows
    for old, new in flat.items():
        rewriter.origins.tensors[name_of(new)] = rewriter.origins.of_tensor(name_of(old))
    for result, flattened in results.items():
        rewriter.replace(result, _unflattened(rewriter, flattened))
    return len(products)


def _row_operands(rewriter: Rewriter, node: ir.Node) -> list[ir.Value]:
    """Return a node's computed operands, if it does the same to each row of theirs, and those rows have fixed sizes."""
    known, result = rewriter.known, node.outputs[0]
    operands = [value for value in node.inputs if value is not None and not known.is_fixed(value)]
    shapes = [known.shape(value) for value in node.inputs if value is not None and known.is_fixed(value)]
    if not all(known.size(value, -1) for value in (*operands, result)):
        return []
    if node.op_type == "MatMul":
        return operands if operands == [node.inputs[0]] and len(shapes[0] or ()) == 2 else []
    if node.op_type in QDQ:
        return operands if operands == [node.inputs[0]] and all(shape == () for shape in shapes) else []
    same_rows = all(known.shape(value) == known.shape(result) for value in operands)
    return operands if same_rows and all(shape is not None and len(shape) <= 1 for shape in shapes) else []


def _with_quantization(product: ir.Node, sources: dict[ir.Node, list[ir.Value]]) -> list[ir.Node]:
    """Return a product with the Q/DQ pair and the rescaling before it, which TensorRT fuses only when they touch it."""
    chain = [product]
    for op_type in ("DequantizeLinear", "QuantizeLinear", "Mul"):
        node = (value := sources[chain[-1]][0]).producer()
        if node is None or node.op_type != op_type or len(sources.get(node, ())) != 1:
            break
        if op_type == "Mul" and len(readers(value)) > 1:
            break
        chain.append(node)
    return chain


def _unflattened(rewriter: Rewriter, found: _Rows) -> ir.Value:
    """Give the rows their leading axes again, which are read from the root if several of them vary."""
    rows, shape, root = found
    node = producer_of(rows)
    if (fixed := constant_shape((), shape)) is not None:
        return rewriter.add("Reshape", [rows, fixed], [node], "unflattened")
    ends = [np.array([end], np.int64) for end in (0, -1)]
    leading = rewriter.add("Slice", [rewriter.add("Shape", [root], [node], "shape"), *ends], [node], "leading")
    sizes = rewriter.add("Concat", [leading, np.array(shape[-1:], np.int64)], [node], "sizes", axis=0)
    return rewriter.add("Reshape", [rows, sizes], [node], "unflattened")
