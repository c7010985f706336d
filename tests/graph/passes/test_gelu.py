import math

import numpy as np
import pytest

from tests.support import models
from tests.support.rewriting import rewritten
from trtkit.graph.passes.gelu import fuse_gelus
from trtkit.graph.passes.gelu_epilogue import gelus_as_epilogues

FEED = {"x": models.normal(2, 64) * 4}
TANH = "sum = Add (x, small)  inner = Mul (root, sum)  curve = Tanh (inner)  gate = Add (one, curve)"
SPELLINGS = {
    "half first": "a = Div (x, sqrt2)  b = Erf (a)  gate = Add (b, one)  h = Mul (x, half)  y = Mul (h, gate)",
    "half on the gate": "a = Mul (inverse, x)  b = Erf (a)  c = Add (one, b)  gate = Mul (half, c)  y = Mul (x, gate)",
    "divided by two": "a = Div (x, sqrt2)  b = Erf (a)  gate = Add (b, one)  c = Mul (gate, x)  y = Div (c, two)",
    "tanh of a power": f"cube = Pow (x, three)  small = Mul (cube, k)  {TANH}  h = Mul (x, half)  y = Mul (h, gate)",
    "tanh of products": f"a = Mul (x, x) b = Mul (a, x) small = Mul (k, b) {TANH} c = Mul (half, gate) y = Mul (x, c)",
}


def gelu(body, opset=17, **changed):
    numbers = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "sqrt2": 2**0.5, "inverse": 0.5**0.5, "k": 0.044715}
    numbers |= {"root": math.sqrt(2 / math.pi)} | changed
    return models.model(f"(float[N, 64] x) => (float[N, 64] y) {{ {body} }}", opset, **numbers)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_becomes_the_operator(spelling):
    proto = gelu(SPELLINGS[spelling])
    got = rewritten(fuse_gelus, proto, FEED, opset=20)
    assert got.ops == {"Gelu": 1}
    assert set(got.origins.of_node(got.model.graph.node[0].name)) == {node.name for node in proto.graph.node}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_without_the_operator_it_ends_in_the_half(spelling):
    got = rewritten(fuse_gelus, gelu(SPELLINGS[spelling]), FEED)
    half = next(each for each in got.model.graph.initializer if each.name == got.model.graph.node[-1].input[1])
    assert got.count == 1 and "Pow" not in got.ops and half.raw_data == np.float32(0.5).tobytes()


@pytest.mark.parametrize("changed", [{"half": 0.6}, {"sqrt2": 1.5}, {"one": 2.0}])
def test_another_function_is_left_alone(changed):
    assert rewritten(fuse_gelus, gelu(SPELLINGS["half first"], **changed), FEED, opset=20).count == 0


def test_a_named_tensor_inside_survives():
    assert rewritten(fuse_gelus, gelu(SPELLINGS["half first"]), FEED, opset=20, kept=["gate"]).count == 0


def after_a_layer(spelling):
    proto = gelu(f"p = MatMul (x, w)  x1 = Add (p, one)  {SPELLINGS[spelling].replace('x', 'x1')}", w=np.eye(64))
    return rewritten(fuse_gelus, proto, FEED).model


@pytest.mark.parametrize("spelling", ["half first", "tanh of products"])
def test_after_a_layer_in_half_precision_it_gets_the_form_of_the_epilogue(spelling):
    got = rewritten(gelus_as_epilogues, after_a_layer(spelling), FEED, half=True, tolerance=1e-4)
    assert got.ops == {"MatMul": 1, "Add": 3, "Mul": 4, "Pow": 1, "Tanh": 1}


def test_in_fp32_or_with_no_layer_before_it_the_erf_stays():
    assert rewritten(gelus_as_epilogues, after_a_layer("half first"), FEED).count == 0
    assert rewritten(gelus_as_epilogues, gelu(SPELLINGS["half first"]), FEED, half=True).count == 0
