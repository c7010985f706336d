"""One pass over the data on the CPU, which folds tensors into histograms and peaks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.histogram import Histogram
from trtkit.core import progress
from trtkit.core.arrays import Array, peak
from trtkit.core.errors import InputError
from trtkit.core.threads import map_ahead
from trtkit.data.dataset import Batch, Dataset
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import Editor, tensors
from trtkit.quantization.smoothing import inverse_for, rescaled_name


@dataclass(frozen=True)
class Observed:
    """Histograms of the tensors to quantize, and the finite peaks of those that may go to half precision."""

    histograms: dict[str, Histogram]
    peaks: dict[str, float]


def with_rescaled(model: ir.Model, factors: Mapping[str, Array]) -> ir.Model:
    """A copy that has each rescaled tensor beside its original, so that one pass can measure both."""
    model = model.clone()
    editor, known = Editor(model), tensors(model)
    for name, by_channel in factors.items():
        inverse = editor.constant(f"{name}/factors", inverse_for(known[name], by_channel))
        editor.insert(None, "Mul", [known[name], inverse], rescaled_name(name))
    return model


def non_finite(tensor: str, sample: str, data: Dataset) -> InputError:
    remedy = "Bound the random data with --range, or give real data" if data.synthetic else "Mend or remove that sample"
    return InputError(f"The float model computes NaN or infinity in '{tensor}' for {sample}. {remedy}.")


def observe_on_cpu(
    model: ir.Model, counted: Sequence[str], watched: Sequence[str], data: Dataset, batch_size: int, workers: int
) -> Observed:
    session = OnnxRunner(model, [*counted, *watched], workers)
    histograms = {name: Histogram() for name in counted}
    peaks = dict.fromkeys(watched, 0.0)
    locks = {name: Lock() for name in session.outputs}

    def fold(batch: Batch) -> int:
        for name, array in session.run(batch.feed).items():
            with locks[name]:
                if name not in histograms:
                    peaks[name] = max(peaks[name], peak(array))
                elif not histograms[name].add(array):
                    raise non_finite(name, _culprit(array, batch.labels), data)
        return batch.count

    with progress.track("Calibrating", len(data)) as advance:
        for count in map_ahead(fold, data.batches(batch_size), workers):
            advance(count)
    return Observed(histograms, {name: histograms[name].peak if name in histograms else peaks[name] for name in peaks})


def _culprit(array: Array, labels: Sequence[str]) -> str:
    if array.ndim and len(array) >= len(labels):
        bad = np.asarray(~np.isfinite(array).reshape(len(array), -1).all(1))
        if len(array) == len(labels) or bad[: len(labels)].any():
            return labels[int(bad.argmax())]
    return " or ".join(labels)
