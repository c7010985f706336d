"""Opening data for a model or an engine, alike for every command, and choosing the batches to run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.names import fits_any
from trtkit.core.shapes import Dims, ShapeProfile, ShapeRange, Shapes, TensorSpec, given_shapes, tied_ranges
from trtkit.data.dataset import Batch, Dataset, batch_inputs, open_dataset
from trtkit.data.lengths import sequence_lengths
from trtkit.data.text.pairs import Pairs
from trtkit.graph.edit import output_shapes
from trtkit.graph.indices import index_limits
from trtkit.spec.data import Data, RandomData


def wanted_profile(inputs: Sequence[TensorSpec], shapes: Shapes, profiles: Sequence[ShapeProfile] = ()) -> ShapeProfile:
    """Return the ranges of `--shape`, or else of an engine's first profile."""
    given = {name: ranges[0] for name, ranges in given_shapes(inputs, shapes).items()}
    return (profiles[0] if profiles else {}) | tied_ranges(inputs, given)


def wanted_shapes(
    inputs: Sequence[TensorSpec], shapes: Shapes, profiles: Sequence[ShapeProfile] = (), end: str = "opt"
) -> dict[str, Dims]:
    """Return the optimum, or another `end`, of the wanted profile."""
    return {name: getattr(ranges, end) for name, ranges in wanted_profile(inputs, shapes, profiles).items()}


def open_data(
    data: Data,
    inputs: Sequence[TensorSpec],
    profile: Mapping[str, ShapeRange | Dims],
    model: ir.Model | None,
    pairs: Pairs | None = None,
) -> Dataset:
    """Open data at the optimum of a profile. A longer text is cut only at its maximum.

    The `model` keeps random indices within their tables, and random lengths within their sequences.
    """
    ranges = {name: each if isinstance(each, ShapeRange) else ShapeRange(*[each] * 3) for name, each in profile.items()}
    shapes, largest = ({name: getattr(each, end) for name, each in ranges.items()} for end in ("opt", "max"))
    data, lengths = RandomData() if data is None else data, partial(sequence_lengths, inputs, model)
    if isinstance(data, RandomData):
        usual = {name: bounds for name, bounds in lengths(shapes).items() if not fits_any(name, data.feed)}
        data = replace(data, ranges={**usual, **data.ranges})
    pairs = pairs or Pairs.of(output_shapes(model) if model else {})
    limits = index_limits(model) if model else {}
    dataset = open_dataset(data, inputs, shapes, index_limits=limits, largest=largest, pairs=pairs)
    return replace(dataset, lengths=lengths)


def batches(dataset: Dataset, shapes: Mapping[str, Dims], size: int = 1) -> Iterator[Batch]:
    """Yield batches as large as `shapes` says, with repeats to fill the last, or else of up to `size`."""
    batched = batch_inputs(dataset.inputs)
    rows = next((shapes[name][0] for name in sorted(batched) if name in shapes), None)
    for batch in dataset.batches(rows or size):
        short = [name for name in batched if rows and len(batch.feed[name]) == batch.count < rows]
        filled = {name: batch.feed[name].take(np.arange(rows or 0), axis=0, mode="wrap") for name in short}
        yield replace(batch, feed=batch.feed | filled)
