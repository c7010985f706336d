"""The warnings that go with a result. A reused engine gets them again."""

import logging
from collections.abc import Mapping

from trtkit.core.names import listing
from trtkit.core.reasons import Reason
from trtkit.core.record import Record
from trtkit.core.results import Accuracy, FormatSummary, Split, summaries_of
from trtkit.evaluation.advice import warn_of_chance
from trtkit.evaluation.gates import describe_deviation, undecided, unfounded
from trtkit.pipeline.storage.tuned_plan import read_plan
from trtkit.runtime.backend import Backend, requested
from trtkit.runtime.cuda.driver import find_gpu
from trtkit.runtime.target import why_not_here
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Check

log = logging.getLogger(__name__)


def advise(spec: BuildSpec, backend: Backend, record: Record) -> None:
    precision, options = spec.precision, spec.options
    if backend.name == "rtx" and requested(options.backend) == "auto":
        log.warning(
            "This is a TensorRT-RTX engine: it does not load in TensorRT, Triton or DeepStream. For one that does, "
            "`pip install tensorrt` and build on the GPU that will run it. --backend rtx silences this."
        )
    gpu = find_gpu(options.device)
    if gpu and (reason := why_not_here(record.target, gpu)):
        log.warning("%s", reason)
    if precision.calibrator == "native" and "INT8" not in record.precision:
        log.warning(
            "No layer runs in INT8: after its own calibration, TensorRT takes INT8 only where it times that as faster. "
            "--calibrator explicit puts INT8 in the graph."
        )
    if precision.int8 and record.precision == "INT8":
        log.info("The layers that are not INT8 run in FP32. --int8 --fp16 is the fast choice.")
    elif record.precision in ("FP8", "INT4") and precision.quantized:
        log.info("All that is not %s runs in FP32. Add --fp16 to have it in half precision.", record.precision)
    if record.sparsity and not record.sparsity.layers:
        log.warning("--sparsity changes nothing: no layer's weights have the 2:4 pattern. trtkit does not prune.")
    elif record.sparsity and record.precision == "FP32":
        log.warning("TensorRT has no sparse kernels for FP32. Add --fp16 or --int8.")
    if spec.plan and (tuned_for := read_plan(spec.plan).target) != record.target:
        log.warning("%s was tuned for %s. Another plan may be faster here.", spec.plan, tuned_for)
    if precision.int8 and not spec.plan and not record.timing_only:
        log.info("INT8 is not faster for every model and GPU. `trtkit tune` measures whether it pays.")
    if spec.data is not None and record.data is None and precision.label == "FP32":
        log.info("An FP32 build is not checked on the data unless it has a gate or --check-on engine.")
    warn_of_accuracy(spec.check, record.timing_only, record.accuracy, summaries_of(record))


def warn_of_accuracy(
    check: Check, timing_only: bool, accuracy: Accuracy | None, summaries: Mapping[str, FormatSummary]
) -> None:
    label, first = "+".join(summaries).upper(), next(iter(summaries.values()), None)
    if timing_only:
        log.warning(
            "%s was calibrated on random data, so it is good for timing only. Give --images, --data or --text.",
            label or "The model",
        )
        return
    if first and (returned := [name for name, reason in first.reasons.items() if reason is Reason.ACCURACY]):
        log.warning(
            "%s lost too much accuracy, so trtkit returned %s to float, which leaves %s of the work in %s. "
            "--min-int8-share limits this, and 1 turns it off.",
            *(label, listing(returned), f"{sum(each.share or 0 for each in summaries.values()):.1%}", label),
        )
    if accuracy is None:
        return
    if warn_of_chance(accuracy.tasks, accuracy.metrics):
        return
    if reason := unfounded(accuracy):
        log.warning("The check means little: %s. Give data that the model can take.", reason)
    if accuracy.collapsed:
        _warn_of_collapse(accuracy, first)
    if doubt := undecided(accuracy, check):
        log.warning("%s Give more data, or raise --check-samples.", doubt)
    if Split.SELECTION in accuracy.used_for and check.gated:
        log.warning(
            "The samples that judge the gate had a say in which layers are float, so the figures may flatter. "
            "`trtkit evaluate` on other samples settles it."
        )


def _warn_of_collapse(accuracy: Accuracy, summary: FormatSummary | None) -> None:
    signs = [f"the error is {accuracy.error:.3g}" + (f" at {accuracy.collapsed_at}" if accuracy.collapsed_at else "")]
    if accuracy.agreement is not None:
        signs.append(f"{accuracy.agreement_kind} agreement is {accuracy.agreement:.0%}")
    for task in accuracy.tasks:
        # With labels, the figure against the float model has another name.
        figure = accuracy.metrics.get(f"{task.metric}_vs_reference") or accuracy.metrics.get(task.metric or "")
        if task.collapsed and task.kind not in ("classify", "tensor") and figure and figure.value is not None:
            signs.append(f"{task.metric} against the float model is {figure.value:.3g}")
        signs += [describe_deviation(each) for each in task.deviations if each.collapsed]
    signs += [f"'{each.name}' lost {each.lost_channels} channels" for each in accuracy.outputs if each.lost_channels]
    worst = f" The worst layers are {listing(summary.worst_layers)}." if summary and summary.worst_layers else ""
    if summary is None:
        remedy = "Find the cause with `trtkit compare`, and use --keep-fp32"
    elif summary.method != "auto":
        remedy = "Calibrate with --calibrator explicit --method auto, the defaults"
    else:
        remedy = "Use --keep-float, or a lower --min-int8-share"
    log.warning("ACCURACY COLLAPSED: %s.%s %s. trtkit has not tried that.", ", ".join(signs), worst, remedy)
