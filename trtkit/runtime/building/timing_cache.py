"""Kernel timings that outlive a build: in the user's cache folder, or in the file that `--timing-cache` names."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from trtkit.core import files
from trtkit.core.errors import TrtkitError
from trtkit.core.serialization import to_json
from trtkit.runtime.backend import Backend
from trtkit.runtime.cuda.driver import find_gpu
from trtkit.runtime.cuda.processes import is_busy
from trtkit.runtime.log import collect_errors
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)

# On TensorRT 8.6, EfficientNet-B0's timings take 0.6 MB and ConvNeXt-T's 0.06. Later releases store compiled code too,
# so these leave a wide margin. A file over its limit starts afresh, since TensorRT cannot drop its oldest entries.
MAX_FILE_BYTES, MAX_FOLDER_BYTES = 128 << 20, 512 << 20
DEFAULT_LEVEL = 3  # TensorRT's optimization level
# TensorRT finds a timing by its layer, shapes and types alone, so builds that differ in these must not share a file.
_TIMED_WITH = ("workspace", "tf32", "version_compatible", "hardware_compatibility", "dla_core")


def cache_folder() -> Path | None:
    """Return the folder of the default timing caches, or None for a user who has no home."""
    if chosen := os.environ.get("TRTKIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute() / "timing"  # noqa: PTH111  (Path's may raise)
    with suppress(RuntimeError, OSError):
        if (folder := user_cache_path("trtkit", appauthor=False)).is_absolute():
            return folder / "timing"
    return None


def default_cache(backend: Backend, options: BuilderOptions, sparse: bool = False) -> Path | None:
    """Return the file for this GPU, this TensorRT and these options, or None for a build that times no kernels."""
    level = DEFAULT_LEVEL if options.optimization_level is None else options.optimization_level
    if not (backend.can.timing_cache and level and (gpu := find_gpu(options.device)) and (folder := cache_folder())):
        return None
    key = to_json([gpu, level, sparse, *(getattr(options, name) for name in _TIMED_WITH)])
    name = re.sub(r"[^a-z0-9.]+", "-", f"{gpu.name} {backend.version}".lower())
    return folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.cache"


def keeps_timings(device: int) -> bool:
    """Return whether a build that started now could add to the default cache."""
    if (folder := cache_folder()) is None:
        return False
    try:
        files.require_outputs([folder / "any.cache"], ())
    except TrtkitError:
        return False
    return not is_busy(device)


def timing_cache(backend: Backend, config: Any, options: BuilderOptions, sparse: bool) -> AbstractContextManager[None]:
    """Give the build inside the block the stored timings, and store its new ones afterwards."""
    default = default_cache(backend, options, sparse)
    if options.timing_cache and Path(options.timing_cache) != default:
        return _named(config, Path(options.timing_cache))
    return _default(config, default, options.device) if default else nullcontext()


@contextmanager
def _named(config: Any, path: Path) -> Iterator[None]:
    stored = files.read_bytes(path) if path.exists() else b""
    if (cache := _attach(config, stored)) is None:
        log.warning("%s is no timing cache of this TensorRT and GPU. It is neither used nor replaced.", path)
    yield
    if cache is not None:
        with files.locked(path):
            files.write(path, _combined(config, cache, stored, files.read_bytes(path) if path.exists() else b""))


@contextmanager
def _default(config: Any, path: Path, device: int) -> Iterator[None]:
    """Use the default cache. Nothing that is wrong with it fails the build, and a file that is refused is replaced."""
    stored = b""
    with _harmlessly("read"), files.locked(path):
        stored = _read_checked(path)
    if (cache := _attach(config, stored)) is None:
        cache = _attach(config, b"")
    elif stored:
        log.debug("Reusing the kernel timings in %s.", path)
    busy = is_busy(device)
    yield
    if cache is None:
        return
    if busy or is_busy(device):
        log.info("This build's kernel timings are not kept, since other work is running on the GPU.")
        return
    with _harmlessly("kept"):
        with files.locked(path):
            content = _combined(config, cache, stored, _read_checked(path))
            files.write_pair(path, content, _checksum_path(path), _checksum(content))
        _trim(path.parent)


@contextmanager
def _harmlessly(verb: str) -> Iterator[None]:
    try:
        yield
    except (OSError, TrtkitError) as error:
        log.info("Kernel timings are not %s: %s. TRTKIT_CACHE_DIR moves their folder.", verb, str(error).rstrip("."))


def _attach(config: Any, content: bytes) -> Any:
    """Give the builder a cache with these timings, and return it, or None if TensorRT refuses them."""
    with collect_errors(quiet=True):
        cache = config.create_timing_cache(content)
        return cache if cache is not None and config.set_timing_cache(cache, False) else None


def _combined(config: Any, cache: Any, loaded: bytes, latest: bytes) -> bytes:
    """Serialize a build's cache, with what other builds have added to its file since that was `loaded`."""
    with collect_errors(quiet=True):
        if latest and latest != loaded and (theirs := config.create_timing_cache(latest)) is not None:
            cache.combine(theirs, False)
        return bytes(cache.serialize())


def _read_checked(path: Path) -> bytes:
    """Return a default cache's content, or nothing if it is missing, too large or damaged, which TensorRT may miss."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            content = path.read_bytes()
            return content if _checksum_path(path).read_bytes() == _checksum(content) else b""
    return b""


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".sha256")


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _trim(folder: Path) -> None:
    """Delete the caches that were written longest ago, until the rest fit in `MAX_FOLDER_BYTES`."""
    found = []
    for path in folder.glob("*.cache"):
        with suppress(FileNotFoundError):  # another build is trimming too
            status = path.stat()
            found.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        if (total := total + size) > MAX_FOLDER_BYTES:
            path.unlink(missing_ok=True)
            _checksum_path(path).unlink(missing_ok=True)
