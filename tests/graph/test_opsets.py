import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support import models
from trtkit.core.errors import InputError
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import tensors
from trtkit.graph.load import load_model
from trtkit.graph.opsets import opset_of, upgrade
from trtkit.pipeline.prepare import checked_upgrade

FEED = {"x": models.normal(1, 4, 6, 6)}
WEIGHTS = {
    "w": models.weight(16, 4, 3, 3),
    "scales": [1.0, 1.0, 2.0, 2.0],
    "uneven": [1.0, 1.0, 1.5, 1.5],
    "grid": models.normal(1, 5, 5, 2),
    "boxes": [[0.5, 1.0, 4.0, 5.0]],
    "first": [0],
    "four": models.normal(4) ** 2,
    "column": [4, 36, 1],
}
CASES = [
    (9, "a = Conv (x, w)  y = Clip <min = 0.0, max = 0.5> (a)"),
    (9, 'a = Upsample <mode = "linear"> (x, scales)  y = Relu (a)'),
    (9, "a = Slice <starts = [1], ends = [3], axes = [1]> (x)  y = Pad <pads = [0, 0, 1, 1, 0, 0, 1, 1]> (a)"),
    (9, "a = BatchNormalization (x, four, four, four, four)  y = Dropout <ratio = 0.3> (a)"),
    (10, 'y = Resize <mode = "nearest"> (x, uneven)'),
    (11, "a = Softmax <axis = 1> (x)  b = ReduceSum <axes = [2]> (a)  y = Squeeze <axes = [0]> (b)"),
    (12, "a, b = Split <axis = 1, split = [1, 3]> (x)  y = Unsqueeze <axes = [0]> (b)"),
    (13, "y = RoiAlign <output_height = 2, output_width = 2> (x, boxes, first)"),
    (17, "a, b = Split <axis = 1> (x)  c = ReduceMean <axes = [1]> (a)  y = ReduceMax (c)"),
    (17, 'y = GridSample <mode = "bicubic"> (x, grid)'),
    (17, "a = Reshape (x, column)  y = DFT (a)"),
]


def build(tmp_path, opset, body):
    proto = models.model(f"(float[1, 4, 6, 6] x) => (float[] y) {{ {body} }}", opset, **WEIGHTS)
    return proto, load_model(models.save(proto, tmp_path / "model.onnx"))


@pytest.mark.parametrize("target", [13, 19, 22])
@pytest.mark.parametrize(("opset", "body"), CASES)
def test_upgrading_keeps_results_and_names(tmp_path, opset, body, target):
    proto, model = build(tmp_path, opset, body)
    result = upgrade(model, target)
    assert (opset_of(model), opset_of(result)) == (opset, max(opset, target))
    assert (result is model) == (opset >= target)
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    assert set(tensors(model)) <= set(tensors(result))
    assert {node.name for node in model.graph} <= {node.name for node in result.graph}
    assert not any(node.op_type == "Constant" for node in result.graph)
    np.testing.assert_allclose(OnnxRunner(result).run(FEED)["y"], models.run(proto, FEED)["y"], atol=1e-5)


def test_group_normalization_gets_a_scale_per_channel(tmp_path):
    text = "(float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) { y = GroupNormalization <num_groups = 2> (x, s, s) }"
    model = load_model(models.save(models.model(text, 18, s=[2.0, 3.0]), tmp_path / "model.onnx"))
    assert upgrade(model, 22).graph[0].inputs[1].const_value.numpy().tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize("op", ["My_TRT", "vendor.Mine"])
def test_plugins_pass_through(tmp_path, op):
    _, model = build(tmp_path, 11, f"a = ReduceSum <axes = [1]> (x)  b = {op} <size = 3> (a)  y = Relu (b)")
    result = upgrade(model, 19)
    plugin = result.graph[1]
    assert (plugin.op_identifier(), plugin.attributes["size"].value) == (model.graph[1].op_identifier(), 3)
    assert set(result.opset_imports) == set(model.opset_imports)
    assert len(result.graph[0].inputs) == 2


def test_an_upgrade_that_changes_the_result_is_refused(tmp_path, monkeypatch):
    def relabel(proto, opset):
        proto.opset_import[0].version = opset
        return proto

    monkeypatch.setattr(onnx.version_converter, "convert_version", relabel)
    with pytest.raises(InputError, match="opset 11 changes 'y'"):
        checked_upgrade(build(tmp_path, 11, "y = Softmax <axis = 1> (x)")[1], 13)
