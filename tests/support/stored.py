"""The files that releases and real GPUs wrote. They are kept compressed, which keeps the checkout small."""

import atexit
import hashlib
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.support import encoders, models, rewriting


@cache
def _archive():
    folder = Path(tempfile.mkdtemp(prefix="trtkit-fixtures-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/files.tar.xz", folder, filter="data")
    made = {"bert": encoders.bert(width=32, head=16), "split": rewriting.patches_and_split()}
    for (name, model), digest in zip(made.items(), ("5cbdd559dab8b5fc", "b531e4ab826a97ad"), strict=True):
        path = models.save(model, folder / f"version-1/unoptimized/{name}.onnx")
        assert hashlib.sha256(path.read_bytes()).hexdigest().startswith(digest), "stored caches are for this very model"
    return folder


def unpacked(name):
    """Gives a folder of the fixtures' archive. Tests share it, so copy what you change."""
    return _archive() / name
