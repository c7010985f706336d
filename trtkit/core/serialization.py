"""Typed values to and from JSON."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike, read_bytes

Typed = TypeVar("Typed")


def plain(value: Any) -> Any:
    """Convert dataclasses, paths and numpy numbers to strict JSON values. NaN and infinities become strings."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if not field.name.startswith("_"))
        return {name: plain(getattr(value, name)) for name in fields}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def to_json(value: Any) -> str:
    return json.dumps(plain(value), indent=2) + "\n"


def digest_of(value: Any) -> str:
    """Return the SHA-256 of a value's JSON."""
    return hashlib.sha256(to_json(value).encode()).hexdigest()


def read_json(path: PathLike) -> Any:
    try:
        # TensorRT writes raw control characters into strings.
        return json.loads(read_bytes(path), strict=False)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} nests its JSON too deeply to be read.") from error


def restore(kind: type[Typed], value: object) -> Typed:
    """Convert what `plain` gave back to its type. An absent field takes its default; a wrong type is a ValueError."""
    import msgspec

    return msgspec.convert(value, kind, strict=False)  # which reads "nan" and "inf" as numbers
