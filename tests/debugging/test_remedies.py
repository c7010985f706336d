"""What `compare` offers has been tried, and following it helps as much as it says."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtkit
from tests.debugging.test_compare import TOKENS, in_half, quantized, scaled, transformer
from tests.support import models
from tests.support.models import normal, weight
from tests.support.quantizing import uneven_depthwise

DATA = normal(16, 16, 8, 8)
PLAIN = ("--int8", "--method", "max", "--no-gate", "--data", "data.npy", "--val-data", "data.npy")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", DATA)


def split_in_two(gains=1.0):
    """The optimizer makes two convolutions of `both`, and so `both`, `act` and `cut` are gone."""
    return models.model(
        """(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {
            first = Conv (x, w0)
            both = Conv (first, w1)
            act = Relu (both)
            [cut] left, right = Split <axis = 1> (act)
            inner = Conv (right, w2)
            joined = Add (left, inner)
            y = Conv (joined, w3)
        }""",
        w0=weight(16, 16, 1, 1) * np.reshape(gains, (-1, 1, 1, 1)),
        w1=weight(32, 16, 1, 1) / np.reshape(gains, (1, -1, 1, 1)),
        w2=weight(16, 16, 1, 1, seed=1),
        w3=weight(16, 16, 1, 1, seed=2),
    )


def error_after(cli, *flags):
    return cli("quantize", "float.onnx", "-o", "int8.onnx", *PLAIN, *flags, "--json").json["result"]["accuracy"][
        "error"
    ]


@pytest.mark.parametrize("extra", [(), ("--fp16",)])
@pytest.mark.parametrize(
    ("proto", "layer"), [(uneven_depthwise(), "depthwise_node"), (split_in_two(np.logspace(-2, 2, 16)), "both_node")]
)
def test_the_flags_that_are_printed_reach_the_figure_that_is_printed(cli, proto, layer, extra):
    models.save(proto, "float.onnx")
    before = error_after(cli, *extra)
    remedy = trtkit.compare("float.onnx", "int8.onnx", data=[DATA]).remedies[0]
    assert remedy.flags == ("--keep-float", layer) and remedy.errors[0] == pytest.approx(before, rel=0.02)
    out = cli("compare", "float.onnx", "int8.onnx", "--data", "data.npy", "--html", "page.html").out
    assert f"--keep-float {layer}  (error from" in out and "--tensor-range" not in out
    assert f"<pre>--keep-float {layer}  (error from" in Path("page.html").read_text()
    assert error_after(cli, *extra, *remedy.flags) == pytest.approx(remedy.errors[1], rel=0.1)


def test_a_range_is_offered_where_it_helps(cli):
    models.save(split_in_two(), "float.onnx")
    error_after(cli, "--tensor-range", "joined:0.5")
    remedies = trtkit.compare("float.onnx", "int8.onnx", data=[DATA]).remedies
    (ranged,) = (each for each in remedies if each.flags[0] == "--tensor-range" and "joined" in each.flags[1])
    assert ranged.nodes == ("y_node",) and ranged.after < ranged.before / 10
    assert error_after(cli, *ranged.flags) == pytest.approx(ranged.after, rel=0.1)


def test_a_classifiers_remedy_is_told_by_agreement_and_a_dump_is_simulated(cli):
    proto = models.model(
        "(float[16, 32] x) => (float[16, 10] logits) { a = MatMul (x, w0)  logits = MatMul (a, w1) }",
        w0=weight(32, 32),
        w1=weight(32, 10),
    )
    proto.graph.node[1].name = "the head; $1"
    models.save(proto, "float.onnx"), models.save(quantized(proto, {"a": 500}), "int8.onnx")
    np.save("rows.npy", normal(16, 32))
    cli.ok("dump-tensors", "int8.onnx", "-o", "dump", "--runtime", "onnxruntime", "--data", "rows.npy")
    for other in (("int8.onnx", "--data", "rows.npy"), ("dump",)):
        remedy = cli("compare", "float.onnx", *other, "--json").json["result"]["remedies"][0]
        assert (remedy["metric"], remedy["after"], remedy["nodes"]) == ("agreement", 1, ["the head; $1"])
        assert remedy["before"] < 0.9 and shlex.join(remedy["flags"]) in cli("compare", "float.onnx", *other).out


@pytest.mark.parametrize("dumped", [False, True])
def test_an_overflow_stays_in_fp32_until_it_is_small_again(dumped):
    other = in_half(models.save(transformer(gain=400), "float.onnx"), "half.onnx")
    if dumped:
        other = trtkit.dump_tensors(other, "dump", runtime="onnxruntime", data=TOKENS).folder
        summary = json.loads((other / "tensor_summary.json").read_text())
        summary["metadata"]["precision"] = "FP16"
        (other / "tensor_summary.json").write_text(json.dumps(summary))
    remedy = trtkit.compare("float.onnx", other, data=TOKENS).remedies[0]
    assert set(remedy.flags[::2]) == {"--keep-fp32"} and {"square_node", "variance_node"} <= set(remedy.nodes)
    assert remedy.errors[0] > 0.5 and remedy.errors[1] < 0.01


def test_what_does_not_help_is_not_offered(cli):
    """The weights are wrong after the pair, so no option of `build` touches them."""
    (
        models.save(models.cnn(), "float.onnx"),
        models.save(quantized(scaled(models.cnn(), w3=-1), {"relu1": 0.1}), "b.onnx"),
    )
    done = cli("compare", "float.onnx", "b.onnx")
    assert "No remedy helped in simulation" in done.out and "--keep-float" not in done.out


def test_advice_that_could_not_be_tried_says_so(cli):
    for name, limit in (("a", 9), ("b", 0.1)):
        models.save(quantized(models.cnn(), {"relu1": limit}), f"{name}.onnx")
    assert "trtkit has not tried that, since the float model is not at hand" in cli("compare", "a.onnx", "b.onnx").out


@pytest.mark.parametrize("reference", ["float.onnx", "half.onnx"])
def test_the_report_has_the_users_names_though_the_model_was_rewritten(cli, reference):
    proto = split_in_two(np.logspace(-2, 2, 16))
    models.save(proto, "float.onnx")
    error_after(cli)
    cli.ok("quantize", "float.onnx", "-o", "half.onnx", "--fp16", "--data", "data.npy")
    assert any("channels_" in node.name for node in onnx.load("int8.onnx").graph.node)
    done = cli("compare", reference, "int8.onnx", "--data", "data.npy", "--json")
    assert "channels_" not in done.out
    wrong = done.json["result"]["first_wrong"]
    assert (wrong["tensor"], wrong["node"], wrong["cause"]) == ("first", "first_node", "quantization")


def two_layers(path, last, output, seed=0):
    text = f"(float[1, 32] x) => (float[1, 10] {output}) {{ a = MatMul (x, w0)  {last} }}"
    return models.save(models.model(text, w0=weight(32, 32), w1=weight(32, 10, seed=seed)), path)


def test_a_renamed_output_is_compared(cli):
    two_layers("a.onnx", "logits = MatMul (a, w1)", "logits")
    for seed, code in ((0, 0), (1, 3)):
        done = cli("compare", "a.onnx", two_layers("b.onnx", "out = MatMul (a, w1)", "out", seed), "--max-error", 0.01)
        assert done.code == code and ("'logits' is the first tensor over" in done.err) == bool(code)


def test_no_gate_passes_on_an_output_that_was_not_compared(cli):
    two_layers("a.onnx", "logits = MatMul (a, w1)", "logits")
    two_layers("longer.onnx", "logits = MatMul (a, w1)  out = Neg (logits)", "out")
    two_layers("nan.onnx", "b = MatMul (a, w1)  logits = Sqrt (b)", "logits")
    cli.ok("dump-tensors", "a.onnx", "-o", "part", "--runtime", "onnxruntime", "--tensor", "a")
    for sides in (("a.onnx", "longer.onnx"), ("a.onnx", "part"), ("part", "a.onnx"), ("nan.onnx", "nan.onnx")):
        done = cli("compare", *sides, "--max-error", 0.01)
        assert done.code == 3 and "was not compared" in done.err and "Every tensor is within" not in done.out
        cli.ok("compare", *sides, "--max-error", 0.01, "--tensor", "a")
