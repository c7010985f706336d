"""The optimizer's forms on a real engine."""

import numpy as np
import pytest

import trtkit
from tests.search.test_methods import mobile
from tests.support import encoders, models
from tests.support.rewriting import BATCHES, CLASSIFIER, CONVNEXT, WEIGHTS, attention, detector

pytestmark = pytest.mark.gpu

TOKENS = encoders.tokens(16, length=64)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_small_bert_in_int8_has_the_error_of_its_simulation(tmp_path, optimize):
    """Unoptimized, its norms and its mask need FP32."""
    source = models.save(encoders.bert(blocks=2, width=128, head=64, length=64, batch=8), tmp_path / "bert.onnx")
    precision = trtkit.Precision(int8=True, fp16=True, method="max")
    given = {"precision": precision, "data": [TOKENS], "options": trtkit.BuilderOptions(optimize=optimize)}
    record = trtkit.build(source, **given, check=trtkit.Check(gate=False), save_onnx=tmp_path / "built.onnx").record
    assert bool(record.fp32_nodes) != optimize and record.latency.median_ms > 0
    feed = {name: array[:8] for name, array in TOKENS.items()}
    with trtkit.Engine(tmp_path / "bert.trt") as engine:
        got = engine.infer(feed)["state1"]
    exact, simulated = (models.run(path, feed)["state1"] for path in (source, tmp_path / "built.onnx"))
    assert models.error(got, exact) == pytest.approx(models.error(simulated, exact), rel=0.25)


def test_a_layer_norm_whose_input_overflows_fp16_is_pinned(tmp_path):
    text = """(float[4, 16, 64] x) => (float[4, 16, 64] y) {
        large = Mul (x, gain)  normed = LayerNormalization (large, ones, zeros)  y = MatMul (normed, w)
    }"""
    proto = models.model(text, gain=1e5, ones=np.ones(64), zeros=np.zeros(64), w=models.weight(64, 64))
    source, feed = models.save(proto, tmp_path / "model.onnx"), {"x": models.normal(4, 16, 64)}
    record = trtkit.build(source, precision=trtkit.Precision(fp16=True), data=[feed]).record
    assert "normed_node" in record.fp32_nodes and record.accuracy.ran_on == "engine" and record.accuracy.error < 0.01


@pytest.mark.parametrize("precision", [{"fp16": True}, {"int8": True}])
def test_an_engine_with_fp16_ends(tmp_path, precision):
    source, pictures = models.save(models.cnn(batch=4), tmp_path / "model.onnx"), models.normal(4, 3, 16, 16)
    precision = trtkit.Precision(io_type="fp16", **precision)
    options = trtkit.BuilderOptions(optimization_level=0)
    with trtkit.load_or_build(source, precision=precision, data=pictures, options=options) as engine:
        assert engine.inputs[0].dtype == engine.outputs[0].dtype == "float16"
        got = engine.infer({"input": pictures.astype(np.float16)})["logits"]
    assert models.error(got, models.run(source, {"input": pictures})["logits"]) < 0.03


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("text", "shape"), [(CONVNEXT, (32, 8, 8)), (CLASSIFIER, (8, 32))], ids=["map", "tokens"])
def test_the_late_passes_keep_an_engines_answers(tmp_path, text, shape, int8):
    source, data = models.save(models.model(text, **WEIGHTS), tmp_path / "model.onnx"), models.normal(16, *shape)
    precision, options = trtkit.Precision(int8=int8, fp16=True), trtkit.BuilderOptions(optimization_level=0)
    record = trtkit.build(source, precision=precision, data=[data], shapes={"x": (4, *shape)}, options=options).record
    assert record.rewrites and record.accuracy.ran_on == "engine" and record.accuracy.error < (0.1 if int8 else 0.01)


@pytest.mark.parametrize(("fill", "guard"), [(-1e30, "Identity (p)"), (-np.inf, "Where (nan, zero, p)")])
def test_a_row_that_a_mask_hides_altogether_keeps_its_answer(tmp_path, fill, guard):
    text = f"""(float[2, 2, 16, 32] x, int64[2, 1, 1, 16] mask) => (float[2, 16, 64] y) {{
        k = Transpose <perm = [0, 1, 3, 2]> (x)  s = MatMul (x, k)  scaled = Mul (s, scale)  seen = Cast <to = 9> (mask)
        bias = Where (seen, zero, fill)  masked = Add (scaled, bias)  p = Softmax (masked)  nan = IsNaN (p)
        safe = {guard}  context = MatMul (safe, x)  turned = Transpose <perm = [0, 2, 1, 3]> (context)
        merged = Reshape (turned, rows)  projected = MatMul (merged, w)  y = Add (projected, shift)
    }}"""
    weights = {"w": models.weight(64, 64), "shift": models.weight(64), "rows": [0, 0, 64]}
    source = models.save(models.model(text, zero=0.0, scale=0.125, fill=fill, **weights), tmp_path / "model.onnx")
    feed = {"x": models.normal(2, 2, 16, 32), "mask": (np.arange(32) < 9).reshape(2, 1, 1, 16).astype(np.int64)}
    record = trtkit.build(source, precision=trtkit.Precision(fp16=True), data=[feed]).record
    assert record.rewrites["attention masks"] == 1 and not record.fp32_nodes
    with trtkit.Engine(tmp_path / "model.trt") as engine:
        assert models.error(engine.infer(feed)["y"][1], models.run(source, feed)["y"][1]) < 0.01


@pytest.mark.parametrize("causal", [False, True])
def test_short_texts_in_a_long_batch_need_no_fp32(tmp_path, causal):
    """Whole tiles of keys are hidden here, on either side. In the causal model, so are whole rows."""
    model = encoders.bert(width=128, head=64, length=256, batch=8, causal=causal)
    texts = encoders.tokens(16, length=256)
    texts["attention_mask"][:] = np.arange(256) < 10
    texts["attention_mask"][::2] = np.arange(256) > 245
    source = models.save(model, tmp_path / "bert.onnx")
    record = trtkit.build(source, precision=trtkit.Precision(fp16=True), data=[texts]).record
    assert not record.fp32_nodes and record.accuracy.ran_on == "engine"


@pytest.mark.parametrize("given", [{}, {"int8": True}, {"int8": True, "keep_float": ["p_node"]}])
def test_attention_is_right_at_every_batch_of_a_range(tmp_path, given):
    source, data = models.save(attention(), tmp_path / "a.onnx"), models.normal(24, 17, 128)
    precision = trtkit.Precision(fp16=True, **given)
    with trtkit.load_or_build(source, precision=precision, data=data, shapes={"x": BATCHES}) as engine:
        for feed in ({"x": data[:count]} for count in range(1, 9)):
            assert models.error(engine.infer(feed)["y"], models.run(source, feed)["y"]) < 0.05


def test_a_detectors_rewrites_keep_its_choices_where_scores_are_equal(tmp_path):
    source, options = models.save(detector(), tmp_path / "d.onnx"), trtkit.BuilderOptions(optimization_level=1)
    feed = {"x": models.normal(2, 8, 10, 10) - 1, "scores": np.floor(4 * models.normal(2, 8000))}
    with trtkit.load_or_build(source, shapes={name: each.shape for name, each in feed.items()}, options=options) as e:
        got, want = e.infer(feed), models.run(source, feed, optimize=False)
    assert np.array_equal(got["best"], want["best"]) and np.array_equal(got["places"], want["places"])
    assert models.error(got["y"], want["y"]) < 0.005


@pytest.mark.parametrize("length", [1000, 8000])
def test_a_top_k_of_values_beyond_fp16_is_pinned(tmp_path, length):
    text = f"(float[2, {length}] x) => (float[2, 9] best, int64[2, 9] places) {{ best, places = TopK (x, nine) }}"
    source, feed = models.save(models.model(text, nine=[9]), tmp_path / "t.onnx"), {"x": 1e6 * models.normal(2, length)}
    with trtkit.load_or_build(source, precision=trtkit.Precision(fp16=True), data=[feed]) as engine:
        assert np.array_equal(engine.infer(feed)["best"], models.run(source, feed)["best"])


def test_an_equalized_depthwise_block_builds(tmp_path):
    source, options = models.save(mobile(), tmp_path / "m.onnx"), trtkit.BuilderOptions(optimization_level=0)
    given = {"precision": trtkit.Precision(int8=True), "data": models.normal(48, 16, 8, 8), "options": options}
    record = trtkit.build(source, **given).record
    assert "channel rescaling" in record.int8.repairs and record.accuracy.ran_on == "engine"
