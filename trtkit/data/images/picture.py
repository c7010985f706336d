"""Decoding one picture, and fitting it to a size."""

import io
import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from trtkit.core import sniff
from trtkit.core.ends import Frames
from trtkit.core.errors import InputError
from trtkit.data.samples import Placement, Size
from trtkit.spec.data import CROP_FRACTION, Preprocess

_WHOLE_BYTES = 16 << 20  # holds an ordinary photograph, and bounds what each thread keeps in memory
# Enlarging the whole of a thin strip would take gigabytes. No photograph has this many times the area of its crop.
_STRIP_AREA = 100
# Named, because Pillow would otherwise hand a PostScript file called `a.jpg` to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}


def _whole(path: Path) -> IO[bytes]:
    """Read a file of ordinary size in few calls, since at each one a thread queues for the interpreter."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = os.fstat(descriptor).st_size
        content = os.read(descriptor, size) if size <= _WHOLE_BYTES else b""
    finally:
        os.close(descriptor)
    return io.BytesIO(content) if len(content) == size else path.open("rb")


def _identify(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        _register_heif()
        return Image.open(file, formats=["HEIF"])


@cache
def _register_heif() -> None:
    """Register the HEIF decoder. It is slow to load, so this waits until a picture needs it."""
    import pi_heif

    pi_heif.register_heif_opener()


def open_picture(path: Path, mode: str | None) -> Image.Image:
    """Return the picture as a viewer shows it, in 8 bits. With no `mode`, its pixels keep their stored values."""
    try:
        with _whole(path) as file:
            opened = _identify(file)
            opened.decodermaxblock = _WHOLE_BYTES
            opened.load()
            picture: Image.Image = opened
            ImageOps.exif_transpose(picture, in_place=True)
        if mode is None:
            return picture
        if picture.mode.startswith("I"):
            # Pillow would clip 16-bit values at 255.
            picture = Image.fromarray(np.rint(np.asarray(picture).clip(0, 65535) / 257).astype(np.uint8))
        elif picture.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown; pass such data with --data")
        elif picture.mode == "P":
            picture = picture.convert("RGBA")  # straight to RGB warns about transparency
        return picture if picture.mode == mode else picture.convert(mode)
    except UnidentifiedImageError as error:
        if sniff.kind(path) == "lfs":
            raise InputError(sniff.explain(path)) from error
        raise InputError(f"{path} is not a picture, or is damaged. Remove or replace it.") from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"{path} is over the limit of {limit:,} pixels. Scale it down, or remove it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        reason = str(error).strip().rstrip(".")
        raise InputError(f"Cannot read the picture {path}: {reason}. Remove or replace it.") from error


def exif_orientation(path: Path) -> int:
    """Return the tag by which `open_picture` turns a picture. It is 1 for none, and for a file that cannot be read."""
    with suppress(OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError), path.open("rb") as file:
        # A PNG would be decoded whole in search of a tag behind its pixels, where hardly any program puts one.
        tag = Image.Image.getexif(_identify(file)).get(ExifTags.Base.Orientation)
        return tag if isinstance(tag, int) and 1 <= tag <= 8 else 1
    return 1


def picture_size(path: Path) -> Size:
    """Return the size that `open_picture` gives, where possible without decoding."""
    with suppress(OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError), path.open("rb") as file:
        if (opened := _identify(file)).format in ("JPEG", "MPO", "BMP"):
            return opened.size[::-1] if exif_orientation(path) > 4 else opened.size
    return open_picture(path, None).size


def frame_for(size: Size, frames: Frames) -> Size:
    """Return the size of the frame for a picture: its own if the range has that, or else the nearest in proportions."""
    least, most = np.array(frames[0][::-1]), np.array(frames[2][::-1])
    factor = min(max(1, *least / size), *most / size)
    width, height = np.rint(factor * np.array(size)).clip(least, most).astype(int).tolist()
    return width, height


def place(size: Size, canvas: Size, settings: Preprocess, path: Path | None = None) -> Placement:
    """Return where a picture of `size` goes in an input of the size `canvas`."""
    (width, height), (columns, rows) = size, canvas
    fraction = settings.crop_fraction
    if settings.resize != "letterbox":
        factor = _crop_factor(size, canvas, fraction)
        if settings.resize == "stretch":
            resized = round(columns / (fraction or 1)), round(rows / (fraction or 1))
        elif fraction:  # transformers, timm and torchvision all round the longer side down
            resized = int(width * factor + 1e-6), int(height * factor + 1e-6)
        else:
            resized = round(width * factor), round(height * factor)
        whole = round if settings.crop_rounding == "even" else math.floor
        corner = -whole((resized[0] - columns) / 2), -whole((resized[1] - rows) / 2)
        return Placement(size, canvas, resized, corner, path)
    factor = min(rows / height, columns / width)
    resized = max(1, round(width * factor)), max(1, round(height * factor))
    centred = (columns - resized[0]) // 2, (rows - resized[1]) // 2
    return Placement(size, canvas, resized, centred if settings.pad_position == "center" else (0, 0), path)


def _crop_factor(size: Size, canvas: Size, fraction: float | None) -> float:
    fraction = fraction or CROP_FRACTION
    return max(canvas[1] / fraction / size[1], canvas[0] / fraction / size[0])


def fit_picture(picture: Image.Image, placement: Placement, settings: Preprocess) -> Image.Image:
    method = _FILTERS[str(settings.interpolation)]
    (width, height), size = placement.canvas, placement.resized
    if settings.resize == "stretch" and size == placement.canvas:
        return picture.resize(size, method)
    if settings.resize != "letterbox":
        left, top = -placement.corner[0], -placement.corner[1]
        right, bottom = left + width, top + height
        if settings.resize == "crop" and size[0] * size[1] > _STRIP_AREA * width * height:
            factor = _crop_factor(picture.size, placement.canvas, settings.crop_fraction)
            box = left / factor, top / factor, right / factor, bottom / factor
            return picture.resize((width, height), method, box)
        return picture.resize(size, method).crop((left, top, right, bottom))
    canvas = Image.new(picture.mode, (width, height), (settings.pad_value or 0,) * len(picture.mode))
    canvas.paste(picture.resize(size, method), placement.corner)
    return canvas
