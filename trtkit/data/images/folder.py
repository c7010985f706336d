"""A folder of pictures as the samples of one input, through trtkit's preprocessing or the user's own function."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtkit.core.arrays import Array
from trtkit.core.ends import FrontEnd
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import suggest
from trtkit.core.scripts import users_code
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.data.arrays.feeds import as_numbers
from trtkit.data.finding import find_pictures, warn_of_unread_pictures
from trtkit.data.images.picture import fit_picture, frame_for, open_picture, picture_size, place
from trtkit.data.samples import Placement, Size, batch_inputs, dtype_of, is_float, known_shape, repeat_to
from trtkit.spec.data import Layout, Preprocess, Resize, is_default, resolve
from trtkit.spec.transforms import describe_transform

log = logging.getLogger(__name__)

# Loaders run a transform in several processes, so it need not expect several threads.
_turn = threading.Lock()


class PictureFiles:
    """The pictures under a folder, or in a list."""

    def __init__(self, source: Path) -> None:
        self._root = source if source.is_dir() else source.parent
        self._paths = find_pictures(source)
        if source.is_dir():
            warn_of_unread_pictures(source)

    def __len__(self) -> int:
        return len(self._paths)

    def label(self, index: int) -> str:
        path = self._paths[index]
        return (path.relative_to(self._root) if path.is_relative_to(self._root) else path).as_posix()


class PictureInput:
    """An input, with the preprocessing that turns any picture into its tensor."""

    def __init__(self, preprocess: Preprocess, spec: TensorSpec, shapes: Mapping[str, Dims]) -> None:
        self._bytes = spec.dtype == "uint8"
        if len(spec.shape) not in (3, 4) or not (self._bytes or is_float(dtype_of(spec))):
            raise InputError(
                f"Input '{spec.name}' is {spec.dtype} {show(spec.shape)}, not a float or uint8 picture. Use --data."
            )
        self._front = front = spec._ends.front
        self._frames = front.frames if front else None
        if front:
            preprocess = ahead_of(front, preprocess)
            shapes = {spec.name: (1, *self._frames[1], 3), **shapes} if self._frames else shapes
        shape = known_shape(spec, shapes)
        self.settings = replace(resolve(preprocess), layout=find_layout(spec.name, shape, preprocess.layout))
        self.batched = len(shape) == 4
        self.shape = (1, *shape[1:]) if self.batched else shape
        self._planar = self.settings.layout == "nchw"
        self._channels = shape[-3 if self._planar else -1]
        self._mode = "RGB" if self._channels == 3 else "L"
        if self._bytes and (preprocess.mean or preprocess.std):
            log.warning("Input '%s' takes bytes, so --mean and --std are not applied.", spec.name)
        if not self._bytes:
            multiplier, offset = normalization(self.settings, self._channels)
            self._multiplier = np.array(multiplier, np.float32).reshape(-1, 1, 1)
            self._offset = np.array(offset, np.float32).reshape(-1, 1, 1)

    def shape_for(self, size: Size) -> Dims:
        """Return the shape of the tensor for a picture of this size. Only a range of frames has several."""
        return (1, *frame_for(size, self._frames)[::-1], 3) if self._frames else self.shape

    def fit(self, picture: Image.Image, out: Array, path: Path) -> Placement:
        """Write the tensor of an RGB or grey picture, which `path` names."""
        planes = out[0] if self.batched else out
        planes = planes if self._planar else planes.transpose(2, 0, 1)
        _, height, width = planes.shape
        picture = picture if picture.mode == self._mode else picture.convert(self._mode)
        placement = place(picture.size, (width, height), self.settings, path)
        pixels = np.atleast_3d(np.asarray(fit_picture(picture, placement, self.settings))).transpose(2, 0, 1)
        pixels = pixels[::-1] if self.settings.bgr else pixels
        if self._bytes:
            planes[...] = pixels
        elif planes.dtype == np.float32:
            np.multiply(pixels, self._multiplier, out=planes)
            planes += self._offset
        else:
            planes[...] = pixels * self._multiplier + self._offset
        return placement

    def describe(self) -> str:
        if self._front and self._front.size:
            inner = TensorSpec(self._front.input, "float32", (1, 3, *self._front.size))
            settings = Preprocess(**self._front.preprocessing | {"layout": None})
            return f"as frames, which the model resizes: {PictureInput(settings, inner, {}).describe()}"
        settings = self.settings
        parts = [str(settings.resize), str(settings.interpolation)]
        if settings.resize == "letterbox":
            parts[0] += f" ({settings.pad_position}, padded with {settings.pad_value})"
        if settings.crop_fraction:
            parts[0] += f" (central {settings.crop_fraction:.3g})"
        parts += ["grey" if self._channels == 1 else "BGR" if settings.bgr else "RGB", str(settings.layout).upper()]
        parts.append("bytes" if self._bytes else "0 to 1" if settings.scale else "0 to 255")
        for name, values, neutral in (("mean", settings.mean, 0), ("std", settings.std, 1)):
            if values and set(values) != {neutral} and not self._bytes:
                # With blue first, a bare list could be read in either order.
                named = settings.bgr and len(set(values)) > 1
                channels = ("R=", "G=", "B=") if named else ("",) * self._channels
                numbers = [f"{channel}{value:g}" for channel, value in zip(channels, values, strict=False)]
                parts.append(f"{name} {','.join(numbers)}")
        return ", ".join(parts)


class Pictures(PictureInput, PictureFiles):
    def __init__(self, source: Path, preprocess: Preprocess, spec: TensorSpec, shapes: Mapping[str, Dims]) -> None:
        PictureInput.__init__(self, preprocess, spec, shapes)
        PictureFiles.__init__(self, source)
        self._shapes: dict[int, Dims] = {}

    def shape_of(self, index: int) -> Dims:
        if self._frames and self._frames[0] != self._frames[2] and index not in self._shapes:
            self._shapes[index] = self.shape_for(picture_size(self._paths[index]))
        return self._shapes.get(index, self.shape)

    def fill(self, index: int, out: Array) -> Placement:
        return self.fit(open_picture(self._paths[index], self._mode), out, self._paths[index])


def ahead_of(front: FrontEnd, given: Preprocess) -> Preprocess:
    """Return the settings that leave to a front end what it does. A picture goes into a frame of another size whole."""
    settings = resolve(Preprocess(**front.preprocessing) if front.frames or is_default(given) else given)
    if front.frames:
        resize: Resize = "stretch" if settings.resize == "stretch" else "letterbox"
        settings = replace(settings, resize=resize, crop_fraction=None)
    return replace(settings, preset="yolo", mean=None, std=None, bgr=front.order == "bgr", layout="nhwc")


def normalization(settings: Preprocess, channels: int = 3) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the multiplier and offset that take a byte to the model's value, in the model's channel order."""
    settings = resolve(settings)
    assert settings.mean and settings.std
    pairs = list(zip(settings.mean, settings.std, strict=True))
    if channels == 1 and len(set(pairs)) > 1:
        raise InputError(
            "The model takes one channel, but the mean and deviation have three. Give one --mean and --std."
        )
    if channels == 1 and settings.bgr:
        raise InputError("--bgr does not apply: the model takes one channel.")
    pairs = (pairs[::-1] if settings.bgr else pairs)[:channels]
    top = 255 if settings.scale else 1
    return tuple(1 / (top * std) for _, std in pairs), tuple(-mean / std for mean, std in pairs)


def find_layout(name: str, shape: Dims, wanted: Layout | None) -> Layout:
    channels: dict[Layout, int] = {"nchw": shape[-3], "nhwc": shape[-1]}
    for layout, count in channels.items():
        if count in (1, 3) and wanted in (None, layout):
            return layout
    raise InputError(
        f"Input '{name}' is {show(shape)}, which is not a picture of 1 or 3 channels as "
        + (f"{wanted.upper()}. Leave out --layout." if wanted else "NCHW or NHWC. Use --data.")
    )


class TransformedPictures(PictureFiles):
    """Pictures through a function, from Pillow's RGB picture to a tensor of one shape or a mapping with one."""

    def __init__(self, source: Path, transform: Callable[[Any], Any], spec: TensorSpec) -> None:
        super().__init__(source)
        self._transform, self._spec, self.batched = transform, spec, _is_batched(spec)
        first = self._tensor(0)
        self.shape = first.shape
        if not np.array_equal(first, self._tensor(0), equal_nan=is_float(first.dtype)):
            log.warning("The preprocessing is random, so no result will repeat. Give the one for evaluation.")
        if first.dtype == np.uint8 and is_float(dtype_of(spec)):
            log.warning("The preprocessing gives uint8 for '%s'. It is used with no normalisation.", spec.name)

    def shape_of(self, index: int) -> Dims:
        return self.shape

    def fill(self, index: int, out: Array) -> None:
        """Write the function's tensor. There is no placement, since only the function knows where the picture went."""
        array, label = self._tensor(index), self.label(index)
        if array.shape != self.shape:
            raise InputError(
                f"The preprocessing gives {show(array.shape)} for {label}, and {show(self.shape)} for "
                f"{self.label(0)}. Make it resize every picture to one size."
            )
        values = repeat_to(array, out.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            out[...] = values
        if not (np.isfinite(out).all() if is_float(out.dtype) else np.array_equal(out, values)):
            raise InputError(f"The preprocessing gives values for {label} that the {out.dtype} input cannot hold.")

    def describe(self) -> str:
        return describe_transform(self._transform)

    def _tensor(self, index: int) -> Array:
        return transformed(self._transform, open_picture(self._paths[index], "RGB"), self.label(index), self._spec)


def _is_batched(spec: TensorSpec) -> bool:
    # Three axes may be one picture, with its channels first.
    return bool(batch_inputs([spec])) and (len(spec.shape) != 3 or spec.shape[0] != 3)


def transformed(transform: Callable[[Any], Any], picture: Image.Image, label: str, spec: TensorSpec) -> Array:
    """Return what the function makes of a picture, as a batch of one."""
    with _turn, users_code():
        try:
            result = transform(picture)
        except TrtkitError:
            raise
        except (Exception, SystemExit) as error:
            raise TrtkitError(f"The preprocessing failed on {label}: {type(error).__name__}: {error}") from error
        if isinstance(result, Mapping) and spec.name not in result:
            raise InputError(f"The preprocessing gives nothing for '{spec.name}'. {suggest(spec.name, result)}")
        result = result[spec.name] if isinstance(result, Mapping) else result
        given = as_numbers(result, f"the preprocessing of {label}").copy()  # it may use its buffer again
    wanted = (1, *spec.shape[1:]) if _is_batched(spec) else spec.shape
    array = given[np.newaxis] if given.ndim == len(wanted) - 1 else given
    if array.ndim != len(wanted) or any(a not in (-1, b) for a, b in zip(wanted, array.shape, strict=True)):
        raise InputError(
            f"The preprocessing gives {show(given.shape)} for {label}, but the input '{spec.name}' is "
            f"{show(spec.shape)}. Check its size, and whether the channels come first."
        )
    return array
