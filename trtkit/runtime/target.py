"""Which TensorRT and GPUs an engine is built for."""

import re
from collections.abc import Collection
from dataclasses import replace

from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.record import Target
from trtkit.runtime.backend import Backend, load_backend
from trtkit.runtime.cuda.driver import Gpu, find_gpu, require_gpu
from trtkit.runtime.driver_compatibility import driver_problem
from trtkit.spec.options import BuilderOptions

# The first compute capability that has each format.
_FIRST_GPUS = {"BF16": 8.0, "FP8": 8.9, "INT4": 8.0, "FP4": 10.0}
AMPERE = 8.0  # RTX builds for this and later GPUs by default, and for Turing only on request


def rtx_capabilities(backend: Backend) -> dict[str, str]:
    """Return `{"8.6": "SM86", ...}` for every GPU family that this RTX can target."""
    names = [name for name in backend.trt.ComputeCapability.__members__ if re.fullmatch(r"SM\d+", name)]
    return {f"{name[2:-1]}.{name[-1]}": name for name in sorted(names, key=lambda name: int(name[2:]))}


def target_of(backend: Backend, options: BuilderOptions) -> Target:
    """Return the TensorRT and the GPUs to build for: the GPU present, or on RTX those that the options choose."""
    if not backend.can.target_gpus:
        backend.require(not options.target_gpus, "--target-gpu", "It builds for the GPU present, so leave that out")
        gpu = require_gpu(options.device, f"Building with {backend}")
        return Target(
            backend.name, backend.version, (gpu.compute_capability,), gpu.name, options.hardware_compatibility
        )
    known = rtx_capabilities(backend)
    wanted = [_capability(text, options.device) for text in options.target_gpus]
    for capability in wanted:
        backend.require(capability in known, f"a target {capability}", f"--target-gpu takes {', '.join(known)}")
    chosen = [name for name in known if name in wanted or (not wanted and float(name) >= AMPERE)]
    return Target(backend.name, backend.version, tuple(chosen), None, options.hardware_compatibility)


def require_formats(backend: Backend, options: BuilderOptions, formats: Collection[str]) -> None:
    """Fail on a format, such as `FP8`, that this TensorRT lacks, or that the options rule out. It needs no GPU."""
    for format, present in (("FP8", backend.can.fp8), ("INT4", backend.can.int4)):
        if format in formats:
            lack = "an FP8 that gives right answers" if format == "FP8" else format
            backend.require(present, lack, "Use TensorRT 10 or later, or --int8 on the float model")
            if options.dla_core is not None:
                raise UnsupportedError(f"DLA has no {format}. Leave out --dla-core.")
    if "FP8" in formats and options.hardware_compatibility == "ampere-plus":
        raise UnsupportedError("Ampere has no FP8. Leave out --hardware-compatibility ampere-plus.")


def for_formats(target: Target, backend: Backend, options: BuilderOptions, formats: Collection[str]) -> Target:
    """Narrow the target to the GPUs that have the formats. The GPU present, or a named one, must have them."""
    require_formats(backend, options, formats)
    least, format = max(((_FIRST_GPUS[name], name) for name in formats if name in _FIRST_GPUS), default=(0, ""))
    able = tuple(each for each in target.compute_capabilities if float(each) >= least)
    if (lacking := [each for each in target.compute_capabilities if each not in able]) and (
        target.gpu or options.target_gpus or not able
    ):
        gpus = f"{target.gpu} has" if target.gpu else "--target-gpu asks for"
        instead = "--fp16" if format == "BF16" else "--int8"
        raise UnsupportedError(
            f"{format} needs compute capability {least} or later, and {gpus} {' and '.join(lacking)}. "
            f"Build for a later GPU, or use {instead} on the float model."
        )
    return replace(target, compute_capabilities=able)


def _capability(text: str, device: int) -> str:
    if text.strip().lower() == "current":
        return require_gpu(device, "--target-gpu current").compute_capability
    match = re.fullmatch(r"(?:sm_?)?(\d+?)\.?(\d)", text.strip().lower())
    if not match:
        raise InputError(f"--target-gpu takes a compute capability such as 8.9, or `current`, not '{text}'.")
    return ".".join(match.groups())


def usable_gpu(target: Target, device: int) -> Gpu | None:
    """Return the GPU present, if it can run engines built for `target`."""
    gpu = find_gpu(device)
    return None if gpu is None or why_not_here(target, gpu) else gpu


def why_not_here(target: Target, gpu: Gpu) -> str | None:
    """Return why an engine for `target` does not run on this machine's GPU, in sentences."""
    if gpu.compute_capability not in target.compute_capabilities:
        return f"The engine does not run on this machine's {gpu}. It is for {target}."
    problem = driver_problem(load_backend(target.backend))
    return problem and f"The engine does not run here. {problem}"


def for_this_gpu(options: BuilderOptions) -> BuilderOptions:
    """Return the options for an engine that is only to run here, whichever GPUs the user's own is for."""
    return replace(options, target_gpus=["current"] if load_backend(options.backend).can.target_gpus else [])


def why_no_engines(options: BuilderOptions) -> str | None:
    """Return why this TensorRT cannot run engines that it builds for this machine's GPU, if it cannot."""
    if (gpu := find_gpu(options.device)) is None:
        return "this machine has no GPU"
    try:
        backend = load_backend(options.backend)
    except TrtkitError as error:
        return str(error).rstrip(".")
    if backend.can.target_gpus and gpu.compute_capability not in rtx_capabilities(backend):
        return f"{backend} does not support {gpu}"
    problem = driver_problem(backend)
    return problem and problem[0].lower() + problem[1:].rstrip(".")
