"""`trtkit build` with the real TensorRT-RTX builder. onnxruntime checks the numbers of the graphs that it is given."""

import json
import logging
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import trtkit
from tests.support import half_cases, models, pictures
from trtkit.core.record import read_record
from trtkit.pipeline import advice, requirements
from trtkit.pipeline import compiling as making
from trtkit.runtime import compile as compiling
from trtkit.runtime.backend import installed, load_backend
from trtkit.runtime.driver import Gpu

pytestmark = pytest.mark.usefixtures("workdir")

IMAGES = ("--images", "images", "--preprocess", "yolo")
INT8 = ("--int8", "--method", "max")
RANGE = "input:1x3x16x16..4x3x16x16..8x3x16x16"
FEED = {"input": pictures.tensor()}
INPUTS = {"images", "model.onnx"}


def listed():
    return {path.name for path in Path().iterdir()}


def logits(source):
    return models.run(source, FEED)["logits"]


@pytest.fixture
def build(cli):
    """A build that must succeed. It gives the record, and the model that TensorRT was given."""

    def run(*arguments, model="model.onnx"):
        done = cli("build", model, "--save-onnx", "saved.onnx", *arguments)
        assert done.code == 0, done.err
        done.record, done.saved = read_record(Path(model).with_suffix(".trt")), onnx.load("saved.onnx")
        return done

    return run


@pytest.fixture
def seen(monkeypatch):
    """What TensorRT's builder is handed, read back from its own objects."""
    found, real = SimpleNamespace(), compiling._build

    def spy(backend, builder, network, config):
        found.name, found.config, found.trt, found.alive = network.name, config, backend.trt, builder
        found.inputs = [network.get_input(index).dtype.name for index in range(network.num_inputs)]
        found.outputs = {t.name: t.dtype.name for t in map(network.get_output, range(network.num_outputs))}
        layers = map(network.get_layer, range(network.num_layers))
        found.layers = {layer.name: layer.get_output(0).dtype.name for layer in layers}
        return real(backend, builder, network, config)

    monkeypatch.setattr(compiling, "_build", spy)
    return found


def int8_layers(proto):
    dequantized = {node.output[0] for node in proto.graph.node if node.op_type == "DequantizeLinear"}
    weighted = (node for node in proto.graph.node if node.op_type in ("Conv", "Gemm"))
    return {node.name for node in weighted if dequantized.issuperset(node.input[:2])}


def range_of(proto, tensor):
    scale = next(n.input[1] for n in proto.graph.node if n.op_type == "QuantizeLinear" and n.input[0] == tensor)
    return 127 * next(onnx.numpy_helper.to_array(each) for each in proto.graph.initializer if each.name == scale)


# Precisions


@pytest.mark.parametrize(
    ("flags", "label", "conv_type", "least", "most"),
    [
        ((), "FP32", "FLOAT", 0, 1e-6),
        (("--fp16",), "FP16", "HALF", 1e-5, 3e-3),
        (INT8, "INT8", "FLOAT", 1e-3, 0.03),
        ((*INT8, "--fp16"), "INT8+FP16", "HALF", 1e-3, 0.03),
    ],
)
def test_each_precision(build, seen, flags, label, conv_type, least, most):
    done = build(*flags, *IMAGES, "--shape", RANGE)
    assert Path("model.trt").read_bytes()[:4] == b"vtrt"
    assert listed() == INPUTS | {"model.trt", "model.trt.json", "saved.onnx"}
    assert (done.record.precision, done.record.timing_only, seen.name) == (label, False, f"trtkit {label}")
    assert (seen.inputs, seen.layers["conv1_node"], seen.outputs) == (["FLOAT"], conv_type, {"logits": "FLOAT"})
    assert int8_layers(done.saved) == ({"stem_node", "conv1_node", "conv2_node"} if "INT8" in label else set())
    onnx.checker.check_model(done.saved, full_check=True)
    error = models.error(logits(done.saved), logits(models.cnn()))
    assert least <= error < most
    assert "TensorRT-RTX" in done.out and "compute capability 8.0" in done.out and RANGE in done.out
    assert ("is the fast choice" in done.err) == (label == "INT8")
    if flags:
        assert done.record.accuracy.error == pytest.approx(error, rel=0.7)
        assert "in simulation, 12 samples" in done.out and "worst channel" in done.out and "top-1" in done.out
        assert "letterbox" in done.out
    else:
        assert done.record.accuracy is None and "not checked" in done.err


def test_bf16(build, seen):
    done = build("--bf16", *IMAGES)
    assert (seen.inputs, seen.layers["conv1_node"], seen.outputs) == (["FLOAT"], "BF16", {"logits": "FLOAT"})
    assert 3e-4 < done.record.accuracy.error < 0.03
    # onnxruntime has no BF16 convolution, so the saved graph is widened, with its weights as they were rounded.
    for tensor in done.saved.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).dtype == ml_dtypes.bfloat16:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float32), tensor.name))
    for node in done.saved.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = onnx.TensorProto.FLOAT
    del done.saved.graph.value_info[:]
    assert 1e-4 < models.error(logits(done.saved), logits(models.cnn())) < 0.03


@pytest.mark.parametrize("case", half_cases.OVERFLOWS)
def test_what_would_overflow_fp16_is_named_and_stays_fp32(build, seen, case):
    proto, feed, at_risk = case()
    np.savez("data.npz", **feed)
    done = build("--fp16", "--no-optimize", "--data", "data.npz", model=models.save(proto, "risky.onnx"))
    assert {seen.layers[name] for name in at_risk} == {"FLOAT"}
    assert any(name in done.out for name in at_risk)
    # Unlike onnxruntime, ONNX's own evaluator really computes in FP16.
    assert models.error(ReferenceEvaluator(done.saved).run(None, feed)[0], models.run(proto, feed)["y"]) < 0.01


def test_the_check_really_rounds_to_half_precision(cli):
    """onnxruntime on its own would compute this in FP32, and find no error."""
    proto = models.model("(float[N, 6] x) => (float[N, 6] y) { big = Add (x, c)  y = Sub (big, c) }", c=4096.0)
    done = cli("build", models.save(proto, "cancel.onnx"), "--fp16", "--max-error", 0.5)
    assert done.code == 3, done.out


def test_the_label_says_what_the_engine_computes_in(build):
    done = build("--fp16", "--keep-fp32", "*")
    assert done.record.precision == "FP32" and "No layer runs in FP16" in done.err
    halves = models.model("(float16[2, 6] x) => (float16[2, 6] y) { y = Tanh (x) }")
    assert build(model=models.save(halves, "half.onnx")).record.precision == "FP16"


def test_a_model_with_fp8_pairs_is_labelled_fp8(build):
    text = """(float[8, 32] x) => (float[8, 32] y) <float8e4m3fn zero = {0}> {
        q = QuantizeLinear (x, scale, zero)  d = DequantizeLinear (q, scale, zero)
        wq = QuantizeLinear (w, scale, zero)  wd = DequantizeLinear (wq, scale, zero)  y = MatMul (d, wd)
    }"""
    proto = models.model(text, 19, scale=0.01, w=models.weight(32, 32))
    proto.ir_version = 9
    assert build("--fp16", "--target-gpu", "8.9", model=models.save(proto, "fp8.onnx")).record.precision == "FP8+FP16"


def test_a_real_detector_from_photographs(build, shared):
    Path("det.onnx").write_bytes((shared / "models/FastestDet.onnx").read_bytes())
    photographs = ("--images", shared / "images/calibration", "--resize", "stretch", "--samples", 4)
    record = build(*INT8, "--fp16", *photographs, model="det.onnx").record
    assert (record.precision, record.int8.samples) == ("INT8+FP16", 4)
    assert record.int8.share > 0.9
    assert not record.accuracy.collapsed


def test_the_library_builds_from_an_iterable():
    batches = ({"input": FEED["input"][start : start + 5]} for start in range(0, 12, 5))
    precision = trtkit.Precision(int8=True, method="max")
    result = trtkit.build("model.onnx", "new/folder/é 1.plan", precision=precision, data=batches)
    assert (result.engine, result.reused, result.record.int8.samples) == (Path("new/folder/é 1.plan"), False, 12)
    assert read_record(result.engine) == result.record


def test_quantize_takes_int8_options_without_the_flag(cli):
    done = cli("quantize", "model.onnx", "-o", "q.onnx", "--method", "max", "--keep-float", "stem*", *IMAGES)
    assert done.code == 0, done.err
    assert int8_layers(onnx.load("q.onnx")) == {"conv1_node", "conv2_node"}
    assert cli("quantize", "model.onnx", "-o", "q.onnx", "--fp16").code == 0
    assert not int8_layers(onnx.load("q.onnx"))


# Precision by hand


def test_keep_float_and_keep_fp32(build, seen):
    done = build(*INT8, "--fp16", *IMAGES, "--keep-float", "conv1*", "--keep-fp32", "stem_node")
    assert int8_layers(done.saved) == {"conv2_node"}
    assert (seen.layers["stem_node"], seen.layers["conv1_node"]) == ("FLOAT", "HALF")
    assert "conv1_node: --keep-float" in done.out and "stem_node: kept on request" in done.out


def test_layer_precision_needs_no_flag_and_the_last_glob_wins(build, seen):
    kinds = ("conv2*:fp32", "conv*:int8", "conv2*:FP16")
    done = build(*IMAGES, "--method", "max", *(f"--layer-precision={kind}" for kind in kinds))
    assert (done.record.precision, int8_layers(done.saved)) == ("INT8+FP16", {"conv1_node"})
    assert (seen.layers["stem_node"], seen.layers["conv2_node"]) == ("FLOAT", "HALF")


def test_a_range_by_hand_overrides_the_file_which_overrides_calibration(build):
    Path("ranges.txt").write_bytes(b"\xef\xbb\xbf# from training\r\n\r\ninput: 2\r\nrelu1: 3\r\n")
    saved = build(*INT8, *IMAGES, "--tensor-ranges", "ranges.txt", "--tensor-range", "relu1:7.5").saved
    assert (range_of(saved, "input"), range_of(saved, "relu1")) == pytest.approx((2, 7.5))
    assert range_of(saved, "pooled") == range_of(build(*INT8, *IMAGES).saved, "pooled")


def test_ranges_for_every_tensor_need_no_data(build):
    done = build("--int8", *(f"--tensor-range={name}:6" for name in ("input", "pooled", "relu1", "relu2")))
    assert (done.record.int8.source, done.record.timing_only, done.record.accuracy) == ("given ranges", False, None)
    assert "not checked" in done.err
    assert models.error(logits(done.saved), logits(models.cnn())) < 0.1


def test_extra_outputs_keep_their_type_and_are_checked(build, seen):
    record = build("--fp16", *IMAGES, "--extra-output", "relu[01]").record
    assert seen.outputs == dict.fromkeys(("logits", "relu0", "relu1"), "FLOAT")
    assert {output.name for output in record.accuracy.outputs} == seen.outputs.keys()


def test_what_tensorrt_8_is_told(monkeypatch):
    """It has no strong typing, so it gets the portable graph, flags, and the layers to pin."""
    rtx, jobs = load_backend("rtx"), []
    old = replace(rtx, can=replace(rtx.can, strong_typing=False))
    monkeypatch.setattr(requirements, "load_backend", lambda name: old)

    def compile_engine(_, job):
        jobs.append(job)
        return compiling.compile_engine(rtx, replace(job, weak_typing=None))

    monkeypatch.setattr(making, "compile_engine", compile_engine)
    precision = trtkit.Precision(int8=True, fp16=True, method="max", keep_fp32=["stem_node"])
    trtkit.build("model.onnx", precision=precision, data=[FEED])
    [job] = jobs
    assert (job.weak_typing.flags, set(job.weak_typing.fp32_nodes)) == (["INT8", "FP16"], {"stem_node"})
    proto = onnx.load_from_string(job.source)
    assert proto.opset_import[0].version <= 17
    assert int8_layers(proto) == {"conv1_node", "conv2_node"}
    assert "Cast" not in {node.op_type for node in proto.graph.node}


# Builder options


def test_builder_options_reach_tensorrt(build, seen):
    options = ("--workspace", "64M", "--optimization-level", 1, "--no-tf32", "--no-layer-detail")
    done = build(*options, "--target-gpu", "sm_89", "--target-gpu", "8.6", "--shape", RANGE, "--shape", "16x3x16x16")
    config, trt = seen.config, seen.trt
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 64 << 20
    assert (config.builder_optimization_level, config.num_optimization_profiles) == (1, 2)
    assert not config.get_flag(trt.BuilderFlag.TF32)
    assert config.profiling_verbosity != trt.ProfilingVerbosity.DETAILED
    assert [config.get_compute_capability(index).name for index in range(2)] == ["SM86", "SM89"]
    assert "compute capability 8.6, 8.9" in done.out and "Profile 1  input:16x3x16x16" in done.out


def test_the_defaults(build, seen):
    done = build()
    assert seen.config.get_flag(seen.trt.BuilderFlag.TF32)
    assert seen.config.profiling_verbosity == seen.trt.ProfilingVerbosity.DETAILED
    assert done.record.profiles == ({"input": "1x3x16x16"},)
    assert "dynamic batch, set to 1" in done.err


def test_a_tensor_that_cannot_be_marked_is_named(build):
    done = build("--debug-tensor", "input", "--debug-tensor", "relu[01]")
    assert done.record.debug_tensors == ("relu0", "relu1")
    assert "for debugging: input." in done.err


def test_inputs_that_share_a_batch_need_one_shape(build):
    proto = models.model("(float[N, 4] a, float[N, 4] b) => (float[N, 4] y) { y = Add (a, b) }")
    record = build("--fp16", "--shape", "a:2x4..4x4..8x4", model=models.save(proto, "two.onnx")).record
    assert record.profiles == (dict.fromkeys("ab", "2x4..4x4..8x4"),)


# Failures


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--no-such-option"], 2, "trtkit build --help"),
        (["--fp16", "--bf16"], 2, "cannot be mixed"),
        (["--method", "max"], 2, "Add --int8"),
        (["--optimization-level", 9], 2, "from 0 to 5"),
        (["--workspace", "lots"], 2, "not a size"),
        (["--fp16", "--max-error", "nan"], 2, "--max-error must be"),
        (["--shape", "input:1x3x8x8"], 2, "does not fit"),
        (["--gpu-fallback"], 2, "--dla-core"),
        (["-o", "model.onnx"], 2, "already an input"),
        (["-o", "images"], 2, "is a directory"),
        (["-o", "engines/"], 2, "names a folder"),
        (["--int8", "--percentile", 99], 2, "--method percentile"),
        (["-o", "model.onnx/a.trt"], 2, "is a file"),
        (["-o", "a" * 300], 2, "too long"),
        (["--save-onnx", "model.trt.json"], 2, "already an input or an output"),
        (["--fp16", "--images", "images/00.png", "-o", "images/00.png"], 2, "already an input"),
        (["--int8", "--calib-cache", "model.trt"], 2, "already an input or an output"),
        (["--int8", *IMAGES, "--calib-cache", "model.onnx"], 2, "not a calibration cache"),
        (["--int8", "--keep-float", "conv9_node"], 2, "Did you mean conv"),
        (["--fp16", "--keep-fp32", "nothing*"], 2, "matches no node"),
        (["--layer-precision", "conv*:int4"], 2, "must be int8, fp16"),
        (["--layer-precision", "conv*"], 2, "GLOB:fp32"),
        (["--int8", "--tensor-range", "relu9:1"], 2, "Did you mean relu"),
        (["--int8", "--tensor-range", "relu1:-1"], 2, "positive"),
        (["--int8", "--tensor-range", "relu1:-1,1"], 2, "one number"),
        (["--int8", "--tensor-ranges", "absent.txt"], 2, "Cannot read absent.txt"),
        (["--extra-output", "relu9"], 2, "matches no tensor"),
        (["--int8", "--max-error", 0.5], 2, "means nothing on random data"),
        (["--int8", "--images", "images", "--mean", "124,116,104"], 2, "0-to-255"),
        (["--fp16", "--mask", "padding"], 2, "names no input"),
        (["--fp16", *IMAGES, "--max-error", 1e-9], 3, "gate is missed in simulation"),
        (["--int8", "--calibrator", "native"], 4, "--calibrator explicit"),
        (["--fp16", "--check-on", "engine"], 4, "--check-on engine needs a GPU"),
        (["--timing-cache", "timings"], 4, "--timing-cache"),
        (["--hardware-compatibility", "ampere-plus"], 4, "--hardware-compatibility ampere-plus"),
        (["--version-compatible"], 4, "--version-compatible"),
        (["--dla-core", 0], 4, "--dla-core"),
        (["--target-gpu", "6.1"], 4, "--target-gpu takes"),
        (["--device", 99], 4, "no GPU 99"),
    ],
)
def test_a_failure_is_one_message_with_an_exit_code_and_leaves_no_file(cli, arguments, code, message):
    done = cli("build", "model.onnx", *arguments, "--json", "--quiet")
    assert (done.code, done.json["exit_code"], done.json["ok"]) == (code, code, False), done.err
    assert (done.json["format"], done.json["version"], done.json["command"]) == ("trtkit.result", 1, "build")
    assert message in done.json["error"]
    assert done.err.strip() == f"Error: {done.json['error']}"
    assert listed() == INPUTS


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_only_a_regular_file_is_ever_replaced(cli):
    os.mkfifo("pipe")
    assert "not a regular file" in cli("build", "model.onnx", "-o", "pipe").err
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"\x80\x02}q\x00.", "torch.onnx.export"),
        (b"vtrt" + bytes(60), "is a TensorRT engine"),
        (models.cnn().SerializeToString()[:5000], "cut short"),
    ],
    ids=["missing", "empty", "lfs", "html", "pickle", "engine", "cut"],
)
def test_a_file_that_is_no_model(cli, content, message):
    if content is not None:
        Path("other.onnx").write_bytes(content)
    done = cli("build", "other.onnx")
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def unparsable():
    return models.save(models.model("(float[2, 4, 4] x) => (float[2] y) { y = Det (x) }"), "det.onnx")


def test_a_parser_error_names_the_node(cli):
    done = cli("build", unparsable())
    assert done.code == 2
    assert "node 'y_node' (Det)" in done.err
    assert "CUDA error 35" not in done.err and "Traceback" not in done.err and "TensorRT error:" not in done.err


def test_tensorrts_log_has_a_threshold(cli):
    def severities(*arguments):
        lines = cli("build", unparsable(), *arguments).err.splitlines()
        return {line.split()[1] for line in lines if line.startswith("TensorRT ")}

    assert severities("--tensorrt-log", "error") == {"error:"}
    assert {"error:", "debug:"} <= severities("--tensorrt-log", "debug")
    assert "Traceback" in cli("build", unparsable(), "--verbose").err


def test_tensorrts_log_goes_to_pythons(caplog):
    with caplog.at_level(logging.ERROR, "trtkit.tensorrt"), pytest.raises(trtkit.InputError):
        trtkit.build(unparsable())
    assert {(each.name, each.levelname) for each in caplog.records} == {("trtkit.tensorrt", "ERROR")}


def test_a_builder_that_gives_up_is_exit_1(cli):
    proto = models.model("(float[N, 4] a, float[M, 4] b) => (float[N, 4] y) { y = Add (a, b) }")
    done = cli("build", models.save(proto, "two.onnx"), "--shape", "a:2x4", "--shape", "b:3x4")
    assert done.code == 1
    assert "could not build the engine" in done.err and "y_node" in done.err


def test_a_missed_gate_reports_what_was_measured_and_keeps_the_old_engine(build, cli):
    build("--fp16", *IMAGES)
    before = Path("model.trt").read_bytes()
    done = cli("build", "model.onnx", "--fp16", *IMAGES, "--max-error", 1e-9, "--json")
    assert done.code == 3
    assert done.json["result"]["accuracy"]["error"] == read_record("model.trt").accuracy.error
    assert Path("model.trt").read_bytes() == before


def test_a_broken_tensorrt_is_no_reason_to_use_rtx(tmp_path):
    Path("site/tensorrt").mkdir(parents=True)
    Path("site/tensorrt/__init__.py").write_text("raise ImportError('libnvinfer.so.10: no such file')")
    environment = os.environ | {"TRTKIT_BACKEND": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    command = [sys.executable, "-m", "trtkit", "build", "model.onnx"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (4, "")
    assert "libnvinfer.so.10" in done.stderr and "--backend rtx" in done.stderr
    assert not Path("model.trt").exists()


def test_only_the_json_object_reaches_standard_output():
    script = "import os, numpy\ndef load_data():\n    print('noise')\n    os.write(1, b'more')\n"
    Path("data.py").write_text(script + "    yield {'input': numpy.ones((2, 3, 16, 16), 'float32')}\n")
    command = [sys.executable, "-m", "trtkit", "build", "model.onnx", "--fp16", "--data", "data.py", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    printed = json.loads(done.stdout)
    assert (printed["ok"], printed["error"], printed["result"]["engine"]) == (True, None, "model.trt")
    assert printed["result"]["record"].items() <= json.loads(Path("model.trt.json").read_text()).items()
    assert "noise" in done.stderr and "more" in done.stderr


# No silent wrong engine


def test_int8_from_random_data_is_labelled_wherever_it_goes(build, cli, seen):
    done = build("--int8")
    assert done.record.timing_only
    assert all("timing only" in text for text in (done.out, done.err, seen.name))
    assert b"timing only" in Path("model.trt").read_bytes()
    again = build("--int8")
    assert all("timing only" in text for text in (again.out, again.err)) and "Up to date" in again.out

    Path("saved.onnx").rename("noise.onnx")
    assert build(*IMAGES, model="noise.onnx").record.timing_only
    gated = cli("build", "noise.onnx", *IMAGES, "--max-error", 0.5)
    assert gated.code == 2 and "random data" in gated.err


def test_a_gate_that_does_not_apply(cli):
    proto = models.model("(float[N, 4, 4, 4] x) => (float[N, 4, 4, 4] y) { y = Tanh (x) }")
    done = cli("build", models.save(proto, "map.onnx"), "--fp16", "--min-agreement", 0.9)
    assert done.code == 2 and "Use --max-error" in done.err


def test_a_collapse_is_reported_also_when_the_engine_is_reused(build):
    for verb in ("Built", "Up to date"):
        done = build(*INT8, *IMAGES, "--tensor-range", "pooled:0.001")
        assert done.out.startswith(verb) and "COLLAPSED" in done.out
        assert "ACCURACY COLLAPSED" in done.err and "conv1_node" in done.err


def test_a_classifier_with_the_default_preset(build):
    assert "--preprocess imagenet" in build("--fp16", "--images", "images").err
    assert "--preprocess imagenet" not in build("--fp16", *IMAGES, "--force").err


@pytest.mark.skipif("tensorrt" in installed(), reason="RTX is not the default here")
def test_rtx_says_so_unless_it_was_asked_for(cli, monkeypatch):
    assert not cli("build", "model.onnx", "--json").json["warnings"]
    monkeypatch.delenv("TRTKIT_BACKEND")
    [warning] = cli("build", "model.onnx", "--json", "--quiet").json["warnings"]
    assert "does not load in TensorRT, Triton or DeepStream" in warning and "pip install tensorrt" in warning
    assert not cli("build", "model.onnx", "--backend", "rtx", "--json").json["warnings"]


def test_an_engine_that_excludes_the_gpu_present(build, monkeypatch):
    monkeypatch.setattr(advice, "find_gpu", lambda index: Gpu("NVIDIA H100", "9.0", 0, 0))
    assert "does not run on this machine's NVIDIA H100" in build().err


@pytest.fixture
def engine(monkeypatch):
    """Lets onnxruntime stand in for a GPU. `spoil` may alter what comes out, and `batches` lists what went in."""
    state = SimpleNamespace(spoil=lambda scores: scores, batches=[])

    def infer(feed):
        state.batches.append(len(feed["input"]))
        return {"logits": state.spoil(models.run(models.cnn(), dict(feed))["logits"])}

    monkeypatch.setattr("trtkit.runtime.target.find_gpu", lambda index: Gpu("RTX 4090", "8.9", 0, 0))
    monkeypatch.setattr("trtkit.pipeline.checking.EngineRunner", lambda *_: nullcontext(SimpleNamespace(run=infer)))
    return state


def test_the_check_on_the_engine_covers_every_end_of_every_profile(build, engine):
    done = build("--fp16", *IMAGES, "--shape", RANGE, "--shape", "input:20x3x16x16")
    assert "on the engine, 12 samples" in done.out
    assert set(engine.batches) == {1, 4, 8, 20}
    assert build("--fp16", *IMAGES, "--check-on", "simulation").record.accuracy.ran_on == "simulation"


@pytest.mark.parametrize(("batch", "factor", "message"), [(8, 1.5, "error is 0.5"), (1, np.nan, "NaN")])
def test_a_fault_at_one_end_of_the_profile_misses_the_gate(cli, engine, batch, factor, message):
    engine.spoil = lambda scores: scores * factor if len(scores) == batch else scores
    done = cli("build", "model.onnx", *INT8, *IMAGES, "--shape", RANGE, "--max-error", 0.1, "--calib-cache", "a.cache")
    assert done.code == 3 and message in done.err
    assert listed() == INPUTS


def test_quantize_does_not_replace_its_data(cli, tmp_path):
    data = tmp_path / "data.npy"
    np.save(data, models.normal(4, 3, 16, 16))
    before = data.read_bytes()
    done = cli(
        "quantize", models.save(models.cnn(), tmp_path / "m.onnx"), "-o", data, "--data", data, "--method", "MAX"
    )
    assert done.code == 2 and "already an input" in done.err and data.read_bytes() == before
