"""No silent wrong engine: what a build says of its result."""

from pathlib import Path

import pytest

from tests.support import models
from tests.support.builds import IMAGES, INT8
from tests.support.machine import H100
from trtkit.runtime.backend import installed

pytestmark = pytest.mark.usefixtures("workdir")


def test_int8_from_random_data_is_labelled_wherever_it_goes(build, cli, given):
    done = build("--best")
    assert done.record.timing_only
    assert all("timing only" in text for text in (done.out, done.err, given().name))
    assert b"timing only" in Path("model.trt").read_bytes()
    again = build("--best")
    assert all("timing only" in text for text in (again.out, again.err)) and "Up to date" in again.out

    Path("saved.onnx").rename("noise.onnx")
    assert build(*IMAGES, model="noise.onnx").record.timing_only
    assert "random data" in cli.refusal("build", "noise.onnx", *IMAGES, "--max-error", 0.5)


def test_the_report_leads_with_the_verdict_and_stays_short_for_many_outputs(cli):
    outputs = ", ".join(f"float[4, 8] y{index}" for index in range(40))
    nodes = " ".join(f"y{index} = Tanh (x)" for index in range(40))
    models.save(models.model(f"(float[4, 8] x) => ({outputs}) {{ {nodes} }}"), "many.onnx")
    lines = cli("build", "many.onnx", "--fp16").out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["Built", "Precision", "Gate", "Latency"]
    assert len(lines) < 25 and any(line.endswith("and 36 more, which --json lists") for line in lines)


def test_a_gate_that_does_not_apply(cli):
    proto = models.model("(float[N, 4, 4, 4] x) => (float[N, 4, 4, 4] y) { y = Tanh (x) }")
    assert "Use --max-error" in cli.refusal("build", models.save(proto, "map.onnx"), "--fp16", "--min-agreement", 0.9)


def test_a_collapse_is_reported_also_when_the_engine_is_reused(build):
    for verb in ("Built", "Up to date"):
        done = build(*INT8, *IMAGES, "--tensor-range", "pooled:0.001", "--no-gate")
        assert done.out.startswith(verb) and "COLLAPSED" in done.out
        assert "ACCURACY COLLAPSED" in done.err and "conv1_node" in done.err


def test_a_classifier_with_the_default_preset(build):
    done = build("--fp16", "--images", "images")
    assert "--preprocess imagenet" in done.err and "under 3 conventions" in done.record.data
    assert "--preprocess imagenet" not in build("--fp16", *IMAGES, "--force").err


@pytest.mark.skipif("tensorrt" in installed(), reason="RTX is not the default here")
def test_rtx_says_so_unless_it_was_asked_for(cli, monkeypatch):
    assert not cli("build", "model.onnx", "--json").json["warnings"]
    monkeypatch.delenv("TRTKIT_BACKEND")
    [warning] = cli("build", "model.onnx", "--json", "--quiet").json["warnings"]
    assert "does not load in TensorRT, Triton or DeepStream" in warning and "pip install tensorrt" in warning
    assert not cli("build", "model.onnx", "--backend", "rtx", "--json").json["warnings"]


def test_an_engine_that_excludes_the_gpu_present(build, machine):
    machine.install("rtx", gpu=H100)
    assert "does not run on this machine's NVIDIA H100" in build().err
