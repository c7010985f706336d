"""Running one of the optimizer's passes on a small model."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir

from tests.support import models
from tests.support.models import weight
from trtkit.graph.inference import infer_types
from trtkit.graph.normal_form import normalize
from trtkit.graph.origins import origins_of
from trtkit.graph.passes import Pass
from trtkit.graph.passes.rewriter import Setting


def rewritten(rewrite, proto, feed, *, kept=(), opset=17, tolerance=1e-5, reduced=True, **setting):
    """Gives the `count`, the `model`, its `ops` and its `origins`, once onnxruntime has given the same answers."""
    model = ir.from_proto(proto)
    normalize(model)
    infer_types(model)
    model, count = Pass("test", "test", rewrite).apply(model, Setting(kept, opset, reduced, **setting))
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    got, want = models.run(result, feed), models.run(proto, feed)
    assert list(got) == list(want)
    for name in want:
        assert got[name].shape == want[name].shape
        np.testing.assert_allclose(got[name], want[name], atol=tolerance * np.abs(want[name]).max())
    ops = Counter(node.op_type for node in result.graph.node)
    return SimpleNamespace(count=count, model=result, ops=ops, origins=origins_of(model))


def patches_and_split():
    """A patch convolution, and then a convolution whose channels are cut apart as in YOLO."""
    text = """(float[N, 3, 32, 32] input) => (float[N, 16, 4, 4] y) {
        patches = Conv <strides = [8, 8]> (input, w0, b0)  active = Relu (patches)
        wide = Conv (active, w1, b1)  gate = Sigmoid (wide)  silu = Mul (wide, gate)
        left, right = Split <axis = 1> (silu)
        deeper = Conv <pads = [1, 1, 1, 1]> (right, w2)
        both = Concat <axis = 1> (left, deeper)
        y = Conv (both, w3)
    }"""
    shapes = {
        "w0": (16, 3, 8, 8),
        "b0": (16,),
        "w1": (16, 16, 1, 1),
        "b1": (16,),
        "w2": (8, 8, 3, 3),
        "w3": (16, 16, 1, 1),
    }
    return models.model(text, **{name: models.weight(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())})


BATCHES = "1x17x128..8x17x128..8x17x128"


def attention():
    """A block with two heads of 64 and no mask, as in ViT."""
    text = """(float[N, 17, 128] x) => (float[N, 17, 128] y) {
        a = MatMul (x, w0)  b = Reshape (a, cut)  q = Transpose <perm = [0, 2, 1, 3]> (b)
        c = MatMul (x, w1)  d = Reshape (c, cut)  k = Transpose <perm = [0, 2, 3, 1]> (d)
        e = MatMul (x, w2)  f = Reshape (e, cut)  v = Transpose <perm = [0, 2, 1, 3]> (f)
        s = MatMul (q, k)  scaled = Mul (s, scale)  p = Softmax (scaled)  context = MatMul (p, v)
        g = Transpose <perm = [0, 2, 1, 3]> (context)  h = Reshape (g, rows)  out = MatMul (h, w3)  y = Add (out, x)
    }"""
    weights = {f"w{n}": weight(128, 128, seed=n) for n in range(4)}
    return models.model(text, **weights, cut=[0, 17, 2, 64], rows=[0, 17, 128], scale=0.03)


def detector():
    """The parts of a DETR that the optimizer rewrites, from HGNet's padded pool to the choice of the best scores."""
    text = """(float[N, 8, 10, 10] x, float[N, 8000] scores)
        => (float[100, N, 8] y, float[N, 300] best, int64[N, 300] places) {
        wide = Pad (x, sides)  pooled = MaxPool <kernel_shape = [2, 2]> (wide)  map = Conv (pooled, kernel)
        flat = Reshape (map, rows)  tokens = Transpose <perm = [0, 2, 1]> (flat)
        s = MatMul (tokens, flat)  p = Softmax (s)  mixed = MatMul (p, tokens)  held = Clip (mixed, low, high)
        both = Concat <axis = 2> (held, tokens)  a, b = Split <axis = 2> (both)  sum = Add (a, b)
        first = Transpose <perm = [1, 0, 2]> (sum)  y = MatMul (first, w)  best, places = TopK (scores, many)
    }"""
    sizes = {"sides": [0, 0, 0, 0, 0, 0, 1, 1], "rows": [0, 8, 100], "many": [300]}
    return models.model(text, **sizes, kernel=weight(8, 8, 1, 1), w=weight(8, 8), low=-0.5, high=0.5)


# Models for the late passes, which share their weights.
CONVNEXT = """(float[N, 32, 8, 8] x) => (float[N, 8, 8, 32] y) {
    mixed = Conv <group = 32, pads = [3, 3, 3, 3]> (x, kernel)  last = Transpose <perm = [0, 2, 3, 1]> (mixed)
    h = MatMul (last, w0)  b = Add (h, bias)  a = Relu (b)  y = MatMul (a, w1)
}"""
CLASSIFIER = """(float[N, 8, 32] x) => (float[N, 32] y) {
    q = MatMul (x, w0)  k = MatMul (x, w2)  kt = Transpose <perm = [0, 2, 1]> (k)  s = MatMul (q, kt)  p = Softmax (s)
    context = MatMul (p, k)  out = MatMul (context, w1)  y = Gather <axis = 1> (out, first)
}"""
WEIGHTS = {"kernel": weight(32, 1, 7, 7), "w0": weight(32, 64) / 4, "w1": weight(64, 32), "bias": weight(64)}
WEIGHTS |= {"w2": weight(32, 64, seed=1) / 4, "first": 0}
