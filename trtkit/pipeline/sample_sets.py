"""Which samples calibrate, which choose the layers that return to float, and which judge the result."""

import logging
from dataclasses import dataclass, replace

from trtkit.calibrators.companion import CachedCalibration
from trtkit.core.errors import InputError
from trtkit.core.results import GATE_REASON, RETRY_REASON
from trtkit.data.dataset import Dataset, open_dataset
from trtkit.data.images.uint8_input import as_bytes
from trtkit.evaluation.tasks.classify import is_class_scores
from trtkit.execution.workload import Workload
from trtkit.graph.edit import input_specs, name_of
from trtkit.pipeline.sample_faults import require_fitting, require_variety, without_copies
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import Check

log = logging.getLogger(__name__)

MANY = 1000  # samples, where 32 would decide nothing or the user has set samples aside


@dataclass(frozen=True)
class SampleSets:
    """`check` is None if nothing is checked. `held_out` says that its samples play no part in calibration.

    If layers must return to float, the `choose` samples pick them, and the `judge` samples then take the place of
    `check`. `helped_choose` says that `check` had a say in the layers of the present recipe.
    """

    calibration: Dataset
    check: Dataset | None
    held_out: bool
    choose: Dataset | None = None
    judge: Dataset | None = None
    helped_choose: bool = False


def divide_samples(spec: BuildSpec, workload: Workload, fitted: bool, cached: CachedCalibration | None) -> SampleSets:
    """`fitted` ranges come from samples, now or when the cache was made."""
    data, check = workload.data, spec.check
    if spec.has_real_data or spec.validation is None:
        _announce(workload, data, "Data")
        require_fitting(workload, data, check.gated and spec.validation is None)
    calibrating = fitted and cached is None and not data.synthetic
    varied = require_variety(data, check.gated) if calibrating else True
    if spec.validation is not None:
        sets = _with_validation(spec, workload, fitted, cached is not None)
    elif fitted and not data.synthetic and (cached is None or cached.provenance is not None):
        sets = _set_aside(data, check, cached)
        if check.gated and calibrating:
            sets = _distinct(sets)
    else:
        sets = _whole(data, data, check, held_out=not fitted, limit=_limit(check, check.max_drop is not None))
    reasons = set(cached.recipe.plan.float_nodes.values()) if cached and cached.recipe else set()
    if reasons & {GATE_REASON, RETRY_REASON}:
        sets = replace(sets, check=sets.judge, helped_choose=sets.helped_choose or RETRY_REASON in reasons)
    else:
        sets = replace(sets, helped_choose=False)
    return replace(sets, held_out=sets.held_out and varied)


def _limit(check: Check, wants_many: bool) -> int:
    return MANY if wants_many and check.check_samples == Check.check_samples else check.check_samples


def _set_aside(data: Dataset, check: Check, cached: CachedCalibration | None) -> SampleSets:
    """A third of the samples judges a gate and another chooses. With no gate a quarter judges, and the rest do both."""
    limit = _limit(check, check.max_drop is not None)
    judge, rest = data.split(min(limit, max(1, len(data) // 3) if check.gated else len(data) // 4), seed=1)
    if check.gated and not len(rest):
        raise InputError("A gate needs samples besides those that calibrate. Give more data.")
    if not len(judge) or not len(rest) or (cached and cached.samples > len(rest)):
        drawn = data.split(limit, seed=1)[0]
        return SampleSets(data, drawn, False, drawn, drawn)
    choose, calibration = rest.split(min(limit, len(rest) // 2), seed=2)
    if not (check.gated and len(choose) and len(calibration)):
        return SampleSets(rest, judge, True, rest.split(limit, seed=2)[0], judge)
    # trtkit 0.1 calibrated on all the rest, and let the samples that judge choose too.
    return SampleSets(calibration, judge, True, choose, judge, bool(cached and cached.samples > len(calibration)))


def _distinct(sets: SampleSets) -> SampleSets:
    assert sets.judge is not None and sets.choose is not None
    judge = without_copies(sets.judge, sets.calibration, sets.choose)
    if not len(judge):
        raise InputError(
            "The data is too uniform for a gate: each sample that was set aside to judge it is a copy of one that "
            "calibrates. Give more samples that differ."
        )
    return replace(sets, check=judge, judge=judge)


def _with_validation(spec: BuildSpec, workload: Workload, fitted: bool, cached: bool) -> SampleSets:
    """All of the data calibrates."""
    source = as_bytes(spec.validation) if spec.precision.input_type == "uint8" else spec.validation
    shapes = {name: ranges.opt for name, ranges in workload.profiles[0].items()}
    given = open_dataset(source, input_specs(workload.model), shapes)
    _announce(workload, given, "Validation data")
    require_fitting(workload, given, spec.check.gated)
    fresh = without_copies(given, workload.data) if fitted and spec.has_real_data else given
    if not len(fresh) and spec.check.gated:
        raise InputError(
            "The validation samples are those that calibrate, so they cannot judge a gate. Give others, or leave out "
            "--val-images and --val-data to have some set aside."
        )
    # With no other data, these at least show how large the values get. They never give ranges.
    calibration = workload.data if spec.has_real_data or (fitted and not cached) else given
    return _whole(calibration, fresh if len(fresh) else given, spec.check, bool(len(fresh)), _limit(spec.check, True))


def _whole(calibration: Dataset, data: Dataset, check: Check, held_out: bool, limit: int) -> SampleSets:
    """Of `data` that no ranges are fitted to now. Only if a gate is missed does half of it have to choose."""
    drawn = data.split(limit, seed=1)[0]
    if not check.gated:
        return SampleSets(calibration, drawn, held_out, calibration.split(check.check_samples, seed=2)[0], drawn)
    judge, rest = data.split(min(limit, (len(data) + 1) // 2), seed=1)
    return SampleSets(calibration, drawn, held_out, rest.split(limit, seed=2)[0] if len(rest) else judge, judge)


def without_check(spec: BuildSpec, workload: Workload) -> SampleSets:
    """For ranges that came from real data which is not at hand. Noise would be no fair test of them."""
    if spec.check.check_on == "engine":
        raise InputError("--check-on engine needs data to check with. Give --images or --data.")
    log.warning("Accuracy is not checked, as there is no data. Give --images or --data.")
    return SampleSets(workload.data, None, held_out=False)


def _announce(workload: Workload, data: Dataset, title: str) -> None:
    log.info("%s: %s", title, data.description)
    outputs = [(name_of(value), value.shape or ()) for value in workload.model.graph.outputs]
    sizes = [(name, tuple(size if isinstance(size, int) else -1 for size in shape)) for name, shape in outputs]
    if data.default_preset and any(is_class_scores(name, shape) for name, shape in sizes):
        log.warning(
            "This looks like a classifier, but the images get the default preset, yolo. The check cannot see wrong "
            "preprocessing: pass --preprocess imagenet, or --preprocess yolo if that is right."
        )
