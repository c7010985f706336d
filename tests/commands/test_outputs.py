"""No command replaces a file that it reads, and an engine behind a link stays whole."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import models, pictures
from trtkit.core.record import read_record

pytestmark = pytest.mark.usefixtures("workdir")

QUANTIZE = "quantize model.onnx --method max"
DUMP = "dump-tensors net.onnx --runtime onnxruntime"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("first", "line"),
    [
        ("", f"{QUANTIZE} --images images -o images/03.png"),
        ("", f"{QUANTIZE} --images list.txt -o images/03.png"),
        ("", f"{QUANTIZE} --images list.txt -o list.txt"),
        ("", f"{QUANTIZE} --data arrays -o arrays/0.npy"),
        ("", f"{QUANTIZE} --tensor-ranges ranges.txt -o ranges.txt"),
        ("", "build net.onnx --save-onnx weights.bin"),
        ("", "build --config --only a -o trtkit.toml"),
        ("", "build --config"),
        ("", "compare model.onnx net.onnx --html weights.bin"),
        ("", "compare model.onnx net.onnx --data arrays --save-results arrays/0.npy"),
        ("", "evaluate net.onnx --reference model.onnx --images images --html weights.bin"),
        ("", "evaluate net.onnx --images images --metric metric.py:mine --html metric.py"),
        ("", "profile net.onnx --save weights.bin"),
        ("", "profile net.onnx --int8 --tensor-ranges ranges.txt --csv ranges.txt"),
        ("", f"{DUMP} -o dump --tensor-file logits:weights.bin"),
        ("build net.onnx", "compare net.trt model.onnx --html net.trt.json"),
        ("build net.onnx", "compare net.trt model.onnx --html weights.bin"),
        (f"{DUMP} -o dump", "compare dump model.onnx --html dump/0000_stem.npy"),
        (f"{DUMP} -o dump", "compare dump model.onnx --html dump/tensor_summary.json"),
        (f"{DUMP} -o dump", "compare dump dump --html net.onnx"),
        (f"{DUMP} -o dump", f"{DUMP} -o dump --data dump/0000_stem.npy"),
    ],
)
def test_an_output_that_is_also_read_is_refused(cli, first, line):
    onnx.save(models.cnn(), "net.onnx", save_as_external_data=True, location="weights.bin")
    Path("arrays").mkdir()
    np.save("arrays/0.npy", pictures.tensor(2))
    Path("list.txt").write_text("images/03.png\n")
    Path("ranges.txt").write_text("input: 1\n")
    Path("metric.py").write_text("def mine(outputs, reference, label): return 1\n")
    Path("trtkit.toml").write_text("[builds.a]\nmodel='model.onnx'\noutput='weights.bin'\n[builds.b]\nmodel='net.onnx'")
    assert not first or cli(*first.split()).code == 0
    before = contents()
    done = cli(*line.split())
    assert done.code == 2 and "already an input" in done.err, done.err
    assert contents() == before


def test_outputs_beside_the_inputs_can_be_written_again(cli):
    dump = "dump-tensors model.onnx --runtime onnxruntime -o dump"
    lines = [dump, f"{dump} --data dump/dump_inputs.npz", "compare dump model.onnx --html dump/page.html"]
    for line in 2 * [
        *lines,
        f"{QUANTIZE} --images images -o images/q.onnx --calib-cache images/cache.txt",
        f"{QUANTIZE} -o max",
    ]:
        done = cli(*line.split())
        assert done.code == 0, done.err


def test_an_engine_built_through_a_link_has_its_record_by_both_names(cli):
    cli("build", "model.onnx", "-o", "store/v1.trt")
    Path("current.trt").symlink_to("store/v1.trt")
    assert cli("build", "model.onnx", "-o", "current.trt", "--json").json["result"]["reused"]
    assert cli("build", "model.onnx", "--fp16", "-o", "current.trt").code == 0
    assert Path("current.trt").is_symlink()
    assert read_record("store/v1.trt").precision == read_record("current.trt").precision == "FP16"


def test_reuse_needs_no_write_access(cli):
    line = ["build", "model.onnx", "--int8", "--method", "max", "--images", "images", "--calib-cache", "c", "--json"]
    assert cli(*line).code == 0
    # Modes do not stop root, so any attempt to write is made an error.
    script = f"""
import os, sys
from trtkit.cli import run
def refuse(event, arguments):
    writing = event == "open" and isinstance(arguments[0], str) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (writing and arguments[0] != os.devnull) or event in ("os.mkdir", "os.rename"):
        raise PermissionError(13, "Permission denied", arguments[0])
os.access = lambda path, mode: not mode & os.W_OK
sys.addaudithook(refuse)
sys.exit(run({line}))
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, env=os.environ)
    assert '"reused": true' in done.stdout, done.stderr


def test_a_record_that_was_edited_badly_is_named(cli):
    cli("build", "model.onnx")
    Path("model.trt.json").write_text("// mine\n" + Path("model.trt.json").read_text())
    assert "model.trt.json is not valid JSON" in cli("profile", "model.trt.json").err
    assert "The record model.trt.json cannot be read" in cli("build", "model.onnx").err
