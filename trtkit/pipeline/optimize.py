"""Optimizing: running the passes, and keeping those that leave the model's answers as they were."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from trtkit.graph.passes.rewriter import Setting
from trtkit.pipeline.storage.tuned_plan import read_plan
from trtkit.quantization.dialect import Dialect
from trtkit.spec.build import BuildSpec

log = logging.getLogger(__name__)

SAMPLES = 2  # one would hide a rewrite that mixes up the batch
# The relative error that a rewrite which is not exact may add: a fiftieth of the loss that a cosine of 0.99 allows.
# GELU's Tanh form adds 0.0014 to 0.0047 to transformers, about as much as FP16 itself, and 0.011 to ConvNeXt-T.
MOST_ERROR = 0.02
GATE_SHARE = 0.25  # of --max-error, which then adds 3% to an independent error that is at the gate


@dataclass(frozen=True)
class _Rewritten:
    by: Pass
    model: ir.Model
    count: int


def optimize(spec: BuildSpec, workload: Workload, dialect: Dialect, passes: Sequence[Pass] = PASSES) -> Workload:
    """Return the workload with its model rewritten for speed."""
    # TensorRT's own calibrator works on the user's tensors, and DLA has no use for the GPU's fast forms.
    if not spec.options.optimize or spec.precision.calibrator == "native" or spec.options.dla_core is not None:
        return workload
    if spec.plan:
        chosen = read_plan(spec.plan).passes
        passes = [each for each in passes if each.id in chosen]
    else:
        passes = [each for each in passes if each.needs in (None, *dialect.forms)]
    try:
        start = upgrade(workload.model, LEAST_OPSET)
    except InputError as error:
        log.info("The model is not optimized. %s", error)
        return workload
    kept = {*_named_tensors(spec, workload.model), *workload.checked}
    half = bool(spec.precision.half or workload.half_nodes)
    setting = Setting(kept, dialect.opset, reduced=half or spec.precision.label != "FP32", half=half)
    # With a range of shapes, flattened projections gain nothing.
    vary = workload.shapes_vary
    setting = replace(setting, before_int8=not vary and "int8" in spec.precision.quantized, shapes_vary=vary)
    done = _run(passes, start, setting, lambda _: None)
    if not done:
        return workload
    check = _output_check(spec, workload)
    # Only if something has gone wrong is each pass worth a run of its own.
    if check.fault(next((step.model for step in reversed(done) if step.by.exact), start)):
        if fault := check.fault(start):
            log.warning("The model is not optimized, since moving it to opset %d %s.", LEAST_OPSET, fault)
            return workload
        if not (done := _run(passes, start, setting, check.fault)):
            return workload
    if not done[-1].by.exact and not check.is_within(done[-1].model, _slack(spec)):
        log.info("The rewrite of %s is left out, since it would cost too much accuracy.", done.pop().by.name)
    return replace(
        workload,
        model=next((step.model for step in reversed(done) if not step.by.late), start),
        rewrites={**workload.rewrites, **{step.by.name: step.count for step in done}},
        late_passes=[step.by for step in done if step.by.late],
        setting=setting,
    )


def _slack(spec: BuildSpec) -> float:
    """Return the error that a rewrite which is not exact may add."""
    return min(MOST_ERROR, GATE_SHARE * (math.inf if spec.check.max_error is None else spec.check.max_error))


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
    passes: Sequence[Pass], model: ir.Model, setting: Setting, fault_of: Callable[[ir.Model], str | None]
) -> list[_Rewritten]:
    """Run each pass on the result of the last. The late ones run too, so that the same check covers them."""
    done = []
    for each in progress.each("Optimizing the graph", passes):
        try:
            rewritten, count = each.apply(model, setting)
        except Exception as error:  # on a graph that it cannot handle, a library may raise anything
            log.warning("The rewrite of %s is dropped, since it failed: %s", each.name, error)
            continue
        if count and each.exact and (fault := fault_of(rewritten)):
            log.warning("The rewrite of %s is dropped, since it %s.", each.name, fault)
        elif count:
            done.append(_Rewritten(each, model := rewritten, count))
    return done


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
