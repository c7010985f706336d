"""Each example runs as the first block of commands in its README says, in a copy of its folder."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trtkit
from trtkit.cli import group

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def follow(tmp_path, monkeypatch, cli):
    def run(name):
        copy = shutil.copytree(EXAMPLES, tmp_path / "mes modèles", ignore=shutil.ignore_patterns("build", "*.trt*"))
        monkeypatch.chdir(copy / name)
        block = re.search(r"```sh\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1]
        output = ""
        for program, *arguments in map(shlex.split, block.replace("\\\n", "").splitlines()):
            if program == "trtkit":
                done = cli(*arguments)
                assert done.code == 0, done.err
                output += done.out
            else:
                assert program == "python"
                output += subprocess.run(
                    [sys.executable, *arguments], stdout=subprocess.PIPE, check=True
                ).stdout.decode()
        return output

    return run


def test_classifier(follow):
    pytest.importorskip("sklearn")
    scores = {name: float(score) for score, name in re.findall(r"([\d.]+)%  (float|INT8)", follow("classifier"))}
    assert scores["float"] > 95
    assert scores["INT8"] > scores["float"] - 1
    assert trtkit.inspect("build/digits.trt").record.int8.share > 0.9


def test_detector(follow):
    follow("detector")
    record = trtkit.inspect("build/detector.trt").record
    assert record.accuracy.agreement_kind == "boxes"
    assert record.int8.share > 0.5


def test_transformer(follow):
    follow("transformer")
    record = trtkit.inspect("build/encoder.trt").record
    assert record.profiles[0]["input_ids"] == "1x1..4x32..8x128"
    assert record.int8.share > 0.5


def test_ci(follow):
    pytest.importorskip("sklearn")
    names = re.findall(r"^digits-\w+$", follow("ci"), re.M)
    assert [trtkit.inspect(f"{name}.trt").record.precision for name in names] == ["FP16", "INT8+FP16"]


def test_triton(follow, machine):
    pytest.importorskip("sklearn")

    @machine.install("8.6").on_build
    def quicker_in_int8(engine):
        engine.latency_ms = 30 if "INT8" in engine.flags else 50

    assert "the engine is INT8+FP16" in follow("triton")
    assert Path("build/repository/digits/1/model.plan").read_bytes() == Path("build/digits.trt").read_bytes()
    assert "max_batch_size: 256\n" in Path("build/repository/digits/config.pbtxt").read_text("ascii")


def test_the_workflow_uses_options_that_exist():
    lines = re.findall(r"(?:run:|^) +trtkit (.*?)(?: > .*)?$", (EXAMPLES / "ci/workflow.yml").read_text("utf-8"), re.M)
    given = {}
    for name, *arguments in map(shlex.split, lines):
        parsed = group.commands[name].make_context(name, arguments).params
        given |= {(name, option): value for option, value in parsed.items() if value}
    assert given["build", "backend"] == "tensorrt"
    assert given["build", "check_on"] == "engine"
    assert given["profile", "max_slowdown"] == 5
