"""`trtkit.build`: the checks that are quick, the decision to reuse, and then the work."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.files import PathLike, read_bytes
from trtkit.core.options import BuilderOptions, Check, Precision
from trtkit.core.record import Record, Target, read_record
from trtkit.core.shapes import Shapes, as_texts
from trtkit.data.sources import Data
from trtkit.pipeline.advice import warn_of_accuracy
from trtkit.pipeline.reuse import Request, why_rebuild
from trtkit.runtime.backend import Backend, load_backend, requested
from trtkit.runtime.configure import require_options
from trtkit.runtime.driver import find_gpu
from trtkit.runtime.target import target_of, usable_gpu

if TYPE_CHECKING:
    from trtkit.runtime.engine import Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildResult:
    """`reused` says that the engine on disk was up to date; `rebuilt_because` why one that was there was not."""

    engine: Path
    record: Record
    reused: bool = False
    rebuilt_because: str | None = None


def build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    precision: Precision = Precision(),
    data: Data = None,
    shapes: Shapes = (),
    check: Check = Check(),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
    save_onnx: PathLike | None = None,
    force: bool = False,
) -> BuildResult:
    """Build an engine from an ONNX or Caffe model and check it, unless the one at `output` is up to date.

    The engine goes beside the model, as `.trt`, by default. After any error the old engine is as it was.
    """
    model = Path(model)
    read_bytes(model, 1)
    engine = model.with_suffix(".trt") if output is None else Path(output)
    backend = load_backend(options.backend)
    _require_features(backend, precision, options)
    target = target_of(backend, options)
    _require_engine_check(target, check, options)
    request = Request(model, engine, precision, data, as_texts(shapes), check, options, weights, save_onnx, target)
    request.require_outputs()

    record, reason = read_record(engine), None
    if engine.exists():
        reason = "--force" if force else why_rebuild(request, record) if record else "it has no record of its build"
    reused = record is not None and reason is None
    if record is None or not reused:
        from trtkit.pipeline.making import (
            make_engine,  # onnx and onnxruntime take longer to import than a reuse may take
        )

        if reason:
            log.info("Rebuilding %s: %s.", engine, reason)
        record = make_engine(request, backend)

    _advise(backend, precision, options, record)
    return BuildResult(engine, record, reused, reason)


def load_or_build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    precision: Precision = Precision(),
    data: Data = None,
    shapes: Shapes = (),
    check: Check = Check(),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
    force: bool = False,
) -> "Engine":
    """`build`, and then the engine loaded on the GPU."""
    from trtkit.runtime.engine import Engine

    result = build(
        model, output, precision=precision, data=data, shapes=shapes, check=check, options=options,
        weights=weights, force=force,
    )  # fmt: skip
    return Engine(result.engine, backend=options.backend, device=options.device, plugins=options.plugins)


def _require_features(backend: Backend, precision: Precision, options: BuilderOptions) -> None:
    require_options(backend, options)
    if precision.half == "bf16":
        backend.require(backend.can.bf16, "--bf16", "Use --fp16, or TensorRT 10 or later")
    if precision.calibrator == "native":
        remedy = "Use the default, --calibrator explicit"
        backend.require(backend.can.native_calibrator, "a calibrator of its own for --calibrator native", remedy)
        if precision.method not in ("auto", "entropy", "max"):
            raise InputError(f"TensorRT's calibrator has no --method {precision.method}. Use entropy or max.")
        if precision.tensor_ranges:
            raise InputError("Tensor ranges do not combine with --calibrator native. Use the default calibrator.")
    elif precision.any_int8 and options.dla_core is not None:
        raise InputError("DLA does not run Q/DQ networks. For INT8 there, add --calibrator native.")


def _require_engine_check(target: Target, check: Check, options: BuilderOptions) -> None:
    if check.check_on == "engine" and not usable_gpu(target, options.device):
        raise UnsupportedError(f"--check-on engine needs a GPU here that runs engines for {target}.")


def _advise(backend: Backend, precision: Precision, options: BuilderOptions, record: Record) -> None:
    if backend.name == "rtx" and requested(options.backend) == "auto":
        log.warning(
            "This is a TensorRT-RTX engine: it does not load in TensorRT, Triton or DeepStream. For one that does, "
            "`pip install tensorrt` and build on the GPU that will run it. --backend rtx silences this."
        )
    gpu = find_gpu(options.device)
    if gpu and not usable_gpu(record.target, options.device):
        log.warning("The engine does not run on this machine's %s. It is for %s.", gpu, record.target)
    if precision.int8 and record.precision == "INT8":
        log.info("The layers that are not INT8 run in FP32. --int8 --fp16 is the fast choice.")
    warn_of_accuracy(record.timing_only, record.accuracy, record.int8)
