"""Building a model that TensorRT cannot take as it is, and comparing what it was given with the original."""

from types import SimpleNamespace

import numpy as np
import onnx

import trtkit
from tests.support import models


def integers(*numbers):
    return np.array(numbers, np.int64)


def build(proto, shapes=(), data=None, precision=None, **options):
    """In the working directory, with no optimizer by default. Gives the `record`, the `model` given and its `ops`."""
    result = trtkit.build(
        models.save(proto, "given.onnx"),
        shapes=shapes,
        data=data,
        precision=precision or trtkit.Precision(),
        options=trtkit.BuilderOptions(**{"optimize": False, "optimization_level": 0, "target_gpus": "8.9"} | options),
        save_onnx="built.onnx",
        force=True,
    )
    model = onnx.load("built.onnx")
    onnx.checker.check_model(model, full_check=True)
    return SimpleNamespace(record=result.record, model=model, ops=[node.op_type for node in model.graph.node])


def assert_same_answers(original, rewritten, feed, tolerance=1e-4):
    want = models.run(original, feed)
    got = models.run(rewritten, {value.name: feed[value.name] for value in rewritten.graph.input})
    assert list(got) == list(want)
    for name, array in want.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape)
        np.testing.assert_allclose(got[name], array, atol=tolerance, rtol=tolerance)


def with_domain(proto, domain="com.microsoft"):
    proto.opset_import.add(domain=domain, version=1)
    return proto
