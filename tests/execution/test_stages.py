"""A large model, played by a small one under lowered limits."""

import tracemalloc

import numpy as np
import onnx
import pytest

import trtkit
from tests.support import encoders, models
from tests.support.quantizing import quantize
from trtkit.execution import stages
from trtkit.execution.cutting import cut
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph import weights
from trtkit.graph.load import load_model


@pytest.fixture
def lower_the_limits(monkeypatch):
    def lower():
        monkeypatch.setattr(weights, "LARGE_MODEL", 1 << 10)
        monkeypatch.setattr(stages, "STAGE_BYTES", 1 << 10)

    return lower


def test_stages_carry_sequences_branches_and_shared_weights(tmp_path, lower_the_limits):
    text = """(float[N, 32] x, bool flag) => (float[N, 32] y, float[N, 32] first) {
        first = MatMul (x, w)  listed = SequenceConstruct (first, x)  second = MatMul (first, v)
        taken = SequenceAt (listed, zero)  third = MatMul (taken, w)  fourth = MatMul (third, v)
        y = If (flag) <
            then_branch = yes () => (float[N, 32] a) { a = Add (second, fourth) },
            else_branch = no () => (float[N, 32] b) { b = MatMul (first, v) }
        >
    }"""
    proto = models.model(text, w=models.weight(32, 32), v=models.weight(32, 32, seed=1), zero=0)
    model = load_model(models.save(proto, tmp_path / "m.onnx"))
    parts = [OnnxRunner(each) for each in cut(model, ["y", "first"], {}, 99)]
    lower_the_limits()
    runner = OnnxRunner(model)
    for flag in (True, False):
        feed = {"x": models.normal(3, 32), "flag": np.array(flag)}
        got, want = runner.run(feed), models.run(proto, feed)
        assert all(models.error(got[name], want[name]) < 1e-6 for name in want)
        for part in parts:
            feed |= part.run(feed)
        assert len(parts) > 1 and all(models.error(feed[name], want[name]) < 1e-6 for name in want)


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("half", [{}, {"fp16": True}])
def test_a_large_model_is_quantized_as_well_as_a_small_one(tmp_path, lower_the_limits, format, half):
    data = [encoders.tokens(16)]
    small = quantize(tmp_path, encoders.bert(), data, format=format, **half).result
    lower_the_limits()
    large = quantize(tmp_path, encoders.bert(), data, format=format, **half).result
    assert large.accuracy.error == pytest.approx(small.accuracy.error, rel=0.2)


def test_int4_holds_no_float_copy_of_a_large_models_weights(tmp_path, lower_the_limits):
    count, width = 24, 512
    layers = " ".join(f"p{n} = MatMul (x{n}, w{n})  x{n + 1} = Add (x{n}, p{n})" for n in range(count))
    arrays = {f"w{n}": models.weight(width, width, seed=n) / 20 for n in range(count)}
    proto = models.model(f"(float[N, {width}] x0) => (float[N, {width}] x{count}) {{ {layers} }}", **arrays)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True)
    data = models.normal(16, width) * np.where(np.arange(width) % 32, 1, 40).astype(np.float32)
    quantize(tmp_path, encoders.bert(), [encoders.tokens(4)], format="int4")  # the imports are not to be counted
    lower_the_limits()
    tracemalloc.start()
    try:
        result = trtkit.quantize(
            tmp_path / "m.onnx", tmp_path / "q.onnx", precision=trtkit.Precision(int4=True), data=data
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "channel rescaling" in result.int4.repairs and peak < 2 * 4 * count * width**2
