"""Choosing the batches that a dump or a comparison runs on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtkit.core.shapes import Dims, ShapeProfile, Shapes, TensorSpec, given_shapes, tied_ranges
from trtkit.data.dataset import Batch, Dataset, batch_inputs, open_dataset
from trtkit.data.text.pairs import Pairs
from trtkit.graph.edit import output_shapes
from trtkit.graph.indices import index_limits
from trtkit.spec.data import Data


def wanted_shapes(
    inputs: Sequence[TensorSpec], shapes: Shapes, profiles: Sequence[ShapeProfile] = (), end: str = "opt"
) -> dict[str, Dims]:
    """Return the optimum, or another `end`, of `--shape` or else of an engine's first profile."""
    wanted = {name: getattr(ranges, end) for name, ranges in profiles[0].items()} if profiles else {}
    given = {name: ranges[0] for name, ranges in given_shapes(inputs, shapes).items()}
    return wanted | {name: getattr(ranges, end) for name, ranges in tied_ranges(inputs, given).items()}


def open_data(
    data: Data,
    inputs: Sequence[TensorSpec],
    shapes: Mapping[str, Dims],
    model: ir.Model | None,
    pairs: Pairs | None = None,
    largest: Mapping[str, Dims] | None = None,
) -> Dataset:
    pairs = pairs or Pairs.of(output_shapes(model) if model else {})
    limits = index_limits(model) if model else {}
    return open_dataset(data, inputs, shapes, index_limits=limits, largest=largest or {}, pairs=pairs)


def batches(dataset: Dataset, shapes: Mapping[str, Dims], size: int = 1) -> Iterator[Batch]:
    """Yield batches as large as `shapes` says, with repeats to fill the last, or else of up to `size`."""
    batched = batch_inputs(dataset.inputs)
    rows = next((shapes[name][0] for name in sorted(batched) if name in shapes), None)
    for batch in dataset.batches(rows or size):
        short = [name for name in batched if rows and len(batch.feed[name]) == batch.count < rows]
        filled = {name: batch.feed[name].take(np.arange(rows or 0), axis=0, mode="wrap") for name in short}
        yield replace(batch, feed=batch.feed | filled)
