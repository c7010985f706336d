"""Quick checks before any work: that this machine can do what a spec asks, and may write its files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.record import Target
from trtkit.evaluation.labels.places import inputs_behind_yaml
from trtkit.execution.outputs import require_inputs_kept, require_outputs
from trtkit.runtime.backend import Backend, load_backend
from trtkit.runtime.building.configure import require_options
from trtkit.runtime.cuda.driver import find_gpu
from trtkit.runtime.target import for_formats, require_formats, target_of, usable_gpu, why_not_here
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import BuilderOptions, Precision


def choose_tensorrt(spec: BuildSpec) -> tuple[Backend, Target]:
    """Return the TensorRT that builds the engine, and the GPUs that it builds for."""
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


def inputs_of(spec: BuildSpec) -> list[object]:
    """Return all that may name a file which the build reads. Its caches are written too, and so are left out."""
    precision, options = replace(spec.precision, calib_cache=None), replace(spec.options, timing_cache=None)
    rest = replace(spec, output=None, save_onnx=None, precision=precision, options=options)
    return [*vars(rest).values(), *inputs_behind_yaml(spec.task.labels, spec.labelled_data)]


def require_writable(spec: BuildSpec, model_files: Sequence[Path]) -> None:
    """Fail on a file that cannot be written, or that would replace one which the build reads."""
    written = spec.written
    read = [each for each in inputs_of(spec) if each is not spec.model]  # which need not be parsed again
    # A cache that exists may be only read, and so may lie in a read-only folder.
    cache_exists = bool(spec.cache_files) and os.path.isfile(spec.cache_files[0])  # noqa: PTH113
    (read if cache_exists else written).extend(spec.cache_files)
    files.require_distinct(written, model_files)
    require_outputs(written, read)
    # A large model's weights go beside it, under a name that `save_model` chooses to spare the model's own.
    require_inputs_kept([files.sidecar(spec.save_onnx or spec.destination, ".data")], read)
