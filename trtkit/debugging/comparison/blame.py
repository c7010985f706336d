"""Choosing, among all that adds some error, the first thing that is wrong."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.errors import TrtkitError
from trtkit.debugging.comparison.experiments import Fault, output_errors
from trtkit.debugging.comparison.results import Suspect
from trtkit.debugging.comparison.tracing import Run, Step, Trace

log = logging.getLogger(__name__)

FP32_NOISE = 1e-5  # what summing in another order can do
INT8_NOISE = 0.5 / 127  # half a step of the grid
FAR_ABOVE = 100  # times the noise of the other steps, which itself varies from layer to layer
HARMFUL = 0.01  # an error at the outputs that is beyond the rounding of one INT8 tensor
SUSPECTS = 10  # each costs a run of the model


def blame(run: Run, trace: Trace) -> tuple[Suspect | None, list[Suspect]]:
    """Return the first source that stands out, if one does, and the largest sources, the worst first.

    In reduced precision every node adds something, and a large error may be harmless, if a normalisation undoes
    it. So the likely sources are planted in the model one at a time, to see what each does to its outputs.
    """
    steps = [step for step in trace.steps if step.suspect.added_error > FP32_NOISE]
    largest = sorted(steps, key=lambda step: -step.suspect.added_error)[:SUSPECTS]
    if not trace.measured or run.graph is None:
        return _first_jump(steps, run), [step.suspect for step in largest]
    levels = zip(trace.steps, _noise_levels(trace.steps), strict=True)
    outliers = [step for step, noise in levels if step.suspect.added_error > FAR_ABOVE * noise][:SUSPECTS]
    chosen = [step for step in steps if any(step is other for other in (*largest, *outliers))]
    suspects = _with_effects(chosen, run, run.graph)
    total = max(run.output_errors or [suspect.output_error or 0.0 for suspect in suspects], default=0.0)
    ranked = sorted(suspects, key=lambda suspect: (-(suspect.output_error or 0), -suspect.added_error))
    wrong: list[Suspect] = []
    harmless: list[Suspect] = []
    for step, suspect in zip(chosen, suspects, strict=True):
        effect = suspect.output_error
        if any(step is other for other in outliers):
            matters = effect is None or effect > min(total / FAR_ABOVE, HARMFUL) + FP32_NOISE
            (wrong if matters else harmless).append(suspect)
        elif suspect is ranked[0] and effect is not None and effect >= max(total / 2, HARMFUL):
            wrong.append(suspect)
    # A harmless difference is the answer only if it leaves nothing unexplained.
    return next(iter(wrong or (harmless if total < HARMFUL else [])), None), ranked[:SUSPECTS]


def _noise_levels(steps: Sequence[Step]) -> list[float]:
    """Return for each step what rounding adds in the other steps: in all of them, or in those of its kind."""
    finite = sorted(
        (step.suspect for step in steps if math.isfinite(step.suspect.added_error)), key=lambda each: each.added_error
    )
    everywhere, by_kind = [suspect.added_error for suspect in finite], defaultdict(list)
    for suspect in finite:
        by_kind[suspect.cause, suspect.op_type].append(suspect.added_error)
    return [
        max(
            _upper_quartile(everywhere, without=step.suspect.added_error),
            _upper_quartile(by_kind[step.suspect.cause, step.suspect.op_type], without=step.suspect.added_error),
            INT8_NOISE if step.int8 else FP32_NOISE,
        )
        for step in steps
    ]


def _upper_quartile(ordered: Sequence[float], without: float) -> float:
    """Return the upper quartile of sorted errors, less one of them. An infinite one was never among them."""
    count = len(ordered) - math.isfinite(without)
    if not count:
        return 0.0
    place = (count - 1) * 3 // 4
    return ordered[place + (without <= ordered[place])]


def _with_effects(steps: Sequence[Step], run: Run, model: ir.Model) -> list[Suspect]:
    suspects = [step.suspect for step in steps]
    faults = {
        index: Fault(step.suspect.tensor, step.edges, _narrow(step.delta()))
        for index, step in enumerate(steps)
        if step.delta is not None
    }
    if faults and all(value.name in run.feed for value in model.graph.inputs):
        try:
            for index, error in zip(faults, output_errors(model, run.feed, list(faults.values())), strict=True):
                suspects[index] = replace(suspects[index], output_error=error)
        except TrtkitError as error:
            log.warning("Cannot measure what each error does to the outputs: %s", error)
    return suspects


def _narrow(delta: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(delta, np.float32)


def _first_jump(steps: Sequence[Step], run: Run) -> Suspect | None:
    """Return the first sharp rise to a good part of the worst error. Errors also grow as they travel."""
    worst = max(filter(math.isfinite, run.errors.values()), default=0.0)
    floor = max(worst / 10, FAR_ABOVE * FP32_NOISE)
    jumps = [step.suspect for step in steps if step.suspect.added_error >= max(floor, 2 * step.inherited)]
    return next((suspect for suspect in jumps if math.isinf(suspect.added_error)), jumps[0] if jumps else None)
