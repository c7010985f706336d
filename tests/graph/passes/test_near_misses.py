"""Each pass keeps the answers of the models that it matches, and of every model that is one small change away."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from tests.support import models
from tests.support.lowering import with_domain
from tests.support.models import weight
from trtkit.core.shapes import ShapeRange
from trtkit.graph.lowerings import lowerings
from trtkit.graph.normal_form import normalize
from trtkit.graph.passes import PASSES
from trtkit.graph.passes.mask_levels import HUGE
from trtkit.graph.passes.masks import SHIFTING
from trtkit.graph.passes.rewriter import Setting

SCALES = (0.001, 1, 30_000)
SIZES = ({"N": 1, "L": 4}, {"N": 2, "L": 6}, {"N": 3, "L": 8}, {"N": 2, "L": 3})
LOWEST = np.finfo(np.float32).min
FAMILIES = [
    ("Add", "Sub", "Mul", "Div", "Max"),
    ("ReduceMean", "ReduceMax"),
    ("Erf", "Tanh", "Sigmoid", "Relu"),
    ("Softmax", "LogSoftmax"),
    ("Equal", "Greater", "Less"),
]
NORM = """square = Pow (centred, two)  variance = ReduceMean <axes = [-1], keepdims = 1> (square)
    safe = Add (variance, eps)
    root = Sqrt (safe)  unit = Div (centred, root)  gained = Mul (unit, gain)"""
SCORES = "q = MatMul (x, w)  k = Transpose <perm = [0, 2, 1]> (x)"
ROWS, MASKED = "float[N, L, 8] x", "float[N, L, 8] x, int64[N, 1, L] mask"
NUMBERS = {"zero": 0.0, "one": 1.0, "two": 2.0, "half": 0.5, "eps": 1e-5, "w": weight(8, 8), "gain": 1 + weight(8) / 9}
WINDOWS = """unit = Tanh (x)  q = Reshape (unit, stacked)  k = Transpose <perm = [0, 1, 3, 2]> (q)  s = MatMul (q, k)
    scaled = Mul (s, half)"""
WINDOW_WEIGHTS = {"stacked": [-1, 2, 2, 2], "bias": weight(1, 2, 2, 2), "hide": weight(1, 2, 1, 2, 2, seed=1)}
NUMBERS |= {f"i{number}": [number] for number in range(9)} | {"end": [2**31 - 1]}


def case(name, inputs, body, opset=17, **weights):
    proto = models.model(f"({inputs}) => (float[] y) {{ {body} }}", opset, **(NUMBERS | weights))
    used = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    kept = [copy.deepcopy(each) for each in proto.graph.initializer if each.name in used]
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(kept)
    return pytest.param(name, with_domain(proto) if "com.microsoft" in body else proto, id=name)


OPTIMIZED = [
    case(
        "constant nodes",
        ROWS,
        """shape = Shape (x)  lead = Slice (shape, i0, i2)  width = Slice (shape, i2, end)  part = Div (width, i2)
        cut = Concat <axis = 0> (lead, i2, part)  heads = Reshape (x, cut)  count = Cast <to = 1> (part)
        tokens = Gather (shape, i1)  odd = Mod (tokens, i2)  shift = Cast <to = 1> (odd)  scaled = Div (heads, count)
        y = Add (scaled, shift)""",
    ),
    case(
        "LayerNorm",
        ROWS,
        f"mean = ReduceMean <axes = [-1], keepdims = 1> (x)  centred = Sub (x, mean)  {NORM}  y = Add (gained, shift)",
        shift=weight(8),
    ),
    case("RMSNorm", ROWS, f"centred = Relu (x)  {NORM}  y = Neg (gained)"),
    case(
        "GELU",
        ROWS,
        "a = Div (x, root)  e = Erf (a)  g = Mul (e, half)  gate = Add (g, middle)  y = Mul (x, gate)",
        root=2**0.5,
        middle=0.5,
    ),
    case(
        "GELU",
        ROWS,
        """cube = Pow (x, three)  bent = Mul (cube, cubic)  sum = Add (x, bent)  a = Mul (sum, slope)  t = Tanh (a)
        gate = Add (t, one)  h = Mul (x, half)  y = Mul (h, gate)""",
        **{"three": 3.0, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5},
    ),
    case(
        "attention masks",
        MASKED,
        f"""{SCORES}  s = MatMul (q, k)  real = Cast <to = 1> (mask)  unseen = Sub (one, real)
        bias = Mul (unseen, fill)
        masked = Add (s, bias)  p = Softmax <axis = -1> (masked)  y = MatMul (p, x)""",
        fill=LOWEST,
    ),
    case(
        "attention masks",
        MASKED,
        f"""{SCORES}  s = MatMul (q, k)  seen = Greater (mask, i0)  bias = Where (seen, zero, fill)
        masked = Add (s, bias)
        p = Softmax <axis = -1> (masked)  nan = IsNaN (p)  safe = Where (nan, nought, p)  y = MatMul (safe, x)""",
        fill=-np.inf,
        nought=0.0,
    ),
    case(
        "attention masks",
        "float[N, 2, L, 4] x, bool[N, 1, L, L] mask",
        """k = Transpose <perm = [0, 1, 3, 2]> (x)  s = MatMul (x, k)  bias = Where (mask, zero, fill)
        masked = Add (s, bias)  p = Softmax <axis = -1> (masked)  nan = IsNaN (p)  safe = Where (nan, zero, p)
        context = MatMul (safe, x)  turned = Transpose <perm = [0, 2, 1, 3]> (context)  merged = Reshape (turned, rows)
        projected = MatMul (merged, w)  y = Add (projected, gain)""",
        fill=-np.inf,
        rows=[0, 0, 8],
    ),
    case(
        "attention masks",
        MASKED,
        f"""{SCORES}  s = MatMul (q, k)  scaled = Div (s, two)  seen = Greater (mask, i0)
        masked = Where (seen, scaled, fill)  y = Softmax <axis = -1> (masked)""",
        fill=LOWEST,
    ),
    case(
        "attention scales",
        ROWS,
        f"""{SCORES}  a = Mul (q, half)  b = Div (k, two)  s = MatMul (a, b)  p = Softmax <axis = -1> (s)
        y = MatMul (p, x)""",
    ),
    case(
        "split projections",
        ROWS,
        """product = MatMul (x, packed)  biased = Add (product, bias)  parts = Reshape (biased, cut)
        stacked = Transpose <perm = [2, 0, 3, 1, 4]> (parts)  q = Gather <axis = 0> (stacked, first)
        k = Gather <axis = 0> (stacked, second)  v = Gather <axis = 0> (stacked, third)
        y = Concat <axis = 3> (v, q, k)""",
        **{"packed": weight(8, 24), "bias": weight(24), "cut": [0, -1, 3, 2, 4], "first": 0, "second": 1, "third": 2},
    ),
    case(
        "patch embeddings",
        "float[N, 3, 8, 8] x",
        """patches = Conv <strides = [4, 4], pads = [0, 0, 0, 0], dilations = [1, 1]> (x, kernel, gain)
        flat = Reshape (patches, tokens)  y = Transpose <perm = [0, 2, 1]> (flat)""",
        kernel=weight(8, 3, 4, 4),
        tokens=[0, 8, -1],
    ),
    case(
        "Focus layers",
        "float[N, 2, 4, 4] x",
        """a = Slice (x, top, ends, axes, steps)  b = Slice (x, down, ends, axes, steps)
        c = Slice (x, right, ends, axes, steps)  d = Slice (x, both, ends, axes, steps)
        y = Concat <axis = 1> (a, b, c, d)""",
        **{
            "top": [0, 0],
            "down": [1, 0],
            "right": [0, 1],
            "both": [1, 1],
            "ends": [4, 4],
            "axes": [2, 3],
            "steps": [2, 2],
        },
    ),
    case(
        "split convolutions",
        "float[N, 8, L, 2] x",
        """wide = Conv <strides = [1, 1]> (x, kernel, bias)  gate = Sigmoid (wide)  silu = Mul (wide, gate)
        a = Slice (silu, i0, i8, i1)  b = Slice (silu, eighth, end, i1)  y = Concat <axis = 1> (b, a)""",
        **{"kernel": weight(16, 8, 1, 1), "bias": weight(16), "eighth": [8]},
    ),
    case(
        "DFL tails",
        "float[N, 4, 4, L] x",
        """moved = Transpose <perm = [0, 2, 1, 3]> (x)  shares = Softmax <axis = 1> (moved)
        y = Conv <strides = [1, 1], pads = [0, 0, 0, 0]> (shares, bins)""",
        bins=np.arange(4.0).reshape(1, 4, 1, 1),
    ),
    case(
        "constant nodes",
        ROWS,
        "padded = Pad (x, pads)  y = Slice (padded, i0, end, i1, step)",
        pads=[0] * 6,
        step=[1],
    ),
    case(
        "constant nodes",
        "float[N, 2, L, 4] x",
        """shape = Shape (x)  matrix = Slice (shape, i2, end)  stack = Concat <axis = 0> (rest, matrix)
        merged = Reshape (x, stack)  turned = Transpose <perm = [0, 2, 1]> (merged)  lead = Slice (shape, i0, i2)
        rows = Gather (shape, tokens)  back = Concat <axis = 0> (lead, i4, rows)  y = Reshape (turned, back)""",
        rest=[-1],
        tokens=[2],
    ),
    case(
        "constant nodes",
        ROWS,
        """length = Shape <start = 1, end = 2> (x)  places = Slice (w, i0, length, i0)  placed = Add (x, places)
        lead = Shape <end = 2> (x)  heads = Concat <axis = 0> (lead, rest, i4)  y = Reshape (placed, heads)""",
        rest=[-1],
    ),
    case(
        "rolls and merges",
        "float[N, 16, 16] x",
        """map = Reshape (x, grid)  a = Slice (map, i1, end, i2)  b = Slice (map, i0, start, across, step)
        rolled = Concat <axis = 2> (a, b)  cut = Reshape (rolled, windows)
        turned = Transpose <perm = [0, 1, 3, 2, 4, 5]> (cut)  y = Reshape (turned, tokens)""",
        **{"grid": [0, 4, 4, 16], "windows": [-1, 2, 2, 2, 2, 16], "tokens": [-1, 4, 16]},
        **{"start": [1], "across": [2], "step": [1]},
    ),
    case(
        "products with unread rows",
        ROWS,
        """q = MatMul (x, w)  split = Reshape (q, heads)  a = Transpose <perm = [0, 2, 1, 3]> (split)
        p = Softmax <axis = -1> (a)  most = ReduceMax <axes = [3], keepdims = 1> (p)
        back = Transpose <perm = [0, 2, 1, 3]> (most)  y = Gather <axis = 1> (back, first)""",
        heads=[0, 0, 2, 4],
        first=0,
    ),
    case(
        "products with unread rows",
        "float[N, 8, 8] x",
        """h = MatMul (x, w)  sum = Add (h, x)  unit = LayerNormalization <axis = -1> (sum, gain)
        a, b = Split <axis = 2> (unit)  both = Concat <axis = 2> (b, a)  y = Slice (both, last, end, i1, step)""",
        last=[-2],
        step=[1],
    ),
    case(
        "flattened products",
        "float[N, L, 8, 8] x",
        "h = MatMul (x, w)  b = Add (h, gain)  e = Erf (b)  g = Mul (b, e)  o = MatMul (g, v)  y = Add (o, x)",
        v=weight(8, 8, seed=1),
    ),
    case("flattened projections", ROWS, "q = MatMul (x, w)  b = Add (q, gain)  k = MatMul (x, w)  y = Mul (b, k)"),
    case(
        "projection shortcuts",
        "float[N, 32, L, 2] x",
        """inner = Conv (x, narrow)  h = Relu (inner)  branch = Conv <pads = [0, 0, 0, 0]> (h, wide)
        skip = Conv <strides = [1, 1], group = 1> (x, wide)  y = Add (branch, skip)""",
        narrow=weight(32, 32, 1, 1),
        wide=weight(128, 32, 1, 1),
    ),
    case(
        "grouped depthwise layers",
        "float[N, 16, L, 2] x",
        "y = Conv <group = 16, pads = [3, 3, 3, 3], strides = [1, 1], dilations = [1, 1]> (x, kernel)",
        kernel=weight(16, 1, 7, 7),
    ),
    case(
        "window masks",
        "float[N, 2, 2, 2, 2] x",
        f"""{WINDOWS}  biased = Add (scaled, bias)  cut = Reshape (biased, windows)  hidden = Add (cut, hide)
        masked = Reshape (hidden, stacked)  p = Softmax <axis = -1> (masked)  y = MatMul (p, q)""",
        **WINDOW_WEIGHTS,
        windows=[-1, 2, 2, 2, 2],
    ),
    case(
        "window masks",
        "float[N, 2, 2, 2, 2] x",
        f"""{WINDOWS}  batch = Shape <end = 1> (x)  times = Concat <axis = 0> (batch, i1, i2, i1, i1)
        repeated = Expand (hide, times)  each = Reshape (repeated, stacked)  both = Add (bias, each)
        masked = Add (scaled, both)  p = Softmax <axis = -1> (masked)  y = MatMul (p, q)""",
        **WINDOW_WEIGHTS,
    ),
    case(
        "merged heads",
        "float[N, 2, 2, 2, 2] x",
        f"{WINDOWS}  p = Softmax <axis = 3> (scaled)  y = MatMul (p, q)",
        **WINDOW_WEIGHTS,
    ),
    case(
        "undone Concats",
        ROWS,
        """twice = Mul (x, two)  both = Concat <axis = 2> (x, twice)  one_of = Unsqueeze (both, i0)
        again = Gather <axis = 0> (one_of, last)  a, b = Split <axis = -1> (again, halves)  y = Sub (a, b)""",
        last=-1,
        halves=[8, 8],
    ),
    case(
        "undone Concats",
        ROWS,
        """a = Unsqueeze (x, i2)  b = Tanh (a)  all = Concat <axis = -2> (a, b, a)  c = Slice (all, i1, i2, i2)
        d = Gather <axis = 2> (all, last)  e = Gather <axis = 2> (all, second)  f = Squeeze (c, i2)
        y = Sum (d, e, f)""",
        last=-1,
        second=1,
    ),
    case(
        "long TopKs",
        "float[N, 1, 8000] x",
        """tied = Floor (x)  best, order = TopK <axis = 2, largest = 1> (tied, many)  places = Cast <to = 1> (order)
        y = Concat <axis = 2> (best, places)""",
        many=[300],
    ),
    case(
        "sequence-first projections",
        ROWS,
        """t = Transpose <perm = [1, 0, 2]> (x)  a = MatMul (t, w)  b = Add (gain, a)  c = MatMul (t, w)
        n = Shape (a)  d = Reshape (c, n)  y = Mul (b, d)""",
    ),
    case(
        "Clips",
        ROWS,
        f"""{SCORES}  s = MatMul (q, k)  p = Softmax (s)  mixed = MatMul (p, x)  a = Clip (mixed, half, two)
        b = Clip (mixed, , one)  c = Clip (mixed, eps)  y = Sum (a, b, c)""",
    ),
    case(
        "folded Pads",
        "float[N, 2, 5, 6] x",
        """wide = Pad (x, sides, zero)  a = Conv <pads = [0, 0, 0, 0], strides = [2, 1]> (wide, kernel)
        b = MaxPool <kernel_shape = [3, 2], strides = [2, 1], ceil_mode = 0, pads = [0, 0, 0, 0]> (wide)
        y = Concat <axis = 1> (a, b)""",
        sides=[0, 0, 1, 0, 0, 0, 2, 1],
        kernel=weight(2, 2, 3, 2),
    ),
    case(
        "folded Pads",
        "float[N, 2, 6] x",
        "active = Relu (x)  wide = Pad (active, sides)  y = MaxPool <kernel_shape = [3], strides = [2]> (wide)",
        sides=[0, 0, 1, 0, 0, 1],
    ),
    case(
        "GELU epilogues",
        ROWS,
        """h = MatMul (x, w)  b = Add (h, gain)  a = Div (b, root)  e = Erf (a)  gate = Add (e, one)
        twice = Mul (b, gate)  y = Mul (twice, half)""",
        root=2**0.5,
    ),
]
LOWERED = [
    case(
        "onnxruntime's fused operators",
        "float[N, L, 8] x, int32[N, L] mask",
        """q = com.microsoft.FastGelu (x, gain)
        y = com.microsoft.MultiHeadAttention <num_heads = 2, mask_filter_value = -50.0> (q, x, x, , mask)""",
    ),
    case(
        "settled branches",
        ROWS,
        """n = Shape <start = 1, end = 2> (x)  pairs = Div (n, i2)  whole = Mul (pairs, i2)  long = Greater (whole, i1)
        y = If (long) <then_branch = a () => (float[] p) { p = Neg (x) }, else_branch = b () => (float[] q)
        { q = Abs (x) }>""",
    ),
    case(
        "sequences",
        ROWS,
        "s = SplitToSequence <axis = 1, keepdims = 1> (x, step)  y = SequenceAt (s, last)",
        step=2,
        last=-1,
    ),
    case("computed weights", ROWS, "scaled = Mul (w, gain)  y = MatMul (x, scaled)"),
    case(
        "Attention",
        "float[N, L, 8] x, bool[N, 1, L, L] mask",
        "y = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 0, scale = 0.5> (x, x, x, mask)",
        23,
    ),
    case(
        "Col2Im",
        "float[N, 8, 4] x",
        "y = Col2Im <strides = [2, 2], pads = [0, 0, 0, 0], dilations = [1, 1]> (x, size, block)",
        18,
        size=[4, 4],
        block=[2, 2],
    ),
    case("AffineGrid", "float[2, 2, 3] x", "y = AffineGrid <align_corners = 0> (x, size)", 20, size=[2, 1, 3, 4]),
    case("Einsum's capitals", ROWS, 'y = Einsum <equation = "nLi,iJ->nJL"> (x, w)'),
    case("flat STFT signals", "float[N, 16] x", "y = STFT <onesided = 1> (x, hop, gain)", hop=4),
    case(
        "zero points",
        ROWS,
        "q = QuantizeLinear (x, half, centre)  y = DequantizeLinear (q, half, centre)",
        centre=np.uint8(128),
    ),
    case("uint8 nodes", "uint8[N, L] x", "sum = Add (x, k)  y = Cast <to = 1> (sum)", k=np.uint8(200)),
    case(
        "antialiased Resize",
        "float[N, 2, L, 6] x",
        """size = Shape <start = 2> (x)  short = ReduceMin (size)  large = Mul (size, i3)  fitted = Div (large, short)
        y = Resize <antialias = 1, mode = "linear", axes = [2, 3], exclude_outside = 0> (x, , , fitted)""",
        18,
    ),
    case(
        "INT32 biases",
        ROWS,
        "bias = DequantizeLinear <axis = 0> (steps, gain)  y = Add (x, bias)",
        steps=np.arange(8, dtype=np.int32),
    ),
    case(
        "long sorts",
        "float[N, 4000] x",
        "values, order = TopK <axis = 1, largest = 1> (x, all)  y = Slice (values, i0, i3, i1, step)",
        all=[4000],
        step=[1],
    ),
    case("settled nodes", ROWS, "n = Shape <start = 2> (x)  axes = Div (n, i8)  y = ReduceSum (x, axes)"),
    case("newer operators", ROWS, "bent = Mul (x, half)  y = Mish (bent)", 18),
]
LOWERINGS = {each.name: each for each in lowerings(lambda op: op == "Mish")}


def changed_arrays(array):
    if array.dtype.kind == "f":
        others = [array * factor for factor in (1.0001, 0.5, -1)] + [array + 1e-4]
        others += [np.full_like(array, number) for number in (0, 32768, 1e6) if array.size == 1]
        return [*others, array[None], array.reshape(-1, 1)]
    unit = np.eye(array.size, dtype=array.dtype).reshape(-1, *array.shape)
    stepped = [array + sign * step for step in unit for sign in (1, -1 if array.dtype.kind == "i" else 2)]
    return [
        *stepped,
        np.flip(array),
        np.where(array == 0, 1, array),
        np.where(array == -1, 2, np.where(array, array, -1)),
    ]


def changes(proto):
    """Yield functions that each make one small change to a copy of the model."""
    for place, tensor in enumerate(proto.graph.initializer):
        old = numpy_helper.to_array(tensor)
        for array in changed_arrays(old):
            new = numpy_helper.from_array(np.asarray(array, old.dtype), tensor.name)
            yield lambda graph, place=place, new=new: graph.initializer[place].CopyFrom(new)
    for place, node in enumerate(proto.graph.node):
        for new in changed_nodes(node):
            yield lambda graph, place=place, new=new: graph.node[place].CopyFrom(new)
        if node.output[0] != "y" and "Sequence" not in node.op_type:
            yield lambda graph, name=node.output[0]: graph.output.add(name=name)


def changed_nodes(node):
    def variant(**fields):
        new = copy.deepcopy(node)
        for name, value in fields.items():
            new.ClearField(name)
            new.MergeFrom(onnx.NodeProto(**{name: value}))
        return new

    yield from (variant(op_type=op) for ops in FAMILIES if node.op_type in ops for op in ops if op != node.op_type)
    if len(node.input) > 1:
        yield variant(input=[*node.input[:-2], node.input[-1], node.input[-2]])
    for attribute in node.attribute:
        others = [each for each in node.attribute if each.name != attribute.name]
        for value in changed_attributes(attribute.name, onnx.helper.get_attribute_value(attribute)):
            yield variant(attribute=[*others, onnx.helper.make_attribute(attribute.name, value)])


def changed_attributes(name, old):
    if name == "perm":
        return [[*old[1:], old[0]], [*old[:-2], old[-1], old[-2]]]
    if name == "to" or not isinstance(old, int | float | list):
        return []
    if isinstance(old, int) and old in (0, 1) and name != "axis":
        return [1 - old]
    return [np.array(each).tolist() for each in changed_arrays(np.array(old)) if np.shape(each) == np.shape(old)]


def near_misses(proto):
    for change in changes(proto):
        miss = copy.deepcopy(proto)
        change(miss.graph)
        yield miss


def shapes_at(proto, sizes):
    return {
        value.name: tuple(size.dim_value or sizes[size.dim_param] for size in value.type.tensor_type.shape.dim)
        for value in proto.graph.input
    }


def feeds(proto):
    generator = np.random.default_rng(0)
    for sizes in SIZES:
        for scale in SCALES[:2] if has_small_mask(proto) else SCALES:
            feed = {}
            for value, shape in zip(proto.graph.input, shapes_at(proto, sizes).values(), strict=True):
                dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
                numbers = generator.integers(0, 256 if dtype == np.uint8 else 2, shape)
                numbers[0] *= scale != 1  # an empty sample
                feed[value.name] = (generator.normal(size=shape) * scale if dtype.kind == "f" else numbers).astype(
                    dtype
                )
            yield feed


def session(proto):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(proto.SerializeToString(), options)


def has_small_mask(proto):
    """Such a mask hides only the scores that half precision holds, and rounds them as that does."""
    sizes = [abs(numpy_helper.to_array(each).item()) for each in proto.graph.initializer if not each.dims]
    return "mask" in [value.name for value in proto.graph.input] and any(HUGE <= size <= SHIFTING for size in sizes)


def answers(proto):
    """Return the feeds that the model takes, each with its outputs."""
    found = []
    try:
        onnx.shape_inference.infer_shapes(proto, strict_mode=proto.graph.node[0].op_type not in ("Einsum", "STFT"))
        original = session(proto)
    except Exception:
        return found
    for feed in feeds(proto):
        try:
            found.append((feed, original.run(None, feed)))
        except Exception:
            continue
    return found


def is_rewritten_exactly(proto, apply, allowed=0):
    """Whether the pass matches. If it does, the answers must be the same wherever the model has one."""
    if not (expected := answers(proto)):
        return False
    model = ir.from_proto(proto)
    normalize(model)
    model, count, *_ = apply(model)
    rewritten = session(ir.to_proto(model)) if count else None
    for feed, wanted in expected if rewritten else ():
        for got, want in zip(rewritten.run(None, feed), wanted, strict=True):
            assert got.shape == want.shape, onnx.printer.to_text(proto)
            defined = np.isfinite(want)
            slack = (1e-2 if has_small_mask(proto) else 1e-5) * np.abs(want[defined].astype(float)).max(initial=0)
            assert np.allclose(got[defined], want[defined], 1e-3, slack + allowed), onnx.printer.to_text(proto)
    return bool(count)


def check(proto, apply, allowed=0):
    assert is_rewritten_exactly(proto, apply, allowed)
    with np.errstate(all="ignore"):
        for miss in near_misses(proto):
            is_rewritten_exactly(miss, apply, allowed)


@pytest.mark.parametrize(("name", "proto"), OPTIMIZED)
def test_the_optimizer(name, proto):
    (each,) = (each for each in PASSES if each.name == name)
    setting = Setting((), 23, name == "attention masks", half=True, before_int8=True, shapes_vary=True)
    check(proto, lambda model: each.apply(model, setting), 0 if each.exact else 5e-4)


@pytest.mark.parametrize(("name", "proto"), LOWERED)
def test_the_passes_that_a_build_needs(name, proto):
    least, most = (shapes_at(proto, sizes) for sizes in ({"N": 1, "L": 2}, {"N": 3, "L": 8}))
    profile = {input: ShapeRange(least[input], most[input], most[input]) for input in least}
    check(proto, lambda model: LOWERINGS[name].apply(model, [profile], within_ranges=True))


def test_every_pass_has_a_model_here():
    assert {each.values[0] for each in (*OPTIMIZED, *LOWERED)} == {each.name for each in PASSES} | LOWERINGS.keys()
