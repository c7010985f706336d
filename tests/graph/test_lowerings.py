"""Each operator that TensorRT lacks builds once it is rewritten, and gives the original's answers."""

import numpy as np
import onnxruntime as ort
import pytest

import trtkit
from tests.support import models
from tests.support.lowering import assert_same_answers, build, integers, with_domain
from tests.support.models import normal, weight

pytestmark = pytest.mark.usefixtures("workdir")


def lowered(proto, feed, gone, shapes=(), **settings):
    built = build(proto, shapes, **settings)
    assert not set(gone.split()) & set(built.ops)
    assert_same_answers(proto, built.model, feed)
    return built


@pytest.mark.parametrize(("batch", "size", "fp16"), [("N", 20, False), (1, 512, True)])
def test_attention_for_which_there_is_no_fused_kernel(batch, size, fp16):
    shape = f"float[{batch}, 2, 9, {size}]"
    proto = models.model(f"({shape} q, {shape} k, {shape} v) => ({shape} y) {{ y = Attention (q, k, v) }}", 23)
    built = build(proto, precision=trtkit.Precision(fp16=fp16))
    assert built.record.rewrites == {"Attention": 1}
    feed = {name: normal(1, 2, 9, size, seed=seed) for seed, name in enumerate("qkv")}
    assert_same_answers(proto, built.model, feed, 1e-2 if fp16 else 1e-4)


def test_causal_attention_with_a_cache_and_shared_key_heads():
    proto = models.model(
        """(float[1, 3, 32] q, float[1, 3, 16] k, float[1, 3, 16] v, float[1, 2, P, 8] old_k, float[1, 2, P, 8] old_v)
        => (float[1, 3, 32] y, float[1, 2, T, 8] new_k, float[1, 2, T, 8] new_v) {
            y, new_k, new_v = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1, softcap = 2.0>
                (q, k, v, , old_k, old_v)
        }""",
        23,
    )
    feed = {"q": normal(1, 3, 32), "k": normal(1, 3, 16), "v": normal(1, 3, 16, seed=1)}
    feed |= {"old_k": normal(1, 2, 6, 8), "old_v": normal(1, 2, 6, 8, seed=1)}
    lowered(proto, feed, "Attention", ["old_k:1x2x1x8..1x2x4x8..1x2x9x8"])


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_attention_with_a_mask_keeps_its_name_for_globs(kind):
    shape = "float[1, 2, 4, 8]"
    proto = models.model(f"({shape} x, {kind}[4, 4] m) => ({shape} y) {{ y = Attention (x, x, x, m) }}", 23)
    mask = np.tri(4, dtype=bool) if kind == "bool" else normal(4, 4)
    precision = trtkit.Precision(fp16=True, keep_fp32="y_node")
    built = lowered(proto, {"x": normal(1, 2, 4, 8), "m": mask}, "Attention", precision=precision)
    assert built.record.fp32_nodes == {"y_node": "kept on request"}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_attention_hides_scores_of_any_size_and_gives_zeros_for_an_empty_row(kind, causal):
    shape = "float[1, 2, 4, 8]"
    text = f"({shape} x, {kind}[4, 4] m) => ({shape} y) {{ y = Attention <is_causal = {causal}> (x, x, x, m) }}"
    proto, visible = models.model(text, 23), np.bool_([[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [1, 1, 1, 0]])
    feed = {
        "x": normal(1, 2, 4, 8) * 1000,
        "m": visible if kind == "bool" else np.where(visible, 0, -np.inf).astype("f"),
    }
    assert not models.run(lowered(proto, feed, "Attention").model, feed)["y"][:, :, 0].any()


@pytest.mark.parametrize("attributes", ["unidirectional = 1", "mask_filter_value = -5.0", "mask_filter_value = -1e30"])
@pytest.mark.parametrize("scale", [1, 1000])
def test_fused_attention_masks_as_onnxruntime_does(attributes, scale):
    text = f"""(float[2, 4, 8] x, int32[2, 4] mask) => (float[2, 4, 8] y) {{
        y = com.microsoft.MultiHeadAttention <num_heads = 2, {attributes}> (x, x, x, , mask)
    }}"""
    feed = {"x": normal(2, 4, 8) * scale, "mask": np.int32([[1, 1, 0, 0], [1, 0, 0, 1]])}
    lowered(with_domain(models.model(text)), feed, "MultiHeadAttention")


def test_a_resize_of_the_short_side_keeps_the_aspect_between_square_ends():
    proto = models.model(
        """(float[1, 3, H, W] x) => (float[1, 3, A, B] y) {
            size = Shape <start = 2> (x)  short = ReduceMin (size)  large = Mul (size, side)
            fitted = Div (large, short)
            sizes = Concat <axis = 0> (lead, fitted)  y = Resize <antialias = 1, mode = "linear"> (x, , , sizes)
        }""",
        18,
        side=integers(8),
        lead=integers(1, 3),
    )
    lowered(proto, {"x": normal(1, 3, 20, 40)}, "Resize", ["1x3x16x16..1x3x32x32..1x3x64x64"])


def test_a_first_axis_that_varies_may_be_resized_too():
    text = """(float[T, 4, 4] x) => (float[3, 4, 4] y)
    { y = Resize <antialias = 1, mode = "linear", axes = [0]> (x, , , n) }"""
    lowered(models.model(text, 18, n=integers(3)), {"x": normal(7, 4, 4)}, "Resize", ["2x4x4..3x4x4..9x4x4"])


@pytest.mark.parametrize(
    ("attributes", "size", "blocks"),
    [
        ("strides = [2, 3]", (8, 9), 12),
        ("strides = [2, 3]", (9, 11), 12),
        ("strides = [2, 3], pads = [1, 0, 1, 3]", (6, 6), 12),
        ("strides = [1, 2], dilations = [2, 1], pads = [1, 1, 0, 1]", (5, 6), 12),
    ],
)
def test_col2im(attributes, size, blocks):
    proto = models.model(
        f"(float[N, 12, {blocks}] x) => (float[N, 2, H, W] y) {{ y = Col2Im <{attributes}> (x, size, block) }}",
        18,
        size=integers(*size),
        block=integers(2, 3),
    )
    lowered(proto, {"x": normal(3, 12, blocks)}, "Col2Im")


def test_col2im_to_a_size_that_varies():
    proto = models.model(
        """(float[1, 4, H, W] x) => (float[1, 1, A, B] y) {
            inner = Shape <start = 2> (x)  size = Add (inner, one)  flat = Reshape (x, rows)
            y = Col2Im (flat, size, block)
        }""",
        18,
        one=integers(1),
        rows=integers(1, 4, -1),
        block=integers(2, 2),
    )
    lowered(proto, {"x": normal(1, 4, 5, 3)}, "Col2Im", ["1x4x2x2..1x4x4x4..1x4x8x8"])


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence <axis = 1> (x, two)  a = SequenceAt (s, last)  y = Relu (a)",
        "s = SplitToSequence <axis = 1> (x, two)  t = Identity (s)  y = SequenceAt (t, one)",
        "s = SplitToSequence <axis = 1> (x, parts)  y = SequenceAt (s, last)",
        "s = SplitToSequence <axis = 1, keepdims = 0> (x)  y = ConcatFromSequence <axis = 0, new_axis = 0> (s)",
        "s = SplitToSequence <axis = 1, keepdims = 0> (x, one)  y = SequenceAt (s, last)",
        """e = SequenceEmpty ()  s = SequenceInsert (e, x)  n = Neg (x)  t = SequenceInsert (s, n, last)
        y = ConcatFromSequence <axis = -1> (t)""",
        """n = Neg (x)  s = SequenceConstruct (x, n, x)  t = SequenceErase (s)  count = SequenceLength (t)
        place = Add (count, last)  y = SequenceAt (t, place)""",
    ],
)
def test_sequences(body):
    numbers = {"one": np.int64(1), "two": np.int64(2), "last": np.int64(-1), "parts": integers(1, 4)}
    proto = models.model(f"(float[N, 5, 3] x) => (float[A, B, C] y) {{ {body} }}", **numbers)
    if "keepdims" in body:
        del proto.graph.output[0].type.tensor_type.shape.dim[2]
    built = lowered(proto, {"x": normal(2, 5, 3)}, "")
    assert not any("Sequence" in op for op in built.ops)


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence (x, two)  y = SequenceAt (s, last)",
        "s = SplitToSequence (x, two)  n = SequenceLength (s)  place = Sub (n, two)  y = SequenceAt (s, place)",
        "s = SplitToSequence <keepdims = 0> (x)  row = SequenceAt (s, one)  y = Mul (x, row)",
        "n = Size (x)  half = Div (n, six)  s = SplitToSequence (x, half)  y = SequenceAt (s, one)",
    ],
)
def test_a_piece_of_a_split_whose_length_varies(body):
    numbers = {"one": np.int64(1), "two": np.int64(2), "six": np.int64(6), "last": np.int32(-1)}
    proto = models.model(f"(float[N, 3] x) => (float[A, 3] y) {{ {body} }}", **numbers)
    lowered(proto, {"x": normal(7, 3)}, "SplitToSequence SequenceAt", ["4x3..6x3..9x3"])


@pytest.mark.parametrize(("corners", "size"), [(0, "H, W"), (1, "H, W"), (0, "D, H, W")])
def test_affine_grid(corners, size):
    rank = size.count(",") + 1
    proto = models.model(
        f"""(float[N, 1, {size}] x, float[N, {rank}, {rank + 1}] matrix) => (float[N, {size}, {rank}] y) {{
            size = Shape (x)  y = AffineGrid <align_corners = {corners}> (matrix, size)
        }}""",
        20,
    )
    feed = {"x": normal(2, 1, *(3, 4, 5)[:rank]), "matrix": normal(2, rank, rank + 1)}
    lowered(proto, feed, "AffineGrid", [f"x:1x1{'x2' * rank}..1x1{'x4' * rank}..2x1{'x6' * rank}"])


@pytest.mark.parametrize(
    ("attributes", "operands", "source"),
    [
        ('mode = "linear"', ", , fixed", "x"),
        ('mode = "cubic", coordinate_transformation_mode = "half_pixel_symmetric"', ", scales", "x"),
        ('mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1', ", , own", "places"),
    ],
)
def test_antialiased_resize_at_sizes_that_vary(attributes, operands, source):
    proto = models.model(
        f"""(float[1, 2, H, W] x) => (float[1, 2, A, B] y) {{
            own = Shape (x)  y = Resize <antialias = 1, {attributes}> ({source}, {operands})
        }}""",
        19,
        **{"fixed": integers(1, 2, 7, 9), "scales": np.array([1, 1, 0.3, 1.5]), "places": weight(1, 2, 12, 12)},
    )
    built = lowered(proto, {"x": normal(1, 2, 31, 5)}, "Resize", ["1x2x4x4..1x2x8x8..1x2x32x32"])
    assert_same_answers(proto, built.model, {"x": normal(1, 2, 7, 20)})


def test_an_antialiased_resize_of_bytes_is_within_one_level():
    text = """(uint8[1, 20, 30, 3] x) => (float[1, 8, 8, 3] y) {
        small = Resize <antialias = 1, mode = "linear"> (x, , , size)  y = Cast <to = 1> (small)
    }"""
    proto = models.model(text, 18, size=integers(1, 8, 8, 3))
    feed = {"x": np.random.default_rng(0).integers(0, 256, (1, 20, 30, 3), np.uint8)}
    difference = models.run(build(proto).model, feed)["y"] - models.run(proto, feed)["y"]
    assert np.abs(difference).max() <= 1 and abs(difference.mean()) < 0.1


@pytest.mark.parametrize(
    "attributes",
    [
        'mode = "linear"',
        'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
        'mode = "cubic", coordinate_transformation_mode = "pytorch_half_pixel"',
        'mode = "linear", coordinate_transformation_mode = "asymmetric"',
    ],
)
@pytest.mark.parametrize("operands", [", , sizes", ", scales"])
def test_antialiased_resize(attributes, operands):
    proto = models.model(
        f"""(float[N, 2, 20, 6] x) => (float[N, 2, H, W] y) {{
            lead = Shape <end = 2> (x)  sizes = Concat <axis = 0> (lead, size)
            y = Resize <antialias = 1, {attributes}> (x, {operands})
        }}""",
        18,
        size=integers(7, 9),
        scales=np.array([1, 1, 0.25, 1.5]),
    )
    lowered(proto, {"x": normal(3, 2, 20, 6)}, "Resize")


def test_an_antialiased_resize_of_weights_is_folded_at_the_size_of_the_profile():
    proto = models.model(
        """(float[1, 4, H, W] x) => (float[1, 4, H, W] y) {
            size = Shape (x)  fitted = Resize <antialias = 1, mode = "cubic"> (places, , , size)  y = Add (x, fitted)
        }""",
        18,
        places=weight(1, 4, 12, 12),
    )
    built = lowered(proto, {"x": normal(1, 4, 5, 8)}, "Resize Einsum", ["1x4x5x8"])
    assert [size.dim_value for size in built.model.graph.input[0].type.tensor_type.shape.dim] == [1, 4, 5, 8]


FUSED = {
    "BiasGelu": "(x, b)",
    "FastGelu": "(x, b)",
    "QuickGelu": "<alpha = 1.5> (x)",
    "Gelu": "(x)",
    "SkipLayerNormalization": "(x, x, g, b, b)",
    "SkipSimplifiedLayerNormalization": "(x, x, g, b)",
    "FusedMatMul": "<transB = 1, alpha = 0.5> (x, w)",
    "Attention": "<num_heads = 2> (x, packed, packed_bias, mask)",
    "MultiHeadAttention": "<num_heads = 2, unidirectional = 1> (x, x, x, packed_bias)",
}


@pytest.mark.parametrize("op", FUSED)
def test_the_fused_operators_of_onnxruntime(op):
    text = f"(float[2, 5, 8] x, int32[2, 5] mask) => (float[2, 5, 8] y) {{ y = com.microsoft.{op} {FUSED[op]} }}"
    weights = {"b": weight(8), "g": weight(8, seed=1), "w": weight(8, 8), "packed": weight(8, 24)}
    proto = with_domain(models.model(text, 13, packed_bias=weight(24), **weights))
    built = lowered(proto, {"x": normal(2, 5, 8), "mask": np.int32([[1, 1, 1, 0, 0], [1] * 5])}, "")
    assert {node.domain for node in built.model.graph.node} == {""}


@pytest.mark.parametrize(
    "body",
    [
        "y, cache = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b, , past)",
        """k = Gather (past, zero)  v = Gather (past, one)
        y, new_k, new_v = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, x, x, b, , , k, v)
        both = Concat <axis = 0> (new_k, new_v)  cache = Unsqueeze (both, first)""",
        """k = Gather (past, zero)  v = Gather (past, one)  cache = Neg (past)
        y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, k, v, b)""",
    ],
)
def test_fused_attention_with_a_cache(body):
    proto = models.model(
        f"(float[1, 3, 8] x, float[2, 1, 2, P, 4] past) => (float[1, 3, 8] y, float[A, B, 2, T, 4] cache) {{ {body} }}",
        **{"w": weight(8, 24), "b": weight(24), "zero": np.int64(0), "one": np.int64(1), "first": integers(0)},
    )
    feed = {"x": normal(1, 3, 8), "past": normal(2, 1, 2, 5, 4)}
    lowered(with_domain(proto), feed, "Attention MultiHeadAttention", ["past:2x1x2x1x4..2x1x2x2x4..2x1x2x9x4"])


@pytest.mark.parametrize(
    ("shape", "attributes", "places"),
    [
        ((2, 3, 16), "interleaved = 0", [[0, 1, 2], [5, 3, 8]]),
        ((2, 2, 3, 8), "interleaved = 1", [4]),
        ((2, 3, 24), "num_heads = 2, rotary_embedding_dim = 8", [[0, 1, 2], [5, 3, 8]]),
    ],
)
def test_fused_rotary_embedding(shape, attributes, places):
    kind = f"float{list(shape)}"
    proto = models.model(
        f"({kind} x) => ({kind} y) {{ y = com.microsoft.RotaryEmbedding <{attributes}> (x, places, cosines, sines) }}",
        **{"places": np.int64(places), "cosines": weight(9, 4), "sines": weight(9, 4, seed=1)},
    )
    lowered(with_domain(proto), {"x": normal(*shape)}, "RotaryEmbedding")


def test_fused_embeddings_hand_their_lengths_to_attention():
    proto = models.model(
        """(int32[N, L] ids, int32[N, L] mask) => (float[N, L, 8] y) {
            e, lengths = com.microsoft.EmbedLayerNormalization (ids, ids, words, places, words, b, b, mask)
            y = com.microsoft.Attention <num_heads = 2> (e, w, bias, lengths)
        }""",
        11,
        **{"words": weight(9, 8), "places": weight(16, 8), "b": weight(8), "w": weight(8, 24), "bias": weight(24)},
    )
    feed = {"ids": np.int32([[3, 1, 4, 0], [8, 2, 6, 5]]), "mask": np.int32([[1, 1, 1, 0], [1] * 4])}
    lowered(with_domain(proto), feed, "Attention", ["ids:1x2..2x4..4x16"])


def test_a_model_that_onnxruntime_optimized_is_quantized():
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    ort.InferenceSession("model.onnx", options, providers=["CPUExecutionProvider"])
    result = trtkit.quantize("fused.onnx", "int8.onnx", data=[normal(8, 3, 16, 16)])
    assert result.rewrites["onnxruntime's fused operators"] == 2
    assert result.int8.layers >= 3
    feed = {"input": normal(2, 3, 16, 16)}
    assert models.error(models.run("int8.onnx", feed)["logits"], models.run("model.onnx", feed)["logits"]) < 0.05


def test_an_integer_bias():
    steps = np.linspace(0.01, 0.02, 8)
    proto = models.model(
        """(float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {
            q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)
            w = DequantizeLinear <axis = 0> (wq, ws, wz)  b = DequantizeLinear <axis = 0> (bq, bs)
            y = Conv (d, w, b)
        }""",
        13,
        **{"s": np.float32(0.03), "z": np.int8(0), "ws": steps, "wz": np.zeros(8, np.int8), "bs": steps * 0.03},
        wq=(weight(8, 8, 1, 1) * 50).astype(np.int8),
        bq=np.arange(-4000, 4000, 1000, dtype=np.int32),
    )
    assert lowered(proto, {"x": normal(1, 8, 4, 4)}, "").ops.count("DequantizeLinear") == 2


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice (order, zero, few, one)",
        "y = Slice (order, minus_few, end, one)",
        "flipped = Slice (order, minus_one, start, one, minus_one)  y = Slice (flipped, zero, few, one)",
        "row = Gather (order, first)  best = Slice (row, zero, few)  y = Unsqueeze (best, zero)",
        "picked = GatherElements <axis = 1> (table, order)  y = Slice (picked, zero, few, one)",
        "y, rest = Split <axis = 1> (order, parts)",
        "kinds = Mod (order, few)  mixed = Add (kinds, table)  y = Slice (mixed, minus_few, end, one)",
        "column = Transpose (order)  best = Slice (column, zero, few, zero)  y = Transpose (best)",
        "flat = Reshape (order, count)  best = Slice (flat, zero, few)  y = Unsqueeze (best, zero)",
        """column = Unsqueeze (order, minus_one)  wide = Expand (column, boxes)  best = Slice (wide, zero, few, one)
        y = ReduceMax <axes = [2], keepdims = 0> (best)""",
    ],
)
def test_a_sort_of_which_few_are_used(body):
    numbers = {"zero": 0, "one": 1, "few": 30, "minus_few": -30, "minus_one": -1, "end": 2**63 - 1, "start": -(2**63)}
    proto = models.model(
        f"""(float[1, 5000] x) => (int64[1, 30] y) {{
            count = Shape <start = 1> (x)  values, order = TopK (x, count)  {body}
        }}""",
        first=np.int64(0),
        table=np.arange(5000)[None] * 2,
        parts=integers(30, 4970),
        boxes=integers(1, 5000, 4),
        **{name: integers(number) for name, number in numbers.items()},
    )
    feed = {"x": np.random.default_rng(0).permutation(5000).astype(np.float32)[None]}
    assert lowered(proto, feed, "").record.rewrites == {"long sorts": 1}


@pytest.mark.parametrize(
    "body",
    [
        "rest, y = Split <axis = 1> (values, parts)",
        "grid = Reshape (values, rows)  y = Slice (grid, zero, few, one)",
        "total = CumSum (values, axis)  y = Slice (total, minus_few, end, one)",
    ],
)
def test_a_sort_of_which_more_is_used_than_it_seems_is_not_shortened(body):
    numbers = {"all": 5000, "zero": 0, "one": 1, "few": 30, "minus_few": -30, "end": 2**63 - 1}
    proto = models.model(
        f"(float[1, 5000] x) => (float[A, B] y) {{ values, order = TopK (x, all)  {body} }}",
        **{"parts": integers(30, 4970), "rows": integers(50, 100), "axis": np.int64(1)},
        **{name: integers(number) for name, number in numbers.items()},
    )
    with pytest.raises(trtkit.InputError, match="it keeps 5000 values"):
        build(proto)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("t = Transpose (x)  y = Cast <to = 1> (t)", "float"),
        ("t = Transpose (x)  y = Concat <axis = 0> (t, k)", "uint8"),
        ("a = Add (x, k)  b = Sub (k, a)  y = Mul (b, x)", "uint8"),
        ("f = Cast <to = 1> (x)  h = Sqrt (f)  b = Cast <to = 2> (h)  y = Greater (b, k)", "bool"),
        ("y = Cast <to = 7> (x)", "int64"),
    ],
)
def test_bytes_inside_a_graph(body, kind):
    proto = models.model(f"(uint8[4, 4] x) => ({kind}[A, B] y) {{ {body} }}", k=np.uint8([[1, 9, 100, 250]]))
    lowered(proto, {"x": np.arange(0, 256, 16, dtype=np.uint8).reshape(4, 4)}, "")


def test_an_operator_that_the_parser_lacks_is_written_as_onnx_defines_it():
    proto = models.model("(float[9, 3] x) => (float[4, 5] y) { y = CenterCropPad (x, size) }", 18, size=integers(4, 5))
    lowered(proto, {"x": normal(9, 3)}, "CenterCropPad")


def test_an_operator_that_the_parser_lacks_is_folded_if_it_reads_constants():
    proto = models.model("(float[2, 3] x) => (float[2, 3] y) { d = Det (m)  y = Add (x, d) }", m=weight(2, 3, 2, 2))
    lowered(proto, {"x": normal(2, 3)}, "Det")


@pytest.mark.parametrize(
    "call",
    [
        'Gelu <approximate = "tanh"> (x)',
        "Mish (x)",
        "RMSNormalization <epsilon = 0.5> (x, gain)",
        "GroupNormalization <num_groups = 2> (x, gain, gain)",
        "RotaryEmbedding <num_heads = 2> (x, table, table, places)",
    ],
)
def test_newer_operators_build_on_a_parser_that_lacks_them(monkeypatch, call):
    lacking = {call.split()[0]}
    monkeypatch.setattr("trtkit.pipeline.prepare.implemented_ops", lambda _, every: every - lacking)
    weights = {"gain": weight(8), "table": weight(8, 2), "places": np.arange(8)[None]}
    proto = models.model(f"(float[N, 8, 8] x) => (float[N, 8, 8] y) {{ y = {call} }}", 23, **weights)
    shapes = ["1x8x8..2x8x8..4x8x8"] if "Normalization" in call else []
    assert lowered(proto, {"x": normal(1, 8, 8)}, call.split()[0], shapes).record.rewrites["newer operators"] == 1


def test_a_definition_is_expanded_when_the_node_leaves_out_an_optional_output():
    proto = models.model("(float[2, 3] x, int64[2] labels) => (float y) { y = SoftmaxCrossEntropyLoss (x, labels) }")
    lowered(proto, {"x": normal(2, 3), "labels": np.array([2, 0], np.int64)}, "SoftmaxCrossEntropyLoss")
