"""Reading users' files with clear errors, and writing ours atomically."""

import hashlib
import math
import os
import secrets
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO

from trtkit.core.errors import InputError, TrtkitError

PathLike = str | os.PathLike[str]
# What numpy and zipfile raise for a damaged array.
DAMAGED_ARRAY = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read_bytes(path: PathLike, limit: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: PathLike) -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with any BOM removed and newlines made `\\n`."""
    from charset_normalizer import from_bytes

    # A guess at a legacy code page would silently change tensor names, so only Unicode is taken, however odd it looks.
    text = from_bytes(read_bytes(path), cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if text is None:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def digest(path: PathLike) -> str:
    """SHA-256 of a file."""
    total = hashlib.sha256()
    try:
        with Path(path).open("rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return total.hexdigest()


def digest_all(paths: Iterable[PathLike]) -> str:
    return hashlib.sha256("".join(map(digest, paths)).encode()).hexdigest()


def require_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Fail before the work if an output would replace an input or another output, or cannot be written."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for output in filter(None, outputs):
        path = os.path.realpath(output)
        if path in taken:
            raise InputError(f"{output} is already an input or an output of this command. Choose another path.")
        taken.add(path)
        try:
            obstacle = _obstacle(Path(output).absolute())
        except OSError as error:
            obstacle = error.strerror
        if obstacle:
            raise InputError(f"Cannot write {output}: {obstacle}. Choose another path.")


def _obstacle(path: Path) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        # Writing replaces what is there, which must never happen to a pipe or a device.
        if not stat.S_ISREG(path.stat().st_mode):
            return "it is a folder" if path.is_dir() else "it is not a regular file"
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir():
        return f"{folder} is a file"
    return None if os.access(folder, os.W_OK) else f"{folder} is read-only"


@contextmanager
def atomic(path: PathLike, before_move: Callable[[], None] = lambda: None) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the block ends, and vanishes if the block fails."""
    path = Path(path)
    scratch = path.parent / f".trtkit-{secrets.token_hex(8)}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            before_move()
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise TrtkitError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def locked(path: PathLike) -> Iterator[None]:
    """Take turns with this user's other processes, so that files written as a pair stay a pair."""
    from filelock import FileLock

    # The lock lives apart from the user's files, since it is never safe to delete.
    home = os.path.expanduser("~")  # noqa: PTH111  (Path.home raises for a user who has none)
    name = hashlib.sha256(os.fsencode(home) + os.fsencode(Path(path).resolve())).hexdigest()[:24]
    lock = FileLock(Path(tempfile.gettempdir()) / f"trtkit-{name}.lock")
    try:
        lock.acquire()
    except OSError as error:
        raise TrtkitError(f"Cannot lock {lock.lock_file}: {error.strerror}. Set TMPDIR to another folder.") from error
    try:
        yield
    finally:
        lock.release()


def write(path: PathLike, content: bytes | str) -> None:
    with atomic(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_pair(first: PathLike, content: bytes, second: PathLike, second_content: bytes) -> None:
    """Both files are on disk before either is moved into place, so a full disk leaves the old pair. `first` leads."""
    with atomic(second, before_move=lambda: write(first, content)) as file:
        file.write(second_content)
