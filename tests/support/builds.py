"""What the tests of `trtkit build` share. They work in the folder of the `workdir` fixture."""

import json
from pathlib import Path

from tests.support import models, pictures

IMAGES = ("--images", "images", "--preprocess", "yolo")
INT8 = ("--int8", "--method", "max")
RANGE = "input:1x3x16x16..4x3x16x16..8x3x16x16"
FEED = {"input": pictures.tensor()}
INPUTS = {"images", "model.onnx"}


def listed():
    return {path.name for path in Path().iterdir()}


def edit_record(**fields):
    """Change the record of model.trt. None takes a field out, as in the record of an earlier release."""
    record = json.loads((path := Path("model.trt.json")).read_text()) | fields
    path.write_text(json.dumps({name: value for name, value in record.items() if fields.get(name, 0) is not None}))


def record_version_compatibility():
    """The builder behind the stand-in has no lean runtime, so only the record of model.trt can say this."""
    settings = json.loads(Path("model.trt.json").read_text())["settings"]
    edit_record(settings=settings | {"options": settings["options"] | {"version_compatible": True}})


def logits(source):
    return models.run(source, FEED)["logits"]


def int8_layers(proto):
    dequantized = {node.output[0] for node in proto.graph.node if node.op_type == "DequantizeLinear"}
    weighted = (node for node in proto.graph.node if node.op_type in ("Conv", "Gemm"))
    return {node.name for node in weighted if dequantized.issuperset(node.input[:2])}


def types(tensors):
    return {name: tensor.dtype.name for name, tensor in tensors.items()}
