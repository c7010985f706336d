import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.patch_embedding import patches_as_matmul

TOKENS = "flat = Reshape (map, shape)  y = Transpose <perm = [0, 2, 1]> (flat)"


def embed(tail, result, size=(16, 24), patch=8, attributes=""):
    text = f"""(float[N, 3, {size[0]}, {size[1]}] x) => (float[{result}] y) {{
        map = Conv <strides = [{patch}, {patch}] {attributes}> (x, w, b)  {tail}
    }}"""
    proto = models.model(
        text, w=weight(16, 3, patch, patch), b=weight(16), shape=[0, 16, -1], zero=[0], one=[1], three=[3]
    )
    return rewritten(patches_as_matmul, proto, {"x": normal(2, 3, *size)})


@pytest.mark.parametrize("size", [(16, 24), (19, 25)])
def test_patches_become_tokens_with_one_transpose(size):
    got = embed(TOKENS, "N, 6, 16", size)
    assert "Conv" not in got.ops and (got.ops["MatMul"], got.ops["Transpose"]) == (1, 1)
    assert set(got.origins.tensors.values()) == {"x"}


def test_a_feature_map_stays_a_feature_map():
    assert embed("y = Relu (map)", "N, 16, 2, 3").count == 1


def test_small_patches_are_rewritten_only_where_the_channels_go_last_anyway():
    assert embed("y = Relu (map)", "N, 16, 4, 6", patch=4).count == 0
    assert embed("y = Transpose <perm = [0, 2, 3, 1]> (map)", "N, 4, 6, 16", patch=4).count == 1


def test_only_the_stem_is_rewritten():
    tail = "active = Relu (map)  colours = Slice (active, zero, three, one)  y = Conv <strides = [8, 8]> (colours, w)"
    assert embed(tail, "N, 16, 1, 1", (64, 64)).count == 1


def test_a_padded_convolution_takes_no_patches():
    assert embed("y = Relu (map)", "N, 16, 2, 3", attributes=", pads = [1, 1, 1, 1]").count == 0
