"""The proof that samples are independent. onnxruntime confirms each verdict, by a batch against its samples alone."""

import contextlib
import random

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from tests.support import models
from trtkit.core.shapes import resolve_profiles
from trtkit.graph.batching.proof import prove_independence
from trtkit.graph.edit import input_specs
from trtkit.graph.load import load_model
from trtkit.graph.normal_form import normalize

X = models.normal(4, 4, 6)
CONSTANTS = {
    **{name: np.array(value) for value, name in enumerate(("zero", "one", "two"))},
    **{f"i{value}": np.array([value]) for value in range(7)},
    "last": np.array([-1]),
    "far": np.array([-(2**62)]),
    "end": np.array([2**62]),
    "tiny": 1e-12,
    "huge": 1e4,
    "scales": np.array([1, 0.5, 1]),
    "w": models.weight(6, 6),
    "g": models.weight(6),
    "table": models.weight(16, 6),
    "kernel": models.weight(4, 4, 3),
    "gates": models.weight(1, 24, 6),
}
# What exporters write for x.shape[0], x.shape[1] and arange(x.shape[0]).
SIZES = """s = Shape (x)  n = Gather (s, zero)  t = Gather (s, one)  n1 = Unsqueeze (n, i0)  t1 = Unsqueeze (t, i0)
    place = Range (zero, n, one)  places = Unsqueeze (place, i1)"""


def graph(body, inputs="float[N, T, 6] x", opset=17):
    proto = models.model(f"({inputs}) => (y) {{ {SIZES} {body} }}", opset, **CONSTANTS)
    proto.graph.output[0].ClearField("type")
    return proto


def verdict(proto, *shapes):
    model = ir.from_proto(proto)
    normalize(model)
    return prove_independence(model, resolve_profiles(input_specs(model), shapes or ["x:1x2x6..2x4x6..8x16x6"]))


def runner(proto):
    """Without onnxruntime's optimizer, which makes some invalid Reshapes run."""
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(proto.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x})[0]


def rows_agree(proto):
    run = runner(proto)
    together, alone = run(X), [run(X[row : row + 1]) for row in range(4)]
    if any(each.shape != (1, *together.shape[1:]) for each in alone):
        return False
    return len(together) == 4 and np.allclose(together, np.concatenate(alone), atol=1e-4, equal_nan=True)


INDEPENDENT = {
    "reductions": "m = ReduceMean <axes = [1]> (x)  d = Sub (x, m)  c = CumSum (d, one)  y = Softmax (c)",
    "attention": "k = Transpose <perm = [0, 2, 1]> (x)  a = MatMul (x, k)  p = Softmax (a)  y = MatMul (p, x)",
    "heads in the batch, time first": """a = Transpose <perm = [1, 0, 2]> (x)  nh = Mul (n1, i2)
        split = Concat <axis = 0> (t1, nh, i3)  b = Reshape (a, split)  c = Softmax <axis = 0> (b)
        flat = Concat <axis = 0> (last, i6)  d = Reshape (c, flat)  e = Gemm (d, w, g)
        back = Concat <axis = 0> (t1, last, i6)  f = Reshape (e, back)  y = Transpose <perm = [1, 0, 2]> (f)""",
    "an LSTM with the batch first": """a = Transpose <perm = [1, 0, 2]> (x)  state = Concat <axis = 0> (i1, n1, i6)
        h0 = ConstantOfShape (state)  all, h = LSTM <hidden_size = 6> (a, gates, gates, "", "", h0, h0)
        y = Squeeze (h, i0)""",
    "a class token and positions": """size = Concat <axis = 0> (n1, i1, i6)  token = Expand (g, size)
        p = Slice (table, i0, t1)  a = Add (x, p)  b = Concat <axis = 1> (token, a)  t2 = Add (t1, i1)
        again = Concat <axis = 0> (last, t2, i6)  y = Reshape (b, again)""",
    "a convolution over time": """a = Slice (x, i0, i4, i2)  b = Transpose <perm = [0, 2, 1]> (a)
        c = Conv <pads = [1, 1]> (b, kernel)  d = GlobalMaxPool (c)  y = Flatten (d)""",
    "the best of each sample": "v, at = TopK <axis = 1> (x, i2)  y = GatherElements <axis = 1> (x, at)",
    "x[arange(n), best]": """m = ReduceMax <axes = [2], keepdims = 0> (x)  best = ArgMax <axis = 1> (m)
        start = Mul (places, t)  at = Add (start, best)  rows = Flatten <axis = 2> (x)  y = Gather (rows, at)""",
    "the same by tuples": """m = ReduceMax <axes = [2], keepdims = 0> (x)  best = ArgMax <axis = 1> (m)
        at = Concat <axis = 1> (places, best)  y = GatherND (x, at)""",
    "x[:, 0] = ...": """z = Concat <axis = 0> (n1, i1)  first = Expand (i0, z)  at = Concat <axis = 1> (places, first)
        m = ReduceMax <axes = [1], keepdims = 0> (x)  y = ScatterND (x, at, m)""",
    "a branch on the length": """long = Greater (t, two)  y = If (long) <
        then_branch = a () => (float[N, T, 6] p) { p = Neg (x) },
        else_branch = b () => (float[N, T, 6] q) { q = Abs (x) }>""",
    "an Einsum": 'y = Einsum <equation = "...td,...sd->...ts"> (x, x)',
    "padding and resizing": """pads = Concat <axis = 0> (i0, i1, i0, i0, t1, i0)  a = Pad (x, pads)
        size = Concat <axis = 0> (n1, i3, i6)  y = Resize (a, "", "", size)""",
    "windows, counted in floats": """cut = Concat <axis = 0> (last, i3)  a = Reshape (x, cut)  z = Shape <end = 1> (a)
        f = Cast <to = 1> (z)  t2 = Mul (t1, i2)  each = Cast <to = 1> (t2)  q = Div (f, each)  k = Cast <to = 7> (q)
        back = Concat <axis = 0> (k, t1, last)  y = Reshape (a, back)""",
    "a shape that is scaled in floats": """f = Cast <to = 1> (s)  h = Mul (f, scales)  r = Floor (h)
        size = Cast <to = 7> (r)  y = Resize (x, "", "", size)""",
    "a shape that is split": """b, c, d = Split (s)  cd = Mul (c, d)  flat = Concat <axis = 0> (b, cd)
        y = Reshape (x, flat)""",
    "a mixture that nothing uses": "unused = Softmax <axis = 0> (x)  y = LayerNormalization (x, g)",
}

DEPENDENT = {
    "a mean": ("m = ReduceMean <axes = [0]> (x)  y = Sub (x, m)", "ReduceMean 'm_node' works along"),
    "a peak of everything": ("m = ReduceMax (x)  y = Div (x, m)", "works along"),
    "a softmax": ("y = Softmax <axis = -3> (x)", "works along"),
    "a normalization": ("y = LpNormalization <axis = 0> (x)", "works along"),
    "statistics of the batch": ("y = MeanVarianceNormalization <axes = [0, 1]> (x)", "works along"),
    "a sum so far": ("y = CumSum (x, zero)", "works along"),
    "a flip": ("y = Slice (x, last, far, i0, last)", "works along"),
    "a roll": ("a = Slice (x, last, end)  b = Slice (x, i0, last)  y = Concat <axis = 0> (a, b)", "works along"),
    "a sort": ("y, at = TopK <axis = 0> (x, n1)", "works along"),
    "an LSTM's time": ("h = LSTM <hidden_size = 6> (x, gates, gates)  y = Squeeze (h, i1)", "works along"),
    "attention": (
        "a = Flatten (x)  b = Sigmoid (a)  c = Gemm <transB = 1> (b, b)  p = Softmax (c)  y = MatMul (p, a)",
        "different samples",
    ),
    "a Reshape for a Transpose": ("a = Transpose <perm = [1, 0, 2]> (x)  y = Reshape (a, s)", "different samples"),
    "a mask that is tiled where it should be repeated": (
        """twice = Concat <axis = 0> (i2, i1, i1)  a = Tile (x, twice)  b = Concat <axis = 1> (x, x)
        z = Shape (a)  c = Reshape (b, z)  d = Add (a, c)  z2 = Shape (b)  y = Reshape (d, z2)""",
        "different samples",
    ),
    "a position": ("p = Gather (table, places)  y = Add (x, p)", "different samples"),
    "a position as a number": ("p = Cast <to = 1> (places)  a = Flatten (x)  y = Add (a, p)", "place in the batch"),
    "positions in floats": (
        """f = Cast <to = 1> (n)  f0 = Cast <to = 1> (zero)  f1 = Cast <to = 1> (one)  r = Range (f0, f, f1)
        m = ReduceMax <axes = [1, 2], keepdims = 0> (x)  y = Add (m, r)""",
        "place in the batch",
    ),
    "a table of positions": ("p = Slice (table, i0, n1)  q = Unsqueeze (p, i1)  y = Add (x, q)", "size of the batch"),
    "the batch size": ("f = Cast <to = 1> (n)  y = Div (x, f)", "size of the batch"),
    "half of the batch size": ("h = Div (n, two)  f = Cast <to = 1> (h)  y = Add (x, f)", "size of the batch"),
    "a root of the batch size": ("f = Cast <to = 1> (n)  r = Sqrt (f)  y = Div (x, r)", "size of the batch"),
    "a row that the batch size picks": ("r = Gather (table, n)  y = Add (x, r)", "size of the batch"),
    "a size that may be 0": (
        "k = Sub (n1, i1)  z = Concat <axis = 0> (n1, k, last)  y = Reshape (x, z)",
        "size of the batch",
    ),
    "copies that only one batch size fits": (
        "z = Concat <axis = 0> (i4, i1, i1)  c = Expand (tiny, z)  y = Add (x, c)",
        "place in the batch",
    ),
    "the number of values": ("z = Size (x)  f = Cast <to = 1> (z)  y = Div (x, f)", "size of the batch"),
    "an index into the sample before": (
        "start = Mul (places, t)  at = Sub (start, one)  rows = Flatten <axis = 2> (x)  y = Gather (rows, at)",
        "different samples",
    ),
    "an index with the wrong stride": (
        "at = Mul (places, two)  rows = Flatten <axis = 2> (x)  y = Gather (rows, at)",
        "different samples",
    ),
    "rows that are no samples": ("y = Flatten <axis = 2> (x)", "'y' is not the batch"),
    "the batch on axis 1": ("y = Transpose <perm = [1, 0, 2]> (x)", "'y' is not the batch"),
    "MaxPool's indices": ("v, y = MaxPool <kernel_shape = [2]> (x)", "may mix"),
    "one scale for the batch": ("y, scale, point = DynamicQuantizeLinear (x)", "may mix"),
    "a Squeeze with no axes": ("m = ReduceMax <axes = [1]> (x)  y = Squeeze (m)", "size of the batch"),
}

BRANCHES = """y = If (rare) <
    then_branch = a () => (float[N, T, 6] p) { p = Softmax <axis = 0> (x) },
    else_branch = b () => (float[N, T, 6] q) { q = Abs (x) }>"""
# A trial at a few shapes, on ordinary values, would pass these.
HIDDEN = {
    "only for alike samples": "a = Flatten (x)  c = Gemm <transB = 1> (a, a)  p = Softmax (c)  y = MatMul (p, a)",
    "weakly": "m = ReduceMean <axes = [0]> (x)  e = Mul (m, tiny)  y = Add (x, e)",
    "for large values": "m = ReduceMax (x)  big = Greater (m, huge)  y = Where (big, m, x)",
    "at one batch size": f"rare = Equal (n1, i5)  {BRANCHES}",
    "at one length": f"rare = Equal (t1, i5)  {BRANCHES}",
    "from a batch size on": "y = Slice (x, i0, i6)",
    "for an index that the data chooses": """m = ReduceMin <axes = [1, 2], keepdims = 0> (x)  e = Mul (m, tiny)
        j = Cast <to = 7> (e)  start = Mul (place, t)  at = Add (start, j)  rows = Flatten <axis = 2> (x)
        y = Gather (rows, at)""",
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_samples_are_proven(name):
    proto = graph(INDEPENDENT[name])
    assert rows_agree(proto)
    assert verdict(proto).reason is None and verdict(proto).proven


@pytest.mark.parametrize("name", DEPENDENT)
def test_samples_that_mix_are_not_and_the_reason_is_given(name):
    body, words = DEPENDENT[name]
    found = verdict(proto := graph(body))
    assert not rows_agree(proto)
    assert not found.proven and words in found.reason


@pytest.mark.parametrize("name", HIDDEN)
def test_a_dependence_that_a_trial_would_miss(name):
    assert rows_agree(proto := graph(HIDDEN[name])) and not verdict(proto).proven


def test_the_profile_decides_what_can_happen():
    assert verdict(graph(HIDDEN["at one batch size"]), "x:1x2x6..2x4x6..4x16x6").proven
    assert verdict(graph(HIDDEN["at one length"]), "x:1x6x6..2x8x6..8x16x6").proven
    assert not verdict(graph(HIDDEN["at one length"]), "x:1x6x6..2x8x6..8x16x6", "x:1x5x6..2x5x6..8x5x6").proven


def test_the_softmax_of_an_old_opset_takes_all_later_axes():
    def at(axis):
        return models.model(
            f"""(float[N, T, 6] x) => (float[N, T, 6] y) {{ a = Transpose <perm = [1, 0, 2]> (x)
            b = Softmax <axis = {axis}> (a)  y = Transpose <perm = [1, 0, 2]> (b) }}""",
            opset=11,
        )

    assert [(rows_agree(at(axis)), verdict(at(axis)).proven) for axis in (0, 2)] == [(False, False), (True, True)]


def test_tokens_with_a_mask():
    body = """e = Gather (table, x)  f = Cast <to = 1> (mask)  u = Unsqueeze (f, i2)  p = Mul (e, u)
        y = ReduceSum (p, {})"""
    inputs, shape = "int64[N, T] x, int64[N, T] mask", "x:1x1..2x4..8x16"
    assert [verdict(graph(body.format(axis), inputs), shape).proven for axis in ("i0", "i1")] == [False, True]


@pytest.mark.parametrize(
    ("other", "body", "shape", "words"),
    [
        ("float[M, 6] z", "k = Transpose (z)  y = MatMul (x, k)", "z:1x6..2x6..8x6", "different samples"),
        ("float[M, 6] z", "k = Transpose (z)  y = MatMul (x, k)", "z:1x6..2x6..9x6", "different ranges"),
        ("float[1, N, 6] z", "k = Transpose <perm = [1, 0, 2]> (z)  y = Add (x, k)", "z:1x1x6..1x2x6..1x8x6", "ranges"),
        ("float[N, N] z", "y = Neg (z)", "z:1x1..2x2..8x8", "a later axis of 'z'"),
        ("float z", "y = Mul (x, z)", None, "'z' is a scalar"),
    ],
)
def test_every_input_must_be_the_batch(other, body, shape, words):
    found = verdict(graph(body, f"float[N, T, 6] x, {other}"), "x:1x2x6..2x4x6..8x16x6", *filter(None, [shape]))
    assert not found.proven and words in found.reason


@pytest.mark.parametrize(("rows", "proven"), [(np.ones((4, 1, 6)), True), (models.weight(4, 1, 6), False)])
def test_a_fixed_batch_may_be_among_the_constants(rows, proven):
    text = "(float[4, 2, 6] x) => (float[4, 12] y) { a = Add (x, rows)  y = Reshape (a, shape) }"
    assert verdict(models.model(text, rows=rows, shape=[4, -1]), "x:4x2x6").proven == proven


@pytest.mark.parametrize(("plugin", "proven"), [("EfficientNMS_TRT", True), ("Unheard_TRT", False)])
def test_only_a_known_plugin_is_trusted(plugin, proven):
    proto = graph(f"count, y, scores, classes = TRT.{plugin} <max_output_boxes = 10> (x, x)")
    assert verdict(proto).proven == proven


def random_node(rng, names, shapes):
    """A node on the newest tensor, which may well be invalid. `shapes` are those at a batch of 4."""
    a, b, out = names[-1], rng.choice(names), f"v{len(names)}"
    rank = len(shapes[a])
    axis, order = rng.randrange(rank), rng.sample(range(rank), rank)
    sizes = ", ".join(rng.sample(["n1", "last", "i2", "i3"], 2))
    count = rng.choice(["Div (n1, i2)", "Min (n1, i2)", "Mod (n1, i3)", "Div (n1, n1)", "Add (t1, i1)", "Abs (n1)"])
    repeats = ", ".join("i2" if each == axis else "i1" for each in range(rank))
    return rng.choice([
        *[f"{out} = Transpose <perm = {order}> ({a})", f"{out}s = Shape ({b})  {out} = Reshape ({a}, {out}s)"] * 3,
        f"{out}s = Concat <axis = 0> ({sizes})  {out} = Reshape ({a}, {out}s)",
        f"{out}s = Shape ({b})  {out} = Expand ({a}, {out}s)",
        f"{out}s = Concat <axis = 0> ({repeats})  {out} = Tile ({a}, {out}s)",
        f"{out} = Flatten <axis = {axis}> ({a})",
        f"{out} = Unsqueeze ({a}, i{axis})",
        f"{out} = Softmax <axis = {axis}> ({a})",
        f"{out} = CumSum ({a}, i{axis})",
        f"{out} = ReduceMean <axes = [{axis}], keepdims = {rng.randrange(2)}> ({a})",
        f"{out} = Slice ({a}, last, far, i{axis}, last)",
        f"{out} = Slice ({a}, i0, {rng.choice(['i1', 'i2', 'n1', 'end'])}, i{axis})",
        f"{out} = Gather <axis = {axis}> ({a}, {rng.choice(['zero', 'last', 'place'])})",
        f"{out}v, {out}i = TopK <axis = {axis}> ({a}, i1)  {out} = GatherElements <axis = {order[0]}> ({b}, {out}i)",
        f"{out} = Concat <axis = {axis}> ({a}, {b})",
        f"{out} = Trilu ({a})",
        f"{out}k = {count}  {out}f = Cast <to = 1> ({out}k)  {out} = Add ({a}, {out}f)",
        f"{out}k = {count}  {out} = Slice ({a}, i0, {out}k, i{axis})",
        f"{out}k = {count}  {out}s = Concat <axis = 0> ({out}k, {sizes})  {out} = Reshape ({a}, {out}s)",
        f"{out} = Mul ({a}, {b})",
        f"{out} = MatMul ({a}, {b})",
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_no_random_graph_is_proven_wrongly(seed):
    rng, proven = random.Random(seed), 0
    for _ in range(16):
        body, shapes = "", {"x": X.shape}
        for _ in range(12):
            longer = f"{body}  {random_node(rng, list(shapes), shapes)}"
            proto, shape = graph(f"{longer}  y = Identity (v{len(shapes)})"), ()
            with contextlib.suppress(Exception):  # the node does not fit
                agree, shape = rows_agree(proto), runner(proto)(X).shape
            if 0 < len(shape) <= 6:
                body, shapes[f"v{len(shapes)}"] = longer, shape
                found = verdict(proto).proven
                assert agree or not found, onnx.printer.to_text(proto)
                proven += found
    assert proven > 10


@pytest.mark.parametrize("path", ["deimv2_atto.onnx", "mtcnn/det3.prototxt"])
def test_trained_detectors(shared, path):
    model = load_model(shared / "models" / path)
    tails = {spec.name: "".join(f"x{size}" for size in spec.shape[1:]) for spec in input_specs(model)}
    shapes = [f"{name}:1{tail}..2{tail}..8{tail}" for name, tail in tails.items()]
    assert prove_independence(model, resolve_profiles(input_specs(model), shapes)).proven
