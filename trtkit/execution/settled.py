"""The sizes, and the values made from them, that optimization profiles settle. They are found by running the model.

A size is taken to grow with the inputs' sizes, and so to lie between what it is at a profile's minimum and maximum.
Where a remainder or a difference goes into it, that is not assumed.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import TrtkitError
from trtkit.core.shapes import Dims, ShapeProfile
from trtkit.execution.equivalence import trial_feed
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import Editor, constant, name_of, tensors
from trtkit.graph.inference import is_standard
from trtkit.graph.ops import subgraphs
from trtkit.graph.sizes import from_data

log = logging.getLogger(__name__)

_ARRANGING = ("Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze")
_RISING = ("Add", "Cast", "Ceil", "Concat", "Floor", "Max", "Min", "ReduceProd", "ReduceSum", "Sqrt")
_COMPARING = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_UNEVEN = ("Mod", "Neg", "Sub")

Spans = Mapping[str, tuple[Array, Array]]
"""Tensors' values at a profile's minimum and at its maximum."""


class SettledByProfiles:
    """See `Settled`. The model runs only once something is asked that its constants and declared shapes do not tell.

    Tensors go by their names, so this also answers for copies of the model.
    """

    def __init__(self, model: ir.Model, profiles: Sequence[ShapeProfile]) -> None:
        self._model, self._profiles = model, profiles
        self._values, self._sizes = from_data(model)
        self._known = tensors(model)
        self._relied_on: dict[str, tuple[Array, Array]] = {}  # what was measured, and which elements of it counted

    def value(self, tensor: ir.Value | None) -> Array | None:
        if tensor is None or tensor.const_value is not None:
            return constant(tensor)
        ours = self._known.get(name_of(tensor))
        if ours is None or ours in self._values:
            return None
        if (array := self._constants.get(name_of(ours))) is not None:
            return array
        if ours in self._fixed:
            return self._computed([name_of(ours)]).get(name_of(ours))
        array, settled = self._measured.get(name_of(ours), (None, None))
        if array is None or settled is None or not settled.all():
            return None
        self._relied_on[name_of(ours)] = array, settled
        return array

    def shape(self, tensor: ir.Value | None, axes: Sequence[int] | None = None) -> Dims | None:
        if tensor is None:
            return None
        shape = tensor.shape
        declared = None if shape is None else tuple(size if isinstance(size, int) else -1 for size in shape)
        ours = self._known.get(name_of(tensor))
        told = declared is not None and all(declared[a] >= 0 for a in (range(len(declared)) if axes is None else axes))
        if ours is None or ours in self._sizes or told:
            return declared
        name = self._probe[1].get(name_of(ours), "")
        if name not in self._measured:
            return declared
        array, settled = self._measured[name]
        asked = np.zeros(len(array), bool)
        asked[slice(None) if axes is None else list(axes)] = True
        self._relied_on[name] = array, settled & (asked | self._relied_on.get(name, (array, asked))[1])
        return tuple(np.where(settled, array, -1 if declared is None else declared).tolist())

    def holds_at(self, shapes: Mapping[str, Dims]) -> bool:
        """Whether the answers given so far are also right at other shapes."""
        if not self._relied_on:
            return True
        got = self._run(shapes)
        return all(
            name in got and got[name].shape == array.shape and np.array_equal(got[name][counted], array[counted])
            for name, (array, counted) in self._relied_on.items()
        )

    @cached_property
    def _fixed(self) -> set[ir.Value]:
        """The tensors that are computed from constants alone."""
        fixed = set(self._model.graph.initializers.values())
        for node in self._model.graph:
            if is_standard(node) and not subgraphs(node) and fixed.issuperset(filter(None, node.inputs)):
                fixed.update(set(node.outputs) - self._values)
        return fixed

    @cached_property
    def _constants(self) -> Arrays:
        """The small ones among them, which may be asked for by the hundred."""
        return self._computed([name for name, v in self._known.items() if v in self._fixed and _is_small(v)])

    def _computed(self, names: Sequence[str]) -> Arrays:
        try:
            return OnnxRunner(self._model, names).run({})
        except TrtkitError as error:
            log.debug("The model's constants cannot be computed. %s", error)
            return {}

    @cached_property
    def _probe(self) -> tuple[OnnxRunner | None, dict[str, str]]:
        """A runner for the small tensors that owe nothing to the data, and the names that it gives to shapes."""
        model = self._model.clone()
        editor, shapes, wanted = Editor(model), {}, []
        for name, value in tensors(model).items():
            if self._known[name] not in self._sizes and isinstance(value.type, ir.TensorType | None):
                shapes[name] = name_of(editor.insert(None, "Shape", [value], f"{name}/shape", ir.DataType.INT64))
            if self._known[name] not in self._values and _is_small(value):
                wanted.append(name)
        try:
            return OnnxRunner(model, [*wanted, *shapes.values()]), shapes
        except TrtkitError as error:
            log.debug("The model's sizes cannot be measured. %s", error)
            return None, shapes

    def _run(self, shapes: Mapping[str, Dims]) -> Arrays:
        runner = self._probe[0]
        try:
            return runner.run(trial_feed(self._model, shapes)) if runner else {}
        except TrtkitError as error:
            log.debug("The model's sizes cannot be measured. %s", error)
            return {}

    @cached_property
    def _measured(self) -> dict[str, tuple[Array, Array]]:
        """Each tensor's value at one shape, with the elements that are the same at all."""
        found = [self._within(profile) for profile in self._profiles]
        return {
            name: (array, np.logical_and.reduce([(each[name][0] == array) & each[name][1] for each in found]))
            for name, (array, _) in found[0].items()
            if all(name in each and each[name][0].shape == array.shape for each in found)
        }

    def _within(self, profile: ShapeProfile) -> dict[str, tuple[Array, Array]]:
        ends = [{name: getattr(ranges, end) for name, ranges in profile.items()} for end in ("min", "max")]
        low = self._run(ends[0])
        if ends[0] == ends[1]:
            return {name: (array, np.ones(array.shape, bool)) for name, array in low.items()}
        high = self._run(ends[1])
        spans = {name: (low[name], high[name]) for name in low if name in high and low[name].shape == high[name].shape}
        fixed, rising, uneven = self._classify(spans)
        rising |= {shape for name, shape in self._probe[1].items() if name not in uneven}
        return {
            name: (least, np.asarray((least == most) & (name in fixed or name in rising)))
            for name, (least, most) in spans.items()
        }

    def _classify(self, spans: Spans) -> tuple[set[str], set[str], set[str]]:
        """The tensors that are fixed, those that never fall as the inputs grow, and those whose sizes may fall."""
        fixed, rising, uneven = set(self._model.graph.initializers), set[str](), set[str]()
        spans = {**spans, **self._small_weights}
        for node in self._model.graph:
            inputs, outputs = ([name_of(v) for v in each if v and v.name] for each in (node.inputs, node.outputs))
            if node.op_type in ("Shape", "Size"):
                (uneven if inputs[0] in uneven else rising).update(outputs)
            elif self._values.intersection(node.outputs):
                if uneven.intersection(inputs):
                    uneven.update(outputs)
            elif subgraphs(node):  # which may read anything
                uneven.update(outputs)
            elif fixed.issuperset(inputs) or _is_decided(node.op_type, inputs, fixed, rising, spans):
                fixed.update(outputs)
            elif _rises(node.op_type, inputs, fixed, rising, spans):
                rising.update(outputs)
            elif node.op_type in _UNEVEN or uneven.intersection(inputs):
                uneven.update(outputs)
            fixed.update(name for name in outputs if name in rising and name in spans and np.array_equal(*spans[name]))
        return fixed, rising, uneven

    @property
    def _small_weights(self) -> dict[str, tuple[Array, Array]]:
        weights = {name: constant(v) for name, v in self._model.graph.initializers.items() if _is_small(v)}
        return {name: (array, array) for name, array in weights.items() if array is not None}


def _is_small(value: ir.Value) -> bool:
    """Sizes, positions and conditions have one axis at most, or one element."""
    plain = isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().isbuiltin == 1
    return plain and sum(size != 1 for size in value.shape or ()) <= 1


def _rises(op_type: str, inputs: Sequence[str], fixed: set[str], rising: set[str], spans: Spans) -> bool:
    if not all(name in spans and (name in fixed or name in rising) for name in inputs):
        return False
    if op_type in ("Mul", "Div") and any(np.any(spans[name][0] < 0) for name in inputs):
        return False
    return op_type in (*_RISING, "Mul") or (op_type in (*_ARRANGING, "Div", "Sub") and fixed.issuperset(inputs[1:]))


def _is_decided(op_type: str, inputs: Sequence[str], fixed: set[str], rising: set[str], spans: Spans) -> bool:
    """Whether this is a comparison that comes out the same wherever in their spans its operands lie."""
    if op_type not in _COMPARING or not all(name in spans and (name in fixed or name in rising) for name in inputs):
        return False
    (low, high), (other_low, other_high) = (spans[name] for name in inputs)
    least, most = low.astype(float) - other_high, high.astype(float) - other_low
    below = most <= 0 if op_type in ("Greater", "LessOrEqual") else most < 0
    above = least >= 0 if op_type in ("Less", "GreaterOrEqual") else least > 0
    return bool(np.all(below | above | (least == most)))
