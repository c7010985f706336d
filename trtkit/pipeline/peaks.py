"""Measuring how large the tensors get, which decides what half precision can hold."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from trtkit.core.arrays import peak
from trtkit.core.errors import TrtkitError
from trtkit.core.serialization import plain
from trtkit.data.dataset import Dataset, open_dataset
from trtkit.data.samples import dtype_of, is_float
from trtkit.evaluation.corners import largest_feeds
from trtkit.execution.onnx_runner import CannotRun
from trtkit.execution.workload import Workload
from trtkit.pipeline.candidate import Calibration
from trtkit.quantization.half_ranges import observed_tensors
from trtkit.search.calibration import observe
from trtkit.spec.data import RandomData

log = logging.getLogger(__name__)


def with_peaks(workload: Workload, calibration: Calibration, data: Dataset) -> Calibration:
    """Add the peaks on the samples, if calibration measured none, and those at the ends of the profiles."""
    cached, peaks = calibration.cached, calibration.peaks
    if cached and data.synthetic:
        same_shapes = cached.provenance and cached.provenance.settings.get("shapes") == plain(workload.profiles[0])
        if peaks and same_shapes and len(workload.profiles) == 1:
            return calibration
        data = _noise_within(workload, data, {**cached.text.ranges, **peaks})
        if not peaks:
            log.warning(
                "The cache does not say how large the values get, so half precision is planned on random data and "
                "may overflow. Give --images, --data or --text."
            )
    if not peaks:
        # A cached range shows that real data gets at least that large.
        peaks = _larger(_on_samples(workload, data), cached.text.ranges if cached else {})
    return replace(calibration, peaks=_larger(peaks, _at_corners(workload, data)))


def _larger(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    return {name: max(first.get(name, 0), second.get(name, 0)) for name in {**first, **second}}


def _noise_within(workload: Workload, noise: Dataset, ranges: Mapping[str, float]) -> Dataset:
    """Return random inputs that are as large as the real ones were, unless the user has bounded them."""
    floats = [spec.name for spec in noise.inputs if is_float(dtype_of(spec)) and ranges.get(spec.name)]
    if workload.source is not None or not floats:
        return noise
    shapes = {name: each.opt for name, each in workload.profiles[0].items()}
    return open_dataset(
        RandomData(ranges={name: (-ranges[name], ranges[name]) for name in floats}), noise.inputs, shapes
    )


def _on_samples(workload: Workload, data: Dataset) -> Mapping[str, float]:
    try:
        return observe(workload, workload.model, [], observed_tensors(workload.model), data, "auto").peaks
    except CannotRun as error:
        log.warning("Half precision is planned without seeing any values. %s", error)
        return {}


def _at_corners(workload: Workload, data: Dataset) -> dict[str, float]:
    peaks: dict[str, float] = {}
    watched = [name for name in observed_tensors(workload.model) if name not in workload.beyond_cpu]
    runner = None
    try:
        for feed in largest_feeds(workload, data):
            runner = runner or workload.runner(workload.model, watched)
            with suppress(TrtkitError):  # the check names a shape that the model cannot run at
                peaks = _larger(peaks, {name: peak(array) for name, array in runner.run(feed).items()})
    except CannotRun:
        return {}
    return peaks
