"""From data to a recipe: measure the model on the CPU or the GPU, then choose ranges."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.histogram import Histogram
from trtkit.calibrators.methods import choose_range, with_headroom
from trtkit.calibrators.moments import Moments, measure_moments
from trtkit.calibrators.observe import Observed, count_on_gpu, exposing, observe_tensors
from trtkit.core import progress
from trtkit.core.arrays import Array, peak
from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.core.threads import serial_blas, thread_count
from trtkit.data.dataset import Dataset
from trtkit.evaluation.check import Simulator
from trtkit.execution.workload import Workload
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import name_of, tensors
from trtkit.graph.weights import is_large
from trtkit.quantization.formats import FP8, INT8
from trtkit.quantization.placement import place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import attention_by_result, rescaled_name, with_rescaled
from trtkit.runtime.target import why_no_engines
from trtkit.search.headroom import headroom
from trtkit.search.ranges import search_ranges
from trtkit.search.smoothing import Proposal, choose_smoothing, trace_value_channels
from trtkit.spec.options import Check, Precision

log = logging.getLogger(__name__)

MOMENT_SAMPLES, FP8_MOMENT_SAMPLES = 32, 256  # the fewest that measure the channels, and the most in FP8
FEWEST_TRIED, MOST_TRIED, MOST_TRIED_IF_SMALL = 8, 32, 256  # samples in a trial
TRIED_WORK = 6.25e10  # multiply-adds in a trial. A bound by the clock would give each machine another result
TRIED_VALUES = 5e7  # in the layers' inputs over a small model's trial, which take a fraction of a second
RARE_PEAK = 8  # times the 99.9th percentile: such a range leaves nearly all values only 16 of INT8's 127 steps
# Rough costs, which only have to tell a job of seconds from one of minutes.
GPU_START_SECONDS = 25
CPU_MULTIPLY_ADDS_PER_CORE = 25e9


@serial_blas()
def calibrate(
    workload: Workload,
    start: Recipe,
    data: Dataset,
    precision: Precision,
    check: Check,
    watched: Sequence[str],
    spare: Sequence[str] = (),
) -> tuple[Recipe, dict[str, float]]:
    """Return the recipe from `start`, the user's ranges and float layers, and the `watched` tensors' peaks.

    The `spare` tensors get ranges too, though the plan does not quantize them.
    """
    plan = start.plan
    placement = place(workload.model, plan)
    # Noise says nothing about which recipe is better, and a model that cannot be simulated cannot be tried.
    searching = precision.method == "auto" and not data.timing_only and bool(workload.checked)
    room = headroom(workload.model, plan, data) if precision.method == "auto" else {}
    moments: dict[str, Moments] = {}
    proposal, seen = Proposal(start), dict[str, float]()
    count = int(np.clip(TRIED_WORK / max(sum(workload.work.values()), 1), FEWEST_TRIED, MOST_TRIED))
    counted = list(dict.fromkeys([*placement.tensors, *spare]))
    # FP8's ranges need only peaks. So the pass that measures the channels can find those, and take more samples.
    one_pass = searching and plan.formats == {FP8} and not workload.beyond_cpu
    # The channels' peaks are known better from more samples, which a cheap model can afford.
    most = FP8_MOMENT_SAMPLES if one_pass else max(MOMENT_SAMPLES, 2 * count)
    # A trial on samples that the corrections were fitted to would favour them.
    count = min(count, max(len(data) // 3, FEWEST_TRIED))
    apart = len(data) >= 2 * count
    probe, rest = data.split(min(most, len(data) - count) if apart else len(data))
    if searching:
        coarse = [name for name, layer in placement.layers.items() if plan.quantized[layer.origin] is not INT8]
        wide, peaked = () if is_large(workload.model) else coarse, [*counted, *watched] if one_pass else []
        moments, seen = measure_moments(workload, placement.layers, probe, wide, peaked, check.mask or data.mask)
        value_channels = trace_value_channels(workload) if plan.formats != {FP8} else {}
        traced = replace(start, value_channels=_unranged(workload, value_channels, start))
        proposal = choose_smoothing(workload.model, traced, moments)
    model = with_rescaled(workload.model, proposal.recipe)
    added = tensors(model).keys() - tensors(workload.model).keys()
    counted += [name for name in map(rescaled_name, counted) if name in added]
    in_int8 = {edge.tensor for edge in placement.edges if plan.quantized[edge.owner] is INT8}
    in_int8 |= set(map(rescaled_name, in_int8))
    in_fp8 = dict.fromkeys(name for name in counted if FP8 in plan.formats and name not in in_int8)
    # `auto` needs only FP8's peaks, at a tenth of the cost. The last tensor is still counted, which finds a NaN.
    uncounted = dict.fromkeys(name for name in [*in_fp8][:-1] if searching and name not in workload.beyond_cpu)
    observed = Observed({}, {})
    if counted or watched:
        counted = [name for name in counted if name not in uncounted]
        finite = all(np.isfinite(each.peaks).all() for each in moments.values())
        unseen = rest if one_pass and finite and len(rest) else data
        observed = observe(workload, model, counted, [*watched, *uncounted], unseen, precision.calibrate_on)
    sizes = observed.peaks | {name: each.peak for name, each in observed.histograms.items()}
    sizes |= {name: max(size, sizes[name]) for name, size in seen.items()}
    peaks = {name: sizes[name] for name in watched if name in sizes}
    method = "mse" if precision.method == "auto" else precision.method
    if not searching:
        ranges = {
            name: choose_range(each, method, precision.percentile, FP8 if name in in_fp8 else INT8) * room.get(name, 1)
            for name, each in progress.each("Choosing ranges", observed.histograms.items())
        }
        return replace(start, method=method, ranges={**ranges, **start.ranges}), peaks
    histograms = {name: each for name, each in observed.histograms.items() if name not in in_fp8}
    # A small model's peaks rest on few values, and a trial that lacks them finds clipping free. It can afford them all.
    affordable = min(TRIED_VALUES / sum(workload.sizes.values()), TRIED_WORK / sum(workload.work.values()))
    tried = (rest if apart else data).split(count)[0]
    if in_int8 and affordable >= min(len(data), MOST_TRIED_IF_SMALL):
        tried = data.split(MOST_TRIED_IF_SMALL)[0]
    simulator = Simulator.for_search(workload, tried, check.mask)
    given = _fp8_ranges(workload.model, {name: sizes[name] * room.get(name, 1) for name in in_fp8}) | {**start.ranges}
    if not in_int8:  # so no run depends on the ranges that are left
        given, histograms = {name: each.peak or 1.0 for name, each in histograms.items()} | given, {}
    settled = _rare_peaks(simulator, model, {} if room else histograms) | given
    proposal = replace(proposal, recipe=replace(proposal.recipe, ranges=settled))
    return search_ranges(simulator, proposal, histograms, moments, probe.split(count)[0], given, room), peaks


def _fp8_ranges(model: ir.Model, peaks: Mapping[str, float]) -> dict[str, float]:
    """Return FP8's ranges. Attention's probabilities need no headroom, and many keys make them small."""
    probabilities = {name_of(block.operands[2][2]) for block in find_attention(model)}
    return {name: 1.0 if name in probabilities else with_headroom(size, FP8) for name, size in peaks.items()}


def _unranged(workload: Workload, value_channels: Mapping[str, Array], start: Recipe) -> dict[str, Array]:
    """Drop the blocks whose values have a range from the user, which would not hold once they were rescaled."""
    blocks = attention_by_result(workload.model)
    return {
        name: channels
        for name, channels in value_channels.items()
        if blocks[name].path_from_projection()[-1].name not in start.ranges
    }


def _rare_peaks(simulator: Simulator, model: ir.Model, histograms: Mapping[str, Histogram]) -> dict[str, float]:
    """Return MSE ranges for tensors whose peaks the search's samples lack, so that clipping would seem free."""
    ranges = {name: choose_range(each, "mse") for name, each in histograms.items()}
    peaked = [
        name for name, each in histograms.items() if ranges[name] > RARE_PEAK * choose_range(each, "percentile", 99.9)
    ]
    if not peaked:
        return {}
    runner, seen = simulator.workload.runner(model, peaked), set[str]()
    for case in progress.each("Looking for rare peaks", simulator.reference.held):
        seen.update(name for name, array in runner.run(case.batch.feed).items() if peak(array) > ranges[name] / 2)
    return {name: ranges[name] for name in peaked if name not in seen}


def prefers_gpu(workload: Workload, data: Dataset, where: str) -> bool:
    """Return whether `--calibrate-on` has the data go through an engine, even if onnxruntime could run the model."""
    cpu_seconds = len(data) * sum(workload.work.values()) / CPU_MULTIPLY_ADDS_PER_CORE / thread_count()
    cheaper = where == "auto" and cpu_seconds > GPU_START_SECONDS and not why_no_engines(workload.options)
    return where == "gpu" or cheaper


def observe(
    workload: Workload, model: ir.Model, counted: Sequence[str], watched: Sequence[str], data: Dataset, where: str
) -> Observed:
    needs_gpu = [name for name in counted if name in workload.beyond_cpu]
    if needs_gpu and (where == "cpu" or why_no_engines(workload.options)):
        raise UnsupportedError(
            f"'{needs_gpu[0]}' lies past a plugin that onnxruntime cannot run, so calibration needs a GPU. "
            "Use --calibrate-on gpu on a machine with one, or --keep-float for the layers after the plugin."
        )
    if where == "gpu" and (reason := why_no_engines(workload.options)):
        raise UnsupportedError(f"--calibrate-on gpu needs a GPU that runs engines, but {reason}.")
    if needs_gpu or prefers_gpu(workload, data, where):
        size = workload.batch_size(budget=1536 << 20, limit=32)
        try:
            with exposing(model, [*counted, *watched], data.profile(size), workload.options) as engine:
                return count_on_gpu(engine, counted, watched, data, size)
        except TrtkitError as error:
            if needs_gpu or where == "gpu":
                raise
            log.warning("Calibration goes on with the CPU, since it failed on the GPU: %s", error)
    watched = [name for name in watched if name not in workload.beyond_cpu]
    runner = workload.runner(model, [*counted, *watched], len(data))
    return observe_tensors(runner, counted, watched, data, workload.batch_size())
