"""Execution contexts under TensorRT-RTX, and the engines that trtkit builds for its own use."""

from pathlib import Path

import onnx
import pytest

import trtkit
from tests.support import models
from tests.support.builds import FEED, IMAGES, INT8, RANGE, logits
from tests.support.machine import RTX_2080, RTX_4090, Refusal
from trtkit.pipeline.prepare import prepare
from trtkit.search.calibration import observe
from trtkit.spec.build import BuildSpec

pytestmark = pytest.mark.usefixtures("workdir")


def test_checks_and_dumps_see_the_specialized_kernels(cli, machine):
    cli.ok("build", "model.onnx", "--fp16", "--shape", RANGE, "--debug-tensor", "relu1")
    cli.ok("dump-tensors", "model.trt", "-o", "dump")
    contexts = machine.engine("model.trt").contexts
    assert len(contexts) >= 3 and {context.specialization for context in contexts} == {"EAGER"}


def test_an_engine_that_needs_the_callers_memory_gets_it(cli, machine):
    machine.on_build(lambda engine: engine.flags.add("REQUIRE_USER_ALLOCATION"))
    with trtkit.load_or_build("model.onnx", data=[FEED]) as engine:
        feed = {"input": FEED["input"][:1]}
        assert models.error(engine.infer(feed)["logits"], logits("model.onnx")[:1]) < 1e-5
    cli.ok("profile", "model.trt", "--iterations", 3, "--streams", 2)


@pytest.mark.parametrize(("gpu", "target", "helper"), [(RTX_2080, "7.5", "SM75"), (RTX_4090, "12.0", "SM89")])
def test_the_engine_for_calibration_is_for_the_gpu_at_hand(cli, machine, gpu, target, helper):
    machine.install(gpu=gpu)
    text = "(float[1, 3, 16, 16] x) => (float[1, 32, 12, 12] y) { a = Conv (x, v)  y = Conv (a, w) }"
    models.save(models.model(text, v=models.weight(32, 3, 3, 3), w=models.weight(32, 32, 3, 3)), "model.onnx")
    cli.ok("build", "model.onnx", *INT8, *IMAGES, "--calibrate-on", "gpu", "--target-gpu", target)
    assert machine.engines[0].targets == [helper] and machine.engines[0].runs


def test_calibration_goes_on_with_the_cpu_unless_the_gpu_was_asked_for(machine, monkeypatch, caplog):
    @machine.on_build
    def refuse(engine):
        raise Refusal("out of memory")

    # The last layer is work enough for the GPU to be chosen, though only its input has to be computed.
    monkeypatch.setattr("os.sched_getaffinity", lambda _: [0], raising=False)
    text = "(float[1, 4, 256, 256] x) => (y) { a = Relu (x)  y = Conv <pads = [22, 22, 22, 22]> (a, w) }"
    proto = onnx.shape_inference.infer_shapes(models.model(text, w=models.weight(256, 4, 45, 45)))
    path = models.save(proto, "big.onnx")
    samples = models.normal(6, 4, 256, 256)
    workload = prepare(BuildSpec(Path(path), data=[samples]))
    with pytest.raises(trtkit.TrtkitError, match="out of memory"):
        observe(workload, workload.model, ["a"], ["a"], workload.data, "gpu")
    assert observe(workload, workload.model, ["a"], ["a"], workload.data, "auto").peaks["a"] == samples.max()
    assert len(machine.engines) == 2 and "goes on with the CPU" in caplog.text
