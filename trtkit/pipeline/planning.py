"""From the precision options to a plan."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from trtkit.core.options import Precision
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.graph.origins import origins_of
from trtkit.quantization.dialect import Dialect
from trtkit.quantization.existing import is_quantized
from trtkit.quantization.formats import FORMATS, INT8
from trtkit.quantization.half_plan import nodes_for_fp32
from trtkit.quantization.placement import not_worth_it, unfusable_attention
from trtkit.quantization.plan import Plan
from trtkit.quantization.selection import plan_layers, select

log = logging.getLogger(__name__)


def plan_precision(workload: Workload, precision: Precision, dialect: Dialect) -> Plan:
    """The layers to quantize, by placement's rules and then the user's globs, and the format of the rest."""
    selection = select(workload.original, precision)
    unquantized = Plan(half=FORMATS[precision.half] if precision.half else None, half_io=precision.io_type == "fp16")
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
    if not plan.quantized.keys() & workload.work.keys():
        log.warning("No layer runs in INT8: the model has no convolution or matrix product that may be quantized.")
        return unquantized
    return replace(plan, half=unquantized.half, half_io=unquantized.half_io)


def with_fp32_nodes(plan: Plan, workload: Workload, precision: Precision, peaks: Mapping[str, float]) -> Plan:
    """The plan with the nodes that half precision cannot hold, given how large each tensor gets."""
    if plan.half is None:
        return plan
    selection = select(workload.original, precision)
    origins, nodes = origins_of(workload.model), [name_of(node) for node in workload.model.graph.all_nodes()]
    keep = [name for name in nodes if origins.is_among(name, selection.fp32)]
    only = selection.only_half and [name for name in nodes if origins.is_among(name, selection.only_half)]
    reasons = nodes_for_fp32(workload.model, plan.half, peaks, keep, only)
    return replace(plan, fp32_nodes=reasons)
