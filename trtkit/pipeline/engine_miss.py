"""Accuracy control for an engine that misses its gate on the GPU, where the simulation met it or was not run.

Each try takes a build, so the steps are few and large.
"""

import math
from contextlib import suppress
from dataclasses import replace

from trtkit.core.reasons import Reason
from trtkit.core.results import Split
from trtkit.execution.onnx_runner import CannotRun
from trtkit.graph.edit import name_of
from trtkit.pipeline.accuracy_control import (
    TIGHTER,
    LayerSearch,
    control_accuracy,
    free_layers,
    free_nodes,
    is_hopeless,
    keeps_enough_half,
    with_fp32,
)
from trtkit.pipeline.candidate import Candidate, Verdict
from trtkit.pipeline.validate import FAULTY, Validator, simulate
from trtkit.spec.build import BuildSpec

NARROW_RETRIES = 2  # builds with a few more layers in float, before all of them return
# A simulation rounds only these operators' results, where a kernel may also add up in half precision.
_ACCUMULATING = ("Reduce", "Normalization", "Softmax", "AveragePool", "CumSum")


def after_engine_miss(
    spec: BuildSpec, simulated: Verdict, on_engine: Verdict, validator: Validator, retries: int
) -> Verdict | None:
    """Return the next candidate to build after so many `retries`, or None if the user's options leave no wider one."""
    assert on_engine.accuracy is not None
    if spec.plan or is_hopeless(spec, on_engine.accuracy):
        return None
    safer = after_narrow_miss(spec, simulated, on_engine, validator) if retries < NARROW_RETRIES else None
    safer = safer or _unquantized(spec, simulated) or _simulated_half(spec, simulated, validator)
    safer = safer or _with_less_half(spec, simulated)
    return safer and replace(safer, first_miss=simulated.first_miss or on_engine.missed(spec.check))


def after_narrow_miss(spec: BuildSpec, simulated: Verdict, on_engine: Verdict, validator: Validator) -> Verdict | None:
    """Return more layers to float if the engine narrowly misses a gate that its simulation met, and any help.

    The fewest layers leave little to spare, and TensorRT's half precision does not round as the simulation does.
    """
    candidate, before, after = simulated.candidate, simulated.accuracy, on_engine.accuracy
    if spec.plan or not (before and after and candidate.recipe.plan.quantized and on_engine.missed(spec.check)):
        return None
    if after.collapsed or not 0 < after.error < FAULTY * before.error:
        return None
    assert candidate.splits is not None
    simulator = validator.simulator(candidate.splits.test)
    search = LayerSearch.of(spec, candidate, simulator, after)
    most = TIGHTER[0] * min(before.error / after.error, 1) ** 2 * search.outcome([]).loss
    layers = search.choose(lambda each: search.outcome(each).loss / most) if 0 < most < math.inf else []
    # Where --min-int8-share allows less than that margin, it may still be enough.
    if not search.outcome(layers).loss < search.outcome([]).loss:
        return None
    safer = search.verdict(layers, Reason.GATE_RETRY, simulator)
    return replace(safer, worst_layers={**simulated.worst_layers, **safer.worst_layers})


def _unquantized(spec: BuildSpec, simulated: Verdict) -> Verdict | None:
    """Return all layers to float that may."""
    candidate = simulated.candidate
    plan = replace(candidate.recipe.plan, implicit=False).with_float(free_layers(spec, candidate), Reason.GATE_RETRY)
    if plan == candidate.recipe.plan or plan.share(candidate.workload.work) < spec.check.least_share:
        return None
    return _untried(replace(candidate, recipe=replace(candidate.recipe, plan=plan)))


def _simulated_half(spec: BuildSpec, simulated: Verdict, validator: Validator) -> Verdict | None:
    """Choose the FP32 nodes in simulation, if that shows the miss too."""
    candidate = simulated.candidate
    if simulated.accuracy or candidate.recipe.plan.implicit or not candidate.workload.checked:
        return None
    with suppress(CannotRun):
        simulator = validator.simulator(candidate.check_data)
        if (controlled := control_accuracy(spec, simulate(candidate, simulator), simulator)).first_miss:
            return controlled
    return None


def _with_less_half(spec: BuildSpec, simulated: Verdict) -> Verdict | None:
    """Return the nodes to FP32 that add up many values or, if none is left, all that may."""
    candidate = simulated.candidate
    free = free_nodes(spec, candidate)
    kinds = {name_of(node): node.op_type for node in candidate.workload.model.graph.all_nodes()}
    sums = [name for name in free if any(part in kinds[name] for part in _ACCUMULATING)]
    wider = with_fp32(candidate, sums or free)
    return _untried(wider) if free and keeps_enough_half(spec, wider) else None


def _untried(candidate: Candidate) -> Verdict:
    assert candidate.splits is not None
    return Verdict(candidate.checked_on(candidate.splits, candidate.used_for | Split.SELECTION))
