"""The warnings that go with a result. A reused engine gets them again."""

import logging
from collections.abc import Mapping

from trtkit.core.names import listing
from trtkit.core.record import Record
from trtkit.core.results import Accuracy, FormatSummary, Gate, Split, summaries_of
from trtkit.evaluation.advice import warn_of_chance
from trtkit.evaluation.gates import describe_collapse, undecided, unfounded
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
    widened = record.gate and record.gate.first_miss
    if precision.calibrator == "native" and "INT8" not in record.precision and not widened:
        log.warning(
            "No layer runs in INT8: after its own calibration, TensorRT takes INT8 only where it times that as faster. "
            "--calibrator explicit puts INT8 in the graph."
        )
    if record.sparsity and not record.sparsity.layers:
        log.warning("--sparsity changes nothing: no layer's weights have the 2:4 pattern. trtkit does not prune.")
    elif record.sparsity and record.precision == "FP32":
        log.warning("TensorRT has no sparse kernels for FP32. Add --fp16 or --int8.")
    if spec.plan and (tuned_for := read_plan(spec.plan).target) != record.target:
        log.warning("%s was tuned for %s. Another plan may be faster here.", spec.plan, tuned_for)
    if spec.data is not None and record.data is None and precision.label == "FP32":
        log.info("An FP32 build is not checked on the data unless it has a gate or --check-on engine.")
    warn_of_lost_formats(spec, record.precision, record.gate)
    warn_of_accuracy(spec.check, record.timing_only, record.accuracy, summaries_of(record))


def warn_of_lost_formats(spec: BuildSpec, label: str, gate: Gate | None) -> None:
    """Warn if the gate has left no layer in a format that was asked for. The `label` names those that are left."""
    lost = [each for each in spec.precision.label.split("+") if each not in ("FP32", *label.split("+"))]
    if lost and gate and gate.first_miss:
        log.warning(
            "The result is %s, as the gate leaves no layer in %s. At first %s.%s",
            *(label, " or ".join(lost), gate.first_miss),
            " --no-gate accepts that loss." * gate.default,
        )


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
    if accuracy is None or warn_of_chance(accuracy.tasks, accuracy.metrics):
        return
    if reason := unfounded(accuracy):
        log.warning("The check means little: %s. Give data that the model can take.", reason)
    if signs := describe_collapse(accuracy):
        worst = f" The worst layers are {listing(first.worst_layers)}." if first and first.worst_layers else ""
        log.warning("ACCURACY COLLAPSED: %s.%s Without --no-gate, layers return to a wider type.", signs, worst)
    if doubt := undecided(accuracy, check):
        log.warning("%s Give more data, or raise --check-samples.", doubt)
    if Split.SELECTION in accuracy.used_for and check.gated:
        log.warning(
            "The samples that judge the gate had a say in which layers are float, so the figures may flatter. "
            "`trtkit evaluate` on other samples settles it."
        )
