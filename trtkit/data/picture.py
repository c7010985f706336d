"""Decoding one picture, and fitting it to a size."""

import io
import os
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trtkit.core.errors import InputError
from trtkit.data.sources import Preprocess

CROP_FRACTION = 0.875
_WHOLE_BYTES = 16 << 20
# Named, because Pillow would otherwise hand a PostScript file called `a.jpg` to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}


def _whole(path: Path) -> IO[bytes]:
    """A file of ordinary size, read in few calls. At each one, a thread queues with the others for the interpreter."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = os.fstat(descriptor).st_size
        content = os.read(descriptor, size) if size <= _WHOLE_BYTES else b""
    finally:
        os.close(descriptor)
    return io.BytesIO(content) if len(content) == size else path.open("rb")


def open_picture(path: Path, mode: str) -> Image.Image:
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


def fit_picture(picture: Image.Image, width: int, height: int, settings: Preprocess) -> Image.Image:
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
