import shutil
from pathlib import Path

import onnx
import pytest

import trtkit
from tests.support import models
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.sources import resolve as resolving
from trtkit.sources.layout import choose_graph
from trtkit.sources.resolve import resolve, resolve_unless_dump


def folder_of(path, *names):
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text("{}")
    return path


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("onnx/model.onnx onnx/model_quantized.onnx onnx/model_fp16.onnx onnx/model_q4f16.onnx", "onnx/model.onnx"),
        ("onnx/model_O4.onnx onnx/model_qint8_avx512_vnni.onnx onnx/model.onnx", "onnx/model.onnx"),
        ("model_int8.onnx model_fp16.onnx", "model_fp16.onnx"),
        ("best.int8.onnx best.onnx best.pt", "best.onnx"),
        ("model_quantized.onnx", "model_quantized.onnx"),
        ("config.json model.safetensors", None),
    ],
)
def test_the_float_graph_is_chosen(files, chosen):
    assert choose_graph(files.split(), "source") == chosen


def test_several_graphs_are_named_without_their_variants(tmp_path):
    folder_of(tmp_path, "onnx/encoder_model.onnx", "onnx/encoder_model_fp16.onnx", "onnx/decoder_model.onnx")
    with pytest.raises(InputError, match=r"graphs: onnx/decoder_model.onnx, onnx/encoder_model.onnx. Name one, as in"):
        resolve(tmp_path)


def test_a_graph_further_down_counts_only_where_nothing_is_nearer(tmp_path):
    assert resolve(folder_of(tmp_path, "weights/best.onnx", ".cache/old.onnx")) == tmp_path / "weights/best.onnx"
    assert resolve(folder_of(tmp_path, "model.onnx")) == tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("files", "message"),
    [((), "holds no model"), (("config.json", "pytorch_model.bin"), "pytorch_model.bin, a pickle")],
)
def test_a_folder_with_no_safe_model_says_so(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        resolve(folder_of(tmp_path, *files))


def test_an_export_without_torch_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(resolving, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"trtkit\[hub\]"):
        resolve(folder_of(tmp_path, "config.json", "model.safetensors"))


def test_a_dump_stays_a_dump_with_a_model_in_it(tmp_path):
    assert resolve_unless_dump(folder_of(tmp_path, "input.npy")) == tmp_path
    assert resolve_unless_dump(folder_of(tmp_path, "model.onnx")) == tmp_path / "model.onnx"
    assert resolve_unless_dump(folder_of(tmp_path, "tensor_summary.json")) == tmp_path


@pytest.fixture
def folder(workdir):
    Path("models/net.v1/onnx").mkdir(parents=True)
    shutil.copy("model.onnx", "models/net.v1/onnx")
    return "models/net.v1"


def test_a_folder_builds_an_engine_of_its_name_and_reuses_it(folder, cli):
    first, second = (cli("build", f"{folder}/", "--json").json["result"] for _ in range(2))
    assert (first["engine"], first["reused"], second["reused"]) == ("net.v1.trt", False, True)


@pytest.mark.parametrize(
    "line",
    [
        "inspect {}",
        "quantize {} -o out.onnx --images images",
        "evaluate {0} --reference {0} --images images",
        "compare {0} {0} --model {0}",
        "dump-tensors {} -o dump --runtime onnxruntime",
    ],
)
def test_every_command_takes_a_folder(folder, cli, line):
    cli.ok(*line.format(folder).split())


def test_a_model_proto_is_built_and_reused_by_its_content(workdir):
    first = trtkit.build(models.cnn())
    assert (first.engine, trtkit.build(models.cnn()).reused) == (Path("model.trt"), True)
    assert "the model" in trtkit.build(models.cnn(gain=2.0)).rebuilt_because


def test_a_model_proto_is_evaluated(workdir):
    result = trtkit.evaluate(models.cnn(), reference="model.onnx", data=trtkit.ImageFolder("images"), max_drop=0)
    assert result.samples and not result.missed


def test_what_is_no_whole_model_is_refused(workdir):
    onnx.save(onnx.load("model.onnx"), "apart.onnx", save_as_external_data=True, size_threshold=0)
    cases = {
        "not dict": {},
        "no outputs": onnx.ModelProto(),
        "without its external data": onnx.load("apart.onnx", load_external_data=False),
    }
    for message, model in cases.items():
        with pytest.raises(InputError, match=message):
            trtkit.build(model)
