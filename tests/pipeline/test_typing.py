"""Precision in the graph, or by the builder's flags."""

import pytest

import trtkit
from tests.support.builds import FEED, int8_layers

pytestmark = pytest.mark.usefixtures("workdir")


def test_what_tensorrt_8_is_told(machine):
    """It has no strong typing, so it gets the portable graph, flags, and the layers to pin."""
    machine.install("8.6")
    precision = trtkit.Precision(int8=True, fp16=True, method="max", keep_fp32=["stem_node"])
    trtkit.build("model.onnx", precision=precision, data=[FEED])
    [engine] = machine.engines
    assert engine.flags == {"INT8", "FP16", "OBEY_PRECISION_CONSTRAINTS", "TF32"}
    assert engine.pinned.keys() & {node.name for node in engine.model.graph.node} == {"stem_node"}
    assert engine.model.opset_import[0].version <= 17
    assert int8_layers(engine.model) == {"conv1_node", "conv2_node"}
    assert "Cast" not in {node.op_type for node in engine.model.graph.node}
