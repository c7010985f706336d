import numpy as np
import pytest
from onnx import numpy_helper

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.masks import narrow_masks

LOWEST = np.finfo(np.float32).min
# Padding on either side, and a row that is hidden altogether.
MASK = np.int64([[[1, 1, 0, 0]], [[0, 0, 1, 1]], [[0, 0, 0, 0]], [[1, 1, 1, 1]]])
UNSEEN = "real = Cast <to = 1> (mask)  unseen = Sub (one, real)"
SEEN = "seen = Cast <to = 9> (mask)"
SPELLINGS = {
    "multiplied": f"{UNSEEN}  bias = Mul (unseen, fill)  masked = Add (scores, bias)",
    "subtracted": f"{UNSEEN}  size = Neg (fill)  bias = Mul (size, unseen)  masked = Sub (scores, bias)",
    "filled": f"{SEEN}  masked = Where (seen, scores, fill)",
    "selected": f"{SEEN}  bias = Where (seen, zero, fill)  masked = Add (bias, scores)",
    "inverted": f"""{UNSEEN}  gone = Cast <to = 9> (unseen)  bias = Where (gone, fill, unseen)
    masked = Add (scores, bias)""",
    "causal and padded": f"""{UNSEEN}  bias = Mul (unseen, fill)  past = Where (causal, scores, fill)
        masked = Add (past, bias)""",
    "summed": f"""{SEEN}  bias = Where (seen, zero, fill)  future = Where (causal, zero, fill)
    both = Add (bias, future)
        masked = Add (scores, both)""",
    "with positions": f"""{SEEN}  bias = Where (seen, zero, fill)  both = Add (places, bias)
    masked = Add (scores, both)""",
    "reshaped": f"""{SEEN}  bias = Where (seen, zero, fill)  total = Add (scores, bias)  rows = Reshape (total, flat)
        masked = Identity (rows)""",
    "tested": """real = Cast <to = 1> (mask)  future = Where (causal, zero, fill)  total = Add (future, real)
        padding = Equal (total, zero)  bias = Where (padding, fill, future)  masked = Add (scores, bias)""",
    "unmasking empty rows": f"""{SEEN}  bias = Where (seen, zero, fill)  best = ReduceMax <axes = [-1]> (bias)
        empty = Equal (best, fill)  used = Not (empty)  factor = Cast <to = 1> (used)  kept = Mul (bias, factor)
        masked = Add (scores, kept)""",
}
GUARD = "p = Softmax (masked)  nan = IsNaN (p)  safe = Where (nan, zero, p)"


def attention(body, fill, end="y = Softmax (masked)", kind="int64"):
    shape = "A, B" if "flat" in body else "A, B, C"
    text = f"(float[N, 4, 4] x, {kind}[N, 1, 4] mask) => (float[{shape}] y) {{ scores = MatMul (x, w) {body} {end} }}"
    numbers = {"one": 1.0, "zero": 0.0, "half": 0.5, "fill": np.float32(fill), "flat": [-1, 4]}
    return models.model(text, w=weight(4, 4), places=weight(4, 4, seed=1), causal=np.tri(4, dtype=bool), **numbers)


def narrowed(proto, scale=1, mask=MASK, **settings):
    return rewritten(narrow_masks, proto, {"x": normal(4, 4, 4) * scale, "mask": mask}, **settings)


def fits_half(model):
    arrays = [np.abs(numpy_helper.to_array(each)) for each in model.graph.initializer if each.data_type == 1]
    return all(array[np.isfinite(array)].max(initial=0) < 100 for array in arrays)


@pytest.mark.parametrize("fill", [LOWEST, -1e9, -65504])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_mask_comes_into_range_and_every_row_keeps_its_answer(spelling, fill):
    # Where two hidden positions meet, the model itself overflows into NaN, or rounds its scores.
    mask = MASK.clip(np.int64([1, 0, 0, 0])) if fill == LOWEST and spelling in ("causal and padded", "summed") else MASK
    got = narrowed(attention(SPELLINGS[spelling], fill), mask=mask, tolerance=1e-5 if fill < -1e5 else 1e-2)
    assert got.count == 1 and fits_half(got.model)


@pytest.mark.parametrize("scale", [0.001, 30_000, 1e9])
@pytest.mark.parametrize("spelling", ["multiplied", "filled"])
def test_no_score_is_large_enough_to_show_through(spelling, scale):
    assert narrowed(attention(SPELLINGS[spelling], LOWEST), scale).count == 1


def test_a_mask_of_other_integers_means_what_it_meant():
    assert narrowed(attention(SPELLINGS["multiplied"], -1e12), mask=MASK * np.int64([1, 2, -1, 3])).count == 1


@pytest.mark.parametrize("end", ["y = MatMul (safe, x)", "y = Mul (safe, x)"])
@pytest.mark.parametrize(("spelling", "fill"), [("selected", -np.inf), ("filled", -np.inf), ("summed", LOWEST)])
def test_the_guard_against_nan_goes_and_an_empty_row_still_gives_zeros(spelling, fill, end):
    got = narrowed(attention(SPELLINGS[spelling], fill, f"{GUARD} {end}"))
    assert "IsNaN" not in got.ops


def test_a_guard_that_can_never_act_costs_nothing():
    plain, guarded = (
        narrowed(attention(SPELLINGS["selected"], LOWEST, f"{end}  y = MatMul (safe, x)")).ops
        for end in ("safe = Softmax (masked)", GUARD)
    )
    assert guarded == plain


def test_a_constant_mask_with_no_empty_row_is_one_add():
    proto = attention("masked = Where (causal, scores, fill)", LOWEST)
    assert narrowed(proto).ops == {"MatMul": 1, "Add": 1, "Softmax": 1}


def test_a_guard_stays_for_a_mask_that_the_caller_gives():
    proto = attention("masked = Add (scores, mask)", 0, f"{GUARD}  y = MatMul (safe, x)", "float")
    assert narrowed(proto, mask=np.where(MASK, 0, -np.inf).astype("f")).count == 0


@pytest.mark.parametrize(
    ("body", "fill"),
    [
        ("masked = Div (x, fill)", 32768),
        ("masked = Mul (x, fill)", 1e6),
        ("masked = Mul (scores, fill)", 1e5),
        ("masked = Clip (scores, , fill)", 50_000),
        ("masked = Max (scores, fill)", -50_000),
        ("bias = Mul (x, fill)  masked = Add (scores, bias)", -1e9),
        (f"{UNSEEN}  soft = Mul (unseen, half)  bias = Mul (soft, fill)  masked = Add (scores, bias)", -65504),
        (f"{SPELLINGS['selected'].replace('masked', 'total')}  masked = Div (total, fill)", -1e9),
        (SPELLINGS["multiplied"], -1e7),
        (SPELLINGS["filled"], -np.inf),
    ],
)
def test_what_is_no_mask_or_needs_no_help_is_left_alone(body, fill):
    assert narrowed(attention(body, fill), mask=MASK.clip(np.int64([1, 0, 0, 0]))).count == 0


def test_a_float_mask_may_hold_anything():
    assert narrowed(attention(SPELLINGS["multiplied"], -1e5, kind="float"), mask=np.float32(MASK / 2)).count == 0


def test_a_constant_that_reaches_an_output_is_no_mask():
    assert narrowed(attention(SPELLINGS["multiplied"], -1e9, "y = Identity (masked)")).count == 0


def test_an_fp32_model_is_left_alone():
    assert narrowed(attention(SPELLINGS["multiplied"], LOWEST), reduced=False).count == 0


def test_a_hidden_row_is_cleared_by_the_scale_of_the_scores():
    body = f"{SEEN}  bias = Where (seen, zero, fill)  scaled = Mul (scores, half)  masked = Add (scaled, bias)"
    nodes = {node.output[0]: node for node in narrowed(attention(body, LOWEST)).model.graph.node}
    assert nodes[nodes[nodes["y"].input[0]].input[0]].input[0] == "scores"


@pytest.mark.parametrize(
    ("heads", "end", "after"),
    [
        (1, "y = Add (shift, projected)", "Where"),
        (1, "y = Identity (projected)", "Where"),
        (2, "y = Add (shift, projected)", "Mul"),
    ],
)
def test_empty_rows_are_cleared_after_the_projection_if_the_heads_share_their_mask(heads, end, after):
    text = f"""(float[N, 2, L, 4] x, bool[N, {heads}, L, L] mask) => (float[N, L, 8] y) {{
        k = Transpose <perm = [0, 1, 3, 2]> (x)  scores = MatMul (x, k)
        bias = Where (mask, zero, fill)  masked = Add (scores, bias)  {GUARD}  context = MatMul (safe, x)
        turned = Transpose <perm = [0, 2, 1, 3]> (context)  merged = Reshape (turned, shape)
        projected = MatMul (merged, w)  {end}
    }}"""
    proto = models.model(text, zero=0.0, fill=-np.inf, shape=[0, 0, 8], w=weight(8, 8), shift=weight(8))
    mask = normal(3, heads, 3, 3) > 0.5
    assert not mask.any(-1).all()
    got = rewritten(narrow_masks, proto, {"x": normal(3, 2, 3, 4), "mask": mask})
    assert [node.op_type for node in got.model.graph.node if node.name.endswith("live_rows")] == [after]


REPEATS = {
    "expanded": "seen = Expand (keys, square)",
    "tested": "all = GreaterOrEqual (places, start)  seen = And (all, keys)",
    "causal": "past = GreaterOrEqual (places, count)  seen = And (past, keys)",
    "late": "some = GreaterOrEqual (places, step)  seen = And (some, keys)",
}


@pytest.mark.parametrize(("form", "size"), [("expanded", 1), ("tested", 1), ("causal", 4), ("late", 4)])
def test_the_scores_get_a_factor_for_each_sample_or_for_each_score(form, size):
    """TensorRT 8.6 misreads one for each query."""
    text = f"""(float[N, S, 4] x, int64[N, 1, S] mask) => (float[N, S, S] y) {{
        k = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul (x, k)  square = Shape (scores)
        size = Gather (square, step)  count = Range (start, size, step)  places = Unsqueeze (count, axes)
        keys = Cast <to = 9> (mask)  {REPEATS[form]}
        bias = Where (seen, zero, fill)  masked = Add (scores, bias)  y = Softmax (masked)
    }}"""
    got = narrowed(models.model(text, start=0, step=1, axes=[0, 2], zero=0.0, fill=LOWEST)).model
    (factor,) = (node.input[1] for node in got.graph.node if node.name.endswith("visible_rows"))
    got.graph.output.add(name=factor)
    assert models.run(got, {"x": normal(4, 4, 4), "mask": MASK})[factor].shape == (4, size, size)
