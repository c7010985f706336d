"""What differs between two runs without being an error: the order of a TopK's rows, and a model's own noise."""

import numpy as np
import onnx_ir as ir
import pytest

import trtkit
from tests.evaluation import prepared
from tests.support import models
from tests.support.models import normal
from tests.support.quantizing import quantize
from trtkit.execution.noise import own_noise
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.row_order import RowOrder
from trtkit.graph.inference import infer_types


def queries(outputs="float[N, 100, 12] y", tail="y = MatMul (picked, w1)", **more):
    """It picks 100 of 400 rows by scores that nearly tie, as RT-DETR picks its queries."""
    text = f"""(float[N, 400, 16] x) => ({outputs}) {{
        raw = MatMul (x, w0)  score = Add (raw, prior)
        top, places = TopK <axis = 1> (score, k)  wide = Expand (places, widths)
        picked = GatherElements <axis = 1> (x, wide)
        {tail}
    }}"""
    weights = {"w0": models.weight(16, 1), "w1": models.weight(16, 12), "prior": np.float32(-20)}
    return models.model(text, k=[100], widths=[1, 1, 16], **weights, **more)


def order_of(proto):
    model = ir.from_proto(proto)
    infer_types(model)
    return RowOrder.of(model, [value.name for value in model.graph.outputs])


def test_rows_that_only_change_places_meet_a_tight_gate(tmp_path):
    data = normal(8, 400, 16)
    got = quantize(tmp_path, queries(), data, {"max_error": 0.005}, format="fp16")
    ours, theirs = (OnnxRunner(ir.from_proto(each)).run({"x": data})["y"] for each in (got.model, queries()))
    assert np.linalg.norm(ours - theirs) > 0.2 * np.linalg.norm(theirs)
    assert got.result.accuracy.error < 0.005 and not got.result.accuracy.collapsed


def test_matching_rows_hides_no_ruined_column_or_row():
    want = normal(2, 100, 12)
    order, shuffled = order_of(queries()), want[:, np.random.default_rng(0).permutation(100)]
    assert np.array_equal(order.matched({"y": shuffled}, {"y": want})["y"], want)
    for where in (np.s_[:, :, 3], np.s_[:, 7], np.s_[:, 99]):
        got = want.copy()
        got[where] = 0
        assert np.array_equal(order.matched({"y": got}, {"y": want})["y"], got)


def test_outputs_behind_one_topk_are_matched_together():
    proto = queries("float[N, 100, 12] y, float[N, 1600] flat", "y = MatMul (picked, w1)  flat = Flatten (picked)")
    want = {"y": normal(1, 100, 12), "flat": normal(1, 1600, seed=1)}
    both = {"y": want["y"][:, ::-1], "flat": want["flat"].reshape(1, 100, 16)[:, ::-1].reshape(1, -1)}
    for got, same in ((both, True), ({**want, "y": both["y"]}, False)):
        matched = order_of(proto).matched(got, want)
        assert all(np.array_equal(matched[name], want[name]) for name in want) == same


def test_classes_as_many_as_the_rows_keep_their_order():
    tail = "mean = ReduceMean <axes = [1], keepdims = 0> (picked)  y = MatMul (mean, w2)"
    assert not order_of(queries("float[N, 100] y", tail, w2=models.weight(16, 100))).groups


def noisy(draw):
    text = f"""(float[N, 16] x) => (float[N, 16] y) {{
        mean = MatMul (x, w)  {draw}  latent = Add (mean, draw)  y = MatMul (latent, w)
    }}"""
    return models.model(text, w=models.weight(16, 16))


@pytest.mark.parametrize(
    "draw",
    [
        "draw = RandomNormalLike (mean)",
        "draw = RandomUniform <shape = [1, 16], low = -2.0> ()",
        "chance = Sigmoid (x)  sure = Round (chance)  draw = Bernoulli (sure)",
    ],
)
def test_both_sides_draw_the_same_numbers(tmp_path, draw):
    got = quantize(tmp_path, noisy(draw), normal(16, 16), {"max_error": 0.01}, format="fp16")
    assert got.result.accuracy.error < 0.01
    assert any(node.op_type.startswith(("Random", "Bernoulli")) for node in got.model.graph.node)


def test_fixed_noise_keeps_its_distribution():
    text = """(float[N, 500] x) => (float[N, 500] a, float[N, 500] b, float[N, 500] c) {
        a = RandomNormalLike <mean = 3.0, scale = 2.0> (x)  b = RandomUniformLike <high = 4.0> (x)  c = Bernoulli (x)
    }"""
    drawn = OnnxRunner(ir.from_proto(models.model(text))).run({"x": np.full((40, 500), 0.2)})
    found = [drawn["a"].mean(), drawn["a"].std(), drawn["b"].mean(), drawn["c"].mean()]
    assert found == pytest.approx([3, 2, 2, 0.2], rel=0.05)


def test_noise_that_cannot_be_shared_is_named(tmp_path):
    draw = "token = Multinomial <sample_size = 16> (mean)  draw = Cast <to = 1> (token)"
    proto = noisy(draw.replace("(mean)", "(x)"))
    path = models.save(proto, tmp_path / "m.onnx")
    assert "token_node (Multinomial)" in own_noise(ir.load(path), on_engine=False)
    shared = ir.from_proto(noisy("draw = RandomNormalLike (mean)"))
    assert own_noise(shared, on_engine=False) is None and "draw_node" in own_noise(shared, on_engine=True)
    with pytest.raises(trtkit.GateError, match="random numbers in token_node"):
        quantize(tmp_path, proto, normal(16, 16), {"max_error": 1e-6}, format="fp16")


@pytest.mark.parametrize("name", ["present.0.key", "past_key_values.3.value", "new_k_cache", "output_1"])
def test_a_kv_cache_is_a_plain_tensor(name):
    feed = {"input_ids": np.ones((1, 1), np.int64), "past": normal(1, 12, 8, 64)}
    want = {"logits": normal(1, 1, 100), name: normal(1, 12, 9, 64)}
    tasks = prepared.evaluator(feed, [want], with_tasks=True).tasks.chosen
    assert {task.outputs[0]: task.kind for task in tasks}[name] == "tensor"
