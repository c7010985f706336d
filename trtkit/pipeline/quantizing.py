"""`trtkit.quantize`: a reduced-precision ONNX model, with no need for TensorRT."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.results import Accuracy, FormatSummary, Sparsity
from trtkit.core.shapes import Shapes
from trtkit.graph.opsets import opset_of
from trtkit.graph.save import save_model
from trtkit.pipeline.advice import warn_of_accuracy
from trtkit.pipeline.candidate import reduce_precision, save_cache
from trtkit.pipeline.checking import check_in_simulation
from trtkit.pipeline.compiling import built_formats
from trtkit.pipeline.optimizing import optimize
from trtkit.pipeline.preparation import prepare
from trtkit.quantization.dialect import PORTABLE, TYPED
from trtkit.quantization.formats import label_of
from trtkit.quantization.sparsity import count_sparse
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Data
from trtkit.spec.options import BuilderOptions, Check, Precision
from trtkit.spec.tasks import TaskOptions


@dataclass(frozen=True)
class QuantizeResult:
    """`fp32_nodes` maps the nodes kept out of half precision to the reason. `rewrites` counts the optimizer's."""

    model: Path
    precision: str
    timing_only: bool
    data: str
    int8: FormatSummary | None
    fp32_nodes: dict[str, str]
    accuracy: Accuracy | None
    rewrites: dict[str, int] = field(default_factory=dict)
    fp8: FormatSummary | None = None
    int4: FormatSummary | None = None
    sparsity: Sparsity | None = None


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
    task: TaskOptions = TaskOptions(),
    validation: Data = None,
) -> QuantizeResult:
    """Write `model` in reduced precision, INT8 if `precision` names none, and check it by simulation.

    `portable` insists on the form that TensorRT 8.6 reads too. `options` matter only for plugins, extra outputs, the
    optimizer and calibration on the GPU.
    """
    spec = BuildSpec(
        Path(model), output, precision, data, shapes, check, options, weights, task=task, validation=validation
    )
    return run_quantize(spec, portable)


@files.protecting()
def run_quantize(spec: BuildSpec, portable: bool = False) -> QuantizeResult:
    if spec.precision.label == "FP32":
        spec = replace(spec, precision=replace(spec.precision, int8=True))
    if spec.precision.calibrator == "native" or spec.check.check_on == "engine":
        raise InputError("--calibrator native and --check-on engine need an engine. Use `trtkit build`.")
    if portable and {*spec.precision.quantized} - {"int8"}:
        raise InputError("The portable form is for TensorRT 8.6, which has neither FP8 nor INT4. Leave out --portable.")
    if portable and spec.precision.half:
        raise InputError("The portable form holds no half precision. Leave that to the builder's FP16 flag.")
    workload = replace(prepare(spec), half_nodes={}) if portable else prepare(spec)
    if portable and opset_of(workload.model) > PORTABLE.opset:
        raise InputError(f"The portable form needs opset {PORTABLE.opset} or lower. Export the model with that.")
    dialect = PORTABLE if portable else TYPED
    workload = optimize(spec, workload, dialect)
    verdict = check_in_simulation(spec, reduce_precision(spec, workload, dialect))
    candidate = verdict.candidate
    save_model(candidate.typed, spec.destination)
    save_cache(spec, candidate)
    warn_of_accuracy(spec.check, candidate.timing_only, verdict.accuracy, verdict.summaries)
    return QuantizeResult(
        spec.destination,
        label_of(built_formats(candidate.typed, candidate.recipe.plan)),
        candidate.timing_only,
        workload.data.description if candidate.check_data is not None else "none",
        verdict.summaries.get("int8"),
        candidate.fp32_nodes,
        verdict.accuracy,
        dict(workload.rewrites),
        fp8=verdict.summaries.get("fp8"),
        int4=verdict.summaries.get("int4"),
        sparsity=count_sparse(candidate.typed) if spec.precision.sparsity else None,
    )
