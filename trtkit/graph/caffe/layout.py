"""Layers that move values about without changing them."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from trtkit.core.shapes import Dims, show
from trtkit.graph.caffe.layer import Blob, CaffeLayer, fixed, require


def _axis(x: Blob, settings: Any, old_name: str) -> int:
    if not settings.HasField(old_name):
        return x.axis(settings.axis)
    require(not settings.HasField("axis"), f"gives both axis and {old_name}. Keep one.")
    return x.axis(getattr(settings, old_name))


def _resized(shape: Dims, axis: int, size: int) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])


def concat(layer: CaffeLayer) -> Blob:
    require(layer.bottoms, "needs a bottom.")
    shapes = [bottom.shape for bottom in layer.bottoms]
    axis = _axis(layer.bottoms[0], layer.settings.concat_param, "concat_dim")
    require(
        len({(len(shape), _resized(shape, axis, 0)) for shape in shapes}) == 1,
        f"cannot join {' and '.join(map(show, shapes))} along axis {axis}.",
    )
    sizes = [shape[axis] for shape in shapes]
    if max(sizes) > 0:
        fixed(*sizes)
    return layer.add("Concat", *layer.bottoms, shape=_resized(shapes[0], axis, sum(sizes)), axis=axis)


def slices(layer: CaffeLayer) -> list[Blob]:
    settings, x, count = layer.settings.slice_param, layer.bottom, len(layer.settings.top)
    axis = _axis(x, settings, "slice_dim")
    total = x.shape[axis]
    fixed(total)
    if settings.slice_point:
        sizes = [end - start for start, end in pairwise([0, *settings.slice_point, total])]
        require(min(sizes) > 0, f"needs slice points that rise, above 0 and below {total}.")
    else:
        require(count and total % count == 0, f"cannot share {total} equally among {count} tops. Give slice_point.")
        sizes = [total // count] * count
    tops = [layer.result(_resized(x.shape, axis, size)) for size in sizes]
    layer.add("Split", x, layer.constant("sizes", sizes, np.int64), results=tops, axis=axis)
    return tops


def reshape(layer: CaffeLayer) -> Blob:
    settings, x = layer.settings.reshape_param, layer.bottom
    rank, wanted = len(x.shape), list(settings.shape.dim)
    start = settings.axis if settings.axis >= 0 else rank + settings.axis + 1
    end = rank if settings.num_axes == -1 else start + settings.num_axes
    require(0 <= start <= end <= rank, f"has an axis or num_axes outside its {show(x.shape)} bottom.")
    require(min(wanted, default=0) >= -1 and wanted.count(-1) <= 1, "may have one dim of -1, and none below.")
    require(0 not in wanted[rank - start :], f"has a dim of 0, but no such axis to copy from {show(x.shape)}.")
    middle = [x.shape[index] if size == 0 else abs(size) for index, size in enumerate(wanted, start)]
    shape, total = [*x.shape[:start], *middle, *x.shape[end:]], math.prod(x.shape)
    if -1 in wanted:
        shape[start + wanted.index(-1)] = total // math.prod(shape)
    require(math.prod(shape) == total, f"cannot give its {show(x.shape)} bottom the shape {wanted}.")
    fixed(*sorted(shape)[1:])
    return layer.reshape(x, shape, helper=False)


def flatten(layer: CaffeLayer) -> Blob:
    settings, x = layer.settings.flatten_param, layer.bottom
    start, end = x.axis(settings.axis), x.axis(settings.end_axis) + 1
    require(start < end, "has its end_axis before its axis.")
    return layer.reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]), helper=False)


def permute(layer: CaffeLayer) -> Blob:
    x, order = layer.bottom, list(layer.settings.permute_param.order)
    axes = range(len(x.shape))
    order += [axis for axis in axes if axis not in order]
    require(order and sorted(order) == list(axes), f"needs an order of different axes below {len(axes)}.")
    return layer.add("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)


def padding(layer: CaffeLayer) -> Blob:
    """Convert Padding, a layer of Apollo's fork."""
    settings, x = layer.settings.padding_param, layer.bottom
    require(len(x.shape) == 4, f"needs a bottom with 4 axes, not {show(x.shape)}.")
    fixed(*x.shape[2:])
    before, after = [0, 0, settings.pad_t, settings.pad_l], [0, 0, settings.pad_b, settings.pad_r]
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    pads = layer.constant("pads", before + after, np.int64)
    return layer.add("Pad", x, pads, layer.constant("value", settings.val), shape=shape)


def crop(layer: CaffeLayer) -> Blob:
    require(len({len(bottom.shape) for bottom in layer.bottoms}) == 1, "needs bottoms with equally many axes.")
    require(len(layer.bottoms) == 2, f"takes two bottoms, not {len(layer.bottoms)}.")
    settings, (x, like) = layer.settings.crop_param, layer.bottoms
    axis = x.axis(settings.axis)
    sizes = like.shape[axis:]
    fixed(*sizes, *x.shape[axis:])
    require(len(settings.offset) in (0, 1, len(sizes)), f"needs one offset, or {len(sizes)}.")
    starts = np.broadcast_to(list(settings.offset) or 0, len(sizes))
    require((starts + sizes <= x.shape[axis:]).all(), f"crops {show(sizes)} outside its {show(x.shape)} bottom.")
    bounds = {"starts": starts.tolist(), "ends": starts + sizes, "axes": list(range(axis, len(x.shape)))}
    constants = (layer.constant(role, values, np.int64) for role, values in bounds.items())
    return layer.add("Slice", x, *constants, shape=x.shape[:axis] + sizes)
