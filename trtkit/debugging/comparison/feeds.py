"""Giving both sides the same inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.shapes import Shapes, TensorSpec
from trtkit.data import batching
from trtkit.data.dataset import batch_inputs
from trtkit.data.tensor_files.encoding import widen
from trtkit.debugging.comparison.sides import TracedSide
from trtkit.evaluation.conventions import as_the_model_takes
from trtkit.execution.loader import Loader, require_same_inputs, takes_same_data
from trtkit.graph.edit import input_specs
from trtkit.spec.data import Data

MAX_SAMPLES = 16  # unless --samples says otherwise; every tensor of each is computed and compared
_SAME_OPTIONS = "with the same --shape, --input-type and --frame"


@dataclass(frozen=True)
class Feed:
    """One feed, which is empty if two recordings do not say what they were given."""

    label: str | None
    arrays: Arrays
    samples: int | None = None


def choose_feeds(
    sides: Sequence[TracedSide], data: Data, loader: Loader, model: ir.Model | None
) -> tuple[str, int, Iterator[Feed]]:
    """Return words for the data, its number of samples, and the feeds. A recording dictates them."""
    live = [side for side in sides if side.runner]
    inputs = live[0].inputs if live else input_specs(model) if model else ()
    if len(live) < 2:
        description, held = _recorded(sides, inputs, data, loader.data_shapes, model)
        return description, sum(feed.samples or 1 for feed in held), iter(held)
    require_same_inputs(live[0], live[1], _SAME_OPTIONS)
    if all(side.model for side in live):  # an engine's record has had its say
        data = as_the_model_takes(data, model, loader.data_shapes)
    dataset, wanted = loader.data(live, data, model)
    if getattr(data, "samples", None) is None:
        dataset = dataset.subset([0]) if dataset.synthetic else dataset.split(MAX_SAMPLES, getattr(data, "seed", 0))[0]
    feeds = (Feed(listing(batch.labels, 3), batch.feed, batch.count) for batch in batching.batches(dataset, wanted))
    return dataset.description, len(dataset), feeds


def graph_feed(model: ir.Model | None, feed: Arrays) -> Arrays:
    """Return the feed, less any input that a front end has made unlike the graph's."""
    specs = {spec.name: spec for spec in input_specs(model)} if model else {}
    return {
        name: array
        for name, array in feed.items()
        if name not in specs or takes_same_data(specs[name], _spec(name, array))
    }


def _spec(name: str, array: Array) -> TensorSpec:
    return TensorSpec(name, array.dtype.name, array.shape)


def _recorded(
    both: Sequence[TracedSide], inputs: Sequence[TensorSpec], data: Data, shapes: Shapes, model: ir.Model | None
) -> tuple[str, list[Feed]]:
    sides = [side for side in both if not side.runner]
    live = [side for side in both if side.runner]
    count = min(len(side.recorded) for side in sides)
    known = [(side, found) for side in sides if (found := _inputs_of(side, inputs))]
    if len(known) == 2 and not all(map(_same, known[0][1], known[1][1])):
        raise InputError(
            f"{sides[0].name} and {sides[1].name} were made from different inputs. Dump both on the same data."
        )
    if known:
        side, given = known[0]
        if missing := [spec.name for spec in inputs if spec.name not in given[0]]:
            raise InputError(f"{side.name} has no input '{missing[0]}', so it is from another model. Check the paths.")
        for reader in live:
            specs = [_spec(spec.name, given[0][spec.name]) for spec in inputs]
            require_same_inputs(reader, replace(side, inputs=specs), _SAME_OPTIONS)
        if data is not None and inputs:
            sizes = {spec.name: given[0][spec.name].shape for spec in inputs}
            ways = data, as_the_model_takes(data, model, sizes)  # a dump of 0.2 has the first
            if not any(_same(batching.open_data(way, inputs, sizes, model).feed(sizes), given[0]) for way in ways):
                raise InputError(
                    f"{side.name} was made from other data than this. Leave out the data options to use its own."
                )
        return f"the inputs recorded in {side.name}", [_feed(run, count, given[run], inputs) for run in range(count)]
    if data is None or not inputs:
        if live:
            raise InputError(f"{sides[0].name} does not hold the inputs that it was made from. Give them with --data.")
        return "not recorded", [_feed(run, count, {}, ()) for run in range(count)]
    wanted = batching.wanted_shapes(inputs, shapes)
    dataset = batching.open_data(data, inputs, batching.wanted_profile(inputs, shapes), model)
    # The recording does not say how its samples were batched, but its tensors' first axis likely does.
    first = next(iter(sides[0].recorded[0].values()), np.empty(()))
    size = min(len(first) if first.ndim else 1, len(dataset) // count)
    batches = list(islice(batching.batches(dataset, wanted, size), count))
    if len(batches) < count:
        raise InputError(f"{sides[0].name} has {count} runs, and the data only {len(batches)}. Give the same data.")
    return dataset.description, [Feed(listing(batch.labels, 3), batch.feed, batch.count) for batch in batches]


def _inputs_of(side: TracedSide, inputs: Sequence[TensorSpec]) -> list[Arrays]:
    if side.recorded_inputs is not None:
        return [side.recorded_inputs]
    if inputs and all(spec.name in run for spec in inputs for run in side.recorded):
        return [{spec.name: run[spec.name] for spec in inputs} for run in side.recorded]
    return []


def _feed(index: int, count: int, feed: Arrays, inputs: Sequence[TensorSpec]) -> Feed:
    rows = next((len(feed[name]) for name in sorted(batch_inputs(inputs)) if feed[name].ndim), 1 if inputs else None)
    return Feed(f"run {index}" if count > 1 else None, feed, rows)


def _same(first: Arrays, second: Arrays) -> bool:
    """Return whether two feeds hold the same values. Types may differ, as INT64 does on TensorRT 8.6."""
    return first.keys() == second.keys() and all(
        np.array_equal(widen(array), widen(second[name]), equal_nan=True) for name, array in first.items()
    )
