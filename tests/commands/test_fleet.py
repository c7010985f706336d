"""The matrix of builds, and summaries for a CI's jobs."""

import shutil
from pathlib import Path

import pytest

import trtkit
from tests.support import models, pictures
from tests.support.builds import IMAGES, listed
from tests.support.machine import H100

pytestmark = pytest.mark.usefixtures("workdir")

BUILDS = """
[defaults]
model = "model.onnx"
images = "images"
fp16 = true
[builds.half]
[builds.small]
int8 = true
method = "max"
max-error = 1e-9
"""


@pytest.fixture(autouse=True)
def config(workdir):
    Path("trtkit.toml").write_text(BUILDS)


def key(path="trtkit.toml", **overrides):
    return trtkit.list_builds(path, only=["half"], overrides=overrides).include[0].key


def test_the_list_builds_nothing_and_needs_neither_gpu_nor_model(cli):
    Path("model.onnx").unlink()
    before = listed()
    result = cli("build", "--config", "--list", "--json", "--backend", "tensorrt").json["result"]
    assert result == {
        "include": [
            {"name": name, "model": "model.onnx", "engine": f"{name}.trt", "precision": precision, "key": None}
            for name, precision in (("half", "FP16"), ("small", "INT8+FP16"))
        ]
    }
    assert cli("build", "--config", "--list", "--only", "s*").out.split() == ["small"]
    assert listed() == before and "Add --config" in cli("build", "model.onnx", "--list").err


def test_the_key_changes_just_when_the_engine_is_rebuilt(machine):
    def changed(**overrides):
        keys.append(key(**overrides))
        rebuilt = not trtkit.build_config(only=["half"], overrides=overrides)["half"].reused
        assert rebuilt == (keys[-1] != keys[-2]) and keys[-1] == key(**overrides)
        return rebuilt

    keys = [None]
    assert changed() and not changed() and not changed(measure_latency=False)
    shutil.copytree(".", "../checkout", dirs_exist_ok=True)
    assert key("../checkout/trtkit.toml") == keys[-1]
    assert changed(workspace="1G") and changed()
    models.save(models.cnn(gain=2), "model.onnx")
    assert changed()
    pictures.folder(Path("images/more"), 1, seed=1)
    assert changed()
    machine.install("10.16")
    assert changed()
    machine.install("10.16", gpu=H100)
    assert changed()


def test_every_command_adds_to_githubs_summary_and_replaces_any_other_file(cli, machine, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(Path("summary.md").resolve()))
    commands = [
        ("build", "model.onnx", "--fp16", *IMAGES),
        ("evaluate", "model.trt", "--reference", "model.onnx", *IMAGES, "--task", "classify"),
        ("profile", "model.trt", "--iterations", 3),
    ]
    for path in map(Path, ("summary.md", "other.md")):
        path.write_text("| mine |")
        assert [cli(*command, "--markdown", path).code for command in commands] == [0, 0, 0]
    summary, other = Path("summary.md").read_text(), Path("other.md").read_text()
    assert summary.startswith("| mine |\n\n## ") and (summary.count("\n## "), other.count("## ")) == (3, 1)
    assert "| Precision | FP16 |" in summary and "| agreement | 1.0000 |" in summary


def test_a_missed_gate_is_in_the_summary_beside_the_builds_that_passed(cli):
    assert cli("build", "--config", "--markdown", "summary.md").code == 3
    text = Path("summary.md").read_text()
    assert "## half" in text and "## A gate was missed" in text and "Build 'small'" in text


def test_names_stay_text_and_inputs_are_kept(cli):
    proto = models.model("(float[2] x) => (float[2] y) { y = Neg (x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "<img>|[a](b)"
    cli("build", models.save(proto, "odd.onnx"), "--markdown", "summary.md")
    assert r"\<img\>\|\[a\](b)" in Path("summary.md").read_text()
    for path in ("odd.onnx", "odd.trt", "odd.trt.json"):
        assert "already an input or an output" in cli("build", "odd.onnx", "--markdown", path).err
    assert "already an input or an output" in cli("build", "--config", "--markdown", "trtkit.toml").err
