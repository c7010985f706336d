"""The files that releases and real GPUs wrote. They are kept compressed, which keeps the checkout small."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path


@cache
def _archive():
    folder = Path(tempfile.mkdtemp(prefix="trtkit-fixtures-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/files.tar.xz", folder, filter="data")
    return folder


def unpacked(name):
    """Gives a folder of the fixtures' archive. Tests share it, so copy what you change."""
    return _archive() / name
