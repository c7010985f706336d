import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.unread_rows import skip_unread_rows

BLOCK = """
    q = MatMul (x, w0)  q4 = Reshape (q, heads)  qt = Transpose <perm = [0, 2, 1, 3]> (q4)
    k = MatMul (x, w1)  k4 = Reshape (k, heads)  kt = Transpose <perm = [0, 2, 3, 1]> (k4)
    vt = Transpose <perm = [0, 2, 1, 3]> (k4)
    scores = MatMul (qt, kt)  masked = Add (scores, mask)  p = Softmax (masked)  context = MatMul (p, vt)
    turned = Transpose <perm = [0, 2, 1, 3]> (context)  merged = Reshape (turned, joined)
    projected = MatMul (merged, w0)  sum = Add (projected, x)  hidden = LayerNormalization (sum, gain)
"""
NUMBERS = {"zero": 0, "one": 1, "last": -1, "five": 5, "both": [0, -1], "start": [0], "two": [2], "tokens": [1]}
NUMBERS |= {"back": [-2], "end": [2**63 - 1], "heads": [0, 0, 2, 4], "joined": [0, 0, 8]}


def cut(tail, shape="N, 8", tokens="L", length=6, **settings):
    text = f"(float[N, {tokens}, 8] x, float[N, 1, 1, {tokens}] mask) => (float[{shape}] y) {{ {BLOCK} {tail} }}"
    proto = models.model(text, w0=weight(8, 8), w1=weight(8, 8, seed=1), gain=weight(8), **NUMBERS)
    feed = {"x": normal(3, length, 8), "mask": normal(3, 1, 1, length)}
    got = rewritten(skip_unread_rows, proto, feed, **settings)
    products = [node.output[0] for node in got.model.graph.node if node.op_type == "MatMul"]
    got.model.graph.output.extend(type(got.model.graph.output[0])(name=name) for name in products)
    results = models.run(got.model, feed)
    got.rows = sorted(results[name].shape[-2] for name in products)
    return got


@pytest.mark.parametrize(
    ("tail", "shape", "tokens", "rows"),
    [
        ("y = Gather <axis = 1> (hidden, zero)", "N, 8", "L", 1),
        ("y = Gather <axis = 1> (hidden, last)", "N, 8", "L", 1),
        ("y = Gather <axis = -2> (hidden, five)", "N, 8", "6", 1),
        ("y = Slice (hidden, start, two, tokens)", "N, K, 8", "L", 2),
        ("y = Slice (hidden, back, end, tokens)", "N, K, 8", "6", 2),
        ("a = Gather <axis = 1> (hidden, zero)  b = Gather <axis = 1> (hidden, one)  y = Sub (a, b)", "N, 8", "L", 2),
    ],
)
def test_what_follows_the_last_attention_is_cut(tail, shape, tokens, rows):
    got = cut(tail, shape, tokens)
    assert got.count == 1 and got.rows == [rows] + [6] * 4
    assert [node.op_type for node in got.model.graph.node if "merged" in node.input] == ["Slice"]


def test_a_sequence_may_be_shorter_than_the_cut():
    assert cut("y = Slice (hidden, start, two, tokens)", "N, K, 8", length=1).count == 1


@pytest.mark.parametrize(
    ("tail", "shape"),
    [
        ("y = Gather <axis = 1> (hidden, both)", "N, 2, 8"),
        ("y = Slice (hidden, tokens, end, tokens)", "N, K, 8"),
        ("y = Gather <axis = 2> (hidden, zero)", "N, L"),
        ("a = Gather <axis = 1> (hidden, zero)  b = Gather <axis = 1> (hidden, last)  y = Sub (a, b)", "N, 8"),
        (
            "a = Gather <axis = 1> (hidden, zero)  b = ReduceMean <axes = [1], keepdims = 0> (hidden)  y = Sub (a, b)",
            "N, 8",
        ),
        ("mixed = Softmax <axis = 1> (hidden)  y = Gather <axis = 1> (mixed, zero)", "N, 8"),
    ],
)
def test_rows_that_are_read_stay(tail, shape):
    assert cut(tail, shape).count == 0


def test_a_tensor_that_the_user_names_stays_whole():
    assert cut("y = Gather <axis = 1> (hidden, zero)", kept=["projected"]).count == 0
