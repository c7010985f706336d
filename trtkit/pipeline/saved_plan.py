"""The file of `--plan`: all that `tune` decided, from which `build` makes the same engine with no search.

It is a NumPy archive. Its `about` entry is a `SavedPlan` as JSON, and the others are the repairs. Reading `about`
imports nothing slow.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.record import Target
from trtkit.core.serialization import plain, restore, to_json
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Precision, changed, flag

log = logging.getLogger(__name__)

FORMAT, VERSION = "trtkit.plan", 1
TUNED_OPTIONS = {"level": "optimization_level", "streams": "max_aux_streams"}  # by the kind of change that sets them
Repairs = Mapping[str, Mapping[str, Array]]


@dataclass(frozen=True)
class SavedPlan:
    """`model` is a hash of the model, and `split` one of what set the samples aside that calibration did not see.

    `precision` has the options that the plan grew from, and `rewrites` the optimizer's that it takes. The rest are the
    fields of the plan, its recipe and its calibration, with formats by name. `repairs` names the archive's arrays.
    """

    title: str
    model: str
    target: Target
    precision: dict[str, Any]
    rewrites: tuple[str, ...]
    optimization_level: int | None
    quantized: dict[str, str]
    float_nodes: dict[str, str]
    half: str | None
    fp32_nodes: dict[str, str]
    method: str
    ranges: dict[str, float]
    peaks: dict[str, float]
    source: str
    samples: int
    split: str | None
    helped_choose: bool
    repairs: dict[str, list[str]] = field(default_factory=dict)
    max_aux_streams: int | None = None


def plan_path(engine: PathLike) -> Path:
    return files.sidecar(engine, ".tuned")


def write_plan(path: PathLike, plan: SavedPlan, repairs: Repairs) -> None:
    plan = replace(plan, repairs={kind: list(each) for kind, each in repairs.items()})
    about = to_json({"format": FORMAT, "version": VERSION, **plain(plan)})
    arrays: dict[str, Any] = {
        f"{kind}{index}": array for kind, each in repairs.items() for index, array in enumerate(each.values())
    }
    with files.atomic(path) as file:
        np.savez(file, about=np.frombuffer(about.encode(), np.uint8), **arrays)


def read_plan(path: PathLike) -> SavedPlan:
    with _opened(path) as archive:
        about = json.loads(archive["about"].tobytes())
        if about["format"] != FORMAT:
            raise ValueError(about["format"])
        if about["version"] > VERSION:
            raise InputError(f"{path} is from a later trtkit. Upgrade trtkit, or run `trtkit tune` again.")
        plan: SavedPlan = restore(SavedPlan, about)
        Precision(**plan.precision)
    return plan


def read_repairs(path: PathLike, plan: SavedPlan) -> Repairs:
    with _opened(path) as archive:
        return {
            kind: {name: archive[f"{kind}{index}"] for index, name in enumerate(names)}
            for kind, names in plan.repairs.items()
        }


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    files.read_bytes(path, 1)
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:  # noqa: PTH123
            yield archive
    except (OSError, KeyError, TypeError, AttributeError, *files.DAMAGED_ARRAY) as error:
        raise InputError(
            f"{path} is not a plan that `trtkit tune` saved, or is damaged. Give --plan the file that ends in .tuned."
        ) from error


def with_plan(spec: BuildSpec) -> BuildSpec:
    """The spec with its plan's precision, and the plan's builder options where the spec gives none."""
    if spec.plan is None:
        return spec
    plan = read_plan(spec.plan)
    precision = Precision(**plan.precision)
    # A trtkit.toml may have these among its defaults, for its other builds.
    overruled = [name for name, value in changed(spec.precision).items() if value != getattr(precision, name)]
    if ends := [flag(name) for name in overruled if name in ("input_type", "io_type")]:
        raise InputError(f"{spec.plan} was tuned without {listing(ends)}. Tune again with that, or leave it out.")
    if overruled:
        log.warning("%s decides the precision, so this is not used: %s.", spec.plan, listing(map(flag, overruled)))
    tuned = {name: getattr(plan, name) for name in TUNED_OPTIONS.values() if getattr(spec.options, name) is None}
    return replace(spec, precision=precision, options=replace(spec.options, **tuned))
