"""The ends of the optimization profiles, where a sum can overflow that is harmless at the samples' own shapes."""

import math
from collections.abc import Iterator, Mapping

from trtkit.core.arrays import Arrays
from trtkit.core.shapes import Dims, show
from trtkit.data.dataset import Dataset, batch_inputs
from trtkit.execution.workload import Workload

CPU_BYTES = 2 << 30  # of activations, for one feed
CHEAP_BYTES = 64 << 20

Shapes = Mapping[str, Dims]


def label_of(feed: Arrays | Shapes) -> str:
    return " ".join(f"{name}:{show(each if isinstance(each, tuple) else each.shape)}" for name, each in feed.items())


def corner_shapes(workload: Workload) -> list[Shapes]:
    """Return the minimum, optimum and maximum of every profile, less those that are empty."""
    corners = [
        {name: getattr(ranges, corner) for name, ranges in profile.items()}
        for profile in workload.profiles
        for corner in ("min", "opt", "max")
    ]
    return list({label_of(each): each for each in corners if all(map(all, each.values()))}.values())


def simulated_corners(workload: Workload, data: Dataset) -> Iterator[Arrays]:
    """Yield feeds for the CPU: one sample at each corner that differs from the samples by more than its batch."""
    return (data.feed(shapes) for shapes in _unseen(workload, data) if _bytes(workload, shapes) <= CPU_BYTES)


def largest_feeds(workload: Workload, data: Dataset) -> Iterator[Arrays]:
    """Yield `simulated_corners`, and the largest batches where that is cheap: a model may sum over its batch."""
    yield from simulated_corners(workload, data)
    for profile in workload.profiles:
        largest = {name: ranges.max for name, ranges in profile.items()}
        rows = max((largest[name][0] for name in batch_inputs(data.inputs)), default=0)
        if rows > workload.batch_size() and _bytes(workload, largest) <= CHEAP_BYTES:
            yield data.feed(largest)


def beyond_simulation(workload: Workload, data: Dataset) -> list[str]:
    """Return the corners that are too large for the CPU."""
    return [label_of(shapes) for shapes in _unseen(workload, data) if _bytes(workload, shapes) > CPU_BYTES]


def _unseen(workload: Workload, data: Dataset) -> list[Shapes]:
    seen, batched = data.profile(1), batch_inputs(data.inputs)
    known = [{name: getattr(ranges, end) for name, ranges in seen.items()} for end in ("min", "max")]
    unseen: list[Shapes] = []
    for corner in corner_shapes(workload):
        # Inputs whose first sizes differ do not share a batch, whatever their declarations suggest.
        shared = batched if len({corner[name][0] for name in batched}) == 1 else ()
        shapes = {name: (seen[name].min[0], *each[1:]) if name in shared else each for name, each in corner.items()}
        if shapes not in (*known, *unseen):
            unseen.append(shapes)
    return unseen


def _bytes(workload: Workload, shapes: Shapes) -> float:
    """Estimate the size of all the activations. Attention's grow with the square of the length."""
    first = workload.data.subset([0]).profile(1)
    growth = max((math.prod(shapes[name]) / max(math.prod(first[name].max), 1) for name in shapes), default=1)
    longer = max((math.prod(shapes[name][1:]) / max(math.prod(first[name].max[1:]), 1) for name in shapes), default=1)
    scores = sum(math.prod(keys[:-2]) * keys[-1] ** 2 for keys in workload.attention_keys.values() if keys)
    inputs = sum(map(math.prod, shapes.values()))
    return 3 * 4 * max(growth * (sum(workload.sizes.values()) + longer * scores), inputs)
