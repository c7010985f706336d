"""Calibrating: from the float model to a candidate, whose recipe comes from data, a cache or a tuned plan."""

import logging
from dataclasses import replace

from trtkit.core.errors import InputError
from trtkit.core.names import listing, suggest
from trtkit.core.reasons import Reason
from trtkit.data.dataset import Dataset
from trtkit.execution.workload import Workload
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import input_specs, name_of, tensors
from trtkit.pipeline.candidate import Calibration, Candidate
from trtkit.pipeline.peaks import with_peaks
from trtkit.pipeline.planning import plan_precision, require_io_in_range, with_fp32_nodes, with_uncompared_in_fp32
from trtkit.pipeline.restore import restore_cached, restore_tuned
from trtkit.pipeline.scales import with_unscaled_in_float
from trtkit.pipeline.splits import Splits, split_data, splits_for_tuned, without_check
from trtkit.pipeline.storage.cache import CachedCalibration
from trtkit.pipeline.storage.provenance import usable_cache
from trtkit.pipeline.weak_typing import with_products_in_half
from trtkit.quantization.dialect import Dialect
from trtkit.quantization.existing import is_quantized, is_timing_only
from trtkit.quantization.half_ranges import observed_tensors
from trtkit.quantization.placement import place
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.search.calibration import calibrate as search_recipe
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Precision

log = logging.getLogger(__name__)

_NOISE = "An accuracy gate on a quantized model means nothing on random data. Give --images, --data or --text."


def calibrate(spec: BuildSpec, workload: Workload, dialect: Dialect) -> Candidate:
    """Plan the formats, split the data, find the ranges, and then keep in FP32 what half precision cannot hold."""
    precision, check = spec.precision, spec.check
    if spec.plan:
        _require_checkable(spec, workload, bool(precision.quantized))
        tuned, recipe, calibration = restore_tuned(spec, workload, spec.plan)
        return Candidate(workload, recipe, calibration, splits_for_tuned(spec, workload, tuned))
    plan = plan_precision(workload, precision, dialect)
    _require_checkable(spec, workload, plan.needs_ranges and workload.data.timing_only)
    start = _starting_recipe(workload, plan, precision)
    if precision.label == "FP32" and not (plan.half or plan.half_io) and not check.gated and check.check_on != "engine":
        return Candidate(workload, start, Calibration("given ranges"), None)
    cached = usable_cache(spec, workload) if plan.needs_ranges else None
    if plan.quantized and not (spec.has_real_data or cached) and _lacks_ranges(workload, start):
        plan = (start := with_unscaled_in_float(workload, start)).plan
    fitted = _needs_calibration(spec, workload, start)
    if check.gated and fitted and not cached and workload.data.timing_only:
        raise InputError(_NOISE)
    # Ranges that were made for real data need not suit what stands in for it.
    foreign = cached or (plan.needs_ranges and not (fitted or plan.weights_only))
    if foreign and not spec.has_real_data and spec.validation is None:
        if check.gated:
            raise InputError(_NOISE)
        splits = without_check(spec, workload)
    else:
        splits = split_data(spec, workload, fitted, cached)
    if plan.half_io and spec.has_real_data:
        require_io_in_range(workload, splits.calibration)
    start = replace(start, plan=with_uncompared_in_fp32(start.plan, workload, check, splits.test))
    candidate = _candidate(spec, workload, start, cached, splits)
    if not dialect.unsafe_pins:
        return candidate
    plan = with_products_in_half(candidate.recipe.plan, workload, precision)
    return replace(candidate, recipe=replace(candidate.recipe, plan=plan))


def recalibrate(spec: BuildSpec, candidate: Candidate) -> Candidate | None:
    """Return the candidate with new ranges and corrections, or None if its own did not come from data."""
    if candidate.calibration.source not in ("data", "synthetic data") or candidate.splits is None:
        return None
    start = Recipe(candidate.recipe.plan, spec.precision.method, dict(spec.precision.tensor_ranges))
    return _candidate(spec, candidate.workload, start, None, candidate.splits)


def _candidate(
    spec: BuildSpec, workload: Workload, start: Recipe, cached: CachedCalibration | None, splits: Splits
) -> Candidate:
    recipe, calibration = _with_ranges(spec, workload, start, cached, splits.calibration)
    if recipe.plan.half:
        calibration = with_peaks(workload, calibration, splits.calibration, recipe.plan)
        recipe = replace(recipe, plan=with_fp32_nodes(recipe.plan, workload, spec.precision, calibration.peaks))
    return Candidate(workload, recipe, calibration, splits)


def _starting_recipe(workload: Workload, plan: Plan, precision: Precision) -> Recipe:
    """Return the plan with the ranges that the user gave."""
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
    ranged = _without_unranged_attention(workload, start, Reason.UNRANGED)
    return start if _lacks_ranges(workload, ranged) else ranged


def _attention_tensors(workload: Workload) -> dict[str, list[str]]:
    return {block.name: [name_of(value) for *_, value in block.operands] for block in find_attention(workload.model)}


def _without_unranged_attention(workload: Workload, recipe: Recipe, reason: Reason) -> Recipe:
    blocks = _attention_tensors(workload).items()
    unranged = [name for name, own in blocks if name in recipe.plan.quantized and not recipe.ranges.keys() >= set(own)]
    return recipe.with_float(unranged, reason)


def _needs_calibration(spec: BuildSpec, workload: Workload, start: Recipe) -> bool:
    """Return whether data is fitted. Weights in blocks can do without, but GPTQ rounds them better with it."""
    precision, in_blocks = spec.precision, any(format.weights_only for format in start.plan.formats)
    fits_weights = in_blocks and spec.has_real_data and (precision.method == "auto" or bool(precision.calib_cache))
    return fits_weights or _lacks_ranges(workload, start)


def _lacks_ranges(workload: Workload, start: Recipe) -> bool:
    return start.plan.implicit or not place(workload.model, start.plan).required_tensors <= start.ranges.keys()


def _with_ranges(
    spec: BuildSpec, workload: Workload, start: Recipe, cached: CachedCalibration | None, data: Dataset
) -> tuple[Recipe, Calibration]:
    """Give `start` a range for every tensor that it quantizes. TensorRT's own calibrator finds them as it builds."""
    path = spec.precision.calib_cache
    if cached:
        calibration = Calibration("cache", cached.samples, cached.peaks, cached)
        if start.plan.implicit:
            return start, calibration
        recipe = restore_cached(workload, start, cached, str(path))
        return _without_unranged_attention(workload, recipe, Reason.UNCACHED), calibration
    if not _needs_calibration(spec, workload, start):
        if start.plan.weights_only:
            if not spec.has_real_data:
                log.warning("With no data, each weight is rounded to the nearest value. Data makes that far better.")
            return replace(start, method="nearest"), Calibration("the weights")
        return replace(start, method="given"), Calibration("given ranges")
    calibration = Calibration(
        "random data" if data.timing_only else "synthetic data" if data.synthetic else "data", len(data)
    )
    if start.plan.implicit:
        return start, calibration
    # A cache also serves a later build in half precision, which may have no data to find the peaks on.
    watched = observed_tensors(workload.model) if start.plan.half or path else []
    # A cache serves every TensorRT, also one that quantizes attention.
    spare = [name for own in _attention_tensors(workload).values() for name in own if path]
    if path and start.plan.weights_only:  # TensorRT's text format must hold some ranges
        spare += [layer.input for layer in workload.layers.values()]
    spare = [name for name in spare if name not in workload.beyond_cpu]
    recipe, peaks = search_recipe(workload, start, data, spec.precision, spec.check, watched, spare)
    return recipe, replace(calibration, peaks=peaks)


def _require_checkable(spec: BuildSpec, workload: Workload, quantizing: bool) -> None:
    check, model = spec.check, workload.model
    if check.gated and is_timing_only(model):
        raise InputError(
            "The model was calibrated on random data, so an accuracy gate on it means nothing. "
            "Start from the float model, with --images, --data or --text."
        )
    inputs = [each.name for each in input_specs(model)]
    if check.mask is not None and check.mask not in inputs:
        raise InputError(f"--mask '{check.mask}' names no input of the model. {suggest(check.mask, inputs)}")
    if spec.has_real_data or spec.validation is not None:
        return
    if check.gated and (quantizing or is_quantized(model)):
        raise InputError(_NOISE)
    if check.max_drop is not None or spec.task.labels or spec.task.metric:
        raise InputError(
            "--max-drop, --labels and --metric mean nothing on random data. Give --images, --data or --text."
        )
