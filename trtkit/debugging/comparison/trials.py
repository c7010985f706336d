"""Giving both sides the same inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.shapes import Shapes, TensorSpec, show
from trtkit.data import batching
from trtkit.data.dataset import batch_inputs
from trtkit.data.tensor_files.encoding import widen
from trtkit.debugging.comparison.sides import Side
from trtkit.graph.edit import input_specs
from trtkit.spec.data import Data

MAX_SAMPLES = 16


@dataclass(frozen=True)
class Trial:
    """One feed, which is empty if two recordings do not say what they were given."""

    label: str | None
    feed: Arrays
    samples: int | None = None


def choose_trials(
    sides: Sequence[Side], data: Data, shapes: Shapes, model: ir.Model | None
) -> tuple[str, int, Iterator[Trial]]:
    """Describe the data, count its samples, and yield the feeds. A recording dictates them, as it cannot be rerun."""
    live = [side for side in sides if side.runner]
    inputs = live[0].inputs if live else input_specs(model) if model else ()
    if len(live) == 2:
        _require_same_inputs(*live)
    recordings = [side for side in sides if not side.runner]
    if recordings:
        description, recorded = _recorded(recordings, inputs, live, data, shapes, model)
        held = list(recorded)
        return description, sum(trial.samples or 1 for trial in held), iter(held)
    # An engine's inputs are the stricter: they have ranges, and may be static where the model's are not.
    strict = max(live, key=lambda side: (bool(side.profiles), -sum(spec.shape.count(-1) for spec in side.inputs)))
    wanted = batching.wanted_shapes(strict.inputs, shapes, strict.profiles)
    dataset = batching.open_data(data, strict.inputs, wanted, model)
    if getattr(data, "samples", None) is None:
        dataset = dataset.subset([0]) if dataset.synthetic else dataset.split(MAX_SAMPLES, getattr(data, "seed", 0))[0]
    trials = (Trial(listing(batch.labels, 3), batch.feed, batch.count) for batch in batching.batches(dataset, wanted))
    return dataset.description, len(dataset), trials


def graph_feed(model: ir.Model | None, feed: Arrays) -> Arrays:
    """The feed, less any input that `--input-type uint8` has made unlike the graph's."""
    specs = {spec.name: spec for spec in input_specs(model)} if model else {}
    return {name: array for name, array in feed.items() if name not in specs or _fit(specs[name], _spec(name, array))}


def _spec(name: str, array: Array) -> TensorSpec:
    return TensorSpec(name, array.dtype.name, array.shape)


def _fit(first: TensorSpec, second: TensorSpec) -> bool:
    """Other types may differ, as INT64 does on TensorRT 8.6, but bytes mean something else than floats do."""
    return (
        (first.dtype == "uint8") == (second.dtype == "uint8")
        and len(first.shape) == len(second.shape)
        and all(-1 in sizes or sizes[0] == sizes[1] for sizes in zip(first.shape, second.shape, strict=True))
    )


def _require_same_inputs(first: Side, second: Side) -> None:
    theirs = {spec.name: spec for spec in second.inputs}
    if len(first.inputs) != len(theirs) or not all(
        spec.name in theirs and _fit(spec, theirs[spec.name]) for spec in first.inputs
    ):
        takes = [
            listing(f"{spec.name} {spec.dtype} {show(spec.shape)}" for spec in side.inputs) for side in (first, second)
        ]
        raise InputError(
            f"{first.label} takes {takes[0]}, but {second.label} takes {takes[1]}, so they cannot share data. "
            "Compare two forms of one model, with the same --shape and --input-type."
        )


def _recorded(
    sides: Sequence[Side],
    inputs: Sequence[TensorSpec],
    live: Sequence[Side],
    data: Data,
    shapes: Shapes,
    model: ir.Model | None,
) -> tuple[str, Iterator[Trial]]:
    count = min(len(side.recorded) for side in sides)
    known = [(side, found) for side in sides if (found := _inputs_of(side, inputs))]
    if len(known) == 2 and not all(map(_same, known[0][1], known[1][1])):
        raise InputError(
            f"{sides[0].label} and {sides[1].label} were made from different inputs. Dump both on the same data."
        )
    if known:
        side, given = known[0]
        if missing := [spec.name for spec in inputs if spec.name not in given[0]]:
            raise InputError(f"{side.label} has no input '{missing[0]}', so it is from another model. Check the paths.")
        for reader in live:
            _require_same_inputs(
                reader, replace(side, inputs=[_spec(spec.name, given[0][spec.name]) for spec in inputs])
            )
        if data is not None and inputs:
            sizes = {spec.name: given[0][spec.name].shape for spec in inputs}
            if not _same(batching.open_data(data, inputs, sizes, model).feed(sizes), given[0]):
                raise InputError(
                    f"{side.label} was made from other data than this. Leave out the data options to use its own."
                )
        return f"the inputs recorded in {side.label}", (
            _trial(index, count, given[index], inputs) for index in range(count)
        )
    if data is None or not inputs:
        if live:
            raise InputError(f"{sides[0].label} does not hold the inputs that it was made from. Give them with --data.")
        return "not recorded", (_trial(index, count, {}, ()) for index in range(count))
    wanted = batching.wanted_shapes(inputs, shapes)
    dataset = batching.open_data(data, inputs, wanted, model)
    # The recording does not say how its samples were batched, but its tensors' first axis likely does.
    first = next(iter(sides[0].recorded[0].values()), np.empty(()))
    size = min(len(first) if first.ndim else 1, len(dataset) // count)
    batches = [batch for batch, _ in zip(batching.batches(dataset, wanted, size), range(count), strict=False)]
    if len(batches) < count:
        raise InputError(f"{sides[0].label} has {count} runs, and the data only {len(batches)}. Give the same data.")
    return dataset.description, (Trial(listing(batch.labels, 3), batch.feed, batch.count) for batch in batches)


def _inputs_of(side: Side, inputs: Sequence[TensorSpec]) -> list[Arrays]:
    if side.recorded_inputs is not None:
        return [side.recorded_inputs]
    if inputs and all(spec.name in run for spec in inputs for run in side.recorded):
        return [{spec.name: run[spec.name] for spec in inputs} for run in side.recorded]
    return []


def _trial(index: int, count: int, feed: Arrays, inputs: Sequence[TensorSpec]) -> Trial:
    rows = next((len(feed[name]) for name in sorted(batch_inputs(inputs)) if feed[name].ndim), 1 if inputs else None)
    return Trial(f"run {index}" if count > 1 else None, feed, rows)


def _same(first: Arrays, second: Arrays) -> bool:
    """Types may differ, as INT64 does on TensorRT 8.6."""
    return first.keys() == second.keys() and all(
        np.array_equal(widen(array), widen(second[name]), equal_nan=True) for name, array in first.items()
    )
