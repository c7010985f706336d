"""From the precision options to a plan."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from trtkit.core.errors import InputError
from trtkit.core.options import Precision
from trtkit.data.dataset import Dataset
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.graph.layers import is_weighted
from trtkit.graph.ops import floats, subgraphs
from trtkit.graph.origins import origins_of
from trtkit.graph.sizes import deciding_inputs
from trtkit.quantization.dialect import Dialect
from trtkit.quantization.existing import is_quantized
from trtkit.quantization.formats import FORMATS, FP16, INT8, Format
from trtkit.quantization.half_plan import nodes_for_fp32
from trtkit.quantization.placement import not_worth_it, unfusable_attention
from trtkit.quantization.plan import Plan
from trtkit.quantization.selection import plan_layers, select
from trtkit.search.calibration import observe

log = logging.getLogger(__name__)

IO_SAMPLES = 32


def plan_precision(workload: Workload, precision: Precision, dialect: Dialect) -> Plan:
    """The layers to quantize, by placement's rules and then the user's globs, and the format of the rest."""
    selection = select(workload.original, precision)
    unquantized = Plan(half=_half_format(workload, precision), half_io=precision.io_type == "fp16")
    prequantized = is_quantized(workload.model)
    if not precision.any_int8:
        return unquantized
    if prequantized:
        log.warning("The model already has Q/DQ nodes. They are used as they are, with no calibration.")
        return unquantized
    if precision.calibrator == "native":
        return replace(unquantized, float_nodes=selection.not_int8, implicit=True)
    if precision.int8:
        passed_over = not_worth_it(workload.layers, workload.sizes, workload.work) | unfusable_attention(
            workload.attention_keys
        )
    else:
        passed_over = dict.fromkeys(workload.work, "no --layer-precision asks for INT8")
    plan = plan_layers(workload.model, INT8, passed_over, selection, precision.int8 and dialect.int8_attention)
    enclosed = _warn_of_enclosed_layers(workload)
    if not plan.quantized.keys() & workload.work.keys():
        if not enclosed:
            log.warning("No layer runs in INT8: the model has no convolution or matrix product that may be quantized.")
        return unquantized
    return replace(plan, half=unquantized.half, half_io=unquantized.half_io)


def _half_format(workload: Workload, precision: Precision) -> Format | None:
    """The one that is asked for, or else the one that the model is stored in."""
    stored = (each for each in FORMATS.values() if each.dtype in workload.half_nodes.values())
    return FORMATS[precision.half] if precision.half else next(stored, None)


def _warn_of_enclosed_layers(workload: Workload) -> bool:
    """Whether any layers lie in a branch or a loop, where they are not quantized."""
    found = False
    for node in workload.model.graph:
        if count := sum(is_weighted(inner) for graph in subgraphs(node) for inner in graph.all_nodes()):
            found, remedy = True, "Export the model with the loop unrolled to quantize them."
            if node.op_type == "If":
                options = [f"--freeze {name}:VALUE" for name in deciding_inputs(node.inputs[0])] or ["--shape"]
                remedy = f"To quantize the branch that is taken, settle the condition with {' and '.join(options)}."
            layers = "1 layer stays" if count == 1 else f"{count} layers stay"
            log.warning("%s in float, inside the %s '%s'. %s", layers, node.op_type, node.name, remedy)
    return found


def with_fp32_nodes(plan: Plan, workload: Workload, precision: Precision, peaks: Mapping[str, float]) -> Plan:
    """The plan with the nodes that half precision cannot hold, given how large each tensor gets."""
    if plan.half is None:
        return plan
    selection = select(workload.original, precision)
    origins, nodes = origins_of(workload.model), [name_of(node) for node in workload.model.graph.all_nodes()]
    keep = [name for name in nodes if origins.is_among(name, selection.fp32)]
    halves = None if selection.only_half is None else {*selection.only_half, *workload.half_nodes}
    only = None if halves is None else [name for name in nodes if origins.is_among(name, halves)]
    reasons = nodes_for_fp32(workload.model, plan.half, peaks, keep, only)
    return replace(plan, fp32_nodes=reasons)


def require_io_in_range(workload: Workload, data: Dataset) -> None:
    """`--io-type fp16` would turn a larger input or output into infinity, and no FP32 node could prevent that."""
    graph = workload.model.graph
    ends = [
        name_of(value) for value in floats([*graph.inputs, *graph.outputs]) if value.name not in workload.beyond_cpu
    ]
    for name, size in observe(workload, workload.model, [], ends, data.split(IO_SAMPLES)[0], "cpu").peaks.items():
        if size > FP16.largest:
            raise InputError(f"'{name}' reaches {size:.3g} on this data, which FP16 cannot hold. Leave out --io-type.")
