"""A recipe as a saved plan, and back."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import fields, replace

from trtkit.calibrators.companion import from_archive, to_archive
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.record import Target
from trtkit.core.serialization import plain, to_json
from trtkit.data.fingerprints import fingerprint
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.pipeline.caching import provenance_of
from trtkit.pipeline.planning import with_fp32_nodes
from trtkit.pipeline.recipes import Calibration
from trtkit.pipeline.sample_sets import SampleSets, divide_samples, without_check
from trtkit.pipeline.saved_plan import SavedPlan, read_plan, read_repairs, write_plan
from trtkit.pipeline.translation import for_optimized, for_original
from trtkit.quantization.formats import FORMATS
from trtkit.quantization.placement import place
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescale
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Check, changed, without_defaults

_REPAIRS = [item.name for item in fields(Recipe) if item.type == Mapping[str, Array]]


def save_plan(
    path: PathLike,
    title: str,
    spec: BuildSpec,
    target: Target,
    workload: Workload,
    recipe: Recipe,
    calibration: Calibration,
    samples: SampleSets,
) -> None:
    plan, original = recipe.plan, for_original(recipe, workload)
    saved = SavedPlan(
        title=title,
        model=provenance_of(spec, workload).model,
        target=target,
        precision=plain(changed(replace(spec.precision, calib_cache=None))),
        rewrites=tuple(workload.rewrites),
        optimization_level=spec.options.optimization_level,
        max_aux_streams=spec.options.max_aux_streams,
        quantized={name: each.name for name, each in plan.quantized.items()},
        float_nodes=dict(plan.float_nodes),
        half=plan.half.name if plan.half else None,
        fp32_nodes=dict(plan.fp32_nodes),
        method=recipe.method,
        ranges=dict(recipe.ranges),
        peaks=dict(calibration.peaks),
        source=calibration.source,
        samples=calibration.samples,
        split=_split_key(spec) if samples.held_out else None,
        helped_choose=samples.helped_choose,
    )
    write_plan(path, saved, {kind: _converted(getattr(original, kind), to_archive) for kind in _REPAIRS})


def _converted(arrays: Mapping[str, Array], convert: Callable[[Array], Array]) -> dict[str, Array]:
    return {name: convert(array) for name, array in arrays.items()}


def _split_key(spec: BuildSpec) -> str:
    """Data with no fingerprint is taken to be the same again."""
    gates = {"max_error", "min_agreement", "max_drop"}
    check = without_defaults(Check, plain(spec.check))
    deciding = [sorted(gates & check.keys()), check.get("check_samples")] if spec.validation is None else None
    return hashlib.sha256(to_json([fingerprint(spec.data), deciding]).encode()).hexdigest()


def judging_samples(spec: BuildSpec, workload: Workload) -> SampleSets:
    """The same for every plan, quantized or not, so that their figures compare."""
    samples = divide_samples(spec, workload, True, None)
    return replace(samples, check=samples.judge)


def replay(spec: BuildSpec, workload: Workload) -> tuple[Recipe, Calibration, SampleSets]:
    """From the spec's plan. Nothing is measured, and the samples only check."""
    assert spec.plan is not None
    saved = read_plan(spec.plan)
    recipe, calibration = saved_recipe(spec, workload, spec.plan, saved)
    if not spec.has_real_data and spec.validation is None:
        return recipe, calibration, without_check(spec, workload)
    samples = judging_samples(spec, workload)
    # Validation data with no other is, as for a cache, taken on trust.
    unseen = not recipe.plan.quantized or not spec.has_real_data or saved.split == _split_key(spec)
    return (
        recipe,
        calibration,
        replace(samples, held_out=samples.held_out and unseen, helped_choose=saved.helped_choose),
    )


def saved_recipe(spec: BuildSpec, workload: Workload, path: PathLike, saved: SavedPlan) -> tuple[Recipe, Calibration]:
    if saved.model != provenance_of(spec, workload).model:
        raise InputError(
            f"{path} was tuned for another model, or with another --freeze or --extra-output. Run `trtkit tune` again."
        )
    named = {*saved.quantized.values(), *filter(None, [saved.half])}
    if unknown := (named - FORMATS.keys()) | (saved.repairs.keys() - set(_REPAIRS)):
        raise InputError(f"{path} uses {listing(sorted(unknown))}, which this trtkit lacks. Upgrade trtkit.")
    plan = Plan(
        quantized={name: FORMATS[each] for name, each in saved.quantized.items()},
        float_nodes=saved.float_nodes,
        half=FORMATS[saved.half] if saved.half else None,
        fp32_nodes=saved.fp32_nodes,
        half_io=spec.precision.io_type == "fp16",
        sparse=spec.precision.sparsity,
    )
    repairs = {kind: _converted(each, from_archive) for kind, each in read_repairs(path, saved).items()}
    stored = Recipe(plan, saved.method, saved.ranges, **repairs)
    recipe = fitted_to(spec, workload, stored, saved.peaks)
    if lacking := unranged(workload, recipe):
        raise InputError(
            f"{path} has no range for {listing(lacking)}, since the model is rewritten otherwise than when it was "
            "tuned. Build with the options that `trtkit tune` printed, or run that again."
        )
    return recipe, Calibration(saved.source, saved.samples, saved.peaks)


def fitted_to(spec: BuildSpec, workload: Workload, recipe: Recipe, peaks: Mapping[str, float]) -> Recipe:
    """A recipe for the user's own layers, made one for this rewriting of the model, which may have other nodes."""
    plan, nodes = recipe.plan, {name_of(node) for node in workload.model.graph.all_nodes()}
    kept = {name: reason for name, reason in plan.fp32_nodes.items() if name in nodes}
    fp32_nodes = {**kept, **with_fp32_nodes(plan, workload, spec.precision, peaks).fp32_nodes} if plan.half else {}
    return replace(for_optimized(recipe, workload), plan=replace(plan, fp32_nodes=fp32_nodes))


def unranged(workload: Workload, recipe: Recipe) -> list[str]:
    """The tensors that the recipe must quantize and has no range for, by their names after rescaling."""
    model = rescale(workload.model, recipe.smoothing, recipe.value_channels)
    return sorted(place(model, recipe.plan).required_tensors - recipe.ranges.keys())
