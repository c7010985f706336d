"""No command replaces a file that it reads, and an engine behind a link stays whole."""

import os
import py_compile
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import models, pictures
from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.record import read_record
from trtkit.runtime.plugins.files import plugins_in

pytestmark = pytest.mark.usefixtures("workdir")

QUANTIZE = "quantize model.onnx --method max"
DUMP = "dump-tensors net.onnx --runtime onnxruntime"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(cli, *arguments):
    before = contents()
    assert "already an input" in cli.refusal(*arguments)
    assert contents() == before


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
    assert_refused(cli, *line.split())


LABELLED = "model.onnx --images set/images/val --labels set/data.yaml"
TWO_BUILDS = "[defaults]\nmodel='model.onnx'\nimages='images'\n[builds.a]\n{}\n[builds.b]\n{}"


@pytest.fixture
def indirect():
    """Files that only a YAML or a script leads to."""
    for split in ("val", "train", "listed"):
        pictures.folder(Path("set/images", split), 4)
        Path("set/labels", split).mkdir(parents=True)
        Path("set/labels", split, "00.txt").write_text("")
    Path("set/test.txt").write_text("./images/listed/00.png\n")
    Path("set/data.yaml").write_text("train: images/train\nval: images/val\ntest: test.txt\nnames: [thing]\n")
    Path("link.md").symlink_to("set/labels/val/00.txt")
    np.save("x.npy", pictures.tensor(4))
    Path("notes.md").write_text("1")
    Path("helper.py").write_text("def number(): return float(open('notes.md').read())")
    py_compile.compile("helper.py")
    Path("metric.py").write_text("import helper\ndef mine(outputs): return helper.number()")
    Path("data.py").write_text("import numpy\ndef load_data(): yield numpy.load('x.npy')")
    Path("prepare.py").write_text("import numpy\ndef preprocess(picture): return numpy.load('x.npy')[0]")


@pytest.mark.parametrize(
    ("first", "line"),
    [
        ("", f"evaluate {LABELLED} --markdown set/labels/val/00.txt"),
        ("", f"evaluate {LABELLED} --markdown link.md"),
        ("", f"evaluate {LABELLED} --html set/images/train/00.png"),
        ("", f"build {LABELLED} -o set/labels/train/00.txt"),
        ("", f"build {LABELLED} --save-onnx set/test.txt"),
        ("", f"build {LABELLED} --save-onnx set/labels/listed/00.txt"),
        ("", f"build {LABELLED} --markdown set/images/listed/00.png"),
        ("", f"quantize {LABELLED} -o set/labels/val/00.txt"),
        ("", f"tune {LABELLED} --html set/labels/val/00.txt"),
        ("", "evaluate model.onnx --images images --metric metric.py --markdown notes.md"),
        ("", "evaluate model.onnx --images images --metric metric.py --html helper.py"),
        ("", "build model.onnx --fp16 --images images --metric metric.py --save-onnx new.onnx -o notes.md"),
        ("", f"{QUANTIZE} --data data.py -o x.npy"),
        ("", f"{QUANTIZE} --images images --preprocess prepare.py -o x.npy"),
        ("", "compare model.onnx model.onnx --data data.py --save-results x.npy"),
        (
            "build model.onnx --fp16 --images images",
            "dump-tensors model.onnx --runtime onnxruntime --like model.trt -o dump --tensor-file logits:images/03.png",
        ),
    ],
)
def test_an_output_that_is_reached_indirectly_is_refused(cli, indirect, first, line):
    assert not first or cli(*first.split()).code == 0
    assert_refused(cli, *line.split())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("save-onnx = 'set/labels/val/00.txt'", "labels = 'set/data.yaml'"),
        ("timing-cache = 'set/labels/val/00.txt'", "labels = 'set/data.yaml'"),
        ("output = 'notes.md'", "int8 = true\ncalib-cache = 'notes.md'"),
    ],
)
def test_no_build_replaces_what_a_later_one_reads(cli, indirect, first, second):
    Path("trtkit.toml").write_text(TWO_BUILDS.format(first, second))
    assert_refused(cli, "build", "--config")


def test_a_dump_keeps_the_tensor_that_its_data_script_reads(cli):
    dump = ("dump-tensors", "model.onnx", "--runtime", "onnxruntime", "-o", "dump", "--tensor", "input")
    cli(*dump)
    Path("data.py").write_text("import numpy\ndef load_data(): yield numpy.load('dump/0000_input.npy')")
    before = contents()
    assert "already an input" in cli(*dump, "--data", "data.py").err and contents() == before


def test_profiling_a_model_does_not_build_over_the_baseline(cli, machine):
    cli("build", "model.onnx", "--no-tf32", "-o", "model.fp32.profile.trt")
    before = contents()
    done = cli("profile", "model.onnx", "--baseline", "model.fp32.profile.trt", "--iterations", "10")
    assert "already an input" in done.err and contents() == before


def test_what_a_script_read_for_one_command_may_be_written_by_the_next(cli, indirect):
    evaluate = ("evaluate", "model.onnx", "--images", "images")
    cli.ok(*evaluate, "--metric", "metric.py")
    cli.ok(*evaluate, "--reference", "model.onnx", "--markdown", "notes.md")


def test_outputs_beside_the_inputs_can_be_written_again(cli):
    dump = "dump-tensors model.onnx --runtime onnxruntime -o dump"
    lines = [dump, f"{dump} --data dump/dump_inputs.npz", "compare dump model.onnx --html dump/page.html"]
    for line in 2 * [
        *lines,
        f"{QUANTIZE} --images images -o images/q.onnx --calib-cache images/cache.txt",
        f"{QUANTIZE} -o max",
    ]:
        cli.ok(*line.split())


def test_an_engine_built_through_a_link_has_its_record_by_both_names(cli):
    cli("build", "model.onnx", "-o", "store/v1.trt")
    Path("current.trt").symlink_to("store/v1.trt")
    assert cli("build", "model.onnx", "-o", "current.trt", "--json").json["result"]["reused"]
    cli.ok("build", "model.onnx", "--fp16", "-o", "current.trt")
    assert Path("current.trt").is_symlink()
    assert read_record("store/v1.trt").precision == read_record("current.trt").precision == "FP16"


def test_reuse_needs_no_write_access(cli):
    line = ["build", "model.onnx", "--int8", "--method", "max", "--images", "images", "--calib-cache", "c", "--json"]
    cli.ok(*line)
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


def test_what_a_plugin_reads_is_an_input(indirect):
    Path("plugin.py").write_text("import numpy\nTABLE = numpy.load('x.npy')")
    with files.protecting(), pytest.raises(InputError, match="already an input"):
        plugins_in("plugin.py")
        files.require_distinct(["x.npy"], ())
