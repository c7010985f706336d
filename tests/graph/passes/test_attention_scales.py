import pytest

from tests.support import models
from tests.support.models import normal
from tests.support.rewriting import rewritten
from trtkit.graph.passes.attention_scales import move_attention_scales

FEED = {"q": normal(2, 5, 8), "k": normal(2, 8, 5), "v": normal(2, 5, 8, seed=1)}


def attention(scaling, kept=()):
    text = f"""(float[N, 5, 8] q, float[N, 8, 5] k, float[N, 5, 8] v) => (float[N, 5, 8] y) {{
        {scaling}  weights = Softmax (scores)  y = MatMul (weights, v)
    }}"""
    return rewritten(move_attention_scales, models.model(text, factor=[0.6], root=3.0), FEED, kept=kept)


@pytest.mark.parametrize(
    "scaling",
    ["a = Mul (q, factor)  b = Mul (factor, k)  scores = MatMul (a, b)", "a = Div (q, root)  scores = MatMul (a, k)"],
)
def test_the_factors_follow_the_product_which_keeps_its_name(scaling):
    product, scaled, *_ = attention(scaling).model.graph.node
    assert (product.name, list(product.input)) == ("scores_node", ["q", "k"])
    assert (scaled.op_type, scaled.output[0]) == ("Mul", "scores")


def test_a_number_over_the_queries_is_no_factor():
    assert attention("a = Div (root, q)  scores = MatMul (a, k)").count == 0


def test_a_named_tensor_survives():
    assert attention("a = Div (q, root)  scores = MatMul (a, k)", kept=["a"]).count == 0
