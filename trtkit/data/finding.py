"""Finding the files of samples, in a folder or in a list."""

import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.data.tables import Table

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".heic", ".heif", ".hif", ".avif", ".webp", ".bmp", ".tif",
    ".tiff", ".gif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
ARRAY_SUFFIXES = (".npy", ".npz")
RAW_SUFFIXES = (".bin", ".raw", ".dat")
_UNREAD_PICTURES = (
    ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".raw", ".jxl", ".j2k", ".exr", ".hdr", ".pfm",
    ".tga", ".psd", ".svg", ".dcm", ".heics", ".avifs", ".apng",
)  # fmt: skip
_LABELS = (".txt", ".json", ".xml", ".csv", ".yaml", *ARRAY_SUFFIXES)  # too many to look into
_LISTS = (".txt", ".lst", ".list", ".csv", ".tsv")
# A cell of a table that holds a picture's path, which may be followed by its class or boxes.
_LISTED = re.compile(rf"""[^,;|\t"']*?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})(?![^\s,;|"'])""", re.IGNORECASE)


def find_files(path: PathLike, suffixes: Collection[str]) -> list[Path]:
    """Return the files of those types under a folder, in the same order everywhere. A file stands for itself."""
    if Path(path).is_file():
        return [Path(path)]
    found = [file for file in _walk(path) if file.suffix.lower() in suffixes]
    if not found:
        held = listing(sorted({file.suffix.lower() or "no suffix" for file in _walk(path)}))
        raise InputError(
            f"{path} holds no files of a type that can be used here: {', '.join(suffixes)}."
            + (f" It has only {held}." if held else "")
        )
    return found


def _walk(path: PathLike) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    seen = {os.path.realpath(path)}
    for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
        # Hidden entries are tools' droppings, such as `._a.jpg`. A link may lead back to where we have been.
        visible = [name for name in sorted(subfolders) if not name.startswith(".") and name != "__MACOSX"]
        fresh = {os.path.realpath(Path(folder, name)): name for name in visible}
        subfolders[:] = [name for target, name in fresh.items() if target not in seen]
        seen.update(fresh)
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def find_arrays(path: PathLike) -> list[Path]:
    """Return NumPy's files under a folder or, if it has none, those of bare values. A file stands for itself."""
    if Path(path).is_dir():
        suffixes = {file.suffix.lower() for file in _walk(path)}
        if suffixes.isdisjoint(ARRAY_SUFFIXES) and not suffixes.isdisjoint(RAW_SUFFIXES):
            return find_files(path, RAW_SUFFIXES)
        if suffixes.isdisjoint(ARRAY_SUFFIXES) and not suffixes.isdisjoint(IMAGE_SUFFIXES):
            raise InputError(f"{path} holds pictures, not arrays. Pass it to --images.")
    return find_files(path, ARRAY_SUFFIXES)


def find_pictures(path: PathLike) -> list[Path]:
    """Return the pictures under a folder, those that a text file lists, or one picture."""
    path = Path(path)
    if not path.is_file() or path.suffix.lower() in IMAGE_SUFFIXES:
        return find_files(path, IMAGE_SUFFIXES)
    kind = sniff.kind(path)
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        raise InputError(f"{path} describes a data set. Give the pictures' folder, and --labels this file.")
    if path.suffix.lower() in _LISTS or kind == "text":
        return _read_list(path)
    if kind in ("numpy", "zip", "archive", "lfs", "empty"):
        raise InputError(sniff.explain(path))
    if kind not in ("image", "unknown") or path.suffix.lower() in (".mp4", ".mov", ".avi", ".mkv", ".webm", ".tar"):
        raise InputError(f"{path} is not a picture. Give a folder of them, or a text file that lists them.")
    return [path]


def _read_list(path: Path) -> list[Path]:
    """Read a path from each line, except a header above the first path and lines that start with #."""
    found: list[Path] = []
    for number, line in Table(path, comment="#").lines.items():
        if not line.strip(',;|\t"'):
            continue
        match = _LISTED.search(line)
        name = match[0].strip() if match else line
        # The path itself may hold a comma or a quote.
        spellings = (line, line[: match.end() if match else None].lstrip("\"'"), name)
        # Ultralytics' lists start from their own folder, and Darknet's from the working directory.
        paths = [each for text in spellings for each in (text, text.replace("\\", "/"))]
        # macOS stores accents apart from their letters.
        paths += [unicodedata.normalize(form, each) for form in ("NFC", "NFD") for each in paths if not each.isascii()]
        places = (folder / each for folder in (path.parent, Path()) for each in paths)
        if picture := next(filter(os.path.isfile, places), None):
            found.append(picture)
        elif match or found:
            raise InputError(
                f"{path}, line {number}: there is no picture '{name[:200]}', from the list's folder or from this "
                "one. Start each line with a picture's path."
            )
    if not found:
        raise InputError(f"{path} lists no pictures. Start each line with a picture's path, or give their folder.")
    return found


def warn_of_unread_pictures(folder: Path) -> None:
    """Count and name the pictures that `find_pictures` leaves out."""
    unread = [file.relative_to(folder).as_posix() for file in _walk(folder) if _is_unread_picture(file)]
    if unread:
        log.warning(
            "%s left out of %s, for a type or a suffix that trtkit does not read: %s. Save as .jpg or .png.",
            "1 picture is" if len(unread) == 1 else f"{len(unread)} pictures are",
            folder,
            listing(unread),
        )


def _is_unread_picture(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix not in (*IMAGE_SUFFIXES, *_LABELS, *_UNREAD_PICTURES) and file.is_file():
        with suppress(InputError):
            return sniff.is_picture(files.read_bytes(file, 16))
    return suffix in _UNREAD_PICTURES
