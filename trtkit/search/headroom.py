"""Room for the ranges that synthetic samples give, since real data excites a model more."""

import onnx_ir as ir

from trtkit.data.dataset import Dataset
from trtkit.graph.edit import name_of
from trtkit.graph.layers import is_weighted
from trtkit.quantization.formats import INT8
from trtkit.quantization.placement import place
from trtkit.quantization.plan import Plan
from trtkit.quantization.smoothing import rescaled_name

# Early layers see edges and colours, which synthetic pictures have, and late ones objects, which they lack. In
# ResNet-18, ResNet-50 and YOLOv8n, the MSE range on photographs is about that on synthetic pictures in the first half
# of the network, and 1 to 3.4 times that in the last quarter.
PICTURES = 1.1, 2.0  # after the first layer and the last, and growing with the square of the depth
TEXTS = 1.25  # DistilBERT's ranges on reviews are 0.8 to 1.4 times those on synthetic texts, at any depth
NOISE = 1.5  # real values are correlated, which makes their sums larger than those of noise
FLOATING = 4  # for FP8, which loses only its smallest values by that


def headroom(model: ir.Model, plan: Plan, data: Dataset) -> dict[str, float]:
    """Return what each tensor's range is multiplied by. Real data, and noise for timing, get none."""
    if data.timing_only or not data.synthetic:
        return {}
    depths: dict[str, int] = {}
    for node in model.graph:
        before = max((depths.get(name_of(value), 0) for value in node.inputs if value is not None), default=0)
        depths |= {value.name: before + is_weighted(node) for value in node.outputs if value.name}
    deepest, factors = max(max(depths.values()) - 1, 1), {}
    for edge in place(model, plan).edges:
        depth = depths.get(edge.tensor, 0)
        if plan.quantized[edge.owner] is not INT8:
            factor: float = FLOATING
        elif data.lifelike and not data.of_texts:
            factor = PICTURES[0] + (PICTURES[1] - PICTURES[0]) * (depth / deepest) ** 2 if depth else 1
        else:
            factor = TEXTS if data.of_texts else NOISE if edge.tensor in depths else 1
        factors[edge.tensor] = factors[rescaled_name(edge.tensor)] = factor
    return factors
