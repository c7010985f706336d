import pytest

from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.normalizations import fuse_layer_norms, fuse_rms_norms

FEED = {"x": normal(2, 5, 8) * 3 + 1}
CENTRE = "mean = ReduceMean <axes = [-1]> (x)  d = Sub (x, mean)"
VARIANCE = "variance = ReduceMean <axes = [2]> (square)  safe = Add (variance, epsilon)"
DIVISIONS = {
    "Div": "root = Sqrt (safe)  unit = Div (d, root)",
    "Reciprocal": "root = Sqrt (safe)  inverse = Reciprocal (root)  unit = Mul (inverse, d)",
    "one over": "root = Sqrt (safe)  inverse = Div (one, root)  unit = Mul (d, inverse)",
    "Pow": "inverse = Pow (safe, power)  unit = Mul (d, inverse)",
}
AFFINE = "gained = Mul (gain, unit)  y = Add (gained, shift)"


def norm(body, gain=(8,)):
    numbers = {
        "epsilon": 0.01,
        "one": 1.0,
        "two": 2.0,
        "power": -0.5,
        "gain": weight(*gain),
        "shift": weight(8, seed=1),
    }
    return models.model(f"(float[N, 5, 8] x) => (float[N, 5, 8] y) {{ {body} }}", 14, **numbers)


@pytest.mark.parametrize("square", ["Pow (d, two)", "Mul (d, d)"])
@pytest.mark.parametrize("division", DIVISIONS)
def test_layer_norm_in_pieces_becomes_one_node(square, division):
    got = rewritten(
        fuse_layer_norms, norm(f"{CENTRE} square = {square} {VARIANCE} {DIVISIONS[division]} {AFFINE}"), FEED
    )
    assert got.ops == {"LayerNormalization": 1}
    assert {"mean_node", "y_node"} <= set(got.origins.of_node(got.model.graph.node[0].name))


def test_a_gain_for_each_position_stays_outside():
    proto = norm(f"{CENTRE} square = Mul (d, d) {VARIANCE} {DIVISIONS['Div']} y = Mul (unit, gain)", gain=(5, 8))
    assert rewritten(fuse_layer_norms, proto, FEED).ops == {"LayerNormalization": 1, "Mul": 1}


@pytest.mark.parametrize(("kept", "fused"), [("variance", 0), ("unit", 1), ("gained", 1)])
def test_a_named_tensor_survives(kept, fused):
    proto = norm(f"{CENTRE} square = Mul (d, d) {VARIANCE} {DIVISIONS['Div']} {AFFINE}")
    got = rewritten(fuse_layer_norms, proto, FEED, kept=[kept])
    assert got.count == fused and kept in [node.output[0] for node in got.model.graph.node]


def test_a_mean_over_another_axis_is_no_layer_norm():
    body = f"{CENTRE} square = Mul (d, d) {VARIANCE} {DIVISIONS['Div']} {AFFINE}"
    assert rewritten(fuse_layer_norms, norm(body.replace("[-1]", "[1]")), FEED).count == 0


def test_rms_norm_becomes_one_node_where_tensorrt_has_it():
    body = f"square = Pow (x, two) {VARIANCE} root = Sqrt (safe)  unit = Div (x, root)  y = Mul (gain, unit)"
    assert rewritten(fuse_rms_norms, norm(body), FEED, opset=23).ops == {"RMSNormalization": 1}
    assert rewritten(fuse_rms_norms, norm(body), FEED, opset=20).count == 0
