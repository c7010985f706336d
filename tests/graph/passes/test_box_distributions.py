import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.box_distributions import weigh_bins_in_place

BY_CHANNEL = "moved = Transpose <perm = [0, 2, 1, 3]> (x)  shares = Softmax <axis = 1> (moved)"
# From logits of batch x sides x bins x anchors, with the number of Transposes that must stay.
SPELLINGS = {
    "opset 13": (BY_CHANNEL, 0),
    "opset 12": (
        """first = Transpose <perm = [0, 2, 1, 3]> (x)  moved = Transpose <perm = [0, 3, 2, 1]> (first)
        last = Softmax <axis = 3> (moved)  shares = Transpose <perm = [0, 3, 2, 1]> (last)""",
        0,
    ),
    "opset 12, simplified": (
        """moved = Transpose <perm = [0, 3, 1, 2]> (x)
        last = Softmax (moved)  shares = Transpose <perm = [0, 3, 2, 1]> (last)""",
        0,
    ),
    "sides last": ("moved = Transpose <perm = [0, 2, 3, 1]> (x)  shares = Softmax <axis = -3> (moved)", 1),
}


def tail(text, kept=(), conv="Conv (shares, w)", outputs=1):
    # With as many sides and anchors as bins, only the values show an axis taken for another.
    graph = f"(float[N, 4, 4, 4] x) => (float[N, C, H, W] y) {{ {text}  y = {conv} }}"
    proto = models.model(graph, w=weight(outputs, 4, 1, 1), bias=weight(1))
    return rewritten(weigh_bins_in_place, proto, {"x": normal(2, 4, 4, 4)}, kept=kept)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_bins_stay_where_they_are(spelling):
    text, transposes = SPELLINGS[spelling]
    got = tail(text)
    assert (got.count, got.ops["Conv"], got.ops["MatMul"], got.ops["Transpose"]) == (1, 0, 1, transposes)
    assert next(node for node in got.model.graph.node if node.op_type == "Softmax").input == ["x"]


@pytest.mark.parametrize(
    "other",
    [
        {"text": "shares = Softmax <axis = 1> (x)"},
        {"text": BY_CHANNEL.replace("axis = 1", "axis = 2")},
        {"text": BY_CHANNEL.replace("0, 2, 1, 3", "1, 2, 0, 3")},
        {"text": BY_CHANNEL, "outputs": 2},
        {"text": BY_CHANNEL, "conv": "Conv (shares, w, bias)"},
        {"text": BY_CHANNEL, "conv": "Conv <strides = [2, 2]> (shares, w)"},
        {"text": BY_CHANNEL + " sum = Conv (shares, w)", "conv": "Add (sum, shares)"},
        {"text": BY_CHANNEL, "kept": ["shares"]},
    ],
)
def test_other_forms_and_named_tensors_are_left_alone(other):
    assert tail(**other).count == 0
