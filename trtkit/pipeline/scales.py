"""Keeping a build right at any ordinary scale of an input, where nothing says which the input has."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from trtkit.core.arrays import Array, Arrays, peak
from trtkit.core.errors import TrtkitError
from trtkit.core.names import listing
from trtkit.core.reasons import Reason
from trtkit.data.dataset import Dataset
from trtkit.data.samples import is_float
from trtkit.data.synthetic.samples import POSITIVE
from trtkit.execution.input_values import RESCALED, layers_after
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.graph.origins import origins_of
from trtkit.quantization.placement import MOST_PASSED_OVER, place
from trtkit.quantization.recipe import Recipe

log = logging.getLogger(__name__)

BYTES = 0, 255
# Half precision is planned for these, and for 4 times as much by its headroom. Planning for 16-bit sound would leave
# every model with no normalization in FP32.
ORDINARY = BYTES, (-255, 255)
QUIET, LOUD = (-0.03, 0.03), (-32768, 32768)  # sound as floats, and as 16-bit numbers
STEADY = 2  # the most that a peak may change over all those scales, which costs a range one bit
SAMPLES = 4
MOST_ALONE = 4  # inputs that are also scaled alone, since a ratio of two is steady when both grow


def spanning(feed: Arrays, names: Collection[str], bounds: tuple[float, float]) -> Arrays:
    """Return the feed with these inputs stretched to the bounds. One that is all positive stays so."""

    def stretched(array: Array) -> Array:
        values = array.astype(np.float64)
        spread = float(np.ptp(values)) if array.size > 1 else 0
        share = (values - values.min()) / spread if spread else np.ones_like(values)
        low, high = bounds if is_float(array.dtype) else (0, min(math.ceil(bounds[1]), BYTES[1]))
        low = high * POSITIVE[0] if low <= 0 < values.min(initial=1) else low
        return np.asarray(low + share * (high - low)).astype(array.dtype)

    return {name: stretched(array) if name in names else array for name, array in feed.items()}


def at_ordinary_scales(feed: Arrays, data: Dataset, quantized: bool) -> Iterator[Arrays]:
    """Yield the feed at the larger scales that its inputs may have. `quantized` ranges already hold a picture's."""
    pictures = () if quantized else data.guessed
    for bounds in ORDINARY if data.unscaled else [BYTES] if pictures else ():
        yield spanning(spanning(feed, pictures, BYTES), data.unscaled, bounds)


def with_unscaled_in_float(workload: Workload, start: Recipe) -> Recipe:
    """Leave in float the layers whose ranges depend on the scale of an input that nothing bounds.

    So are those that depend on a picture's guessed scale, if they are few: a model that normalizes after its first
    layer shows no preference.
    """
    data = workload.data
    if data.timing_only or not start.plan.quantized or start.plan.weights_only:
        return start
    if layers_after(workload.model, data.guessed):
        few = _dependent(workload, start, data.guessed, [BYTES], RESCALED)
        if sum(workload.work.get(name, 0) for name in few) <= MOST_PASSED_OVER * sum(workload.work.values()):
            start = replace(start, plan=start.plan.with_float(few, Reason.UNSCALED, "--preprocess"))
    names = [name for name in data.unscaled if layers_after(workload.model, [name])]
    if not names or not (layers := _dependent(workload, start, names, [QUIET, *ORDINARY, LOUD], STEADY)):
        return start
    options = " ".join(f"--range {name}:LO,HI" for name in names)
    plan = start.plan.with_float(layers, Reason.UNSCALED, options)
    share = plan.share(workload.work)
    log.warning(
        "Nothing says how large the values of %s are, so %s. To quantize %s, give %s, or real data.",
        listing(map(repr, names)),
        f"only {share:.1%} of the multiply-adds are quantized" if share else "no layer is quantized",
        "the rest" if share else "them",
        options,
    )
    return replace(start, plan=plan if share else plan.with_float(plan.quantized, Reason.UNSCALED, options))


def _dependent(
    workload: Workload, start: Recipe, inputs: Sequence[str], scales: Sequence[tuple[float, float]], most: float
) -> list[str]:
    """Return the layers with a range that changes by more than `most` times between these scales of the inputs.

    That is measured and not matched, which finds a normalization in any spelling.
    """
    model, feed = workload.model, next(workload.data.batches(min(SAMPLES, workload.batch_size()))).feed
    feeds = [spanning(feed, inputs, bounds) for bounds in scales]
    feeds += [spanning(feed, [name], BYTES) for name in inputs if 1 < len(inputs) <= MOST_ALONE]
    found, steady = list[str](), dict.fromkeys(start.ranges, True)
    while True:  # a layer that leaves may hand a residual sum to another
        edges = place(model, start.plan.with_float(found, Reason.UNSCALED)).edges
        if fresh := list({edge.tensor for edge in edges} - steady.keys() - workload.beyond_cpu):
            try:
                runner = workload.runner(model, fresh)
                usual, *others = ({name: peak(a) for name, a in runner.run(each).items()} for each in (feed, *feeds))
            except TrtkitError:
                break
            steady |= {n: all(usual[n] / most <= each[n] <= usual[n] * most for each in others) for n in fresh}
        if not (owners := [edge.owner for edge in edges if not steady.get(edge.tensor, True)]):
            if steady.keys() >= {edge.tensor for edge in edges}:
                return found
            break
        found += dict.fromkeys(owners)
    # What cannot be measured may depend on the scale, if it follows the inputs at all.
    after = {each for node in layers_after(model, inputs) for each in origins_of(model).of_node(name_of(node))}
    return list(dict.fromkeys([*found, *(e.owner for e in edges if e.owner in after and e.tensor not in steady)]))
