"""One pass over the data on the CPU, which folds tensors into histograms and peaks."""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock

import numpy as np

from trtkit.calibrators.histogram import Histogram
from trtkit.core import progress
from trtkit.core.arrays import Array, peak
from trtkit.core.errors import InputError
from trtkit.core.threads import map_ahead
from trtkit.data.dataset import Batch, Dataset
from trtkit.execution.runner import Runner


@dataclass(frozen=True)
class Observed:
    """Histograms of the tensors to quantize, and the finite peaks of those that may go to half precision."""

    histograms: dict[str, Histogram]
    peaks: dict[str, float]


def non_finite(tensor: str, sample: str, data: Dataset) -> InputError:
    remedy = "Bound the random data with --range, or give real data" if data.synthetic else "Fix or remove that sample"
    return InputError(f"The float model computes NaN or infinity in '{tensor}' for {sample}. {remedy}.")


def observe_tensors(
    runner: Runner, counted: Sequence[str], watched: Sequence[str], data: Dataset, batch_size: int
) -> Observed:
    """Return histograms of the `counted` outputs of the runner, and peaks of the `watched` ones."""
    histograms = {name: Histogram() for name in counted}
    peaks = dict.fromkeys(watched, 0.0)
    locks = {name: Lock() for name in runner.outputs}

    def fold(batch: Batch) -> int:
        for name, array in runner.run(batch.feed).items():
            with locks[name]:
                if name not in histograms:
                    peaks[name] = max(peaks[name], peak(array))
                elif not histograms[name].add(array):
                    raise non_finite(name, _faulty_sample(array, batch.labels), data)
        return batch.count

    with progress.track("Calibrating" if counted else "Measuring peaks", len(data)) as advance:
        for count in map_ahead(fold, data.batches(batch_size), runner.workers):
            advance(count)
    return Observed(histograms, {name: histograms[name].peak if name in histograms else peaks[name] for name in peaks})


def _faulty_sample(array: Array, labels: Sequence[str]) -> str:
    if array.ndim and len(array) >= len(labels):
        bad = np.asarray(~np.isfinite(array).reshape(len(array), -1).all(1))
        if len(array) == len(labels) or bad[: len(labels)].any():
            return labels[int(bad.argmax())]
    return " or ".join(labels)
