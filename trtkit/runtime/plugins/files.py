"""Running the Python files that `--plugin` names."""

import functools
import hashlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.files import PathLike
from trtkit.core.scripts import users_code
from trtkit.runtime.plugins.base import Plugin, fields_of


def existing(path: PathLike) -> Path:
    """Return the resolved path of a plugin file, and fail if there is none."""
    if not Path(path).is_file():
        raise InputError(f"The plugin file {path} does not exist. Check --plugin.")
    return Path(path).resolve()


def plugins_in(path: PathLike) -> list[type[Plugin]]:
    """Return the plugins that a file defines or imports. It runs once in a process."""
    return _run(existing(path))


@functools.cache
def _run(path: Path) -> list[type[Plugin]]:
    name = f"trtkit_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"The plugin file {path} must end in .py.")
    # Dataclasses and type hints look their module up by name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with users_code():
            spec.loader.exec_module(module)
    except TrtkitError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"The plugin file {path} failed with {error!r}. Run it with python to see where.") from error
    classes: list[Any] = [
        item for item in vars(module).values() if inspect.isclass(item) and Plugin in item.__mro__[1:]
    ]
    for kind in classes:
        # An abstract class is fine as a base of others.
        if inspect.isabstract(kind) and not kind.__subclasses__():
            raise InputError(f"The plugin {kind.__name__} in {path} lacks {' and '.join(kind.__abstractmethods__)}.")
        fields_of(kind)
    return [kind for kind in dict.fromkeys(classes) if not inspect.isabstract(kind)]
