"""The user's cache of exported models. Each has a folder, which is there whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtkit.core import files, scratch
from trtkit.core.errors import TrtkitError, UnsupportedError

GRAPH = "model.onnx"
_VERSION = 1  # of the cache's layout and of what an export holds. Raising it makes every model be exported again


def models_folder() -> Path:
    from trtkit.runtime.building.timing_cache import cache_folder

    if (timing := cache_folder()) is None:
        raise UnsupportedError("This user has no home for a cache of models. Set TRTKIT_CACHE_DIR to a folder.")
    return timing.parent / "models" / f"v{_VERSION}"


def stored(digest: str) -> Path:
    """Return the path of the ONNX file that is kept under a hash."""
    return models_folder() / digest[:24] / GRAPH


@contextmanager
def unfinished() -> Iterator[Path]:
    """Yield an empty folder in the cache, which vanishes unless it is handed to `keep`."""
    try:
        models_folder().mkdir(parents=True, exist_ok=True)
        with scratch.temporary(models_folder() / f".{os.urandom(8).hex()}.tmp") as folder:
            folder.mkdir()
            yield folder
    except OSError as error:
        raise TrtkitError(
            f"Cannot write to {models_folder()}: {error.strerror or error}. Set TRTKIT_CACHE_DIR to another folder."
        ) from error


def keep(folder: Path, digest: str | None = None) -> Path:
    """Move a finished folder into place, by default under the hash of its files, and return its ONNX file."""
    graph = stored(digest or files.digest_all(sorted(folder.iterdir())))
    with files.locked(graph):
        if not graph.is_file():
            # The graph goes last, since it stands for the whole.
            for file in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda each: each.name == GRAPH):
                (target := graph.parent / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    return graph
