"""No gate passes without having compared."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import trtkit
from tests.support import models
from tests.support.models import normal, weight
from tests.support.quantizing import quantize
from trtkit.evaluation import corners
from trtkit.pipeline.storage.cache import read_cache, write_cache

REASON = "the gate compares nothing that depends on it"
DATA = normal(90, 32)
FP16, BOTH = trtkit.Precision(fp16=True), trtkit.Precision(int8=True, fp16=True, method="max")
W = {"w0": weight(32, 32), "w1": weight(32, 32, seed=1), "w2": weight(32, 32, seed=2)}


def reduce(folder, proto, precision=FP16, data=None, shapes=(), **check):
    path, check = models.save(proto, folder / "m.onnx"), trtkit.Check(**check)
    return trtkit.quantize(path, folder / "q.onnx", precision=precision, data=data, shapes=shapes, check=check)


def exactly(result, feed):
    """onnxruntime would keep FP32 between FP16 nodes."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load(result.model)).run(None, feed)[0]


def two_heads(second, width=10):
    """The second head's scores are nearly equal, so INT8 picks another class."""
    return models.model(
        f"""(float[N, 32] x) => (float[N, 10] logits, float[N, {width}] {second}) {{
            hidden = MatMul (x, w0)  logits = MatMul (hidden, w1)  {second} = MatMul (hidden, w2)
        }}""",
        w0=W["w0"],
        w1=weight(32, 10),
        w2=weight(32, 1) + 0.003 * weight(32, width),
    )


@pytest.mark.parametrize(("second", "width"), [("colour_logits", 10), ("out1", 10), ("out1", 16)])
def test_agreement_holds_every_head(tmp_path, second, width):
    got = quantize(tmp_path, two_heads(second, width), DATA, {"min_agreement": 0.85}, method="max")
    ours, theirs = (models.run(each, {"x": normal(999, 32, seed=1)}) for each in (got.model, got.source))
    assert all((ours[name].argmax(1) == theirs[name].argmax(1)).mean() > 0.85 for name in theirs)
    assert got.result.accuracy.agreement == min(output.agreement for output in got.result.accuracy.outputs)


def test_an_output_with_no_agreement_is_held_by_its_error(tmp_path):
    proto = models.model(
        """(float[N, 32] x) => (float[N, 10] logits, float[N, 4] offsets) {
            logits = MatMul (x, w0)  scaled = Mul (x, gains)  offsets = MatMul (scaled, w1)
        }""",
        w0=weight(32, 10),
        gains=np.logspace(-3, 3, 32),
        w1=weight(32, 4) / np.logspace(-3, 3, 32)[:, None],
    )
    result = quantize(tmp_path, proto, DATA, {"min_agreement": 0.8}, method="max").result
    assert list(result.int8.float_nodes) == ["offsets_node"]
    assert result.accuracy.tasks[1].deviations[0].value < 0.05


@pytest.mark.parametrize("bounds", [(-1, 1), (-0.01, 1), (0, 0)], ids=["all NaN", "some NaN", "minus infinity"])
def test_a_reference_that_is_not_finite_passes_no_gate(tmp_path, caplog, bounds):
    proto = models.model("(float[N, 32] x) => (float[N, 32] y) { l = Log (x)  y = MatMul (l, w) }", w=abs(W["w0"]))
    noise = trtkit.RandomData(ranges={"x": bounds})
    with pytest.raises(trtkit.GateError, match="NaN"):
        reduce(tmp_path, proto, data=noise, max_error=0.1)
    assert not (tmp_path / "q.onnx").exists()
    assert reduce(tmp_path, proto, data=noise).precision == ("FP16" if bounds[0] == -0.01 else "FP32")
    assert "The check means little" in caplog.text
    assert reduce(tmp_path, proto, data=trtkit.RandomData(ranges={"x": (2, 9)}), max_error=0.1).accuracy.error > 0


SILENT = {
    "a constant output": (", float[N, 32] z", "low = Sub (rare, far)  z = Relu (low)  y = Identity (usual)"),
    "an empty output": (", float[K] z", "big = Greater (x, far)  flat = Reshape (big, all)"
        " z = Compress (rare, flat)  y = Identity (usual)"),
    "a side of Where": ("", "big = Greater (x, far)  y = Where (big, rare, usual)"),
    "a branch": ("", """top = ReduceMax <keepdims = 0> (x)  big = Greater (top, far)  y = If (big) <
        then_branch = a () => (float[N, 32] t) { t = Mul (rare, rare) },
        else_branch = b () => (float[N, 32] e) { e = Neg (usual) }>"""),
}  # fmt: skip


@pytest.mark.parametrize("case", SILENT)
def test_what_nothing_compared_depends_on_stays_in_fp32(tmp_path, caplog, case):
    more, tail = SILENT[case]
    text = f"(float[N, 32] x) => (float[N, 32] y{more}) {{ usual = MatMul (x, w0)  rare = MatMul (x, w1)  {tail} }}"
    proto = models.model(text, w0=W["w0"], w1=W["w1"], far=np.float32(50), all=[-1])
    result = reduce(tmp_path, proto, BOTH, DATA, max_error=0.1)
    assert result.int8.float_nodes == {"rare_node": REASON} and result.fp32_nodes["rare_node"] == REASON
    assert (
        "usual_node" not in result.fp32_nodes and "nothing that the gate compares depends on rare_node" in caplog.text
    )
    assert not reduce(tmp_path, proto, BOTH, DATA).int8.float_nodes
    used = reduce(tmp_path, proto, BOTH, np.where(np.abs(DATA) > 2, 99, DATA), max_error=9)
    assert REASON not in (*used.int8.float_nodes.values(), *used.fp32_nodes.values())


def test_a_gate_on_a_model_that_answers_nothing(tmp_path):
    text = "(float[N, 32] x) => (float[N, 32] y) { a = MatMul (x, w0)  low = Sub (a, far)  y = Relu (low) }"
    with pytest.raises(trtkit.GateError, match="nothing to compare"):
        quantize(tmp_path, models.model(text, w0=W["w0"], far=np.float32(50)), DATA, {"max_error": 0.1})


def test_arithmetic_past_a_final_choice_stays_in_fp32_under_a_gate(tmp_path):
    text = """(float[N, 32] x) => (float[N, 3] y) {
        scores = MatMul (x, w0)  best, order = TopK (scores, k)  y = Exp (best)
    }"""
    result = reduce(tmp_path, models.model(text, w0=W["w0"], k=[3]), data=DATA, max_error=0.1)
    assert result.fp32_nodes["y_node"] == REASON and "scores_node" not in result.fp32_nodes


def summing(axis):
    text = """(float[N, T, 32] x) => (float[N, 32] y) {
        a = MatMul (x, w0)  r = Relu (a)  total = ReduceSum <keepdims = 0> (r, axes)  y = MatMul (total, w1)
    }"""
    return models.model(text, w0=W["w0"] * 200, w1=W["w1"] / 100, axes=[axis])


@pytest.mark.parametrize(
    ("axis", "shapes", "largest"),
    [
        (1, ["x:1x1x32..1x64x32..1x4096x32"], (1, 4096, 32)),
        (1, ["x:1x8x32", "x:1x4096x32"], (1, 4096, 32)),
        (0, ["x:1x2x32..8x2x32..4096x2x32"], (4096, 2, 32)),
    ],
)
def test_half_precision_is_planned_for_the_largest_shape(tmp_path, axis, shapes, largest):
    result, feed = reduce(tmp_path, summing(axis), shapes=shapes), {"x": normal(*largest) / 2}
    assert models.error(exactly(result, feed), models.run(tmp_path / "m.onnx", feed)["y"]) < 0.01


def test_int8_that_clips_at_the_largest_shape_returns_to_float(tmp_path):
    shapes, check = "x:1x16x32..1x16x32..1x512x32", {"max_error": 0.05, "min_int8_share": 0.1}
    precision = trtkit.Precision(int8=True, method="max", layer_precision={"y_node": "int8"})
    result = reduce(tmp_path, summing(1), precision, normal(30, 16, 32), shapes, **check)
    assert list(result.int8.float_nodes) == ["y_node"] and result.accuracy.shapes == ("x:1x512x32",)
    ungated = reduce(tmp_path, summing(1), precision, normal(30, 16, 32), shapes, gate=False)
    assert ungated.accuracy.collapsed_at == "x:1x512x32"


def test_a_close_call_at_the_smallest_shape_is_no_collapse(tmp_path):
    text = """(float[N, L, 32] x) => (float[N, 2] logits) {
        a = MatMul (x, w0)  mean = ReduceMean <keepdims = 0, axes = [1]> (a)
        b = MatMul (mean, w1)  logits = Sub (b, tie)
    }"""
    data, head = normal(60, 4, 32), W["w1"][:, :2].copy()
    proto = models.model(text, w0=W["w0"], w1=head, tie=data[0, 0] @ W["w0"] @ head + np.float32(1e-4))
    data[:, 0] = data[0, 0]  # all that the smallest shape keeps of a sample
    result = reduce(tmp_path, proto, trtkit.Precision(int8=True), data, "x:1x1x32..1x4x32..1x4x32")
    assert result.accuracy.shapes == ("x:1x1x32",) and "a_node" not in result.int8.float_nodes


def test_a_shape_that_is_too_large_to_simulate_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(corners, "CPU_BYTES", 1 << 20)
    reduce(tmp_path, summing(1), shapes="x:1x1x32..1x64x32..1x4096x32")
    assert "x:1x4096x32 is too large to simulate" in caplog.text


@pytest.mark.parametrize("cache", ["as written", "without peaks", "bare"])
def test_a_cache_from_int8_alone_serves_half_precision(tmp_path, caplog, cache):
    text = "(float[N, 32] x) => (float[N, 32] y) { a = MatMul (x, w0)  y = Mul (a, a) }"
    proto, path, data = models.model(text, w0=W["w0"]), tmp_path / "m.cache", DATA * 200
    quantize(tmp_path, proto, data, calib_cache=path)
    if cache == "bare":
        (tmp_path / "m.cache.trtkit").unlink()
    elif cache == "without peaks":
        old = read_cache(path)
        write_cache(path, path.read_text(), old.provenance, old.recipe, {}, old.samples)
    result = reduce(tmp_path, proto, trtkit.Precision(int8=True, fp16=True, calib_cache=path))
    assert "values reach" in result.fp32_nodes["y_node"]
    assert ("half precision is planned on random data" in caplog.text) == (cache != "as written")


@pytest.mark.parametrize("given", [{"check": trtkit.Check(max_drop=0.1)}, {"task": trtkit.TaskOptions(labels="a.csv")}])
def test_a_tasks_figure_needs_real_data(tmp_path, given):
    with pytest.raises(trtkit.InputError, match="random data"):
        trtkit.quantize(models.save(models.cnn(), tmp_path / "m.onnx"), tmp_path / "q.onnx", precision=FP16, **given)
