"""A folder of pictures as samples."""

import io
import logging
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trtkit.calibrators.samples import Array, dtype_of, is_float, known_shape
from trtkit.calibrators.sources import IMAGE_SUFFIXES, ImageFolder, Layout, Preprocess, find_files, resolve
from trtkit.errors import InputError
from trtkit.names import listing
from trtkit.shapes import Dims, TensorSpec, show

log = logging.getLogger(__name__)

CROP_FRACTION = 0.875
# Named, because Pillow would otherwise hand a PostScript file called `a.jpg` to Ghostscript.
_WHOLE_BYTES = 16 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}


class Pictures:
    def __init__(self, data: ImageFolder, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]) -> None:
        if len(inputs) != 1:
            raise InputError(
                f"--images feeds one input, and the model has {len(inputs)}: {listing(spec.name for spec in inputs)}. "
                "Give all of them with --data."
            )
        (spec,) = inputs
        self._bytes = spec.dtype == "uint8"
        if len(spec.shape) not in (3, 4) or not (self._bytes or is_float(dtype_of(spec))):
            raise InputError(
                f"Input '{spec.name}' is {spec.dtype} {show(spec.shape)}, not a float or uint8 picture. Use --data."
            )
        shape = known_shape(spec, shapes)
        self.settings = replace(resolve(data.preprocess), layout=find_layout(spec.name, shape, data.preprocess.layout))
        self._shapes = {spec.name: (1, *shape[1:]) if len(shape) == 4 else shape}
        self._rank = len(shape)
        self._planar = self.settings.layout == "nchw"
        self._channels = shape[-3 if self._planar else -1]
        if self._bytes and (data.preprocess.mean or data.preprocess.std):
            log.warning("Input '%s' takes bytes, so --mean and --std are not applied.", spec.name)
        if not self._bytes:
            multiplier, offset = normalization(self.settings, self._channels)
            self._multiplier = np.array(multiplier, np.float32).reshape(-1, 1, 1)
            self._offset = np.array(offset, np.float32).reshape(-1, 1, 1)
        self._root = Path(data.path)
        self._paths = find_files(data.path, IMAGE_SUFFIXES)

    def __len__(self) -> int:
        return len(self._paths)

    def label(self, index: int) -> str:
        path = self._paths[index]
        return path.name if path == self._root else path.relative_to(self._root).as_posix()

    def shapes(self, index: int) -> Mapping[str, Dims]:
        return self._shapes

    def kind(self, index: int) -> Hashable | None:
        return 0 if self._rank == 4 else None

    def fill(self, index: int, name: str, out: Array) -> None:
        planes = out[0] if self._rank == 4 else out
        planes = planes if self._planar else planes.transpose(2, 0, 1)
        _, height, width = planes.shape
        picture = _open(self._paths[index], "RGB" if self._channels == 3 else "L")
        pixels = np.atleast_3d(np.asarray(_fit(picture, width, height, self.settings))).transpose(2, 0, 1)
        pixels = pixels[::-1] if self.settings.bgr else pixels
        if self._bytes:
            planes[...] = pixels
        elif planes.dtype == np.float32:
            np.multiply(pixels, self._multiplier, out=planes)
            planes += self._offset
        else:
            planes[...] = pixels * self._multiplier + self._offset

    def describe(self) -> str:
        settings = self.settings
        parts = [str(settings.resize), str(settings.interpolation)]
        if settings.resize == "letterbox":
            parts[0] += f" ({settings.pad_position}, padded with {settings.pad_value})"
        parts += ["grey" if self._channels == 1 else "BGR" if settings.bgr else "RGB", str(settings.layout).upper()]
        parts.append("bytes" if self._bytes else "0 to 1" if settings.scale else "0 to 255")
        for name, values, neutral in (("mean", settings.mean, 0), ("std", settings.std, 1)):
            if values and set(values) != {neutral} and not self._bytes:
                parts.append(f"{name} {','.join(f'{value:g}' for value in values[: self._channels])}")
        return ", ".join(parts)


def normalization(settings: Preprocess, channels: int = 3) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The multiplier and offset that take a byte to the model's value, in the model's channel order."""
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


def _whole(path: Path) -> IO[bytes]:
    """A file of ordinary size, read in few calls. At each one, a thread queues with the others for the interpreter."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = os.fstat(descriptor).st_size
        content = os.read(descriptor, size) if size <= _WHOLE_BYTES else b""
    finally:
        os.close(descriptor)
    return io.BytesIO(content) if len(content) == size else path.open("rb")


def _open(path: Path, mode: str) -> Image.Image:
    """The picture as a viewer shows it, in 8 bits."""
    try:
        with _whole(path) as file:
            opened = Image.open(file, formats=_FORMATS)
            opened.decodermaxblock = _WHOLE_BYTES
            opened.load()
            picture: Image.Image = opened
            ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):
            # Pillow would clip 16-bit values at 255.
            picture = Image.fromarray(np.rint(np.asarray(picture).clip(0, 65535) / 257).astype(np.uint8))
        elif picture.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown; pass such data with --data")
        elif picture.mode == "P":
            picture = picture.convert("RGBA")  # straight to RGB warns about transparency
        return picture if picture.mode == mode else picture.convert(mode)
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not a picture, or is damaged. Remove or replace it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the picture {path}: {str(error).rstrip('.')}. Remove or replace it.") from error


def _fit(picture: Image.Image, width: int, height: int, settings: Preprocess) -> Image.Image:
    method = _FILTERS[str(settings.interpolation)]
    if settings.resize == "stretch":
        return picture.resize((width, height), method)
    if settings.resize == "crop":
        factor = max(height / CROP_FRACTION / picture.height, width / CROP_FRACTION / picture.width)
        size = round(picture.width * factor), round(picture.height * factor)
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        right, bottom = left + width, top + height
        if size[0] * size[1] > 100 * width * height:
            # Enlarging the whole of a thin strip would take gigabytes.
            return picture.resize(
                (width, height), method, (left / factor, top / factor, right / factor, bottom / factor)
            )
        return picture.resize(size, method).crop((left, top, right, bottom))
    factor = min(height / picture.height, width / picture.width)
    size = max(1, round(picture.width * factor)), max(1, round(picture.height * factor))
    canvas = Image.new(picture.mode, (width, height), (settings.pad_value or 0,) * len(picture.mode))
    centred = (width - size[0]) // 2, (height - size[1]) // 2
    canvas.paste(picture.resize(size, method), centred if settings.pad_position == "center" else (0, 0))
    return canvas
