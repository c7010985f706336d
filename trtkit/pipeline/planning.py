"""Planning: a format for each layer, from the options, from what the gate compares and from how large values get."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from trtkit.core.errors import GateError, InputError
from trtkit.core.names import listing
from trtkit.core.reasons import InFloat, Reason
from trtkit.data.dataset import Dataset
from trtkit.evaluation.coverage import uncompared_nodes
from trtkit.execution.onnx_runner import CannotRun
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.graph.layers import find_layers, is_weighted
from trtkit.graph.ops import QDQ, floats, subgraphs
from trtkit.graph.origins import origins_of
from trtkit.graph.passes.grouped_depthwise import group_depthwise
from trtkit.graph.sizes import settling_options
from trtkit.quantization.dialect import Dialect
from trtkit.quantization.existing import is_quantized
from trtkit.quantization.formats import FORMATS, FP8, FP16, INT8, Format, label_of
from trtkit.quantization.half_plan import nodes_for_fp32
from trtkit.quantization.placement import (
    not_worth_it,
    quicker_in_half,
    unfusable_attention,
    unfusable_in_fp8,
    without_fp8_kernel,
)
from trtkit.quantization.plan import Plan
from trtkit.quantization.selection import plan_layers, select
from trtkit.search.calibration import observe
from trtkit.spec.build import FEW_SAMPLES
from trtkit.spec.options import Check, Precision

log = logging.getLogger(__name__)

IO_SAMPLES = FEW_SAMPLES  # as many as the check takes, which would meet the infinity next


def plan_precision(workload: Workload, precision: Precision, dialect: Dialect) -> Plan:
    """Choose the layers to quantize, by placement's rules and then the user's globs, and the format of the rest."""
    selection = select(workload.original, precision, workload.removed_nodes)
    half, half_io = _half_format(workload, precision), precision.io_type == "fp16"
    unquantized = Plan(half=half, half_io=half_io)
    prequantized = is_quantized(workload.model)
    if not precision.quantized:
        return unquantized
    if prequantized:
        log.warning("The model already has Q/DQ nodes. They are used as they are, with no calibration.")
        return unquantized
    if precision.calibrator == "native":
        return replace(unquantized, float_nodes=selection.unquantized, implicit=True)
    asked = [FORMATS[name] for name in precision.quantized]
    if default := next((each for each in asked if getattr(precision, each.name)), None):
        # Later TensorRTs fuse attention in half precision beside INT8, and in FP8 beside FP8.
        attention = default is FP8 or (default is INT8 and dialect.int8_attention)
        plan = plan_layers(workload.model, default, _passed_over(workload, default), selection, attention)
    else:
        passed_over = dict.fromkeys(workload.work, f"no --layer-precision asks for {' or '.join(map(str, asked))}")
        plan = plan_layers(workload.model, asked[0], passed_over, selection, attention=False)
    enclosed = _warn_of_enclosed_layers(workload)
    if not plan.quantized.keys() & workload.work.keys():
        if not enclosed:
            kinds = "matrix product" if all(each.weights_only for each in asked) else "convolution or matrix product"
            log.warning("No layer runs in %s: the model has no %s that may be quantized.", label_of(asked), kinds)
        return unquantized
    return replace(plan, half=half, half_io=half_io, sparse=precision.sparsity)


def _passed_over(workload: Workload, format: Format) -> dict[str, str]:
    reasons = not_worth_it(format, workload.layers, workload.sizes, workload.work)
    if format is FP8:
        # A patch embedding counts as the convolution that it was: pixels lose too much to FP8's four significant bits.
        reasons |= without_fp8_kernel([*find_layers(workload.original)[0].values(), *workload.layers.values()])
        reasons |= unfusable_in_fp8(workload.model)
    if any(each.rewrite is group_depthwise for each in workload.late_passes):
        reasons |= quicker_in_half(workload.layers.values())
    return reasons | unfusable_attention(format, workload.attention_keys)


def _half_format(workload: Workload, precision: Precision) -> Format | None:
    """Return the half precision that is asked for, or else the one that the model is stored in."""
    stored = (each for each in FORMATS.values() if each.dtype in workload.half_nodes.values())
    return FORMATS[precision.half] if precision.half else next(stored, None)


def _warn_of_enclosed_layers(workload: Workload) -> bool:
    """Warn of layers in a branch or a loop, where they are not quantized, and return whether there are any."""
    found = False
    for node in workload.model.graph:
        if count := sum(is_weighted(inner) for graph in subgraphs(node) for inner in graph.all_nodes()):
            found, remedy = True, "Export the model with the loop unrolled to quantize them."
            if node.op_type == "If":
                how = settling_options(node)
                remedy = f"To quantize the branch that is taken, settle the condition with {how}."
                remedy = remedy if how else "Its condition depends on the data, so export each branch to quantize it."
            layers = "1 layer stays" if count == 1 else f"{count} layers stay"
            log.warning("%s in float, inside the %s '%s'. %s", layers, node.op_type, node.name, remedy)
    return found


def with_fp32_nodes(plan: Plan, workload: Workload, precision: Precision, peaks: Mapping[str, float]) -> Plan:
    """Add the nodes that half precision cannot hold, given how large each tensor gets. Those that are gone drop out."""
    if plan.half is None:
        return replace(plan, fp32_nodes={})
    selection = select(workload.original, precision, workload.removed_nodes)
    origins, nodes = origins_of(workload.model), [name_of(node) for node in workload.model.graph.all_nodes()]
    keep = [name for name in nodes if origins.is_among(name, selection.fp32)]
    halves = None if selection.only_half is None else {*selection.only_half, *workload.half_nodes}
    only = None if halves is None else [name for name in nodes if origins.is_among(name, halves)]
    present = set(nodes)
    earlier = {name: reason for name, reason in plan.fp32_nodes.items() if name in present}
    return replace(plan, fp32_nodes=earlier | nodes_for_fp32(workload.model, plan.half, peaks, keep, only))


def require_io_in_range(workload: Workload, data: Dataset) -> None:
    """Refuse `--io-type fp16` for an input or output that FP16 cannot hold, which no FP32 node could prevent."""
    graph = workload.model.graph
    ends = [
        name_of(value) for value in floats([*graph.inputs, *graph.outputs]) if value.name not in workload.beyond_cpu
    ]
    for name, size in observe(workload, workload.model, [], ends, data.split(IO_SAMPLES)[0], "cpu").peaks.items():
        if size > FP16.largest:
            raise InputError(f"'{name}' reaches {size:.3g} on this data, which FP16 cannot hold. Leave out --io-type.")


def with_uncompared_in_fp32(plan: Plan, workload: Workload, check: Check, data: Dataset | None) -> Plan:
    """Under a gate, keep in FP32 each node on which nothing that is compared depends."""
    if not check.gated or data is None or not (plan.needs_ranges or plan.half):
        return plan
    outputs = [name_of(value) for value in workload.model.graph.outputs]
    compared = outputs if plan.implicit or check.check_on == "engine" else workload.checked
    if not compared or workload.beyond_cpu.intersection(compared):  # only the engine shows these
        return plan
    try:
        nodes = list(filter(_computes, uncompared_nodes(workload, data, compared)))
    except CannotRun:
        return plan
    origins = origins_of(workload.model)
    names = [original for node in nodes for original in origins.of_node(name_of(node))]
    layers = [name for name in names if name in (workload.work if plan.implicit else plan.quantized)]
    everything = len(nodes) == sum(map(_computes, workload.model.graph.all_nodes()))
    if nodes and (everything or (layers and not plan.quantized.keys() - layers and not plan.implicit)):
        raise GateError(
            f"The gate has nothing to compare: on these samples, what the float model makes of {listing(names, 3)} is "
            "NaN, empty, constant or unused. Give data like that which the model will see. Nothing was written."
        )
    # What lies past a final NMS or the like is never simulated, and is little work.
    unexpected = [node for node in nodes if node.outputs[0].name not in workload.unchecked]
    if layers or (plan.half and unexpected):
        log.warning(
            "On these samples, nothing that the gate compares depends on %s. These stay in FP32. "
            "To reduce them too, give samples that use them.",
            listing(layers or map(name_of, unexpected), 4),
        )
    pinned = dict.fromkeys(map(name_of, nodes), str(InFloat(Reason.UNCOMPARED))) if plan.half else {}
    return replace(plan.with_float(layers, Reason.UNCOMPARED), fp32_nodes={**plan.fp32_nodes, **pinned})


def _computes(node: ir.Node) -> bool:
    moves_nothing = node.op_type in (*QDQ, "Constant", "Shape", "Size") or subgraphs(node)
    return not moves_nothing and bool(floats([*node.inputs, *node.outputs]))
