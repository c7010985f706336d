"""What the tests of `trtkit build` share. They work in the folder of the `workdir` fixture."""

from pathlib import Path

from tests.support import models, pictures

IMAGES = ("--images", "images", "--preprocess", "yolo")
INT8 = ("--int8", "--method", "max")
RANGE = "input:1x3x16x16..4x3x16x16..8x3x16x16"
FEED = {"input": pictures.tensor()}
INPUTS = {"images", "model.onnx"}


def listed():
    return {path.name for path in Path().iterdir()}


def logits(source):
    return models.run(source, FEED)["logits"]


def int8_layers(proto):
    dequantized = {node.output[0] for node in proto.graph.node if node.op_type == "DequantizeLinear"}
    weighted = (node for node in proto.graph.node if node.op_type in ("Conv", "Gemm"))
    return {node.name for node in weighted if dequantized.issuperset(node.input[:2])}


def types(tensors):
    return {name: tensor.dtype.name for name, tensor in tensors.items()}
