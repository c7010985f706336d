"""The INT8 recipe for a model: from its cache if that will do, else by calibration."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trtkit.calibrators.companion import CachedCalibration
from trtkit.core.errors import InputError
from trtkit.core.names import listing, suggest
from trtkit.core.options import Check, Precision
from trtkit.core.results import Int8Summary
from trtkit.data.dataset import Dataset
from trtkit.execution.workload import Workload
from trtkit.graph.edit import tensors
from trtkit.quantization.placement import place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescaled_name
from trtkit.search.calibration import calibrate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibrated:
    """`source` is `data`, `random data`, `cache` or `given ranges`. `peaks` is empty where nothing was measured."""

    recipe: Recipe
    source: str
    samples: int
    peaks: Mapping[str, float]


def starting_recipe(workload: Workload, precision: Precision, float_nodes: Mapping[str, str]) -> Recipe:
    known = tensors(workload.model)
    for name in precision.tensor_ranges:
        if name not in known:
            raise InputError(f"A range is given for '{name}', which is no tensor of the model. {suggest(name, known)}")
    placement = place(workload.model, float_nodes)
    for tied in placement.ties:
        if len(tied) > 1 and tied & precision.tensor_ranges.keys():
            log.warning(
                "%s meet in a MaxPool or a Concat, and share the largest of their ranges.", listing(sorted(tied))
            )
    if unused := precision.tensor_ranges.keys() - set(placement.tensors):
        log.warning("These tensors are not quantized, so their ranges are not used: %s.", listing(sorted(unused)))
    return Recipe(precision.method, dict(precision.tensor_ranges), float_nodes)


def needs_calibration(workload: Workload, start: Recipe) -> bool:
    return any(name not in start.ranges for name in place(workload.model, start.float_nodes).tensors)


def obtain(
    workload: Workload,
    start: Recipe,
    stored: CachedCalibration | None,
    data: Dataset,
    precision: Precision,
    check: Check,
    watched: Sequence[str],
) -> Calibrated:
    if stored and stored.recipe:
        log.info("Using the ranges, repairs and float layers of %s.", precision.calib_cache)
        return Calibrated(_from_recipe(start, stored.recipe), "cache", stored.samples, stored.peaks or {})
    if stored:
        recipe = _from_ranges(workload, start, stored.cache.ranges, str(precision.calib_cache))
        return Calibrated(recipe, "cache", stored.samples, {})
    if not needs_calibration(workload, start):
        return Calibrated(replace(start, method="given"), "given ranges", 0, {})
    recipe, peaks = calibrate(workload, start, data, precision, check, watched)
    return Calibrated(recipe, "random data" if data.synthetic else "data", len(data), peaks)


def _from_recipe(start: Recipe, cached: Recipe) -> Recipe:
    if clash := [name for name in start.ranges if name in cached.factors]:
        raise InputError(
            f"The cache has rescaled '{clash[0]}' into '{rescaled_name(clash[0])}', so a range for it needs a new "
            "calibration. Give --images or --data."
        )
    return replace(
        cached, ranges={**cached.ranges, **start.ranges}, float_nodes={**cached.float_nodes, **start.float_nodes}
    )


def _from_ranges(workload: Workload, start: Recipe, cached: Mapping[str, float], origin: str) -> Recipe:
    placement = place(workload.model, start.float_nodes)
    ranges = {name: limit or 1.0 for name, limit in cached.items()} | {**start.ranges}
    covered = sum(name in ranges for name in placement.tensors)
    coverage = f"{origin} covers {covered} of the {len(placement.tensors)} tensors to be quantized"
    if 2 * covered <= len(placement.tensors):
        raise InputError(f"{coverage}, so it is another model's or cut short. Give a new path, and --images or --data.")
    uncovered = [name for name, layer in placement.layers.items() if layer.input not in ranges]
    if uncovered:
        log.warning("%s. These layers stay in float: %s.", coverage, listing(uncovered))
    else:
        log.info("%s.", coverage)
    return Recipe("cache", ranges, {**start.float_nodes, **dict.fromkeys(uncovered, "the cache has no range for it")})


def int8_share(workload: Workload, recipe: Recipe) -> float:
    quantized = sum(work for name, work in workload.work.items() if name not in recipe.float_nodes)
    return quantized / (sum(workload.work.values()) or 1)


def summarize(workload: Workload, calibrated: Calibrated, worst_layers: Mapping[str, float]) -> Int8Summary:
    recipe = calibrated.recipe
    return Int8Summary(
        method=recipe.method,
        source=calibrated.source,
        samples=calibrated.samples,
        layers=len(workload.layers.keys() - recipe.float_nodes.keys()),
        share=int8_share(workload, recipe),
        repairs=recipe.repairs,
        float_nodes=dict(recipe.float_nodes),
        worst_layers=dict(worst_layers),
    )
