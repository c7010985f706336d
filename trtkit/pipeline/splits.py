"""Splitting the data: which samples calibrate, which select the layers that return to float, and which test."""

import logging
from dataclasses import dataclass, replace

from trtkit.core.errors import InputError
from trtkit.core.reasons import FOR_A_GATE, Reason
from trtkit.core.results import Split
from trtkit.data.dataset import Dataset
from trtkit.evaluation.tasks.classify import is_class_scores
from trtkit.execution.workload import Workload
from trtkit.graph.edit import output_shapes
from trtkit.pipeline.ends import open_source
from trtkit.pipeline.preflight.samples import require_fitting, require_variety, without_copies
from trtkit.pipeline.storage.cache import CachedCalibration
from trtkit.pipeline.storage.tuned_plan import TunedPlan, split_key
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import with_found

log = logging.getLogger(__name__)

# Under the default gate, a sixteenth of a large set tests, up to MOST_TESTED. Every trial of a search runs on the
# samples that select, so those stay fewer.
MOST_TESTED, MOST_SELECTING = 128, 64


@dataclass(frozen=True)
class Splits:
    """The samples for each use. `check` is None if nothing is checked, and `used_for` has all the uses of its samples.

    If layers must return to float, the `selection` samples pick them, and the `test` samples then take the place of
    `check`.
    """

    calibration: Dataset
    check: Dataset | None
    used_for: Split
    selection: Dataset | None = None
    test: Dataset | None = None


def split_data(spec: BuildSpec, workload: Workload, fitted: bool, cached: CachedCalibration | None) -> Splits:
    """Split the workload's data. `fitted` says that the ranges come from samples, now or when the cache was made."""
    data, gated = workload.data, spec.check.gated
    if spec.has_real_data or spec.validation is None:
        _announce(workload, data, "Data")
        require_fitting(workload, data, gated and spec.validation is None)
    calibrating = fitted and cached is None and not data.synthetic
    varied = require_variety(data, gated) if calibrating else True
    if spec.validation is not None:
        splits = _with_validation(spec, workload, fitted, cached is not None)
    elif fitted and not data.timing_only and (cached is None or cached.provenance is not None):
        splits = (_set_aside_thirds if gated else _set_aside_quarters)(spec, data, cached)
        apart = spec.check.gate and varied and not data.synthetic and splits.used_for == Split.TEST
        if calibrating and (gated or apart):
            splits = _without_copies(splits, gated)
    else:
        splits = _split_unfitted(spec, data, data, Split.of(calibration=fitted))
    reasons = cached.reasons if cached else set()
    used_for = splits.used_for | Split.of(calibration=not varied, selection=Reason.GATE_RETRY in reasons)
    return replace(splits, check=splits.test if reasons & FOR_A_GATE else splits.check, used_for=used_for)


def common_splits(spec: BuildSpec, workload: Workload) -> Splits:
    """Return splits that are the same for every plan, quantized or not, so that their figures compare."""
    splits = split_data(spec, workload, True, None)
    return replace(splits, check=splits.test)


def splits_for_tuned(spec: BuildSpec, workload: Workload, tuned: TunedPlan) -> Splits:
    """Return the splits that check a tuned plan. With the same data and gates, they are those of its tuning."""
    if not spec.has_real_data and spec.validation is None:
        return without_check(spec, workload)
    splits = common_splits(spec, workload)
    # Validation data with no other is, as for a cache, taken on trust.
    seen = bool(tuned.recipe.quantized) and spec.has_real_data and tuned.split != split_key(spec)
    return replace(splits, used_for=splits.used_for | Split.of(seen, selection=Split.SELECTION in tuned.used_for))


def without_check(spec: BuildSpec, workload: Workload) -> Splits:
    """Return splits that check nothing, for ranges from real data that is not at hand. Noise is no fair test."""
    if spec.check.check_on == "engine":
        raise InputError("--check-on engine needs data to check with. Give --images, --data or --text.")
    log.warning("Accuracy is not checked, as there is no data. Give --images, --data or --text.")
    return Splits(workload.data, None, Split.CALIBRATION)


def _set_aside_thirds(spec: BuildSpec, data: Dataset, cached: CachedCalibration | None) -> Splits:
    """Set a third of the samples aside to test the user's gate, and another to select."""
    limit = spec.check_samples
    test, rest = data.split(min(limit, max(1, len(data) // 3)), seed=1)
    if not len(rest):
        raise InputError("A gate needs samples besides those that calibrate. Give more data.")
    if cached and cached.samples > len(rest):
        return _all_at_once(data, limit)
    selection, calibration = rest.split(min(limit, len(rest) // 2), seed=2)
    if not (len(selection) and len(calibration)):
        return Splits(rest, test, Split.TEST, rest.split(limit, seed=2)[0], test)
    # trtkit 0.1 calibrated on all the rest, and let the test samples select too.
    selected = bool(cached and cached.samples > len(calibration) and cached.reasons & FOR_A_GATE)
    return Splits(calibration, test, Split.of(selection=selected), selection, test)


def _set_aside_quarters(spec: BuildSpec, data: Dataset, cached: CachedCalibration | None) -> Splits:
    """Set a quarter of the samples aside to test and, under the default gate, another to select.

    That gate's figures are smooth, and need few samples. Until it is missed, both quarters check.
    """
    check, limit = spec.check, spec.check_samples
    if check.gate and check.check_samples is None:
        limit = max(limit, min(len(data) // 16, MOST_TESTED))
    unseen = len(data) - (cached.samples if cached else 0)
    test, rest = data.split(min(limit, len(data) // 4, unseen), seed=1)
    if not len(test) or not len(rest) or (cached and cached.samples > len(rest)):
        return _all_at_once(data, limit)
    selection, calibration = rest.split(min(len(test), MOST_SELECTING), seed=2)
    if not (check.gate and len(calibration)) or (cached and cached.samples > len(calibration)):
        return Splits(rest, test, Split.TEST, selection, test)
    return Splits(calibration, test if check.check_samples else test.joined(selection), Split.TEST, selection, test)


def _all_at_once(data: Dataset, limit: int) -> Splits:
    drawn = data.split(limit, seed=1)[0]
    return Splits(data, drawn, Split.of(calibration=True), drawn, drawn)


def _without_copies(splits: Splits, gated: bool) -> Splits:
    assert splits.test is not None and splits.selection is not None
    test = without_copies(splits.test, splits.calibration, splits.selection)
    if len(test):
        return replace(splits, check=test if splits.check is splits.test else test.joined(splits.selection), test=test)
    if gated:
        raise InputError(
            "The data is too uniform for a gate: each sample that was set aside to judge it is a copy of one that "
            "calibrates. Give more samples that differ."
        )
    return replace(splits, used_for=Split.of(calibration=True))


def _with_validation(spec: BuildSpec, workload: Workload, fitted: bool, cached: bool) -> Splits:
    """Let all of the data calibrate, and the validation data select and test."""
    given = open_source(workload, with_found(spec.validation, workload.found), spec.task)
    _announce(workload, given, "Validation data")
    require_fitting(workload, given, spec.check.gated)
    fresh = without_copies(given, workload.data) if fitted and spec.has_real_data else given
    if not len(fresh) and spec.check.gated:
        raise InputError(
            "The validation samples are those that calibrate, so they cannot judge a gate. Give others, or leave out "
            "--val-images, --val-data or --val-text to have some set aside."
        )
    # With no other data, these at least show how large the values get. They never give ranges.
    calibration = workload.data if spec.has_real_data or (fitted and not cached) else given
    return _split_unfitted(spec, calibration, fresh if len(fresh) else given, Split.of(calibration=not len(fresh)))


def _split_unfitted(spec: BuildSpec, calibration: Dataset, data: Dataset, used_for: Split) -> Splits:
    """Split the data that calibration does not use into selection and test sets. Until a gate is missed, all checks."""
    limit = spec.check_samples
    drawn = data.split(limit, seed=1)[0]
    test, rest = data.split(min(limit, (len(data) + 1) // 2), seed=1)
    selection = rest.split(limit if spec.check.gated else min(limit, MOST_SELECTING), seed=2)[0]
    return Splits(calibration, drawn, used_for, selection if len(rest) else test, test)


def _announce(workload: Workload, data: Dataset, title: str) -> None:
    log.info("%s: %s", title, data.description)
    sizes = output_shapes(workload.model).items()
    if data.default_preset and any(is_class_scores(name, shape) for name, shape in sizes):
        log.warning(
            "This looks like a classifier, but the images get the default preset, yolo. The check cannot see wrong "
            "preprocessing: pass --preprocess imagenet, or --preprocess yolo if that is right."
        )
