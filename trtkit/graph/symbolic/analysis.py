"""Working out each tensor's shape, and its content where that does not depend on the data."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.edit import constant, name_of, producer_of
from trtkit.graph.inference import is_standard
from trtkit.graph.ops import is_random, subgraphs
from trtkit.graph.symbolic.algebra import Algebra, Bounds, ShapeError, Size
from trtkit.graph.symbolic.constants import compute, node_proto
from trtkit.graph.symbolic.entries import result_entries, stored_entries
from trtkit.graph.symbolic.operands import Operands, Shape, UnknownError
from trtkit.graph.symbolic.shapes import result_shapes

MAX_ENTRIES = 64  # several times the pads of a tensor with TensorRT's most axes, which is 8
_COUNTING = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
# What a rule raises on a malformed node, which is for TensorRT's parser to explain.
_NO_PROOF = (UnknownError, ArithmeticError, LookupError, ValueError)

Axis = tuple[str, int]
"""An input's name and one of its axes."""


@dataclass(frozen=True)
class _Facts:
    """`fixed` says that the content is the same for every input, and `derived` that a rule gave the entries."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    entries: Array | None = None
    fixed: bool = False
    derived: bool = False

    @property
    def is_small(self) -> bool:
        return is_static(self.shape) and math.prod(self.shape or ()) <= MAX_ENTRIES


def is_static(shape: Iterable[Size] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


class Analysis:
    """What holds for every input whose dynamic axes lie within their `bounds`, if the model runs on it at all.

    An axis with no bounds has any size, and axes of one name are equal. A tensor is analysed when it is first asked
    for, so a pass may go on editing the model as long as each tensor keeps its meaning.
    """

    def __init__(self, model: ir.Model, bounds: Mapping[Axis, Bounds] | None = None) -> None:
        self.algebra, self._failures = Algebra(), dict[ir.Node, str]()
        self._model, self._bounds, self._opset = model, bounds or {}, model.opset_imports.get("", 1)
        self._facts: dict[ir.Value, _Facts] = {}
        self._small: dict[ir.Value, Array | None] = {}

    def dtype(self, tensor: ir.Value | None) -> ir.DataType | None:
        return self._of(tensor).dtype

    def shape(self, tensor: ir.Value | None) -> Shape | None:
        """Return a tensor's sizes, as numbers or expressions, or None if not even its rank is known."""
        return self._of(tensor).shape

    def rank(self, tensor: ir.Value | None) -> int:
        """Return a tensor's number of axes, or 0 if that is not known."""
        return len(self.shape(tensor) or ())

    def size(self, tensor: ir.Value | None, axis: int) -> int | None:
        """Return the size of one axis, if it is fixed."""
        shape = self.shape(tensor) or ()
        return shape[axis] if -len(shape) <= axis < len(shape) and isinstance(shape[axis], int) else None

    def failure(self, node: ir.Node) -> str | None:
        """Return why a node cannot run at any of these sizes, if that is proved."""
        self._of(node.outputs[0])
        return self._failures.get(node)

    def is_fixed(self, tensor: ir.Value | None) -> bool:
        return self._of(tensor).fixed

    def entries(self, tensor: ir.Value | None) -> Array | None:
        """Return a small integer or boolean tensor as an array of numbers and expressions.

        A float tensor has entries only if it is computed from sizes and constants.
        """
        facts = self._of(tensor)
        if tensor is not None and facts.entries is None and facts.is_small and facts.dtype in _COUNTING + _FLOATS:
            if (array := self.value(tensor)) is not None:
                numbers = stored_entries(array)
            elif facts.dtype in _FLOATS:
                return None
            else:
                ends = (0, 1) if facts.dtype == ir.DataType.BOOL else (-math.inf, math.inf)
                numbers = [self.algebra.symbol(*ends) for _ in range(math.prod(facts.shape or ()))]
            self._facts[tensor] = facts = replace(facts, entries=np.array(numbers, object).reshape(facts.shape or ()))
        return facts.entries

    def is_derived(self, tensor: ir.Value | None) -> bool:
        """Return whether a tensor's entries follow from its node's operands, so that they show what they depend on."""
        return self._of(tensor).derived

    def assume(self, tensor: ir.Value, shape: Shape) -> None:
        """Take a tensor's shape on the caller's word. That must come before any question about what reads it."""
        self._facts[tensor] = replace(self._of(tensor), shape=shape)

    def value(self, tensor: ir.Value | None) -> Array | None:
        """Return a tensor's content, or None if that may vary."""
        if tensor is None or not self.is_fixed(tensor):
            return None
        found: dict[ir.Value, Array | None] = {}  # large ones are not kept, since they may be all of a model's weights

        def stored(value: ir.Value) -> bool:
            facts = self._facts[value]
            if value in self._small or value.const_value is not None:
                found[value] = self._small.get(value) if value.const_value is None else constant(value)
            elif facts.entries is not None and facts.dtype is not None and is_static(facts.entries.flat):
                found[value] = facts.entries.astype(facts.dtype.numpy())
            return value in found

        for node in _upstream(tensor, lambda value: self._of(value) and stored(value), _sources):
            operands = [None if value is None else found[value] for value in node.inputs]
            lacking = any(found[value] is None for value in _sources(node))
            results = [None] * len(node.outputs) if lacking else compute(node, operands, self._opset)
            found |= dict(zip(node.outputs, results, strict=True))
            self._small |= {value: found[value] for value in node.outputs if self._facts[value].is_small}
        return found[tensor]

    def _of(self, tensor: ir.Value | None) -> _Facts:
        if tensor is None:
            return _Facts()
        for node in _upstream(tensor, self._is_analysed, _needed):
            self._facts |= dict(zip(node.outputs, self._infer(node), strict=True))
            for value in node.outputs:  # the size of a NonZero of constants, say, shows only once it is computed
                facts = self._facts[value]
                if facts.fixed and not is_static(facts.shape) and (array := self.value(value)) is not None:
                    self._facts[value] = replace(facts, shape=array.shape)
        return self._facts[tensor]

    def _is_analysed(self, tensor: ir.Value) -> bool:
        if tensor not in self._facts and tensor.producer() is None:
            self._facts[tensor] = self._given(tensor)
        return tensor in self._facts

    def _given(self, tensor: ir.Value) -> _Facts:
        if (weight := tensor.const_value) is not None:
            return _Facts(weight.dtype, tuple(weight.shape.numpy()), fixed=True)
        if tensor.graph is not self._model.graph or tensor.shape is None:
            return self._declared(tensor)
        sizes = []
        for axis, size in enumerate(tensor.shape):
            place = name_of(tensor), axis
            key = place if isinstance(size, int) else size.value or place
            is_open = not isinstance(size, int) or size < 0
            sizes.append(self.algebra.symbol(*self._bounds.get(place, (0, math.inf)), key) if is_open else size)
        return replace(self._declared(tensor), shape=tuple(sizes))

    def _declared(self, tensor: ir.Value) -> _Facts:
        """Return what the model says of a loop's variable or a plugin's result, where nothing else can tell."""
        if not isinstance(tensor.type, ir.TensorType):
            return _Facts()
        sizes = (size if isinstance(size, int) and size >= 0 else self.algebra.symbol() for size in tensor.shape or ())
        return _Facts(tensor.dtype, None if tensor.shape is None else tuple(sizes))

    def _infer(self, node: ir.Node) -> list[_Facts]:
        if is_standard(node) and node.op_type == "If":
            return self._of_branches(node)
        if not is_standard(node) or subgraphs(node):
            return list(map(self._declared, node.outputs))
        op, (results, complaint) = Operands(node, self), self._by_onnx(node)
        try:
            results = [replace(each, shape=shape) for each, shape in zip(results, result_shapes(op), strict=True)]
        except ShapeError as error:
            self._failures[node] = str(error)
            return [_Facts(each.dtype) for each in results]
        except _NO_PROOF:
            if complaint:
                self._failures[node] = complaint
        fixed = not is_random(node) and all(map(self.is_fixed, _sources(node)))
        dtype, operand_types = results[0].dtype, map(self.dtype, _sources(node))
        # onnxruntime computes constant floats, since the rules know nothing of rounding.
        followed = not (fixed and any(each in _FLOATS for each in (dtype, *operand_types)))
        if followed and dtype is not None and dtype in _COUNTING + _FLOATS and all(each.is_small for each in results):
            with suppress(*_NO_PROOF):
                arrays = result_entries(op, [each.shape or () for each in results], dtype)
                known = [fixed or (dtype in _COUNTING and is_static(array.flat)) for array in arrays]
                return [
                    _Facts(dtype, each.shape, array, is_known, derived=True)
                    for each, array, is_known in zip(results, arrays, known, strict=True)
                ]
        return [replace(each, fixed=fixed and each.dtype is not None) for each in results]

    def _of_branches(self, node: ir.Node) -> list[_Facts]:
        """Return what an If's branches agree on. It is never fixed, since its content is computed node by node."""
        condition = self.value(node.inputs[0])
        names = ["then_branch", "else_branch"] if condition is None else [f"{'then' if condition else 'else'}_branch"]
        results = []
        for values in zip(*(node.attributes[name].as_graph().outputs for name in names), strict=True):
            one, other = self._of(values[0]), self._of(values[-1])
            if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
                results.append(_Facts(one.dtype))
            else:
                sizes = (a if a == b else self.algebra.symbol() for a, b in zip(one.shape, other.shape, strict=True))
                results.append(_Facts(one.dtype, tuple(sizes), one.entries if one is other else None))
        return results

    def _by_onnx(self, node: ir.Node) -> tuple[list[_Facts], str | None]:
        """Return what ONNX infers for one node, with its complaint if it has one. It passes expressions on by name."""
        proto, types, contents, named = node_proto(node), {}, {}, dict[str, Size]()
        unknown = [_Facts(value.dtype if isinstance(value.type, ir.TensorType) else None) for value in node.outputs]
        for name, value in zip(proto.input, node.inputs, strict=True):
            if value is None:
                continue
            if (facts := self._of(value)).dtype is None:
                return unknown, None
            named |= {str(size): size for size in facts.shape or () if not isinstance(size, int)}
            sizes = facts.shape and [size if isinstance(size, int) else str(size) for size in facts.shape]
            types[name] = onnx.helper.make_tensor_type_proto(facts.dtype, sizes)
            if facts.is_small and len(facts.shape or ()) <= 1 and (array := self.value(value)) is not None:
                contents[name] = onnx.numpy_helper.from_array(array, name)
        # A pass may add an operator before the model moves to the opset that has it.
        opset = self._opset if onnx.defs.has(node.op_type, self._opset) else onnx.defs.onnx_opset_version()
        try:
            schema, opsets = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, contents, opset_imports=opsets)
        except onnx.shape_inference.InferenceError as error:
            return unknown, str(error).strip().splitlines()[0].rpartition("] ")[2].rstrip(".")
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, RuntimeError, ValueError):
            return unknown, None

        def size_of(size: onnx.TensorShapeProto.Dimension) -> Size:
            # ONNX's rule for Attention computes with a symbolic size as if it were 0.
            if size.HasField("dim_value") and size.dim_value >= 0 and not (named and node.op_type == "Attention"):
                return size.dim_value
            return named[size.dim_param] if size.dim_param in named else self.algebra.symbol()

        def read(kind: onnx.TypeProto.Tensor) -> _Facts:
            shape = tuple(map(size_of, kind.shape.dim)) if kind.HasField("shape") else None
            return _Facts(ir.DataType(kind.elem_type) if kind.elem_type else None, shape)

        found = zip(proto.output, unknown, strict=True)
        return [read(inferred[name].tensor_type) if name in inferred else other for name, other in found], None


def _sources(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _needed(node: ir.Node) -> list[ir.Value]:
    return [*_sources(node), *(value for graph in subgraphs(node) if node.op_type == "If" for value in graph.outputs)]


def _upstream(
    tensor: ir.Value, is_known: Callable[[ir.Value], object], sources: Callable[[ir.Node], list[ir.Value]]
) -> Iterator[ir.Node]:
    """Yield the nodes between the known tensors and this one, each once the caller has made its sources known."""
    waiting = [tensor]
    while waiting:
        if is_known(waiting[-1]):
            waiting.pop()
            continue
        node = producer_of(waiting[-1])
        if lacking := [value for value in sources(node) if not is_known(value)]:
            waiting += lacking
        else:
            yield node
