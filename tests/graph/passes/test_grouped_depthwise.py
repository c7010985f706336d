import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.grouped_depthwise import group_depthwise


def groups(channels=64, taps=7, multiplier=1, half=True, **setting):
    text = f"(float[N, {channels}, 9, 9] x) => (float[N, C, H, W] y) {{ y = Conv <group = {channels}> (x, w) }}"
    proto = models.model(text, w=weight(channels * multiplier, 1, taps, taps))
    got = rewritten(group_depthwise, proto, {"x": normal(2, channels, 9, 9)}, half=half, **setting)
    return got.model.graph.node[0].attribute[0].i


@pytest.mark.parametrize(("channels", "count"), [(64, 2), (80, 5), (40, 5), (12, 12)])
def test_the_groups_are_as_wide_as_the_channels_allow(channels, count):
    assert groups(channels) == count


@pytest.mark.parametrize("other", [{"taps": 5}, {"multiplier": 2}, {"half": False}, {"fp32_nodes": ["y_node"]}])
def test_other_layers_are_left_alone(other):
    assert groups(**other) == 64
