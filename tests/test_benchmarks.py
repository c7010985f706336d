"""The latency table runs to its end, on small models and a stand-in for the GPU."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import tuning
from benchmarks.__main__ import main
from tests.support import encoders, models
from tests.support.builds import int8_layers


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


def test_a_tuned_engine_is_timed_again_beside_the_others(workdir, machine, monkeypatch, caplog):
    entry = tuning.Entry("model.onnx", {"input": (4, 3, 16, 16)}, "--max-error 0.2", "--preprocess yolo")
    monkeypatch.setattr(tuning, "SUITE", {"small": entry})
    monkeypatch.setattr(sys, "argv", ["", ".", "images", "--folder=out", "--optimization-level=0"])
    machine.install(gpu=None)
    tuning.main()
    caplog.clear()

    @machine.install("8.6").on_build
    def quickest_with_a_float_stem(engine):
        engine.latency_ms = {0: 50, 3: 40, 2: 30}[len(int8_layers(engine.model))]

    tuning.main()
    ratios = {name: row["ratio"] for name, row in json.loads(Path("out/small/latency.json").read_text()).items()}
    assert ratios == pytest.approx({"tuned": 1, "rebuilt": 1, "flags": 0.6, "fp16": 0.6, "int8": 0.75}, rel=0.02)
    assert caplog.text.count("Using the ranges, corrections and float layers of") == 2
