import os
import shutil

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.quantizing import quantize
from trtkit.calibrators.histogram import Histogram
from trtkit.calibrators.methods import choose_range
from trtkit.calibrators.observe import count_on_gpu, exposing, observe_tensors
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.pipeline.prepare import prepare
from trtkit.spec.build import BuildSpec

pytestmark = pytest.mark.gpu
NAMES = ["input", "pooled", "relu1", "relu2"]


@pytest.fixture(autouse=True)
def no_nvcc(monkeypatch):
    folders = [folder for folder in os.get_exec_path() if not shutil.which("nvcc", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


def test_the_kernel_counts_as_the_cpu_does(tmp_path, device_library):
    data = models.normal(203, 3, 16, 16)
    data[0, 0, 0, :3] = 1e-20, 0, -1e-30  # under the kernel's window in shared memory
    path = models.save(models.cnn(), tmp_path / "m.onnx")
    workload = prepare(BuildSpec(path, precision=trtkit.Precision(int8=True), data=data))
    with exposing(workload.model, NAMES, workload.data.profile(32), workload.options) as engine:
        ours = count_on_gpu(engine, NAMES, [], workload.data, 32).histograms
    exact = Histogram()
    exact.add(data)
    assert np.array_equal(ours["input"].counts, exact.counts) and ours["input"].peak == exact.peak
    theirs = observe_tensors(OnnxRunner(workload.model, NAMES, workers=2), NAMES, [], workload.data, 32).histograms
    for method in ("entropy", "percentile", "mse", "max"):
        for name in NAMES:
            assert choose_range(ours[name], method) == pytest.approx(choose_range(theirs[name], method), rel=0.02)


def test_the_default_method_on_the_gpu(tmp_path):
    got = quantize(tmp_path, models.cnn(), models.normal(70, 3, 16, 16), calibrate_on="gpu", fp16=True)
    assert got.result.int8.samples == 53 and got.result.accuracy.error < 0.02


def test_a_nan_names_the_sample_and_the_tensor(tmp_path):
    text = "(float[N, 8, 4, 4] x) => (float[N, 8, 4, 4] y) { root = Sqrt (x)  y = Conv (root, w) }"
    data = np.abs(models.normal(10, 8, 4, 4))
    data[6, 0, 0, 0] = -1
    with pytest.raises(trtkit.InputError, match=r"NaN or infinity in 'root' for .*\b6\b"):
        quantize(tmp_path, models.model(text, w=models.weight(8, 8, 1, 1)), data, method="max", calibrate_on="gpu")
