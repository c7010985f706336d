import sys
from dataclasses import replace

import pytest

import trtkit
from trtkit.debugging import diagnosis
from trtkit.runtime import backend as backends
from trtkit.runtime.driver import Gpu, why_no_gpu
from trtkit.runtime.machine import Machine

PC = Machine("3.10.12", "Linux", "x86_64", None, "560.35", "12.6", {"cuda-bindings": "12.9.0"})
JETSON = replace(PC, architecture="aarch64", jetson="R36 (release), REVISION: 4.0")


def findings(**arguments):
    return {finding.name: finding for finding in trtkit.doctor(**arguments).findings}


@pytest.fixture
def pretend(monkeypatch):
    def on(machine, installed):
        monkeypatch.setattr(diagnosis, "describe_machine", lambda: machine)
        for module in (backends, diagnosis):
            monkeypatch.setattr(module, "installed", lambda: installed)

    return on


@pytest.mark.skipif(not why_no_gpu(), reason="this is about a machine with no GPU")
def test_without_a_gpu_rtx_builds_and_nothing_runs(cli):
    shown = cli("doctor", "--backend", "rtx", "--json")
    result = shown.json["result"]
    works = {finding["name"]: finding["works"] for finding in result["findings"] + result["features"]}
    assert shown.code == 0
    assert "onnxruntime" in result["machine"]["packages"]
    assert all(works[name] for name in ("Calibrate and check on the CPU", "TensorRT", "Build engines", "--bf16"))
    assert not any(works[name] for name in ("GPU", "Run engines", "--calibrator native"))


def test_a_jetson_gets_the_recipe_for_its_own_tensorrt(pretend, cli):
    pretend(JETSON, installed=[])
    shown = cli("doctor").out
    assert "venv --system-site-packages" in shown
    assert '"cuda-bindings==12.*"' in shown
    assert "pip install tensorrt" not in shown


@pytest.mark.parametrize(
    ("machine", "backend", "commands"),
    [
        (PC, "auto", ("pip install tensorrt-cu12",)),
        (PC, "rtx", ("pip install tensorrt-rtx-cu12",)),
        (replace(PC, cuda=None), "tensorrt", ("pip install tensorrt",)),
        (replace(PC, system="Darwin", cuda=None), "auto", ()),
    ],
)
def test_the_tensorrt_to_install_suits_the_driver(pretend, machine, backend, commands):
    pretend(machine, installed=[])
    finding = findings(backend=backend)["TensorRT"]
    assert (finding.works, finding.commands) == (False, commands)


def test_a_broken_tensorrt_is_named_and_rtx_is_not_tried(pretend, monkeypatch):
    pretend(PC, installed=["tensorrt", "rtx"])
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
    found = findings()
    assert "installed but does not load" in found["TensorRT"].detail
    assert found["TensorRT"].commands == ("pip install --force-reinstall tensorrt-cu12",)
    assert "Build engines" not in found


@pytest.mark.parametrize(("version", "works"), [("12.9.0", True), ("13.0.1", False), (None, False)])
def test_bindings_must_not_be_newer_than_the_driver(version, works):
    (finding,) = diagnosis.check_bindings(replace(PC, packages={"cuda-bindings": version} if version else {}))
    assert finding.works == works
    assert finding.commands == (() if works else ('pip install "cuda-bindings==12.*"',))


def test_a_gpu_that_rtx_does_not_support_is_sent_to_tensorrt(pretend, monkeypatch):
    pretend(PC, installed=["rtx"])
    monkeypatch.setattr("trtkit.runtime.driver.gpus", lambda: [Gpu("NVIDIA H100", "9.0", 80 << 30, 132)])
    finding = findings(backend="rtx")["Run engines"]
    assert (finding.works, finding.commands) == (False, ("pip install tensorrt-cu12",))
    assert "does not support NVIDIA H100" in finding.detail


def test_turing_is_told_to_ask_rtx_for_it(monkeypatch):
    monkeypatch.setattr("trtkit.runtime.driver.gpus", lambda: [Gpu("NVIDIA GeForce RTX 2080", "7.5", 8 << 30, 46)])
    assert "--target-gpu current" in findings(backend="rtx")["Build engines"].detail


def test_a_build_that_fails_is_reported_and_not_raised(monkeypatch):
    monkeypatch.setattr(diagnosis, "_PROBE", diagnosis._PROBE.replace("Mul", "Frobnicate"))
    found = findings(backend="rtx")
    assert not found["Calibrate and check on the CPU"].works
    assert not found["Build engines"].works
    assert "Frobnicate" in found["Build engines"].detail


def test_bad_usage_is_an_error(cli, monkeypatch):
    assert cli("doctor", "--device", "99").code == 4
    monkeypatch.setenv("TRTKIT_BACKEND", "trt")
    assert cli("doctor").code == 2
