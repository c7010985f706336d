"""The values of `--freeze` and `--feed`: a number, numbers, or a `.npy` file. Nothing here needs numpy."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.names import split_name
from trtkit.core.serialization import digest_of

Values = Mapping[str, Any]
"""By input: a number, numbers in a sequence or an array, or the path of a `.npy` file."""

_WORDS = {"true": True, "false": False}


def parse_values(texts: Sequence[str], option: str) -> dict[str, Any]:
    """Parse texts of `NAME:VALUE` into values by input."""
    values: dict[str, Any] = {}
    for text in texts:
        name, value = (part.strip().strip("'\"") for part in split_name(text))
        if not name or not value:
            raise InputError(f"{option} '{text}' should look like NAME:0.25, NAME:640,640 or NAME:FILE.npy.")
        if name in values:
            raise InputError(f"{option} is given twice for '{name}'. Keep one.")
        values[name] = value
    return tidy_values(values, option)


def tidy_values(values: Values, option: str) -> dict[str, Any]:
    """Normalize values to numbers in nested tuples, or paths, so that they can be compared and stored as JSON."""
    if not isinstance(values, Mapping):
        raise InputError(f"{option} needs a value for each input's name, as in {{'ratio': 0.25}}, not {values!r}.")
    return {str(name): _tidy(value, f"{option} for '{name}'") for name, value in values.items()}


def _tidy(value: Any, subject: str) -> Any:
    if isinstance(value, str | os.PathLike) and os.fspath(value).lower().endswith(".npy"):
        return Path(value)
    if isinstance(value, str):
        numbers = tuple(_number(part, value, subject) for part in re.split(r"\s*,\s*|\s+", value.strip("()[] ")))
        return numbers if len(numbers) > 1 else numbers[0]
    return _numbers(value, subject)


def _numbers(value: Any, subject: str) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return tuple(_numbers(item, subject) for item in value)
    if not isinstance(value, int | float) or value != value:
        raise InputError(f"{subject} needs a number, numbers or a .npy file, not {value!r}.")
    return value


def _number(part: str, text: str, subject: str) -> Any:
    if part.lower() in _WORDS:
        return _WORDS[part.lower()]
    try:
        number = int(part) if part.lstrip("+-").isdigit() else float(part)
    except ValueError:
        raise InputError(f"{subject} needs a number, numbers with commas or a .npy file, not '{text}'.") from None
    return _numbers(number, subject)


def with_absolute_paths(values: Values) -> dict[str, Any]:
    return {name: value.resolve() if isinstance(value, Path) else value for name, value in values.items()}


def values_key(values: Values) -> str | None:
    """Return a hash, in which a file counts by its content, or None if there are no values."""
    identity = [[name, files.digest(each) if isinstance(each, Path) else each] for name, each in sorted(values.items())]
    return digest_of(identity) if values else None
