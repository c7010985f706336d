"""Frames for a model with a front end, and what that makes of them for the model inside."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import astuple, dataclass, replace

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.ends import FrontEnd
from trtkit.core.shapes import Dims, ShapeRange, TensorSpec
from trtkit.data.images.folder import normalization
from trtkit.data.images.picture import place
from trtkit.data.samples import Placement, Samples
from trtkit.graph.edit import input_specs
from trtkit.graph.ends.front import Side, add_front
from trtkit.spec.data import Preprocess, resolve


def is_planar(front: FrontEnd, shape: Dims) -> bool:
    """Return whether the model's own input, of this shape, has its channels first."""
    layout = front.preprocessing.get("layout")
    return layout == "nchw" if layout else shape[-3] in (1, 3)


def take_frames(model: ir.Model, front: FrontEnd) -> list[Side]:
    """Add the front end to a model, and return where it puts a frame's height and width."""
    shape = next(spec.shape for spec in input_specs(model) if spec.name == front.input)
    planar = is_planar(front, shape)
    channels = shape[-3 if planar else -1]
    scaling = normalization(Preprocess(**front.preprocessing), channels if channels > 0 else 3)
    return add_front(model, front, *scaling, planar)


def frame_range(front: FrontEnd, own: ShapeRange) -> ShapeRange:
    """Return the shapes that the front end takes, for those of the model's own input."""
    if front.frames:
        return ShapeRange(*((shape[0], *size, 3) for shape, size in zip(astuple(own), front.frames, strict=True)))
    return ShapeRange(*(_packed(front, shape) for shape in astuple(own)))


def _packed(front: FrontEnd, shape: Dims) -> Dims:
    return (*shape[:-3], *shape[-2:], shape[-3]) if is_planar(front, shape) else shape


def onto_input(placement: Placement, front: FrontEnd) -> Placement:
    """Return where a picture lies on the model's own input, from where it lies in its frame."""
    assert front.size
    inner = place(placement.canvas, front.size[::-1], resolve(Preprocess(**front.preprocessing)))
    factor = np.divide(inner.resized, placement.canvas)
    resized, corner = (factor * placement.resized).clip(1), factor * placement.corner + inner.corner
    (width, height), (left, top) = np.rint([resized, corner]).astype(int).tolist()
    return replace(placement, canvas=inner.canvas, resized=(width, height), corner=(left, top))


@dataclass(frozen=True)
class ThroughFrontEnd:
    """The `frames` as the input `spec` gets them from the front end, which `run` computes, at the usual `shape`."""

    frames: Samples
    front: FrontEnd
    spec: TensorSpec
    shape: Dims
    run: Callable[[Array], Array]

    def __len__(self) -> int:
        return len(self.frames)

    def label(self, index: int) -> str:
        return self.frames.label(index)

    def shapes(self, index: int) -> Mapping[str, Dims]:
        shapes = self.frames.shapes(index)
        *lead, height, width, channels = shapes[self.spec.name]
        own = (channels, height, width) if is_planar(self.front, self.shape) else (height, width, channels)
        return {**shapes, self.spec.name: (*lead, *(self.shape[1:] if self.front.frames else own))}

    def kind(self, index: int) -> Hashable | None:
        return None if self.frames.kind(index) is None else tuple(self.shapes(index).values())

    def fill(self, index: int, name: str, out: Array) -> Placement | None:
        if name != self.spec.name:
            return self.frames.fill(index, name, out)
        shape = (len(out), *self.frames.shapes(index)[name][1:]) if self.front.size else _packed(self.front, out.shape)
        placement = self.frames.fill(index, name, frame := np.empty(shape, np.uint8))
        out[...] = self.run(frame)
        size = frame.shape[-2], frame.shape[-3]
        return onto_input(placement or Placement(size, size, size), self.front) if self.front.size else placement
