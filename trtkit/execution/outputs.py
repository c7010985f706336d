"""Refusing an output that would replace any file that a command reads, also one that the user never named."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.record import companion_path, read_record, record_path
from trtkit.core.serialization import read_json
from trtkit.data.finding import ARRAY_SUFFIXES, IMAGE_SUFFIXES, find_arrays, find_files, find_pictures
from trtkit.spec.build import built_with
from trtkit.spec.data import DataFiles, ImageFolder, TextFile, tokenizer_file

# What is read from a folder of labels or from a dump. A report that is kept beside those may be written again.
_READ_FROM_FOLDERS = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES, ".raw", ".str", ".txt")
SUMMARY = "tensor_summary.json"


def require_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[object]) -> None:
    """Fail before the work on an output that cannot be written, or that would replace an input or another output.

    `inputs` holds paths, sources of data and options. Each stands for all the files that it leads to.
    """
    paths = list(filter(None, outputs))
    require_inputs_kept(paths, inputs)
    files.require_outputs(paths, ())


def require_inputs_kept(outputs: Iterable[PathLike | None], inputs: Iterable[object]) -> None:
    """Fail on an output that would replace an input or another output, whether or not it can be written."""
    paths = list(filter(None, outputs))
    named = {item for each in inputs for item in _named_in(each, text_is_path=isinstance(each, str))}
    # An engine's record counts even if it has none: a file of that name would be taken for it.
    records = [record_path(path) for path, _ in named if paths and _may_be_engine(path)]
    files.require_distinct(paths, [*(path for path, _ in named), *records])
    if existing := [path for path in paths if os.path.isfile(path)]:  # noqa: PTH113
        files.require_distinct(existing, (file for path, kind in named for file in _behind(path, kind)))


def _may_be_engine(path: Path) -> bool:
    with suppress(InputError, OSError):
        return path.is_file() and sniff.kind(path) in ("engine", "unknown")
    return False


def _named_in(value: object, text_is_path: bool) -> Iterator[tuple[Path, type]]:
    """Yield each path in a value with its kind. Options are searched whole: a field's type says if text is a path."""
    if isinstance(value, ImageFolder):
        yield from ((Path(folder or ""), ImageFolder) for folder in value.folders.values())
    elif isinstance(value, DataFiles):
        yield Path(value.path or ""), type(value)
    elif isinstance(value, TextFile) and (tokenizer := tokenizer_file(value.tokenizer)):
        yield tokenizer, Path
    if isinstance(value, os.PathLike) or (isinstance(value, str) and text_is_path):
        yield Path(re.sub(r"(?<=\.py)\s*::?\s*\w+\s*$", "", os.fspath(value))), Path  # as in FILE.py:FUNCTION
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _named_in(item, text_is_path)
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("trtkit."):
        for field in dataclasses.fields(value):
            if not (field.name == "path" and isinstance(value, ImageFolder | DataFiles)):
                yield from _named_in(getattr(value, field.name), "Path" in str(field.type))


def _behind(path: Path, kind: type) -> Iterator[PathLike]:
    """Yield the other files that are read with an input. A bad input is left for its reader to explain."""
    with suppress(InputError, OSError):
        if kind is ImageFolder:
            yield from find_pictures(path)
        elif kind is DataFiles:
            yield from find_arrays(path)
        elif path.is_dir() or path.name == SUMMARY:
            folder = path if path.is_dir() else path.parent
            yield folder / SUMMARY
            yield from _dumped_model(folder / SUMMARY)
            yield from find_files(folder, _READ_FROM_FOLDERS)
        elif path.is_file():
            yield from _behind_file(path)


def _behind_file(path: Path) -> Iterator[PathLike]:
    kind = sniff.kind(path)
    if kind in ("onnx", "caffe"):
        from trtkit.graph.load import model_files  # slow to import

        yield from model_files(path)
    elif kind == "cache":
        yield companion_path(path)
    elif record := read_record(path):
        yield from (record_path(path), record.model, built_with(record).weights or record.model, *record.plugins)
        yield from (Path(record.model).parent / name for name in record.model_files)


def _dumped_model(summary: Path) -> Iterator[PathLike]:
    with suppress(InputError, LookupError, TypeError, AttributeError):
        metadata = read_json(summary)["metadata"]
        for path in map(Path, filter(None, (metadata.get("weights"), metadata.get("model")))):
            yield from (path, *_behind_file(path))
