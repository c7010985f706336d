"""A dump folder: what its files are called, which of them are ours, and reading it back."""

import logging
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.tensor_files.encoding import read_tensor, widen
from trtkit.data.tensor_files.summary import FILE_KEYS, FORMAT, INPUTS, SUMMARY, read_summary

log = logging.getLogger(__name__)

_TENSOR_FILE = re.compile(r"(\d{4,})_(.*?)(?:_to_float|_to_int8)?\.(npy|raw|str)")
_MAX_NAME = 120  # leaves room for the folder within the 260 characters of a path on Windows


def file_stem(index: int, name: str) -> str:
    """Return a tensor's file name, which the number makes unique. A long name keeps its end, which tells it apart."""
    return f"{index:04d}_{re.sub('[^A-Za-z0-9._-]', '_', name)[-_MAX_NAME:]}"


def older_dump(folder: Path) -> list[Path]:
    """Return the files of trtkit's last dump here, its summary last. Anything else that is like a dump is an error."""
    if not folder.exists():
        return []
    present = [name for name in _names(folder) if _TENSOR_FILE.fullmatch(name) or name == INPUTS]
    summary = read_summary(folder)
    ours = set()
    if summary and summary.get("format") == FORMAT:
        present.append(SUMMARY)
        ours = {entry.get("files", {}).get(key) for entry in summary["tensors"] for key in FILE_KEYS.values()}
        ours |= {SUMMARY, INPUTS if summary["metadata"].get("inputs") else None}
    if foreign := [name for name in present if name not in ours] or ([SUMMARY] if summary and not ours else []):
        raise InputError(
            f"{folder} holds {listing(foreign, 3)}, which no dump of trtkit's accounts for and which would be "
            "taken for part of this one. Move them, or choose another folder."
        )
    return [folder / name for name in present]


def _names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot use {folder} as a folder: {error.strerror}.") from error


def write_inputs(folder: Path, feed: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, and keeps some for itself.
    with files.atomic(folder / INPUTS) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in feed.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, widen(array))


def _read_inputs(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, TypeError, *files.DAMAGED_ARRAY) as error:
        raise InputError(f"Cannot read the dump's inputs, {path}: {error}. Dump the tensors again.") from error


def numbered(name: str, counts: Counter[str]) -> str:
    """Return a name that is not taken. One that repeats inside a loop becomes `name#2`, `name#3` and so on."""
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}#{counts[name]}"


class DumpFolder(Mapping[str, Array]):
    """The tensors of trtkit's or trtexec's dump, each read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        summary = read_summary(folder)
        self.metadata: dict[str, Any] = summary["metadata"] if summary else {}
        self.inputs = _read_inputs(folder / INPUTS) if self.metadata.get("inputs") else None
        self._exact_names = summary is not None
        self._readers: dict[str, Callable[[], Array]] = {}
        counts: Counter[str] = Counter()
        for name, reader in _listed(folder, summary["tensors"]) if summary else _found(folder):
            self._readers[numbered(name, counts)] = reader
        if not self._readers:
            raise InputError(
                f"{folder} holds no tensors to compare. Dump them with `trtkit dump-tensors --format npy`."
            )
        if self.metadata.get("complete") is False:
            log.warning("The dump in %s is incomplete: it was stopped early.", folder)

    def recognize(self, known: Iterable[str]) -> None:
        """Restore the names that are clear, where there is no summary and file names have lost their punctuation."""
        if self._exact_names:
            return
        matches: dict[str, set[str]] = {}
        for name in known:
            matches.setdefault(_plain(name), set()).add(name)
        renamed = {}
        for name, reader in self._readers.items():
            found = matches.get(_plain(name), {name})
            if len(found) > 1:
                log.warning("The file for '%s' could be any of %s, and is left out.", name, listing(sorted(found)))
            else:
                renamed[next(iter(found))] = reader
        self._readers = renamed

    def __getitem__(self, name: str) -> Array:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _plain(name: str) -> str:
    return re.sub(rb"[^A-Za-z0-9]", b"_", name.encode(errors="replace")).decode()


def _listed(folder: Path, entries: Iterable[dict[str, Any]]) -> Iterator[tuple[str, Callable[[], Array]]]:
    for entry in entries:
        for kind, key in FILE_KEYS.items():
            if written := entry.get("files", {}).get(key):
                path = folder / Path(written).name
                yield entry["name"], partial(read_tensor, path, kind, str(entry.get("type")), entry.get("shape", ()))
                break


def _found(folder: Path) -> Iterator[tuple[str, Callable[[], Array]]]:
    matches = [match for match in map(_TENSOR_FILE.fullmatch, _names(folder)) if match and match[3] == "npy"]
    for match in sorted(matches, key=lambda match: int(match[1])):
        yield match[2], partial(read_tensor, folder / match[0], "npy")
