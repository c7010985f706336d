"""The same pass over the data on the GPU, through a float engine that outputs the tensors to be measured."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import onnx_ir as ir

from trtkit.calibrators.histogram import INFINITY_BIN, Histogram
from trtkit.calibrators.observe import Observed, non_finite
from trtkit.core import progress
from trtkit.core.shapes import ShapeProfile
from trtkit.data.dataset import Dataset
from trtkit.execution.engine_runner import float_engine
from trtkit.graph.edit import tensors
from trtkit.runtime.inference.histogram import counting
from trtkit.runtime.inference.loading import LoadedEngine, load_engine
from trtkit.spec.options import BuilderOptions


@contextmanager
def exposing(
    model: ir.Model, names: Sequence[str], profile: ShapeProfile, options: BuilderOptions
) -> Iterator[LoadedEngine]:
    model = model.clone()
    known = tensors(model)
    for value in (known[name] for name in dict.fromkeys(names)):
        if not value.is_graph_input() and not value.is_graph_output():
            value.type = ir.TensorType(ir.DataType.FLOAT)
            model.graph.outputs.append(value)
    serialized = float_engine(model, [profile], options)
    with closing(load_engine(serialized, options.backend, options.device, options.plugins)) as engine:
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
            raise non_finite(name, _faulty_sample(engine, name, data), data)
    return Observed({name: Histogram(*totals[name]) for name in counted}, {name: totals[name][1] for name in watched})


def _faulty_sample(engine: LoadedEngine, name: str, data: Dataset) -> str:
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
