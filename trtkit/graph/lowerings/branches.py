"""Lowers an If whose condition is constant at the profiles' shapes to the branch that it takes.

Layers in a branch are not quantized, and TensorRT wants both branches to be valid at every shape.
"""

import onnx_ir as ir

from trtkit.graph.lowerings.expansion import Expansion
from trtkit.graph.settled import Settled


def inline_branch(op: Expansion, node: ir.Node, settled: Settled) -> bool:
    if (condition := settled.value(node.inputs[0])) is None:
        return False
    branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for name in list(branch.initializers):
        op.graph.register_initializer(branch.initializers.pop(name))
    branch.remove(nodes)
    op.graph.insert_before(node, nodes)
    # The branch may tell more of its results' shapes than the If did.
    for value, result in zip(node.outputs, results, strict=True):
        value.shape = value.shape if result.shape is None else result.shape
    return op.finish(*results)
