import tracemalloc

import numpy as np
import pytest

import trtkit
from tests.evaluation import prepared
from tests.support import models
from tests.support.models import normal, weight
from tests.support.quantizing import correlated, error_on, perceptron, quantize, uneven_depthwise
from trtkit.calibrators.moments import measure_moments
from trtkit.quantization.formats import INT4, INT8
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.search import ranges
from trtkit.search.gptq import FeedbackRounder

UNMENDED = {"gate": False}


def one_convolution(batch="N", size=32):
    shape = f"float[{batch}, 8, {size}, {size}]"
    return models.model(f"({shape} x) => ({shape} y) {{ y = Conv (x, w) }}", w=weight(8, 8, 1, 1))


def test_the_default_keeps_rare_peaks(tmp_path):
    data = normal(40, 8, 32, 32)
    peaks = np.random.default_rng(0).random(data.shape) < 1e-4
    data[peaks] = 50
    got = quantize(tmp_path, one_convolution(), data)
    ours, theirs = (models.run(model, {"x": data})["y"] for model in (got.model, got.source))
    there = np.broadcast_to(peaks.any(1, keepdims=True), ours.shape)
    assert models.error(ours[there], theirs[there]) < 0.05


@pytest.mark.parametrize("index", [0, 100, 399])
def test_the_default_keeps_a_peak_that_the_samples_it_tries_lack(tmp_path, index):
    data = normal(400, 8, 2, 2)
    data[index, 0, 0, 0] = 50
    assert quantize(tmp_path, one_convolution(size=2), data, validation=data[:8]).ranges["x"] > 40


def test_a_collapse_of_entropy_is_noticed_and_a_safer_range_taken(tmp_path):
    # Most values sit on a few spikes, as behind a ReLU on a flat background, and the thin tail carries the signal.
    generator = np.random.default_rng(0)
    data = generator.choice([0.11, 0.52, 0.9], (40, 8, 32, 32)).astype(np.float32)
    tail = generator.random(data.shape) < 0.01
    data[tail] = generator.uniform(0, 58, tail.sum())
    entropy = quantize(tmp_path, one_convolution(), data, UNMENDED, method="entropy")
    assert entropy.ranges["x"] < 58 / 6 and entropy.result.accuracy.collapsed
    auto = quantize(tmp_path, one_convolution(), data)
    assert auto.ranges["x"] > 50 and auto.result.accuracy.error < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_auto_is_no_worse_than_any_plain_method_on_unseen_samples(tmp_path, seed):
    data, unseen = (normal(48, 3, 16, 16, seed=2 * seed + offset) ** 3 for offset in (0, 1))
    auto, *plain = (
        error_on(quantize(tmp_path, models.cnn(), data, UNMENDED, method=method), {"input": unseen})
        for method in ("auto", "entropy", "mse", "max")
    )
    assert auto < min(plain)


def test_the_result_does_not_depend_on_the_number_of_cores(tmp_path, monkeypatch):
    written = []
    for cores in (1, 16):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, cores=cores: range(cores), raising=False)
        written.append(quantize(tmp_path, models.cnn(), normal(80, 3, 16, 16) ** 3).model)
    assert written[0] == written[1]


def test_rescaling_repairs_uneven_channels_without_a_new_node(tmp_path):
    data = normal(48, 16, 8, 8)
    plain, auto = (quantize(tmp_path, uneven_depthwise(), data, UNMENDED, method=method) for method in ("mse", "auto"))
    unseen = {"x": normal(8, 16, 8, 8, seed=1)}
    assert error_on(auto, unseen) < 0.05 < 0.5 < error_on(plain, unseen)
    assert "channel rescaling" in auto.result.int8.repairs
    assert [node.op_type for node in auto.model.graph.node] == [node.op_type for node in plain.model.graph.node]


@pytest.mark.parametrize(("given", "measured"), [(16, 12), (80, 40), (200, 64)])
def test_a_cheap_model_has_its_channels_measured_on_the_samples_that_no_trial_takes(
    tmp_path, monkeypatch, given, measured
):
    counts = []

    def counting(workload, layers, data, *rest):
        counts.append(len(data))
        return measure_moments(workload, layers, data, *rest)

    monkeypatch.setattr("trtkit.search.calibration.measure_moments", counting)
    quantize(tmp_path, one_convolution(size=2), normal(given, 8, 2, 2))
    assert counts == [measured]


@pytest.mark.parametrize(("at_first", "kept"), [(1.05, True), (2, False)])
def test_rescaling_that_loses_narrowly_is_tried_again_with_the_repairs(tmp_path, monkeypatch, at_first, kept):
    def loss(_, recipe):
        unrepaired, repaired = (at_first, 0.3) if recipe.smoothing else (1, 0.4)
        return repaired if recipe.weights else unrepaired

    monkeypatch.setattr(ranges, "_trial", lambda _, recipe: lambda part: loss(part, recipe))
    data = correlated(16) * np.logspace(-1, 1, 128, dtype=np.float32)
    result = quantize(tmp_path, perceptron(), data, UNMENDED, format="int4").result
    assert ("channel rescaling" in result.int4.repairs) == kept


@pytest.mark.parametrize(("ideal", "full_trials"), [(0.75, 1), (1, 0)])
def test_a_recipe_gets_all_the_samples_only_if_it_does_not_lose_on_a_third(monkeypatch, ideal, full_trials):
    simulator, sizes = prepared.evaluator({"x": normal(1, 4)}, [{"y": normal(1, 4)}] * 6), []

    def loss(part, recipe):
        sizes.append(part.reference.count)
        return 1 + abs(recipe.ranges["x"] - ideal)

    monkeypatch.setattr(ranges, "_trial", lambda _, recipe: lambda part: loss(part, recipe))
    best = ranges._Best(simulator, Recipe(Plan(), ranges={"x": 1.0}), lambda _: None)
    best.offer(Recipe(Plan(), ranges={"x": 0.75}))
    assert sizes == [2, 6, 2, 6][: 3 + full_trials] and best.recipe.ranges["x"] == ideal


def test_rescaling_among_mostly_dead_channels_stays_within_fp16(tmp_path):
    text = "(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) { a = Conv (x, w0)  r = Relu (a)  y = Conv (r, w1) }"
    alive, gains = np.arange(16)[:, None, None] >= 10, np.logspace(-2, 2, 16)[:, None, None]
    w0, w1 = weight(16, 16, 1, 1) * np.where(alive, gains, 1e-9)[:, None], weight(16, 16, 1, 1, seed=1)
    proto = models.model(text, w0=w0, w1=w1 / np.where(alive, gains, 1e3))
    result = quantize(tmp_path, proto, normal(48, 16, 8, 8), fp16=True).result
    assert "channel rescaling" in result.int8.repairs and result.accuracy.error < 0.03


def test_a_node_may_have_the_name_that_rescaling_would_give(tmp_path):
    proto = uneven_depthwise()
    proto.graph.node[0].name = "spread/rescaled"
    assert "spread" in quantize(tmp_path, proto, normal(48, 16, 8, 8), UNMENDED).ranges


def test_rounding_with_feedback_beats_the_nearest_on_correlated_inputs():
    inputs = normal(2000, 8) @ normal(8, 64) + normal(2000, 64, seed=1) / 10
    matrix = 40 * normal(1, 32, 64).clip(-3, 3)
    codes = FeedbackRounder(np.cov(inputs.T)[None, None], 64, INT8).round(matrix)
    ours, nearest = (np.linalg.norm((matrix - rounded)[0] @ inputs.T) for rounded in (codes, np.rint(matrix)))
    assert codes.dtype == np.int8 and ours < 0.6 * nearest


def test_a_loud_column_does_not_damp_the_feedback_between_the_others_in_int4():
    inputs = normal(4000, 4) @ normal(4, 256, seed=1) + 0.1 * normal(4000, 256, seed=2)
    inputs[:, 0] = 400 * normal(4000, seed=3)
    exact = 2 * normal(1, 32, 256, seed=4).clip(-3, 3)
    rounded = FeedbackRounder(np.cov(inputs.T)[None, None], 256, INT4).round(exact)
    ours, nearest = (np.linalg.norm(inputs[:, 1:] @ (each - exact)[0, :, 1:].T) for each in (rounded, np.rint(exact)))
    assert ours < 0.6 * nearest


def test_bias_correction_removes_the_mean_error_of_rounded_weights(tmp_path):
    weights = weight(8, 32, 1, 1)
    weights[:, 0] = 20  # on a channel that is always zero, so that it only coarsens the grid
    text = "(float[N, 32, 8, 8] x) => (float[N, 8, 8, 8] y) { y = Conv (x, w) }"
    data = 3 + normal(48, 32, 8, 8) / 10
    data[:, 0] = 0
    plain, auto = (quantize(tmp_path, models.model(text, w=weights), data, method=each) for each in ("max", "auto"))
    assert "bias correction" in auto.result.int8.repairs
    assert error_on(auto, {"x": data}) < error_on(plain, {"x": data}) / 5


def test_the_last_sample_of_a_short_batch_counts(tmp_path):
    data = normal(10, 8, 4, 4)
    data[9, 0, 0, 0] = 77
    got = quantize(tmp_path, one_convolution(batch=4, size=4), data, validation=data, method="max")
    assert got.ranges["x"] == pytest.approx(77)
    assert got.result.int8.samples == got.result.accuracy.samples == 10


def test_samples_of_several_lengths_all_count(cli, tmp_path):
    proto = models.model("(float[N, L, 16] x) => (float[N, L, 16] y) { y = MatMul (x, w) }", w=weight(16, 16))
    (tmp_path / "data").mkdir()
    for length in (3, 7, 20):
        np.save(tmp_path / "data" / f"{length}.npy", np.full((1, length, 16), 100 / length, np.float32))
    cache = tmp_path / "ranges.cache"
    options = "--data", tmp_path / "data", "--shape", "x:1x7x16", "--method", "max", "--calib-cache", cache
    done = cli.ok("quantize", models.save(proto, tmp_path / "m.onnx"), "-o", tmp_path / "q.onnx", "--no-gate", *options)
    assert "from 3 samples" in done.out
    assert cli("inspect", cache).out.count("33.3") == 1


@pytest.mark.parametrize("method", ["auto", "max"])
def test_a_nan_in_an_activation_names_the_sample_and_the_tensor(tmp_path, method):
    text = "(float[N, 8, 4, 4] x) => (float[N, 8, 4, 4] y) { root = Sqrt (x)  y = Conv (root, w) }"
    data = np.abs(normal(10, 8, 4, 4))
    data[6, 0, 0, 0] = -1
    with pytest.raises(trtkit.InputError, match=r"NaN or infinity in 'root' for .*\b6\b"):
        quantize(tmp_path, models.model(text, w=weight(8, 8, 1, 1)), data, method=method)
    assert not (tmp_path / "int8.onnx").exists()


def test_memory_does_not_grow_with_the_samples(tmp_path):
    def peak(count):
        tracemalloc.start()
        quantize(tmp_path, one_convolution(), (normal(1, 8, 32, 32, seed=seed) for seed in range(count)), method="max")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(1000) - peak(100) < 900 * 8 * 32 * 32 * 4 / 10


def test_the_gpu_cannot_be_forced_where_there_is_none(tmp_path, no_gpu):
    with pytest.raises(trtkit.UnsupportedError, match="--calibrate-on gpu"):
        quantize(tmp_path, one_convolution(), normal(4, 8, 32, 32), calibrate_on="gpu")


def test_what_the_padding_holds_changes_no_correction(tmp_path):
    text = "(float[N, 32, 16] x, int64[N, 32] mask) => (float[N, 32, 16] y) { a = MatMul (x, w)  y = Add (a, b) }"
    proto, x = models.model(text, w=weight(16, 16), b=weight(16)), normal(48, 32, 16) + 1
    mask, check = np.tile(np.arange(32) < 4, (48, 1)).astype(np.int64), {"gate": False, "mask": "mask"}
    first, second = (
        quantize(tmp_path, proto, {"x": np.where(mask[..., None], x, x * sign), "mask": mask}, check)
        for sign in (1, -1)
    )
    assert first.model.graph == second.model.graph and "bias correction" in first.result.int8.repairs


@pytest.mark.parametrize(("classes", "has_nodes"), [(2, True), (64, False)])
def test_nodes_after_an_activation_are_dropped_only_on_enough_evidence(tmp_path, classes, has_nodes):
    proto = models.model(
        f"""(float[N, 8, 32] x) => (float[N, {classes}] y) {{
            a = MatMul (x, w0)  s = Sigmoid (a)  silu = Mul (a, s)  b = MatMul (silu, w1)  c = Add (b, bias)
            y = ReduceMean <axes = [1], keepdims = 0> (c)
        }}""",
        w0=weight(32, 64) * np.logspace(0, 1, 64),
        w1=weight(64, classes) / np.logspace(0, 1, 64)[:, None],
        bias=weight(classes),
    )
    assert ("silu/rescaled" in quantize(tmp_path, proto, normal(24, 8, 32)).ranges) == has_nodes
