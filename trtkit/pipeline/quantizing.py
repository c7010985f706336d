"""`trtkit.quantize`: a reduced-precision ONNX model, with no need for TensorRT."""

from dataclasses import dataclass, replace
from pathlib import Path

from trtkit.calibrators.companion import companion
from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.options import BuilderOptions, Check, Precision
from trtkit.core.results import Accuracy, Int8Summary
from trtkit.core.shapes import Shapes
from trtkit.data.sources import Data, path_of
from trtkit.execution.workload import prepare
from trtkit.graph.load import model_files
from trtkit.graph.opsets import opset_of
from trtkit.graph.save import save_model
from trtkit.pipeline.advice import TIMING_ONLY, warn_of_accuracy
from trtkit.pipeline.reduction import Reduction

PORTABLE_OPSET = 17


@dataclass(frozen=True)
class QuantizeResult:
    """`fp32_nodes` maps the nodes kept out of half precision to the reason."""

    model: Path
    precision: str
    timing_only: bool
    data: str
    int8: Int8Summary | None
    fp32_nodes: dict[str, str]
    accuracy: Accuracy | None


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    precision: Precision = Precision(int8=True),
    data: Data = None,
    shapes: Shapes = (),
    check: Check = Check(),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
    portable: bool = False,
) -> QuantizeResult:
    """Write `model` in reduced precision, INT8 if `precision` names none, and check it by simulation.

    `portable` insists on the form that TensorRT 8.6 reads too. `options` matter only for plugins, extra outputs and
    calibration on the GPU.
    """
    if precision.label == "FP32":
        precision = replace(precision, int8=True)
    if precision.calibrator == "native" or check.check_on == "engine":
        raise InputError("--calibrator native and --check-on engine need an engine. Use `trtkit build`.")
    if portable and precision.half:
        raise InputError("The portable form holds no half precision. Leave that to the builder's FP16 flag.")
    sources = model_files(model, weights)
    # A cache that exists may be only read, and so may lie in a read-only folder.
    cache = [precision.calib_cache, companion(precision.calib_cache)] if precision.calib_cache else []
    new, old = ([path for path in cache if Path(path).is_file() == exists] for exists in (False, True))
    files.require_outputs([output, *new], [*sources, *old, path_of(data), *options.plugins])
    subject = prepare(model, weights, precision, data, shapes, options)
    if portable and opset_of(subject.model) > PORTABLE_OPSET:
        raise InputError(f"The portable form needs opset {PORTABLE_OPSET} or lower. Export the model with that.")
    reduction = Reduction(subject, precision, check, files.digest_all(sources))
    reduction.run()
    result = reduction.typed()
    if reduction.timing_only:
        result.graph.name = TIMING_ONLY
    save_model(result, output)
    reduction.save_cache()
    warn_of_accuracy(reduction.timing_only, reduction.accuracy, reduction.summary)
    return QuantizeResult(
        Path(output),
        reduction.label,
        reduction.timing_only,
        subject.data.description,
        reduction.summary,
        reduction.fp32_nodes,
        reduction.accuracy,
    )
