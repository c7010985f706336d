"""Models, pictures and text files as users really have them, from the command line to the engine."""

import pickle
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.data.test_images import DISGUISES
from tests.support import half_cases, models, pictures
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.load import load_model

FEED = {"input": pictures.tensor(4)}
INT8 = ("--int8", "--method", "max")


@pytest.fixture
def build(cli, tmp_path, monkeypatch):
    """Builds a file or a proto, with `feed` as its data. The builder's model is left in `saved.onnx`."""
    monkeypatch.chdir(tmp_path)

    def run(model, *options, feed=None):
        if isinstance(model, onnx.ModelProto):
            model = models.save(model, tmp_path / "model.onnx")
        if feed is not None:
            np.savez("data.npz", **feed)
            options = (*options, "--data", "data.npz")
        fixed = "-o out.trt --save-onnx saved.onnx --force --json --backend rtx --target-gpu 8.9 --check-on simulation"
        return cli("build", model, *options, *fixed.split())

    return run


def record_of(result):
    assert result.code == 0, result.err
    return result.json["result"]["record"]


def refusal_of(result, tmp_path):
    assert result.code == 2, result.err
    assert not list(tmp_path.glob("out.trt*"))
    return result.json["error"]


def saved_error(proto, feed):
    got = OnnxRunner(load_model("saved.onnx")).run(feed)
    return max(models.error(got[name], want) for name, want in models.run(proto, feed).items())


def saved_interface():
    graph = onnx.load("saved.onnx").graph
    return [(value.name, value.type.tensor_type.elem_type) for value in (*graph.input, *graph.output)]


@pytest.mark.parametrize("case", half_cases.OVERFLOWS)
def test_nodes_that_overflow_stay_fp32_and_are_reported(build, case):
    proto, feed, at_risk = case()
    assert set(record_of(build(proto, "--fp16", "--no-optimize", feed=feed))["fp32_nodes"]) == at_risk
    assert saved_error(proto, feed) < 0.005


@pytest.mark.parametrize("options", [["--fp16"], ["--bf16"], ["--fp16", *INT8]], ids=" ".join)
def test_casts_resize_scales_and_branches_get_consistent_types(build, options):
    proto = models.model(
        """(float[1, 8, 4, 4] x, bool c) => (float[1, 8, 8, 8] y) {
            same = Cast <to = 1> (x)
            outer = Conv (same, w)
            narrow = Cast <to = 10> (outer)
            wide = Cast <to = 1> (narrow)
            chosen = If (c) <
                then_branch = g1 () => (float[1, 8, 4, 4] a) { a = Add (outer, wide) },
                else_branch = g2 () => (float[1, 8, 4, 4] b) { b = Conv (outer, w) }>
            y = Resize (chosen, , scales)
        }""",
        w=models.weight(8, 8, 1, 1),
        scales=[1.0, 1.0, 2.0, 2.0],
    )
    feed = {"x": models.normal(1, 8, 4, 4), "c": np.array(True)}
    record_of(build(proto, *options, feed=feed))
    onnx.checker.check_model("saved.onnx", full_check=True)
    for condition in (True, False):
        assert 0 < saved_error(proto, feed | {"c": np.array(condition)}) < 0.03


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_with_sequence_lengths_builds(build, op):
    rows = 8 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    text = f"(float[5, 2, 8] x, int32[2] n) => (float[5, 1, 2, 8] y) {{ y = {op} <hidden_size = 8> (x, w, w, , n) }}"
    record = record_of(build(models.model(text, w=models.weight(1, rows, 8)), "--fp16", "--range", "n:1,5"))
    assert "sequence lengths" in record["fp32_nodes"]["y_node"]


def test_a_scan_builds_with_its_body_in_fp32(build):
    text = """(float[4, 8] x, float[3, 4, 8] steps) => (float[4, 8] y) {
        start = MatMul (x, w)
        y = Scan (start, steps) <num_scan_inputs = 1, body = g (float[4, 8] s, float[4, 8] e) => (float[4, 8] t) {
            [step] t = Add (s, e)
        }>
    }"""
    record = record_of(build(models.model(text, w=models.weight(8, 8)), "--fp16"))
    assert record["fp32_nodes"] == {"step": "inside a Scan"}


def test_a_key_value_cache_stays_an_input(build):
    text = "(float[2, 1, 4, 5] past, float[2, 1, 1, 5] new, int64[2] at) => (float[2, 1, 4, 5] y)"
    proto = models.model(text + "{ y = TensorScatter (past, new, at) }", opset=24)
    assert list(record_of(build(proto, "--fp16"))["fp32_nodes"]) == ["y_node"]


@pytest.mark.parametrize("opset", [9, 10, 11, 12])
@pytest.mark.parametrize("weights", ["inputs", "constants"])
def test_old_models_are_upgraded_and_quantized(build, opset, weights):
    proto = models.cnn()
    graph = proto.graph
    proto.ir_version, proto.opset_import[0].version = 3, opset
    if weights == "inputs":
        graph.input.extend(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in graph.initializer)
    else:
        for weight in graph.initializer:
            graph.node.insert(0, onnx.helper.make_node("Constant", [], [weight.name], value=weight))
        del graph.initializer[:]
    assert record_of(build(proto, *INT8, "--fp16", feed=FEED))["int8"]["layers"] == 3
    assert [name for name, _ in saved_interface()] == ["input", "logits"]
    assert saved_error(proto, FEED) < 0.02


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "mes modèles" / "net.onnx"
    path.parent.mkdir()
    onnx.save(models.cnn(), path, save_as_external_data=True, location="net weights.bin")
    return path


@pytest.mark.parametrize("options", [[], ["--fp16"], INT8], ids=" ".join)
def test_external_data_is_found_from_another_folder_and_stays_external(build, external, tmp_path, options):
    record = record_of(build(external.relative_to(tmp_path), *options, feed=FEED))
    assert record["model_files"] == ["net weights.bin"]
    assert (tmp_path / "saved.onnx").stat().st_size < (tmp_path / "saved.onnx.data").stat().st_size / 4
    assert saved_error(models.cnn(), FEED) < 0.02


@pytest.mark.parametrize("opset", [11, 17])
def test_replacing_every_weight_keeps_the_model_external_and_its_source_intact(build, tmp_path, opset):
    text = "(float[N, 4, 32] x) => (float[N, 4, 32] y) { y = MatMul (x, w) }"
    proto = models.model(text, opset, w=models.weight(32, 32))
    onnx.save(proto, "net.onnx", save_as_external_data=True, location="saved.onnx.data")
    before = (tmp_path / "saved.onnx.data").read_bytes()
    assert record_of(build("net.onnx", *INT8, "--no-fp16", "--range", "x:-1,1"))["int8"]["layers"] == 1
    assert (tmp_path / "saved.onnx.data").read_bytes() == before
    assert (tmp_path / "saved.onnx.2.data").stat().st_size == len(before)


def test_broken_external_data_is_named(build, external, tmp_path):
    data = external.with_name("net weights.bin")
    data.write_bytes(data.read_bytes()[:-4])
    assert "net weights.bin is cut short" in refusal_of(build(external), tmp_path)
    data.unlink()
    assert "net weights.bin, which is missing" in refusal_of(build(external), tmp_path)


def test_inputs_of_every_type_keep_their_types(build):
    proto = models.model(
        """(float gain, uint8[N, 4, 16] bytes, int64[N, 4] ids, bool[N, 4, 1] keep, double[N, 4, 16] wide)
        => (float[N, 4, 16] y) {
            a = Cast <to = 1> (bytes)
            b = Gather (table, ids)
            c = Cast <to = 1> (wide)
            small = Div (a, top)
            sum = Sum (small, b, c)
            kept = Where (keep, sum, gain)
            y = MatMul (kept, w)
        }""",
        table=models.normal(5, 16),
        top=255.0,
        w=models.weight(16, 16),
    )
    record = record_of(build(proto, *INT8, "--range", "gain:-1,1", "--range", "wide:-1,1"))
    assert "ids 0 to 4" in record["data"]
    assert (record["int8"]["layers"], record["accuracy"]["collapsed"]) == (1, False)
    graph = proto.graph
    assert saved_interface() == [(v.name, v.type.tensor_type.elem_type) for v in (*graph.input, *graph.output)]


def test_awkward_names_work_in_options_data_and_caches(build, tmp_path):
    names = {"input": "input:0", "pooled": "/m.0/Conv_output_0", "relu1": "a/b", "conv1": "a_b", "relu2": "../up"}
    names["logits"] = "é" * 300
    proto = models.cnn()
    for value in (*proto.graph.input, *proto.graph.output):
        value.name = names[value.name]
    for node in proto.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
        node.name = f"{node.output[0]}[0]"
    options = [*INT8, "--calib-cache", "c.cache", "--shape", "input:0:2x3x16x16", "--tensor-range", "input:0:1.27"]
    record = record_of(build(proto, *options, "--keep-float", "conv2[0]", feed={"input:0": FEED["input"]}))
    assert record["profiles"] == [{"input:0": "2x3x16x16"}]
    assert "conv2[0]" in record["int8"]["float_nodes"]
    assert "\ninput:0: 3c23d70a\n/m.0/Conv_output_0: " in (tmp_path / "c.cache").read_text()
    assert [name for name, _ in saved_interface()] == ["input:0", "é" * 300]
    assert "input:0 2 to 3" in record_of(build(proto, "--fp16", "--range", "input:0:2,3"))["data"]


def test_an_untidy_folder_calibrates_like_a_clean_one(build, tmp_path):
    for index, disguise in enumerate(DISGUISES.values()):
        picture = Image.fromarray(pictures.pixels(1, seed=index)[0]).convert("L").convert("RGB")
        for folder in ("clean", f"untidy/{index}"):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / "clean" / f"{index}.png")
        disguise(picture, tmp_path / "untidy" / str(index))
    for name in ("._a.jpg", "Thumbs.db", "a.txt", "labels.xml"):
        (tmp_path / "untidy" / name).write_text("no picture")
    saved = []
    for folder in ("clean", "untidy"):
        record = record_of(build(models.cnn(), *INT8, "--images", folder))
        assert record["int8"]["samples"] + record["accuracy"]["samples"] == len(DISGUISES)
        saved.append((tmp_path / "saved.onnx").read_bytes())
    assert saved[0] == saved[1]


def test_a_half_written_picture_and_an_empty_folder_are_errors(build, tmp_path):
    folder = pictures.folder(tmp_path / "photos")
    Image.fromarray(pictures.pixels(1)[0]).save(folder / "cut.jpg")
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:-100])
    assert "cut.jpg" in refusal_of(build(models.cnn(), *INT8, "--images", folder), tmp_path)
    (tmp_path / "none").mkdir()
    assert "none holds no files" in refusal_of(build(models.cnn(), *INT8, "--images", "none"), tmp_path)


def test_a_checkpoint_is_named_for_what_it_is(build, tmp_path):
    with zipfile.ZipFile("net.onnx", "w") as file:
        file.writestr("model/data.pkl", pickle.dumps({}))
    assert "torch.onnx.export" in refusal_of(build("net.onnx"), tmp_path)


def test_an_engine_is_not_taken_for_a_model(build, tmp_path):
    record_of(build(models.cnn()))
    (tmp_path / "out.trt").rename("net.onnx")
    (tmp_path / "out.trt.json").unlink()
    assert "is a TensorRT engine" in refusal_of(build("net.onnx"), tmp_path)


@pytest.mark.parametrize("options", [["--fp16"], ["--int8"], INT8], ids=" ".join)
def test_nan_in_a_sample_names_the_sample_and_the_input(build, tmp_path, options):
    samples = pictures.tensor(6)
    samples[4, 1, 2, 3] = np.nan
    message = refusal_of(build(models.cnn(), *options, feed={"input": samples}), tmp_path)
    assert "'input' has NaN in data.npz[4]" in message


@pytest.mark.parametrize("method", ["auto", "max"])
def test_nan_in_an_activation_names_the_sample_and_the_tensor(build, tmp_path, method):
    text = "(float[N, 4, 16] x) => (float[N, 4, 16] y) { root = Sqrt (x)  y = MatMul (root, w) }"
    samples = models.normal(6, 4, 16) ** 2
    samples[4, 1, 2] = -1
    result = build(models.model(text, w=models.weight(16, 16)), "--int8", "--method", method, feed={"x": samples})
    assert "'root' for data.npz[4]" in refusal_of(result, tmp_path)


@pytest.mark.parametrize("shape", ["2,3,16,16", " input : 2 x 3 x 16 x 16 ", "input:[2, 3, 16, 16]", "input:2X3X16X16"])
def test_options_are_read_as_people_type_them(build, shape):
    options = ["--shape", shape, "--keep-fp32", " stem_node ", "--range", " input : -2, 2 ", "--samples", " 2 "]
    options += ["--hardware-compatibility", " none\r"]
    record = record_of(build(models.cnn(), "--fp16", *options))
    assert (record["profiles"], list(record["fp32_nodes"])) == ([{"input": "2x3x16x16"}], ["stem_node"])
    assert record["data"] == "2 synthetic samples (seed 0): pictures in input -2 to 2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--tensor-ranges", "# From training\ninput: 1\npooled: 4.5\nrelu1: 6\nrelu2: 8\n"),
        ("--calib-cache", "TRT-8601-EntropyCalibration2\ninput: 3c010204\npooled: 3d31d7ad\nrelu1: 3d8aa5db\n"),
    ],
    ids=["ranges", "cache"],
)
def test_text_saved_on_windows_reads_the_same(build, tmp_path, option, text, encoding):
    saved = []
    for content in (text.encode(), text.replace(": ", " :  ").replace("\n", " \r\n\r\n").encode(encoding)):
        (tmp_path / "file.txt").write_bytes(content)
        assert record_of(build(models.cnn(), "--int8", option, "file.txt"))["int8"]["layers"] == 3
        saved.append((tmp_path / "saved.onnx").read_bytes())
    assert saved[0] == saved[1]


def test_a_shape_too_large_for_its_data_is_refused(build, tmp_path):
    proto = models.model("(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Relu (x) }")
    assert "4.5 GiB, over the limit" in refusal_of(build(proto, "--fp16", "--shape", "1x3x20000x20000"), tmp_path)
    assert "2,147,483,647 elements" in refusal_of(build(proto, "--shape", "1x3x90000x90000"), tmp_path)
