import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.split_convolutions import split_convolutions

CUTS = {
    "even Split": "a, b = Split <axis = 1> (silu)",
    "uneven Split": "a, b = Split <axis = -3> (silu, sizes)",
    "Slices": "a = Slice (silu, zero, eight, one)  b = Slice (silu, eight, last, one)",
}


def split(cut, kept=(), channels=32):
    text = f"""(float[N, 8, 4, 4] x) => (float[N, {channels}, H, 4] y) {{
        conv = Conv (x, w, bias)  gate = Sigmoid (conv)  silu = Mul (conv, gate)
        {cut}
        y = Concat <axis = 1> (b, a)
    }}"""
    numbers = {"sizes": [8, 24], "zero": [0], "one": [1], "eight": [8], "nine": [9], "last": [2**62]}
    proto = models.model(text, w=weight(32, 8, 1, 1), bias=weight(32), **numbers)
    return rewritten(split_convolutions, proto, {"x": normal(2, 8, 4, 4)}, kept=kept)


@pytest.mark.parametrize("cut", CUTS)
def test_each_part_gets_a_convolution_and_keeps_its_name(cut):
    got = split(CUTS[cut])
    assert got.ops == {"Conv": 2, "Sigmoid": 2, "Mul": 2, "Concat": 1}
    assert list(got.model.graph.node[-1].input) == ["b", "a"]
    assert [got.origins.of_node(name) for name in got.origins.channels] == [("conv_node",)] * 2


def test_other_cuts_are_left_alone():
    assert split("a, b = Split <axis = 2> (silu)", channels=64).count == 0
    assert split(CUTS["Slices"].replace("(silu, eight", "(silu, nine"), channels=31).count == 0
    assert split(CUTS["Slices"].replace("eight", "nine")).count == 0


def test_a_named_tensor_survives():
    assert split(CUTS["even Split"], kept=["silu"]).count == 0
