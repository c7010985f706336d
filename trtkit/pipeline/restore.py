"""Fitting a stored recipe to the model at hand: a cache's, a bare cache's ranges, or a tuned plan's."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.reasons import FP32_FOR_A_GATE, Reason
from trtkit.execution.workload import Workload
from trtkit.pipeline.candidate import Calibration
from trtkit.pipeline.planning import with_fp32_nodes
from trtkit.pipeline.storage.cache import CachedCalibration
from trtkit.pipeline.storage.provenance import model_key
from trtkit.pipeline.storage.recipes import for_optimized, unpack_recipe
from trtkit.pipeline.storage.tuned_plan import ARCHIVE, TunedPlan
from trtkit.quantization.formats import INT8
from trtkit.quantization.placement import place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescale, rescaled_name
from trtkit.spec.build import BuildSpec

log = logging.getLogger(__name__)


def restore_cached(workload: Workload, start: Recipe, cached: CachedCalibration, origin: str) -> Recipe:
    """Give `start` the ranges of the cache, and its corrections and float layers if it has a recipe."""
    if cached.recipe is None:
        return _from_ranges(workload, start, cached.text.ranges, origin)
    log.info("Using the ranges, corrections and float layers of %s.", origin)
    return _from_recipe(workload, start, for_optimized(cached.recipe, workload), origin)


def _from_recipe(workload: Workload, start: Recipe, cached: Recipe, origin: str) -> Recipe:
    if clash := [name for name in start.ranges if name in cached.rescaled]:
        raise InputError(
            f"The cache has rescaled '{clash[0]}' into '{rescaled_name(clash[0])}', so a range for it needs a new "
            "calibration. Give --images, --data or --text."
        )
    plan = start.plan.with_reasons({**cached.plan.float_nodes, **start.plan.float_nodes})
    if plan.half:
        for_gate = {name: why for name, why in cached.plan.fp32_nodes.items() if why == FP32_FOR_A_GATE}
        plan = replace(plan, fp32_nodes={**for_gate, **plan.fp32_nodes})
    # Rounded weights mean nothing in another format, and INT8's ranges clip more than FP8 has need to.
    for name, format in plan.quantized.items():
        if name in workload.work and (stored := cached.plan.quantized.get(name, INT8)) is not format:
            raise InputError(
                f"The calibration cache {origin} has '{name}' in {stored}, not in {format}. "
                "Give another --calib-cache, and --images, --data or --text."
            )
    ranges = {**cached.ranges, **start.ranges}
    # The release that wrote the cache may have been unable to quantize some layers.
    edges = (edge for edge in place(workload.model, plan).edges if edge.node in workload.layers)
    uncovered = [edge.owner for edge in edges if not ranges.keys() & {edge.tensor, rescaled_name(edge.tensor)}]
    return replace(cached, plan=plan.with_float(uncovered, Reason.UNCACHED), ranges=ranges)


def _from_ranges(workload: Workload, start: Recipe, cached: Mapping[str, float], origin: str) -> Recipe:
    if start.plan.weights_only:
        raise InputError(f"{origin} holds only ranges, for which INT4 has no use. Give --calib-cache a new path.")
    edges = [edge for edge in place(workload.model, start.plan).edges if edge.owner in workload.work]
    ranges = {name: limit or 1.0 for name, limit in cached.items()} | {**start.ranges}
    needed = {edge.tensor for edge in edges if not edge.optional}
    coverage = f"{origin} covers {len(needed & ranges.keys())} of the {len(needed)} tensors to be quantized"
    if 2 * len(needed & ranges.keys()) <= len(needed):
        raise InputError(
            f"{coverage}, so it is another model's or cut short. Give a new path, and --images, --data or --text."
        )
    uncovered = dict.fromkeys(
        edge.owner for edge in edges if edge.node in workload.layers and edge.tensor not in ranges
    )
    if uncovered:
        log.warning("%s. These layers stay in float: %s.", coverage, listing(uncovered))
    else:
        log.info("%s.", coverage)
    return Recipe(start.plan.with_float(uncovered, Reason.UNCACHED), "cache", ranges)


def restore_tuned(spec: BuildSpec, workload: Workload, path: PathLike) -> tuple[TunedPlan, Recipe, Calibration]:
    """Read a tuned plan, whose recipe is used as it is. Nothing is measured."""
    with ARCHIVE.open(path) as (tuned, arrays):
        if tuned.model != model_key(spec, workload):
            raise InputError(
                f"{path} was tuned for another model, or with another --freeze or --extra-output. "
                "Run `trtkit tune` again."
            )
        recipe = unpack_recipe(tuned.recipe, arrays, path)
    plan = replace(recipe.plan, half_io=spec.precision.io_type == "fp16", sparse=spec.precision.sparsity)
    recipe = fitted_to(spec, workload, replace(recipe, plan=plan), tuned.peaks)
    if lacking := unranged(workload, recipe):
        raise InputError(
            f"{path} has no range for {listing(lacking)}, since the model is rewritten otherwise than when it was "
            "tuned. Build with the options that `trtkit tune` printed, or run that again."
        )
    return tuned, recipe, Calibration(tuned.source, tuned.samples, tuned.peaks)


def fitted_to(spec: BuildSpec, workload: Workload, recipe: Recipe, peaks: Mapping[str, float]) -> Recipe:
    """Turn a recipe for the user's own layers into one for this rewriting of the model, which may have other nodes."""
    return replace(for_optimized(recipe, workload), plan=with_fp32_nodes(recipe.plan, workload, spec.precision, peaks))


def unranged(workload: Workload, recipe: Recipe) -> list[str]:
    """Return the tensors that the recipe must quantize and has no range for, by their names after rescaling."""
    model = rescale(workload.model, recipe)
    return sorted(place(model, recipe.plan).required_tensors - recipe.ranges.keys())
