"""Builder options as settings of TensorRT's builder config."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from trtkit.core.threads import thread_count
from trtkit.runtime.backend import Backend
from trtkit.runtime.target import rtx_capabilities, target_of
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)


def _compatibility_level(options: BuilderOptions) -> str:
    return options.hardware_compatibility.upper().replace("-", "_")


def require_options(backend: Backend, options: BuilderOptions) -> None:
    """Fail by name on an option that this TensorRT lacks. It is quick, so that it can come before calibration."""
    trt, can = backend.trt, backend.can
    if options.timing_cache:
        backend.require(can.timing_cache, "--timing-cache", "It times no kernels while building, so leave that out")
    if options.version_compatible:
        # RTX has the flag, but not the lean runtime that goes into the engine.
        present = hasattr(trt.BuilderFlag, "VERSION_COMPATIBLE") and backend.name != "rtx"
        backend.require(present, "--version-compatible")
    if options.hardware_compatibility != "none":
        present = hasattr(trt.HardwareCompatibilityLevel, _compatibility_level(options)) and not can.target_gpus
        remedy = "Use --target-gpu" if can.target_gpus else "Use ampere-plus"
        backend.require(present, f"--hardware-compatibility {options.hardware_compatibility}", remedy)
    if options.debug_unfused:
        backend.require(can.unfused_debug_tensors, "--debug-unfused", "Use --debug-tensor, or TensorRT 10.12 or later")
    if options.dla_core is not None:
        backend.require(can.dla, "--dla-core")


def configure(backend: Backend, builder: Any, config: Any, options: BuilderOptions) -> None:
    """Set the builder's config from the options, and fail on one that this TensorRT lacks."""
    require_options(backend, options)
    trt = backend.trt
    builder.max_threads = thread_count()  # 8.6 compiles for a minute on each shape of INT8 product with a rescaled GELU
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.max_aux_streams is not None:
        config.max_aux_streams = options.max_aux_streams
    if not options.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        # pip keeps the lean runtime in a package of its own, where the builder finds it only once it is loaded.
        with suppress(ImportError):
            import_module("tensorrt_lean_libs")
    if options.hardware_compatibility != "none":
        config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, _compatibility_level(options))
    if options.layer_detail:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if backend.can.target_gpus and options.target_gpus:
        chosen = target_of(backend, options).compute_capabilities
        config.num_compute_capabilities = len(chosen)
        for index, capability in enumerate(chosen):
            member = getattr(trt.ComputeCapability, rtx_capabilities(backend)[capability])
            backend.require(config.set_compute_capability(member, index), f"a target {capability}")
    if options.dla_core is not None:
        cores = builder.num_DLA_cores
        backend.require(options.dla_core < cores, f"DLA core {options.dla_core} here", f"This machine has {cores}")
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = options.dla_core
        if options.gpu_fallback:
            config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


def pin_to_fp32(
    backend: Backend, network: Any, config: Any, pinned: Mapping[str, Collection[str]], nodes: Collection[str]
) -> None:
    """Keep nodes in FP32 in a weakly typed network, with the constants and reshapes that the parser adds for them.

    `pinned` has each node's outputs, since TensorRT 8.6 does not name a LayerNormalization's layer after its node.
    """
    if not pinned or not backend.can.precision_flags:
        return
    trt = backend.trt
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    needed = {tensor for outputs in pinned.values() for tensor in outputs}
    for layer in map(network.get_layer, reversed(range(network.num_layers))):
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        added_for_pinned = layer.name not in nodes and any(tensor.name in needed for tensor in outputs)
        if not (layer.name in pinned or added_for_pinned):
            continue
        if layer.type in (trt.LayerType.QUANTIZE, trt.LayerType.DEQUANTIZE):
            continue
        if layer.type == trt.LayerType.TOPK:  # whose second output has the indices
            outputs = outputs[:1]
        if any(tensor.dtype != trt.DataType.FLOAT or tensor.is_shape_tensor for tensor in outputs):
            continue
        layer.precision = trt.DataType.FLOAT
        for index in range(len(outputs)):
            layer.set_output_type(index, trt.DataType.FLOAT)
        needed |= {tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None}


def pin_to_fp16(backend: Backend, network: Any, config: Any, pinned: Collection[str]) -> None:
    """Keep these nodes' own layers in FP16 in a weakly typed network."""
    if not pinned or not backend.can.precision_flags:
        return
    trt = backend.trt
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in pinned and layer.get_output(0).dtype == trt.DataType.FLOAT:
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
            layer.precision = trt.DataType.HALF
            layer.set_output_type(0, trt.DataType.HALF)


def drop_missing_libraries(backend: Backend, config: Any, errors: Collection[str]) -> bool:
    """Turn cuBLAS and cuDNN off if the errors say that they do not load, and return whether that was done.

    TensorRT 8.6 loads them for any network with a plugin, though few plugins call them.
    """
    if not any(re.search("cublas|cudnn", error, re.I) and "load" in error.lower() for error in errors):
        return False
    sources = backend.trt.TacticSource.__members__
    external = sum(1 << int(source) for name, source in sources.items() if name.startswith(("CUBLAS", "CUDNN")))
    if not config.get_tactic_sources() & external:
        return False
    log.warning("cuBLAS or cuDNN does not load, so the engine is built without them. A plugin that needs them fails.")
    return bool(config.set_tactic_sources(config.get_tactic_sources() & ~external))
