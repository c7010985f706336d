import onnx
import pytest

import trtkit
from tests.support import encoders, models

TOKENS = encoders.tokens(48)


def quantized(tmp_path, proto=None, portable=True, **precision):
    """Gives trtkit's result, and the written model's nodes by their first output."""
    source = models.save(proto or encoders.bert(width=128, head=64), tmp_path / "float.onnx")
    precision = trtkit.Precision(int8=True, **precision)
    result = trtkit.quantize(source, tmp_path / "int8.onnx", precision=precision, data=[TOKENS], portable=portable)
    return result, {node.output[0]: node for node in onnx.load(result.model).graph.node}


def quantized_operands(nodes):
    products = [node for node in nodes.values() if node.name in ("scores0_node", "context0_node")]
    return sum(nodes[name].op_type == "DequantizeLinear" for node in products for name in node.input)


def test_portable_attention_has_the_form_that_fuses(tmp_path):
    result, nodes = quantized(tmp_path)
    assert quantized_operands(nodes) == 4
    # The uneven values are evened out in their projection's weights, with no Mul after the second product.
    assert nodes["joined0/rescaled"].op_type == "Reshape"
    assert [node.op_type for node in nodes.values() if "joined0/rescaled" in node.input] == ["QuantizeLinear"]
    unseen = encoders.tokens(8, seed=1)
    got, want = (models.run(path, unseen)["state0"] for path in (result.model, tmp_path / "float.onnx"))
    assert models.error(got, want) < 0.03
    assert quantized(tmp_path, method="mse")[0].accuracy.error > 1.5 * result.accuracy.error


def test_attention_is_quantized_elsewhere_only_on_request(tmp_path):
    assert quantized_operands(quantized(tmp_path, portable=False, method="max")[1]) == 0
    asked = quantized(tmp_path, portable=False, method="max", layer_precision={"weights0_node": "int8"})
    assert quantized_operands(asked[1]) == 4


@pytest.mark.parametrize("name", ["scores0_node", "weights0_node", "context0_node"])
def test_any_of_its_nodes_returns_a_block_to_float(tmp_path, name):
    result, nodes = quantized(tmp_path, method="max", keep_float=[name])
    assert quantized_operands(nodes) == 0 and result.int8.float_nodes["scores0_node"] == "--keep-float"


def test_heads_with_no_fused_kernel_stay_in_float(tmp_path):
    result, nodes = quantized(tmp_path, encoders.bert(head=32), method="max")
    assert quantized_operands(nodes) == 0 and "heads of 64" in result.int8.float_nodes["scores0_node"]
