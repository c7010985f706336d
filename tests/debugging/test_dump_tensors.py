import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.debugging.test_compare import TOKENS, in_half, scaled, transformer
from tests.support import models
from trtkit import BuilderOptions, Precision
from trtkit.core.record import read_record, record_path
from trtkit.runtime.backend import load_backend

INNER = [node.output[0] for node in models.cnn().graph.node]
CPU = ("--runtime", "onnxruntime")
RTX = ("--backend", "rtx", "--optimization-level", 0)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", models.normal(1, 3, 16, 16))
    return models.save(models.cnn(), tmp_path / "model.onnx")


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Real RTX engines, with each kind of marking and with none."""
    pytest.importorskip("tensorrt_rtx")
    folder = tmp_path_factory.mktemp("engines")
    path = models.save(models.cnn(), folder / "model.onnx")
    marks = {"marked": {"debug_tensors": ["relu*"]}, "unfused": {"debug_unfused": True}, "plain": {}, "again": {}}
    options = {name: BuilderOptions(backend="rtx", optimization_level=0, **mark) for name, mark in marks.items()}
    return {name: trtkit.build(path, folder / f"{name}.trt", options=options[name]).engine for name in marks}


@pytest.fixture(params=["rtx", "8.6"], ids=["listener", "outputs"])
def built(request, machine, model):
    """Builds the model on a machine that runs it, and gives the engine's path."""
    machine.install(request.param)
    return lambda name, **options: trtkit.build(model, f"{name}.trt", options=BuilderOptions(**options)).engine


def doubled(name, array):
    return array * 2 if name == "logits" else array


def arrays(done):
    assert done.code == 0, done.err
    result = done.json["result"]
    return {tensor["name"]: np.load(f"{result['folder']}/{tensor['files']['numpy']}") for tensor in result["tensors"]}


def test_the_reference_from_the_cpu(cli, model):
    batch = models.normal(3, 3, 16, 16)
    np.save("three.npy", batch)
    found = arrays(cli("dump-tensors", model, "-o", "dump", *CPU, "--data", "three.npy", "--json"))
    assert list(found) == INNER
    assert models.error(found["logits"], models.run(model, {"input": batch})["logits"]) < 1e-5
    np.testing.assert_array_equal(found["relu1"], np.maximum(found["conv1"], 0))
    np.testing.assert_array_equal(np.load("dump/dump_inputs.npz")["input"], batch)


def test_globs_formats_and_assigned_files(cli, model, tmp_path):
    options = "--tensor", "relu[01]", "--format", "raw, text", "--tensor-file", "logits:out.npy"
    cli.ok("dump-tensors", model, "-o", "dump", *CPU, *options)
    stems = "0000_relu0", "0001_relu1", "0002_logits"
    expected = {"tensor_summary.json", "dump_inputs.npz", *(stem + end for stem in stems for end in (".raw", ".str"))}
    assert {path.name for path in (tmp_path / "dump").iterdir()} == expected
    assert np.load("out.npy").shape == (1, 10)
    cli.ok("dump-tensors", model, "-o", "dump", *CPU, "--summary-only")
    assert [path.name for path in (tmp_path / "dump").iterdir()] == ["tensor_summary.json"]


def test_an_overflow_is_called_out(cli, tmp_path):
    half = in_half(models.save(transformer(gain=1000), tmp_path / "loud.onnx"), tmp_path / "half.onnx")
    np.savez(tmp_path / "data.npz", **TOKENS[0])
    done = cli("dump-tensors", half, "-o", tmp_path / "dump", *CPU, "--data", tmp_path / "data.npz")
    assert "First non-finite tensor: square," in done.out
    entries = json.loads((tmp_path / "dump/tensor_summary.json").read_text())["tensors"]
    assert next(entry["type"] for entry in entries if entry["name"] == "square") == "HALF"


def test_what_cannot_be_dumped_is_listed(cli, tmp_path):
    text = """(float[4] x, bool go) => (float[4] y) {
        list = SequenceConstruct (x)
        first = SequenceAt (list, zero)
        y = If (go) <then_branch = a () => (float[4] r) { r = Relu (first) },
                     else_branch = b () => (float[4] n) { n = Neg (x) }>
    }"""
    done = cli("dump-tensors", models.save(models.model(text, zero=0), tmp_path / "m.onnx"), "-o", tmp_path / "d", *CPU)
    assert "(not a tensor of numbers): list." in done.out and "(inside a subgraph): r, n." in done.out


@pytest.mark.parametrize("half", [False, True])
def test_a_simulated_bad_range_is_traced(model, half):
    precision = Precision(int8=True, fp16=half, method="max", tensor_ranges={"relu1": 0.5})
    data = ({"input": models.normal(1, 3, 16, 16, seed=seed)} for seed in range(4))  # can be read only once
    dump = trtkit.dump_tensors(model, "dump", runtime="onnxruntime", precision=precision, data=data)
    assert {tensor.name: tensor.type for tensor in dump.tensors}["relu1/quantize"] == "INT8"
    found = trtkit.compare(model, "dump").first_wrong
    assert (found.tensor, found.cause) == ("relu1", "quantization")


def test_bad_requests(cli, model, engines, tmp_path):
    cases = {
        "Did you mean relu1": [model, *CPU, "--tensor", "rleu1"],
        "not a format": [model, *CPU, "--format", "npz"],
        "already an input": [model, *CPU, "--tensor-file", f"logits:{model}"],
        "cannot be simulated": [model, *CPU, "--int8", "--calibrator", "native"],
        "Choose one": [model, *CPU, "--format", "npy", "--summary-only"],
        "is an engine": [engines["marked"], "--fp16"],
        "A check option applies to a model": [engines["marked"], "--max-error", 0.1],
        "nothing to check": [model, *CPU, "--max-error", 0.1],
        "--check-on engine": [model, *CPU, "--fp16", "--check-on", "engine"],
        "precision and check options": [model, "--like", engines["plain"], "--max-error", 0.1],
        "needs the record": [model, "--like", model],
        "Leave out the precision": [model, "--like", engines["plain"], "--fp16"],
        "no debug tensors. Build it again with `trtkit build --debug-tensor": [engines["plain"]],
        "Did you mean relu2": [engines["marked"], "--tensor", "rleu2"],
    }
    for reason, arguments in cases.items():
        assert reason in cli.refusal("dump-tensors", *arguments, "-o", "dump")
    assert not (tmp_path / "dump").exists()


def test_without_a_gpu_the_cpu_is_offered(no_gpu, cli, model):
    done = cli("dump-tensors", model, "-o", "dump")
    assert done.code == 4 and "--runtime onnxruntime" in done.err


def test_rtx_builds_both_kinds_of_marking(engines):
    assert read_record(engines["marked"]).debug_tensors == ("relu0", "relu1", "relu2")
    plans = {name: path.read_bytes() for name, path in engines.items()}
    # Two builds give the same bytes, so a difference comes from the marking.
    assert plans["plain"] == plans["again"] and len(set(plans.values())) == 3


def test_a_marked_engine(cli, model, machine, built):
    marked = built("marked", debug_tensors=["relu*"])
    done = cli("dump-tensors", marked, "-o", "dump", "--json")
    assert list(arrays(done)) == ["relu0", "relu1", "relu2", "logits"]
    assert done.json["result"]["skipped"]["conv1"] == "not marked when the engine was built"
    assert trtkit.compare(model, "dump").error < 1e-5
    assert "prevents its fusion" in cli("dump-tensors", marked, "-o", "dump", "--tensor", "relu1").out
    machine.engine(marked).spoil = doubled
    assert trtkit.compare(built("plain"), marked).first_wrong.node == "logits_node"


def test_an_engine_that_stays_silent(cli, built, tmp_path):
    """Only running it can tell, if it marks unfused tensors or has no record."""
    if load_backend().can.unfused_debug_tensors:
        engine = built("unfused", debug_unfused=True)
    else:
        record_path(engine := built("foreign")).unlink()
    assert "no debug tensors" in cli.refusal("dump-tensors", engine, "-o", "dump")
    assert json.loads((tmp_path / "dump/tensor_summary.json").read_text())["metadata"]["complete"] is False


def test_a_failure_while_the_engine_runs(cli, built, tmp_path, monkeypatch):
    marked, save = built("marked", debug_tensors=["relu*"]), np.save

    def interrupted(file, array):
        if (tmp_path / "dump/0000_relu0.npy").exists():
            raise KeyboardInterrupt
        save(file, array)

    monkeypatch.setattr(np, "save", interrupted)
    assert cli("dump-tensors", marked, "-o", "dump").code == 130
    summary = json.loads((tmp_path / "dump/tensor_summary.json").read_text())
    assert not summary["metadata"]["complete"] and [entry["name"] for entry in summary["tensors"]] == ["relu0"]


def test_a_model_gets_a_debug_engine(cli, model, built):
    assert list(arrays(cli("dump-tensors", model, "-o", "dump", "--json"))) == INNER
    assert trtkit.compare(model, "dump").error < 1e-5


@pytest.mark.parametrize(("faulty", "verdict"), [(2, "still shows"), (1, "does not show"), (0, "no fault")])
def test_like_says_whether_the_fault_still_shows(cli, model, machine, faulty, verdict):
    @machine.on_build
    def spoil_the_first(engine):
        if len(machine.engines) <= faulty:
            engine.spoil = doubled

    done = cli("dump-tensors", model, "-o", "dump", "--like", trtkit.build(model).engine, "--tensor", "conv1")
    assert verdict in done.out and "1 tensors" in done.out, done.err


def test_like_takes_the_precision_and_the_data_from_the_record(cli, model):
    pytest.importorskip("tensorrt_rtx")
    np.save("calibration.npy", models.normal(12, 3, 16, 16))
    settings = "--int8", "--method", "max", "--data", "calibration.npy"
    cli.ok("build", model, *settings, "--no-gate", *RTX)
    like = cli("dump-tensors", model, "-o", "like", *CPU, "--like", "model.trt", "--json")
    assert like.json["result"]["precision"] == "INT8+FP16" and like.json["result"]["like"]["shows"]
    cli.ok("dump-tensors", model, "-o", "same", *CPU, *settings, "--fp16")
    assert trtkit.compare("like", "same").error == 0


def test_a_rescaled_tensor_answers_to_its_name_in_the_model(cli, tmp_path):
    proto = models.cnn()
    gains = np.geomspace(0.01, 100, 32, dtype=np.float32)
    factors = {"w1": gains[:, None, None, None], "b1": gains, "w2": 1 / gains[:, None, None]}
    path = models.save(scaled(proto, **factors), tmp_path / "uneven.onnx")
    np.save(tmp_path / "x.npy", models.normal(12, 3, 16, 16))
    options = "--int8", "--data", tmp_path / "x.npy", "--tensor", "relu1", "--json"
    assert list(arrays(cli("dump-tensors", path, "-o", tmp_path / "dump", *CPU, *options))) == ["relu1/rescaled"]


def test_a_model_that_changed_since_the_build_is_not_traced_through(cli, model, built):
    cli.ok("build", model, "--debug-tensor", "relu*")
    assert trtkit.compare("model.trt", "model.trt").measured
    models.save(models.cnn(gain=2), model)
    assert not trtkit.compare("model.trt", "model.trt").measured


def test_a_caffe_network_at_another_size(cli, shared, tmp_path):
    network, weights = (shared / f"models/mtcnn/det1.{suffix}" for suffix in ("prototxt", "caffemodel"))
    alone, shape = shutil.copy(network, tmp_path), ("--shape", "data:1x3x40x30")
    done = cli("dump-tensors", alone, "--weights", weights, "-o", tmp_path / "dump", *CPU, *shape, "--json")
    assert arrays(done)["prob1"].shape == (1, 2, 15, 10)
    cli.ok("compare", network, tmp_path / "dump", *shape, "--max-error", 0)
    assert trtkit.compare(tmp_path / "dump", tmp_path / "dump").measured


def test_an_input_of_bytes(cli, model, tmp_path):
    (tmp_path / "images").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)).save("images/a.png")
    bad, images = models.save(scaled(models.cnn(), w1=1.5), "bad.onnx"), ("--images", "images", "--preprocess", "yolo")
    floats = arrays(cli("dump-tensors", model, "-o", "floats", *CPU, *images, "--json"))
    as_bytes = arrays(cli("dump-tensors", model, "-o", "good", *CPU, *images, "--input-type", "uint8", "--json"))
    assert models.error(as_bytes["logits"], floats["logits"]) < 1e-5
    cli.ok("dump-tensors", bad, "-o", "bad", *CPU, *images, "--input-type", "uint8")
    result = trtkit.compare("good", "bad")
    assert result.first_wrong.node == "conv1_node" and result.measured
    assert "uint8 1x16x16x3" in cli.refusal("compare", model, "good")


def test_spaces_around_a_glob(cli, model):
    globs = "--tensor", " relu[01] ", "--tensor", "logits"
    assert list(arrays(cli("dump-tensors", model, "-o", "dump", *CPU, *globs, "--json"))) == [
        "relu0",
        "relu1",
        "logits",
    ]
    compared = cli("compare", model, model, *globs, "--json").json["result"]["tensors"]
    assert [row["name"] for row in compared] == ["relu0", "relu1", "logits"]


@pytest.mark.parametrize(
    "line",
    [
        "dump-tensors model.onnx -o dump --runtime onnxruntime --tensor-file logits:x.npy",
        "compare model.onnx model.onnx --save-results x.npy",
        "compare model.onnx model.onnx --html x.npy",
        "profile model.onnx --save x.npy",
    ],
)
def test_no_output_replaces_the_data(cli, model, line):
    assert "already an input" in cli.refusal(*line.split(), "--data", "x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), models.normal(1, 3, 16, 16))


@pytest.mark.parametrize("name", ["0000_logits.npy", "dump_inputs.npz"])
def test_a_dump_with_a_damaged_header(cli, model, tmp_path, name):
    cli.ok("dump-tensors", model, "-o", "dump", *CPU, "--tensor", "logits")
    path = tmp_path / "dump" / name
    damaged = (tmp_path / "x.npy").read_bytes().replace(b"}", b"(", 1)
    if path.suffix == ".npy":
        path.write_bytes(damaged)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("input.npy", damaged)
    assert name in cli.refusal("compare", model, "dump")


def test_gates_shape_the_model_that_is_dumped_as_they_do_a_build(cli, model):
    np.save("calibration.npy", models.normal(12, 3, 16, 16))
    line = "dump-tensors", model, "-o", "dump", *CPU, "--int8", "--method", "max", "--data", "calibration.npy"
    line += "--tensor-range", "relu1:0.5", "--min-int8-share", 0.1
    assert "relu1/quantize" in arrays(cli(*line, "--json"))
    mended = arrays(cli(*line, "--max-error", 0.05, "--json"))
    assert "input/quantize" in mended and "relu1/quantize" not in mended
    assert cli(*line, "--max-error", 1e-6).code == 3
