"""How much of a model TensorRT really runs in INT8, by what its inspector says of the engine."""

import logging
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtkit.core.errors import TrtkitError
from trtkit.core.record import Target
from trtkit.core.results import FormatSummary
from trtkit.graph.edit import name_of
from trtkit.graph.layers import WEIGHTED
from trtkit.graph.origins import origins_of
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.compile import Built
from trtkit.quantization.formats import INT8
from trtkit.runtime.inference.inspector import layer_information, products_in_int8
from trtkit.runtime.inference.loading import load_engine
from trtkit.runtime.target import usable_gpu

log = logging.getLogger(__name__)


def with_engine_share(summary: FormatSummary, candidate: Candidate, built: Built, target: Target) -> FormatSummary:
    """Return the INT8 summary with the engine's own shares, if the engine can be inspected here."""
    options = candidate.workload.options
    if not options.layer_detail or options.dla_core is not None or not usable_gpu(target, options.device):
        return summary
    try:
        with closing(load_engine(built.engine, options)) as engine:
            information = layer_information(engine)
        if not any(isinstance(layer, dict) and "LayerType" in layer for layer in information["Layers"]):
            return summary
        shown, unknown = _shares(information, candidate, built.model)
    except TrtkitError as error:
        log.debug("The engine is not inspected: %s", error)
        return summary
    return replace(summary, engine_share=shown, unknown_share=unknown)


def _shares(information: dict[str, Any], candidate: Candidate, model: ir.Model) -> tuple[float, float]:
    """Return the share of the multiply-adds that is shown to run in INT8, and the share that may, but is not shown."""
    workload, plan, origins = candidate.workload, candidate.recipe.plan, origins_of(model)
    by_node = products_in_int8(information)
    products = {name_of(node) for node in model.graph if node.op_type in WEIGHTED}
    by_origin: dict[str, set[bool | None]] = defaultdict(set)
    for name in products:
        for origin in origins.of_node(name):
            by_origin[origin] |= by_node.get(name, {None})
    shown, unknown, total = 0.0, 0.0, sum(workload.work.values())
    for name, layer in workload.layers.items():
        # A late pass may have replaced the node.
        kernels = by_node.get(name) if name in products else by_origin[layer.origin]
        work = layer.work(workload.sizes[layer.input])
        if kernels == {True}:
            shown += work
        elif kernels != {False} and (plan.implicit or plan.quantized.get(layer.origin) is INT8):
            unknown += work
    return shown / (total or 1), unknown / (total or 1)
