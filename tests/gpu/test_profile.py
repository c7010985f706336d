import numpy as np
import pytest

import trtkit
from tests.support import models
from trtkit import BuilderOptions, Precision, Profiler, Timing
from trtkit.runtime.backend import load_backend
from trtkit.runtime.inference.execution import Execution
from trtkit.runtime.inference.loading import load_engine

pytestmark = pytest.mark.gpu

QUICK = BuilderOptions(optimization_level=0)
CONVOLUTIONS = {"stem_node", "conv1_node", "conv2_node"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Built by profiling its model, with two optimization profiles."""
    model = models.save(models.cnn(), tmp_path_factory.mktemp("profile") / "cnn.onnx")
    shapes = ["input:1x3x16x16..4x3x16x16..8x3x16x16", "input:9x3x16x16..2048x3x16x16..2048x3x16x16"]
    timing = Timing(iterations=10, warmup=5)
    result = trtkit.profile(model, timing=timing, shapes=shapes, precision=Precision(fp16=True), options=QUICK)
    assert result.setup.shapes == {"input": "4x3x16x16"} and not model.with_suffix(".trt").exists()
    return result.setup.engine


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("profile", [0, 1])
def test_every_layer_runs_once_an_iteration_and_has_its_nodes(engine, device_library, graph, profile):
    result = trtkit.profile(engine, timing=Timing(iterations=25, warmup=5, cuda_graph=graph, profile=profile))
    assert result.setup.cuda_graph == graph
    assert {layer.invocations for layer in result.layers} == {result.iterations} == {result.latency.queries} == {25}
    described = [layer for layer in result.layers if layer.type and layer.outputs]
    assert {node for layer in described for node in layer.nodes} >= CONVOLUTIONS
    assert result.latency.min_ms > 0 and result.total.total_ms > 0


@pytest.mark.parametrize("streams", [0, 2])
def test_auxiliary_streams_bring_a_note_on_the_layer_times(tmp_path, cli, streams):
    model = models.save(models.branches(), tmp_path / "model.onnx")
    done = cli("profile", model, "--max-aux-streams", streams, "--optimization-level", 0, "--iterations", 10)
    assert done.code == 0 and ("layers side by side" in done.err) == bool(streams)


def test_streams_with_transfers(engine, device_library):
    timing = Timing(iterations=20, warmup=5, streams=3, transfers=True)
    latency = trtkit.profile(engine, timing=timing, shapes={"input": (16, 3, 16, 16)}).latency
    assert latency.queries == 60 and min(latency.upload_ms, latency.compute_ms, latency.download_ms) > 0
    assert latency.samples_per_second == pytest.approx(16 * latency.queries_per_second)


def test_the_gate_fails_five_hundred_times_the_work(engine, cli, tmp_path):
    flags, saved = ("--iterations", 100, "--warmup", 5), tmp_path / "small.json"
    assert cli("profile", engine, *flags, "--save", saved).code == 0
    gated = "profile", engine, *flags, "--profile", 1, "--baseline", saved, "--max-slowdown", 5
    assert (cli(*gated).code, cli(*gated, "--allow-mismatch").code) == (2, 3)


def test_a_profiler_on_a_context_of_the_users_own(engine):
    loaded = load_engine(engine)
    with loaded.device.active():
        execution = Execution(loaded)
        profiler = Profiler("mine", warmup=2).attach(execution.context)
        execution.bind({"input": models.normal(4, 3, 16, 16)})
        execution.upload()
        for _ in range(7):
            execution.enqueue()
        execution.close()
    loaded.close()
    assert {layer.invocations for layer in profiler.layers()} == {profiler.total().invocations} == {5}
    assert {node for layer in trtkit.profile(profiler).layers for node in layer.nodes} >= CONVOLUTIONS


def test_data_dependent_shapes_and_no_layer_detail(tmp_path, caplog):
    if load_backend().name == "rtx":
        pytest.skip("TensorRT-RTX has no NonZero")
    proto = models.model("(float[64] x) => (int64[1, N] y) { positive = Relu (x)  y = NonZero (positive) }")
    result = trtkit.profile(
        models.save(proto, tmp_path / "nonzero.onnx"),
        timing=Timing(iterations=10, warmup=5),
        data=[{"x": np.linspace(-1, 1, 64, dtype=np.float32)}],
        options=BuilderOptions(optimization_level=0, layer_detail=False),
    )
    assert not result.setup.cuda_graph and "cannot run as a CUDA graph" in caplog.text
    assert result.iterations == 10 and "no layer detail" in result.findings[-1]
