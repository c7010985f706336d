"""What the bytes of an engine file tell without TensorRT."""

import json
from dataclasses import dataclass
from typing import Any

from trtkit.core.errors import InputError
from trtkit.core.sniff import PLANS

MAX_PREFIX = 16 << 20  # bytes of metadata, far more than class names and export settings take
MAX_NESTING = 32  # far inside Python's recursion limit, so that the metadata can be printed again


@dataclass(frozen=True)
class Header:
    """What an engine's first bytes suggest. Its layout is undocumented, so these are hints, and None when unknown."""

    backend: str | None
    version: str | None
    metadata: dict[str, Any] | None


def split_header(content: bytes, origin: str) -> tuple[Header, bytes]:
    """Split a file into header and engine. The length and JSON that Ultralytics puts in front become `metadata`."""
    metadata = None
    if content[:4] not in PLANS and content[4:5] == b"{":
        length = int.from_bytes(content[:4], "little")
        if length > min(MAX_PREFIX, len(content) - 4):
            raise InputError(f"{origin} claims {length:,} bytes of metadata, which cannot be. Export it again.")
        try:
            metadata = json.loads(content[4 : 4 + length])
        except (ValueError, RecursionError) as error:
            raise InputError(f"The metadata at the start of {origin} is not JSON. Export it again.") from error
        if _nests_deeper(metadata, MAX_NESTING):
            raise InputError(f"The metadata at the start of {origin} nests over {MAX_NESTING} deep. Export it again.")
        content = content[4 + length :]
    backend = PLANS.get(content[:4])
    versioned = content[:4] in (b"ftrt", b"vtrt") and len(content) >= 28
    return Header(backend, ".".join(map(str, content[24:28])) if versioned else None, metadata), content


def _nests_deeper(value: object, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(not levels or _nests_deeper(item, levels - 1) for item in items)
