"""Compiling: from a candidate to an engine, in the form that this TensorRT takes."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from trtkit.calibrators.native import NativeCalibration
from trtkit.core import names
from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.core.record import Target
from trtkit.core.shapes import opt_shapes
from trtkit.evaluation.decoding.attach import with_ends
from trtkit.execution.engine_runner import parser_source
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of, tensors
from trtkit.graph.layers import side_share
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.ends import outer, outer_profiles
from trtkit.pipeline.preflight.refusals import require_supported
from trtkit.pipeline.weak_typing import weak_typing, without_unsafe_pins
from trtkit.plugins.equivalents import plugin_nodes
from trtkit.quantization.dialect import Dialect, dialect_of
from trtkit.quantization.existing import TIMING_ONLY
from trtkit.quantization.formats import FP16, INT8, Format, formats_in, label_of
from trtkit.quantization.plan import Plan
from trtkit.quantization.smoothing import rescaled_name
from trtkit.runtime.backend import Backend
from trtkit.runtime.building.compile import Job, NetworkTensors, compile_engine
from trtkit.runtime.inference.inspector import has_int8_layer, layer_information
from trtkit.runtime.inference.loading import load_engine
from trtkit.runtime.plugins.registry import load_plugins
from trtkit.runtime.target import for_formats, target_of
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)

_TYPING = {True: "builder flags", False: "strong typing"}
AUX_STREAMS = 3  # for four branches at once. Each costs memory, since branches that overlap cannot share theirs
# Of the convolutions. YOLOv8n has a fifth beside its longest chain and gains 12%, and YOLOX-nano a quarter and 22%.
LEAST_SIDE_SHARE = 1 / 6


@dataclass(frozen=True)
class Built:
    """An engine, and the model that TensorRT was given. `native_cache` is what its own calibrator wrote."""

    engine: bytes
    model: ir.Model
    precision: str
    debug_tensors: tuple[str, ...]
    native_cache: str | None
    tensors: NetworkTensors


def require_buildable(workload: Workload, backend: Backend) -> None:
    """Fail before calibration on a node that cannot be built, or on a debug tensor that the model lacks."""
    model, options = workload.model, workload.options
    load_plugins(backend, options.plugins)
    plugin_nodes(model, options.plugins)  # names an ill-suited attribute, where the parser would not
    require_supported(outer(workload), backend)
    _debug_tensors(model, options)


def compile_candidate(spec: BuildSpec, candidate: Candidate, backend: Backend) -> Built:
    """Build with the typing that this TensorRT does best, and if that fails, with its other."""
    weak, *others = _typings(spec.options, candidate, backend)
    try:
        return _compile(spec, candidate, backend, weak)
    except TrtkitError as error:
        if not others or isinstance(error, UnsupportedError):
            raise
        log.info("The build with %s failed. Trying %s.", _TYPING[weak], _TYPING[not weak])
        try:
            built = _compile(spec, candidate, backend, not weak)
        except TrtkitError:
            raise type(error)(f"{error} It fails with {_TYPING[not weak]} too.") from error
        log.warning("The engine is built with %s, since %s failed: %s", _TYPING[not weak], _TYPING[weak], error)
        return built


def _typings(options: BuilderOptions, candidate: Candidate, backend: Backend) -> list[bool]:
    """Return whether to use builder flags, for each way of building that is worth a try, the best first."""
    can, plan = backend.can, candidate.recipe.plan
    if not can.precision_flags:  # as on 11, where DLA is strongly typed too
        return [False]
    if not can.strong_typing or plan.implicit or options.dla_core is not None:
        return [True]
    # Flags only permit a format. That does for these two, whose kernels TensorRT has long chosen among.
    held = {each for each in formats_in(candidate.workload.model) if each.granularity}
    weak = can.prefers_flags and {*held, *plan.formats, plan.half} <= {INT8, FP16, None}
    return [weak, not weak]


def _compile(spec: BuildSpec, candidate: Candidate, backend: Backend, weak: bool) -> Built:
    workload, plan, options = candidate.workload, candidate.recipe.plan, spec.options
    model = candidate.portable() if weak else candidate.typed
    if (safe := without_unsafe_pins(model, plan, workload.ends, backend)) is not plan:
        plan, model = safe, replace(candidate, recipe=replace(candidate.recipe, plan=safe)).portable()
    if options.max_aux_streams is None and options.dla_core is None and takes_streams(workload, dialect_of(backend)):
        options = replace(options, max_aux_streams=AUX_STREAMS)
    formats = built_formats(model, plan, weak)
    model = with_ends(model, workload.ends)
    native = _native_calibration(spec, candidate, backend) if plan.implicit else None
    debugged = _debug_tensors(workload.model, options)
    with parser_source(model, backend) as source:
        job = Job(
            source,
            outer_profiles(workload.profiles, workload.ends.front),
            _for_able_gpus(options, backend, formats),
            name=TIMING_ONLY if candidate.timing_only else f"trtkit {label_of(formats)}",
            weak_typing=weak_typing(workload, model, plan, formats, backend) if weak else None,
            debug_tensors=[*debugged, *map(rescaled_name, debugged)],
            shape_values=_shape_values(workload),
            prepare=native.attach if native else None,
            sparse_weights=spec.precision.sparsity,
        )
        compiled = compile_engine(backend, job)
    if native and _chose_no_int8(compiled.serialized, options):
        formats -= {INT8}
    if unmarked := [name for name in debugged if name not in compiled.debug_tensors]:
        log.warning("TensorRT cannot mark inputs, constants or shapes for debugging: %s.", names.listing(unmarked))
    return Built(
        compiled.serialized,
        model,
        label_of(formats),
        compiled.debug_tensors,
        native.produced if native else None,
        compiled.tensors,
    )


def takes_streams(workload: Workload, dialect: Dialect) -> bool:
    """Return whether the model gets auxiliary streams by default."""
    if not (dialect.needs_streams and workload.options.optimize):
        return False
    convolutions = {name: layer for name, layer in workload.layers.items() if layer.is_convolution}
    return side_share(workload.model, convolutions) > LEAST_SIDE_SHARE


def _for_able_gpus(options: BuilderOptions, backend: Backend, formats: set[Format]) -> BuilderOptions:
    """Return the options with the GPUs that the record will name, where the formats rule out some of the usual ones."""
    if not backend.can.target_gpus:
        return options
    usual = target_of(backend, options)
    able = for_formats(usual, backend, options, list(map(str, formats)))
    return options if able == usual else replace(options, target_gpus=able.compute_capabilities)


def target_for(workload: Workload, backend: Backend, target: Target) -> Target:
    """Return the target with only the GPUs that can run what a model that is already quantized holds."""
    return for_formats(target, backend, workload.options, list(map(str, formats_in(workload.model))))


def _chose_no_int8(serialized: bytes, options: BuilderOptions) -> bool:
    """Return whether an engine has no INT8 layer. After its own calibration, TensorRT takes only those that pay."""
    if options.dla_core is not None:  # whose layers are opaque
        return False
    with closing(load_engine(serialized, options)) as engine:
        found = has_int8_layer(layer_information(engine))
    if found is None:
        log.warning("The engine has no layer detail, so nothing shows that TensorRT chose INT8 for any layer.")
    return found is False


def built_formats(model: ir.Model, plan: Plan, weak: bool = False) -> set[Format]:
    """Return what the model computes in, which may not be what was asked. Under `weak` typing, flags count too."""
    formats = formats_in(model) | ({INT8} if plan.implicit else set())
    if plan.half and weak:
        formats.add(plan.half)
    elif plan.half and plan.half not in formats:
        log.warning("No layer runs in %s: every node is kept in FP32, or has another type.", plan.half)
    return formats


def _debug_tensors(model: ir.Model, options: BuilderOptions) -> list[str]:
    return names.select(options.debug_tensors, list(tensors(model)), "--debug-tensor", "tensor")


def _native_calibration(spec: BuildSpec, candidate: Candidate, backend: Backend) -> NativeCalibration:
    cached, splits = candidate.calibration.cached, candidate.splits
    if cached and cached.recipe:
        log.warning("TensorRT's calibrator takes only the cache's ranges, and not its corrections or float layers.")
    minmax = spec.precision.method == "max" or (cached is not None and "MinMax" in cached.text.header)
    return NativeCalibration(
        backend,
        splits.calibration.frames if splits and not cached else None,
        opt_shapes(outer(candidate.workload).profiles[0]),
        algorithm="minmax" if minmax else "entropy2",
        cache=cached.text if cached else None,
        device=spec.options.device,
    )


def _shape_values(workload: Workload) -> dict[str, Any]:
    """Return the values of small integer inputs, in case the parser takes one for a shape."""
    graph, first = workload.model.graph, workload.profiles[0]
    small = [
        name_of(value)
        for value in graph.inputs
        if value.dtype in (ir.DataType.INT32, ir.DataType.INT64) and len(first[name_of(value)].opt) <= 1
    ]
    if small and workload.data.synthetic:
        small = [name for name in small if name in getattr(workload.source, "feed", ())]
    if not small:
        return {}
    feed = workload.data.feed(opt_shapes(first))
    return {name: feed[name].reshape(-1).tolist() for name in small}
