"""Builds whose verdict rests on the user's code, which may depend on anything."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.models import normal
from tests.support.quantizing import uneven_depthwise
from trtkit.core.record import read_record

pytestmark = pytest.mark.usefixtures("workdir")

BUILD = ("build", "m.onnx", "--data", "data.npy", "--metric", "score.py", "--max-drop", "0.01", "--json")
INT8 = ("--int8", "--method", "max")
SOURCES = {
    "module": "from limits import LIMIT",
    "file": "LIMIT = float(open('limit.txt').read())",
    "variable": "import os\nLIMIT = float(os.environ['LIMIT'])",
}


def write_metric(source="file", path="score.py"):
    within = "def within(outputs, reference): return (abs(outputs['y'] - reference['y']) <= LIMIT).mean()"
    Path(path).write_text(f"{SOURCES[source]}\n{within}\n")


@pytest.fixture(autouse=True)
def set_limit(workdir, monkeypatch):
    def write(limit):
        Path("limits.py").write_text(f"LIMIT = {limit}")
        Path("limit.txt").write_text(str(limit))
        monkeypatch.setenv("LIMIT", str(limit))

    models.save(uneven_depthwise(decades=1.1), "m.onnx")
    np.save("data.npy", normal(48, 16, 8, 8))
    write(0.5)
    write_metric()
    return write


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path().glob("m.*")}


@pytest.mark.parametrize("source", SOURCES)
def test_a_gate_is_missed_once_what_the_metric_reads_has_changed(cli, set_limit, source):
    write_metric(source)
    cli.ok(*BUILD, "--fp16")
    before = stamps()
    assert cli(*BUILD, "--fp16").json["result"]["reused"]
    set_limit(1e-9)
    assert cli(*BUILD, "--fp16").code == 3
    assert stamps() == before


def test_a_function_is_asked_again_and_its_new_figure_is_recorded():
    def build(value):
        task = trtkit.TaskOptions(metric=lambda outputs: value)
        return trtkit.build(
            "m.onnx", precision=trtkit.Precision(fp16=True), data=trtkit.DataFiles("data.npy"), task=task
        )

    build(0.25)
    result = build(0.75)
    assert result.reused and result.record.accuracy.metrics["metric"].value == 0.75
    assert read_record("m.trt").accuracy.metrics["metric"].value == 0.75


@pytest.mark.parametrize("cache", [(), ("--calib-cache", "m.cache")])
def test_the_float_layers_follow_the_metric_both_ways(cli, set_limit, cache):
    def build():
        result = cli(*BUILD, *INT8, *cache).json["result"]
        return result["reused"], list(result["record"]["int8"]["float_nodes"])

    assert [build(), build()] == [(False, ["depthwise_node"]), (True, ["depthwise_node"])]
    set_limit(1e6)
    assert [build(), build()] == [(False, []), (True, [])]
    set_limit(0.5)
    assert [build(), build()] == [(False, ["depthwise_node"]), (True, ["depthwise_node"])]


def test_another_process_arrives_at_the_same_model(cli):
    cli(*BUILD, *INT8, "--fp16")
    again = subprocess.run([sys.executable, "-m", "trtkit", *BUILD, *INT8, "--fp16"], capture_output=True, text=True)
    assert '"reused": true' in again.stdout, again.stderr


def test_on_a_gpu_the_old_engine_is_checked_and_none_is_built(cli, machine):
    cli(*BUILD, "--fp16")
    result = cli(*BUILD, "--fp16").json["result"]
    assert result["reused"] and result["record"]["accuracy"]["ran_on"] == "engine" and len(machine.engines) == 1
    machine.engine("m.trt").spoil = lambda name, array: array + 1
    assert "did not confirm" in cli(*BUILD, "--fp16").json["result"]["rebuilt_because"]


def test_a_python_plugin_has_a_say_in_a_gate(cli, machine):
    machine.install("10.16")
    Path("plugin.py").write_text("")
    line = ("build", "m.onnx", "--fp16", "--plugin", "plugin.py", "--data", "data.npy", "--max-error", "0.1")
    cli(*line)
    done = cli(*line)
    assert "Checking m.trt again" in done.err and "Up to date" in done.out


def test_each_metric_gets_its_own_neighbour_of_one_name(cli):
    for name, limit in (("loose", 0.5), ("strict", 1e-9)):
        Path(name).mkdir()
        write_metric("module", f"{name}/score.py")
        Path(name, "limits.py").write_text(f"LIMIT = {limit}")
    Path("trtkit.toml").write_text(
        "[defaults]\nmodel = 'm.onnx'\nfp16 = true\ndata = 'data.npy'\nmax-drop = 0.01\n"
        "[builds.loose]\nmetric = 'loose/score.py'\n[builds.strict]\nmetric = 'strict/score.py'"
    )
    done = cli("build", "--config", "--json")
    assert done.code == 3 and list(done.json["result"]) == ["loose"]
    assert [each.key for each in trtkit.list_builds().include] == [None, None]


def test_tuning_takes_over_no_earlier_verdict(cli, machine, set_limit):
    machine.install("8.6", cuda="12.0")
    tune = ("tune", *BUILD[1:-1], "--budget", "0")
    assert "starts afresh" in cli(*tune).out and read_record("m.trt").precision == "FP16"

    @machine.on_build
    def round_half_precision(engine):
        if "FP16" in engine.flags:
            engine.spoil = lambda name, array: array + 1e-3

    set_limit(1e-4)
    assert cli(*tune).code == 0 and read_record("m.trt").precision == "FP32"


def test_a_tuned_engine_is_kept_by_the_command_that_repeats_it(cli, machine):
    machine.install("8.6", cuda="12.0")
    command = cli("tune", *BUILD[1:], "--budget", "0").json["result"]["command"]
    assert cli(*command.split()[1:], "--json").json["result"]["reused"]
