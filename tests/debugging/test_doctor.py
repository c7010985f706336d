import platform
import sys
from pathlib import Path

import onnxruntime
import pytest

import trtkit
from tests.support.machine import H100, RTX_2080, Refusal


def findings(**arguments):
    return {finding.name: finding for finding in trtkit.doctor(**arguments).findings}


def test_without_a_gpu_rtx_builds_and_nothing_runs(workdir, cli):
    shown = cli("doctor", "--backend", "rtx", "--json")
    result = shown.json["result"]
    works = {finding["name"]: finding["works"] for finding in result["findings"] + result["features"]}
    assert shown.code == 0
    assert "onnxruntime" in result["machine"]["packages"]
    assert all(works[name] for name in ("Calibrate and check on the CPU", "TensorRT", "Build engines", "--bf16"))
    assert not any(works[name] for name in ("GPU", "Run engines", "--calibrator native"))


def test_a_jetson_gets_the_recipe_for_its_own_tensorrt(machine, cli, monkeypatch):
    def read_text(path, real=Path.read_text, **keywords):
        return "# R36 (release), REVISION: 4.0, GCID: 1" if path.name == "nv_tegra_release" else real(path, **keywords)

    machine.install(None, cuda="12.6")
    monkeypatch.setattr(Path, "read_text", read_text)
    shown = cli("doctor").out
    assert "venv --system-site-packages" in shown
    assert '"cuda-bindings==12.*"' in shown
    assert "pip install tensorrt" not in shown


@pytest.mark.parametrize(
    ("system", "gpu", "backend", "commands"),
    [
        ("Linux", H100, "auto", ("pip install tensorrt-cu12",)),
        ("Linux", H100, "rtx", ("pip install tensorrt-rtx-cu12",)),
        ("Linux", None, "tensorrt", ("pip install tensorrt",)),
        ("Darwin", None, "auto", ()),
    ],
)
def test_the_tensorrt_to_install_suits_the_driver(machine, monkeypatch, system, gpu, backend, commands):
    machine.install(None, gpu=gpu, cuda="12.6")
    monkeypatch.setattr(platform, "system", lambda: system)
    finding = findings(backend=backend)["TensorRT"]
    assert (finding.works, finding.commands) == (False, commands)


def test_a_broken_tensorrt_is_named_and_rtx_is_not_tried(machine, monkeypatch, tmp_path):
    machine.install("rtx", cuda="12.6")
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    monkeypatch.delenv("TRTKIT_BACKEND")
    found = findings()
    assert "installed but does not load" in found["TensorRT"].detail
    assert found["TensorRT"].commands == ("pip install --force-reinstall tensorrt-cu12",)
    assert "Build engines" not in found


@pytest.mark.parametrize(("version", "works"), [("12.9", True), ("13.0", False), (None, False)])
def test_bindings_must_not_be_newer_than_the_driver(machine, monkeypatch, version, works):
    machine.install(None, cuda="12.6", bindings=version)
    if version is None:
        del machine.packages["cuda-bindings"]
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    finding = findings()["cuda-bindings"]
    assert finding.works == works
    assert finding.commands == (() if works else ('pip install "cuda-bindings==12.*"',))


def test_a_gpu_that_rtx_does_not_support_is_sent_to_tensorrt(machine):
    machine.install("rtx", gpu=H100, cuda="12.6")
    finding = findings()["Run engines"]
    assert (finding.works, finding.commands) == (False, ("pip install tensorrt-cu12",))
    assert "does not support NVIDIA H100" in finding.detail


def test_turing_is_told_to_ask_rtx_for_it(machine):
    machine.install("rtx", gpu=RTX_2080)
    found = findings()
    assert "--target-gpu current" in found["Build engines"].detail and found["Run engines"].works


def test_a_build_that_fails_is_reported_and_not_raised(machine, monkeypatch):
    def refuse(*_, **__):
        raise Refusal("Frobnicate is not implemented")

    machine.on_build(refuse)
    monkeypatch.setattr(onnxruntime, "InferenceSession", refuse)
    found = findings()
    assert not found["Calibrate and check on the CPU"].works
    assert not found["Build engines"].works
    assert "Frobnicate" in found["Build engines"].detail


@pytest.mark.parametrize("providers", [["CUDAExecutionProvider", "CPUExecutionProvider"], ["CPUExecutionProvider"]])
def test_an_onnxruntime_gpu_that_was_overwritten_is_found(machine, monkeypatch, providers):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    machine.install(None).packages["onnxruntime-gpu"] = "1.23.2"
    finding, command = findings()["onnxruntime-gpu"], "pip install --force-reinstall --no-deps onnxruntime-gpu==1.23.2"
    assert (finding.works, finding.commands) == ((True, ()) if len(providers) == 2 else (False, (command,)))
    monkeypatch.delattr(onnxruntime, "InferenceSession")
    assert findings()["Calibrate and check on the CPU"].commands[-1] == command


def test_bad_usage_is_an_error(cli, monkeypatch):
    assert cli("doctor", "--device", "99").code == 4
    monkeypatch.setenv("TRTKIT_BACKEND", "trt")
    assert cli("doctor").code == 2
