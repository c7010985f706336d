"""The operators that are given a shape, and so can move the batch axis, merge it with others, or make one."""

from collections.abc import Callable, Collection

from trtkit.graph.batching.facts import ACROSS_SAMPLES, NO_RULE, USES_BATCH_SIZE, Fact, Step, Unproven
from trtkit.graph.symbolic.algebra import exact_quotient, product, tidy


def _reshape(step: Step) -> Fact:
    sizes, fact = step.sizes(1), _regrouped(step)
    # An inferred size may be a new symbol, or be the only one that fits, whatever the node asks for.
    pairs = zip(sizes, fact.shape, strict=True)
    if any(asked not in (size, 0, -1) and step.has_batch([asked, size]) for asked, size in pairs):
        raise Unproven(USES_BATCH_SIZE)
    return fact


def _regrouped(step: Step) -> Fact:
    """Return the operand in its new shape. One axis must still step through all samples, and cut none of them."""
    data, shape = step.data, step.result_shape()
    if data.axis is None:
        return Fact(shape)
    before = product([*data.shape[: data.axis], data.outer])
    for axis, size in enumerate(shape):
        outer = exact_quotient(before, product(shape[:axis]))
        if outer is not None and exact_quotient(size, tidy(outer * step.batch)) is not None:
            return Fact(shape, axis, outer)
    raise Unproven(ACROSS_SAMPLES)


def _expand(step: Step) -> Fact:
    data, shape = step.data, step.result_shape()
    pairs = zip(data.shape[::-1], step.sizes(1)[::-1], strict=False)
    if any(step.has_batch(pair) and 1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise Unproven(USES_BATCH_SIZE)
    added = len(shape) - data.rank
    if data.axis is not None:
        return Fact(shape, data.axis + added, data.outer)
    old = (1,) * added + data.shape
    return _repeated(step, {axis for axis, size in enumerate(old) if size == 1 or axis - added in data.uniform})


def _tile(step: Step) -> Fact:
    data, repeats = step.data, step.sizes(1)
    if data.axis is None:
        if any(step.has_batch([count]) and exact_quotient(count, step.batch) is None for count in repeats):
            raise Unproven(USES_BATCH_SIZE)
        return _repeated(step, {axis for axis, size in enumerate(data.shape) if size == 1})
    return Fact(step.result_shape(), data.axis, product([data.outer, repeats[data.axis]]))


def _repeated(step: Step, uniform: Collection[int]) -> Fact:
    """Return copies of a shared tensor. If there is one for each sample, the result has a batch axis."""
    shape = step.result_shape()
    axis = next((axis for axis, size in enumerate(shape) if step.has_batch([size])), None)
    return Fact(shape, axis, uniform=frozenset(uniform if axis is None else ()))


def _range(step: Step) -> Fact:
    [start], [limit], [delta] = map(step.sizes, range(3))
    if not step.has_batch([limit]):
        return Fact(step.result_shape())
    if (start, limit, delta) != (0, step.batch, 1):
        raise Unproven(USES_BATCH_SIZE)
    return Fact((step.batch,), 0)


def _affine_grid(step: Step) -> Fact:
    count, _, *sides = step.sizes(1)
    if count != step.data.shape[0] or step.data.axis not in (None, 0):
        raise Unproven(NO_RULE)
    return Fact((count, *sides, len(sides)), step.data.axis, step.data.outer)


RESHAPING: dict[str, Callable[[Step], Fact]] = {
    **dict.fromkeys(("Shape", "Size"), lambda step: Fact(step.result_shape())),
    "AffineGrid": _affine_grid,
    "ConstantOfShape": lambda step: _repeated(step, range(len(step.sizes(0)))),
    "Expand": _expand,
    "Flatten": _regrouped,
    "Range": _range,
    "Reshape": _reshape,
    "Tile": _tile,
}
