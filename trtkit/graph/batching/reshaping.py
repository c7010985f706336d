"""The operators that are given a shape, and so can move the batch axis, merge it with others, or make one."""

from collections.abc import Callable, Collection, Sequence

from trtkit.graph.batching.facts import ACROSS_SAMPLES, NO_RULE, USES_BATCH_SIZE, Fact, Step, Unproven
from trtkit.graph.batching.symbols import BATCH, Size, has_batch, product, quotient, tidy


def _reshape(step: Step) -> Fact:
    data, shape = step.data, step.sizes(1, "shape")
    if not step.attribute("allowzero"):
        shape = [data.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if -1 in shape:
        rest = quotient(product(data.shape), product(size for size in shape if size != -1))
        shape[shape.index(-1)] = step.symbols.new() if rest is None else rest
    return _regrouped(step, shape)


def _flatten(step: Step) -> Fact:
    axis, shape = step.attribute("axis", 1), step.data.shape
    return _regrouped(step, [product(shape[:axis]), product(shape[axis:])])


def _regrouped(step: Step, shape: Sequence[Size]) -> Fact:
    """The operand's values in another shape. One axis must still step through all samples, and cut none of them."""
    data = step.data
    if data.axis is None:
        return Fact(tuple(shape))
    before = product([*data.shape[: data.axis], data.outer])
    for axis, size in enumerate(shape):
        outer = quotient(before, product(shape[:axis]))
        if outer is not None and quotient(size, tidy(outer * step.batch)) is not None:
            return Fact(tuple(shape), axis, outer)
    raise Unproven(ACROSS_SAMPLES)


def _expand(step: Step) -> Fact:
    data, wanted = step.data, step.sizes(1)
    added = max(len(wanted) - data.rank, 0)
    old = [1] * added + list(data.shape)
    wanted = [1] * (len(old) - len(wanted)) + wanted
    pairs = list(zip(old, wanted, strict=True))
    if any(has_batch(pair) and 1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise Unproven(USES_BATCH_SIZE)
    shape = [step.symbols.broadcast(pair) for pair in pairs]
    if data.axis is not None:
        return Fact(tuple(shape), data.axis + added, data.outer)
    return _repeated(shape, {axis for axis, size in enumerate(old) if size == 1 or axis - added in data.uniform})


def _tile(step: Step) -> Fact:
    data, repeats = step.data, step.sizes(1)
    shape = [product(pair) for pair in zip(data.shape, repeats, strict=True)]
    if data.axis is None:
        if any(has_batch([count]) and quotient(count, BATCH) is None for count in repeats):
            raise Unproven(USES_BATCH_SIZE)
        return _repeated(shape, {axis for axis, size in enumerate(data.shape) if size == 1})
    return Fact(tuple(shape), data.axis, product([data.outer, repeats[data.axis]]))


def _constant_of_shape(step: Step) -> Fact:
    shape = step.sizes(0)
    return _repeated(shape, range(len(shape)))


def _repeated(shape: Sequence[Size], uniform: Collection[int]) -> Fact:
    """Copies of a shared tensor. If there is one for each sample, the result has a batch axis."""
    axis = next((axis for axis, size in enumerate(shape) if has_batch([size])), None)
    return Fact(tuple(shape), axis, uniform=frozenset(uniform if axis is None else ()))


def _range(step: Step) -> Fact:
    [start], [limit], [delta] = map(step.sizes, range(3))
    if has_batch([limit]):
        if (start, limit, delta) != (0, BATCH, 1):
            raise Unproven(USES_BATCH_SIZE)
        return Fact((BATCH,), 0)
    count = quotient(tidy(limit - start), delta)
    known = count is not None and step.symbols.at_most(0, count)
    return Fact((count if known else step.symbols.new(key=("Range", start, limit, delta)),))


def _shape(step: Step) -> Fact:
    return Fact((len(step.data.shape[step.attribute("start") : step.attribute("end")]),))


def _affine_grid(step: Step) -> Fact:
    count, _, *sides = step.sizes(1)
    if count != step.data.shape[0] or step.data.axis not in (None, 0):
        raise Unproven(NO_RULE)
    return Fact((count, *sides, len(sides)), step.data.axis, step.data.outer)


RESHAPING: dict[str, Callable[[Step], Fact]] = {
    "AffineGrid": _affine_grid,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda step: Fact(()),
    "Tile": _tile,
}
