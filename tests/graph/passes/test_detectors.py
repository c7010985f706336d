"""The rewrites that a DETR gets. test_near_misses.py has their answers on many other forms."""

import numpy as np
import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import detector, rewritten
from trtkit.graph.passes.clip_bounds import clips_as_bounds
from trtkit.graph.passes.gelu import fuse_gelus
from trtkit.graph.passes.gelu_epilogue import gelus_as_epilogues
from trtkit.graph.passes.long_top_k import shorten_top_k
from trtkit.graph.passes.sequence_first import project_batch_first
from trtkit.graph.passes.undone_concats import skip_undone_concats
from trtkit.graph.passes.window_pads import fold_pads

FEED = {"x": np.abs(normal(2, 8, 10, 10)), "scores": np.floor(4 * normal(2, 8000))}


@pytest.mark.parametrize(
    ("rewrite", "ops", "named"),
    [
        (clips_as_bounds, {"Clip": 0, "Max": 1, "Min": 1}, None),
        (shorten_top_k, {"TopK": 2, "GatherElements": 1}, None),
        (project_batch_first, {"Transpose": 2}, "first"),
        (skip_undone_concats, {"Concat": 0, "Split": 0}, "a"),
        (fold_pads, {"Pad": 0, "Max": 1}, "wide"),
    ],
)
def test_each_finds_its_part_unless_that_loses_a_named_tensor(rewrite, ops, named):
    got = rewritten(rewrite, detector(), FEED)
    assert got.count == 1 and {name: got.ops[name] for name in ops} == ops
    assert rewritten(rewrite, detector(), FEED, kept=[named or "held", "best"]).count == (not named)


@pytest.mark.parametrize(
    ("rows", "length", "best", "count"),
    [
        (1, 24000, 300, 1),
        (32, 21843, 5, 1),
        (1, 2000, 300, 0),
        (1, 8400, 1024, 0),
        (80, 16384, 100, 0),
        (1, 8009, 9, 0),
    ],
)
def test_a_top_k_is_cut_only_into_equal_parts_that_sort_less_and_run_side_by_side(rows, length, best, count):
    text = f"(float[{rows}, {length}] x) => (float[R, K] y, int64[R, K] places) {{ y, places = TopK (x, best) }}"
    feed = {"x": np.floor(99 * normal(rows, length))}
    assert rewritten(shorten_top_k, models.model(text, best=[best]), feed, tolerance=0).count == count


def test_a_clip_among_convolutions_stays_in_a_model_with_attention():
    text = """(float[N, 8, 4, 4] x) => (float[N, 8, 4, 4] y) {
        a = Clip (x, low, high)  b = Conv (a, kernel)  c = Clip (b, low, high)
        s = MatMul (c, c)  p = Softmax (s)  mixed = MatMul (p, c)  y = Clip (mixed, low, high)
    }"""
    got = rewritten(
        clips_as_bounds, models.model(text, kernel=weight(8, 8, 1, 1), low=0.0, high=6.0), {"x": normal(2, 8, 4, 4)}
    )
    assert (got.count, got.ops["Clip"]) == (1, 2)


def test_the_clip_in_trtkits_own_gelu_does_not_hide_it_from_the_epilogue():
    text = """(float[N, 4, 4] x) => (float[N, 4, 4] y) {
        s = MatMul (x, x)  p = Softmax (s)  mixed = MatMul (p, x)  h = MatMul (mixed, w)
        cube = Pow (h, three)  small = Mul (cube, cubic)  bent = Add (h, small)  a = Mul (bent, root)  t = Tanh (a)
        gate = Add (t, one)  halved = Mul (h, half)  y = Mul (halved, gate)
    }"""
    numbers = {"three": 3.0, "cubic": 0.044715, "root": (2 / np.pi) ** 0.5, "one": 1.0, "half": 0.5}
    proto, feed = models.model(text, w=weight(4, 4), **numbers), {"x": normal(2, 4, 4)}
    for rewrite, count in ((fuse_gelus, 1), (clips_as_bounds, 0), (gelus_as_epilogues, 1)):
        got = rewritten(rewrite, proto, feed, half=True)
        proto = got.model
        assert (got.count, got.ops["Clip"]) == (count, rewrite is not gelus_as_epilogues)
