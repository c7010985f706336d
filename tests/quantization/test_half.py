import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support import half_cases, models
from trtkit.core.arrays import peak
from trtkit.execution.half_simulation import simulate_half
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import constant, tensors
from trtkit.graph.inference import infer_types
from trtkit.graph.opsets import opset_of, upgrade
from trtkit.quantization.formats import FORMATS, FP16
from trtkit.quantization.half_conversion import convert_half
from trtkit.quantization.half_plan import nodes_for_fp32
from trtkit.quantization.half_ranges import observed_tensors

TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
TOLERANCE = {"fp16": 0.005, "bf16": 0.04}
FLOAT = ir.DataType.FLOAT
both = pytest.mark.parametrize("half", TYPES)


def plan_half(model, half, peaks, **choices):
    return nodes_for_fp32(model, FORMATS[half], peaks, **choices)


def plan_for(model, half, feed, **choices):
    peaks = {name: peak(array) for name, array in OnnxRunner(model, observed_tensors(model)).run(feed).items()}
    return plan_half(model, half, peaks, **choices)


def convert(model, half, plan):
    """Converts, and checks what holds for every model."""
    before = ir.to_proto(model)
    typed = convert_half(model, FORMATS[half], plan)
    assert ir.to_proto(model) == before
    onnx.checker.check_model(ir.to_proto(typed), full_check=True)
    infer_types(typed)
    for old, new in zip(
        [*model.graph.inputs, *model.graph.outputs], [*typed.graph.inputs, *typed.graph.outputs], strict=True
    ):
        assert (old.name, old.dtype) == (new.name, new.dtype)
    assert set(tensors(model)) <= set(tensors(typed))
    return typed


def error_of(typed, model, feed):
    with np.errstate(invalid="ignore"):
        return models.error(OnnxRunner(simulate_half(typed)).run(feed)["y"], OnnxRunner(model).run(feed)["y"])


def node(model, name):
    return next(node for node in model.graph.all_nodes() if node.name == f"{name}_node")


@both
def test_a_cnn_is_half_throughout_with_two_casts(load, half):
    model, feed = load(models.cnn()), {"input": models.normal(2, 3, 16, 16)}
    assert observed_tensors(model) == ["input", "stem", "conv1", "conv2", "sum", "logits"]
    assert plan_for(model, half, feed) == {}
    typed = convert(model, half, {})
    assert [node.op_type for node in typed.graph].count("Cast") == 2
    assert {name: value.dtype for name, value in typed.graph.initializers.items()} == dict.fromkeys(
        model.graph.initializers, TYPES[half]
    )
    got = OnnxRunner(simulate_half(typed), ["conv1", "logits"]).run(feed)
    np.testing.assert_array_equal(got["conv1"], got["conv1"].astype(TYPES[half].numpy()).astype(np.float32))
    assert 0 < models.error(got["logits"], OnnxRunner(model).run(feed)["logits"]) < TOLERANCE[half]


def test_the_simulation_overflows_like_the_hardware(load):
    proto, feed, _ = half_cases.square()
    assert np.isinf(OnnxRunner(simulate_half(convert(load(proto), "fp16", {}))).run(feed)["y"]).all()


@pytest.mark.parametrize("case", half_cases.OVERFLOWS)
def test_the_plan_keeps_exactly_the_nodes_at_risk(load, case):
    proto, feed, at_risk = case()
    model = load(proto)
    plan = plan_for(model, "fp16", feed)
    assert set(plan) == at_risk
    assert error_of(convert(model, "fp16", plan), model, feed) < 0.002


@pytest.mark.parametrize("case", [half_cases.layer_norm, half_cases.epsilon])
def test_the_simulation_shows_what_plain_fp16_breaks(load, case):
    proto, feed, _ = case()
    model = load(proto)
    assert not error_of(convert(model, "fp16", {}), model, feed) < 0.5


def test_a_huge_constant_saturates_where_half_is_forced(load):
    typed = convert(load(half_cases.mask()[0]), "fp16", {})
    assert constant(typed.graph.initializers["fill"]) == -65504


@pytest.mark.parametrize("case", [half_cases.layer_norm, half_cases.mask, half_cases.epsilon])
def test_risks_are_seen_in_harmless_data_or_none(load, case):
    proto, feed, at_risk = case()
    model = load(proto)
    assert set(plan_half(model, "fp16", {})) == at_risk
    assert set(plan_for(model, "fp16", {name: np.ones_like(array) for name, array in feed.items()})) == at_risk


def test_bf16_minds_only_the_very_largest_mask(load):
    assert plan_half(load(half_cases.mask()[0]), "bf16", {}) == {}
    proto, _, at_risk = half_cases.mask(np.finfo(np.float32).min)
    assert set(plan_half(load(proto), "bf16", {})) == at_risk


def test_headroom_and_faint_tensors(load):
    model = load(models.cnn())
    calm = dict.fromkeys(observed_tensors(model), 1.0)
    assert plan_half(model, "fp16", calm | {"conv2": 10_000}) == {}
    assert set(plan_half(model, "fp16", calm | {"conv2": 30_000})) == {"conv2_node", "sum_node"}
    assert set(plan_half(model, "fp16", calm | {"conv1": 1e-6})) == {"conv1_node", "relu1_node", "conv2_node"}
    assert plan_half(model, "bf16", {"conv2": 1e9}) == {}


def test_keep_and_only(load):
    model = load(models.cnn())
    plan = plan_half(model, "fp16", {}, keep=["conv1_node", "conv2_node"])
    assert plan == {
        "conv1_node": "kept on request",
        "relu1_node": "between FP32 nodes",
        "conv2_node": "kept on request",
    }
    assert tensors(convert(model, "fp16", plan))["relu1"].dtype == FLOAT
    typed = convert(model, "fp16", plan_half(model, "fp16", {}, only=["conv1_node"]))
    assert [name for name in tensors(model) if tensors(typed)[name].dtype != FLOAT] == ["conv1"]


@both
def test_shape_arithmetic_casts_and_resize_scales(load, half):
    proto = models.model(
        """(float[1, 1, 2, W] x, uint8[1] offset) => (float[1, 1, 2, V] y, float[1, 1, 4, U] z, int64[1] n) {
            shape = Shape (x)
            sizes = Cast <to = 1> (shape)
            doubled = Mul (sizes, wider)
            target = Cast <to = 7> (doubled)
            same = Cast <to = 1> (x)
            byte = Cast <to = 1> (offset)
            ones = ConstantOfShape <value = float[1] {1}> (shape)
            zeros = ConstantOfShape (shape)
            sum = Sum (same, byte, ones, zeros)
            y = Resize (sum, , , target)
            scales = Concat <axis = 0> (two_ones, two_twos)
            z = Resize (sum, , scales)
            n = Shape <start = 3> (y)
        }""",
        wider=[1.0, 1.0, 1.0, 2.0],
        two_ones=[1.0, 1.0],
        two_twos=[2.0, 2.001],
    )
    model, feed = load(proto), {"x": models.normal(1, 1, 2, 2049), "offset": np.array([3], np.uint8)}
    plan = plan_for(model, half, feed)
    assert set(plan) == {"sizes_node", "doubled_node", "target_node", "scales_node"}
    typed = convert(model, half, plan)
    assert {tensors(typed)[name].dtype for name in ("same", "byte", "ones", "zeros", "sum")} == {TYPES[half]}
    got = OnnxRunner(simulate_half(typed)).run(feed)
    assert (got["n"].tolist(), got["z"].shape[3]) == ([4098], 4100)
    assert error_of(typed, model, feed) < TOLERANCE[half]


@both
def test_subgraphs_read_outer_tensors(load, half):
    proto = models.model(
        """(float[4, 32] x, bool c) => (float[4, 32] y) {
            outer = MatMul (x, w)
            chosen = If (c) <
                then_branch = g1 () => (float[4, 32] a) { inner = MatMul (outer, w)  a = Add (inner, x) },
                else_branch = g2 () => (float[4, 32] b) { b = Neg (outer) }>
            y = Loop (three, , chosen) <body = g3 (int64 i, bool go, float[4, 32] s) => (bool on, float[4, 32] t) {
                on = Identity (go)
                t = Add (s, outer)
            }>
        }""",
        w=models.weight(32, 32),
        three=3,
    )
    model = load(proto)
    typed = convert(model, half, plan_half(model, half, {}))
    assert {node.outputs[0].dtype for node in typed.graph.all_nodes() if node.op_type == "MatMul"} == {TYPES[half]}
    for condition in (True, False):
        assert 0 < error_of(typed, model, {"x": models.normal(4, 32), "c": np.array(condition)}) < TOLERANCE[half]
    assert len(plan_half(model, half, {}, keep=["chosen_node"])) == 3


def test_a_plugin_gets_fp32(load):
    model = load(models.model("(float[2] x) => (float[2] y) { a = Relu (x)  b = My_TRT (a)  y = Relu (b) }"))
    plan = plan_half(model, "fp16", {})
    assert plan["b_node"] == "plugin"
    typed = convert_half(model, FP16, plan)
    assert (tensors(typed)["a"].dtype, node(typed, "b").inputs[0].dtype) == (TYPES["fp16"], FLOAT)


def test_a_detector_keeps_its_coordinates_in_bf16(load):
    proto = models.model(
        """(float[80, 32] x) => (float[80, 4] y) {
            raw = MatMul (x, w)
            offsets = Sigmoid (raw)
            cells = Add (offsets, grid)
            boxes = Mul (cells, stride)
            y = Concat <axis = 1> (boxes, offsets)
        }""",
        w=models.weight(2, 32).T,
        grid=np.arange(80.0)[:, None] - 0.5,
        stride=8.0,
    )
    model, feed = load(proto), {"x": models.normal(80, 32)}

    def pixels_off(plan):
        return np.abs(OnnxRunner(convert(model, "bf16", plan)).run(feed)["y"] - models.run(proto, feed)["y"]).max()

    assert pixels_off({}) > 1
    assert pixels_off(plan_for(model, "bf16", feed)) < 0.1
    assert "raw_node" not in plan_for(model, "bf16", feed)


@both
@pytest.mark.parametrize("kept", [(), ("a_node",), ("a_node", "b_node")])
def test_qdq_pairs_take_the_type_of_their_consumers(load, half, kept):
    scales = np.float32([1e-12, *np.linspace(0.007, 0.009, 31)])
    proto = models.model(
        """(float[4, 32] x) => (float[4, 32] y) {
            even = Mul (x, factors)
            q = QuantizeLinear (even, scale, zero)  d = DequantizeLinear (q, scale, zero)
            qw = QuantizeLinear <axis = 1> (w, scales, zeros)  dw = DequantizeLinear <axis = 1> (qw, scales, zeros)
            a = MatMul (d, dw)
            b = MatMul (d, dw)
            y = Add (a, b)
        }""",
        factors=np.linspace(0.5, 1, 32),
        scale=0.03,
        zero=np.int8(0),
        w=models.weight(32, 32),
        scales=scales,
        zeros=np.zeros(32, np.int8),
    )
    model = load(proto)
    typed = convert(model, half, kept)
    assert opset_of(typed) == {"fp16": 19, "bf16": 22}[half]
    for name in "ab":
        wanted = FLOAT if f"{name}_node" in kept else TYPES[half]
        for value in node(typed, name).inputs:
            dq = value.producer()
            q = dq.inputs[0].producer()
            assert (q.op_type, dq.op_type) == ("QuantizeLinear", "DequantizeLinear")
            assert q.inputs[1] is dq.inputs[1]
            assert value.dtype == q.inputs[0].dtype == q.inputs[1].dtype == wanted
        assert q.inputs[0].is_initializer()
        stored = constant(q.inputs[1]).astype(np.float32)
        assert (stored >= scales).all() and (stored[1:] < scales[1:] * 1.01).all()
    assert tensors(typed)["even"].dtype == (FLOAT if kept else TYPES[half])
    assert error_of(typed, model, {"x": models.normal(4, 32)}) < 0.03


def test_stored_integers_get_the_nearest_scale(load):
    text = "(float[2] x) => (float[2] y) { d = DequantizeLinear <axis = 0> (w, s)  y = Mul (x, d) }"
    typed = convert(load(models.model(text, w=np.int8([1, 1]), s=[1.0001, 1e-12])), "fp16", {})
    assert constant(node(typed, "d").inputs[1]).tolist() == [1, 2**-24]


@both
def test_tensorrt_builds_ops_whose_half_types_it_lacks(load, half):
    trt = pytest.importorskip("tensorrt_rtx")
    proto = models.model(
        """(float[1, 8, 6, 6] x) => (float[1, 8, 1, 1] y) {
            a = Conv (x, w)  b = Celu (a)  c = HardSwish (b)  d = Mish (c)
            e = MeanVarianceNormalization <axes = [0, 2, 3]> (d)
            f = ConvTranspose (e, w)  g = LpNormalization <axis = 1> (f)  y = GlobalLpPool (g)
        }""",
        opset=18,
        w=models.weight(8, 8, 3, 3),
    )
    model = load(proto)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(ir.to_proto(convert(model, half, plan_half(model, half, {}))).SerializeToString())
    assert builder.build_serialized_network(network, builder.create_builder_config()) is not None


STEPS = [
    "Relu ({0})", "Tanh ({0})", "Add ({0}, {1})", "Sub ({0}, {1})", "Mul ({0}, {1})", "Max ({0}, {1})",
    "MatMul ({0}, w)", "Gemm <transB = 1> ({0}, w, b)", "Softmax <axis = 1> ({0})", "Transpose ({0})",
    "Cast <to = 1> ({0})", "Identity ({0})", "Mul ({0}, b)", "Clip ({0}, low)",
]  # fmt: skip


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_random_fp32_nodes(load, seed):
    random = np.random.default_rng(seed)
    names, lines = ["x"], []
    for index in range(random.integers(2, 12)):
        lines.append(f"t{index} = " + random.choice(STEPS).format(names[-1], random.choice(names)))
        names.append(f"t{index}")
    text = f"(float[8, 8] x) => (float[8, 8] y, float[8, 8] t0) {{ {' '.join(lines)} y = Add ({names[-1]}, b) }}"
    opset, half = int(random.choice([11, 13, 17, 20])), str(random.choice(list(TYPES)))
    proto = models.model(text, opset, w=models.weight(8, 8), b=models.normal(8), low=-0.5)
    model, feed = load(proto), {"x": models.normal(8, 8, seed=seed)}
    assert models.error(OnnxRunner(upgrade(model, 22)).run(feed)["y"], models.run(proto, feed)["y"]) < 1e-5
    plan = plan_for(model, half, feed, keep=[node.name for node in model.graph if random.random() < 0.3])
    typed = convert(model, half, plan)
    assert all(node.outputs[0].dtype == FLOAT for node in typed.graph if node.name in plan)
    assert error_of(typed, model, feed) < TOLERANCE[half]


@pytest.mark.parametrize(("fill", "measured"), [(-np.inf, False), (-9.0, True)])
def test_a_sum_with_a_mask_is_as_large_as_the_scores(load, fill, measured):
    text = "(float[4] x, bool[4] seen) => (float[4] y) { bias = Where (seen, zero, fill)  y = Add (x, bias) }"
    assert ("y" in observed_tensors(load(models.model(text, zero=0.0, fill=fill)))) == measured
