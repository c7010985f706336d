"""The shapes of the results that ONNX's own inference can work out only from plain numbers."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from trtkit.graph.symbolic.algebra import Algebra, ShapeError, Size, exact_quotient, is_whole, product, tidy
from trtkit.graph.symbolic.operands import Operands, Shape, UnknownError

END = 2**31 - 1  # TensorRT has no larger size, so exporters write this or more for the end of an axis
_BROADCASTING = (
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual",
    "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor",
)  # fmt: skip


def broadcast(algebra: Algebra, shapes: Sequence[Shape]) -> Shape:
    by_axis = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(map(algebra.broadcast, by_axis))[::-1]


def _require_equal(a: Size, b: Size, verb: str) -> None:
    if isinstance(a, int) and isinstance(b, int) and a != b:
        raise ShapeError(f"it cannot {verb} the sizes {a} and {b}")


def _sizes(algebra: Algebra, entries: Sequence[Size]) -> Shape:
    """Return the entries as sizes. One that may be negative would fail, or mean something else."""
    if negative := [each for each in entries if isinstance(each, int) and each < 0]:
        raise ShapeError(f"its result would have the size {negative[0]}")
    return tuple(each if algebra.bounds(each)[0] >= 0 else algebra.maximum(each, 0) for each in entries)


def _matmul(op: Operands) -> Shape:
    left, right = op.shape(0), op.shape(1)
    _require_equal(left[-1], right[-2:][0], "multiply matrices of")
    return *broadcast(op.algebra, [left[:-2], right[:-2]]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())


def _concat(op: Operands) -> Shape:
    shapes = list(map(op.shape, op.given))
    along, result = op.node.attributes["axis"].as_int() % len(shapes[0]), []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        known = next((size for size in sizes if isinstance(size, int)), sizes[0])
        for size in sizes if axis != along else ():
            _require_equal(known, size, "join")
        result.append(tidy(sum(sizes)) if axis == along else known)
    return tuple(result)


def _gather(op: Operands) -> Shape:
    shape, indices = op.shape(0), op.shape(1)
    axis = op.node.attributes.get_int("axis", 0) % len(shape)
    if isinstance(size := shape[axis], int) and (picks := op.known.value(op.node.inputs[1])) is not None:
        for index in picks[(picks >= size) | (picks < -size)][-1:]:
            raise ShapeError(f"it reads entry {index} of only {size}")
    return *shape[:axis], *indices, *shape[axis + 1 :]


def _flatten(op: Operands) -> Shape:
    shape, axis = op.shape(0), op.node.attributes.get_int("axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _reshape(op: Operands) -> Shape:
    algebra, source, copies = op.algebra, op.known.shape(op.node.inputs[0]), not op.node.attributes.get_int("allowzero")
    total = algebra.symbol() if source is None else product(source)
    sizes: list[Size | None] = []
    for axis, entry in enumerate(op.entries(1).tolist()):
        low, old = algebra.bounds(entry)[0], source[axis] if source and axis < len(source) else None
        if entry == 0 and copies:
            sizes.append(old)
        else:
            # A computed size of 0 would copy the old one. If it divides the total, that needs an empty tensor.
            sure = low > 0 or (low == 0 and (not copies or entry == old or exact_quotient(total, entry) is not None))
            sizes.append(entry if sure else None)
    known = product(size for size in sizes if size is not None)
    rest = exact_quotient(total, known) if sizes.count(None) == 1 else None
    fits = sizes.count(None) > 1 or (total == known if None not in sizes else rest is not None or total == 0)
    if isinstance(total, int) and isinstance(known, int) and not fits:
        raise ShapeError(f"it cannot give {total:,} values the shape {op.entries(1).tolist()}")
    return tuple(size if size is not None else algebra.symbol() if rest is None else rest for size in sizes)


def slices(op: Operands) -> dict[int, tuple[Size, Size, int]]:
    """Return a Slice's start, end and step for each axis that it cuts."""
    starts, ends = (op.integers(n, i) if n in op.node.attributes else op.entries(i).tolist() for n, i in _SLICE_BOUNDS)
    assert starts is not None and ends is not None
    axes, steps = op.integers("axes", 3) or range(len(starts)), op.integers("steps", 4) or [1] * len(starts)
    return {axis % len(op.shape(0)): cut for axis, cut in zip(axes, zip(starts, ends, steps, strict=True), strict=True)}


_SLICE_BOUNDS = (("starts", 1), ("ends", 2))


def _slice(op: Operands) -> Shape:
    algebra, shape = op.algebra, list(op.shape(0))

    def position(index: Size, length: Size, first: int, last: Size) -> Size:
        low, high = algebra.bounds(index)
        if low >= END or high <= -END:
            return last if low >= END else first
        inside = algebra.where(algebra.less(index, 0), tidy(index + length), index)
        return algebra.minimum(algebra.maximum(inside, first), last)

    for axis, (start, end, step) in slices(op).items():
        length = shape[axis]
        if step > 0:
            span = position(end, length, 0, length) - position(start, length, 0, length)
        elif algebra.bounds(end)[1] >= END:  # ONNX and onnxruntime read this end differently
            raise UnknownError
        else:
            span = position(start, length, 0, tidy(length - 1)) - position(end, length, -1, tidy(length - 1))
        shape[axis] = _steps(algebra, span, abs(step))
    return tuple(shape)


def _steps(algebra: Algebra, span: Size, step: int) -> Size:
    return algebra.floor_divide(tidy(algebra.maximum(tidy(span), 0) + step - 1), step)


def _range(op: Operands) -> Shape:
    start, limit, step = (op.entries(index).item() for index in range(3))
    if not (is_whole(start) and is_whole(limit) and isinstance(step, int)):
        raise UnknownError
    return (_steps(op.algebra, (limit - start) * (1 if step > 0 else -1), abs(step)),)


def _pad(op: Operands) -> Shape:
    shape, pads = list(op.shape(0)), op.entries(1).reshape(2, -1).tolist()
    for axis, before, after in zip(op.integers("axes", 3) or range(len(shape)), *pads, strict=True):
        shape[axis] = tidy(shape[axis] + before + after)
    return _sizes(op.algebra, shape)


def _resize(op: Operands) -> Shape:
    shape, attributes = list(op.shape(0)), op.node.attributes
    axes = attributes.get_ints("axes", range(len(shape)))
    if 3 in op.given and len(sizes := op.entries(3)):
        if attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise UnknownError
        for axis, size in zip(axes, _sizes(op.algebra, sizes.tolist()), strict=True):
            shape[axis] = size
        return tuple(shape)
    for axis, scale in zip(axes, op.entries(op.given[-1] if len(op.given) < 3 else 2), strict=True):
        if isinstance(shape[axis], int) and isinstance(scale, int | float):
            shape[axis] = int(np.float32(shape[axis]) * np.float32(scale))
        else:
            shape[axis] = tidy(shape[axis] * scale) if is_whole(scale) else op.algebra.symbol()
    return tuple(shape)


def _top_k(op: Operands) -> Shape:
    shape = list(op.shape(0))
    [shape[op.node.attributes.get_int("axis", -1)]] = _sizes(op.algebra, op.entries(1).tolist())
    return tuple(shape)


def _window(op: Operands) -> Shape:
    """Return the shape of a convolution or a pool."""
    algebra, attributes, (batch, channels, *sizes) = op.algebra, op.node.attributes, op.shape(0)
    kernel: Sequence[Size] = attributes.get_ints("kernel_shape", ())
    if op.node.op_type == "Conv":
        outputs, inputs, *kernel = op.shape(1)
        _require_equal(channels, tidy(inputs * attributes.get_int("group", 1)), "convolve channels of")
        channels = outputs
    ones, mode = [1] * len(sizes), attributes.get_string("auto_pad", "NOTSET")
    pads = attributes.get_ints("pads", ()) if mode == "NOTSET" else ()
    strides, dilations = attributes.get_ints("strides", ones), attributes.get_ints("dilations", ones)
    result = []
    for axis, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        before, after = pads[axis :: len(sizes)] or (0, 0)
        span = dilation * (taps - 1) + 1
        slack = tidy(size - 1 if mode.startswith("SAME") else size + before + after - span)
        if attributes.get_int("ceil_mode", 0) and not mode.startswith("SAME"):
            count = tidy(algebra.floor_divide(tidy(slack + stride - 1), stride) + 1)
            # Runtimes disagree on a last window that starts in the padding.
            inside = after + stride <= span or algebra.less((count - 1) * stride, size + before) == 1
            result.append(count if inside else algebra.symbol())
        elif isinstance(slack, int) and slack < 0 and size:
            raise ShapeError(f"its window of {taps} does not fit in the size {size}")
        else:
            result.append(tidy(algebra.floor_divide(slack, stride) + 1))
    return batch, channels, *_sizes(algebra, result)


def _split(op: Operands) -> list[Shape]:
    shape, count = op.shape(0), len(op.node.outputs)
    axis = op.node.attributes.get_int("axis", 0) % len(shape)
    if 1 in op.given:
        sizes = _sizes(op.algebra, op.entries(1).tolist())
        _require_equal(shape[axis], tidy(sum(sizes)), "match")
    elif "split" in op.node.attributes or (part := exact_quotient(shape[axis], count)) is None:
        raise UnknownError
    else:
        sizes = (part,) * count
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]


def _squeeze(op: Operands) -> Shape:
    shape, axes = op.shape(0), op.integers("axes", 1)
    if not axes:
        if not all(isinstance(size, int) or op.algebra.bounds(size)[0] > 1 for size in shape):
            raise UnknownError
        return tuple(size for size in shape if size != 1)
    for axis in axes:
        _require_equal(shape[axis], 1, "match")
    return tuple(size for axis, size in enumerate(shape) if not {axis, axis - len(shape)} & set(axes))


_RULES: dict[str, Callable[[Operands], Shape]] = {
    **dict.fromkeys(_BROADCASTING, lambda op: broadcast(op.algebra, list(map(op.shape, op.given)))),
    **dict.fromkeys(("AveragePool", "Conv", "LpPool", "MaxPool"), _window),
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), lambda op: op.shape(0)),
    "Concat": _concat,
    "ConstantOfShape": lambda op: _sizes(op.algebra, op.entries(0).tolist()),
    "Expand": lambda op: broadcast(op.algebra, [op.shape(0), _sizes(op.algebra, op.entries(1).tolist())]),
    "Flatten": _flatten,
    "Gather": _gather,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": lambda op: _sizes(op.algebra, [tidy(a * b) for a, b in zip(op.shape(0), op.entries(1), strict=True)]),
    "TopK": _top_k,
}


def result_shapes(op: Operands) -> list[Shape]:
    """Return the shape of each of a node's results, or raise UnknownError if ONNX's inference is to tell."""
    if op.node.op_type == "Split":
        return _split(op)
    if op.node.op_type not in _RULES:
        raise UnknownError
    return [_RULES[op.node.op_type](op)] * len(op.node.outputs)
