"""From a float model to a reduced-precision one that is ready to be checked."""

from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from trtkit.calibrators.cache import TextCache, render
from trtkit.calibrators.companion import HEADER, write_cache
from trtkit.core.errors import InputError
from trtkit.core.names import suggest
from trtkit.data.dataset import Dataset
from trtkit.execution.workload import Workload
from trtkit.graph.edit import input_specs, tensors
from trtkit.graph.origins import origins_of
from trtkit.graph.parser_forms import for_every_parser
from trtkit.pipeline.caching import provenance_of, usable_cache
from trtkit.pipeline.coverage import with_uncompared_in_fp32
from trtkit.pipeline.peaks import with_peaks
from trtkit.pipeline.planning import plan_precision, require_io_in_range, with_fp32_nodes
from trtkit.pipeline.recipes import Calibration, needs_calibration, obtain_recipe, starting_recipe
from trtkit.pipeline.replaying import replay
from trtkit.pipeline.sample_sets import SampleSets, divide_samples, without_check
from trtkit.pipeline.translation import for_original
from trtkit.quantization.dialect import Dialect
from trtkit.quantization.existing import is_quantized, is_timing_only, mark_timing_only
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import portable_model, typed_model
from trtkit.spec.build import BuildSpec

_NOISE = "An accuracy gate on a quantized model means nothing on random data. Give --images or --data."


@dataclass(frozen=True)
class Candidate:
    """One way to build a model. `samples` is None for an FP32 build with nothing to check."""

    workload: Workload
    recipe: Recipe
    calibration: Calibration
    samples: SampleSets | None

    @property
    def check_data(self) -> Dataset | None:
        return self.samples.check if self.samples else None

    @property
    def timing_only(self) -> bool:
        return self.calibration.source == "random data" or is_timing_only(self.workload.model)

    @property
    def fp32_nodes(self) -> dict[str, str]:
        """The user's nodes that are kept out of half precision, with the reasons."""
        return origins_of(self.workload.model).by_original(self.recipe.plan.fp32_nodes)

    @cached_property
    def typed(self) -> ir.Model:
        """The model for strong typing."""
        return self._finished(typed_model(self.workload.model, self.recipe))

    def portable(self) -> ir.Model:
        """The model for the builder's precision flags."""
        return self._finished(portable_model(self.workload.model, self.recipe))

    def _finished(self, model: ir.Model) -> ir.Model:
        if self.timing_only:
            mark_timing_only(model)
        return for_every_parser(model)


def reduce_precision(spec: BuildSpec, workload: Workload, dialect: Dialect) -> Candidate:
    """Plan, calibrate, and then keep in FP32 what half precision cannot hold."""
    if spec.plan:
        _require_checkable(spec, workload, bool(spec.precision.quantized))
        return Candidate(workload, *replay(spec, workload))
    precision, check = spec.precision, spec.check
    plan = plan_precision(workload, precision, dialect)
    _require_checkable(spec, workload, plan.needs_ranges)
    start = starting_recipe(workload, plan, precision)
    if precision.label == "FP32" and not (plan.half or plan.half_io) and not check.gated and check.check_on != "engine":
        return Candidate(workload, start, Calibration("given ranges"), None)
    cached = usable_cache(spec, workload) if plan.needs_ranges else None
    fitted = needs_calibration(spec, workload, start)
    if check.gated and fitted and not (cached or spec.has_real_data):
        raise InputError(_NOISE)
    if plan.needs_ranges and not spec.has_real_data and spec.validation is None and (cached or not fitted):
        samples = without_check(spec, workload)
    else:
        samples = divide_samples(spec, workload, fitted, cached)
    if plan.half_io and spec.has_real_data:
        require_io_in_range(workload, samples.calibration)
    start = replace(start, plan=with_uncompared_in_fp32(start.plan, workload, check, samples.judge))
    recipe, calibration = obtain_recipe(spec, workload, start, cached, samples.calibration)
    return _with_half_planned(spec, Candidate(workload, recipe, calibration, samples))


def recalibrated(spec: BuildSpec, candidate: Candidate) -> Candidate | None:
    """The candidate with new ranges and repairs from its calibration samples, if the old came from data."""
    workload, recipe, samples = candidate.workload, candidate.recipe, candidate.samples
    if candidate.calibration.source != "data" or samples is None:
        return None
    start = Recipe(recipe.plan, spec.precision.method, dict(spec.precision.tensor_ranges))
    recipe, calibration = obtain_recipe(spec, workload, start, None, samples.calibration)
    return _with_half_planned(spec, replace(candidate, recipe=recipe, calibration=calibration))


def _with_half_planned(spec: BuildSpec, candidate: Candidate) -> Candidate:
    """The nodes that the plan already has in FP32 stay there."""
    workload, plan = candidate.workload, candidate.recipe.plan
    if not plan.half or candidate.samples is None:
        return candidate
    calibration = with_peaks(workload, candidate.calibration, candidate.samples.calibration)
    fp32_nodes = {**plan.fp32_nodes, **with_fp32_nodes(plan, workload, spec.precision, calibration.peaks).fp32_nodes}
    recipe = replace(candidate.recipe, plan=replace(plan, fp32_nodes=fp32_nodes))
    return replace(candidate, recipe=recipe, calibration=calibration)


def _require_checkable(spec: BuildSpec, workload: Workload, quantizing: bool) -> None:
    check, model = spec.check, workload.model
    if check.gated and is_timing_only(model):
        raise InputError(
            "The model was calibrated on random data, so an accuracy gate on it means nothing. "
            "Start from the float model, with --images or --data."
        )
    inputs = [each.name for each in input_specs(model)]
    if check.mask is not None and check.mask not in inputs:
        raise InputError(f"--mask '{check.mask}' names no input of the model. {suggest(check.mask, inputs)}")
    if spec.has_real_data or spec.validation is not None:
        return
    if check.gated and (quantizing or is_quantized(model)):
        raise InputError(_NOISE)
    if check.max_drop is not None or spec.task.labels or spec.task.metric:
        raise InputError("--max-drop, --labels and --metric mean nothing on random data. Give --images or --data.")


def save_cache(spec: BuildSpec, candidate: Candidate, native_text: str | None = None) -> None:
    """Only a fresh calibration on real data is written. `native_text` is the cache that TensorRT made."""
    workload, recipe, calibration = candidate.workload, candidate.recipe, candidate.calibration
    path, text = spec.precision.calib_cache, native_text
    if path is None or calibration.cached or candidate.timing_only:
        return
    if recipe.plan.quantized:
        known = tensors(workload.original)
        text = render(TextCache(HEADER, {name: limit for name, limit in recipe.ranges.items() if name in known}))
    if text is not None:
        stored = for_original(recipe, workload) if recipe.plan.quantized else None
        write_cache(path, text, provenance_of(spec, workload), stored, calibration.peaks, calibration.samples)
