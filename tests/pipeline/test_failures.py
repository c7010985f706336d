"""A build that fails says why, with an exit code, and loses nothing."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.builds import IMAGES, INPUTS, listed
from trtkit.core.record import read_record
from trtkit.pipeline.preflight import profile_sizes

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--no-such-option"], 2, "trtkit build --help"),
        (["--fp16", "--bf16"], 2, "cannot be mixed"),
        (["--method", "max"], 2, "Add --int8"),
        (["--optimization-level", 9], 2, "from 0 to 5"),
        (["--max-aux-streams", -2], 2, "from -1 to 64"),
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
        (["--layer-precision", "conv*:int3"], 2, "must be int8, fp8"),
        (["--layer-precision", "conv*"], 2, "GLOB:fp32"),
        (["--int8", "--tensor-range", "relu9:1"], 2, "Did you mean relu"),
        (["--int8", "--tensor-range", "relu1:-1"], 2, "positive"),
        (["--int8", "--tensor-range", "relu1:-1,1"], 2, "one number"),
        (["--int8", "--tensor-ranges", "absent.txt"], 2, "Cannot read absent.txt"),
        (["--extra-output", "relu9"], 2, "matches no tensor"),
        (["--int8", "--max-drop", 0.5], 2, "mean nothing on random data"),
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
    assert message in done.err and not list(Path().glob("other.trt*"))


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


def test_a_builder_that_gives_up_is_exit_1(cli, monkeypatch):
    monkeypatch.setattr(profile_sizes, "_contradiction", lambda *_: None)  # which would refuse these sizes first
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


def test_quantize_does_not_replace_its_data(cli, tmp_path):
    data = tmp_path / "data.npy"
    np.save(data, models.normal(4, 3, 16, 16))
    before = data.read_bytes()
    done = cli(
        "quantize", models.save(models.cnn(), tmp_path / "m.onnx"), "-o", data, "--data", data, "--method", "MAX"
    )
    assert done.code == 2 and "already an input" in done.err and data.read_bytes() == before
