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
from tests.support.builds import IMAGES, RANGE, listed

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture(scope="module")
def schema():
    """tritonclient's `model_config_pb2`, without the gRPC that its package imports."""
    if (package := importlib.util.find_spec("tritonclient")) is None:
        pytest.skip("tritonclient is not installed")
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).parent / "grpc" / "model_config_pb2.py")))


@pytest.fixture(params=["from the record", "from the engine"])
def exported(request, cli, schema):
    """Builds and exports, and gives the parsed configuration with what was printed."""
    if request.param == "from the engine":
        request.getfixturevalue("machine").install("10.16")

    def run(*flags, model=None):
        if model:
            models.save(model, "model.onnx")
        built = cli("build", "model.onnx", "--no-measure-latency", *flags)
        assert built.code == 0, built.err
        if request.param == "from the engine":
            Path("model.trt.json").unlink()
        done = cli("export", "model.trt", "--triton", "repository")
        assert done.code == 0, done.err
        assert Path("repository/model/1/model.plan").read_bytes() == Path("model.trt").read_bytes()
        assert ("loads in neither" in done.err) == (request.param == "from the record")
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
    assert "taken for the batch" not in done.err


def test_a_uint8_engine(exported):
    done = exported("--shape", RANGE, "--input-type", "uint8", *IMAGES)
    assert done.tensors == [("input", "TYPE_UINT8", [16, 16, 3]), ("logits", "TYPE_FP32", [10])]
    assert done.config.max_batch_size == 8 and "taken for the batch" not in done.err


@pytest.mark.parametrize("least", [9, 12])
def test_several_profiles_are_batched_unless_they_leave_a_gap(exported, least):
    done = exported("--shape", RANGE, "--shape", f"input:{least}x3x16x16..16x3x16x16..32x3x16x16")
    assert (done.config.max_batch_size, done.config.instance_group[0].profile) == (32, ["0", "1"])
    assert done.config.dynamic_batching.preferred_batch_size == ([4, 16] if least == 9 else [])
    assert done.batches == (least == 9) == ("a batch of 9" not in done.err)


def test_a_profile_for_long_sequences_may_take_fewer(exported):
    model = models.model("(int64[N, T] ids) => (float[N, T] y) { y = Cast <to = 1> (ids) }")
    done = exported("--shape", "1x1..8x16..8x16", "--shape", "1x17..2x64..2x64", model=model)
    assert done.tensors == [("ids", "TYPE_INT64", [-1]), ("y", "TYPE_FP32", [-1])]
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
    done = cli(*arguments, "--deepstream", "nvinfer.txt")
    assert done.code == 2 and "--force" in done.err
    assert config.read_text() == "# tuned" and "nvinfer.txt" not in listed()
    assert cli(*arguments, "--force").code == 0 and "tensorrt_plan" in config.read_text()
    for path in ("model.trt", "model.trt.json", "model.onnx"):
        assert "already an input" in cli("export", "model.trt", "--deepstream", path, "--force").err


def test_bad_usage(cli):
    cli("build", "model.onnx")
    for arguments, words in [
        (("model.trt",), "--triton DIR or --deepstream FILE"),
        (("model.onnx", "--triton", "r"), "is an ONNX model"),
        (("absent.trt", "--triton", "r"), "Cannot read"),
        (("model.trt", "--triton", "r", "--name", "../up"), "--name"),
        (("model.trt", "--triton", "model.onnx"), "is a file"),
        (("model.trt", "--deepstream", "n.txt"), "Build it with --images"),
    ]:
        done = cli("export", *arguments)
        assert done.code == 2 and words in done.err, done.err
    assert "r" not in listed()


def test_with_no_gpu_it_says_what_it_could_not_learn(cli):
    cli("build", "model.onnx", "--shape", RANGE)
    Path("model.onnx").unlink()
    assert "taken for the batch" in cli("export", "model.trt", "--triton", "r").err
    Path("model.trt.json").unlink()
    done = cli("export", "model.trt", "--triton", "r")
    assert done.code == 4 and "without loading it" in done.err


def test_the_metadata_of_ultralytics_is_left_out_of_the_plan(machine):
    plan, metadata = trtkit.build("model.onnx").engine.read_bytes(), json.dumps({"stride": 32}).encode()
    Path("yolo.engine").write_bytes(len(metadata).to_bytes(4, "little") + metadata + plan)
    assert trtkit.export("yolo.engine", triton="r").files[0].read_bytes() == plan
