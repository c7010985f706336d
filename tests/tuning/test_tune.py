"""`tune` from end to end, on a stand-in GPU whose latencies are known."""

import html
import os
import shlex
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import trtkit
from tests.support import models, pictures
from tests.support.builds import INPUTS, int8_layers, listed
from tests.support.machine import H100, Refusal
from tests.support.progress import watching
from trtkit.core import progress
from trtkit.core.record import read_record
from trtkit.tuning import candidates, trials


def rows(done):
    return {row["name"]: row for row in done.json["result"]["candidates"]}


def verdicts(done):
    return {name: row["verdict"] for name, row in rows(done).items()}


def test_the_fastest_engine_is_written_with_its_record_and_a_row_for_every_candidate(tune, gpu):
    gpu.latency = lambda engine: {0: 50, 3: 40, 2: 30}[len(int8_layers(engine.model))]
    done = tune("--json", "--html", "page.html")
    assert done.code == 0, done.err
    assert verdicts(done) == {"FP16": "slower", "INT8": "slower", "INT8, the stem in float": "winner"}
    assert [row["latency_ms"] for row in rows(done).values()] == pytest.approx([50, 40, 30], rel=0.01)
    assert [row["size"] for row in rows(done).values()] == [len(engine.plan) for engine in gpu.engines]
    assert int8_layers(gpu.engine("model.trt").model) == {"conv1_node", "conv2_node"}
    record = read_record("model.trt")
    assert record.accuracy.ran_on == "engine" and record.accuracy.held_out and 0 < record.accuracy.error < 0.2
    assert record.latency.median_ms == pytest.approx(30, rel=0.01) and "tune" in record.int8.float_nodes["stem_node"]
    sentence = "Tuned INT8 takes 0.60 of the time of plain FP16 here; the engine is INT8+FP16, the stem in float."
    assert done.json["result"]["conclusion"] == sentence
    page = Path("page.html").read_text("utf-8")
    assert page.count("<circle") == 3 and sentence in page


@pytest.mark.parametrize(
    ("int8", "sentence"),
    [
        (80, "INT8 is slower than FP16 here; the engine is FP16."),
        (49.9, "INT8 is no faster than FP16 beyond the noise here; the engine is FP16."),
    ],
)
def test_the_last_sentence_says_when_int8_does_not_pay(tune, gpu, int8, sentence):
    gpu.latency = lambda engine: int8 if int8_layers(engine.model) else 50
    done = tune()
    assert done.out.splitlines()[-1] == sentence and not int8_layers(gpu.engine("model.trt").model)


def test_the_data_is_named_once_and_only_int8_is_said_to_calibrate(tune):
    log = tune().err
    assert log.count("Data: ") == 1 and log.index("Calibrating INT8") == log.index("Calibrating")


def test_an_engine_that_is_fast_and_wrong_is_a_row(tune, gpu):
    gpu.on_build(lambda engine: int8_layers(engine.model) and setattr(engine, "spoil", lambda _, array: 2 * array))
    done = tune("--json")
    assert verdicts(done)["INT8"] == "missed" and rows(done)["INT8"]["reason"].startswith("on the engine")
    assert read_record("model.trt").precision == "FP16"
    assert done.json["result"]["conclusion"] == "INT8 misses the gate here; the engine is FP16."


def test_what_misses_the_gate_in_simulation_is_not_built(tune, gpu):
    done = tune("--json", gate=("--max-error", "0.0015", "--min-int8-share", "0.9"))
    assert verdicts(done) == {"FP16": "winner", "INT8": "missed"} and len(gpu.engines) == 1
    assert rows(done)["INT8"]["reason"].startswith("in simulation, the error is")


def test_if_nothing_meets_the_gate_that_is_exit_3_with_the_table_and_the_old_engine_stays(tune, gpu):
    Path("model.trt").write_bytes(b"old")
    gpu.on_build(lambda engine: setattr(engine, "spoil", lambda _, array: -array))
    done = tune("--json")
    assert done.code == 3 and set(verdicts(done).values()) == {"missed"} and "FP32" in verdicts(done)
    assert Path("model.trt").read_bytes() == b"old" and not Path("model.trt.tuned").exists()


def test_a_failed_build_is_a_row_and_is_tried_again_by_the_next_run(tune, gpu):
    @gpu.on_build
    def refuse(engine):
        if not int8_layers(engine.model):
            raise Refusal("no <b>kernel</b>")

    done = tune("--json", "--html", "page.html")
    assert done.code == 0 and verdicts(done)["FP16"] == "failed" and "no <b>kernel" in rows(done)["FP16"]["reason"]
    assert html.escape("no <b>kernel</b>") in Path("page.html").read_text("utf-8")
    gpu.build_hooks.pop()
    assert verdicts(tune("--json"))["FP16"] == "slower"


def test_with_no_gate_it_states_the_default_for_the_task(tune, cli):
    done = tune("--budget", "0", gate=())
    assert "Gate: the default for the task" in done.out and "Loss / limit" in done.out
    assert read_record("model.trt").gate.default
    command = next(line for line in done.out.splitlines() if "trtkit build" in line)
    assert "Up to date" in cli(*shlex.split(command)[1:]).out


def test_with_no_fp16_the_float_layers_are_fp32(tune):
    rows = tune("--no-fp16", "--json").json["result"]["candidates"]
    assert rows[0]["name"] == "FP32" and {row["precision"] for row in rows} - {None, "FP8"} == {"FP32", "INT8"}


def test_the_budget_is_kept_to_within_a_build_and_the_next_run_calibrates_and_builds_nothing_twice(tune, gpu):
    gpu.seconds, started, activities = 100, time.perf_counter(), []
    with watching(lambda activity: activities.append(str(activity))):
        first = tune("--json", "--budget", "2")
        assert 120 < time.perf_counter() - started < 120 + 100
        assert first.json["result"]["stopped"] == "budget" and verdicts(first)["INT8, the stem in float"] == "untried"
        assert "alibrat" in " ".join(activities)
        activities.clear()
        second = tune("--json", "--budget", "2")
    assert second.json["result"]["stopped"] == "finished" and len(gpu.engines) == len(rows(second)) == 3
    assert "alibrat" not in " ".join(activities)


@pytest.mark.parametrize("change", ["--force", "data", "gate", "gpu", "engine"])
def test_what_was_measured_is_not_used_once_it_no_longer_holds(tune, gpu, change):
    tune("--budget", "0")
    if change == "data":
        pictures.folder(Path("images"), seed=1)
    elif change == "gpu":
        gpu.install("8.6", cuda="12.0")
    elif change == "engine":
        next(Path("model.trt.tuning").glob("*.engine")).write_bytes(b"damaged")
    done = tune("--budget", "0", *{"--force": ["--force"], "gate": ["--max-error", "0.3"]}.get(change, ()))
    assert done.code == 0 and len(gpu.engines) == 2 and gpu.engine("model.trt") is gpu.engines[1]


def test_ctrl_c_keeps_the_best_so_far(tune, gpu):
    @gpu.on_build
    def interrupt(_):
        if len(gpu.engines) == 3:
            raise KeyboardInterrupt

    done = tune("--json")
    assert done.code == 130 and done.json["result"]["stopped"] == "interrupted"
    assert verdicts(done) == {"FP16": "slower", "INT8": "winner", "INT8, the stem in float": "untried"}
    assert gpu.engine("model.trt") is gpu.engines[1] and read_record("model.trt").precision == "INT8+FP16"
    assert "--plan model.trt.tuned" in done.json["result"]["command"]


def test_a_level_that_would_overrun_the_budget_says_what_it_needs_and_gets_built_with_that(tune, gpu):
    gpu.seconds = 100
    first = tune("--json", level=()).json["result"]
    last = first["candidates"][-1]
    assert (first["stopped"], last["name"], last["verdict"]) == ("budget", "INT8, optimization level 5", "untried")
    assert "14 min of --budget" in last["reason"] and first["seconds"] < 600
    assert tune("--json", "--budget", "15", level=()).json["result"]["stopped"] == "finished"


def test_builds_share_a_timing_cache_and_the_level_is_tried_last(tune, gpu):
    gpu.latency = lambda engine: 50 - 20 * bool(int8_layers(engine.model)) - engine.config.builder_optimization_level
    done = tune("--json", level=())
    assert list(verdicts(done).items())[-1] == ("INT8, optimization level 5", "winner")
    assert b"stem_node" in Path(done.json["result"]["timing_cache"]).read_bytes()
    assert ["stem_node" in engine.timed for engine in gpu.engines] == [True, *[False] * (len(gpu.engines) - 2), True]
    assert "--timing-cache" not in done.json["result"]["command"]
    assert read_record("model.trt").settings["options"]["optimization_level"] == 5


def test_tuning_starts_from_the_timings_of_an_earlier_build(tune, gpu, cli):
    level = ("--optimization-level", "1")
    cli.ok("build", "model.onnx", "-o", "other.trt", "--shape", "input:4x3x16x16", *level)
    assert tune("--budget", "0", level=level).code == 0
    assert ["stem_node" in engine.timed for engine in gpu.engines] == [True, False]


def test_builds_share_their_timings_where_the_default_cache_cannot_keep_them(tune, gpu, monkeypatch):
    monkeypatch.setenv("TRTKIT_CACHE_DIR", "model.onnx")
    result = tune("--json", level=("--optimization-level", "1")).json["result"]
    assert Path(result["timing_cache"]).parent.name == "model.trt.tuning" and "--timing-cache" in result["command"]
    assert ["stem_node" in engine.timed for engine in gpu.engines[:2]] == [True, False]


def test_like_layers_that_the_profiles_show_to_be_slower_in_int8_return_to_float_together(tune, gpu):
    @gpu.on_build
    def by_layer(engine):
        quantized, slow = int8_layers(engine.model), {"conv2_node": 45}
        layers = ("stem_node", "conv1_node", "conv2_node")
        engine.times = [(name, slow.get(name, 10) if name in quantized else 20) for name in layers]

    assert verdicts(tune("--json"))["INT8, conv1_node and 1 more in float"] == "winner"
    assert int8_layers(gpu.engine("model.trt").model) == {"stem_node"}


def test_the_users_choice_of_layers_holds_for_every_candidate(tune, gpu):
    assert tune("--layer-precision", "stem*:int8", "--keep-float", "conv1*", "--method", "max").code == 0
    assert [int8_layers(engine.model) for engine in gpu.engines] == [set(), {"stem_node", "conv2_node"}]


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(("buses", "warned"), [(["01", "02"], False), (["01", "01"], True)])
def test_another_process_on_the_gpu_is_reported(tune, monkeypatch, tmp_path, buses, warned):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\n" + "".join(f"echo 00000000:{bus}:00.0\n" for bus in buses))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sum("Another process" in each for each in tune("--json", "--budget", "0").json["warnings"]) == warned


@pytest.mark.parametrize("machine_has", [{"gpu": None}, {"gpu": H100}, {"tensorrt": None}])
def test_with_no_gpu_that_runs_the_engine_it_is_exit_4_before_any_work(tune, gpu, machine_has):
    gpu.install(**machine_has)
    done = tune()
    assert done.code == 4 and "GPU" in done.err and listed() == INPUTS and not gpu.engines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "-1"], "--budget"),
        (["--budget", "nan"], "--budget"),
        (["--check-on", "simulation"], "runs the engines"),
        (["--keep-float", "nothing"], "nothing"),
        (["--html", "model.onnx"], "model.onnx"),
        (["--html", "model.trt.tuned"], "model.trt.tuned"),
        (["-o", "model.onnx"], "model.onnx"),
    ],
)
def test_a_bad_request_is_refused_before_any_build(tune, gpu, arguments, message):
    done = tune(*arguments)
    assert done.code == 2 and message in done.err and listed() == INPUTS and not gpu.engines


def test_it_needs_real_data(gpu, cli):
    assert "--images" in cli.refusal("tune", "model.onnx")


def test_the_function_takes_an_iterator_and_gives_a_plan_that_build_takes(gpu):
    gpu.install("rtx")
    options, shapes = trtkit.BuilderOptions(optimization_level=0), {"input": (4, 3, 16, 16)}
    data, check = iter(np.split(pictures.tensor(), 3)), trtkit.Check(max_error=0.2)
    result = trtkit.tune("model.onnx", data=data, shapes=shapes, check=check, options=options)
    assert result.record == read_record(result.engine) and result.timing_cache is None
    again = trtkit.build("model.onnx", "again.trt", shapes=shapes, plan=result.plan)
    assert gpu.engine(again.engine).model == gpu.engine(result.engine).model


def test_a_model_with_nothing_to_quantize_gets_fp16(tune):
    models.save(
        models.model("(float[N, 3, 16, 16] input) => (float[N, 3, 16, 16] y) { y = Tanh (input) }"), "model.onnx"
    )
    assert tune().out.splitlines()[-1] == "INT8 has nothing to quantize here; the engine is FP16."


@pytest.fixture
def slow_calibration(gpu, monkeypatch):
    """INT8's calibration makes steps until it is `ended`, and no build ends before the first."""
    state = SimpleNamespace(done=0, begun=threading.Event(), ended=threading.Event())

    def reduce_precision(spec, *rest, real=candidates.reduce_precision):
        with progress.track("Calibrating", None) as advance:
            while spec.precision.int8 and not state.ended.wait(0.001):
                state.done += 1
                state.begun.set()
                advance(1)
        return real(spec, *rest)

    monkeypatch.setattr(candidates, "reduce_precision", reduce_precision)
    gpu.on_build(lambda _: state.begun.wait(60) or state.ended.set())
    yield state
    assert state.begun.is_set()


def test_int8_is_calibrated_while_fp16_builds_and_stands_still_while_it_is_timed(tune, slow_calibration, monkeypatch):
    timed = []

    def brief_latency(bench, real=trials.brief_latency):
        before = slow_calibration.done
        time.sleep(0.05)
        timed.append(slow_calibration.done - before)
        slow_calibration.ended.set()
        return real(bench)

    monkeypatch.setattr(trials, "brief_latency", brief_latency)
    done = tune("--json")
    assert verdicts(done)["INT8"] in ("winner", "tied") and timed == [0, 0, 0]


def test_a_calibration_that_the_budget_leaves_no_build_for_is_abandoned(tune, gpu, slow_calibration):
    gpu.seconds = 100
    assert verdicts(tune("--json", "--budget", "1")) == {"FP16": "winner", "INT8": "untried"}
    assert not any(each.name.startswith("trtkit-background") for each in threading.enumerate())
    slow_calibration.ended.set()
    assert verdicts(tune("--json"))["INT8"] != "untried"
