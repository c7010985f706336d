"""Under a gate, no node changes its precision unless something that is compared depends on it."""

import logging
from dataclasses import replace

import onnx_ir as ir

from trtkit.core.errors import GateError
from trtkit.core.names import listing
from trtkit.data.dataset import Dataset
from trtkit.evaluation.coverage import uncompared_nodes
from trtkit.execution.onnx_runner import CannotRun
from trtkit.execution.workload import Workload
from trtkit.graph.edit import name_of
from trtkit.graph.ops import QDQ, floats, subgraphs
from trtkit.graph.origins import origins_of
from trtkit.quantization.plan import Plan
from trtkit.spec.options import Check

log = logging.getLogger(__name__)

REASON = "the gate compares nothing that depends on it"


def with_uncompared_in_fp32(plan: Plan, workload: Workload, check: Check, data: Dataset | None) -> Plan:
    """The plan, with such nodes among its `float_nodes` and its `fp32_nodes`."""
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
    pinned = dict.fromkeys(map(name_of, nodes), REASON) if plan.half else {}
    return replace(plan.with_float(dict.fromkeys(layers, REASON)), fp32_nodes={**plan.fp32_nodes, **pinned})


def _computes(node: ir.Node) -> bool:
    moves_nothing = node.op_type in (*QDQ, "Constant", "Shape", "Size") or subgraphs(node)
    return not moves_nothing and bool(floats([*node.inputs, *node.outputs]))
