"""The zoo runs to its end, on small models and a stand-in for the GPU."""

import json
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock, Timeout

from benchmarks import __main__ as command
from benchmarks import chart, zoo
from benchmarks.jobs import run_jobs
from tests.support import encoders, models, pictures
from tests.support.builds import int8_layers
from tests.support.machine import Refusal
from trtkit import TrtkitError


def in_this_process(jobs, at_once, deadline):
    """The stand-in machine does not reach another process."""
    for log, job in jobs.items() if time.monotonic() < deadline else ():
        try:
            yield log, job() or ""
        except TrtkitError as error:
            yield log, str(error)


@pytest.fixture
def benchmark(workdir, monkeypatch):
    """Runs the command on one model, and gives its rows by engine."""
    monkeypatch.setattr(command, "run_jobs", in_this_process)
    monkeypatch.setitem(zoo.ZOO, "model", zoo.Entry("images", "yolo", 4, (*zoo.COMMON, "int8-dynamic")))
    shutil.copytree("images", "data/images/calibration")
    for index, path in enumerate(sorted(shutil.copytree("images", Path("data/images/evaluation")).iterdir())):
        path.rename(path.with_name(f"{index % 10:03}_{path.name}"))

    def run(model, *arguments, code=0):
        line = ["", "data", ".", "--folder=out", "--json=rows.json", "--rounds=2", "--only", model, *arguments]
        monkeypatch.setattr(sys, "argv", line)
        assert command.main() == code
        stored = Path("rows.json")
        return {row["engine"]: row for row in json.loads(stored.read_text())} if stored.exists() else None

    return run


def test_calibration_builds_and_timing_can_each_have_a_run(benchmark, machine, capsys):
    machine.install(gpu=None)
    assert benchmark("model", "--samples=8") is None and "No engines are built" in capsys.readouterr().err

    @machine.install("8.6").on_build
    def quicker_in_int8(engine):
        engine.latency_ms = 30 if "INT8" in engine.flags else 40

    first = benchmark("model", "--samples=8", "--scored=6", "--engines", "flags", "fp16")
    assert list(first) == ["flags", "fp16"] and [row["timing cache"] for row in first.values()] == ["empty", "warm"]
    assert "stopped" in benchmark("model", "--samples=8", "--minutes=0")["int8"] and len(machine.engines) == 2
    rows = benchmark("model", "--samples=8", "--jobs=4")
    assert len(machine.engines) == 4 and machine.engines[-1].profiles[0]["input"][0] == (1, 3, 16, 16)
    for row in (rows["int8"], rows["int8-dynamic"]):
        assert row["of flags"] == pytest.approx(0.75, rel=0.05) and row["error"] > rows["fp16"]["error"]
        assert (row["metric"], row["samples"], row["ranges"]) == ("top1", 12, "4 samples, from cache")
    assert rows["flags"]["samples"] == 6 and rows["flags"]["score"] == rows["flags"]["float model"]


def test_tensorrt_builds_for_one_job_at_a_time(benchmark, machine):
    @machine.install("8.6").on_build
    def is_kept_waiting(_):
        with pytest.raises(Timeout):
            FileLock("out/builder.lock").acquire(0)

    assert "ms" in benchmark("model", "--engines", "flags", "fp16")["fp16"] and len(machine.engines) == 2
    with FileLock("out/builder.lock", 0) as lock:
        assert lock.is_locked


def test_the_chart_has_a_bar_for_each_timed_engine(benchmark, machine, monkeypatch):
    @machine.install("8.6").on_build
    def slower_in_int8(engine):
        engine.latency_ms = 60 if "INT8" in engine.flags else 40

    rows = benchmark("model", "--samples=8", "--engines", "flags", "int8")
    [axes] = chart.draw([*rows.values(), {"model": "other", "engine": "int8", "failed": "no kernel"}]).axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([1, 1.5], rel=0.05)
    monkeypatch.setattr(sys, "argv", ["", "rows.json", "chart.svg"])
    chart.main()
    assert f"top1 {rows['int8']['score']:.3f}" in Path("chart.svg").read_text()


def test_int8_is_scored_in_simulation_with_data_and_without(benchmark):
    arguments = ("--simulate", "simulated", "simulated-no-data")
    assert all("stopped" in row for row in benchmark("model", *arguments, "--minutes=0").values())
    rows = benchmark("model", *arguments)
    assert all(row["INT8 planned"] > 0.5 and row["agreement"] > 0.8 and row["samples"] == 12 for row in rows.values())
    assert benchmark("model", *arguments, "--minutes=0") == rows and len(rows) == 2


def test_a_failed_build_is_a_row_and_is_tried_again(benchmark, machine):
    @machine.install("8.6").on_build
    def refuse_once(engine):
        if len(machine.engines) == 1:
            raise Refusal("no kernel")

    rows = benchmark("model", "--engines", "flags", "fp16", code=1)
    assert "no kernel" in rows["flags"]["failed"] and "ms" in rows["fp16"]
    assert "of flags" in benchmark("model", "--engines", "flags", "fp16")["fp16"]


def test_a_text_encoder(benchmark, machine):
    machine.install("8.6")
    models.save(encoders.bert(length=128), "minilm.onnx")
    words = [f"w{index}" for index in range(encoders.WORDS - 4)]
    Path("out/minilm").mkdir(parents=True)
    Path("out/minilm/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words]))
    Path("data/text").mkdir()
    lines = (f"{' '.join(each)},other,2.5\n" for each in np.random.default_rng(0).choice(words, (240, 9)))
    Path("data/text/stsb-en-test.csv").write_text("".join(lines))
    rows = benchmark("minilm", "--engines", "flags", "int8", "--samples=40")
    assert rows["int8"]["metric"] == "cosine" and 0.98 < rows["int8"]["score"] < rows["flags"]["score"]
    assert rows["int8"]["samples"] == 40


def test_a_tuned_engine_is_timed_again_beside_the_others(benchmark, machine):
    @machine.install("8.6").on_build
    def quicker_at_level_5(engine):
        in_float = 30 if engine.config.builder_optimization_level > 3 else 50
        engine.latency_ms = 60 if int8_layers(engine.model) else in_float

    rows = benchmark("model", "--engines", "flags", "tuned")
    assert rows["tuned"]["of flags"] == pytest.approx(0.6, rel=0.02)


def test_a_model_exported_for_one_picture_gets_its_batch(benchmark):
    text = "(float[1, 3, 4, 4] x) => (float[1, 3, 16] y) { y = Reshape (x, shape) }"
    path = models.save(models.model(text, shape=[1, 3, -1]), Path("single.onnx"))
    case = zoo.open_case(zoo.ZOO["model"], path, Path("data"), Path("out"), None, None)
    x = pictures.tensor()[:4, :, :4, :4]
    np.testing.assert_array_equal(models.run(str(case.model), {"x": x})["y"], x.reshape(4, 3, 16))


def test_a_job_that_fails_or_outlasts_the_deadline_spares_the_others(tmp_path):
    work = {"fails": partial(int, "x"), "dies": partial(signal.raise_signal, signal.SIGTERM), "works": os.getpid}
    ended = dict(run_jobs({tmp_path / name: job for name, job in work.items()}, 2, float("inf")))
    assert "ValueError" in ended[tmp_path / "fails"] and ended[tmp_path / "dies"] and not ended[tmp_path / "works"]
    assert not list(run_jobs({tmp_path / "endless": partial(time.sleep, 1e6)}, 1, time.monotonic() + 0.1))
