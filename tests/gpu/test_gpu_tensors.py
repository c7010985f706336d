"""GPU tensors, streams and CUDA graphs in `Engine.infer`, with other libraries' own tensors."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import trtkit
from tests.gpu.test_engine import TF32_ERROR, built
from tests.support import models
from trtkit.runtime import backend
from trtkit.runtime.backend import load_backend
from trtkit.runtime.cuda.contexts import open_device

pytestmark = pytest.mark.gpu

# A convolution and an attention, since TensorRT runs the two through different machinery.
MODEL = models.model(
    """(float[N, 16, 8, 8] x) => (float[N, 16, 64] y, float[N, 16, 8, 8] features) {
        features = Conv <pads = [1, 1, 1, 1]> (x, w)
        rows = Reshape (features, shape)
        query = MatMul (rows, projection)
        key = Transpose <perm = [0, 2, 1]> (rows)
        scores = MatMul (query, key)
        weights = Softmax (scores)
        y = MatMul (weights, rows)
    }""",
    w=models.weight(16, 16, 3, 3),
    shape=[0, 16, 64],
    projection=models.weight(64, 64) / 16,
)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return built(tmp_path_factory, MODEL, ["x:1x16x8x8..2x16x8x8..4x16x8x8", "x:8x16x8x8"])


@pytest.fixture
def gpuarray(monkeypatch):
    """pycuda's tensors, which have `__cuda_array_interface__`."""
    module = pytest.importorskip("pycuda.gpuarray")
    monkeypatch.setenv("TRTKIT_DEVICE_LIBRARY", "pycuda")
    with open_device().active():
        yield module


def sample(batch, seed=0):
    return models.normal(batch, 16, 8, 8, seed=seed)


def assert_right(x, **results):
    want = models.run(MODEL, {"x": x})
    for name, array in results.items():
        assert array.shape == want[name].shape and models.error(array, want[name]) < TF32_ERROR, name


def test_graphs_follow_addresses_and_shapes_and_results_stay(plan, gpuarray):
    tensors = [gpuarray.to_gpu(sample(batch)) for batch in (2, 2, 4, 8)]
    with trtkit.Engine(plan) as engine:
        kept = []
        for seed, index in enumerate([0, 1] * 4 + [2] * 4 + [3] * 4 + [0] * 4):
            tensors[index].set(x := sample(tensors[index].shape[0], seed))
            assert_right(x, **{name: y.numpy() for name, y in engine.infer({"x": tensors[index]}).items()})
        assert any(engine._session._graphs.values()), "no graph was captured"
        for seed in range(6):
            tensors[0].set(x := sample(2, seed))
            kept.append((x, engine.infer({"x": tensors[0]})["y"]))
    for x, y in kept:
        assert_right(x, y=y.numpy())


@pytest.mark.parametrize("as_on_rtx", [False, True])
def test_each_graph_keeps_its_own_addresses(plan, gpuarray, monkeypatch, as_on_rtx):
    if as_on_rtx:

        class AsOnRtx(backend.Capabilities):
            def __init__(self, trt, rtx):
                super().__init__(trt, rtx)
                self.graphs_share_a_context = False

        monkeypatch.setattr(backend, "Capabilities", AsOnRtx)
    tensors = [gpuarray.to_gpu(sample(2)) for _ in range(16)]
    with trtkit.Engine(plan) as engine:
        for seed, tensor in enumerate([each for each in tensors for _ in range(3)] + tensors + tensors[-1:] * 2):
            tensor.set(x := sample(2, seed))
            assert_right(x, **{name: y.numpy() for name, y in engine.infer({"x": tensor}).items()})
        graphs = sum(map(bool, engine._session._graphs.values()))
    assert graphs == (16 if load_backend().can.graphs_share_a_context else 1)


def test_the_callers_stream_outputs_and_slices(plan, gpuarray):
    from pycuda.driver import Stream

    stream, x = Stream(), sample(8)
    source, target = gpuarray.to_gpu(x), gpuarray.to_gpu(np.zeros((8, 16, 64), np.float32))
    with trtkit.Engine(plan) as engine:
        for start in (0, 2, 4, 6) * 3:
            part = slice(start, start + 2)
            results = engine.infer({"x": source[part]}, outputs={"y": target[part]}, stream=stream)
        stream.synchronize()
        assert_right(x, y=target.get())
        interface = results["features"].__cuda_array_interface__
        shared = gpuarray.GPUArray(interface["shape"], np.dtype(interface["typestr"]), gpudata=interface["data"][0])
        assert_right(x[6:], features=shared.get())

        shifted = gpuarray.to_gpu(np.concatenate([np.float32([0]), x[:2].ravel()]))[1:].reshape(2, 16, 8, 8)
        assert_right(x[:2], y=engine.infer({"x": shifted}, stream=0)["y"].numpy())
        with pytest.raises(trtkit.InputError, match="contiguous"):
            engine.infer({"x": source[::2]})


def test_a_lender_may_overwrite_its_tensor_as_soon_as_the_call_returns(plan, gpuarray):
    from pycuda.driver import Stream

    device, stream, lender, x = open_device().plain(), Stream(), Stream(), sample(2)
    source, ballast = gpuarray.to_gpu(x), gpuarray.empty(1 << 30, np.uint8)
    lent = SimpleNamespace(__cuda_array_interface__=source.__cuda_array_interface__ | {"stream": int(lender.handle)})
    with trtkit.Engine(plan, cuda_graph=False) as engine:
        engine.infer({"x": lent})  # the first call loads kernels, and waits for that
        for _ in range(500):  # the engine's work has to wait behind this
            device.zero(int(ballast.gpudata), ballast.nbytes, int(stream.handle))
        y = engine.infer({"x": lent}, stream=stream)["y"]
        device.zero(int(source.gpudata), source.nbytes, int(lender.handle))
        overtaken = not stream.is_done()
        assert_right(x, y=y.numpy())
    lender.synchronize()
    assert not source.get().any()
    assert overtaken, "the engine was done before the write was queued, so nothing was shown"


def test_a_result_is_the_next_input_through_dlpack(plan, gpuarray):
    with trtkit.Engine(plan) as first, first.context() as second:
        for seed in range(6):
            features = first.infer({"x": gpuarray.to_gpu(sample(2, seed))})["features"]
            assert_right(features.numpy(), y=second.infer({"x": features})["y"].numpy())


def test_an_output_whose_shape_depends_on_the_data(tmp_path_factory, gpuarray):
    if load_backend().name == "rtx":
        pytest.skip("TensorRT-RTX has no NonZero")
    path = built(tmp_path_factory, models.model("(float[40] x) => (int64[1, M] y) { y = NonZero (x) }"))
    inputs = [np.float32(np.arange(40) < count) for count in (3, 0, 40, 7)]
    with trtkit.Engine(path) as engine:
        results = [engine.infer({"x": gpuarray.to_gpu(x)})["y"] for x in inputs]
    assert [y.numpy().tolist() for y in results] == [[list(range(count))] for count in (3, 0, 40, 7)]


def test_each_thread_has_a_context(plan, device_library):
    def work(thread):
        with engine.context() as context:
            return [(x, context.infer({"x": x})["y"]) for x in [sample(2, 10 * thread + seed) for seed in range(6)]]

    with trtkit.Engine(plan) as engine, ThreadPoolExecutor(3) as pool:
        for answers in pool.map(work, range(3)):
            for x, y in answers:
                assert_right(x, y=y)


def test_torch_through_dlpack(plan):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    with trtkit.Engine(plan) as engine, torch.cuda.stream(stream := torch.cuda.Stream()):
        for seed in range(6):
            x = torch.from_numpy(sample(2, seed)).cuda()
            y = engine.infer({"x": x}, stream=stream if seed % 2 else None)["y"]
            assert torch.from_dlpack(y).data_ptr() == y.pointer
            assert_right(sample(2, seed), y=torch.from_dlpack(y).cpu().numpy())
