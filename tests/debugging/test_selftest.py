"""`doctor --test`."""

import pytest

from tests.support.builds import listed
from tests.support.machine import H100, Refusal
from trtkit import BuilderOptions
from trtkit.debugging.selftest.cases import CASES, SelfTest

NEED_A_GPU = {"Calibration on the GPU", "Profiler"}
NOT_IN_RTX = {"Native calibrator", "Python plugins"}

ABORT = """
import os, sys, tensorrt_rtx
from tests.support.machine.cuda import Driver

class Parser(tensorrt_rtx.OnnxParser):
    def parse(self, content):
        if b"Softmax" in content and b"QuantizeLinear" not in content:
            print("Assertion failed in the parser", flush=True)
            os._exit(134)
        return super().parse(content)

tensorrt_rtx.OnnxParser, sys.modules["cuda.bindings.driver"] = Parser, Driver(gpu=None)
"""


def test_rtx_builds_every_kind_and_a_crash_costs_only_its_own_trial(workdir, cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(ABORT)
    monkeypatch.syspath_prepend(tmp_path)
    before = listed()
    done = cli("doctor", "--test", "--json")
    trials = {trial["name"]: trial for trial in done.json["result"]["trials"]}
    others = {"Attention": "failed"} | dict.fromkeys(NEED_A_GPU, "not tried") | dict.fromkeys(NOT_IN_RTX, "absent")
    assert {name: trial["outcome"] for name, trial in trials.items()} == dict.fromkeys(CASES, "builds") | others
    assert "status 134. Assertion failed in the parser" in trials["Attention"]["detail"]
    assert listed() - {"__pycache__"} == before


@pytest.mark.parametrize(("release", "absent"), [("8.6", {"BF16", "Python plugins"}), ("10.16", set())])
def test_on_a_gpu_everything_runs(machine, tmp_path, release, absent):
    machine.install(release, gpu=H100)
    trials = [*map(SelfTest(BuilderOptions(), tmp_path).run, CASES)]
    assert {trial.name: trial.outcome for trial in trials} == {
        name: "absent" if name in absent else "works" for name in CASES
    }, trials


@pytest.mark.parametrize("name", ["FP16", "Rewritten operators", "Calibration on the GPU"])
def test_a_wrong_answer_fails(machine, tmp_path, name):
    machine.on_build(lambda engine: setattr(engine, "spoil", lambda _, array: array * 1.1))
    trial = SelfTest(BuilderOptions(), tmp_path).run(name)
    assert trial.outcome == "failed" and "over 0.01" in trial.detail


def test_a_second_try_is_part_of_the_evidence(machine, tmp_path):
    @machine.install("10.16").on_build
    def refuse(engine):
        if engine.strongly_typed:
            raise Refusal("no kernel")

    trial = SelfTest(BuilderOptions(), tmp_path).run("FP16")
    assert trial.outcome == "works" and "since strong typing failed" in trial.detail


def test_without_a_tensorrt_nothing_is_tested(machine, cli):
    machine.install(None)
    assert "Nothing is tested" in cli("doctor", "--test").err
