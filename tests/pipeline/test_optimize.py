"""The optimizer as a user meets it."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtkit
from tests.support import encoders, models, quantizing
from tests.support.rewriting import patches_and_split
from tests.support.stored import unpacked
from trtkit.graph.passes import PASSES, Pass
from trtkit.pipeline.optimize import optimize
from trtkit.pipeline.prepare import prepare
from trtkit.quantization.dialect import TYPED
from trtkit.spec.build import BuildSpec

pytestmark = pytest.mark.usefixtures("workdir")

TOKENS, PICTURES = encoders.tokens(24), {"input": models.normal(24, 3, 32, 32)}
CASES = {"bert": (encoders.bert, TOKENS), "split": (patches_and_split, PICTURES)}
PLAIN = trtkit.BuilderOptions(optimize=False)


def quantize(case, options=None, data=True, **precision):
    make, feed = CASES[case]
    source = models.save(make(), f"{case}.onnx")
    return trtkit.quantize(
        source,
        "out.onnx",
        precision=trtkit.Precision(**precision),
        data=[feed] if data else None,
        options=options or trtkit.BuilderOptions(),
    )


def tensors(path):
    return {name for node in onnx.load(path).graph.node for name in node.output}


def test_an_old_export_of_bert_needs_no_fp32(cli):
    models.save(encoders.bert(batch=2), "bert.onnx")
    assert "LayerNorm: 3, GELU: 1, attention masks: 1" in " ".join(cli("build", "bert.onnx", "--fp16").out.split())
    record = trtkit.build("bert.onnx", precision=trtkit.Precision(fp16=True)).record
    assert not record.fp32_nodes and record.accuracy.error < 0.01
    assert cli("build", "bert.onnx", "--fp16", "--no-optimize", "--json").json["result"]["record"]["fp32_nodes"]


def swap_operands(rewriter):
    for node in rewriter.nodes("Concat"):
        first, second = node.inputs
        node.replace_input_with(0, second)
        node.replace_input_with(1, first)
    return 1


@pytest.mark.parametrize(("rewrite", "why"), [(swap_operands, "changes 'y'"), (lambda _: 1 // 0, "failed")])
def test_a_faulty_pass_is_dropped_and_the_others_are_kept(caplog, rewrite, why):
    spec = BuildSpec(models.save(patches_and_split(), Path("split.onnx")), data=[PICTURES])
    workload = optimize(spec, prepare(spec), TYPED, [Pass("nonsense", "nonsense", rewrite), *PASSES])
    assert workload.rewrites == {"patch embeddings": 1, "split convolutions": 1}
    assert f"nonsense is dropped, since it {why}" in caplog.text


def test_globs_name_the_users_nodes():
    result = quantize("split", int8=True, method="max", keep_float=["wide_node", "patches_*"])
    assert result.rewrites["split convolutions"] and {"wide_node", "patches_node"} == set(result.int8.float_nodes)
    assert sum(name.endswith("/weight/quantize") for name in tensors(result.model)) == 2
    result = quantize("bert", fp16=True, keep_fp32=["middle0_root_node"])
    assert result.fp32_nodes["middle0_root_node"] == result.fp32_nodes["middle0_mean_node"] == "kept on request"


def test_a_range_for_the_picture_serves_its_patches():
    model = onnx.load(quantize("split", int8=True, method="max", tensor_ranges={"input": 12.7}).model)
    first = next(node for node in model.graph.node if node.op_type == "QuantizeLinear")
    scale = next(each for each in model.graph.initializer if each.name == first.input[1])
    assert onnx.numpy_helper.to_array(scale) == pytest.approx(0.1)


@pytest.mark.parametrize("option", ["extra_outputs", "debug_tensors"])
def test_a_tensor_that_the_user_names_survives(option):
    result = quantize("bert", trtkit.BuilderOptions(**{option: ["middle0_variance"]}), fp16=True)
    assert result.rewrites["LayerNorm"] == 2 and "middle0_variance" in tensors(result.model)


def test_a_dump_has_the_tensors_that_the_optimizer_would_remove():
    source = models.save(encoders.bert(), "bert.onnx")
    precision = trtkit.Precision(int8=True, method="max")
    dump = trtkit.dump_tensors(
        source, "dump", tensors=["erf0"], runtime="onnxruntime", precision=precision, data=[TOKENS]
    )
    assert [each.name for each in dump.tensors] == ["erf0"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("written_with", [None, PLAIN])
def test_one_cache_serves_the_model_however_it_is_optimized(case, written_with):
    first = quantize(case, written_with, int8=True, calib_cache="model.cache")
    want = models.run(first.model, CASES[case][1])
    second = quantize(case, None if written_with else PLAIN, data=False, int8=True, calib_cache="model.cache")
    assert (second.int8.source, second.int8.repairs) == ("cache", first.int8.repairs) and first.int8.repairs
    for name, array in models.run(second.model, CASES[case][1]).items():
        assert models.error(array, want[name]) < 2e-3


@pytest.mark.parametrize("case", CASES)
def test_a_cache_from_before_the_optimizer_gives_the_answers_that_it_gave(case):
    shutil.copytree(unpacked("version-1") / "unoptimized", ".", dirs_exist_ok=True)
    result = trtkit.quantize(
        f"{case}.onnx", "out.onnx", precision=trtkit.Precision(int8=True, calib_cache=f"{case}.cache")
    )
    assert result.rewrites and result.int8.source == "cache" and "weight rounding" in result.int8.repairs
    with np.load(f"{case}.npz") as stored:
        feed = {name: stored[name] for name in stored if name != "expected"}
        (got,), (exact,) = (models.run(path, feed).values() for path in (result.model, f"{case}.onnx"))
        assert models.error(got, stored["expected"]) < 0.2 * models.error(exact, stored["expected"])


def split_after_uneven_channels(kind):
    """A layer that the optimizer splits, behind one that can take up a rescaling of its input."""
    gains = np.logspace(-1.5, 1.5, 64, dtype=np.float32)
    if kind == "split convolutions":
        text = """(float[N, 64, 4, 4] x) => (float[N, 64, 4, 4] y) {
            spread = Conv (x, w0)  active = Relu (spread)  wide = Conv (active, w1)
            a, b = Split <axis = 1> (wide)  y = Concat <axis = 1> (b, a)
        }"""
        w0, w1 = models.weight(64, 64, 1, 1), models.weight(64, 64, 1, 1, seed=1)
        proto = models.model(text, w0=w0 * gains[:, None, None, None], w1=w1 / gains[:, None, None])
        return proto, models.normal(32, 64, 4, 4)
    text = """(float[N, 6, 64] x) => (float[N, 2, 6, 96] y) {
        normed = LayerNormalization (x, gains)  product = MatMul (normed, w)  parts = Reshape (product, shape)
        stacked = Transpose <perm = [2, 0, 3, 1, 4]> (parts)
        q = Gather (stacked, zero)  k = Gather (stacked, one)  v = Gather (stacked, two)
        y = Concat <axis = -1> (v, q, k)
    }"""
    numbers = {"shape": [-1, 6, 3, 2, 32], "zero": 0, "one": 1, "two": 2}
    proto = models.model(text, gains=gains, w=models.weight(64, 192) / gains[:, None], **numbers)
    return proto, models.normal(32, 6, 64)


@pytest.mark.parametrize(
    ("kind", "format", "most"),
    [("split convolutions", "int8", 0.03), ("split projections", "int8", 0.03), ("split projections", "int4", 0.15)],
)
def test_the_input_of_a_split_layer_is_rescaled(kind, format, most):
    proto, data = split_after_uneven_channels(kind)
    got = quantizing.quantize(Path(), proto, data, format=format)
    assert got.result.rewrites[kind] == 1
    assert "channel rescaling" in getattr(got.result, format).repairs
    assert quantizing.error_on(got, {"x": data}) < most


@pytest.mark.parametrize(("max_error", "form"), [(None, "Tanh"), (1e-4, "Erf")])
def test_a_rewrite_that_is_not_exact_stays_only_if_the_gate_has_room_for_it(machine, max_error, form):
    machine.install("8.6")
    source, check = models.save(encoders.bert(batch=8), "bert.onnx"), trtkit.Check(max_error=max_error)
    record = trtkit.build(source, precision=trtkit.Precision(fp16=True), data=[encoders.tokens(32)], check=check).record
    assert {node.op_type for node in machine.engines[-1].model.graph.node} & {"Tanh", "Erf"} == {form}
    assert ("GELU epilogues" in record.rewrites) == (form == "Tanh")
