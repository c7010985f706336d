"""A Clip among a transformer's layers as a Max and a Min.

TensorRT 8.6 compiles such layers together, but for a Clip, which cuts them into parts with no fusion between them.
"""

from trtkit.graph.attention import find_attention
from trtkit.graph.edit import operand, upstream
from trtkit.graph.ops import floats
from trtkit.graph.passes.gelu import ROUNDED, find_gelus
from trtkit.graph.passes.rewriter import Rewriter
from trtkit.graph.patterns import made_by


def clips_as_bounds(rewriter: Rewriter) -> int:
    """Rewrite all but those among convolutions, whose kernels take them, and in a GELU, which a later pass seeks."""
    clips = rewriter.nodes("Clip")
    if not clips or not find_attention(rewriter.model, quantized=True):
        return 0
    convolutions = rewriter.nodes("Conv", "ConvTranspose")
    among = set(upstream((node.inputs[0] for node in convolutions), lambda _: True))
    among |= {node.outputs[0] for gelu in find_gelus(rewriter.model, ROUNDED) for node in gelu.nodes}
    count = 0
    for node in clips:
        source = node.inputs[0]
        bounds = [(op_type, bound) for index, op_type in ((1, "Max"), (2, "Min")) if (bound := operand(node, index))]
        if not bounds or not floats([source]) or node.outputs[0] in among or made_by(source, "Conv", "ConvTranspose"):
            continue
        if any(rewriter.known.shape(bound) != () for _, bound in bounds):
            continue
        if len(bounds) == 2:
            source = rewriter.add("Max", [source, node.inputs[1]], [node], "at_least")
        node.op_type, bound = bounds[-1]  # it keeps its name, and so any pin
        rewriter.replace(node.outputs[0], rewriter.redo(node, [source, bound], "bounded")[0])
        count += 1
    return count
