"""FP8, INT4 and sparsity, through the commands and the real builder."""

from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import encoders, models
from tests.support.builds import IMAGES
from tests.support.lowering import with_domain
from tests.support.machine import H100, RTX_2080
from tests.support.quantizing import correlated, perceptron
from trtkit.core.results import Sparsity
from trtkit.runtime.cuda.driver import Gpu

pytestmark = pytest.mark.usefixtures("workdir")

A100 = Gpu("NVIDIA A100", "8.0", 40 << 30, 108)
DATA = ("--data", "data.npy")


@pytest.fixture(autouse=True)
def _perceptron(workdir):
    models.save(perceptron(), "mlp.onnx")
    np.save("data.npy", correlated(48))


@pytest.mark.parametrize("half", ["", "fp16", "bf16"])
@pytest.mark.parametrize(("format", "least"), [("fp8", 8.9), ("int4", 8.0)])
def test_an_encoder_builds_for_the_gpus_that_have_the_format(build, cli, given, format, least, half):
    np.savez("tokens.npz", **encoders.tokens(24))
    flags = (f"--{format}", f"--{half or 'no-fp16'}", "--no-gate", "--data", "tokens.npz")
    record = build(*flags, model=models.save(encoders.bert(), "bert.onnx")).record
    assert record.precision == f"{format}+{half}".strip("+").upper() and getattr(record, format).layers == 6
    gpus = record.target.compute_capabilities
    assert min(map(float, gpus)) == least and given().targets in ([f"SM{each.replace('.', '')}" for each in gpus], [])
    assert 0.005 < record.accuracy.error < 0.2
    assert cli("build", "bert.onnx", "--save-onnx", "saved.onnx", *flags, "--json").json["result"]["reused"]


def test_a_cnn_builds_in_fp8(build):
    done = build("--fp8", "--no-gate", *IMAGES)
    assert done.record.precision == "FP8+FP16" and "FP8        2 layers" in done.out


@pytest.mark.parametrize(("inputs", "outputs", "label"), [(64, 7, "INT4+FP16"), (96, 64, "FP16"), (65, 7, "FP16")])
def test_int4_builds_whatever_the_size_of_a_layer(build, inputs, outputs, label):
    text = f"(float[2, 4, {inputs}] x) => (float[2, 4, {outputs}] y) {{ wide = MatMul (x, w)  y = Tanh (wide) }}"
    np.save("data.npy", models.normal(32, 4, inputs))
    proto = models.model(text, w=models.weight(inputs, outputs) / 9)
    assert build("--int4", "--no-gate", *DATA, model=models.save(proto, "odd.onnx")).record.precision == label


@pytest.mark.parametrize(("format", "least"), [("fp8", 8.9), ("int4", 8.0)])
def test_a_model_that_is_already_quantized_is_labelled_and_reused(build, cli, format, least):
    cli.ok("quantize", "mlp.onnx", "-o", "q.onnx", f"--{format}", *DATA)
    record = build(model="q.onnx").record
    assert record.precision == format.upper() and min(map(float, record.target.compute_capabilities)) == least
    assert cli("build", "q.onnx", "--json").json["result"]["reused"]
    assert cli("build", "q.onnx", "--target-gpu", "7.5").code == 4


def test_modelopts_own_fp8_operators_are_fp8(build):
    text = """(float[8, 32] x) => (float[8, 32] y) <uint8[8, 32] q> {
        q = trt.TRT_FP8QuantizeLinear (x, scale)  d = trt.TRT_FP8DequantizeLinear (q, scale)
        wq = trt.TRT_FP8QuantizeLinear (w, scale)  wd = trt.TRT_FP8DequantizeLinear (wq, scale)  y = MatMul (d, wd)
    }"""
    proto = with_domain(models.model(text, scale=2.0**-6, w=np.eye(32)), "trt")
    done = build("--fp16", model=models.save(proto, "torch.onnx"))
    assert done.record.precision == "FP8+FP16" and "8.6" not in done.record.target.compute_capabilities
    (answer,) = ReferenceEvaluator(done.saved).run(None, {"x": np.resize(np.float32([1.1, -100]), (8, 32))})
    assert answer[0, :2].tolist() == [1.125, -7]


@pytest.mark.parametrize(
    ("tensorrt", "gpu", "flags", "words"),
    [
        ("8.6", H100, ["--fp8"], "right answers"),
        ("8.6", H100, ["--layer-precision", "first*:fp8"], "right answers"),
        ("8.6", H100, ["--int4"], "INT4"),
        ("10.16", A100, ["--fp8"], "NVIDIA A100 has 8.0"),
        ("10.16", RTX_2080, ["--int4"], "8.0 or later"),
        ("10.16", RTX_2080, ["--bf16"], "BF16 needs compute capability 8.0"),
        ("rtx", None, ["--bf16", "--target-gpu", "7.5"], "use --fp16"),
        ("rtx", None, ["--layer-precision", "first*:bf16", "--target-gpu", "7.5"], "use --fp16"),
        ("10.16", H100, ["--fp8", "--hardware-compatibility", "ampere-plus"], "Ampere has no FP8"),
        ("rtx", None, ["--fp8", "--target-gpu", "8.6", "--target-gpu", "8.9"], "asks for 8.6"),
    ],
)
def test_what_cannot_run_a_format_is_exit_4_before_any_work(cli, machine, tensorrt, gpu, flags, words):
    machine.install(tensorrt, gpu=gpu)
    Path("data.npy").write_text("not read")
    done = cli("build", "mlp.onnx", *DATA, *flags)
    assert done.code == 4 and words in done.err and not machine.engines


def test_tensorrt_8_refuses_a_model_that_holds_fp8(cli, machine):
    cli("quantize", "mlp.onnx", "-o", "q.onnx", "--fp8", *DATA)
    machine.install("8.6", gpu=H100)
    assert cli("build", "q.onnx").code == 4 and not machine.engines


@pytest.mark.parametrize("format", ["--fp8", "--int4"])
def test_an_early_tensorrt_10_builds_them_strongly_typed_and_checks_the_engine(build, machine, format):
    machine.install("10.3", gpu=H100)
    record = build(format, "--fp16", *DATA, model="mlp.onnx").record
    assert machine.engine("mlp.trt").strongly_typed and record.accuracy.ran_on == "engine"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fp8", "--int8"], "Choose one of --int8 and --fp8"),
        (["--int4", "--portable"], "neither FP8 nor INT4"),
        (["--fp8", "--calibrator", "native"], "only INT8"),
    ],
)
def test_options_that_contradict_are_exit_2(cli, flags, words):
    assert words in cli.refusal("quantize", "mlp.onnx", "-o", "q.onnx", *flags)


@pytest.mark.parametrize("format", ["--fp8", "--int4"])
def test_evaluate_dump_and_compare_see_the_format(cli, format):
    cli("quantize", "mlp.onnx", "-o", "q.onnx", format, "--fp16", *DATA)
    done = cli("evaluate", "q.onnx", "--reference", "mlp.onnx", "--task", "embed", *DATA, "--json")
    assert 0.99 < done.json["result"]["metrics"]["cosine"]["value"] < 0.99999
    cli.ok("dump-tensors", "mlp.onnx", format, *DATA, "--runtime", "onnxruntime", "-o", "dump")
    for other in (["dump"], ["q.onnx", *DATA]):
        assert 0.005 < cli("compare", "mlp.onnx", *other, "--json").json["result"]["error"] < 0.2


@pytest.mark.parametrize("other", [["dump"], ["q.onnx", *DATA]])
def test_compare_blames_an_fp8_range_and_finds_a_better_one(cli, other):
    flags = ("--fp8", "--tensor-range", "active:0.1", "--no-gate", *DATA)
    cli("quantize", "mlp.onnx", "-o", "q.onnx", *flags)
    cli("dump-tensors", "mlp.onnx", *flags, "--runtime", "onnxruntime", "-o", "dump")
    result = cli("compare", "mlp.onnx", *other, "--json").json["result"]
    wrong = result["first_wrong"]
    assert (wrong["tensor"], wrong["format"], wrong["int8_range"]) == ("active", "FP8", pytest.approx(0.1))
    assert any("--tensor-range" in each["flags"] and each["errors"][1] < 0.1 for each in result["remedies"])


def test_compare_finds_the_layer_that_int4_harms(cli):
    cli("quantize", "mlp.onnx", "-o", "q.onnx", "--layer-precision", "second*:int4", "--method", "max", *DATA)
    result = cli("compare", "mlp.onnx", "q.onnx", *DATA, "--json").json["result"]
    assert result["first_wrong"]["node"] == "second_node"
    assert result["remedies"][0]["flags"] == ["--keep-float", "second_node"]


def pruned():
    """The first two layers have the pattern. The last has it along the wrong axis."""
    weights = {f"w{index}": models.weight(128, 128, seed=index) for index in range(3)}
    for name, array in weights.items():
        fours = array.reshape(32, 4, 128)
        fours *= np.abs(fours).argsort(1).argsort(1) >= 2
        weights[name] = array.T if name == "w2" else array
    text = "(float[N, 4, 128] x) => (float[N, 4, 128] y) { a = MatMul (x, w0)  b = MatMul (a, w1)  y = MatMul (b, w2) }"
    return models.save(models.model(text, **weights), "pruned.onnx")


@pytest.mark.parametrize("flags", [["--sparsity=enable"], ["--sparsity", "--int8"], ["--sparsity", "--fp8"]])
def test_sparsity_reaches_tensorrt_and_survives_rounding(build, given, flags):
    done = build("--fp16", *flags, *DATA, model=pruned())
    assert "SPARSE_WEIGHTS" in given().flags and done.record.sparsity == Sparsity(2, 3)
    assert "2 of 3 layers have the 2:4 pattern" in done.out


def test_sparsity_is_off_by_default_and_never_prunes(build, cli, given):
    assert build("--sparsity=disable", model=pruned()).record.sparsity is None
    assert "SPARSE_WEIGHTS" not in given().flags
    assert "changes nothing" in build("--sparsity", "--fp16", model="mlp.onnx").err
    assert "wrong answers" in cli.refusal("build", "mlp.onnx", "--sparsity=force")
