"""`export --triton`. No server runs here, so the configuration is parsed with Triton's own schema."""

import importlib.util
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf import text_format

import trtkit
from tests.support import models
from tests.support.builds import IMAGES, RANGE, edit_record, listed, record_version_compatibility

pytestmark = pytest.mark.usefixtures("tensorrt")


@pytest.fixture(scope="module")
def schema():
    """tritonclient's `model_config_pb2`, without the gRPC that its package imports."""
    if (package := importlib.util.find_spec("tritonclient")) is None:
        pytest.skip("tritonclient is not installed")
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).parent / "grpc" / "model_config_pb2.py")))


@pytest.fixture(params=["with no GPU", "with the engine loaded", "with a record of 0.2"])
def exported(request, cli, schema, machine):
    """Builds and exports, and gives the parsed configuration with what was printed."""

    def run(*flags, model=None):
        if model:
            models.save(model, "model.onnx")
        cli.ok("build", "model.onnx", "--no-measure-latency", *flags)
        if request.param != "with the engine loaded":
            machine.install(None, gpu=None)
        if request.param == "with a record of 0.2":
            edit_record(independence=None)
        done = cli.ok("export", "model.trt", "--triton", "repository")
        assert Path("repository/model/1/model.plan").read_bytes() == Path("model.trt").read_bytes()
        config = text_format.Parse(Path("repository/model/config.pbtxt").read_text("ascii"), schema.ModelConfig())
        assert (config.name, config.platform) == ("model", "tensorrt_plan")
        tensors = [(t.name, schema.DataType.Name(t.data_type), list(t.dims)) for t in (*config.input, *config.output)]
        return SimpleNamespace(
            config=config, tensors=tensors, batches=config.HasField("dynamic_batching"), err=done.err
        )

    return run


def test_a_static_engine(exported):
    done = exported("--shape", "4x3x16x16")
    assert done.tensors == [("input", "TYPE_FP32", [4, 3, 16, 16]), ("logits", "TYPE_FP32", [4, 10])]
    assert (done.config.max_batch_size, done.batches) == (0, False)


def test_a_dynamic_engine_in_half_precision(exported):
    done = exported("--shape", RANGE, "--fp16", "--io-type", "fp16")
    assert done.tensors == [("input", "TYPE_FP16", [3, 16, 16]), ("logits", "TYPE_FP16", [10])]
    assert (done.config.max_batch_size, done.batches) == (8, True)
    assert not done.err


def test_a_uint8_engine(exported):
    done = exported("--shape", RANGE, "--input-type", "uint8", *IMAGES)
    assert done.tensors == [("input", "TYPE_UINT8", [16, 16, 3]), ("logits", "TYPE_FP32", [10])]
    assert done.config.max_batch_size == 8 and done.batches


@pytest.mark.parametrize("least", [9, 12])
def test_several_profiles_are_batched_unless_they_leave_a_gap(exported, least):
    done = exported("--shape", RANGE, "--shape", f"input:{least}x3x16x16..16x3x16x16..32x3x16x16")
    assert done.config.instance_group[0].profile == ["0", "1"]
    assert done.config.max_batch_size == (32 if least == 9 else 0), "Triton would batch by itself if it were over 1"
    assert done.config.dynamic_batching.preferred_batch_size == ([4, 16] if least == 9 else [])
    assert done.batches == (least == 9) == ("a batch of 9" not in done.err)


def test_a_profile_for_long_sequences_may_take_fewer(exported):
    model = models.model("(int64[N, T] ids) => (float[N, T] y) { y = Cast <to = 1> (ids) }")
    done = exported("--shape", "1x1..8x16..8x16", "--shape", "1x17..2x64..2x64", model=model)
    assert done.tensors == [("ids", "TYPE_INT64", [-1, -1]), ("y", "TYPE_FP32", [-1, -1])]
    assert not done.batches and "a batch of 3" in done.err


def test_one_number_for_each_sample_is_reshaped(exported):
    model = models.model("(float[N, 4] x) => (float[N] y) { y = ReduceMax <axes = [1], keepdims = 0> (x) }")
    [output] = exported("--shape", "1x4..2x4..4x4", model=model).config.output
    assert output.dims == [1] and output.HasField("reshape") and not output.reshape.shape


def test_an_output_whose_first_axis_only_looks_like_the_batch(exported):
    model = models.model("(float[N, 4] x) => (float[M, 2] y) { y = Reshape (x, pairs) }", pairs=np.array([-1, 2]))
    done = exported("--shape", "1x4..2x4..4x4", model=model)
    assert done.tensors == [("x", "TYPE_FP32", [-1, 4]), ("y", "TYPE_FP32", [-1, 2])]
    assert (done.config.max_batch_size, done.batches) == (0, False) and "'y' is not the batch" in done.err


def test_the_time_axis_of_an_lstm_is_no_batch(exported):
    text = "(float[T, 1, 4] x) => (float[T, 1, 1, 8] y) { y = LSTM <hidden_size = 8> (x, w, r) }"
    model = models.model(text, w=models.weight(1, 32, 4), r=models.weight(1, 32, 8))
    model.graph.node[0].name = "lstm\ndynamic_batching { }"
    done = exported("--shape", "1x1x4..16x1x4..64x1x4", model=model)
    assert done.tensors == [("x", "TYPE_FP32", [-1, 1, 4]), ("y", "TYPE_FP32", [-1, 1, 1, 8])]
    assert (done.config.max_batch_size, done.batches) == (0, False)
    assert all(
        "works along the first axis" in each for each in (done.err, Path("repository/model/config.pbtxt").read_text())
    )


@pytest.mark.parametrize(("flags", "batches"), [((), True), (("--extra-output", "turned"), False)])
def test_an_extra_output_counts(exported, flags, batches):
    text = """(float[N, T] x) => (float[N, T] y) {
        turned = Transpose (x)  weights = Softmax <axis = 0> (turned)  y = Transpose (weights)
    }"""
    assert exported("--shape", "1x1..2x2..4x4", *flags, model=models.model(text)).batches == batches


def test_the_dla_core_is_chosen(exported):
    [group] = exported("--fp16", "--dla-core", "1", "--gpu-fallback").config.instance_group
    assert [(device.kind, device.device_id) for device in group.secondary_devices] == [(0, 1)]


@pytest.mark.parametrize("loads", [True, False])
def test_a_scalar_is_refused_and_the_remedy_works(cli, machine, loads):
    text = """(float[2] x, float gain) => (float[2] y, float peak) {
        y = Mul (x, gain)  peak = ReduceMax <keepdims = 0> (y)
    }"""
    models.save(proto := models.model(text), "model.onnx")
    cli("build", "model.onnx")
    machine.install("10.16" if loads else None)
    done = cli("export", "model.trt", "--triton", "r")
    assert done.code == 2 and "--freeze gain:VALUE" in done.err and "'peak' is one" in done.err and "r" not in listed()
    machine.install("10.16")
    proto.graph.output.pop()
    cli("build", models.save(proto, "model.onnx"), "--freeze", "gain:2")
    cli.ok("export", "model.trt", "--triton", "r")


def test_names_stay_text(exported):
    name = 'a" }\nmax_batch_size: 99 # \\ é'
    model = models.model("(float[2] x) => (float[2] y) { y = Neg (x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    done = exported(model=model)
    assert (done.tensors[1][0], done.config.max_batch_size) == (name, 0)


def test_nothing_of_the_users_is_replaced_without_force(cli):
    cli("build", "model.onnx", *IMAGES)
    arguments = ("export", "model.trt", "--triton", "repository", "--name", "mine")
    assert cli(*arguments).code == cli(*arguments).code == 0
    config = Path("repository/mine/config.pbtxt")
    config.write_text("# tuned")
    assert "--force" in cli.refusal(*arguments, "--deepstream", "nvinfer.txt")
    assert config.read_text() == "# tuned" and "nvinfer.txt" not in listed()
    assert cli(*arguments, "--force").code == 0 and "tensorrt_plan" in config.read_text()
    for path in ("model.trt", "model.trt.json", "model.onnx"):
        assert "already an input" in cli("export", "model.trt", "--deepstream", path, "--force").err


def test_bad_usage(cli):
    cli("build", "model.onnx")
    for arguments, words in [
        (("model.trt",), "--triton DIR, --deepstream FILE or"),
        (("model.onnx", "--triton", "r"), "is an ONNX model"),
        (("absent.trt", "--triton", "r"), "Cannot read"),
        (("model.trt", "--triton", "r", "--name", "../up"), "--name"),
        (("model.trt", "--triton", "model.onnx"), "is a file"),
        (("model.trt", "--deepstream", "n.txt"), "Build it with the picture options"),
    ]:
        assert words in cli.refusal("export", *arguments)
    assert "r" not in listed()


@pytest.mark.parametrize(
    ("record", "model", "words"),
    [
        ("new", "gone", None),
        ("of 0.1", "there", None),
        ("of 0.1", "gone", "is gone or has changed"),
        ("of 0.1", "changed", "is gone or has changed"),
        ("gone", "there", "has no record"),
    ],
)
def test_there_is_no_batching_without_a_proof(cli, record, model, words):
    cli("build", "model.onnx", "--shape", RANGE)
    if record == "of 0.1":
        edit_record(independence=None, inputs=None, outputs=None, shape_tensors=None)
    if model == "changed":
        models.save(models.cnn(gain=2), "model.onnx")
    for state, path in ((record, "model.trt.json"), (model, "model.onnx")):
        if state == "gone":
            Path(path).unlink()
    warnings = cli("export", "model.trt", "--triton", "r", "--json").json["warnings"]
    config = Path("r/model/config.pbtxt").read_text()
    assert ("dynamic_batching" in config) == ("max_batch_size: 0" not in config) == (words is None)
    assert [words in each for each in warnings] == ([True] if words else [])


def test_with_no_record_the_engine_must_load(cli, machine):
    cli("build", "model.onnx")
    Path("model.trt.json").unlink()
    machine.install("10.16", gpu=None)
    done = cli("export", "model.trt", "--triton", "r")
    assert done.code == 4 and "without loading it" in done.err


def test_what_would_not_be_served_is_refused_with_every_remedy(cli):
    cli("build", "model.onnx")
    edit_record(timing_only=True, plugins=["/plugins/mine.py"])
    Path("r/model/2").mkdir(parents=True)
    done = cli("export", "model.trt", "--triton", "r", "--force")
    assert done.code == 2 and all(words in done.err for words in ("real data", "shared library", "another --name"))
    assert [path.name for path in Path("r/model").iterdir()] == ["2"]


def test_the_flags_that_the_server_needs_are_given(cli):
    cli("build", "model.onnx")
    record_version_compatibility()
    edit_record(plugins=["/a.so", "/b.so"])
    done = cli.ok("export", "model.trt", "--triton", "r")
    assert "'tensorrt,plugins=/a.so;/b.so'" in done.err and "version-compatible=true" in done.err


def test_the_metadata_of_ultralytics_is_left_out_of_the_plan():
    plan, metadata = trtkit.build("model.onnx").engine.read_bytes(), json.dumps({"stride": 32}).encode()
    Path("yolo.engine").write_bytes(len(metadata).to_bytes(4, "little") + metadata + plan)
    assert trtkit.export("yolo.engine", triton="r").files[0].read_bytes() == plan
