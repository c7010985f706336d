"""`--preprocess FILE.py[:NAME]`: the user's own preprocessing, from a file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trtkit.core.errors import InputError
from trtkit.core.names import suggest
from trtkit.core.scripts import run_script


@dataclass(frozen=True)
class TransformFile:
    """A callable that runs its file on first use. With no `name`, it is the file's `preprocess` or `transform`."""

    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> "TransformFile | None":
        match = re.fullmatch(r"(.+\.py)(?:\s*::?\s*(\w+))?", text.strip(), re.IGNORECASE | re.DOTALL)
        return match and cls(Path(match[1]), match[2])

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    def __call__(self, picture: Any) -> Any:
        return self._function(picture)

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        if not self.path.is_file():
            raise InputError(f"The preprocessing file {self.path} does not exist. Check --preprocess.")
        defined = run_script(self.path, "trtkit_preprocess", "The preprocessing file")
        found = {name: value for name, value in defined.items() if callable(value) and not name.startswith("_")}
        name = self.name or ("transform" if "transform" in found and "preprocess" not in found else "preprocess")
        if name not in found:
            raise InputError(
                f"{self.path} defines no callable '{name}'. Name one as FILE.py:NAME. {suggest(name, found)}"
            )
        function: Callable[[Any], Any] = found[name]
        return function


@dataclass(frozen=True)
class LostTransform:
    """A function in Python that an engine was built with, of which its record has only the `description`."""

    description: str

    def __str__(self) -> str:
        return self.description

    def __call__(self, picture: Any) -> Any:
        raise InputError(f"The preprocessing ({self}) is not at hand. Give it again.")


def describe_transform(transform: Callable[[Any], Any]) -> str:
    """Return a file as `--preprocess` takes it, and anything else by its name in Python."""
    if isinstance(transform, TransformFile | LostTransform):
        return str(transform)
    return f"{getattr(transform, '__name__', type(transform).__name__)}, in Python"
