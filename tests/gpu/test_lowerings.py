import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.lowering import integers

pytestmark = pytest.mark.gpu


def test_an_engine_of_rewritten_operators_gives_the_models_answers(tmp_path):
    """They are all in one model, since a build takes seconds."""
    proto = models.model(
        """(uint8[1, 16, 16, 4] x, float[1, 5000] scores, int64 mode)
        => (float[1, 1, 8, 8] y, uint8[1, 4, 16, 16] bytes, int64[1, 9] best) {
            planar = Transpose <perm = [0, 3, 1, 2]> (x)  bytes = Add (planar, step)
            pixels = Cast <to = 1> (planar)  peak = ReduceMax (pixels, axis)  scaled = Div (pixels, peak)
            small = Resize <mode = "linear", antialias = 1> (scaled, , , size)
            parts = SplitToSequence <axis = 1> (small, two)  q = SequenceAt (parts, zero)  k = SequenceAt (parts, one)
            a = Attention <is_causal = 1> (q, k, k)
            is_on = Equal (mode, one)
            b = If (is_on) <then_branch = t () => (float[1, 2, 7, 7] p) { p = Neg (a) },
                            else_branch = e () => (float[1, 2, 7, 7] r) { r = Identity (a) }>
            both = Concat <axis = 1> (b, q)  lead = Shape <end = 2> (both)
            flat = Concat <axis = 0> (lead, area)  columns = Reshape (both, flat)  y = Col2Im (columns, canvas, block)
            values, order = TopK (scores, all)  best = Slice (order, start, few, axis)
        }""",
        23,
        **{"step": np.uint8(200), "zero": np.int64(0), "one": np.int64(1), "two": np.int64(2)},
        **{"size": integers(1, 4, 7, 7), "area": integers(49), "canvas": integers(8, 8), "block": integers(2, 2)},
        **{"all": integers(5000), "start": integers(0), "few": integers(9), "axis": integers(1)},
    )
    random = np.random.default_rng(0)
    feed = {"x": random.integers(0, 256, (1, 16, 16, 4), np.uint8), "scores": np.float32([random.permutation(5000)])}
    options = trtkit.BuilderOptions(freeze={"mode": 1}, optimization_level=0, tf32=False, measure_latency=False)
    with trtkit.load_or_build(models.save(proto, tmp_path / "model.onnx"), options=options) as engine:
        got = engine.infer(feed)
    for name, want in models.run(proto, feed | {"mode": np.array(1)}).items():
        np.testing.assert_allclose(got[name], want, atol=1e-3)
