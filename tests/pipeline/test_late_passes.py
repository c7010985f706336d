"""The passes that rewrite a model once it has its precision."""

import numpy as np
import onnx
import pytest

import trtkit
from tests.support import models
from tests.support.models import normal
from tests.support.rewriting import CLASSIFIER, CONVNEXT, WEIGHTS

INT8 = {"int8": True, "method": "max"}


def prepared(tmp_path, text):
    shape = (32, 8, 8) if text is CONVNEXT else (8, 32)
    return models.save(models.model(text, **WEIGHTS), tmp_path / "model.onnx"), [normal(16, *shape)]


@pytest.mark.parametrize("text", [CONVNEXT, CLASSIFIER])
@pytest.mark.parametrize("portable", [False, True])
def test_a_quantized_model_keeps_its_answers_its_cache_and_its_pairs(tmp_path, text, portable):
    path, data = prepared(tmp_path, text)
    answers, caches = [], []
    for optimize in (False, True):
        precision = trtkit.Precision(**INT8, calib_cache=tmp_path / f"{optimize}.cache")
        options = trtkit.BuilderOptions(optimize=optimize)
        done = trtkit.quantize(
            path, tmp_path / "q.onnx", precision=precision, data=data, options=options, portable=portable
        )
        answers.append(models.run(done.model, {"x": data[0]})["y"])
        caches.append(precision.calib_cache.read_text())
    assert done.rewrites and caches[0] == caches[1]
    np.testing.assert_allclose(*answers, atol=1e-5)
    nodes = onnx.load(done.model).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    weighted = [
        node for node in nodes if node.name in ("h_node", "y_node", "q_node", "out_node") and node.op_type == "MatMul"
    ]
    assert len(weighted) == 2 and {makers[name] for node in weighted for name in node.input} == {"DequantizeLinear"}


@pytest.mark.parametrize("text", [CONVNEXT, CLASSIFIER])
@pytest.mark.parametrize("precision", [{}, {"fp16": True}, {"bf16": True}, {**INT8, "fp16": True}, {"fp8": True}])
def test_the_rewritten_model_builds(tmp_path, text, precision):
    path, data = prepared(tmp_path, text)
    shapes = ["1x32x8x8..2x32x8x8..4x32x8x8" if text is CONVNEXT else "1x8x32..2x8x32..4x8x32"]
    record = trtkit.build(path, precision=trtkit.Precision(**precision), data=data, shapes=shapes).record
    assert ("flattened products" if text is CONVNEXT else "products with unread rows") in record.rewrites
    assert not precision or record.accuracy.error < 0.1


@pytest.mark.parametrize(
    ("precision", "groups", "in_float"),
    [
        ({**INT8, "fp16": True}, 1, True),
        ({**INT8, "fp16": True, "layer_precision": {"mixed_node": "int8"}}, 32, False),
        ({**INT8, "fp16": True, "keep_fp32": ["mixed_node"]}, 32, True),
        (INT8, 32, False),
    ],
)
def test_a_large_depthwise_layer_is_grouped_only_in_half_precision(tmp_path, precision, groups, in_float):
    path, data = prepared(tmp_path, CONVNEXT)
    done = trtkit.quantize(path, tmp_path / "q.onnx", precision=trtkit.Precision(**precision), data=data)
    (conv,) = (node for node in onnx.load(done.model).graph.node if node.op_type == "Conv")
    assert onnx.helper.get_node_attr_value(conv, "group") == groups
    assert ("mixed_node" in done.int8.float_nodes) == in_float
