import numpy as np
import pytest
from onnx import numpy_helper

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.masks import clamp_masks

FEED = {"x": normal(2, 4, 4), "mask": np.float32([[[1, 1, 0, 0]], [[1, 1, 1, 0]]])}
LOWEST = np.finfo(np.float32).min
ADDED = "unseen = Sub (one, mask)  bias = Mul (unseen, fill)  masked = Add (scores, bias)"
FILLED = "seen = Cast <to = 9> (mask)  masked = Where (seen, scores, fill)"


def attention(body, fill, end="y = Softmax (masked)"):
    text = f"(float[N, 4, 4] x, float[N, 1, 4] mask) => (float[N, 4, 4] y) {{ scores = MatMul (x, w) {body} {end} }}"
    return models.model(text, w=weight(4, 4), one=1.0, zero=0.0, fill=np.float32(fill))


def largest(model):
    return max(np.abs(numpy_helper.to_array(each)).max() for each in model.graph.initializer)


@pytest.mark.parametrize(("body", "fill"), [(ADDED, LOWEST), (ADDED, -1e9), (FILLED, -np.inf), (FILLED, -65504)])
def test_a_mask_comes_into_range(body, fill):
    assert largest(rewritten(clamp_masks, attention(body, fill), FEED).model) == 1e4


def test_torchs_guard_against_nan_goes():
    end = "p = Softmax (masked)  nan = IsNaN (p)  safe = Where (nan, zero, p)  y = MatMul (safe, x)"
    assert not {"IsNaN"} & rewritten(clamp_masks, attention(FILLED, -np.inf, end), FEED).ops.keys()


def test_a_constant_that_reaches_an_output_is_no_mask():
    assert rewritten(clamp_masks, attention(ADDED, -1e9, "y = Identity (masked)"), FEED).count == 0


def test_a_large_factor_on_the_scores_is_no_mask():
    assert rewritten(clamp_masks, attention("masked = Mul (scores, fill)", 1e5), FEED).count == 0
