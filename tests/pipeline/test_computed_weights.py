"""Layers whose weights the graph computes from constants."""

from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.lowering import assert_same_answers, build
from tests.support.models import normal, weight
from tests.support.quantizing import error_on, quantize

pytestmark = pytest.mark.usefixtures("workdir")

X = normal(16, 4, 128)
CONSTANTS = {
    "stored": weight(128, 128),
    "v": weight(128, 128, seed=1),
    "a": weight(128, 4),
    "b": weight(4, 128),
    "packed": weight(128, 256),
    "small": np.rint(20 * normal(128, 128)).astype(np.int8),
    "scale": 0.01,
    "gain": np.linspace(0.5, 2, 128, dtype=np.float32),
}
WEIGHTS = {
    "weight normalization": "norm = ReduceL2 <axes = [0]> (v)  unit = Div (v, norm)  w = Mul (unit, gain)",
    "adapter": "change = MatMul (a, b)  w = Add (v, change)",
    "packed projection": "rest, w = Split <axis = 1> (packed)",
    "bytes and a scale": "wide = Cast <to = 1> (small)  w = Mul (wide, scale)",
}


def two_layers(steps, **more):
    text = f"""(float[N, 4, 128] x) => (float[N, 4, 128] y) {{
        first = MatMul (x, stored)  bent = Tanh (first)  {steps}  y = MatMul (bent, w)
    }}"""
    return models.model(text, **CONSTANTS, **more)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_layer_is_quantized(kind):
    got = quantize(Path(), two_layers(WEIGHTS[kind]), X, method="max")
    assert got.result.rewrites["computed weights"] == 1
    assert set(got.ranges) == {"x", "bent"} and error_on(got, {"x": X}) < 0.05


def test_a_kernel_that_batch_normalization_standardizes_builds():
    """TensorRT has no BatchNormalization in training mode, which timm uses for that."""
    text = """(float[1, 8, 6, 6] x) => (float[1, 16, 4, 4] y) {
        rows = Reshape (v, flat)
        standard, mean, variance = BatchNormalization <training_mode = 1> (rows, ones, zeros, zeros, ones)
        size = Shape (v)  w = Reshape (standard, size)  y = Conv (x, w)
    }"""
    ones = np.ones(16, np.float32)
    proto = models.model(text, v=weight(16, 8, 3, 3), flat=[1, 16, -1], ones=ones, zeros=0 * ones)
    built = build(proto)
    assert built.ops == ["Conv"]
    assert_same_answers(proto, built.model, {"x": normal(1, 8, 6, 6)})


@pytest.mark.parametrize(
    "steps",
    [
        "q = QuantizeLinear (v, scale, zero)  w = DequantizeLinear (q, scale, zero)",
        "level = ReduceMean <keepdims = 0> (x)  w = Mul (v, level)",
    ],
)
def test_a_weight_that_is_quantized_or_depends_on_the_data_stays(steps):
    proto = two_layers(steps, zero=np.int8(0))
    assert not build(proto, {"x": (1, 4, 128)}).record.rewrites


def test_a_glob_may_name_a_node_that_is_gone():
    proto = two_layers(WEIGHTS["weight normalization"])
    got = quantize(Path(), proto, X, method="max", keep_fp32=["norm_node"])
    assert set(got.ranges) == {"x", "bent"} and not got.result.int8.float_nodes
    with pytest.raises(trtkit.InputError, match="matches no node"):
        quantize(Path(), proto, X, method="max", keep_fp32=["nonsense"])


def test_a_cache_from_before_such_layers_were_quantized_leaves_them_in_float(monkeypatch):
    proto = two_layers(WEIGHTS["weight normalization"])
    with monkeypatch.context() as before:
        before.setattr("trtkit.graph.lowerings.folding.has_computed_weight", lambda _: False)
        before.setattr("trtkit.pipeline.optimize.optimize", lambda spec, workload, dialect: workload)
        quantize(Path(), proto, X, method="max", calib_cache="model.cache")
    got = quantize(Path(), proto, None, method="max", calib_cache="model.cache")
    assert got.result.int8.float_nodes == {"y_node": "the cache has no range for it"}
    assert set(got.ranges) == {"x"} and len(got.scales) == 2
