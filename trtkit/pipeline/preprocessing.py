"""Settling the preprocessing of a build whose pictures were given none."""

import logging

import onnx_ir as ir

from trtkit.core.serialization import restore
from trtkit.core.shapes import ShapeProfile, opt_shapes
from trtkit.data.fingerprints import fingerprint
from trtkit.evaluation.conventions import find_conventions
from trtkit.graph.inference import is_standard
from trtkit.pipeline.storage.cache import read_cache
from trtkit.pipeline.storage.tuned_plan import read_plan
from trtkit.plugins.equivalents import substitute
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import FoundImages, Preprocess, lacks_preprocessing, resolve

log = logging.getLogger(__name__)


def find_preprocessing(spec: BuildSpec, model: ir.Model, profile: ShapeProfile) -> FoundImages | None:
    """Return the conventions to calibrate and check under, or None if the pictures keep the settings that they have."""
    built_in = spec.front_option
    data = next(filter(lacks_preprocessing, (spec.data,) if built_in else (spec.data, spec.validation)), None)
    if data is None:
        return None
    if not all(map(is_standard, model.graph.all_nodes())):
        model = substitute(model, spec.options.plugins)
    shapes = opt_shapes(profile)
    labelled = spec.labelled_data
    found = find_conventions(model, data, shapes, spec.task, labelled if lacks_preprocessing(labelled) else None)
    if found is None or (any(map(_is_unit, found.conventions)) and _has_ranges_for_yolo(spec)):
        return None
    if built_in:
        found.require_one(built_in)
    if found.others:
        log.info(
            "Nothing says how the pictures are prepared, so the model must be right under each convention left. "
            "To calibrate and check under one, give %s.",
            found.choices,
        )
    return found


def stored_convention(spec: BuildSpec) -> tuple[Preprocess, ...]:
    """Return the preprocessing that was built in when the plan or cache was made, if that is known."""
    path = spec.precision.calib_cache
    if not (stored := read_plan(spec.plan) if spec.plan else read_cache(path) if path else None):
        return ()
    # trtkit 0.2 stored none, but its peaks show whether the bytes were only divided by 255.
    steps = {name.rpartition("/")[2]: size for name, size in stored.peaks.items()}
    if stored.front or (steps.get("scaled", 2) < 1.01 and "shifted" not in steps and not spec.options.frame):
        return (restore(Preprocess, stored.front or {"preset": "yolo"}),)
    return ()


def _is_unit(settings: Preprocess) -> bool:
    settings = resolve(settings)
    return bool(settings.scale) and set(settings.mean or ()) == {0}


def _has_ranges_for_yolo(spec: BuildSpec) -> bool:
    """Return whether a stored plan or cache was made under the preset `yolo`, which was the default up to 0.2."""
    if spec.plan:
        plan = read_plan(spec.plan)
        return not (plan.found_preprocessing or plan.front)
    cached = read_cache(spec.precision.calib_cache) if spec.precision.calib_cache else None
    return bool(cached and cached.provenance and cached.provenance.data == fingerprint(spec.data))
