"""The recipe for a plan: from a cache if there is one, else by calibration."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trtkit.calibrators.companion import CachedCalibration
from trtkit.core.errors import InputError
from trtkit.core.names import listing, suggest
from trtkit.data.dataset import Dataset
from trtkit.execution.workload import Workload
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import name_of, tensors
from trtkit.pipeline.translation import for_optimized
from trtkit.quantization.formats import INT8
from trtkit.quantization.half_ranges import observed_tensors
from trtkit.quantization.placement import place
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescaled_name
from trtkit.search.calibration import calibrate
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Precision

log = logging.getLogger(__name__)

_UNCACHED = "the cache has no range for it"


@dataclass(frozen=True)
class Calibration:
    """Where a recipe's ranges came from: `data`, `random data`, `cache`, `given ranges` or `the weights`.

    `peaks` has the largest magnitude of each tensor that may go to half precision, where that was measured.
    """

    source: str
    samples: int = 0
    peaks: Mapping[str, float] = field(default_factory=dict)
    cached: CachedCalibration | None = None


def starting_recipe(workload: Workload, plan: Plan, precision: Precision) -> Recipe:
    """The plan with the ranges that the user gave."""
    if not plan.quantized:
        return Recipe(plan)
    known = tensors(workload.original)
    for name in precision.tensor_ranges:
        if name not in known:
            raise InputError(f"A range is given for '{name}', which is no tensor of the model. {suggest(name, known)}")
    placement = place(workload.model, plan)
    for tied in placement.ties:
        if len(tied) > 1 and tied & precision.tensor_ranges.keys():
            log.warning(
                "%s meet in a MaxPool or a Concat, and share the largest of their ranges.", listing(sorted(tied))
            )
    if unused := precision.tensor_ranges.keys() - set(placement.tensors):
        log.warning("These tensors are not quantized, so their ranges are not used: %s.", listing(sorted(unused)))
    start = Recipe(plan, precision.method, dict(precision.tensor_ranges))
    # Ranges for all the weighted layers need no data, and attention alone is no reason to calibrate.
    ranged = _without_unranged_attention(workload, start, "no range is given for it")
    return start if _lacks_ranges(workload, ranged) else ranged


def _attention_tensors(workload: Workload) -> dict[str, list[str]]:
    return {block.name: [name_of(value) for *_, value in block.operands] for block in find_attention(workload.model)}


def _without_unranged_attention(workload: Workload, recipe: Recipe, reason: str) -> Recipe:
    blocks = _attention_tensors(workload).items()
    unranged = [name for name, own in blocks if name in recipe.plan.quantized and not recipe.ranges.keys() >= set(own)]
    return recipe.with_float(dict.fromkeys(unranged, reason))


def needs_calibration(spec: BuildSpec, workload: Workload, start: Recipe) -> bool:
    """Weights in blocks can do without data, but `auto` rounds them better with it, and a cache holds that."""
    precision, in_blocks = spec.precision, any(format.weights_only for format in start.plan.formats)
    fits_weights = in_blocks and spec.has_real_data and (precision.method == "auto" or bool(precision.calib_cache))
    return fits_weights or _lacks_ranges(workload, start)


def _lacks_ranges(workload: Workload, start: Recipe) -> bool:
    return start.plan.implicit or not place(workload.model, start.plan).required_tensors <= start.ranges.keys()


def obtain_recipe(
    spec: BuildSpec, workload: Workload, start: Recipe, cached: CachedCalibration | None, data: Dataset
) -> tuple[Recipe, Calibration]:
    """`start` with a range for every tensor that it quantizes. TensorRT's own calibrator finds them while it builds."""
    path = spec.precision.calib_cache
    if cached:
        calibration = Calibration("cache", cached.samples, cached.peaks, cached)
        if start.plan.implicit:
            return start, calibration
        if cached.recipe:
            log.info("Using the ranges, repairs and float layers of %s.", path)
            recipe = _from_recipe(workload, start, for_optimized(cached.recipe, workload), str(path))
        else:
            recipe = _from_ranges(workload, start, cached.text.ranges, str(path))
        return _without_unranged_attention(workload, recipe, _UNCACHED), calibration
    if not needs_calibration(spec, workload, start):
        if start.plan.weights_only:
            if not spec.has_real_data:
                log.warning("With no data, each weight is rounded to the nearest value. Data makes that far better.")
            return replace(start, method="nearest"), Calibration("the weights")
        return replace(start, method="given"), Calibration("given ranges")
    calibration = Calibration("random data" if data.synthetic else "data", len(data))
    if start.plan.implicit:
        return start, calibration
    # A cache also serves a later build in half precision, which may have no data to find the peaks on.
    watched = observed_tensors(workload.model) if start.plan.half or path else []
    # A cache serves every TensorRT, also one that quantizes attention.
    spare = [
        name
        for own in _attention_tensors(workload).values()
        for name in own
        if path and name not in workload.beyond_cpu
    ]
    if path and start.plan.weights_only:  # TensorRT's text format must hold some ranges
        spare += [layer.input for layer in workload.layers.values() if layer.input not in workload.beyond_cpu]
    recipe, peaks = calibrate(workload, start, data, spec.precision, spec.check, watched, spare)
    return recipe, replace(calibration, peaks=peaks)


def _from_recipe(workload: Workload, start: Recipe, cached: Recipe, origin: str) -> Recipe:
    if clash := [name for name in start.ranges if name in cached.smoothing]:
        raise InputError(
            f"The cache has rescaled '{clash[0]}' into '{rescaled_name(clash[0])}', so a range for it needs a new "
            "calibration. Give --images or --data."
        )
    plan = start.plan.with_float({**cached.plan.float_nodes, **start.plan.float_nodes})
    # Rounded weights mean nothing in another format, and INT8's ranges clip more than FP8 has need to.
    for name, format in plan.quantized.items():
        if name in workload.work and (stored := cached.plan.quantized.get(name, INT8)) is not format:
            raise InputError(
                f"The calibration cache {origin} has '{name}' in {stored}, not in {format}. "
                "Give another --calib-cache, and --images or --data."
            )
    ranges = {**cached.ranges, **start.ranges}
    # The release that wrote the cache may have been unable to quantize some layers.
    edges = (edge for edge in place(workload.model, plan).edges if edge.node in workload.layers)
    uncovered = [edge.owner for edge in edges if not ranges.keys() & {edge.tensor, rescaled_name(edge.tensor)}]
    return replace(cached, plan=plan.with_float(dict.fromkeys(uncovered, _UNCACHED)), ranges=ranges)


def _from_ranges(workload: Workload, start: Recipe, cached: Mapping[str, float], origin: str) -> Recipe:
    if start.plan.weights_only:
        raise InputError(f"{origin} holds only ranges, for which INT4 has no use. Give --calib-cache a new path.")
    edges = [edge for edge in place(workload.model, start.plan).edges if edge.owner in workload.work]
    ranges = {name: limit or 1.0 for name, limit in cached.items()} | {**start.ranges}
    needed = {edge.tensor for edge in edges if not edge.optional}
    coverage = f"{origin} covers {len(needed & ranges.keys())} of the {len(needed)} tensors to be quantized"
    if 2 * len(needed & ranges.keys()) <= len(needed):
        raise InputError(f"{coverage}, so it is another model's or cut short. Give a new path, and --images or --data.")
    uncovered = dict.fromkeys(
        edge.owner for edge in edges if edge.node in workload.layers and edge.tensor not in ranges
    )
    if uncovered:
        log.warning("%s. These layers stay in float: %s.", coverage, listing(uncovered))
    else:
        log.info("%s.", coverage)
    return Recipe(start.plan.with_float(dict.fromkeys(uncovered, _UNCACHED)), "cache", ranges)
