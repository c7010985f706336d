"""Measuring how large the tensors get, which decides what half precision can hold."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from trtkit.core.arrays import Arrays, peak
from trtkit.core.errors import TrtkitError
from trtkit.core.serialization import plain
from trtkit.data.batching import open_data
from trtkit.data.dataset import Dataset
from trtkit.data.samples import dtype_of, is_float
from trtkit.evaluation.corners import largest_feeds
from trtkit.execution.onnx_runner import CannotRun
from trtkit.execution.workload import Workload
from trtkit.pipeline.candidate import Calibration
from trtkit.pipeline.scales import SAMPLES, at_ordinary_scales
from trtkit.quantization.formats import FP16
from trtkit.quantization.half_plan import HEADROOM
from trtkit.quantization.half_ranges import observed_tensors
from trtkit.quantization.plan import Plan
from trtkit.search.calibration import observe
from trtkit.spec.data import RandomData

log = logging.getLogger(__name__)


def with_peaks(workload: Workload, calibration: Calibration, data: Dataset, plan: Plan) -> Calibration:
    """Add the peaks on the samples, if calibration measured none, and those at the ends of the profiles.

    Where the inputs' scale is a guess, add those that FP16 cannot hold at some other ordinary scale.
    """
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
    peaks = _larger(peaks, _on_feeds(workload, largest_feeds(workload, data)))
    if plan.half is FP16 and (data.unscaled or data.guessed):
        loud = _on_feeds(workload, _louder_feeds(workload, data, bool(plan.quantized) and not plan.weights_only))
        # The others would only hide a tensor that is too faint at the smaller scale.
        peaks = _larger(peaks, {name: size for name, size in loud.items() if size > FP16.largest / HEADROOM})
    return replace(calibration, peaks=peaks)


def _louder_feeds(workload: Workload, data: Dataset, quantized: bool) -> Iterator[Arrays]:
    first = (batch.feed for batch in data.subset(range(min(len(data), SAMPLES))).batches(workload.batch_size()))
    for feed in chain(first, largest_feeds(workload, data)):
        yield from at_ordinary_scales(feed, data, quantized)


def _larger(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    return {name: max(first.get(name, 0), second.get(name, 0)) for name in {**first, **second}}


def _noise_within(workload: Workload, noise: Dataset, ranges: Mapping[str, float]) -> Dataset:
    """Return random inputs that are as large as the real ones were, unless the user has bounded them."""
    floats = [spec.name for spec in noise.inputs if is_float(dtype_of(spec)) and ranges.get(spec.name)]
    if workload.source is not None or not floats:
        return noise
    bounded = RandomData(ranges={name: (-ranges[name], ranges[name]) for name in floats})
    return open_data(bounded, noise.inputs, workload.profiles[0], workload.model)


def _on_samples(workload: Workload, data: Dataset) -> Mapping[str, float]:
    try:
        return observe(workload, workload.model, [], observed_tensors(workload.model), data, "auto").peaks
    except CannotRun as error:
        log.warning("Half precision is planned without seeing any values. %s", error)
        return {}


def _on_feeds(workload: Workload, feeds: Iterable[Arrays]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    watched = [name for name in observed_tensors(workload.model) if name not in workload.beyond_cpu]
    runner = None
    try:
        for feed in feeds:
            runner = runner or workload.runner(workload.model, watched)
            with suppress(TrtkitError):  # the check names a shape that the model cannot run at
                peaks = _larger(peaks, {name: peak(array) for name, array in runner.run(feed).items()})
    except CannotRun:
        return {}
    return peaks
