"""Attention masks in a form that half precision holds, and that TensorRT fuses.

Exporters hide a position with the most negative float32, which would pin the block to FP32. Here the mask's arithmetic
is done in integers, and minus infinity is added to each position that lies below the best of its row. A row that is
hidden altogether keeps the answer that the model gives it:

- A constant so large that it swallows the scores leaves equal weights, so such a row's scores are multiplied by zero.
- A smaller one shifts the whole row, which changes nothing.
- Minus infinity gives NaN, and zeros behind torch's guard. The guard would stop fusion, so the result is cleared.

A Where on the scores would be simpler, and makes MiniLM 20% slower on an H200 with TensorRT 8.6.
"""

from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.graph.edit import constant
from trtkit.graph.ops import FLOAT
from trtkit.graph.opsets import opset_of
from trtkit.graph.passes.attention_scales import MAX_FACTOR
from trtkit.graph.passes.mask_levels import (
    ENDLESS,
    HUGE,
    SWALLOWING,
    NoMaskError,
    Splitter,
    is_finite,
    mask_unit,
    masked_nodes,
)
from trtkit.graph.passes.mask_repeats import Unrepeater
from trtkit.graph.passes.rewriter import Operand, Rewriter
from trtkit.graph.patterns import either_order, made_by, only_reader, readers, scalar, scaling

LARGEST = float(np.finfo(np.float32).max)
# Up to here, adding the constant rounds a score no more than FP16 would. Between this and SWALLOWING, the answer for a
# hidden row lies in FP32's own rounding, so the mask is left to FP32.
SHIFTING = 2**17
_TYPES: dict[type, type] = {float: np.float32, int: np.int32, tuple: np.int64}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def narrow_masks(rewriter: Rewriter) -> int:
    if not rewriter.reduced:
        return 0
    masks, others = _Masks(rewriter), rewriter.nodes(*_COMPARISONS, "Cast", "Shape")
    count = 0
    for softmax in rewriter.nodes("Softmax"):
        with suppress(NoMaskError):
            masks.rewrite(softmax)
            count += 1
    for node in others if count else ():
        with suppress(NoMaskError):
            masks.ask_levels(node)
    return count


class _Masks:
    """Rewrites each Softmax. Blocks that share a mask share what is made from it."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._known = rewriter, rewriter.known
        self._splitter = cache(lambda unit: Splitter(rewriter, unit))
        self._unrepeater = cache(lambda scores: Unrepeater(rewriter, scores))
        self._masking: ir.Node  # the last node of the mask in hand, which the new ones stand for
        guards = {node for softmax in rewriter.nodes("Softmax") for node in _guard_of(softmax)}
        self._tests_for_nan = not guards.issuperset(rewriter.nodes("IsNaN"))
        self._add = lru_cache(None, typed=True)(self._new_step)

    def rewrite(self, softmax: ir.Node) -> None:
        rewriter, guard = self._rewriter, _guard_of(softmax)
        reader, axis, factor = self._masked_at(softmax, reshapes=not guard)
        logits = reader.inputs[0]
        assert logits is not None
        unit = mask_unit(logits)
        splitter = self._splitter(unit or LARGEST)
        split = splitter.split(logits)
        # Half precision holds an infinity as it is.
        needed = guard or unit
        faithful = not unit or ((unit >= SWALLOWING or unit <= SHIFTING) and unit * factor >= HUGE)
        if not (needed and faithful and split.rest and is_finite(split.rest, inputs=not guard)):
            raise NoMaskError
        if not rewriter.may_remove([*masked_nodes(logits), *guard]):
            raise NoMaskError
        endless = split.reach * (unit or LARGEST) > LARGEST
        if endless and not guard and self._tests_for_nan:  # which an empty row would no longer give
            raise NoMaskError
        scores, live, self._masking = split.rest, None, _maker(logits)
        if split.level is not None:
            if self._known.rank(split.level) < -axis:
                raise NoMaskError
            level = self._unrepeater(self._known.shape(scores) or ()).of(split.level)
            hidden = self._add("Less", level, self._best(level, axis))
            if unit >= SWALLOWING and (visible := self._within(level, axis, 0)):
                # TensorRT 8.6's fused attention gives NaN with a factor for each query, but not for each score.
                queries = (None, 1, *(self._known.shape(level) or ()))[-2]
                scores = self._times(scores, visible if queries == 1 else self._add("Where", hidden, 0.0, visible))
            if guard and endless:
                live = self._within(level, axis, min(int(LARGEST / (unit or LARGEST)), ENDLESS // 2))
            bias = self._add("Where", hidden, -np.inf, 0.0)
            reader.replace_input_with(0, rewriter.add("Add", [scores, bias], [self._masking], "masked"))
        if guard:
            self._replace_guard(softmax, guard, live, axis)

    def _times(self, scores: ir.Value, visible: ir.Value) -> ir.Value:
        """Multiply the scores by each row's 1 or 0. That joins their scale, since each step costs the fused kernel."""
        if (found := scaling(scores)) and self._rewriter.may_remove(found[:1]) and 1 / MAX_FACTOR <= found[2] <= 1:
            node, product, factor = found
            return self._rewriter.add("Mul", [product, self._add("Mul", visible, factor)], [node], "visible_rows")
        return self._rewriter.add("Mul", [scores, visible], [self._masking], "visible_rows")

    def _masked_at(self, softmax: ir.Node, reshapes: bool) -> tuple[ir.Node, int, float]:
        """Return the first node after the masks, the Softmax's axis from the end, and the factor in between."""
        reader, factor, shape = softmax, 1.0, self._known.shape(softmax.inputs[0])
        if not shape or self._known.dtype(softmax.inputs[0]) != FLOAT:
            raise NoMaskError
        axis = softmax.attributes.get_int("axis", -1) % len(shape) - len(shape)
        while node := made_by(reader.inputs[0], "Cast", "Div", "Identity", "Mul", "Reshape"):
            result, source = node.outputs[0], node.inputs[0]
            number = scalar(node.inputs[1]) if node.op_type in ("Div", "Mul") else 1
            step = 1 / number if number and node.op_type == "Div" else number or 0
            same_rows = (self._known.shape(source) or ())[axis:] == shape[axis:] and self._known.dtype(source) == FLOAT
            alone = only_reader(result, reader.op_type) and self._rewriter.may_remove([node])
            if not (0 < step <= 1 and same_rows and alone) or (node.op_type == "Reshape" and not reshapes):
                break
            reader, factor = node, factor * step
        return reader, axis, factor

    def _best(self, level: ir.Value, axis: int) -> ir.Value:
        """Return each row's best level."""
        if opset_of(self._rewriter.model) >= 18:
            return self._add("ReduceMax", level, (axis,))
        return self._add("ReduceMax", level, axes=(axis,))

    def _within(self, level: ir.Value, axis: int, limit: int) -> ir.Value | None:
        """Return 1 for each row whose best level is within `limit` of zero and 0 for the rest, or None if all are."""
        inside = self._add("Less", self._add("Abs", self._best(level, axis)), limit + 1)
        always = (fixed := constant(inside)) is not None and fixed.all()
        return None if always else self._add("Cast", inside, to=FLOAT)

    def _new_step(self, op_type: str, *operands: ir.Value | float | tuple[int], **attributes: Any) -> ir.Value:
        """Add a step of a mask's arithmetic, as a constant if it is one."""
        values: list[Operand] = [
            each if isinstance(each, ir.Value) else np.array(each, _TYPES[type(each)]) for each in operands
        ]
        result = self._rewriter.add(op_type, values, [self._masking], op_type.lower(), **attributes)
        fixed = self._known.value(result)
        return result if fixed is None else self._rewriter.constant(f"{result.name}/stored", fixed)

    def _replace_guard(self, softmax: ir.Node, guard: list[ir.Node], live: ir.Value | None, axis: int) -> None:
        weights, guarded = softmax.outputs[0], guard[-1].outputs[0]
        product = only_reader(guarded, "MatMul")
        if live is None:
            guarded.replace_all_uses_with(weights)
        elif product and axis == -1 and product.inputs[1] is not guarded and self._known.rank(product.inputs[1]) > 1:
            product.replace_input_with(0, weights)
            if not self._clear_after_projection(product, live, guard):
                self._rewriter.follow(product.outputs[0], "Mul", [live], guard, "live_rows")
        else:
            self._rewriter.replace(guarded, self._rewriter.add("Mul", [weights, live], guard, "live_rows"))

    def _clear_after_projection(self, context: ir.Node, live: ir.Value, guard: list[ir.Node]) -> bool:
        """Give the empty rows the output projection's bias, if the heads are merged for that alone and share a mask.

        INT8 attention then ends in the projection's Q node. A Mul in between costs DistilBERT 13% on an H100.
        """
        known, rewriter = self._known, self._rewriter
        turn = only_reader(context.outputs[0], "Transpose")
        merge = turn and only_reader(turn.outputs[0], "Reshape")
        projection = merge and only_reader(merge.outputs[0], "MatMul")
        if not (turn and merge and projection) or list(turn.attributes.get_ints("perm", ())) != [0, 2, 1, 3]:
            return False
        heads, merged, rows = (known.shape(value) or () for value in (turn.outputs[0], merge.outputs[0], live))
        weight = constant(projection.inputs[1])
        if weight is None or weight.ndim != 2 or merged[:-1] != heads[:2] or len(rows) != 4 or rows[1] != 1:
            return False
        add = only_reader(projection.outputs[0], "Add")
        bias = next((each for _, each in (either_order(add) if add else ()) if _is_row(each)), None)
        last = add if add and bias else projection
        if not rewriter.may_remove([context, turn, merge, projection], last.outputs[0]):
            return False
        by_token = self._add("Cast", self._add("Squeeze", live, (1,)), to=ir.DataType.BOOL)
        rewriter.follow(last.outputs[0], "Where", [by_token, bias or np.float32(0)], guard, "live_rows", position=1)
        return True

    def ask_levels(self, node: ir.Node) -> None:
        """Let a node that only tests or measures a mask read its levels, so that the huge constant is left unused."""
        tested, against = node.inputs[0], node.inputs[-1]
        if tested is None or not (unit := mask_unit(tested)):
            return
        splitter = self._splitter(unit)
        split = splitter.split(tested)
        if node.op_type == "Equal" and split.rest and split.level and scalar(against) == 0:
            parts = ([split.level, np.int32(0)], [split.rest, np.float32(0)])
            zeros = [self._rewriter.add("Equal", part, [node], "is_zero") for part in parts]  # type: ignore[arg-type]
            self._rewriter.replace(node.outputs[0], self._rewriter.add("And", zeros, [node], "is_zero"))
        elif node.op_type == "Shape" or node.outputs[0].dtype == ir.DataType.BOOL:
            number = 0 if against is tested else scalar(against)
            if number is None or np.isinf(number):  # which a sum of masks may equal, and its level would not
                return
            for index, level in enumerate([splitter.level(value)[0] for value in node.inputs]):
                node.replace_input_with(index, level)


def _is_row(value: ir.Value) -> bool:
    return (array := constant(value)) is not None and array.ndim == 1


def _maker(value: ir.Value) -> ir.Node:
    if (node := value.producer()) is None:
        raise NoMaskError
    return node


def _guard_of(softmax: ir.Node) -> list[ir.Node]:
    """Return the IsNaN and the Where by which torch turns a row of NaN into zeros, if they alone read the result."""
    weights = softmax.outputs[0]
    nodes = sorted(readers(weights), key=lambda node: node.op_type)
    if [node.op_type for node in nodes] != ["IsNaN", "Where"] or weights.is_graph_output():
        return []
    test, where = nodes
    is_guard = where.inputs[0] is test.outputs[0] and scalar(where.inputs[1]) == 0 and where.inputs[2] is weights
    return nodes if is_guard and only_reader(test.outputs[0], "Where") else []
