"""`--calib-cache`: TensorRT's text format, and beside it what that format cannot hold.

`CACHE.trtkit` is a NumPy archive. Its `about` entry is JSON with the provenance, the exact ranges and the float layers;
the others are the repairs. A cache that it does not vouch for is another tool's, and is never overwritten.
"""

import hashlib
import io
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.calibrators import cache as text_format
from trtkit.calibrators.cache import TextCache
from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.serialization import plain, to_json
from trtkit.quantization.recipe import Recipe

log = logging.getLogger(__name__)

FORMAT, VERSION = "trtkit.calibration", 1
HEADER = "TRT-8XXX-EntropyCalibration2"  # what writers other than TensorRT put there
_ARRAYS = ("factors", "codes", "biases")
_ABOUT = ("provenance", "recipe", "cache", "replaces", "peaks", "samples")
_CHANGES = {
    "model": "the model has changed",
    "data": "the data or its preprocessing has changed",
    "settings": "the calibration options have changed",
}


@dataclass(frozen=True)
class Provenance:
    """Hashes of the model and the data, and the options that shaped the ranges. Unknown data is None."""

    model: str
    data: str | None
    settings: Any


@dataclass(frozen=True)
class CachedCalibration:
    """A usable cache. Without a `recipe` it has only ranges."""

    cache: TextCache
    recipe: Recipe | None = None
    peaks: Mapping[str, float] | None = None
    samples: int = 0
    fresh: bool = False


def companion(path: PathLike) -> Path:
    return Path(f"{path}.trtkit")


def load(path: PathLike, now: Provenance, has_data: bool) -> CachedCalibration | None:
    """What can be reused, or None if calibration must run, after which `save` may write to `path`."""
    with files.locked(path):
        if not Path(path).exists():
            return _recalibrate(path, None, has_data)
        if (kind := sniff.kind(path)) not in ("cache", "text", "empty", "unknown"):
            raise InputError(
                sniff.explain(path)
                if kind in ("lfs", "html")
                else f"{path} is not a calibration cache. Check the path."
            )
        cache = text_format.read(path)
        about, arrays = _read_companion(companion(path))
    if about and _digest(cache) == about["replaces"] != about["cache"]:
        return _recalibrate(path, "writing it was interrupted", has_data)
    if not about or _digest(cache) != about["cache"]:
        log.warning("%s gives ranges only: no repairs, and nothing to tell whether it suits these weights.", path)
        return CachedCalibration(cache)
    if has_data and now.data is None:
        return _recalibrate(path, "nothing shows that a script or an iterable gives the same data", has_data)
    for part in ("model", "data", "settings") if has_data else ("model",):
        if about["provenance"][part] != plain(getattr(now, part)):
            return _recalibrate(path, _CHANGES[part], has_data)
    recipe = None
    if about["recipe"]:
        repairs = {kind: {n: arrays[f"{kind}{i}"] for i, n in enumerate(about["recipe"][kind])} for kind in _ARRAYS}
        recipe = Recipe(**{**about["recipe"], **repairs})
    return CachedCalibration(cache, recipe, about["peaks"], about["samples"], fresh=has_data)


def _recalibrate(path: PathLike, why: str | None, has_data: bool) -> CachedCalibration | None:
    if not has_data:
        problem = f"is stale: {why}" if why else "does not exist"
        raise InputError(f"The calibration cache {path} {problem}. Give --images or --data to calibrate.")
    if why:
        log.info("Calibrating again, not using %s: %s.", path, why)
    return None


def _digest(cache: TextCache) -> str:
    """Of the content, so that a checkout which changes line endings changes nothing."""
    return hashlib.sha256(text_format.render(cache).encode()).hexdigest()


def _digest_if_ours(path: PathLike) -> str | None:
    try:
        digest, (about, _) = _digest(text_format.read(path)), _read_companion(companion(path))
    except InputError:
        return None
    return digest if digest in (about.get("cache"), about.get("replaces")) else None


def _read_companion(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not path.exists():
        return {}, {}
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        about = json.loads(arrays["about"].tobytes())
        if about["format"] != FORMAT or about["version"] > VERSION:
            raise InputError(f"{path} is from a later trtkit. Upgrade trtkit, or delete it to use only the ranges.")
        about = {name: about[name] for name in _ABOUT}
    except (OSError, KeyError, TypeError, *files.DAMAGED_ARRAY) as error:
        raise InputError(f"{path} is damaged. Delete it to use only the ranges, or both files to calibrate.") from error
    return about, arrays


def save(
    path: PathLike, text: str, provenance: Provenance, recipe: Recipe | None, peaks: Mapping[str, float], samples: int
) -> None:
    about: dict[str, Any] = {"format": FORMAT, "version": VERSION, "provenance": provenance, "recipe": None}
    about |= {"cache": _digest(text_format.parse(text, str(path))), "peaks": peaks, "samples": samples}
    arrays: dict[str, Any] = {}
    if recipe:
        about["recipe"] = {"method": recipe.method, "ranges": recipe.ranges, "float_nodes": recipe.float_nodes}
        for kind in _ARRAYS:
            about["recipe"][kind] = list(getattr(recipe, kind))
            arrays |= {f"{kind}{index}": array for index, array in enumerate(getattr(recipe, kind).values())}
    with files.locked(path):
        about["replaces"] = None
        if Path(path).exists():
            about["replaces"] = _digest_if_ours(path)
            if about["replaces"] is None:
                log.warning("%s is not written: something else has put a file there meanwhile.", path)
                return
        archive = io.BytesIO()
        np.savez(archive, about=np.frombuffer(to_json(about).encode(), np.uint8), **arrays)
        # The companion lands first and names the cache that it replaces, so a kill in between is noticed.
        files.write_pair(companion(path), archive.getvalue(), path, text.encode())
