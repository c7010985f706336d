import json

import pytest

import trtkit
from tests.support import models
from trtkit.core.shapes import ShapeRange, TensorSpec
from trtkit.runtime.backend import load_backend

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = models.save(models.cnn(), tmp_path_factory.mktemp("inspect") / "cnn.onnx")
    shapes = ["input:1x3x16x16..2x3x16x16..4x3x16x16", "input:8x3x16x16"]
    return trtkit.build(model, shapes=shapes, options=trtkit.BuilderOptions(optimization_level=0)).engine


def test_inspect_gives_bindings_profiles_layers_and_memory(engine):
    info = trtkit.inspect(engine)
    assert info.not_loaded is None
    assert info.header.backend == info.record.target.backend
    contents = info.contents
    assert contents.inputs == (TensorSpec("input", "float32", (-1, 3, 16, 16)),)
    assert contents.outputs == (TensorSpec("logits", "float32", (-1, 10)),)
    assert contents.profiles == (
        {"input": ShapeRange((1, 3, 16, 16), (2, 3, 16, 16), (4, 3, 16, 16))},
        {"input": ShapeRange(*[(8, 3, 16, 16)] * 3)},
    )
    assert any(layer.type and layer.outputs for layer in contents.layers), contents.layers
    assert contents.context_memory > 0


def test_inspect_command_shows_a_loaded_engine(engine, cli):
    shown = cli("inspect", engine)
    assert shown.code == 0, shown.err
    assert "1x3x16x16..2x3x16x16..4x3x16x16" in shown.out
    assert "Each execution context needs" in shown.out
    contents = cli("inspect", engine, "--json").json["result"]["contents"]
    assert contents["profiles"][1]["input"]["max"] == [8, 3, 16, 16]


def test_inspect_loads_an_ultralytics_engine(engine, tmp_path):
    metadata = json.dumps({"stride": 32}).encode()
    path = tmp_path / "yolo.engine"
    path.write_bytes(len(metadata).to_bytes(4, "little") + metadata + engine.read_bytes())
    info = trtkit.inspect(path)
    assert (info.header.metadata, info.record, info.not_loaded) == ({"stride": 32}, None, None)
    assert info.contents.inputs[0].name == "input"


def test_inspect_asks_the_parser(tmp_path):
    good = trtkit.inspect(models.save(models.cnn(), tmp_path / "good.onnx"))
    assert (good.parser, good.rejected) == (str(load_backend()), ())
    bad = models.model("(float[1, 4] x) => (float[1, 4] y) { y = Frobnicate (x) }")
    assert "Frobnicate" in trtkit.inspect(models.save(bad, tmp_path / "bad.onnx")).rejected[0]


def test_doctor_builds_and_runs_an_engine(cli, device_library):
    result = cli("doctor", "--json").json["result"]
    findings = {finding["name"]: finding for finding in result["findings"]}
    assert all(findings[name]["works"] for name in ("GPU", "TensorRT", "Build engines", "Run engines")), findings
    assert device_library in findings["Run engines"]["detail"]
    assert result["gpus"][0]["memory"] > 1 << 30
    assert float(result["machine"]["cuda"]) >= 11
