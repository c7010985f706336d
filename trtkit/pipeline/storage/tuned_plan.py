"""The file of `--plan`: all that `tune` decided, from which `build` makes the same engine with no search."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.record import Target
from trtkit.core.results import RangeSource, Split
from trtkit.core.serialization import digest_of
from trtkit.data.fingerprints import fingerprint
from trtkit.pipeline.storage.archive import Archive, StoredRecipe, migrated_recipe, numbered
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Precision, flag, given

log = logging.getLogger(__name__)

TUNED_OPTIONS = {"level": "optimization_level", "streams": "max_aux_streams"}  # by the kind of change that sets them


@dataclass(frozen=True)
class TunedPlan:
    """A recipe with the options that it grew from, and the ids of the optimizer's `passes` that it takes.

    `model` is a hash of the model. `peaks`, `source` and `samples` are the calibration's. `used_for` is what its test
    samples were used for, and `split` the `split_key` that set them aside, if calibration did not see them.
    """

    title: str
    model: str
    target: Target
    precision: dict[str, Any]
    passes: tuple[str, ...]
    optimization_level: int | None
    recipe: StoredRecipe
    peaks: dict[str, float]
    source: RangeSource
    samples: int
    split: str | None
    used_for: Split
    max_aux_streams: int | None = None
    found_preprocessing: bool = False  # up to trtkit 0.2, pictures with no preset got yolo's
    front: dict[str, Any] | None = None  # as in `Provenance`


def migrated_pass_id(name: str) -> str:
    """Return the id of a pass that trtkit 0.2 stored by its name in the report."""
    return name.lower().replace(" ", "-")


def _migrate(about: dict[str, Any]) -> dict[str, Any]:
    """Read an earlier version. 2 only lacks shifts, and 1 had the recipe's fields among its own."""
    if about["version"] == 2:
        return about
    entries = {kind: numbered(kind, names) for kind, names in about.get("repairs", {}).items()}
    return about | {
        "recipe": migrated_recipe(about, entries),
        "passes": list(map(migrated_pass_id, about["rewrites"])),
        "used_for": Split.of(calibration=about["split"] is None, selection=about["helped_choose"]).value,
    }


ARCHIVE = Archive(
    "trtkit.plan",
    3,
    TunedPlan,
    _migrate,
    if_later="run `trtkit tune` again",
    if_damaged="is not a plan that `trtkit tune` saved, or is damaged. Give --plan the file that ends in .tuned",
)


def plan_path(engine: PathLike) -> Path:
    return files.sidecar(engine, ".tuned")


def read_plan(path: PathLike) -> TunedPlan:
    files.read_bytes(path, 1)
    with ARCHIVE.open(path) as (plan, _):
        Precision(**plan.precision)
    return plan


def split_key(spec: BuildSpec) -> str:
    """Hash what decides which samples are set aside. Data with no fingerprint is taken to be the same again."""
    check = spec.check_key
    gates = sorted({"max_error", "min_agreement", "max_drop"} & check.keys())
    deciding = [gates, check.get("check_samples")] if spec.validation is None else None
    return digest_of([fingerprint(spec.data), deciding])


def with_plan(spec: BuildSpec) -> BuildSpec:
    """Return the spec with its plan's precision, and the plan's builder options where the spec gives none."""
    if spec.plan is None:
        return spec
    plan = read_plan(spec.plan)
    precision = Precision(**plan.precision)
    # A trtkit.toml may have these among its defaults, for its other builds.
    overruled = [name for name, value in given(spec.precision).items() if value != getattr(precision, name)]
    if ends := [name for name in overruled if name in ("input_type", "io_type")]:
        asked = listing(f"{flag(name)} {getattr(spec.precision, name)}" for name in ends)
        raise InputError(f"{spec.plan} was tuned without {asked}. Tune again with that, or leave it out.")
    if overruled:
        log.warning("%s decides the precision, so this is not used: %s.", spec.plan, listing(map(flag, overruled)))
    tuned = {name: getattr(plan, name) for name in TUNED_OPTIONS.values() if getattr(spec.options, name) is None}
    return replace(spec, precision=precision, options=replace(spec.options, **tuned))
