"""Running the user's Python files."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtkit.core.errors import TrtkitError


@contextmanager
def beside(path: Path) -> Iterator[None]:
    """Let a file import its neighbours, as when Python runs it."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


def run_script(path: Path, module: str, title: str) -> dict[str, Any]:
    """The names that a file defines when it runs as `module`. `title` says what the file is."""
    try:
        with beside(path):
            return runpy.run_path(str(path), run_name=module)
    except (Exception, SystemExit) as error:
        raise TrtkitError(f"{title} {path} failed: {type(error).__name__}: {error}") from error
