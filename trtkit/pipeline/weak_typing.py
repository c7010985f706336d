"""A plan as builder flags and pins, for a TensorRT that does not take its types from the graph."""

import logging
from dataclasses import replace

import onnx_ir as ir

from trtkit.core import names
from trtkit.core.ends import Ends
from trtkit.core.reasons import Reason
from trtkit.execution.workload import Workload
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import name_of
from trtkit.graph.ends.tensors import DECODING
from trtkit.graph.symbolic.analysis import Analysis
from trtkit.quantization.formats import FORMATS, FP16, INT8, Format
from trtkit.quantization.plan import Plan
from trtkit.quantization.rewrite import pinned_nodes
from trtkit.quantization.selection import select
from trtkit.runtime.backend import Backend
from trtkit.runtime.building.compile import WeakTyping
from trtkit.spec.options import Precision

log = logging.getLogger(__name__)


def weak_typing(workload: Workload, model: ir.Model, plan: Plan, formats: set[Format], backend: Backend) -> WeakTyping:
    """Express the precision as builder flags. Whatever must not be half precision is pinned."""
    nodes = {name_of(node): node for node in model.graph.all_nodes()}
    quantized = {name for name, node in nodes.items() if _reads_int8(node)}  # whose Q/DQ pairs give their precision
    pinned = pinned_nodes(workload.model, model, plan)
    if FP16 in formats and plan.half is not FP16:  # the flag is only for the parts that the model has in FP16
        pinned = {name for name, node in nodes.items() if node.outputs[0].dtype == ir.DataType.FLOAT}
    if FP16 in formats:
        pinned |= {name for name in nodes if name.startswith(DECODING)}
    if plan.implicit:
        pinned |= plan.float_nodes.keys()
    outputs = {name: list(map(name_of, nodes[name].outputs)) for name in (pinned & nodes.keys()) - quantized}
    flags = [str(each) for each in FORMATS.values() if each in formats]
    asks_for_fp16 = plan.half is FP16 and not backend.can.strong_typing and _has_int8_products(model)
    halves = _float_attention(model, workload.shapes_vary) if asks_for_fp16 else ()
    return WeakTyping(flags, outputs, nodes.keys(), halves)


def _float_attention(model: ir.Model, shapes_vary: bool) -> set[str]:
    """Return the nodes of the attention blocks that are not quantized.

    Beside INT8 matrix products, TensorRT 8.6 runs those unfused and in FP32 unless they are pinned to FP16.
    A pin on the Softmax only slows the fused kernel. Pinned on three axes, with a range of shapes, they do not build.
    """
    fit = find_attention(model)
    if shapes_vary:
        known = Analysis(model)
        fit = [each for each in fit if known.rank(each.context.outputs[0]) > 3]
    blocks = ([each.scores, *each.masking, each.context, *each.layout()] for each in fit)
    return {name_of(node) for nodes in blocks if not any(map(_reads_int8, nodes)) for node in nodes}


def _has_int8_products(model: ir.Model) -> bool:
    return any(node.op_type == "MatMul" and _reads_int8(node) for node in model.graph.all_nodes())


def _reads_int8(node: ir.Node) -> bool:
    return any(source.op_type == "DequantizeLinear" for source in node.predecessors())


def _pins(plan: Plan, ends: Ends) -> list[str]:
    """Return what must stay FP32 beside FP16."""
    decoding = ["the decoding of boxes"] if ends.back and ends.back.candidates else []
    return [*plan.fp32_nodes, *decoding] if plan.half is FP16 else []


def with_products_in_half(plan: Plan, workload: Workload, precision: Precision) -> Plan:
    """Keep FP16 for a convolutional model that has pins, by leaving its matrix products out of INT8.

    Otherwise `without_unsafe_pins` would take it from every layer. A product that a glob asks for stays.
    """
    int8 = plan.only(INT8)
    kinds = {layer.origin: layer.op_type for layer in workload.layers.values()}
    products = [name for name in int8.quantized if not kinds.get(name, "MatMul").startswith("Conv")]
    if not _pins(plan, workload.ends) or all(kinds.get(name) == "Gemm" for name in products):
        return plan
    if select(workload.original, precision, workload.removed_nodes).quantized.keys() & products:
        return plan
    reason = "TensorRT 8.6 takes no INT8 matrix product beside FP16 and FP32 nodes"
    rest = plan.with_float(products, Reason.PLACEMENT, reason)
    return rest if 2 * rest.only(INT8).share(workload.work) > int8.share(workload.work) else plan


def without_unsafe_pins(model: ir.Model, plan: Plan, ends: Ends, backend: Backend) -> Plan:
    """Drop FP16 from a plan that TensorRT 8.6 would build wrongly.

    It gives wrong answers where FP32 pins, FP16 and INT8 matrix products meet in one compiled subgraph.
    """
    if backend.can.strong_typing or not (pinned := _pins(plan, ends)) or not _has_int8_products(model):
        return plan
    log.warning(
        "The engine is built without FP16, since %s must stay FP32, and %s can give wrong answers when such nodes meet "
        "FP16 and INT8 matrix products.",
        names.listing(pinned),
        backend,
    )
    return replace(plan, half=None, fp32_nodes={})
