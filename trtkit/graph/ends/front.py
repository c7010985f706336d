"""The front end: from a frame's bytes to the tensor that the model takes.

Sizes and positions are INT32, so half precision cannot move a pixel, and every shape past the resize is fixed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core.ends import FrontEnd
from trtkit.graph.ends.tensors import FLOAT, INT32, Nodes, Tensor
from trtkit.spec.data import CROP_FRACTION, Preprocess, resolve

_LUMA = (0.299, 0.587, 0.114)  # as Pillow makes a picture grey
_STEPS = 1024  # in a filter's unit of distance
_SUPPORT = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


@dataclass(frozen=True)
class Side:
    """A frame's side of `size` pixels is `resized`, and starts at `corner` on the input's side of `canvas`."""

    size: Tensor
    resized: Tensor
    corner: Tensor
    canvas: int


def add_front(
    model: ir.Model, front: FrontEnd, multiplier: Sequence[float], offset: Sequence[float], planar: bool
) -> list[Side]:
    """Give the model a uint8 input in place of its float one, and return where a frame's height and width go.

    The model then sees `bytes * multiplier + offset`, in its own channel order. A `planar` one has the channels first.
    """
    graph, settings = model.graph, resolve(Preprocess(**front.preprocessing))
    position, old = next((index, value) for index, value in enumerate(graph.inputs) if value.name == front.input)
    assert old.shape is not None and old.dtype is not None
    lead, sizes = list(old.shape[:-3]), list(old.shape[-2:] if planar else old.shape[-3:-1])
    if front.frames:
        ends = zip(("frame_height", "frame_width"), front.frames[0], front.frames[2], strict=True)
        sizes = [low if low == high else ir.SymbolicDim(name) for name, low, high in ends]
    raw = ir.val(front.input, ir.DataType.UINT8, ir.Shape([*lead, *sizes, 3 if front.frames else len(multiplier)]))
    op = Nodes(model, "trtkit/front", graph[0])
    frame = op.tensor(raw)
    pixels = frame.cast(FLOAT)  # TensorRT takes uint8 only into a Cast
    sides = _place([frame.size(axis).cast(INT32) for axis in (1, 2)], front.size, settings) if front.size else []
    if sides:
        pixels = _resize(pixels, sides, settings)
    if sides and len(multiplier) == 1:
        pixels = (pixels * (_LUMA if front.order == "rgb" else _LUMA[::-1])).reduce("Sum", -1, keep=True)
    axis = len(lead) if planar else len(lead) + 2
    if planar:
        pixels = pixels.transpose(*range(axis), axis + 2, axis, axis + 1)
    if len(multiplier) == 3 and bool(settings.bgr) != (front.order == "bgr"):
        pixels = op("Gather", pixels, np.array([2, 1, 0], np.int64), axis=axis)
    # The arithmetic comes last, with one constant per channel at full rank: that is the form which TensorRT
    # takes for a scale layer, next to the QuantizeLinear that may follow.
    per_channel = [-1 if index == axis else 1 for index in range(len(old.shape))]
    for op_type, numbers, neutral in (("Mul", multiplier, 1), ("Add", offset, 0)):
        if set(numbers) != {neutral}:
            pixels = op(op_type, pixels, np.array(numbers, np.float32).reshape(per_channel))
    old.replace_all_uses_with(op.value(pixels.cast(old.dtype)))
    graph.inputs[position] = raw
    return sides


def _place(sizes: Sequence[Tensor], canvas: tuple[int, int], settings: Preprocess) -> list[Side]:
    """Compute what `place` does for a picture on the host."""
    op, (height, width), fraction = sizes[0].op, sizes, settings.crop_fraction
    taller = height * canvas[1] > width * canvas[0]
    if settings.resize == "letterbox":
        resized = [_rounded(each * taller.where(*canvas), taller.where(*sizes)).at_least(1) for each in sizes]
    elif settings.resize == "stretch":
        resized = [op.tensor([round(each / (fraction or 1))], INT32) for each in canvas]
    else:  # in sixteenths of a pixel
        wanted = taller.where(*(round(16 * each / (fraction or CROP_FRACTION)) for each in canvas[::-1]))
        whole = Tensor.__truediv__ if fraction else _rounded
        resized = [whole(each * wanted, taller.where(width, height) * 16) for each in sizes]
    sides = []
    for size, new, side in zip(sizes, resized, canvas, strict=True):
        if settings.resize == "letterbox":
            corner = (side - new) / 2 if settings.pad_position == "center" else op.tensor([0], INT32)
        else:
            corner = 0 - _rounded(new - side, 2) if settings.crop_rounding == "even" else (side - new) / 2
        sides.append(Side(size, new, corner, side))
    return sides


def _rounded(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Divide and round, a tie to the even number."""
    whole = dividend / divisor
    return whole + ((dividend - whole * divisor) * 2 + whole - whole / 2 * 2 > divisor).cast(INT32)


def _resize(pixels: Tensor, sides: Sequence[Side], settings: Preprocess) -> Tensor:
    """Resize as Pillow does, but a bilinear letterbox as OpenCV does: that is quicker, and how YOLO is trained."""
    op, kind = pixels.op, str(settings.interpolation)
    sampled = kind == "nearest" or (kind, settings.resize) == ("bilinear", "letterbox")
    places = [op.count(side.canvas) - side.corner for side in sides]
    for axis, side, place in zip((1, 2), sides, places, strict=True):
        centres = (place.clip(0, side.resized - 1) * 2 + 1) * side.size  # in the frame, times twice `resized`
        if sampled:
            pixels = _sample(pixels, axis, side, centres, kind)
        else:
            lines = _weights(side, centres, kind) @ pixels.reshape(0, 0, -1)
            pixels = lines.clip(0, 255).reshape(0, 0, -1, 3).transpose(0, 2, 1, 3)
    for side, place, axes in zip(sides, places, ((0, 2, 3), (0, 1, 3)), strict=True):
        if settings.resize == "letterbox" and not (inside := (place >= 0) & (place < side.resized)).is_all(True):
            pixels = inside.unsqueeze(*axes).where(pixels, settings.pad_value)
    return pixels.reshape(0, sides[0].canvas, sides[1].canvas, 3)


def _sample(pixels: Tensor, axis: int, side: Side, centres: Tensor, kind: str) -> Tensor:
    """Take the nearest line of pixels, or mix the two nearest."""
    unit = side.resized * 2
    centres = centres if kind == "nearest" else (centres - side.resized).at_least(0)
    first = centres / unit
    share, low = centres - first * unit, pixels.op("Gather", pixels, first, axis=axis)
    if kind == "nearest" or share.is_all(0):
        return low
    high = pixels.op("Gather", pixels, (first + 1).at_most(side.size - 1), axis=axis)
    return low + (high - low) * (share.cast(FLOAT) / unit.cast(FLOAT)).unsqueeze(0, 3 - axis, 3)


def _weights(side: Side, centres: Tensor, kind: str) -> Tensor:
    """Return the share of each of the frame's lines in each new one, by Pillow's filter of this kind."""
    op, half = centres.op, side.resized.at_least(side.size)
    away = ((op.count(side.size) * 2 + 1) * side.resized).unsqueeze(0) - centres.unsqueeze(1)
    if kind == "area":
        weights = ((away + half > 0) & (half >= away)).cast(FLOAT)
    else:
        steps = (away.at_least(0 - away).at_most(half * 2 * _SUPPORT[kind]) * _STEPS + half) / (half * 2)
        x = steps.cast(FLOAT) / _STEPS
        if kind == "bilinear":
            weights = 1 - x
        elif kind == "bicubic":
            weights = (steps < _STEPS).where((x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
        else:
            x = x.at_least(1 / _STEPS) * math.pi
            weights = op("Sin", x) / x * (op("Sin", x / 3) / x)
    return (weights / weights.reduce("Sum", 1, keep=True)).unsqueeze(0)
