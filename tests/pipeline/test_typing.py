"""Precision in the graph, or by the builder's flags."""

import onnx
import pytest

import trtkit
from tests.support import encoders, models
from tests.support.builds import FEED, IMAGES, INT8, int8_layers
from tests.support.machine import Refusal
from tests.support.rewriting import BATCHES, attention, detector

pytestmark = pytest.mark.usefixtures("workdir")


def test_what_tensorrt_8_is_told(machine):
    """It has no strong typing, so it gets the portable graph, flags, and the layers to pin."""
    machine.install("8.6")
    precision = trtkit.Precision(int8=True, fp16=True, method="max", keep_fp32=["stem_node"])
    trtkit.build("model.onnx", precision=precision, data=[FEED])
    [engine] = machine.engines
    assert engine.flags == {"INT8", "FP16", "OBEY_PRECISION_CONSTRAINTS", "TF32"}
    assert engine.pinned.keys() & {node.name for node in engine.model.graph.node} == {"stem_node"}
    assert engine.model.opset_import[0].version <= 17
    assert int8_layers(engine.model) == {"conv1_node", "conv2_node"}
    assert "Cast" not in {node.op_type for node in engine.model.graph.node}


@pytest.mark.parametrize(
    ("release", "optimize", "half"), [("8.6", True, True), ("8.6", False, False), ("10.3", False, True)]
)
def test_tensorrt_8_never_gets_pins_beside_fp16_and_int8_products(machine, caplog, release, optimize, half):
    machine.install(release)
    record = trtkit.build(
        models.save(encoders.bert(batch=8), "bert.onnx"),
        precision=trtkit.Precision(int8=True, fp16=True, method="max"),
        data=[encoders.tokens(8)],
        options=trtkit.BuilderOptions(optimize=optimize),
    ).record
    [engine] = machine.engines
    assert ("FP16" in engine.flags, "FP16" in record.precision, "without FP16" not in caplog.text) == (half,) * 3
    assert ("FLOAT" in engine.pinned.values()) == (release == "10.3")


@pytest.mark.parametrize(
    ("release", "head", "int8", "pinned"),
    [("8.6", 32, True, True), ("8.6", 64, True, False), ("8.6", 32, False, False), ("10.3", 32, True, False)],
)
def test_tensorrt_8_gets_float_attention_beside_int8_pinned_to_fp16(machine, release, head, int8, pinned):
    machine.install(release)
    precision = trtkit.Precision(int8=int8, fp16=True, **({"method": "max"} if int8 else {}))
    trtkit.build(
        models.save(encoders.bert(head=head, batch=8), "b.onnx"), precision=precision, data=[encoders.tokens(8)]
    )
    halves = {name for name, kind in machine.engines[-1].pinned.items() if kind == "HALF"}
    block = {f"{name}_node" for name in ("q0_cut", "k0_heads", "scores0", "context0", "joined0")}
    assert (block <= halves and not halves & {"q0_product_node", "weights0_node"}) if pinned else not halves


@pytest.mark.parametrize(("shape", "int8", "rank"), [("8x17x128", False, 4), (BATCHES, False, 3), (BATCHES, True, 3)])
def test_tensorrt_8_gets_attention_on_three_axes_if_the_batch_varies(machine, shape, int8, rank):
    machine.install("8.6")
    source, precision = models.save(attention(), "a.onnx"), trtkit.Precision(int8=int8, fp16=True)
    trtkit.build(source, precision=precision, data=models.normal(24, 17, 128), shapes={"x": shape})
    graph = onnx.shape_inference.infer_shapes(built := machine.engines[-1].model).graph
    makers = {node.output[0]: node for node in graph.node}
    product = next(node for node in graph.node if node.name == "context_node")
    assert [makers[name].op_type == "DequantizeLinear" for name in product.input] == [int8, int8]
    weights = next(each for each in graph.value_info if each.name == product.input[0])
    assert len(weights.type.tensor_type.shape.dim) == rank
    feed = {"x": models.normal(3, 17, 128, seed=1)}
    assert models.error(models.run(built, feed)["y"], models.run(source, feed)["y"]) < (0.05 if int8 else 1e-5)


@pytest.mark.parametrize("shape", ["8x17x128", BATCHES])
def test_float_attention_on_three_axes_is_not_pinned(machine, shape):
    machine.install("8.6")
    source, precision = models.save(attention(), "a.onnx"), trtkit.Precision(int8=True, keep_float=["p_node"])
    trtkit.build(source, precision=precision, data=models.normal(24, 17, 128), shapes={"x": shape})
    assert bool(machine.engines[-1].pinned) == (shape != BATCHES)


FP16 = trtkit.Precision(fp16=True)


@pytest.mark.parametrize(
    ("release", "precision", "strong"),
    [
        ("10.3", FP16, False),
        ("10.11", trtkit.Precision(int8=True, fp16=True, method="max"), False),
        ("10.3", trtkit.Precision(bf16=True), True),
        ("10.12", FP16, True),
        ("11.4", FP16, True),
    ],
)
def test_each_release_is_built_in_the_way_that_it_does_best(machine, caplog, release, precision, strong):
    machine.install(release)
    record = trtkit.build("model.onnx", precision=precision, data=[FEED]).record
    [engine] = machine.engines
    assert (engine.strongly_typed, "FP16" in engine.flags, record.precision) == (strong, not strong, precision.label)
    assert "failed" not in caplog.text


@pytest.mark.parametrize("stage", ["parser", "builder"])
@pytest.mark.parametrize(("release", "first"), [("10.3", "builder flags"), ("10.16", "strong typing")])
def test_where_one_way_fails_the_other_is_tried_and_named(build, machine, release, first, stage):
    def refuse(strongly_typed):
        if strongly_typed == (first == "strong typing"):
            raise Refusal("no kernel for Frobnicate")

    machine.install(release)
    if stage == "parser":
        machine.on_parse(lambda model, strongly_typed: refuse(strongly_typed))
    else:
        machine.on_build(lambda engine: refuse(engine.strongly_typed))
    done = build("--fp16")
    assert machine.engine("model.trt").strongly_typed == (first == "builder flags")
    assert all(part in " ".join(done.err.split()) for part in (f"since {first} failed", "Frobnicate"))
    assert (done.record.precision, done.record.accuracy.ran_on) == ("FP16", "engine")


@pytest.mark.parametrize(("release", "tries"), [("8.6", 1), ("10.16", 2), ("11.4", 1)])
def test_a_model_that_fails_in_every_way_gets_the_first_error(cli, machine, release, tries):
    @machine.install(release).on_build
    def refuse(engine):
        raise Refusal(f"failure {len(machine.engines)}")

    done = cli("build", "model.onnx", "--fp16")
    assert (done.code, len(machine.engines)) == (1, tries)
    assert "failure 1" in done.err and ("builder flags too" in done.err) == (tries == 2)


def test_dla_takes_flags_while_there_are_any(build, cli, machine):
    machine.install("10.3")
    build("--fp16", "--dla-core", 0)
    assert "FP16" in machine.engines[-1].flags and not machine.engines[-1].parser_flags
    assert "--calibrator native" in cli("build", "model.onnx", "--int8", "--dla-core", 0).err


@pytest.mark.parametrize("flags", [("--fp16",), ("--fp16", *INT8, *IMAGES)])
def test_dla_on_11_is_strongly_typed(build, machine, flags):
    """NVIDIA's "Strongly Typed Networks for DLA", of 11.4.1."""
    machine.install("11.4")
    build(*flags, "--dla-core", 1, "--gpu-fallback")
    [engine] = machine.engines
    assert (engine.flags, engine.parser_flags) == ({"TF32", "GPU_FALLBACK"}, {"ADJUST_FOR_DLA"})
    assert (engine.layers["conv1_node"], engine.config.DLA_core) == ("HALF", 1)


@pytest.mark.parametrize("release", ["10.3", "10.16"])
def test_an_fp32_build_is_given_no_form_that_the_parser_misreads(build, machine, release):
    text = "(float[2, 3] x) => (float[2, 1] y) { y = ReduceLogSumExp (x, axes) }"
    machine.install(release)
    record = build(model=models.save(models.model(text, 18, axes=[1]), "sum.onnx")).record
    nodes = machine.engine("sum.trt").model.graph.node
    assert "ReduceLogSumExp" not in {node.op_type for node in nodes}
    assert {record.origins.get(node.name, (node.name,)) for node in nodes} == {("y_node",)}


@pytest.mark.parametrize(("release", "count"), [("8.6", 1), ("10.3", None)])
def test_a_detectors_rewrites_keep_the_pins_of_the_nodes_that_they_replace(machine, release, count):
    machine.install(release)
    kept = ["held_node", "best_node", "y_node"]
    precision, check = trtkit.Precision(fp16=True, keep_fp32=kept), trtkit.Check(gate=False)
    record = trtkit.build(models.save(detector(), "d.onnx"), precision=precision, check=check).record
    assert {"undone Concats", "folded Pads"} <= record.rewrites.keys()
    assert record.rewrites.get("Clips") == record.rewrites.get("long TopKs") == count
    [engine] = machine.engines
    nodes = [node for node in engine.model.graph.node if node.op_type in ("Clip", "Min", "TopK") or node.name in kept]
    nodes += [node for node in engine.model.graph.node if node.name == "held_node/at_least"]
    assert len(nodes) == 3 + 2 * bool(count) and {engine.pinned[node.name] for node in nodes} == {"FLOAT"}


@pytest.mark.parametrize(
    ("release", "width", "asked", "products", "half"),
    [
        ("8.6", 8, {}, False, True),
        ("8.6", 512, {}, True, False),
        ("10.3", 8, {}, True, True),
        ("8.6", 8, {"y_node": "int8"}, True, False),
    ],
)
def test_pins_cost_a_convolutional_model_its_int8_products_and_not_fp16(machine, release, width, asked, products, half):
    machine.install(release)
    text = """(float[2, 16, 8, 8] x) => (float[2, 36, C] y) {
        map = Conv (x, kernel)  flat = Reshape (map, rows)  tokens = Transpose <perm = [0, 2, 1]> (flat)
        bent = Tanh (tokens)  y = MatMul (bent, w)
    }"""
    proto = models.model(text, kernel=models.weight(16, 16, 3, 3), w=models.weight(16, width), rows=[2, 16, 36])
    precision = trtkit.Precision(int8=True, method="max", keep_fp32=["bent_node"], layer_precision=asked)
    given = {"precision": precision, "data": models.normal(8, 16, 8, 8), "check": trtkit.Check(gate=False)}
    record = trtkit.build(models.save(proto, "m.onnx"), **given).record
    built = machine.engines[-1].model
    pairs = sum(node.op_type == "DequantizeLinear" for node in built.graph.node)
    assert int8_layers(built) == {"map_node"} and pairs == 2 + 2 * products
    assert ("y_node" not in record.int8.float_nodes, "FP16" in machine.engines[-1].flags) == (products, half)
