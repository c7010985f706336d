"""Deciding whether `--calib-cache` will do for a spec, by what it was made from."""

import logging
from pathlib import Path
from typing import Any

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.reasons import FOR_A_GATE
from trtkit.core.serialization import plain
from trtkit.core.values import values_key
from trtkit.data.fingerprints import fingerprint
from trtkit.execution.workload import Workload
from trtkit.pipeline.reuse import judging_key
from trtkit.pipeline.storage.cache import CachedCalibration, Provenance, read_cache
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import RandomData
from trtkit.spec.options import Check, Precision, flag, given, without_defaults

log = logging.getLogger(__name__)

# One cache serves builds that differ in these. The input type counts as a part of the model.
_NOT_CALIBRATION = ("int8", "fp16", "bf16", "calibrate_on", "calib_cache", "input_type", "io_type")


def provenance_of(spec: BuildSpec, workload: Workload) -> Provenance:
    settings = {name: value for name, value in plain(spec.precision).items() if name not in _NOT_CALIBRATION}
    settings |= plain({"shapes": workload.profiles[0], "check": spec.check_key if spec.check.gated else None})
    # The float layers depend on what they were chosen for.
    if spec.check.gated and (key := judging_key(spec)):
        settings["judging"] = key
    if spec.options.frame:  # whose resize the samples went through
        settings["frame"] = spec.options.frame
    if not spec.check.gated:
        settings |= {name: value for name, value in spec.check_key.items() if name in ("min_int8_share", "gate")}
    front = workload.ends.front.preprocessing if workload.ends.front else None
    return Provenance(model_key(spec, workload), fingerprint(workload.source), _chosen(settings), front)


def model_key(spec: BuildSpec, workload: Workload) -> str:
    """Return a hash of the model, with the options that change its inputs and outputs."""
    key = f"{workload.digest}:{spec.precision.input_type}:{','.join(spec.options.extra_outputs)}"
    return key + (values_key(spec.options.freeze) or "")


def _chosen(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that differ from their defaults. trtkit 0.1 stored them all."""
    check = settings.get("check")
    return without_defaults(Precision, settings) | {"check": check and without_defaults(Check, check)}


def usable_cache(spec: BuildSpec, workload: Workload) -> CachedCalibration | None:
    """Return the cache, or None if calibration must run. With no data to run it on, that is an error."""
    path = spec.precision.calib_cache
    if path is None:
        return None
    if isinstance(spec.data, RandomData) and not Path(path).exists():
        log.warning("%s is not written: ranges from synthetic data must not be taken for real ones.", path)
        return None
    why = None
    if cached := read_cache(path):
        now = provenance_of(spec, workload)
        if not (why := _why_stale(cached, now, spec)):
            if cached.provenance is None:
                log.warning(
                    "%s gives ranges only: no corrections, and nothing to tell whether it suits these weights.", path
                )
            _tell_overridden(path, cached.provenance, now, spec.precision)
            return cached
    if not spec.has_real_data:
        problem = f"is stale: {why}" if why else "does not exist"
        raise InputError(f"The calibration cache {path} {problem}. Give --images, --data or --text to calibrate.")
    if why:
        log.info("Calibrating again, not using %s: %s.", path, why)
    return None


def _why_stale(cached: CachedCalibration, now: Provenance, spec: BuildSpec) -> str | None:
    then, has_data = cached.provenance, spec.has_real_data
    if then is None:
        return "writing it was interrupted" if cached.interrupted else None
    if has_data and now.data is None:
        return "nothing shows that a script or an iterable gives the same data"
    if then.model != now.model:
        return "the model has changed"
    if has_data and then.data != now.data:
        return "the data or its preprocessing has changed"
    before = _chosen(then.settings)
    changed = [name for name in before | now.settings if before.get(name) != now.settings.get(name)]
    if has_data and changed:
        return f"the calibration options have changed ({listing(map(_option, changed))})"
    if has_data and spec.judged_by_code and cached.reasons & FOR_A_GATE:
        return "its float layers were chosen by your own metric or plugin, which may judge otherwise now"
    return None


def _option(name: str) -> str:
    named = {"check": "the gates", "judging": "what the gates are judged on", "tensor_ranges": "--tensor-range"}
    return {**named, "shapes": "--shape"}.get(name) or flag(name)


def _tell_overridden(path: PathLike, then: Provenance | None, now: Provenance, precision: Precision) -> None:
    """Name the options on which a cache that is used overrules the user."""
    before, asked = _chosen(then.settings) if then else {}, now.settings
    for name, value in given(precision).items():
        was = before.get(name, getattr(Precision, name, None)) if then else None
        if name in ("method", "percentile") and value != was:
            made = f"it was made with {flag(name)} {was}" if then else "it holds finished ranges"
            remedy = f"To calibrate with that, give {'--images, --data or --text' if then else 'another --calib-cache'}"
            log.warning("%s overrides the option %s %s: %s. %s.", path, flag(name), value, made, remedy)
    # Layers stay in float, and given ranges stay, though the option that chose them is no longer there.
    for name in ("keep_float", "keep_fp32", "layer_precision", "tensor_ranges"):
        if dropped := [each for each in before.get(name, ()) if each not in asked.get(name, ())]:
            log.log(
                logging.WARNING if name in asked else logging.INFO,
                "%s was made with the option %s %s, which still holds. To undo it, give --images, --data or --text.",
                path,
                _option(name),
                listing(dropped),
            )
