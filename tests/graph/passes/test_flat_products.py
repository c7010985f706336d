import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import CLASSIFIER, WEIGHTS, rewritten
from trtkit.graph.passes.flat_products import flatten_products, flatten_projections

MLP = """h = MatMul (x, w0)  b = Add (bias, h)  gate = Sigmoid (b)  a = Mul (b, gate)  {}  o = MatMul (c, w1)
    y = Add (o, x)"""


def flattened(shape="N, 3, 5, 4", between="c = Relu (a)", sizes=(2, 3, 5, 4), **settings):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ {MLP.format(between)} }}"
    proto = models.model(text, w0=weight(4, 8), w1=weight(8, 4), bias=weight(8), places=weight(5, 8))
    return rewritten(flatten_products, proto, {"x": normal(*sizes)}, **settings)


@pytest.mark.parametrize(("shape", "measured"), [("2, 3, 5, 4", 0), ("N, 3, 5, 4", 0), ("N, H, W, 4", 1)])
def test_an_mlp_is_flattened_once(shape, measured):
    got = flattened(shape)
    assert (got.count, got.ops["Reshape"], got.ops["Shape"]) == (2, 2, measured)
    assert {"h_node", "o_node"} <= {node.name for node in got.model.graph.node}


@pytest.mark.parametrize("between", ["c = Add (a, places)", "c = Softmax <axis = 1> (a)"])
def test_what_needs_the_axes_gets_them_back(between):
    assert flattened(between=between).ops["Reshape"] == 4


def test_three_axes_are_left_alone():
    assert flattened("N, 5, 4", sizes=(2, 5, 4)).count == 0


def test_a_tensor_that_the_user_names_keeps_its_shape():
    kinds = {value.name: value.type.tensor_type for value in flattened(kept=["a"]).model.graph.value_info}
    assert len(kinds["a"].shape.dim) == 4


@pytest.mark.parametrize(("before_int8", "count"), [(True, 2), (False, 0)])
def test_projections_of_one_input_are_flattened_only_for_int8(before_int8, count):
    got = rewritten(
        flatten_projections, models.model(CLASSIFIER, **WEIGHTS), {"x": normal(2, 8, 32)}, before_int8=before_int8
    )
    assert got.count == count
