"""Layers that slide a window: convolution, pooling and local response normalization."""

from typing import Any

import numpy as np

from trtkit.core.shapes import show
from trtkit.graph.caffe.layer import Blob, CaffeLayer, fixed, require
from trtkit.graph.caffe.schema import choice


def _per_axis(settings: Any, field: str, count: int, default: int) -> list[int]:
    """Read a size for each axis. It may be given once, once for each axis, or as `_h` and `_w`."""
    given = getattr(settings, field)
    sizes = ([given] if settings.HasField(field) else []) if isinstance(given, int) else list(given)
    stem = field.removesuffix("_size")
    pair = [f"{stem}_h", f"{stem}_w"] if field != "dilation" else []
    if any(map(settings.HasField, pair)):
        require(not sizes, f"gives {field} as well as {pair[0]} or {pair[1]}. Keep one form.")
        require(count == 2, f"gives {pair[0]} or {pair[1]}, but has {count} spatial axes. Use {field}.")
        # Only a convolution's padding may leave one side out.
        optional = field == "pad" and not isinstance(given, int)
        require(optional or all(map(settings.HasField, pair)), f"needs both {pair[0]} and {pair[1]}.")
        sizes = [getattr(settings, name) for name in pair]
    require(len(sizes) in (0, 1, count), f"gives {field} {len(sizes)} times. Give it once, or {count} times.")
    sizes = ((sizes or [default]) * count)[:count]
    require(field == "pad" or all(sizes), f"needs a {field} above zero.")
    return sizes


def convolution(layer: CaffeLayer, transposed: bool = False) -> list[Blob]:
    require(layer.bottoms, "needs a bottom.")
    return [_convolve(layer, bottom, transposed) for bottom in layer.bottoms]


def _convolve(layer: CaffeLayer, x: Blob, transposed: bool) -> Blob:
    settings = layer.settings.convolution_param
    require(3 <= len(x.shape) <= 5, f"needs a bottom with 3 to 5 axes, not {show(x.shape)}.")
    require(x.axis(settings.axis) == 1, f"has its channels on axis {settings.axis}; only axis 1 is supported.")
    batch, channels, *sizes = x.shape
    fixed(channels, *sizes)
    kernel, strides, pads, dilations = (
        _per_axis(settings, field, len(sizes), default)
        for field, default in (("kernel_size", 0), ("stride", 1), ("pad", 0), ("dilation", 1))
    )
    filters, group = settings.num_output, settings.group
    require(filters and group, "needs a num_output and a group above zero.")
    require(
        channels % group == filters % group == 0,
        f"has group {group}, which must divide both its {channels} channels and its {filters} outputs.",
    )
    out = []
    for size, side, stride, pad, dilation in zip(sizes, kernel, strides, pads, dilations, strict=True):
        span = dilation * (side - 1) + 1
        out.append(stride * (size - 1) + span - 2 * pad if transposed else (size + 2 * pad - span) // stride + 1)
    require(min(out) > 0, f"leaves nothing of its {show(sizes)} bottom. Use a larger input.")
    shape = (channels, filters // group, *kernel) if transposed else (filters, channels // group, *kernel)
    arrays = layer.weights(shape, *[(filters,)] * settings.bias_term)
    return layer.add(
        "ConvTranspose" if transposed else "Conv",
        x,
        *map(layer.constant, ("weight", "bias"), arrays),
        shape=(batch, filters, *out),
        kernel_shape=kernel,
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        group=group,
    )


def _image(layer: CaffeLayer) -> Blob:
    x = layer.bottom
    require(len(x.shape) == 4, f"needs a bottom with 4 axes, not {show(x.shape)}.")
    fixed(*x.shape[1:])
    return x


def pooling(layer: CaffeLayer) -> Blob:
    settings, x = layer.settings.pooling_param, _image(layer)
    method = choice(settings, "pool")
    require(method != "STOCHASTIC", "pools stochastically; only MAX and AVE are supported.")
    strides, pads = _per_axis(settings, "stride", 2, 1), _per_axis(settings, "pad", 2, 0)
    if settings.global_pooling:
        sized = any(map(settings.HasField, ("kernel_size", "kernel_h", "kernel_w")))
        require(not sized and strides + pads == [1, 1, 0, 0], "pools globally, so it takes no kernel, stride or pad.")
        return layer.add("GlobalMaxPool" if method == "MAX" else "GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1))

    kernel = _per_axis(settings, "kernel_size", 2, 0)
    # Forks had their own switches before Caffe gained round_mode.
    up = choice(settings, "round_mode") == "CEIL" and settings.ceil_mode and not settings.cmp_out_shape_floor_as_conv
    out, overhangs = [], []
    for size, side, stride, pad in zip(x.shape[2:], kernel, strides, pads, strict=True):
        require(pad < side, "needs a pad smaller than its kernel.")
        steps = (size + 2 * pad - side + (stride - 1) * up) // stride
        require(steps >= 0, f"leaves nothing of its {show(x.shape[2:])} bottom. Use a larger input.")
        if any(pads) and steps * stride >= size + pad:
            steps -= 1
        require(
            steps * stride < size + pad,
            "rounds up to a window outside its bottom, where Caffe's result is meaningless. Set round_mode: FLOOR.",
        )
        out.append(steps + 1)
        overhangs.append(max(0, steps * stride + side - size - 2 * pad))

    # Rounding up is written as padding at the end, because runtimes disagree on what ceil_mode means.
    ends = [pad + overhang for pad, overhang in zip(pads, overhangs, strict=True)]
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "pads": pads + ends}
    if method == "MAX":
        return layer.add("MaxPool", x, shape=(*x.shape[:2], *out), **window)
    y = layer.add("AveragePool", x, shape=(*x.shape[:2], *out), count_include_pad=1, **window)
    # Caffe's averages count the padding but not the overhang, so the last row and column are rescaled.
    for axis, (count, side, overhang) in enumerate(zip(out, kernel, overhangs, strict=True)):
        if overhang:
            gain = np.ones(count, np.float32)
            gain[-1] = side / (side - overhang)
            y = layer.add("Mul", y, layer.constant("edge", gain if axis else gain[:, None]))
    return y


def lrn(layer: CaffeLayer) -> Blob:
    settings, x = layer.settings.lrn_param, _image(layer)
    size = settings.local_size
    require(size % 2, f"needs an odd local_size, not {size}.")
    if choice(settings, "norm_region") == "ACROSS_CHANNELS":
        return layer.add("LRN", x, size=size, alpha=settings.alpha, beta=settings.beta, bias=settings.k)
    squares = layer.add("Mul", x, x, helper=True)
    y = layer.add("AveragePool", squares, kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1)
    y = layer.add("Mul", y, layer.constant("alpha", settings.alpha))
    y = layer.add("Add", y, layer.constant("one", 1))  # Within a channel, Caffe ignores k.
    return layer.add("Mul", x, layer.add("Pow", y, layer.constant("beta", -settings.beta)))
