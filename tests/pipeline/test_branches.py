import numpy as np
import onnx
import pytest

import trtkit
from tests.support import models
from tests.support.lowering import assert_same_answers, build, integers
from tests.support.models import normal, weight

pytestmark = pytest.mark.usefixtures("workdir")


def by_batch(condition="Equal (n, one)", then="Neg (h)"):
    return models.model(
        f"""(float[N, 16] x) => (float[N, 16] y) {{
            h = MatMul (x, w)  n = Shape <end = 1> (h)  rest = Mod (n, three)  taken = {condition}
            e = If (taken) <then_branch = a () => (float[] p) {{ p = {then} }},
                            else_branch = b () => (float[] q) {{ q = Identity (h) }}>
            y = MatMul (e, w)
        }}""",
        **{"w": weight(16, 16), "zero": integers(0), "one": integers(1), "three": integers(3)},
    )


def squeezing():
    """What torch writes for squeeze(0) under a dynamic batch."""
    proto = by_batch(then="Squeeze (h, zero)")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    for branch in proto.graph.node[4].attribute:
        branch.g.output[0].type.tensor_type.ClearField("shape")
    return proto


@pytest.mark.parametrize(("shape", "batch"), [("4x16", 4), ("1x16", 1)])
def test_the_profile_decides_a_squeeze(shape, batch):
    built = build(squeezing(), [shape])
    assert "If" not in built.ops
    assert_same_answers(squeezing(), built.model, {"x": normal(batch, 16)})


def inlines(proto, shapes):
    options = trtkit.BuilderOptions(optimization_level=0, target_gpus="8.9")
    return (
        "settled branches" in trtkit.build(models.save(proto, "m.onnx"), shapes=shapes, options=options).record.rewrites
    )


def test_a_range_decides_a_squeeze_for_an_engine_but_not_for_a_file():
    assert inlines(squeezing(), ["2x16..4x16..8x16"])
    with pytest.raises(trtkit.InputError, match="With --save-onnx that must be one size"):
        build(squeezing(), ["2x16..4x16..8x16"])


def test_a_branch_for_a_batch_of_one_is_calibrated_one_sample_at_a_time():
    built = build(squeezing(), data=[normal(8, 16)], precision=trtkit.Precision(int8=True))
    assert built.record.int8.samples + built.record.accuracy.samples == 8
    assert built.record.accuracy.error < 0.2


def test_branches_of_different_ranks_are_refused_with_a_remedy():
    with pytest.raises(trtkit.InputError, match=r"'e_node' \(If\).*different ranks.*narrower --shape"):
        build(squeezing(), ["1x16..4x16..8x16"])


@pytest.mark.parametrize(
    ("condition", "shapes", "decided"),
    [
        ("Equal (n, three)", ["2x16..4x16..8x16"], False),
        ("Equal (rest, one)", ["4x16..4x16..7x16"], False),
        ("Equal (rest, zero)", ["4x16..4x16..5x16"], True),
        ("Equal (rest, one)", ["4x16", "7x16"], True),
        ("Greater (n, three)", ["3x16..4x16..8x16"], False),
        ("Greater (n, three)", ["2x16", "5x16"], False),
        ("Greater (n, three)", ["1x16..2x16..3x16"], True),
        ("Less (n, three)", ["3x16..4x16..8x16", "9x16"], True),
    ],
)
def test_a_condition_must_hold_throughout_every_profile(condition, shapes, decided):
    assert inlines(by_batch(condition), shapes) == decided


def test_a_model_that_is_written_with_no_shape_keeps_both_branches():
    trtkit.quantize(models.save(by_batch(), "a.onnx"), "b.onnx", precision=trtkit.Precision(fp16=True))
    assert_same_answers(by_batch(), onnx.load("b.onnx"), {"x": normal(3, 16)}, 1e-2)


@pytest.mark.parametrize("condition", ["Greater (n, three)", "Equal (rest, one)", "Equal (n, zero)"])
@pytest.mark.parametrize("shape", ["4x16", "4x16..4x16..5x16", "5x16..5x16..6x16"])
@pytest.mark.parametrize("command", ["quantize -o", "build --save-onnx"])
def test_a_written_model_is_right_at_every_shape_that_it_declares(cli, command, condition, shape):
    (command, option), proto = command.split(), by_batch(condition)
    cli.ok(command, models.save(proto, "a.onnx"), option, "b.onnx", "--fp16", "--shape", shape)
    written = onnx.load("b.onnx")
    static = written.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    assert bool(static) == (shape == "4x16")
    for batch in [static] if static else range(1, 9):
        assert_same_answers(proto, written, {"x": normal(batch, 16)}, 1e-2)


def test_a_size_that_is_equal_at_both_ends_is_not_fixed():
    proto = models.model(
        """(float[N, 4] x) => (float[1, 4] y) {
            n = Shape <end = 1> (x)  chunks = Div (n, eight)  whole = Mul (chunks, eight)
            tail = Slice (x, whole, end, zero)  left = Shape <end = 1> (tail)  partial = Greater (left, zero)
            y = If (partial) <then_branch = a () => (float[1, 4] p) { p = ReduceSum (tail, zero) },
                              else_branch = b () => (float[1, 4] q) { q = ReduceSum (x, zero) }>
        }""",
        **{"zero": integers(0), "eight": integers(8), "end": integers(2**31 - 1)},
    )
    assert not inlines(proto, ["8x4..32x4..64x4"])
    assert inlines(proto, ["16x4"])


def by_rate():
    return models.model(
        """(float[N, 32] x, int64 rate) => (float[N, 32] y) {
            is_high = Greater (rate, low)
            y = If (is_high) <
                then_branch = a () => (float[N, 32] p) {
                    is_top = Greater (rate, high)
                    p = If (is_top) <then_branch = c () => (float[N, 32] r) { r = MatMul (x, w0) },
                                     else_branch = d () => (float[N, 32] s) { s = MatMul (x, w1) }>
                },
                else_branch = b () => (float[N, 32] q) { q = MatMul (x, w2) }>
        }""",
        low=integers(8000)[0],
        high=integers(16000)[0],
        **{f"w{index}": weight(32, 32, seed=index) for index in range(3)},
    )


def test_layers_in_a_branch_are_said_to_stay_in_float(caplog):
    built = build(by_rate(), precision=trtkit.Precision(int8=True, fp16=True))
    assert built.record.precision == "FP16"
    assert "3 layers stay in float, inside the If 'y_node'" in caplog.text
    assert "--freeze rate:VALUE" in caplog.text
    assert "no convolution" not in caplog.text


def test_data_that_decides_a_branch_is_not_offered_for_freezing(caplog):
    proto = models.model(
        """(float[4, 16] x) => (float[4, 16] y) {
            total = ReduceSum <keepdims = 0> (x)  is_loud = Greater (total, zero)
            y = If (is_loud) <then_branch = t () => (float[4, 16] a) { a = MatMul (x, w) },
                              else_branch = e () => (float[4, 16] b) { b = Neg (x) }>
        }""",
        zero=np.float32(0),
        w=models.weight(16, 16),
    )
    build(proto, precision=trtkit.Precision(int8=True))
    assert "Its condition depends on the data" in caplog.text and "--freeze" not in caplog.text
