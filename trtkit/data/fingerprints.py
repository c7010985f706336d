"""Hashes that tell whether a source still gives the same samples. Nothing here needs numpy or Pillow."""

import os
from collections.abc import Sequence
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.serialization import digest_of, plain
from trtkit.core.values import values_key
from trtkit.data.finding import find_arrays, find_pictures
from trtkit.data.text.reading import read_texts
from trtkit.spec.data import (
    Data,
    DataFiles,
    FoundImages,
    ImageFolder,
    Preprocess,
    RandomData,
    SyntheticData,
    TextFile,
    kind_of,
    resolve,
    tokenizer_file,
)

HASHED_BYTES = 128 << 20  # more data than this is known by size and time, which is instant


def fingerprint(data: Data) -> str | None:
    """Return a hash of the settings and the data, or None for the user's own code, which may yield anything."""
    data = SyntheticData() if data is None else data
    if isinstance(data, RandomData):
        identity: list[object] = [sorted((name, *map(float, bounds)) for name, bounds in data.ranges.items())]
        if not isinstance(data, SyntheticData):
            identity += [] if data.ranges else ["for timing"]
        elif data.tokenizer or data.preprocess != Preprocess():
            tokenizer = tokenizer_file(data.tokenizer)
            identity += [plain(data.preprocess), files.digest(tokenizer) if tokenizer else str(data.tokenizer)]
    elif isinstance(data, ImageFolder) and isinstance(data.preprocess, Preprocess):
        identity = [_identify_settings(data.preprocess), *(_identify_pictures(*each) for each in data.folders.items())]
        identity += map(_identify_settings, data.others if isinstance(data, FoundImages) else ())
    elif isinstance(data, TextFile):
        tokenizer = tokenizer_file(data.tokenizer)
        identity = [files.digest(data.path), files.digest(tokenizer) if tokenizer else str(data.tokenizer)]
        # trtkit 0.2 took such words for a pair's second text, so what it made of the same file is stale.
        identity += ["without its labels"] if read_texts(Path(data.path)).leaves_words else []
    elif isinstance(data, DataFiles) and Path(data.path).suffix.lower() != ".py":
        identity = [_identify(find_arrays(data.path))]
    else:
        return None
    identity += [values_key(data.feed)] if data.feed else []
    kind = "RandomData" if isinstance(data, RandomData) else kind_of(data)
    return digest_of([kind, data.samples, data.seed, identity])


def _identify_settings(settings: Preprocess) -> dict[str, object]:
    """Return the settings in force. Those of the crop count only if set, which keeps the hashes of trtkit 0.2."""
    values = plain(resolve(settings))
    return {name: value for name, value in values.items() if not name.startswith("crop_") or value is not None}


def _identify_pictures(name: str, folder: PathLike) -> list[object]:
    """Identify a folder's pictures. Those for a named input may be paired with others, so their names count too."""
    paths = find_pictures(folder)
    return [name, [os.path.relpath(path, folder) for path in paths], _identify(paths)] if name else _identify(paths)


def _identify(paths: Sequence[Path]) -> list[object]:
    try:
        stats = [path.stat() for path in paths]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if sum(stat.st_size for stat in stats) <= HASHED_BYTES:
        # Content survives a fresh checkout or a copy, which times do not.
        return [files.digest(path) for path in paths]
    return [(path.name, stat.st_size, stat.st_mtime_ns) for path, stat in zip(paths, stats, strict=True)]
