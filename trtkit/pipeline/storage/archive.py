"""The NumPy archive that holds a recipe. Its `about` entry is JSON, and the others are the recipe's arrays.

Reading `about` imports nothing slow, since an engine that is up to date needs no more of its tuned plan.
"""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from trtkit.core import files
from trtkit.core.arrays import Arrays
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.reasons import InFloat
from trtkit.core.serialization import plain, restore, to_json

About = TypeVar("About")


@dataclass(frozen=True)
class StoredRecipe:
    """A `Recipe` for the user's own layers, with formats by name.

    `entries` says where the archive has each array, by the recipe's field and then by the tensor or the layer.
    """

    method: str
    ranges: dict[str, float]
    quantized: dict[str, str]
    float_nodes: dict[str, InFloat]
    entries: dict[str, dict[str, str]]
    half: str | None = None
    fp32_nodes: dict[str, str] = field(default_factory=dict)


def migrated_recipe(old: Mapping[str, Any], entries: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    """Return a recipe of trtkit 0.1 or 0.2 as the JSON of a `StoredRecipe`."""
    reasons = {name: plain(InFloat.migrated(sentence)) for name, sentence in old["float_nodes"].items()}
    return {"quantized": old.get("formats", {}), **old, "float_nodes": reasons, "entries": entries}


def numbered(prefix: str, names: Iterable[str]) -> dict[str, str]:
    """Return an entry of the archive for each name."""
    return {name: f"{prefix}{index}" for index, name in enumerate(names)}


@dataclass(frozen=True)
class Archive(Generic[About]):
    """One kind of archive, whose JSON is an `about`. `migrate` brings that of an earlier version up to date.

    `if_later` and `if_damaged` follow the file's name in an error.
    """

    format: str
    version: int
    about: type[About]
    migrate: Callable[[dict[str, Any]], dict[str, Any]]
    if_later: str
    if_damaged: str

    def pack(self, about: About, arrays: Arrays) -> bytes:
        text = to_json({"format": self.format, "version": self.version, **plain(about)})
        entries: dict[str, Any] = {"about": np.frombuffer(text.encode(), np.uint8), **arrays}
        np.savez(file := io.BytesIO(), **entries)
        return file.getvalue()

    @contextmanager
    def open(self, path: PathLike) -> Iterator[tuple[About, Arrays]]:
        """Yield the JSON and the arrays, which are read on demand. What the caller finds missing counts as damage."""
        try:
            with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:  # noqa: PTH123
                stored = json.loads(arrays["about"].tobytes())
                if stored["format"] != self.format:
                    raise ValueError(stored["format"])
                if stored["version"] > self.version:
                    raise InputError(f"{path} is from a later trtkit. Upgrade trtkit, or {self.if_later}.")
                yield restore(self.about, self.migrate(stored) if stored["version"] < self.version else stored), arrays
        except (OSError, KeyError, TypeError, AttributeError, *files.DAMAGED_ARRAY) as error:
            raise InputError(f"{path} {self.if_damaged}.") from error
