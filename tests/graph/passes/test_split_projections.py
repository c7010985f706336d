import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.split_projections import split_projections

SQUEEZES = "q = Squeeze (a, first)  k = Squeeze (b, first)  v = Squeeze (c, first)"
CUTS = {
    "Split": f"a, b, c = Split (stacked)  {SQUEEZES}",
    "Slice": f"""a = Slice (stacked, first, second, first)  b = Slice (stacked, second, third, first)
        c = Slice (stacked, third, end, first)  {SQUEEZES}""",
    "Gather": "q = Gather (stacked, zero)  k = Gather (stacked, one)  v = Gather (stacked, two)",
}


def project(cut, kept=(), tokens=6):
    text = f"""(float[2, 6, 16] x) => (float[N, 2, {tokens}, 24] y) {{
        product = MatMul (x, w)  biased = Add (bias, product)  parts = Reshape (biased, shape)
        stacked = Transpose <perm = [2, 0, 3, 1, 4]> (parts)
        {CUTS[cut]}
        y = Concat <axis = -1> (v, q, k)
    }}"""
    indices = {"first": [0], "second": [1], "third": [2], "end": [3], "zero": 0, "one": 1, "two": 2}
    proto = models.model(text, w=weight(16, 48), bias=weight(48), shape=[-1, tokens, 3, 2, 8], **indices)
    return rewritten(split_projections, proto, {"x": normal(2, 6, 16)}, kept=kept)


@pytest.mark.parametrize("cut", CUTS)
def test_each_part_gets_a_projection(cut):
    got = project(cut)
    assert got.ops == {"MatMul": 3, "Add": 3, "Reshape": 3, "Transpose": 3, "Concat": 1}
    assert sorted(got.origins.channels.values()) == [(0, 16), (16, 32), (32, 48)]


def test_a_reshape_that_also_regroups_the_tokens_is_left_alone():
    assert project("Split", tokens=3).count == 0


def test_a_named_tensor_survives():
    assert project("Split", kept=["biased"]).count == 0
