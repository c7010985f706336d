"""TensorRT's calibration cache: a header, then a line of `name: scale` for each tensor, in big-endian float32 hex."""

import logging
import math
import re
import struct
from dataclasses import dataclass

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing

log = logging.getLogger(__name__)

_HEADER = re.compile(r"TRT-[0-9A-Za-z.]+-[A-Za-z0-9]+")
_REMEDY = "Delete it and calibrate again, with --images, --data or --text."


@dataclass(frozen=True)
class TextCache:
    """A cache in TensorRT's text format.

    `header` is like `TRT-8601-EntropyCalibration2`. A range is 127 times the scale, and may be 0.
    """

    header: str
    ranges: dict[str, float]


def read(path: PathLike) -> TextCache:
    return parse(files.read_text(path), str(path))


def parse(text: str, origin: str) -> TextCache:
    """Read a cache from its text. `origin` is what errors call the text."""
    numbered = enumerate(re.split("\r\n|\r|\n", text.removeprefix("\ufeff").rstrip("\0")), 1)
    lines = [(number, line.strip()) for number, line in numbered if line.strip()]
    if not lines:
        raise InputError(f"The calibration cache {origin} is empty. {_REMEDY}")
    (number, header), *entries = lines
    if not _HEADER.fullmatch(header):
        if re.fullmatch(r"[^:]*(:[0-9]+)? [-+]?[0-9.]+([eE][-+]?[0-9]+)?", header):
            raise InputError(
                f"{origin}, line {number}: this looks like onnxruntime's table of decimal ranges, not a TensorRT "
                "calibration cache. Give another path, and calibrate with --images, --data or --text."
            )
        raise InputError(
            f"{origin}, line {number}: a calibration cache starts like TRT-8601-EntropyCalibration2, "
            f"not {header[:60]!r}. Check the path."
        )
    if not entries:
        raise InputError(f"The calibration cache {origin} has a header and no tensors. {_REMEDY}")
    ranges: dict[str, float] = {}
    for number, line in entries:
        try:
            name, limit = _entry(line)
            if ranges.setdefault(name, limit) != limit:
                raise ValueError(f"'{name}' has a second, different scale")
        except ValueError as error:
            raise InputError(f"{origin}, line {number}: {error}. {_REMEDY}") from None
    # A tensor that holds an additive mask has an infinite range, and the rest of such a cache is sound.
    if unbounded := [name for name, limit in ranges.items() if limit == math.inf]:
        log.warning("%s has an infinite range for %s, which is ignored.", origin, listing(unbounded))
    return TextCache(header, {name: limit for name, limit in ranges.items() if limit < math.inf})


def _entry(line: str) -> tuple[str, float]:
    name, _, digits = (part.strip() for part in line.rpartition(":"))
    if not name or not digits:
        raise ValueError(f"expected 'name: hex scale', not {line[:80]!r}; the file may be cut short")
    if not re.fullmatch("[0-9a-fA-F]{1,8}", digits):
        raise ValueError(f"the scale of '{name}' should be 8 hex digits, not {digits[:40]!r}")
    # TensorRT drops leading zeros, but the only scale with any that is not a truncation is zero itself.
    if len(digits) < 8 and int(digits, 16):
        raise ValueError(f"the scale of '{name}' has {len(digits)} of 8 hex digits; the file may be cut short")
    (scale,) = struct.unpack(">f", bytes.fromhex(digits.zfill(8)))
    if not scale >= 0:
        raise ValueError(f"the scale of '{name}' is {scale:g}, where a positive number is needed")
    return name, 127 * scale


def render(cache: TextCache) -> str:
    lines = [cache.header]
    for name, limit in cache.ranges.items():
        if not name or name != name.strip() or re.search("[\r\n]", name):
            raise InputError(f"A calibration cache cannot hold the tensor name {name!r}. Rename the tensor.")
        if not 0 <= limit / 127 <= 3.4028234663852886e38:
            raise InputError(f"A calibration cache cannot hold the range {limit:g} of '{name}'.")
        lines.append(f"{name}: {struct.pack('>f', limit / 127).hex()}")
    return "\n".join(lines) + "\n"
