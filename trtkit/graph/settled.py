"""The sizes and values that are proved to be the same throughout the optimization profiles."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.shapes import Dims, ShapeProfile
from trtkit.graph.edit import input_specs
from trtkit.graph.symbolic.analysis import Analysis, Axis

Answer = TypeVar("Answer")
Group = tuple[Axis, ...]
"""Dynamic axes that have one name."""


class Settled:
    """Answers a pass's questions, each with as little help from the profiles as will do.

    An answer may rely on an axis that has one size in all profiles. That axis goes into `relied_on`, and the caller
    must make it static. Only with `within_ranges` may an answer rely on a range, which an ONNX file cannot declare.
    """

    def __init__(self, model: ir.Model, profiles: Sequence[ShapeProfile] = (), within_ranges: bool = False) -> None:
        self.relied_on: dict[Axis, int] = {}
        self._model, self._analyses = model, dict[object, Analysis]()
        groups: dict[str | Axis, list[Axis]] = {}
        for spec in input_specs(model) if profiles else ():
            for axis in (axis for axis, size in enumerate(spec.shape) if size < 0):
                groups.setdefault(spec.symbol(axis) or (spec.name, axis), []).append((spec.name, axis))
        ends = {
            tuple(group): [(each[name].min[axis], each[name].max[axis]) for each in profiles]
            for group in groups.values()
            for name, axis in group[:1]
        }
        self._fixed = {group: spans[0][0] for group, spans in ends.items() if len({*sum(spans, ())}) == 1}
        ranged = {group: spans for group, spans in ends.items() if group not in self._fixed and within_ranges}
        self._ranges = [
            {axis: spans[index] for group, spans in ranged.items() for axis in group}
            for index in range(len(profiles) if ranged else 0)
        ]

    def value(self, tensor: ir.Value | None) -> Array | None:
        """Return a tensor's content, or None if that may vary."""
        return self._prove(lambda analysis: analysis.value(tensor))

    def shape(self, tensor: ir.Value | None, axes: Sequence[int] | None = None) -> Dims | None:
        """Return a tensor's shape, or None if not even its rank is known.

        It has -1 for a size that may vary and, if `axes` are given, for every size that is not among them.
        """
        rank = self._prove(lambda analysis: None if (shape := analysis.shape(tensor)) is None else len(shape))
        if rank is None:
            return None
        asked = [axis for axis in range(rank) if axes is None or axis in axes or axis - rank in axes]
        sizes = {axis: self._prove(partial(Analysis.size, tensor=tensor, axis=axis)) for axis in asked}
        return tuple(-1 if (size := sizes.get(axis)) is None else size for axis in range(rank))

    def same_size(self, one: ir.Value, axis: int, other: ir.Value, its_axis: int) -> bool:
        """Return whether two axes always have the same size, whatever that is."""

        def is_same(analysis: Analysis) -> bool | None:
            shape, its_shape = analysis.shape(one), analysis.shape(other)
            return True if shape and its_shape and shape[axis] == its_shape[its_axis] else None

        return bool(self._prove(is_same))

    def _prove(self, question: Callable[[Analysis], Answer | None]) -> Answer | None:
        if (answer := self._ask(question, (), False)) is not None:
            return answer
        for ranged in (False, True) if self._ranges else (False,):
            if (answer := self._ask(question, needed := list(self._fixed), ranged)) is not None:
                for group in self._fixed:
                    if self._ask(question, fewer := [each for each in needed if each != group], ranged) is not None:
                        needed = fewer
                self.relied_on |= {axis: self._fixed[group] for group in needed for axis in group}
                return answer
        return None

    def _ask(
        self, question: Callable[[Analysis], Answer | None], fixed: Collection[Group], ranged: bool
    ) -> Answer | None:
        """Return the answer that every profile gives, with these axes at their one size."""
        answers = []
        for ranges in self._ranges if ranged else [{}]:
            bounds = ranges | {axis: (self._fixed[group],) * 2 for group in fixed for axis in group}
            if (key := frozenset(bounds.items())) not in self._analyses:
                self._analyses[key] = Analysis(self._model, bounds)
            answers.append(question(self._analyses[key]))
        same = all(each is not None and np.array_equal(each, answers[0]) for each in answers[1:])  # type: ignore[arg-type]
        return answers[0] if same else None
