"""Which TensorRT and GPUs an engine is built for."""

import re

from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.options import BuilderOptions
from trtkit.core.record import Target
from trtkit.runtime.backend import Backend, load_backend
from trtkit.runtime.driver import Gpu, find_gpu, require_gpu


def rtx_capabilities(backend: Backend) -> dict[str, str]:
    """`{"8.6": "SM86", ...}` for every GPU family that this RTX can target."""
    names = [name for name in backend.trt.ComputeCapability.__members__ if re.fullmatch(r"SM\d+", name)]
    return {f"{name[2:-1]}.{name[-1]}": name for name in sorted(names, key=lambda name: int(name[2:]))}


def target_of(backend: Backend, options: BuilderOptions) -> Target:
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
    # Turing is built for only on request.
    chosen = [name for name in known if name in wanted or (not wanted and float(name) >= 8)]
    return Target(backend.name, backend.version, tuple(chosen), None, options.hardware_compatibility)


def _capability(text: str, device: int) -> str:
    if text.strip().lower() == "current":
        return require_gpu(device, "--target-gpu current").compute_capability
    match = re.fullmatch(r"(?:sm_?)?(\d+?)\.?(\d)", text.strip().lower())
    if not match:
        raise InputError(f"--target-gpu takes a compute capability such as 8.9, or `current`, not '{text}'.")
    return ".".join(match.groups())


def usable_gpu(target: Target, device: int) -> Gpu | None:
    """The GPU present, if it can run engines built for `target`."""
    gpu = find_gpu(device)
    return gpu if gpu and gpu.compute_capability in target.compute_capabilities else None


def why_no_engines(options: BuilderOptions) -> str | None:
    """Why engines built with these options cannot run here, if they cannot."""
    if find_gpu(options.device) is None:
        return "this machine has no GPU"
    try:
        target = target_of(load_backend(options.backend), options)
    except TrtkitError as error:
        return str(error).rstrip(".")
    return None if usable_gpu(target, options.device) else f"the GPU is not among those of {target}"
