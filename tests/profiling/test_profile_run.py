"""The timing loop and the gate, on a simulated GPU that replays recorded layer times."""

import json
import math
from contextlib import closing
from dataclasses import replace

import pytest

import trtkit
from tests.support import models
from tests.support.machine import H100
from tests.support.machine.cuda import CALL_MS
from tests.support.progress import watching
from tests.support.recordings import recording, replaying
from trtkit import GateError, InputError, Timing
from trtkit.runtime.inference.loading import load_engine
from trtkit.runtime.timing.bench import Bench
from trtkit.runtime.timing.loop import time_queries

QUICK = Timing(iterations=40, warmup=2)
FLAGS = ("--iterations", 40, "--warmup", 2)


@pytest.fixture
def engine(machine, tmp_path):
    return replaying(machine.install("8.6", gpu=H100), tmp_path / "model.trt")


@pytest.fixture
def baseline(engine, tmp_path):
    trtkit.export_profile(trtkit.profile(engine.path, timing=QUICK), tmp_path / "baseline.json")
    return tmp_path / "baseline.json"


@pytest.mark.parametrize("graph", [True, False])
def test_latency_holds_neither_the_warm_up_nor_the_profiler(machine, engine, graph):
    engine.pace = lambda run: 3 if run <= 3 else 1
    result = trtkit.profile(engine.path, timing=replace(QUICK, cuda_graph=graph))
    latency = result.latency
    assert [latency.min_ms, latency.max_ms] == pytest.approx([engine.latency_ms] * 2)
    # The GPU never waited for the host.
    assert latency.queries_per_second == pytest.approx(1e3 / engine.latency_ms)
    assert latency.samples_per_second == pytest.approx(32 * latency.queries_per_second)
    assert {layer.invocations for layer in result.layers} == {latency.queries} == {result.iterations} == {40}
    assert (result.setup.cuda_graph, machine.driver.live) == (graph, {})


def test_layer_detail_does_not_slow_the_enqueue(engine):
    latency = trtkit.profile(engine.path, timing=replace(QUICK, cuda_graph=False)).latency
    assert latency.enqueue_ms == pytest.approx(engine.enqueue_ms + CALL_MS)


def test_an_engine_that_cannot_be_run_says_why(engine, cli):
    engine.profile_in_use = True
    assert "Cannot use the engine's profile 1" in cli("profile", engine.path, "--profile", 1).err
    plain = engine.inputs["input"]
    engine.inputs["input"] = plain._replace(holds_shape=True)
    assert "'input' holds a shape. Give --data" in cli("profile", engine.path).err
    engine.inputs["input"], engine.format = plain, "CHW32"
    assert "'input' is float32 in the format CHW32" in cli.refusal("profile", engine.path)
    assert not engine.runs


def test_streams_and_transfers(machine, engine, caplog):
    machine.driver.copy_ms = 2
    latency = trtkit.profile(engine.path, timing=replace(QUICK, streams=3, transfers=True)).latency
    assert latency.queries == 120
    assert (latency.upload_ms, latency.download_ms, latency.compute_ms) == pytest.approx((2, 0.2, engine.latency_ms))
    assert latency.median_ms == pytest.approx(2.2 + engine.latency_ms)
    assert "transfer-bound: copying the inputs" in caplog.text
    assert machine.driver.live == {}


def test_a_long_run_keeps_a_bounded_sample(engine, monkeypatch):
    monkeypatch.setattr("trtkit.runtime.timing.loop.MAX_ROWS", 64)
    timing = trtkit.Timing(warmup=0, iterations=1, duration=0.3)
    with closing(load_engine(engine.path)) as loaded, loaded.device.active():
        timeline = time_queries(Bench(loaded, 0, {"input": models.normal(1, 3, 4, 4)}), timing)
    assert timeline.queries == pytest.approx(300 / engine.latency_ms, abs=6)
    assert 32 <= len(timeline.rows) <= 64


def test_warnings(machine, engine, caplog):
    trtkit.profile(engine.path, timing=QUICK)
    assert not caplog.text
    engine.enqueue_ms, engine.capturable = 1, False
    engine.pace = lambda run: 9 if run % 4 == 0 else 1
    assert not trtkit.profile(engine.path, timing=QUICK).setup.cuda_graph
    assert all(words in caplog.text for words in ("cannot run as a CUDA graph", "enqueue-bound", "noisy"))
    assert machine.driver.live == {}


@pytest.mark.parametrize("streams", [0, 3])
def test_auxiliary_streams_bring_a_note_on_the_layer_times(engine, cli, streams):
    engine.config.max_aux_streams = streams
    done = cli.ok("profile", engine.path, *FLAGS)
    assert ("--max-aux-streams 0" in done.err) == bool(streams)


def test_an_interruption_frees_everything(machine, engine, cli):
    def pace(run):
        if run == 20:
            raise KeyboardInterrupt
        return 1

    engine.pace = pace
    assert cli("profile", engine.path, *FLAGS, "--streams", 2, "--transfers").code == 130
    assert machine.driver.live == {}


def test_shapes_choose_a_profile(engine):
    assert trtkit.profile(engine.path, timing=QUICK, shapes=["input:40x3x4x4"]).setup.profile == 1
    assert engine.shapes[-1] == {"input": (40, 3, 4, 4)}
    assert trtkit.profile(engine.path, timing=replace(QUICK, profile=1)).setup.shapes == {"input": "48x3x4x4"}
    with pytest.raises(InputError, match="takes input:1x3x4x4"):
        trtkit.profile(engine.path, shapes=["input:99x3x4x4"])


@pytest.mark.parametrize(("pace", "code"), [(0.5, 0), (1, 0), (1.049, 0), (1.051, 3)])
def test_the_gate(engine, baseline, cli, tmp_path, pace, code):
    engine.pace = lambda run: pace
    page = tmp_path / "page.html"
    done = cli("profile", engine.path, *FLAGS, "--baseline", baseline, "--max-slowdown", 5, "--html", page, "--json")
    assert done.code == code
    assert done.json["result"]["profiles"][0]["regression"]["slowdown"] == pytest.approx(100 * (pace - 1), abs=1e-6)
    assert ("failed" if code else "passed") in page.read_text()


def test_noise_that_passes_is_outlasted(engine, baseline):
    engine.runs, engine.pace = 0, lambda run: 1.3 if run < 25 else 1
    result = trtkit.profile(engine.path, timing=QUICK, baseline=baseline, max_slowdown=5)
    assert result.regression.verdict == "passed" and result.latency.queries > 40


def test_noise_that_stays_is_exit_1(engine, baseline):
    engine.pace = lambda run: 1.04 + 0.3 * math.sin(12 * math.log(run))
    with pytest.raises(GateError, match="Cannot tell") as caught:
        trtkit.profile(engine.path, timing=QUICK, baseline=baseline, max_slowdown=5)
    assert caught.value.exit_code == 1 and caught.value.result.latency.queries > 160


def test_too_few_queries_decide_nothing(engine, baseline, cli, tmp_path):
    cli.ok("profile", engine.path, "--iterations", 3, "--save", tmp_path / "short.json")
    assert cli("profile", tmp_path / "short.json", "--baseline", baseline, "--max-slowdown", 50).code == 1


@pytest.mark.parametrize("other", [["--no-cuda-graph"], ["--streams", 2], ["--transfers"], ["--shape", "8x3x4x4"], []])
def test_a_baseline_measured_otherwise_is_refused_unless_allowed(machine, engine, baseline, cli, other):
    machine.driver.gpu = H100 if other else replace(H100, name="NVIDIA H200")
    arguments = "profile", engine.path, *FLAGS, *other, "--baseline", baseline
    assert cli(*arguments, "--max-slowdown", 50).code == 2
    for allowed in (cli(*arguments, "--max-slowdown", 50, "--allow-mismatch"), cli(*arguments)):
        assert allowed.code == 0 and "not measured alike" in allowed.err


def test_layers_are_matched_by_nodes_when_fusions_differ(machine, engine, tmp_path):
    recorded = recording("resnet50.implicit")
    recorded["times"][1:2] = [["/conv1/Conv + /act1/Relu", 0.25], ["/maxpool/MaxPool", 0.125]]
    old = replaying(machine, tmp_path / "old.trt", recorded)
    changes = trtkit.profile(engine.path, timing=QUICK, baseline=old.path).regression.changes
    assert changes[0].baseline_layers == ("/conv1/Conv + /act1/Relu", "/maxpool/MaxPool")
    assert (changes[0].layers, changes[0].baseline_ms) == ((engine.times[1][0],), 0.375)
    assert sum(change.ms for change in changes) == pytest.approx(engine.latency_ms)
    assert next(change for change in changes if change.layers == ("input_Q",)).baseline_layers == (
        recorded["times"][0][0],
    )
    gemm = next(change for change in changes if change.layers == ("/fc/Gemm",))
    assert (gemm.baseline_precision, gemm.precision) == ("INT8", "FP16")


def test_what_json_prints_serves_as_a_baseline(engine, cli, tmp_path):
    printed = cli("profile", engine.path, *FLAGS, "--json").json
    (tmp_path / "printed.json").write_text(json.dumps(printed))
    cli.ok("profile", engine.path, *FLAGS, "--baseline", tmp_path / "printed.json", "--max-slowdown", 1)


def test_a_model_is_built_apart_from_the_users_engine(machine, cli, tmp_path):
    model, theirs = models.save(models.cnn(2), tmp_path / "cnn.onnx"), tmp_path / "cnn.trt"
    theirs.write_bytes(b"ptrt")
    cli.ok("profile", model, *FLAGS, "--optimization-level", 0)
    assert theirs.read_bytes() == b"ptrt" and machine.engine(tmp_path / "cnn.fp32.profile.trt").runs


def test_no_gpu_is_exit_4_before_any_build(no_gpu, cli, tmp_path):
    (tmp_path / "model.trt").write_bytes(b"vtrt" + bytes(60))
    for source in (tmp_path / "model.trt", models.save(models.cnn(), tmp_path / "model.onnx")):
        done = cli("profile", source)
        assert done.code == 4 and "needs an NVIDIA GPU" in done.err
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-slowdown", 5], "needs a --baseline"),
        (["--max-slowdown", "nan", "--baseline", "baseline.json"], "percentage"),
        (["--baseline", "missing.json"], "Cannot read"),
        (["--baseline", "baseline.json", "--save", "./baseline.json"], "already an input"),
        (["--csv", "model.trt"], "already an input"),
        (["--save", "model.trt.json"], "already an input"),
        (["--html", "baseline.json/page.html"], "is a file"),
        (["baseline.json", "--save", "both.json"], "--merge"),
        (["--fp16"], "only applies when a model is built"),
        (["--target-gpu", "8.9"], "--target-gpu only applies"),
        (["--no-tf32"], "--no-tf32 only applies"),
        (["--duration", "inf"], "--duration"),
        (["--streams", 0], "--streams"),
        (["--profile", 2], "no profile 2"),
        (["--shape", "1x3x4x4..2x3x4x4..4x3x4x4"], "one shape"),
    ],
)
def test_bad_usage(engine, baseline, cli, monkeypatch, tmp_path, flags, words):
    monkeypatch.chdir(tmp_path)
    assert words in cli.refusal("profile", engine.path, *flags)


def test_the_runtime_cache_is_read_extended_and_never_replaces_a_strange_file(machine, tmp_path, caplog):
    engine = replaying(machine, tmp_path / "model.trt")
    (tmp_path / "notes").write_bytes(b"notes")
    for name in ("cache", "cache", "notes"):
        trtkit.profile(engine.path, timing=replace(QUICK, runtime_cache=tmp_path / name))
    assert {context.specialization for context in engine.contexts} == {"EAGER"}
    assert [(tmp_path / name).read_bytes() for name in ("cache", "notes")] == [b"cache++", b"notes"]
    assert "is not a runtime cache" in caplog.text


def test_a_runtime_cache_needs_rtx(engine, cli, tmp_path):
    assert cli("profile", engine.path, "--runtime-cache", tmp_path / "cache").code == 4


def test_the_timed_queries_are_counted(engine):
    counts = []
    with watching(lambda activity: counts.append((activity.title, activity.done, activity.total))):
        trtkit.profile(engine.path, timing=replace(QUICK, iterations=250))
    assert ("Timing the engine", 200, 250) in counts
