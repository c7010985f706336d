"""`--calib-cache`: TensorRT's text format, and beside it what that format cannot hold.

`CACHE.trtkit` is a NumPy archive. Its `about` entry is JSON with the provenance, the exact ranges, the float layers
and the format of each layer that is not INT8; the others are the repairs.
A cache that it does not vouch for is another tool's, and is never overwritten.
"""

import hashlib
import io
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.calibrators import cache as text_format
from trtkit.calibrators.cache import TextCache
from trtkit.core import files, sniff
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.record import companion_path
from trtkit.core.serialization import restore, to_json
from trtkit.quantization.formats import FORMATS, FP8, INT8
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe

log = logging.getLogger(__name__)

FORMAT, VERSION = "trtkit.calibration", 2
HEADER = "TRT-8XXX-EntropyCalibration2"  # what writers other than TensorRT put there
# The archive's name for each of a recipe's repairs. Version 1 has only the first three.
_REPAIRS = {
    "factors": "smoothing",
    "codes": "weights",
    "biases": "biases",
    "value_channels": "value_channels",
    "scales": "scales",
}
_ABOUT = ("provenance", "recipe", "cache", "replaces", "peaks", "samples")


@dataclass(frozen=True)
class Provenance:
    """Hashes of the model and the data, and the options that shaped the ranges. Unknown data is None."""

    model: str
    data: str | None
    settings: dict[str, Any]


@dataclass(frozen=True)
class CachedCalibration:
    """A cache with what its companion says. Another tool's has no `provenance`, and TensorRT's own no `recipe`.

    Of the recipe's plan, only the float nodes and the layers in other formats than INT8 are stored.
    `interrupted` says that the two files are not a pair.
    """

    text: TextCache
    provenance: Provenance | None = None
    recipe: Recipe | None = None
    peaks: Mapping[str, float] = field(default_factory=dict)
    samples: int = 0
    interrupted: bool = False


def read_cache(path: PathLike) -> CachedCalibration | None:
    """None if there is no such file."""
    with files.locked(path):
        if not Path(path).exists():
            return None
        if (kind := sniff.kind(path)) not in ("cache", "text", "empty", "unknown"):
            raise InputError(
                sniff.explain(path)
                if kind in ("lfs", "html")
                else f"{path} is not a calibration cache. Check the path."
            )
        text = text_format.read(path)
        about, arrays = _read_companion(companion_path(path))
    if not about or _digest(text) != about["cache"]:
        return CachedCalibration(text, interrupted=bool(about) and _digest(text) == about["replaces"])
    recipe = None
    if stored := about["recipe"]:
        repairs = {
            repair: {name: arrays[f"{kind}{index}"] for index, name in enumerate(stored.get(kind, ()))}
            for kind, repair in _REPAIRS.items()
        }
        repairs["weights"] = {name: from_archive(array) for name, array in repairs["weights"].items()}
        plan = Plan({name: FORMATS[kind] for name, kind in stored.get("formats", {}).items()}, stored["float_nodes"])
        recipe = Recipe(plan, stored["method"], stored["ranges"], **repairs)
    return CachedCalibration(text, about["provenance"], recipe, about["peaks"], about["samples"])


def to_archive(array: Array) -> Array:
    """NumPy's files have no FP8. No other repair is unsigned."""
    return array.view(np.uint8) if array.dtype == FP8.dtype.numpy() else array


def from_archive(array: Array) -> Array:
    return array.view(FP8.dtype.numpy()) if array.dtype == np.uint8 else array


def _digest(cache: TextCache) -> str:
    """Of the content, so that a checkout which changes line endings changes nothing."""
    return hashlib.sha256(text_format.render(cache).encode()).hexdigest()


def _digest_if_ours(path: PathLike) -> str | None:
    try:
        digest, (about, _) = _digest(text_format.read(path)), _read_companion(companion_path(path))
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
        about["provenance"] = restore(Provenance, about["provenance"])
    except (OSError, KeyError, TypeError, *files.DAMAGED_ARRAY) as error:
        raise InputError(f"{path} is damaged. Delete it to use only the ranges, or both files to calibrate.") from error
    return about, arrays


def write_cache(
    path: PathLike, text: str, provenance: Provenance, recipe: Recipe | None, peaks: Mapping[str, float], samples: int
) -> None:
    about: dict[str, Any] = {"format": FORMAT, "version": VERSION, "provenance": provenance, "recipe": None}
    about |= {"cache": _digest(text_format.parse(text, str(path))), "peaks": peaks, "samples": samples}
    arrays: dict[str, Any] = {}
    if recipe:
        about["recipe"] = {"method": recipe.method, "ranges": recipe.ranges, "float_nodes": recipe.plan.float_nodes}
        others = {name: format.name for name, format in recipe.plan.quantized.items() if format is not INT8}
        about["recipe"]["formats"] = others
        for kind, repair in _REPAIRS.items():
            about["recipe"][kind] = list(getattr(recipe, repair))
            arrays |= {f"{kind}{at}": to_archive(each) for at, each in enumerate(getattr(recipe, repair).values())}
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
        files.write_pair(companion_path(path), archive.getvalue(), path, text.encode())
