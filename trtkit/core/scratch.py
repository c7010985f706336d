"""Temporary files and folders, listed so that even a stop which cannot wait for their owners removes them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_live: set[Path] = set()


def new_folder() -> Path:
    """Create an empty folder under TMPDIR, for the caller to `remove`."""
    folder = Path(tempfile.mkdtemp(prefix="trtkit-"))
    _live.add(folder)
    return folder


@contextmanager
def temporary(path: Path | None = None) -> Iterator[Path]:
    """Yield a new folder, or else `path`, and remove it when the block ends."""
    path = path or new_folder()
    _live.add(path)
    try:
        yield path
    finally:
        remove(path)


def remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    _live.discard(path)


def remove_all() -> None:
    for path in list(_live):
        remove(path)
