"""The work of a build, in order: load, reduce precision, compile, check, write."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtkit import __version__
from trtkit.calibrators.native import NativeCalibration
from trtkit.core import files, names
from trtkit.core.record import Record, write_engine
from trtkit.core.results import Int8Summary
from trtkit.evaluation.engine_check import check_engine
from trtkit.execution.onnx_runner import CannotRun
from trtkit.execution.workload import Workload, prepare
from trtkit.graph.edit import all_values, name_of, tensors
from trtkit.graph.inference import is_standard
from trtkit.graph.load import model_files
from trtkit.graph.save import save_model, serialized
from trtkit.pipeline.advice import TIMING_ONLY
from trtkit.pipeline.reduction import Reduction
from trtkit.pipeline.reuse import Request
from trtkit.plugins.equivalents import plugin_nodes
from trtkit.quantization.smoothing import rescaled_name
from trtkit.runtime.backend import Backend
from trtkit.runtime.compile import Job, WeakTyping, compile_engine
from trtkit.runtime.plugins import load_plugins, require_ops
from trtkit.runtime.target import usable_gpu

log = logging.getLogger(__name__)


def make_engine(request: Request, backend: Backend) -> Record:
    precision, options, check = request.precision, request.options, request.check
    sources = model_files(request.model, request.weights)
    # A cache that exists may be only read, and so may lie in a read-only folder.
    new_cache = precision.calib_cache if precision.calib_cache and not Path(precision.calib_cache).is_file() else None
    files.require_outputs([request.output, request.save_onnx, new_cache], sources)
    key, before = request.inputs_key(sources), request.outputs_key()

    workload = prepare(request.model, request.weights, precision, request.data, request.shapes, options)
    load_plugins(backend, options.plugins)
    plugin_nodes(workload.model, options.plugins)  # names an ill-suited attribute, where the parser would not
    require_ops(backend, {node.op_type for node in workload.model.graph.all_nodes() if not is_standard(node)})
    debugged = names.select(options.debug_tensors, list(tensors(workload.model)), "--debug-tensor", "tensor")

    reduction = Reduction(workload, precision, check, key["model"])
    on_engine = _checks_on_engine(request, reduction)
    reduction.run(simulate=not on_engine)
    if request.data is not None and precision.label == "FP32" and reduction.check_data is None:
        log.info("An FP32 build is not checked on the data unless it has a gate or --check-on engine.")

    weak = not backend.can.strong_typing or reduction.native or options.dla_core is not None
    model = reduction.portable() if weak else reduction.typed()
    native = _native_calibration(backend, reduction) if reduction.native else None
    label = _label(model, reduction, weak)
    timing_only = reduction.timing_only
    with serialized(model) as source:
        job = Job(
            source,
            workload.profiles,
            options,
            name=TIMING_ONLY if timing_only else f"trtkit {label}",
            weak_typing=_weak_typing(model, reduction) if weak else None,
            debug_tensors=[*debugged, *map(rescaled_name, debugged)],
            shape_values=_shape_values(workload),
            prepare=native.attach if native else None,
        )
        compiled = compile_engine(backend, job)
    if unmarked := [name for name in debugged if name not in compiled.debug_tensors]:
        log.warning("TensorRT cannot mark inputs, constants or shapes for debugging: %s.", names.listing(unmarked))

    if on_engine and reduction.check_data is not None:
        _check_on_engine(compiled.serialized, reduction)

    if request.save_onnx:
        if timing_only:
            model.graph.name = TIMING_ONLY
        save_model(model, request.save_onnx)
    reduction.save_cache(native.produced if native else None)
    key |= request.outputs_key()
    if reduction.cached:  # what was read counts, though another build may have replaced it since
        key["calib_cache"] = before["calib_cache"]
    record = Record(
        plan_sha256=hashlib.sha256(compiled.serialized).hexdigest(),
        trtkit=__version__,
        model=str(request.model.resolve()),
        target=request.target,
        precision=label,
        timing_only=timing_only,
        data=workload.data.description if reduction.check_data is not None else None,
        profiles=tuple({name: str(ranges) for name, ranges in profile.items()} for profile in workload.profiles),
        int8=_native_summary(reduction) if native else reduction.summary,
        fp32_nodes=reduction.fp32_nodes,
        accuracy=reduction.accuracy,
        plugins=tuple(request.settings()["options"]["plugins"]),
        debug_tensors=compiled.debug_tensors,
        dla_core=options.dla_core,
        model_files=() if request.weights else tuple(_relative(path, request) for path in sources[1:]),
        settings=request.settings(),
        key=key,
    )
    write_engine(request.output, compiled.serialized, record)
    return record


def _relative(path: files.PathLike, request: Request) -> str:
    return os.path.relpath(path, request.model.parent).replace(os.sep, "/")


def _label(model: ir.Model, reduction: Reduction, weak: bool) -> str:
    """What the engine computes in, which is not always what was asked: a model may be in half precision already."""
    types, asked = {value.dtype for value in all_values(model)}, reduction.label.split("+")
    present = {
        "INT8": "INT8" in asked,
        "FP16": ir.DataType.FLOAT16 in types or (weak and "FP16" in asked),
        "BF16": ir.DataType.BFLOAT16 in types or (weak and "BF16" in asked),
    }
    if (half := reduction.precision.half) and not present[half.upper()]:
        log.warning("No layer runs in %s: every node is kept in FP32, or has another type.", half.upper())
    return "+".join(filter(present.get, present)) or "FP32"


def _checks_on_engine(request: Request, reduction: Reduction) -> bool:
    if not usable_gpu(request.target, request.options.device):
        return False
    if reduction.native or request.check.check_on != "auto":
        return reduction.native or request.check.check_on == "engine"
    # Past NMS, a plugin or not, the slightest change reorders the outputs. What goes into it compares better.
    return not (reduction.workload.unchecked and reduction.workload.checked)


def _check_on_engine(plan: bytes, reduction: Reduction) -> None:
    assert reduction.check_data is not None
    check = reduction.check
    try:
        accuracy = check_engine(plan, reduction.workload, reduction.check_data, check.mask, reduction.held_out)
    except CannotRun as error:
        if check.gated or check.check_on == "engine":
            raise
        log.warning("Accuracy is not checked: %s", error)
    else:
        reduction.judge(accuracy)


def _weak_typing(model: ir.Model, reduction: Reduction) -> WeakTyping:
    """Precision as builder flags. Whatever must not be half precision is pinned."""
    nodes = {name_of(node): node for node in model.graph.all_nodes()}
    flags = reduction.label.split("+") if reduction.label != "FP32" else []
    # A quantized layer takes its precision from its Q/DQ pairs.
    quantized = {
        name for name, node in nodes.items() if any(n.op_type == "DequantizeLinear" for n in node.predecessors())
    }
    pinned = reduction.pinned(model)
    if "FP16" not in flags and any(value.dtype == ir.DataType.FLOAT16 for value in all_values(model)):
        flags.append("FP16")
        pinned = {name for name, node in nodes.items() if node.outputs[0].dtype == ir.DataType.FLOAT}
    if reduction.native:
        pinned |= reduction.selection.not_int8.keys()
    return WeakTyping(flags, pinned - quantized, nodes.keys())


def _native_calibration(backend: Backend, reduction: Reduction) -> NativeCalibration:
    workload, cached = reduction.workload, reduction.cached
    if cached and cached.recipe:
        log.warning("TensorRT's calibrator takes only the cache's ranges, and not its repairs or float layers.")
    minmax = reduction.precision.method == "max" or (cached is not None and "MinMax" in cached.cache.header)
    return NativeCalibration(
        backend,
        None if cached else reduction.fit_data,
        {name: ranges.opt for name, ranges in workload.profiles[0].items()},
        algorithm="minmax" if minmax else "entropy2",
        cache=cached.cache if cached else None,
        device=workload.options.device,
    )


def _native_summary(reduction: Reduction) -> Int8Summary:
    source = "cache" if reduction.cached else "random data" if reduction.timing_only else "data"
    samples = reduction.cached.samples if reduction.cached else len(reduction.fit_data)
    return Int8Summary("native", source, samples, None, None, float_nodes=reduction.selection.not_int8)


def _shape_values(workload: Workload) -> dict[str, Any]:
    """The values of small integer inputs, in case the parser takes one for a shape."""
    graph, first = workload.model.graph, workload.profiles[0]
    small = [
        name_of(value)
        for value in graph.inputs
        if value.dtype in (ir.DataType.INT32, ir.DataType.INT64) and len(first[name_of(value)].opt) <= 1
    ]
    if not small or workload.data.synthetic:
        return {}
    feed = workload.data.feed({name: ranges.opt for name, ranges in first.items()})
    return {name: feed[name].reshape(-1).tolist() for name in small}
