"""Running the user's Python files, and noting which files their code reads."""

import functools
import importlib.util
import os
import runpy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

from trtkit.core import files
from trtkit.core.errors import TrtkitError

_thread = threading.local()
_neighbours: set[str] = set()  # the modules and packages that scripts have imported from their own folders


@contextmanager
def users_code(failure: str | None = None) -> Iterator[None]:
    """Count every file that Python opens for reading on this thread as an input, which no output may replace.

    With a `failure`, whatever the code raises becomes a TrtkitError that starts with those words.
    """
    _listen()
    before, _thread.watched = getattr(_thread, "watched", False), True
    try:
        yield
    except (Exception, SystemExit) as error:
        if failure is None:
            raise
        raise TrtkitError(f"{failure}: {type(error).__name__}: {error}") from error
    finally:
        _thread.watched = before


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_audit)


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not getattr(_thread, "watched", False):
        return
    path, _, flags = arguments
    if isinstance(path, int) or flags & os.O_WRONLY:
        return
    files.protect(name := os.fsdecode(path))
    with suppress(ValueError):  # an import opens only the compiled copy of a module, if there is one
        files.protect(importlib.util.source_from_cache(name))


@contextmanager
def beside(path: Path) -> Iterator[None]:
    """Let a file import its neighbours, as when Python runs it."""
    folder, before = path.resolve().parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        _neighbours.update(name for name in sys.modules.keys() - before if _is_in(folder, name))


def _is_in(folder: Path, module: str) -> bool:
    spec = None if "." in module else getattr(sys.modules[module], "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(Path(place).parent == folder for place in places or ())


def _forget_neighbours(folder: Path) -> None:
    """Unload the modules beside a script, since they may have changed, or be another script's of the same name."""
    for package in [name for name in _neighbours if (folder / f"{name}.py").is_file() or (folder / name).is_dir()]:
        _neighbours.remove(package)
        modules = {name: each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package}
        # A compiled extension cannot be loaded twice.
        if not any(isinstance(getattr(each, "__loader__", None), ExtensionFileLoader) for each in modules.values()):
            for name in modules:
                del sys.modules[name]


def run_script(path: Path, module: str, title: str) -> dict[str, Any]:
    """Run a file as `module`, and return the names that it defines. `title` says what the file is."""
    _forget_neighbours(path.resolve().parent)
    with beside(path), users_code(f"{title} {path} failed"):
        return runpy.run_path(str(path), run_name=module)
