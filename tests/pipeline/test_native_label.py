"""After TensorRT's own calibration, the label says what the engine holds."""

import json

import pytest

from tests.support.builds import IMAGES
from tests.support.stored import unpacked

pytestmark = pytest.mark.usefixtures("workdir")

RECORDED = (unpacked("profiles") / "resnet50.implicit.json").read_text()
NO_FORMATS = RECORDED.replace('"Format/Datatype": "', '"Format/Datatype": "N/A due to dynamic shapes", "was": "')


def in_float(text):
    return text.replace("Int8", "FP32").replace("i8i8", "f32f32")


@pytest.mark.parametrize(
    ("text", "label"),
    [(RECORDED, "INT8"), (NO_FORMATS, "INT8"), (in_float(RECORDED), "FP32"), (in_float(NO_FORMATS), "FP32")],
    ids=["int8", "dynamic int8", "float", "dynamic float"],
)
def test_the_label_follows_the_layers(machine, cli, text, label):
    machine.install("8.6").on_build(lambda engine: engine.information.update(json.loads(text)["inspector"]))
    for reused in (False, True):
        done = cli("build", "model.onnx", "--int8", "--no-fp16", "--calibrator", "native", *IMAGES, "--json")
        assert (done.json["result"]["reused"], done.json["result"]["record"]["precision"]) == (reused, label)
        assert ("No layer runs in INT8" in done.err) == (label == "FP32")


def test_without_layer_detail_it_says_that_nothing_shows(machine, cli):
    machine.install("8.6").on_build(lambda engine: engine.information.update(Layers=["stem", "conv1"]))
    done = cli("build", "model.onnx", "--int8", "--calibrator", "native", "--no-layer-detail", *IMAGES)
    assert "nothing shows that TensorRT chose INT8" in done.err
