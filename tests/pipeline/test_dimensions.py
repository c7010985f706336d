import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.lowering import build
from tests.support.models import normal, weight

pytestmark = pytest.mark.usefixtures("workdir")


def pair():
    return models.model(
        "(float[B, L] a, float[B, L] b, float[L, 1] c) => (float[B, 1] y) { s = Add (a, b)  y = MatMul (s, c) }"
    )


def test_one_shape_settles_every_input_that_shares_its_names():
    assert build(pair(), ["b:1x2..2x4..3x8", "b:5x6"]).record.profiles == (
        {"a": "1x2..2x4..3x8", "b": "1x2..2x4..3x8", "c": "2x1..4x1..8x1"},
        {"a": "5x6", "b": "5x6", "c": "6x1"},
    )


def test_a_dump_takes_one_shape_too(cli):
    cli.ok(
        "dump-tensors", models.save(pair(), "pair.onnx"), "-o", "dump", "--shape", "a:2x7", "--runtime", "onnxruntime"
    )


def test_shapes_that_contradict_the_model_are_refused():
    with pytest.raises(trtkit.InputError, match="dimension 'L' different sizes in a, b, c"):
        build(pair(), ["a:2x4", "b:2x5", "c:4x1"])


@pytest.mark.parametrize("name", ["?", "-1", "None", "size"])
def test_one_name_for_batch_height_and_width_ties_nothing(name):
    proto = models.model("(float[A, 3, A, A] x) => (float[A, 4, A, A] y) { y = Conv (x, w) }", w=weight(4, 3, 1, 1))
    for value in (*proto.graph.input, *proto.graph.output):
        for axis in (0, 2, 3):
            value.type.tensor_type.shape.dim[axis].dim_param = name
    assert build(proto, ["1x3x8x8..2x3x16x24..4x3x32x48"]).record.profiles == ({"x": "1x3x8x8..2x3x16x24..4x3x32x48"},)


def test_an_unknown_size_is_not_copied_to_another_input():
    proto = pair()
    for value in proto.graph.input[:2]:
        value.type.tensor_type.shape.dim[1].dim_param = "?"
    with pytest.raises(trtkit.InputError, match="--shape b:2xN"):
        build(proto, ["a:2x4"])


@pytest.mark.parametrize(("batch", "layers"), [("N", 2), ("N", 1), (4, 2)])
def test_the_first_axis_of_a_recurrent_state_is_not_the_batch(batch, layers):
    proto = models.model(
        f"""(float[{batch}, 32] x, float[{layers}, {batch}, 32] state) => (float[{batch}, 32] y) {{
            h = Gather (state, first)  s = Add (x, h)  y = MatMul (s, w)
        }}""",
        first=np.int64(0),
        w=weight(32, 32),
    )
    feeds = [{"x": normal(4, 32, seed=seed), "state": normal(layers, 4, 32, seed=seed)} for seed in range(5)]
    record = build(proto, ["x:4x32"], feeds, trtkit.Precision(int8=True, method="max")).record
    assert record.profiles[0]["state"] == f"{layers}x4x32"
    assert record.int8.samples + record.accuracy.samples == 5
