"""`Engine.infer` on arrays and on GPU tensors. tests/gpu/test_gpu_tensors.py does the same on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.gpu_tensors import DlpackTensor, InterfaceTensor, through_numpy
from trtkit.runtime.cuda.contexts import open_device

both = pytest.mark.parametrize("lend", [DlpackTensor, InterfaceTensor])
DOUBLE = "(float[N, 3] x) => (float[N, 3] y, float[N, 3] z) { y = Add (x, x)  z = Neg (x) }"


def load(text, *shapes, **settings):
    options = trtkit.BuilderOptions(measure_latency=False)
    built = trtkit.build(models.save(models.model(text), "small.onnx"), shapes=shapes, options=options)
    return trtkit.Engine(built.engine, **settings)


@pytest.fixture
def engine(workdir, machine):
    with load(DOUBLE, "x:1x3..2x3..4x3", "x:8x3") as loaded:
        yield loaded


@pytest.fixture
def gpu(machine):
    """Makes arrays in the GPU's memory, and streams."""
    device = open_device()
    with device.active(), ExitStack() as stack:

        def array(values):
            values = np.asarray(values)
            stack.callback(device.free, pointer := device.allocate(values.nbytes))
            result = machine.driver.memory(pointer, values.nbytes).view(values.dtype).reshape(values.shape)
            result[...] = values
            return result

        def stream():
            stack.callback(device.free_stream, handle := device.create_stream())
            return handle

        yield SimpleNamespace(array=array, stream=stream)


def rows(count, seed=0):
    return models.normal(count, 3, seed=seed)


@both
def test_a_gpu_tensor_is_read_in_place_and_the_results_stay_there(engine, gpu, machine, lend):
    machine.driver.copy_ms = 1000
    x = gpu.array(rows(2))
    for count in range(4):
        x += 1
        y = engine.infer({"x": lend(x)})["y"]
        assert isinstance(y, trtkit.GpuTensor) and (y.shape, y.dtype) == ((2, 3), np.float32)
        np.testing.assert_array_equal(through_numpy(y), 2 * x)
        assert count + 1 <= machine.driver.now < 10, "it waits for the engine, and for no upload"
    assert y.__cuda_array_interface__ == {
        "version": 3, "data": (y.pointer, False), "shape": (2, 3), "typestr": "<f4", "strides": None, "stream": None,
    }  # fmt: skip
    np.testing.assert_array_equal(engine.infer({"x": y})["y"].numpy(), 4 * x)


def test_no_result_is_overwritten_while_anything_shares_it(engine, gpu, machine):
    x, kept = gpu.array(rows(2)), []
    for value in range(30):
        x[...] = value
        kept.append(through_numpy(engine.infer({"x": DlpackTensor(x)})["y"]))
    engine.close()
    assert [array[0, 0] for array in kept] == [2 * value for value in range(30)]
    assert all(machine.driver.memory(array.ctypes.data, 24).size for array in kept)


def test_memory_and_graphs_stay_bounded(engine, gpu, machine):
    x = DlpackTensor(gpu.array(rows(2)))
    before, kept = len(machine.driver.live), [engine.infer({"x": x}) for _ in range(50)]
    kept.clear()
    for _ in range(50):
        engine.infer({"x": x})
    assert len(machine.driver.live) < before + 16


@both
def test_it_writes_into_the_callers_outputs(engine, gpu, lend):
    x, y, z = lend(gpu.array(rows(2))), lend(gpu.array(rows(2, 1))), np.empty((3, 2), np.float32).T
    results = engine.infer({"x": x}, outputs={"y": y, "z": z})
    assert results["y"] is y and results["z"] is z
    np.testing.assert_array_equal([y.array, z], [2 * x.array, -x.array])
    assert isinstance(engine.infer({"x": rows(2, 2)}, outputs={"y": y})["z"], trtkit.GpuTensor)
    np.testing.assert_array_equal(y.array, 2 * rows(2, 2))


@both
def test_slices_that_tensorrt_would_refuse_are_copied(engine, gpu, lend):
    x, y = gpu.array(rows(8)), gpu.array(np.zeros((8, 3), np.float32))
    for start in (0, 2, 4, 6):
        engine.infer({"x": lend(x[start : start + 2])}, outputs={"y": lend(y[start : start + 2])})
    np.testing.assert_array_equal(y, 2 * x)


@pytest.mark.parametrize(
    ("release", "replays"),
    [("10.16", [0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1]), ("rtx", [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1])],
)
def test_a_graph_is_replayed_only_for_the_shapes_and_addresses_of_its_capture(
    workdir, machine, request, release, replays
):
    """Under RTX a context has one graph, which goes as soon as the context is given other addresses."""
    machine.install(release)
    engine, gpu = map(request.getfixturevalue, ("engine", "gpu"))
    first, second, longer = (gpu.array(rows(count, seed)) for seed, count in enumerate((2, 2, 8)))
    replayed = []
    for x in (*(first, second) * 3, second, second, first, first[:1], longer, first, first, first):
        x += 1
        launches = machine.driver.graph_launches
        np.testing.assert_array_equal(engine.infer({"x": DlpackTensor(x)})["y"].numpy(), 2 * x)
        replayed.append(machine.driver.graph_launches - launches)
    assert replayed == replays


@pytest.mark.parametrize(("capturable", "wanted", "replays"), [(True, None, 3), (False, None, 0), (True, False, 0)])
def test_arrays_with_and_without_a_graph(workdir, machine, capturable, wanted, replays):
    machine.on_build(lambda built: setattr(built, "capturable", capturable))
    with load(DOUBLE, "x:2x3", cuda_graph=wanted) as engine:
        results = [engine.infer({"x": rows(2, seed)})["y"] for seed in range(5)]
    np.testing.assert_array_equal(results, [2 * rows(2, seed) for seed in range(5)])
    assert machine.driver.graph_launches == replays


def test_large_arrays_are_sent_in_pieces_whatever_their_layout(workdir, machine):
    x = models.normal(5, 500_001)
    with load("(float[5, 500001] x) => (float[5, 500001] y) { y = Neg (x) }") as engine:
        for given in (x, np.asfortranarray(x), x.astype(np.float64)[::-1]):
            np.testing.assert_array_equal(engine.infer({"x": given})["y"], -given)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda handle: handle,
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ],
)
def test_on_the_callers_stream_it_does_not_wait(engine, gpu, machine, wrap):
    driver, stream, other, x = machine.driver, gpu.stream(), gpu.stream(), DlpackTensor(gpu.array(rows(2)))
    machine.engines[0].latency_ms = 100
    y = engine.infer({"x": x}, stream=wrap(stream))["y"]
    assert x.streams == [stream] and y.__cuda_array_interface__["stream"] == stream
    assert driver.now < 50 and driver.end_of(stream) >= 100
    through_numpy(y, stream=other)
    assert driver.end_of(other) >= 100, "a reader waits for the result"
    engine.infer({"x": x}, stream=wrap(0))
    assert driver.now < 50 and driver.default_stream >= 200, "one context never runs on two streams at once"
    y.numpy()
    assert driver.now >= 100


def test_it_waits_for_the_stream_that_makes_an_input(engine, gpu, machine):
    driver, producer, x = machine.driver, gpu.stream(), gpu.array(rows(2))
    driver.live[producer] = 500.0
    engine.infer({"x": InterfaceTensor(x, stream=producer)})
    assert driver.now > 500
    driver.default_stream = 1000.0
    engine.infer({"x": InterfaceTensor(x)})
    assert driver.now > 1000


def test_a_lenders_stream_waits_until_the_engine_is_done_with_its_tensor(engine, gpu, machine):
    driver, stream, writer, reader = machine.driver, gpu.stream(), gpu.stream(), gpu.stream()
    x, y = InterfaceTensor(gpu.array(rows(2)), stream=writer), InterfaceTensor(gpu.array(rows(2)), stream=reader)
    machine.engines[0].latency_ms = 100
    engine.infer({"x": x}, outputs={"y": y}, stream=stream)
    assert driver.now < 50 and min(driver.end_of(writer), driver.end_of(reader)) >= 100


@pytest.mark.parametrize("default", [True, False])
def test_memory_is_not_written_again_while_a_readers_work_is_queued(engine, gpu, machine, default):
    driver, x, reader = machine.driver, DlpackTensor(gpu.array(rows(2))), 1 if default else gpu.stream()
    for _ in range(8):
        y = engine.infer({"x": x})["y"]
        if driver.end_of(reader) == 0:
            first = y.pointer
            driver.submit(reader, lambda: 500)
        elif y.pointer == first:
            break
        through_numpy(y, stream=reader)
        y = None
    assert y.pointer == first and driver.now > 500


@both
def test_a_wrong_tensor_is_a_clear_error_and_does_no_harm(engine, gpu, lend):
    x, wide = gpu.array(rows(2)), gpu.array(models.normal(2, 6))
    for arguments, message in [
        ({"feed": {"x": lend(gpu.array(np.zeros((2, 3))))}}, "is float64, but the engine takes float32"),
        ({"feed": {"x": lend(wide[:, ::2])}}, "contiguous"),
        ({"feed": {"x": lend(gpu.array(models.normal(3, 2)).T)}}, "contiguous"),
        ({"feed": {"x": lend(gpu.array(rows(5)))}}, "is 5x3, but the engine takes"),
        ({"feed": {"xx": lend(x)}}, "no input 'xx'"),
        ({"feed": {"x": DlpackTensor(x, (2, 1))}}, "on GPU 1, but the engine is on GPU 0"),
        ({"feed": {"x": DlpackTensor(x, (10, 0))}}, "not CUDA's"),
        ({"feed": {"x": InterfaceTensor(rows(2))}}, "in no GPU's memory"),
        ({"outputs": {"yy": lend(x)}}, "no output 'yy'"),
        ({"outputs": {"y": lend(wide)}}, "is float32 2x6, but the engine gives float32 2x3"),
        ({"outputs": {"y": lend(x)}}, "shares memory with 'x'"),
        ({"outputs": {"y": InterfaceTensor(x, data=(x.ctypes.data, True))}}, "can be written"),
        ({"outputs": {"y": [0]}}, "can be written"),
        ({"stream": "default"}, "must be a CUDA stream"),
    ]:
        with pytest.raises(trtkit.InputError, match=message):
            engine.infer(**{"feed": {"x": lend(x)}} | arguments)
        np.testing.assert_array_equal(engine.infer({"x": lend(x)})["y"].numpy(), 2 * x)


@pytest.mark.parametrize("release", ["8.6", "10.16"])
def test_threads_each_have_a_context_which_outlives_the_first(workdir, machine, release):
    def work(context):
        with context:
            return [context.infer({"x": rows(2, seed)})["y"] for seed in range(4)]

    machine.install(release)
    with load(DOUBLE, "x:2x3") as engine:
        contexts = [engine.context() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal([*pool.map(work, contexts)], [[2 * rows(2, seed) for seed in range(4)]] * 3)
    natives = {id(context.engine) for context in machine.engines[0].contexts}
    assert len(natives) == (4 if release == "8.6" else 1)
    with pytest.raises(trtkit.TrtkitError, match="closed"):
        engine.context()


def test_bf16_goes_by_dlpack_alone(workdir, gpu):
    with load("(float[2] x) => (bfloat16[2] y) { y = Cast <to = 16> (x) }") as engine:
        y = engine.infer({"x": DlpackTensor(gpu.array(np.float32([1, 2])))})["y"]
    with load("(bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }") as engine:
        assert engine.infer({"x": y})["y"].numpy().tolist() == [1, 2]
    assert not hasattr(y, "__cuda_array_interface__")
