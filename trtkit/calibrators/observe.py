"""One pass over the data, on the CPU or the GPU, which folds tensors into histograms and peaks."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from threading import Lock

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.histogram import INFINITY_BIN, Histogram
from trtkit.core import progress
from trtkit.core.arrays import Array, peak
from trtkit.core.errors import InputError
from trtkit.core.shapes import ShapeProfile
from trtkit.core.threads import map_ahead
from trtkit.data.dataset import Batch, Dataset
from trtkit.execution.engine_runner import float_engine
from trtkit.execution.runner import Runner
from trtkit.graph.edit import tensors
from trtkit.runtime.inference.histogram import counting
from trtkit.runtime.inference.loading import LoadedEngine, load_engine
from trtkit.spec.options import BuilderOptions


@dataclass(frozen=True)
class Observed:
    """Histograms of the tensors to quantize, and the finite peaks of those that may go to half precision."""

    histograms: dict[str, Histogram]
    peaks: dict[str, float]


def _non_finite(tensor: str, sample: str, data: Dataset) -> InputError:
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
                    raise _non_finite(name, _faulty_sample(array, batch.labels), data)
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


@contextmanager
def exposing(
    model: ir.Model, names: Sequence[str], profile: ShapeProfile, options: BuilderOptions
) -> Iterator[LoadedEngine]:
    """Yield a float engine that outputs the tensors to be measured."""
    model = model.clone()
    known = tensors(model)
    for value in (known[name] for name in dict.fromkeys(names)):
        if not value.is_graph_input() and not value.is_graph_output():
            value.type = ir.TensorType(ir.DataType.FLOAT)
            model.graph.outputs.append(value)
    serialized = float_engine(model, [profile], options)
    with closing(load_engine(serialized, options)) as engine:
        yield engine


def count_on_gpu(
    engine: LoadedEngine, counted: Sequence[str], watched: Sequence[str], data: Dataset, batch_size: int
) -> Observed:
    floats = {spec.name for spec in (*engine.inputs, *engine.outputs) if spec.dtype == "float32"}
    watched = [name for name in watched if name in floats]
    with counting(engine, list(dict.fromkeys([*counted, *watched]))) as counter:
        with progress.track(f"{'Calibrating' if counted else 'Measuring peaks'} on the GPU", len(data)) as advance:
            for batch in data.batches(batch_size):
                counter.add(batch.feed)
                advance(batch.count)
        totals = counter.totals()
    for name in counted:
        if totals[name][0][INFINITY_BIN:].any():
            raise _non_finite(name, _faulty_sample_on_gpu(engine, name, data), data)
    return Observed({name: Histogram(*totals[name]) for name in counted}, {name: totals[name][1] for name in watched})


def _faulty_sample_on_gpu(engine: LoadedEngine, name: str, data: Dataset) -> str:
    """Find the sample that made a tensor non-finite. Counts do not tell, so the samples run again one by one."""
    profile = engine.profiles[0]
    with counting(engine, [name]) as counter:
        for index in range(len(data)):
            sample = data.subset([index])
            (batch,) = sample.batches(1)
            fits = all(shapes.holds(batch.feed[key].shape) for key, shapes in profile.items())
            counter.add(batch.feed if fits else sample.feed({key: shapes.max for key, shapes in profile.items()}))
            if counter.totals()[name][0][INFINITY_BIN:].any():
                return batch.labels[0]
    return "one of the samples"
