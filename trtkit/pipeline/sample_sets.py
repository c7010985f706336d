"""Which samples calibrate, and which check the result."""

import logging
from dataclasses import dataclass

from trtkit.calibrators.companion import CachedCalibration
from trtkit.core.errors import InputError
from trtkit.data.dataset import Dataset
from trtkit.evaluation.agreement import is_class_scores
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.pipeline.spec import BuildSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleSets:
    """`check` is None if nothing is checked. `held_out` says that its samples play no part in calibration."""

    calibration: Dataset
    check: Dataset | None
    held_out: bool


def divide_samples(spec: BuildSpec, workload: Workload, fitted: bool, cached: CachedCalibration | None) -> SampleSets:
    """Every sample calibrates, unless a gate needs some that played no part. `fitted` ranges come from samples."""
    data, check = workload.data, spec.check
    _announce(workload)
    if fitted and check.gated and (cached is None or cached.provenance is not None):
        held_out, rest = data.split(min(check.check_samples, max(1, len(data) // 3)), seed=1)
        if not len(rest):
            raise InputError("A gate needs samples besides those that calibrate. Give more data.")
        return SampleSets(rest, held_out, held_out=True)
    return SampleSets(data, data.split(check.check_samples, seed=1)[0], held_out=not fitted)


def without_check(spec: BuildSpec, workload: Workload) -> SampleSets:
    """For ranges that came from real data which is not at hand. Noise would be no fair test of them."""
    if spec.check.check_on == "engine":
        raise InputError("--check-on engine needs data to check with. Give --images or --data.")
    log.warning("Accuracy is not checked, as there is no data. Give --images or --data.")
    return SampleSets(workload.data, None, held_out=False)


def _announce(workload: Workload) -> None:
    data = workload.data
    log.info("Data: %s", data.description)
    outputs = [(name_of(value), value.shape or ()) for value in workload.model.graph.outputs]
    sizes = [(name, tuple(size if isinstance(size, int) else -1 for size in shape)) for name, shape in outputs]
    if data.default_preset and any(is_class_scores(name, shape) for name, shape in sizes):
        log.warning(
            "This looks like a classifier, but the images get the default preset, yolo. The check cannot see wrong "
            "preprocessing: pass --preprocess imagenet, or --preprocess yolo if that is right."
        )
