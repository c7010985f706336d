"""The latency table runs to its end, on small models and a stand-in for the GPU."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import main
from tests.support import encoders, models


@pytest.fixture
def benchmark(workdir, monkeypatch):
    Path("model.onnx").rename("resnet50.onnx")
    models.save(encoders.bert(length=128), "minilm.onnx")
    Path("out/minilm").mkdir(parents=True)
    np.savez("out/minilm/tokens.npz", **encoders.tokens(600, length=128))

    def run(model, *arguments):
        monkeypatch.setattr(sys, "argv", ["", ".", "images", "images", "--folder=out", "--only", model, *arguments])
        main()
        stored = Path(f"out/{model}/latency.json")
        return json.loads(stored.read_text()) if stored.exists() else None

    return run


def test_calibration_builds_and_timing_can_each_have_a_run(benchmark, machine, capsys):
    wanted = ["--engines", "flags", "fp16", "int8"]
    machine.install(gpu=None)
    assert benchmark("resnet50", *wanted) is None and "No engines are built" in capsys.readouterr().err
    cache = Path("out/resnet50/calibration.cache.trtkit").read_bytes()

    @machine.install("8.6").on_build
    def quicker_in_int8(engine):
        engine.latency_ms = 3 if "INT8" in engine.flags else 4

    assert benchmark("resnet50", *wanted, "--minutes=0") is None
    assert list(benchmark("resnet50", *wanted[:-1])) == ["flags", "fp16"]
    rows = benchmark("resnet50", *wanted)
    assert len(machine.engines) == 3 and Path("out/resnet50/calibration.cache.trtkit").read_bytes() == cache
    assert rows["int8"]["ratio"] == pytest.approx(0.75, rel=0.05) and rows["int8"]["kl"] > rows["flags"]["kl"]
    assert "| int8 | 3" in capsys.readouterr().out


def test_a_text_encoder(benchmark, machine):
    machine.install("8.6")
    row = benchmark("minilm", "--engines", "int8")["int8"]
    assert 0.99 < row["cosine"] < 1 and row["error"] == pytest.approx(row["error in simulation"], rel=0.2)
