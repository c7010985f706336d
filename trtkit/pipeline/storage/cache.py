"""`--calib-cache`: the ranges in TensorRT's text format, and beside them an archive of what that format cannot hold.

A cache whose hash differs from its companion's is another tool's, and is never overwritten.
"""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtkit.calibrators import cache as text_format
from trtkit.calibrators.cache import TextCache
from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.reasons import Reason
from trtkit.core.record import companion_path
from trtkit.pipeline.storage.archive import Archive, StoredRecipe, migrated_recipe, numbered
from trtkit.pipeline.storage.recipes import pack_recipe, unpack_recipe
from trtkit.quantization.recipe import Recipe
from trtkit.spec.build import FEW_SAMPLES
from trtkit.spec.options import GATED_SHARE

log = logging.getLogger(__name__)

HEADER = "TRT-8XXX-EntropyCalibration2"  # what writers other than TensorRT put there


@dataclass(frozen=True)
class Provenance:
    """Hashes of the model and the data, and the options that shaped the ranges. Unknown data is None."""

    model: str
    data: str | None
    settings: dict[str, Any]
    front: dict[str, Any] | None = None  # the preprocessing that was built in


@dataclass(frozen=True)
class CachedCalibration:
    """A cache with what its companion says. Another tool's has no `provenance`, and TensorRT's own no `recipe`.

    The recipe is for the user's own layers. `interrupted` says that the two files are not a pair.
    """

    text: TextCache
    provenance: Provenance | None = None
    recipe: Recipe | None = None
    peaks: Mapping[str, float] = field(default_factory=dict)
    samples: int = 0
    interrupted: bool = False

    @property
    def front(self) -> dict[str, Any] | None:
        return self.provenance.front if self.provenance else None

    @property
    def reasons(self) -> set[Reason]:
        """Return the reasons for which its recipe has layers in float."""
        return {each.reason for each in self.recipe.plan.float_nodes.values()} if self.recipe else set()


@dataclass(frozen=True)
class _Companion:
    """The archive's JSON. `cache` is the hash of its own text, and `replaces` that of the one before."""

    provenance: Provenance
    recipe: StoredRecipe | None
    cache: str
    replaces: str | None
    peaks: dict[str, float]
    samples: int


def _migrate(about: dict[str, Any]) -> dict[str, Any]:
    """Read an earlier version. 3 only lacks shifts; 1 and 2 named two arrays otherwise and listed no INT8 layer."""
    if about["version"] == 3:
        return about
    check = about["provenance"]["settings"].get("check") or {}
    for name, absent in {"check_samples": FEW_SAMPLES, "min_int8_share": GATED_SHARE}.items():
        if check.get(name) == absent:  # which version 1 stored where none was given
            del check[name]
    prefixes = {"smoothing": "factors", "weights": "codes"}
    prefixes |= {kind: kind for kind in ("biases", "value_channels", "scales")}
    if old := about["recipe"]:
        entries = {kind: numbered(prefix, old.get(prefix, ())) for kind, prefix in prefixes.items()}
        return about | {"recipe": migrated_recipe(old, entries)}
    return about


_ARCHIVE = Archive(
    "trtkit.calibration",
    4,
    _Companion,
    _migrate,
    if_later="delete it to use only the ranges",
    if_damaged="is damaged. Delete it to use only the ranges, or both files to calibrate",
)


def read_cache(path: PathLike) -> CachedCalibration | None:
    """Return the cache, or None if there is no such file."""
    with files.locked(path):
        if not Path(path).exists():
            return None
        if (kind := sniff.kind(path)) in ("lfs", "html"):
            raise InputError(sniff.explain(path))
        if kind not in ("cache", "text", "empty", "unknown"):
            raise InputError(f"{path} is not a calibration cache. Check the path.")
        text, companion = text_format.read(path), companion_path(path)
        if not companion.exists():
            return CachedCalibration(text)
        with _ARCHIVE.open(companion) as (about, arrays):
            if _digest(text) != about.cache:
                return CachedCalibration(text, interrupted=_digest(text) == about.replaces)
            recipe = unpack_recipe(about.recipe, arrays, companion) if about.recipe else None
    return CachedCalibration(text, about.provenance, recipe, about.peaks, about.samples)


def write_cache(
    path: PathLike, text: str, provenance: Provenance, recipe: Recipe | None, peaks: Mapping[str, float], samples: int
) -> None:
    stored, arrays = pack_recipe(recipe) if recipe else (None, {})
    digest, replaces = _digest(text_format.parse(text, str(path))), None
    with files.locked(path):
        if Path(path).exists() and not (replaces := _digest_if_ours(path)):
            log.warning("%s is not written: something else has put a file there meanwhile.", path)
            return
        archive = _ARCHIVE.pack(_Companion(provenance, stored, digest, replaces, dict(peaks), samples), arrays)
        # The companion lands first and names the cache that it replaces, so a kill in between is noticed.
        files.write_pair(companion_path(path), archive, path, text.encode())


def _digest(cache: TextCache) -> str:
    """Hash the content, so that a checkout which changes line endings changes nothing."""
    return hashlib.sha256(text_format.render(cache).encode()).hexdigest()


def _digest_if_ours(path: PathLike) -> str | None:
    with suppress(InputError), _ARCHIVE.open(companion_path(path)) as (about, _):
        if (digest := _digest(text_format.read(path))) in (about.cache, about.replaces):
            return digest
    return None
