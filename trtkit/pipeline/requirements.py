"""Whether this machine can do what a spec asks. It is quick, so that it can come before any work."""

from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.options import BuilderOptions, Precision
from trtkit.core.record import Target
from trtkit.pipeline.spec import BuildSpec
from trtkit.runtime.backend import Backend, load_backend
from trtkit.runtime.building.configure import require_options
from trtkit.runtime.cuda.driver import find_gpu
from trtkit.runtime.target import for_formats, require_formats, target_of, usable_gpu, why_not_here


def choose_tensorrt(spec: BuildSpec) -> tuple[Backend, Target]:
    """The TensorRT that builds the engine, and the GPUs that it builds for."""
    backend = load_backend(spec.options.backend)
    _require_features(backend, spec.precision, spec.options)
    target = for_formats(target_of(backend, spec.options), backend, spec.options, spec.precision.label.split("+"))
    if spec.check.check_on == "engine" and not usable_gpu(target, spec.options.device):
        reason = f" {why_not_here(target, gpu)}" if (gpu := find_gpu(spec.options.device)) else ""
        raise UnsupportedError(f"--check-on engine needs a GPU here that runs engines for {target}.{reason}")
    return backend, target


def _require_features(backend: Backend, precision: Precision, options: BuilderOptions) -> None:
    require_options(backend, options)
    require_formats(backend, options, precision.label.split("+"))
    if precision.half == "bf16":
        backend.require(backend.can.bf16, "--bf16", "Use --fp16, or TensorRT 10 or later")
    if precision.calibrator == "native":
        remedy = "Use the default, --calibrator explicit"
        backend.require(backend.can.native_calibrator, "a calibrator of its own for --calibrator native", remedy)
        if precision.method not in ("auto", "entropy", "max"):
            raise InputError(f"TensorRT's calibrator has no --method {precision.method}. Use entropy or max.")
        if precision.tensor_ranges:
            raise InputError("Tensor ranges do not combine with --calibrator native. Use the default calibrator.")
    elif precision.any_int8 and options.dla_core is not None and backend.can.native_calibrator:
        raise InputError("DLA does not run Q/DQ networks. For INT8 there, add --calibrator native.")
