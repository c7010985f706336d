import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.tensor_types import CASES
from trtkit import BuilderOptions, Precision
from trtkit.runtime.backend import load_backend
from trtkit.runtime.cuda.contexts import open_device
from trtkit.runtime.inference.execution import Execution
from trtkit.runtime.inference.loading import load_engine

pytestmark = pytest.mark.gpu

INNER = [node.output[0] for node in models.cnn().graph.node]
QUICK = {"optimization_level": 0, "tf32": False}


class Named:
    """Stands for a member of an enum, since TensorRT 8.6 lacks half of the types."""

    def __init__(self, name):
        self.name = name


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save(models.cnn(), tmp_path_factory.mktemp("dump") / "model.onnx")


@pytest.fixture(scope="module")
def engine(model):
    return trtkit.build(model, options=BuilderOptions(debug_tensors=["relu*"], **QUICK)).engine


def test_the_listener_returns_the_exact_bytes_of_every_type(tmp_path, device_library):
    device = open_device()
    with device.active(), trtkit.DebugWriter(tmp_path, formats=["npy", "raw"]) as writer:
        size = 64 << 20
        stream, pointer, pinned = device.create_stream(), device.allocate(size), device.allocate_pinned(64)
        try:
            for kind, (data, _) in CASES.items():
                pinned[: len(data)] = np.frombuffer(data, np.uint8)
                # The stream is kept busy, so that a copy which did not wait for it would find other bytes.
                for _ in range(20):
                    device.zero(pointer, size, stream)
                device.upload(pointer, pinned[: len(data)], stream)
                assert writer.process_debug_tensor(pointer, Named("DEVICE"), Named(kind), (3,), kind, stream)
        finally:
            device.synchronize(stream)
            device.free(pointer)
            device.free_pinned(pinned)
            device.free_stream(stream)
    assert [tensor.type for tensor in writer.tensors] == list(CASES)
    for tensor, (data, values) in zip(writer.tensors, CASES.values(), strict=True):
        assert (tmp_path / tensor.files["raw"]).read_bytes() == data
        np.testing.assert_array_equal(np.load(tmp_path / tensor.files["numpy"]), values, strict=True)


def test_a_marked_engine_matches_the_model(model, engine, tmp_path, device_library):
    dump = trtkit.dump_tensors(engine, tmp_path)
    assert {tensor.name for tensor in dump.tensors} == {"relu0", "relu1", "relu2", "logits"}
    for other in (tmp_path, engine):
        result = trtkit.compare(model, other, max_error=1e-4)
        assert len(result.tensors) == 4 and result.measured


def test_a_debug_engine_like_another_has_every_tensor(model, engine, tmp_path):
    dump = trtkit.dump_tensors(model, tmp_path, like=engine)
    assert {tensor.name for tensor in dump.tensors} == set(INNER)
    assert dump.like.same_data and dump.like.shows is None
    assert len(trtkit.compare(model, tmp_path, max_error=1e-4).tensors) == len(INNER)


def test_a_bad_range_in_an_engine_is_traced(model, tmp_path):
    precision = Precision(int8=True, method="max", calibrate_on="cpu", tensor_ranges={"relu1": 0.5})
    data = [models.normal(1, 3, 16, 16, seed=seed) for seed in range(4)]
    trtkit.dump_tensors(model, tmp_path, precision=precision, data=data, options=BuilderOptions(**QUICK))
    found = trtkit.compare(model, tmp_path).first_wrong
    assert (found.tensor, found.cause) == ("relu1", "quantization")


def test_tensorrt_calls_a_writer_attached_to_a_context(model, engine, tmp_path):
    if not load_backend().can.debug_listener:
        pytest.skip("this TensorRT has no debug listener")
    feed, loaded = {"input": models.normal(1, 3, 16, 16)}, load_engine(engine)
    with loaded.device.active(), trtkit.DebugWriter(tmp_path) as writer:
        execution = Execution(loaded)
        try:
            writer.attach(execution.context)
            execution.bind(feed)
            execution.upload()
            execution.enqueue()
        finally:
            execution.close()
    loaded.close()
    assert len(trtkit.compare(model, tmp_path, data=[feed], max_error=1e-4).tensors) == 3


def test_unfused_tensors_are_dumped(model, tmp_path):
    if not load_backend().can.unfused_debug_tensors:
        pytest.skip("this TensorRT cannot mark unfused tensors")
    dump = trtkit.dump_tensors(model, tmp_path, options=BuilderOptions(debug_unfused=True, **QUICK))
    assert len(dump.tensors) > 1 and not dump.changes_fusion
