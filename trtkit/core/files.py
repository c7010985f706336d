"""Reading users' files with clear errors, and writing ours atomically."""

import hashlib
import math
import os
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from tokenize import TokenError
from typing import IO

from trtkit.core import scratch
from trtkit.core.errors import InputError, TrtkitError

PathLike = str | os.PathLike[str]
# What numpy and zipfile raise for a damaged array.
DAMAGED_ARRAY = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)
_protected: set[Hashable] = set()
_commands: list[None] = []  # one for each `protecting` block that is open


@contextmanager
def reading(path: PathLike) -> Iterator[BufferedReader]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_bytes(path: PathLike, limit: int = -1) -> bytes:
    with reading(path) as file:
        return file.read(limit)


def read_text(path: PathLike) -> str:
    """Read UTF-8, or the UTF-16 that PowerShell's `>` writes, with any BOM removed and newlines made `\\n`."""
    from charset_normalizer import from_bytes

    # A guess at a legacy code page would silently change tensor names, so only Unicode is taken, however odd it looks.
    text = from_bytes(read_bytes(path), cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if text is None:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def digest(path: PathLike) -> str:
    """Return the SHA-256 of a file."""
    total = hashlib.sha256()
    with reading(path) as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def digest_all(paths: Iterable[PathLike]) -> str:
    """Return one SHA-256 for the contents of several files, in their order."""
    return hashlib.sha256("".join(map(digest, paths)).encode()).hexdigest()


def sidecar(path: PathLike, suffix: str) -> Path:
    """Return the file that goes with `path`. A link's lies beside its target, unless the link has its own."""
    own = Path(f"{path}{suffix}")
    follow = os.path.islink(path) and not os.path.lexists(own)  # noqa: PTH114
    return Path(os.path.realpath(path) + suffix) if follow else own


def _identity(path: PathLike) -> Hashable:
    """Return a key that is the same for every name of a file, also where letter case does not count."""
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        if status.st_ino:
            return status.st_dev, status.st_ino, status.st_mtime_ns
    return os.path.realpath(path)


def protect(path: PathLike) -> None:
    """Count a file as an input of the running command, though none of its options names it."""
    if os.path.isfile(path):  # noqa: PTH113
        _protected.add(_identity(path))


@contextmanager
def protecting() -> Iterator[None]:
    """Surround a command, so that the files which an earlier one protected may be written again."""
    if not _commands:
        _protected.clear()
    _commands.append(None)
    try:
        yield
    finally:
        _commands.pop()
        if not _commands:
            _protected.clear()


def require_distinct(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Fail if an output would replace an input or another output."""
    taken = {_identity(path) for path in inputs if path}
    for output in filter(None, outputs):
        if (identity := _identity(output)) in taken or identity in _protected:
            raise InputError(f"{output} is already an input or an output of this command. Choose another path.")
        taken.add(identity)


def require_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Fail before the work if an output would replace an input or another output, or cannot be written."""
    paths = list(filter(None, outputs))
    require_distinct(paths, inputs)
    for path in paths:
        try:
            obstacle = _obstacle(Path(path))
        except OSError as error:
            obstacle = error.strerror
        if obstacle:
            raise InputError(f"Cannot write {path}: {obstacle}. Choose another path.")


def _obstacle(path: Path) -> str | None:
    if obstacle := _irreplaceable(path):
        return obstacle
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not folder.is_dir():
        return f"{folder} is a file"
    return None if os.access(folder, os.W_OK) else f"{folder} is read-only"


def _irreplaceable(path: Path) -> str | None:
    """Return why a path must not be replaced, as a pipe, a device or the log must not, or None."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return "it is a folder" if path.is_dir() else "it is not a regular file"
    for descriptor in (1, 2):
        with suppress(OSError):
            if status.st_ino and os.path.samestat(status, os.fstat(descriptor)):
                return "this command's messages go there"
    return None


@contextmanager
def atomic(path: PathLike, before_move: Callable[[], None] = lambda: None) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` when the block ends, and vanishes if the block fails.

    A link is written through, and the new file gets the old one's mode and, where that is allowed, its owner.
    """
    require_distinct([path], ())  # what a script reads is known only once it has run
    target = Path(os.path.realpath(path))
    try:
        if obstacle := _irreplaceable(Path(path)):
            raise OSError(obstacle)
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch.temporary(target.parent / f".trtkit-{os.urandom(8).hex()}.tmp") as unfinished:
            with _create_like(unfinished, target) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            before_move()
            unfinished.replace(target)
    except OSError as error:
        raise TrtkitError(f"Cannot write {path}: {error.strerror or error}.") from error


def _create_like(path: Path, old: Path) -> IO[bytes]:
    try:
        status = old.stat()
    except FileNotFoundError:
        return path.open("xb")
    # Private from the start, so that nobody can open it who could not open the old one.
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(status.st_mode & 0o777)
    return file


@contextmanager
def locked(path: PathLike) -> Iterator[None]:
    """Take turns with this user's other processes, so that files written as a pair stay a pair."""
    from filelock import FileLock

    # The lock lives apart from the user's files, since it is never safe to delete.
    home = os.path.expanduser("~")  # noqa: PTH111  (Path.home raises for a user who has none)
    name = hashlib.sha256(os.fsencode(home) + os.fsencode(os.path.realpath(path))).hexdigest()[:24]
    lock = FileLock(Path(tempfile.gettempdir()) / f"trtkit-{name}.lock")
    try:
        held = lock.acquire()
    except OSError as error:
        raise TrtkitError(f"Cannot lock {lock.lock_file}: {error.strerror}. Set TMPDIR to another folder.") from error
    with held:
        yield


def write(path: PathLike, content: bytes | str) -> None:
    """Write a file atomically."""
    with atomic(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_pair(first: PathLike, content: bytes, second: PathLike, second_content: bytes) -> None:
    """Write two files and only then move them into place, `first` first, so that a full disk leaves the old pair."""
    with atomic(second, before_move=lambda: write(first, content)) as file:
        file.write(second_content)
