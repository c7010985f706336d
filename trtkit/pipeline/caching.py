"""Whether `--calib-cache` will do for a spec."""

import logging
from pathlib import Path
from typing import Any

from trtkit.calibrators.companion import CachedCalibration, Provenance, read_cache
from trtkit.core.errors import InputError
from trtkit.core.options import Check, Precision, without_defaults
from trtkit.core.serialization import plain
from trtkit.data.sources import RandomData, fingerprint
from trtkit.execution.workload import Workload
from trtkit.pipeline.spec import BuildSpec

log = logging.getLogger(__name__)

# One cache serves builds that differ in these. The input type counts as a part of the model.
_NOT_CALIBRATION = ("int8", "fp16", "bf16", "calibrate_on", "calib_cache", "input_type", "io_type")


def provenance_of(spec: BuildSpec, workload: Workload) -> Provenance:
    settings = {name: value for name, value in plain(spec.precision).items() if name not in _NOT_CALIBRATION}
    settings |= plain({"shapes": workload.profiles[0], "check": spec.check if spec.check.gated else None})
    model = f"{workload.digest}:{spec.precision.input_type}:{','.join(spec.options.extra_outputs)}"
    return Provenance(model, fingerprint(workload.source), _chosen(settings))


def _chosen(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ from their defaults. trtkit 0.1 stored them all."""
    check = settings.get("check")
    return without_defaults(Precision, settings) | {"check": check and without_defaults(Check, check)}


def usable_cache(spec: BuildSpec, workload: Workload) -> CachedCalibration | None:
    """The cache, or None if calibration must run. With no data to run it on, that is an error."""
    path = spec.precision.calib_cache
    if path is None:
        return None
    if isinstance(spec.data, RandomData) and not Path(path).exists():
        log.warning("%s is not written: ranges from random data must not be taken for real ones.", path)
        return None
    cached = read_cache(path)
    why = cached and _why_stale(cached, provenance_of(spec, workload), spec.has_real_data)
    if cached and not why:
        if cached.provenance is None:
            log.warning("%s gives ranges only: no repairs, and nothing to tell whether it suits these weights.", path)
        return cached
    if not spec.has_real_data:
        problem = f"is stale: {why}" if why else "does not exist"
        raise InputError(f"The calibration cache {path} {problem}. Give --images or --data to calibrate.")
    if why:
        log.info("Calibrating again, not using %s: %s.", path, why)
    return None


def _why_stale(cached: CachedCalibration, now: Provenance, has_data: bool) -> str | None:
    then = cached.provenance
    if then is None:
        return "writing it was interrupted" if cached.interrupted else None
    if has_data and now.data is None:
        return "nothing shows that a script or an iterable gives the same data"
    if then.model != now.model:
        return "the model has changed"
    if has_data and then.data != now.data:
        return "the data or its preprocessing has changed"
    return "the calibration options have changed" if has_data and _chosen(then.settings) != now.settings else None
