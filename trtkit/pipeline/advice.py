"""The warnings that go with a result. A reused engine gets them again."""

import logging

from trtkit.core.names import listing
from trtkit.core.options import Check
from trtkit.core.record import Record
from trtkit.core.results import MEND_REASON, Accuracy, Int8Summary
from trtkit.evaluation.advice import warn_of_chance
from trtkit.evaluation.gates import loosely_held, undecided, unfounded
from trtkit.pipeline.spec import BuildSpec
from trtkit.runtime.backend import Backend, requested
from trtkit.runtime.driver import find_gpu
from trtkit.runtime.target import why_not_here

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
    if spec.data is not None and record.data is None and precision.label == "FP32":
        log.info("An FP32 build is not checked on the data unless it has a gate or --check-on engine.")
    warn_of_accuracy(spec.check, record.timing_only, record.accuracy, record.int8)


def warn_of_accuracy(check: Check, timing_only: bool, accuracy: Accuracy | None, int8: Int8Summary | None) -> None:
    if timing_only:
        log.warning("INT8 was calibrated on random data, so it is good for timing only. Give --images or --data.")
        return
    if int8 and (mended := [name for name, reason in int8.float_nodes.items() if reason == MEND_REASON]):
        log.warning(
            "INT8 lost too much accuracy, so trtkit returned %s to float, which leaves %s of the work in INT8. "
            "--min-int8-share limits this, and 1 turns it off.",
            *(listing(mended), f"{int8.share or 0:.1%}"),
        )
    if accuracy is None:
        return
    if warn_of_chance(accuracy.tasks, accuracy.metrics):
        return
    if reason := unfounded(accuracy):
        log.warning("The check means little: %s. Give data that the model can take.", reason)
    if accuracy.collapsed:
        _warn_of_collapse(accuracy, int8)
    if doubt := undecided(accuracy, check):
        log.warning("%s Give more data, or raise --check-samples.", doubt)
    if loose := loosely_held(accuracy, check):
        log.warning(
            "Of %s the gate asks only that it does not collapse. Add --max-error, or name its --task.", listing(loose)
        )
    if accuracy.helped_choose and check.gated:
        log.warning(
            "The samples that judge the gate had a say in which layers are float, so the figures may flatter. "
            "`trtkit evaluate` on other samples settles it."
        )


def _warn_of_collapse(accuracy: Accuracy, int8: Int8Summary | None) -> None:
    signs = [f"the error is {accuracy.error:.3g}" + (f" at {accuracy.collapsed_at}" if accuracy.collapsed_at else "")]
    if accuracy.agreement is not None:
        signs.append(f"{accuracy.agreement_kind} agreement is {accuracy.agreement:.0%}")
    for task in accuracy.tasks:
        # With labels, the figure against the float model has another name.
        figure = accuracy.metrics.get(f"{task.metric}_vs_reference") or accuracy.metrics.get(task.metric or "")
        if task.collapsed and task.kind not in ("classify", "tensor") and figure and figure.value is not None:
            signs.append(f"{task.metric} against the float model is {figure.value:.3g}")
    signs += [f"'{each.name}' lost {each.lost_channels} channels" for each in accuracy.outputs if each.lost_channels]
    worst = f" The worst layers are {listing(int8.worst_layers)}." if int8 and int8.worst_layers else ""
    if int8 is None:
        remedy = "Find the cause with `trtkit compare`, and use --keep-fp32"
    elif int8.method != "auto":
        remedy = "Calibrate with --calibrator explicit --method auto, the defaults"
    else:
        remedy = "Use --keep-float, or a lower --min-int8-share"
    log.warning("ACCURACY COLLAPSED: %s.%s %s. trtkit has not tried that.", ", ".join(signs), worst, remedy)
