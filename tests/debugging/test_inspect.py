import json

import numpy as np
import pytest

import trtkit
from tests.support import models
from trtkit.core.shapes import ShapeRange, TensorSpec
from trtkit.debugging.inspection import EngineContents, EngineInspection, EngineLayer, ModelTensor, describe_layer
from trtkit.report.inspect import show_inspection
from trtkit.report.text import console
from trtkit.runtime.cuda.driver import why_no_gpu
from trtkit.runtime.inference.header import Header

RTX = trtkit.BuilderOptions(backend="rtx", optimization_level=0)
without_gpu = pytest.mark.skipif(not why_no_gpu(), reason="this is about a machine with no GPU")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = models.save(models.cnn(1), tmp_path_factory.mktemp("inspect") / "cnn.onnx")
    return trtkit.build(model, precision=trtkit.Precision(fp16=True), options=RTX).engine


def test_model(tmp_path):
    info = trtkit.inspect(models.save(models.cnn(), tmp_path / "named wrongly.trt"), options=RTX)
    assert info.kind == "model"
    assert info.inputs == (ModelTensor("input", "float32", ("N", 3, 16, 16)),)
    assert info.outputs == (ModelTensor("logits", "float32", ("N", 10)),)
    assert info.opsets == {"ai.onnx": 17}
    assert info.operators["Conv"] == 3
    assert info.weights == {"float32": 32 * 27 + 2 * 32 * 288 + 2 * 32 + 320 + 10}
    assert info.parser.startswith("TensorRT-RTX")
    assert (info.quantized, info.rejected, info.not_parsed) == ({}, (), None)


def test_precisions_of_a_quantized_model(tmp_path):
    proto = models.model(
        """(float[1, 4] x) => (float16[1, 4] y) {
            q = QuantizeLinear (x, scale, zero)
            d = DequantizeLinear (q, scale, zero)
            y = Cast <to = 10> (d)
        }""",
        scale=0.1,
        zero=np.int8(0),
    )
    info = trtkit.inspect(models.save(proto, tmp_path / "m.onnx"), options=RTX)
    assert info.quantized == {"int8": 1}
    assert info.activations == {"int8": 1, "float32": 1, "float16": 1}


def test_every_node_that_the_parser_rejects_is_named(tmp_path, cli):
    proto = models.model("(float[1, 4] x) => (float[1, 4] y) { a = Frobnicate (x) y = Twiddle (a) }")
    shown = cli.ok("inspect", models.save(proto, tmp_path / "m.onnx"), "--backend", "rtx")
    assert "node 'a_node' (Frobnicate)" in shown.out
    assert "node 'y_node' (Twiddle)" in shown.out


def test_a_model_is_described_without_any_tensorrt(tmp_path, cli, machine):
    machine.install(None)
    result = cli("inspect", models.save(models.cnn(), tmp_path / "m.onnx"), "--json").json["result"]
    assert result["inputs"] == [{"name": "input", "dtype": "float32", "shape": ["N", 3, 16, 16]}]
    assert result["parser"] is None
    assert "installed" in result["not_parsed"]


def test_names_stay_text(tmp_path, cli):
    proto = models.model("(float[1] x) => (float[1] y) { y = Relu (x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "[red]a\x1b[2J"
    shown = cli("inspect", models.save(proto, tmp_path / "m.onnx"))
    assert "[red]a\\x1b[2J" in shown.out


@without_gpu
def test_engine_without_a_gpu_shows_its_record_and_header(engine, cli):
    info = trtkit.inspect(engine)
    assert (info.kind, info.size, info.contents) == ("engine", engine.stat().st_size, None)
    assert (info.header.backend, info.header.version) == ("rtx", info.record.target.version)
    shown = cli.ok("inspect", engine)
    assert "FP16" in shown.out
    assert "needs an NVIDIA GPU" in shown.out


def test_ultralytics_metadata_is_shown(engine, tmp_path, cli):
    metadata = json.dumps({"names": {"0": "café"}}).encode()
    path = tmp_path / "yolo.engine"
    path.write_bytes(len(metadata).to_bytes(4, "little") + metadata + engine.read_bytes())
    shown = cli("inspect", path)
    assert '{"names": {"0": "café"}}' in shown.out
    assert "no record" in shown.out


def test_the_record_of_another_plan_is_not_shown(engine, tmp_path):
    (tmp_path / "m.trt").write_bytes(engine.read_bytes()[:-8])
    (tmp_path / "m.trt.json").write_bytes(engine.with_suffix(".trt.json").read_bytes())
    assert trtkit.inspect(tmp_path / "m.trt").record is None


@pytest.mark.parametrize(
    ("entry", "layer"),
    [
        ("conv + relu", EngineLayer("conv + relu", None, ())),
        (
            {"Name": "input_Q", "LayerType": "Reformat", "Outputs": [{"Format/Datatype": "Row major Int8 format"}]},
            EngineLayer("input_Q", "Reformat", ("Row major Int8 format",)),
        ),
        (
            {"Name": "a", "LayerType": "gemm", "Outputs": [{"Format": "Linear", "Datatype": "Half"}]},
            EngineLayer("a", "gemm", ("Half Linear",)),
        ),
    ],
)
def test_layers_in_each_form_of_the_inspector(entry, layer):
    assert describe_layer(entry) == layer


def test_the_contents_of_an_engine_are_shown(tmp_path):
    contents = EngineContents(
        inputs=(TensorSpec("x", "float32", (-1, 3)),),
        outputs=(TensorSpec("y", "float16", (-1,)),),
        profiles=({"x": ShapeRange((1, 3), (2, 3), (4, 3))},),
        layers=(EngineLayer("conv + relu", "CaskConvolution", ("Int8",)),),
        context_memory=3 << 20,
    )
    with (tmp_path / "out").open("w") as file:
        show_inspection(
            console(file), EngineInspection(tmp_path, 1, Header("tensorrt", None, None), None, contents, None)
        )
    shown = " ".join((tmp_path / "out").read_text().split())
    assert "input x float32 ?x3 1x3..2x3..4x3 output y float16 ?" in shown
    assert "conv + relu CaskConvolution Int8" in shown
    assert "3.0 MiB" in shown


def test_cache(tmp_path, cli):
    path = tmp_path / "table"
    path.write_bytes(b"\xef\xbb\xbfTRT-8601-EntropyCalibration2\r\ninput:0: 3f000000\r\n")
    assert trtkit.inspect(path).ranges == {"input:0": 63.5}
    assert cli("inspect", path).out.split()[-3:] == ["input:0", "63.5", "0.5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x80\x02}q", "PyTorch"),
        (b"TRT-8601-EntropyCalibration2\ninput: 3f", "line 2"),
        (models.cnn().SerializeToString()[:999], "cut short"),
    ],
    ids=["missing", "empty", "lfs", "html", "torch", "short cache", "short model"],
)
def test_other_files_are_explained(tmp_path, cli, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    shown = cli("inspect", tmp_path / "file")
    assert (shown.code, shown.out) == (2, "")
    assert message in shown.err
