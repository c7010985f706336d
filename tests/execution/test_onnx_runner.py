import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support import models
from trtkit.core.errors import InputError, TrtkitError
from trtkit.execution.onnx_runner import CannotRun, OnnxRunner
from trtkit.execution.weight_pairs import fold_weight_pairs
from trtkit.pipeline.prepare import prepare
from trtkit.spec.build import BuildSpec

FEED = {"input": models.normal(2, 3, 16, 16)}


def test_any_tensor_is_an_output_and_the_model_is_unchanged(load):
    model = load(models.cnn())
    before = ir.to_proto(model)
    got = OnnxRunner(model, ["relu0", "input", "stem", "logits"]).run(FEED)
    assert list(got) == ["relu0", "input", "stem", "logits"]
    np.testing.assert_array_equal(got["relu0"], np.maximum(got["stem"], 0))
    np.testing.assert_array_equal(OnnxRunner(model, ["input"]).run(FEED)["input"], FEED["input"])
    assert models.error(got["logits"], models.run(models.cnn(), FEED)["logits"]) < 1e-5
    assert ir.to_proto(model) == before
    with pytest.raises(InputError, match="Did you mean logits"):
        OnnxRunner(model, ["logit"])


def test_qdq_is_computed_in_float_as_written(load):
    w, b, x = models.weight(32, 32).astype(np.float32), models.normal(32) / 1000, models.normal(4, 32)
    proto = models.model(
        """(float[4, 32] x) => (float[4, 32] y) {
            q0 = QuantizeLinear (x, coarse, zero)  d0 = DequantizeLinear (q0, coarse, zero)
            q1 = QuantizeLinear (d0, fine, zero)  d1 = DequantizeLinear (q1, fine, zero)
            qw = QuantizeLinear (w, fine, zero)  dw = DequantizeLinear (qw, fine, zero)
            y = Gemm (d1, dw, b)
        }""",
        w=w,
        b=b,
        coarse=0.5,
        fine=0.03,
        zero=np.int8(0),
    )

    def rounded(array, scale):
        return np.clip(np.round(array / np.float32(scale)), -128, 127) * np.float32(scale)

    want = rounded(rounded(x, 0.5), 0.03) @ rounded(w, 0.03) + b
    np.testing.assert_allclose(OnnxRunner(load(proto)).run({"x": x})["y"], want, atol=1e-5)


def test_a_plugin_cannot_run_but_what_precedes_it_can(load):
    model = load(models.model("(float[2] x) => (float[2] y) { a = Neg (x)  y = My_TRT (a) }"))
    with pytest.raises(CannotRun, match="My_TRT"):
        OnnxRunner(model)
    assert OnnxRunner(model, ["a"]).run({"x": np.ones(2, np.float32)})["a"].tolist() == [-1, -1]


def test_bad_data_is_one_short_error(load, capfd):
    session = OnnxRunner(load(models.model("(float[N] x, float[M] z) => (float[N] y) { y = Add (x, z) }")))
    with pytest.raises(InputError, match="'z'"):
        session.run({"x": models.normal(2)})
    with pytest.raises(TrtkitError, match=r"y_node.*broadcast") as failure:
        session.run({"x": models.normal(2), "z": models.normal(3)})
    assert "\n" not in str(failure.value) and "onnxruntime::" not in str(failure.value)
    assert capfd.readouterr().err == ""


def test_an_ir_version_from_the_future_runs(load):
    proto = models.cnn()
    proto.ir_version = 99
    assert OnnxRunner(load(proto)).run(FEED)["logits"].shape == (2, 10)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_typed_models_run(load, dtype):
    name, w, x = np.dtype(dtype).name, models.weight(32, 32).astype(dtype), models.normal(4, 32).astype(dtype)
    model = load(models.model(f"({name}[4, 32] x) => ({name}[4, 32] y) {{ y = MatMul (x, w) }}", w=w))
    got = OnnxRunner(model).run({"x": x})["y"]
    assert got.dtype == dtype
    assert models.error(got, np.float32(x) @ np.float32(w)) < 0.01


def test_big_weights_inside_a_subgraph(load):
    values = ", ".join(map(str, range(400)))
    proto = models.model(
        f"""(float[400] x, bool c) => (float[400] y) {{ y = If (c) <
            then_branch = g1 () => (float[400] a) {{
                k = Constant <value = float[400] {{{values}}}> () a = Add (x, k) }},
            else_branch = g2 () => (float[400] b) {{ b = Neg (x) }}> }}"""
    )
    got = OnnxRunner(load(proto)).run({"x": np.zeros(400, np.float32), "c": np.array(True)})["y"]
    assert got.tolist() == list(range(400))


@pytest.mark.parametrize("kind", [np.int8, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize(("axis", "zero"), [(0, 0), (1, 0), (-1, 0), (1, 3)])
def test_pairs_on_weights_are_computed_beforehand_as_onnxruntime_would(load, kind, axis, zero):
    zero = zero if kind is np.int8 else 0
    w = (np.random.default_rng(0).integers(-1200, 1200, (32, 32)) / 8).astype(np.float32)  # with ties, and too large
    scales = np.tile(np.float32([0.25, 0.3, 1, 1.7]), 8)
    proto = models.model(
        f"""(float[32, 32] x) => (float[32, 32] y) {{
            q = QuantizeLinear <axis = {axis}> (w, scales, zeros)
            d = DequantizeLinear <axis = {axis}> (q, scales, zeros)  y = Add (x, d)
        }}""",
        19,
        w=w,
        scales=scales,
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full(32, zero, kind), "zeros"))
    model, feed = load(proto), {"x": np.zeros((32, 32), np.float32)}
    np.testing.assert_array_equal(OnnxRunner(model).run(feed)["y"], models.run(proto, feed, optimize=False)["y"])
    fold_weight_pairs(model)
    assert len(model.graph) == (3 if zero else 1)


@pytest.mark.parametrize(("before", "inside"), [("My_TRT (a)", "Relu (p)"), ("Abs (a)", "My_TRT (p)")])
def test_a_simulation_stops_before_a_plugin_that_a_branch_reads_or_holds(tmp_path, before, inside):
    text = f"""(float[2] x, bool c) => (float[2] y) {{
        a = Neg (x)  p = {before}
        y = If (c) <then_branch = t () => (float[2] u) {{ u = {inside} }}, else_branch = e () => (float[2] v)
        {{ v = Neg (p) }}>
    }}"""
    workload = prepare(BuildSpec(models.save(models.model(text), tmp_path / "m.onnx"), tmp_path / "m.trt"))
    assert workload.checked == ["a" if "My" in before else "p"]
    assert workload.runner(workload.model, workload.checked).run({"x": models.normal(2), "c": np.array(True)})


def test_the_zeros_of_a_pad_count_in_the_max_pool_after_it(load):
    text = """(float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {
        low = Sub (x, far)  wide = Pad (low, sides)  y = MaxPool <kernel_shape = [2, 2]> (wide)
    }"""
    runner = OnnxRunner(load(models.model(text, far=9.0, sides=[0, 0, 0, 0, 0, 0, 1, 1])))
    assert runner.run({"x": np.ones((1, 1, 2, 2), np.float32)})["y"].ravel().tolist() == [-8, 0, 0, 0]
