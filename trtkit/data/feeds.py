"""Reads users' feeds, `{name: array}`, from files, scripts and iterables."""

import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, TrtkitError
from trtkit.data.samples import is_float
from trtkit.data.sources import ARRAY_SUFFIXES, find_files
from trtkit.data.storage import DiskArray, Spool, open_arrays
from trtkit.data.tensor_files.polygraphy_json import read_inputs

DiskFeed = DiskArray | Mapping[str, DiskArray]
MAX_FEEDS = 200_000


def from_path(path: Path, spool: Spool) -> Iterator[tuple[str, DiskFeed]]:
    """Each feed with its label."""
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix == ".py":
        yield from _from_script(path, spool)
    elif suffix == ".json":
        yield from from_iterable(read_inputs(path), path.name, spool)
    else:
        for file in find_files(path, ARRAY_SUFFIXES):
            yield file.name if file == path else file.relative_to(path).as_posix(), open_arrays(file, spool)


def from_iterable(items: Iterable[Any], origin: str, spool: Spool) -> Iterator[tuple[str, DiskFeed]]:
    iterator = None
    for number in count():
        label = f"{origin} item {number}"
        try:
            iterator = iter(items) if iterator is None else iterator
            item = next(iterator)
        except StopIteration:
            return
        except (Exception, SystemExit) as error:
            raise TrtkitError(f"The data source failed at {label}: {type(error).__name__}: {error}") from error
        if number == MAX_FEEDS:
            raise InputError(f"{origin} has over {MAX_FEEDS:,} items. If it never ends, cut it with itertools.islice.")
        if isinstance(item, Mapping):
            yield (
                label,
                {str(name): spool.keep(_numbers(value, f"'{name}' in {label}")) for name, value in item.items()},
            )
        else:
            yield label, spool.keep(_numbers(item, label))


def _numbers(value: Any, label: str) -> Array:
    try:
        # torch refuses to convert a tensor that is on a GPU or has gradients.
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or not (array.dtype.kind in "biu" or is_float(array.dtype)):
        found = f"one of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise InputError(f"Expected an array of numbers for {label}, not {found}. Yield {{input name: array}}.")
    return array


def _from_script(path: Path, spool: Spool) -> Iterator[tuple[str, DiskFeed]]:
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as when Python runs it, so that it can import its neighbours
    try:
        try:
            load_data = runpy.run_path(str(path), run_name="trtkit_data").get("load_data")
            items = load_data() if callable(load_data) else None
        except (Exception, SystemExit) as error:
            raise TrtkitError(f"The data script {path} failed: {type(error).__name__}: {error}") from error
        if items is None:
            raise InputError(f"{path} needs a function load_data() that yields {{input name: array}}.")
        yield from from_iterable([items] if isinstance(items, Mapping | np.ndarray) else items, path.name, spool)
    finally:
        if folder in sys.path:
            sys.path.remove(folder)
