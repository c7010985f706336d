from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.fold_constants import fold_constants

FEED = {"x": normal(3, 4, 16)}
TEXT = """(float[N, 4, 16] x) => (float[N, 4, 16] y) {
    shape = Shape (x)  width = Slice (shape, minus_one, last)  count = Cast <to = 1> (width)  root = Sqrt (count)
    same = Cast <to = 1> (x)
    scaled = Div (same, root)
    y = Add (scaled, bias)
}"""
PROTO = models.model(TEXT, minus_one=[-1], last=[2**62], bias=weight(16))


def test_the_fixed_part_of_a_dynamic_shape_is_folded():
    got = rewritten(fold_constants, PROTO, FEED)
    assert (got.ops, got.count) == ({"Div": 1, "Add": 1}, 5)


def test_a_named_tensor_survives():
    got = rewritten(fold_constants, PROTO, FEED, kept=["same", "root"])
    assert {"same", "root"} <= {node.output[0] for node in got.model.graph.node}


def test_quantized_weights_stay_quantized():
    text = """(float[N, 4, 16] x) => (float[N, 4, 16] y) {
        q = QuantizeLinear (w, scale)  dq = DequantizeLinear (q, scale)  y = MatMul (x, dq)
    }"""
    got = rewritten(fold_constants, models.model(text, w=weight(16, 16), scale=0.01), FEED, tolerance=0.02)
    assert got.ops["QuantizeLinear"] == got.ops["DequantizeLinear"] == 1


def test_keys_as_torchs_default_exporter_turns_them_are_one_transpose():
    text = """(float[N, L, 8] x) => (float[N, 2, 4, L] y) {
        length = Shape <start = 1, end = 2> (x)  places = Slice (table, zero, length)  placed = Add (x, places)
        batch = Shape <end = 1> (x)  heads = Concat <axis = 0> (batch, length, rest, four)
        cut = Reshape (placed, heads)
        keys = Transpose <perm = [0, 2, 1, 3]> (cut)  stack = Concat <axis = 0> (rest, length, four)
        merged = Reshape (keys, stack)  turned = Transpose <perm = [0, 2, 1]> (merged)
        lead = Shape <end = 2> (keys)  back = Concat <axis = 0> (lead, four, length)  y = Reshape (turned, back)
    }"""
    proto = models.model(text, table=weight(9, 8), zero=[0], rest=[-1], four=[4])
    got = rewritten(fold_constants, proto, {"x": normal(3, 5, 8)})
    assert got.ops == {"Shape": 1, "Slice": 1, "Add": 1, "Reshape": 1, "Transpose": 2}
