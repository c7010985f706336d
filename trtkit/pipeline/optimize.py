"""Optimizing: running the passes, and keeping those that leave the model's answers as they were."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from trtkit.core import names, progress
from trtkit.core.arrays import Arrays
from trtkit.core.errors import InputError, TrtkitError
from trtkit.data.samples import is_mask
from trtkit.execution.equivalence import OutputCheck
from trtkit.execution.workload import Workload
from trtkit.graph.edit import tensors
from trtkit.graph.opsets import upgrade
from trtkit.graph.passes import LEAST_OPSET, PASSES, Pass
from trtkit.pipeline.storage.tuned_plan import read_plan
from trtkit.quantization.dialect import Dialect
from trtkit.spec.build import BuildSpec

log = logging.getLogger(__name__)

SAMPLES = 2  # one would hide a rewrite that mixes up the batch


def optimize(spec: BuildSpec, workload: Workload, dialect: Dialect, passes: Sequence[Pass] = PASSES) -> Workload:
    """Return the workload with its model rewritten for speed."""
    # TensorRT's own calibrator works on the user's tensors, and DLA has no use for the GPU's fast forms.
    if not spec.options.optimize or spec.precision.calibrator == "native" or spec.options.dla_core is not None:
        return workload
    if spec.plan:
        chosen = read_plan(spec.plan).passes
        passes = [each for each in passes if each.id in chosen]
    try:
        start = upgrade(workload.model, LEAST_OPSET)
    except InputError as error:
        log.info("The model is not optimized. %s", error)
        return workload
    kept = {*_named_tensors(spec, workload.model), *workload.checked}
    reduced = spec.precision.label != "FP32" or bool(workload.half_nodes)

    def apply(each: Pass, model: ir.Model) -> tuple[ir.Model, int]:
        return each.apply(model, kept, dialect.opset, reduced)

    model, rewrites = _run(passes, start, apply, lambda _: None)
    if not rewrites:
        return workload
    check = _output_check(spec, workload)
    # Only if something has gone wrong is each pass worth a run of its own.
    if check.fault(model):
        if fault := check.fault(start):
            log.warning("The model is not optimized, since moving it to opset %d %s.", LEAST_OPSET, fault)
            return workload
        model, rewrites = _run(passes, start, apply, check.fault)
    return replace(workload, model=model, rewrites={**workload.rewrites, **rewrites}) if rewrites else workload


def passes_of(workload: Workload) -> list[Pass]:
    """Return the passes that have rewritten the workload's model."""
    return [each for each in PASSES if each.name in workload.rewrites]


def _named_tensors(spec: BuildSpec, model: ir.Model) -> list[str]:
    globs = spec.options.debug_tensors
    return [
        *spec.precision.tensor_ranges,
        *(name for name in tensors(model) if any(names.fits(name, g) for g in globs)),
    ]


def _run(
    passes: Sequence[Pass],
    model: ir.Model,
    apply: Callable[[Pass, ir.Model], tuple[ir.Model, int]],
    fault_of: Callable[[ir.Model], str | None],
) -> tuple[ir.Model, dict[str, int]]:
    rewrites = {}
    for each in progress.each("Optimizing the graph", passes):
        try:
            rewritten, count = apply(each, model)
        except Exception as error:  # on a graph that it cannot handle, a library may raise anything
            log.warning("The rewrite of %s is dropped, since it failed: %s", each.name, error)
            continue
        if count and (fault := fault_of(rewritten)):
            log.warning("The rewrite of %s is dropped, since it %s.", each.name, fault)
        elif count:
            model, rewrites[each.name] = rewritten, count
    return model, rewrites


def _output_check(spec: BuildSpec, workload: Workload) -> OutputCheck:
    feed = cache(partial(_first_samples, workload))

    def outputs(model: ir.Model) -> Arrays:
        if not workload.checked:
            raise TrtkitError("Its outputs come from a plugin.")
        return workload.runner(model, workload.checked).run(feed())

    return OutputCheck(workload.model, outputs, "optimized", by_channel=True, real_data=spec.has_real_data)


def _first_samples(workload: Workload) -> Arrays:
    data = workload.data
    feed = next(data.subset(range(min(SAMPLES, len(data)))).batches(SAMPLES)).feed
    for name, array in feed.items():
        if data.synthetic and is_mask(name) and array.ndim == 2:  # random data has no padding to try a mask on
            array[:, max(1, array.shape[1] * 3 // 4) :] = 0
    return feed
