import json
import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import trtkit
from tests.support import models
from trtkit.graph.load import load_model
from trtkit.graph.save import save_model
from trtkit.quantization.formats import FP16
from trtkit.quantization.half_conversion import convert_half


def transformer(gain=1.0):
    """Masked attention, a feed-forward layer whose result is `gain` times the usual, and a decomposed LayerNorm."""
    return models.model(
        """(float[1, 6, 16] x, float[1, 1, 6] mask) => (float[1, 6, 16] y) {
            q = MatMul (x, wq)
            k = MatMul (x, wk)
            v = MatMul (x, wv)
            kt = Transpose <perm = [0, 2, 1]> (k)
            scores = MatMul (q, kt)
            padding = Sub (one, mask)
            hidden = Mul (padding, lowest)
            masked = Add (scores, hidden)
            weights = Softmax (masked)
            mixed = MatMul (weights, v)
            stream = Add (mixed, x)
            up = MatMul (stream, w1)
            act = Relu (up)
            down = MatMul (act, w2)
            mean = ReduceMean <axes = [-1]> (down)
            centred = Sub (down, mean)
            square = Mul (centred, centred)
            variance = ReduceMean <axes = [-1]> (square)
            deviation = Sqrt (variance)
            y = Div (centred, deviation)
        }""",
        **{name: models.weight(16, 16, seed=seed) / 2 for seed, name in enumerate(["wq", "wk", "wv", "w1"])},
        w2=models.weight(16, 16, seed=9) * gain,
        one=1.0,
        lowest=float(np.finfo(np.float32).min),
    )


TOKENS = [{"x": models.normal(1, 6, 16), "mask": np.float32([[[1, 1, 1, 1, 0, 0]]])}]


def scaled(proto, **factors):
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for tensor in proto.graph.initializer:
        if tensor.name in factors:
            array = numpy_helper.to_array(tensor) * np.float32(factors[tensor.name])
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return proto


def quantized(proto, ranges):
    """A Q/DQ pair after each of these tensors, under names that trtkit does not use."""
    proto = scaled(proto)
    for name, limit in ranges.items():
        for node in proto.graph.node:
            node.input[:] = [f"{name}_dq" if given == name else given for given in node.input]
        grid = {f"{name}_s": np.float32(limit / 127), f"{name}_z": np.int8(0)}
        proto.graph.initializer.extend(numpy_helper.from_array(np.array(value), key) for key, value in grid.items())
        proto.graph.node.append(helper.make_node("QuantizeLinear", [name, *grid], [f"{name}_q"], f"{name}_Q"))
        proto.graph.node.append(
            helper.make_node("DequantizeLinear", [f"{name}_q", *grid], [f"{name}_dq"], f"{name}_DQ")
        )
    return proto


def peaks(path, names, folder, data):
    dump = trtkit.dump_tensors(path, folder, runtime="onnxruntime", formats=(), tensors=names, data=data)
    return {tensor.name: max(tensor.statistics.max, -tensor.statistics.min) for tensor in dump.tensors}


def in_half(source, target):
    save_model(convert_half(load_model(source), FP16, ()), target)
    return target


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """The paths of a CNN and of its copy with `conv1`'s weight scaled, in the working folder."""
    monkeypatch.chdir(tmp_path)
    return models.save(models.cnn(), "good.onnx"), models.save(scaled(models.cnn(), w1=1.5), "bad.onnx")


def test_the_node_that_adds_an_error_is_told_from_those_that_inherit_it(pair):
    result = trtkit.compare(*pair)
    rows = {row.name: row for row in result.tensors}
    assert list(rows) == [node.output[0] for node in models.cnn().graph.node]
    assert (result.first_wrong.tensor, result.first_wrong.node, result.measured) == ("conv1", "conv1_node", True)
    assert result.first_wrong.output_error == pytest.approx(rows["logits"].error, rel=1e-3)
    assert rows["pooled"].error == 0 and rows["conv1"].inherited_error == 0
    assert rows["conv2"].error > 0.3 and rows["conv2"].added_error < 1e-5


def test_the_figures(tmp_path):
    want, got = np.float32([[3, 4, 0]]), np.float32([[3, 0, 0]])
    for name, array in (("a", want), ("b", got)):
        with trtkit.DebugWriter(tmp_path / name) as writer:
            writer.write("t", array)
            writer.write("u", np.float32([np.nan, 1] if name == "a" else [1, 1]))
            writer.write("u", np.float32([np.nan, np.inf]))
    t, u, again = trtkit.compare(tmp_path / "a", tmp_path / "b").tensors
    assert (t.error, t.largest_difference, t.cosine) == pytest.approx((0.8, 4, 0.6))
    assert (t.worst_channel, t.worst_channel_error) == (1, 1)
    assert (u.error, u.nan, again.name, again.error, again.inf) == (np.inf, (1, 0), "u#2", 0, (1, 1))


def test_a_sequence_is_not_taken_for_the_channels(tmp_path):
    text = "(float[N, T, 8] x) => (float[N, T, 8] y) { y = Mul (x, gain) }"
    paths = [models.save(models.model(text, gain=[1.0] * 7 + [last]), tmp_path / f"{last}.onnx") for last in (1.0, 3.0)]
    (row,) = trtkit.compare(*paths, shapes="x:1x4x8").tensors
    assert (row.worst_channel, row.worst_channel_error) == (7, pytest.approx(2))


def test_of_two_faults_the_first_is_named_though_the_second_is_worse(pair):
    result = trtkit.compare(pair[0], models.save(scaled(models.cnn(), w0=1.05, w2=3), "two.onnx"))
    assert (result.first_wrong.tensor, [suspect.tensor for suspect in result.suspects]) == ("stem", ["conv2", "stem"])


def test_faults_in_a_transformer(tmp_path):
    good = models.save(transformer(), tmp_path / "good.onnx")

    def wrong(other, reference=good):
        other = models.save(other, tmp_path / "other.onnx") if isinstance(other, onnx.ModelProto) else other
        found = trtkit.compare(reference, other, data=TOKENS).first_wrong
        return found and (found.tensor, found.cause)

    assert wrong(scaled(transformer(), wv=1.5)) == ("v", "node")
    assert wrong(in_half(tmp_path / "other.onnx", tmp_path / "half.onnx")) == ("v", "node")
    assert wrong(scaled(transformer(), w2=2)) == ("down", "node")  # though the LayerNorm undoes it
    ranges = peaks(good, ["x", "q", "v", "stream", "act"], tmp_path / "peaks", TOKENS)
    sound = models.save(quantized(transformer(), ranges), tmp_path / "int8.onnx")
    for factor in (1 / 20, 50):
        bad = quantized(transformer(), ranges | {"stream": ranges["stream"] * factor})
        assert wrong(bad) == wrong(bad, reference=sound) == ("stream", "quantization")
    loud = models.save(transformer(gain=1000), tmp_path / "loud.onnx")
    assert wrong(in_half(loud, tmp_path / "half.onnx"), loud) == ("square", "node")


def test_a_clamped_attention_mask_is_no_fault(tmp_path):
    good = models.save(transformer(), tmp_path / "good.onnx")
    result = trtkit.compare(good, in_half(good, tmp_path / "half.onnx"), data=TOKENS)
    assert result.first_wrong is None and 0 < result.error < 0.01


@pytest.mark.parametrize("fault", ["weight", "scale", "overflow"])
def test_faults_in_a_real_detector(shared, tmp_path, fault):
    reference, other = shared / "models/FastestDet.onnx", tmp_path / "other.onnx"
    data = trtkit.ImageFolder(shared / "images/calibration", trtkit.Preprocess(resize="stretch"), samples=1)
    proto = onnx.load(reference)
    convs = [node for node in proto.graph.node if node.op_type == "Conv"]
    tensor = convs[20].output[0]
    if fault == "weight":
        models.save(scaled(proto, **{convs[20].input[1]: 1.2}), other)
    elif fault == "scale":
        ranges = peaks(reference, [conv.input[0] for conv in convs], tmp_path / "peaks", data)
        tensor = convs[20].input[0]
        models.save(quantized(proto, ranges | {tensor: ranges[tensor] / 30}), other)
    else:
        # Each weight still fits in FP16, and the product of the two does not.
        tensor = convs[21].output[0]
        loud = scaled(proto, **{convs[20].input[1]: 1000, convs[21].input[1]: 1000})
        reference = models.save(loud, tmp_path / "loud.onnx")
        in_half(reference, other)
    found = trtkit.compare(reference, other, data=data).first_wrong
    maker = next(node.name for node in proto.graph.node if tensor in node.output)
    assert (found.tensor, found.node) == (tensor, maker)
    assert (found.cause == "quantization", found.added_error == np.inf) == (fault == "scale", fault == "overflow")


def test_every_sample_counts_and_the_worst_is_traced(tmp_path):
    text = "(float[N, 2] x) => (float[N, 2] y) { y = Min (x, top) }"
    paths = [models.save(models.model(text, top=top), tmp_path / f"{top}.onnx") for top in (100.0, 5.0)]
    np.save(tmp_path / "x.npy", np.float32([[1, 1]] * 9 + [[10, 10]]))
    result = trtkit.compare(*paths, data=trtkit.DataFiles(tmp_path / "x.npy"))
    assert (result.samples, result.traced_sample, result.error) == (10, "x.npy[9]", 0.5)


def test_a_change_of_shape_and_a_subgraph(tmp_path):
    text = """(float[4] x, bool go) => (float[M] y) {
        part = Slice (x, start, end)
        y = If (go) <then_branch = a () => (float[M] r) { r = Relu (part) },
                     else_branch = b () => (float[M] n) { n = Neg (part) }>
    }"""
    paths = [models.save(models.model(text, start=[0], end=[end]), tmp_path / f"{end}.onnx") for end in (3, 2)]
    result = trtkit.compare(*paths)
    assert (result.first_wrong.tensor, result.tensors[0].shapes, result.measured) == ("part", ((3,), (2,)), True)
    assert result.tensors[1].inherited_error == np.inf


def dump(cli, model, folder, *options):
    cli.ok("dump-tensors", model, "-o", folder, "--runtime", "onnxruntime", *options)
    return folder


@pytest.mark.parametrize("form", ["npy", "raw", "text"])
def test_any_mix_of_models_and_dumps(cli, pair, form):
    dumps = [dump(cli, model, model[:-5], "--seed", 3, "--format", form) for model in pair]
    for sides in ((pair[0], dumps[1]), (dumps[0], pair[1]), dumps, dumps[::-1]):
        result = trtkit.compare(*sides)
        assert (result.first_wrong.node, result.measured, result.tensors[0].error) == ("conv1_node", True, 0)


def test_a_dump_carries_its_quantization(cli, pair):
    models.save(quantized(models.cnn(), {"pooled": 8, "relu1": 0.5}), "int8.onnx")
    found = trtkit.compare(pair[0], dump(cli, "int8.onnx", "int8")).first_wrong
    assert (found.tensor, found.cause, found.int8_range) == ("relu1", "quantization", pytest.approx(0.5))


def test_a_partial_dump_narrows_the_fault_to_the_nodes_between_its_tensors(cli, pair):
    found = trtkit.compare(pair[0], dump(cli, pair[1], "bad", "--tensor", "pooled", "--tensor", "relu[12]")).first_wrong
    assert (found.tensor, found.hidden_nodes) == ("relu1", ("conv1_node",))


def test_other_data_is_refused(cli, pair):
    first, second = dump(cli, pair[0], "a", "--seed", 1), dump(cli, pair[0], "b", "--seed", 2)
    cli.ok("compare", pair[0], first, "--seed", 1, "--max-error", 0)
    for arguments, reason in (((first, second), "different inputs"), ((pair[0], first, "--seed", 2), "other data")):
        assert reason in cli.refusal("compare", *arguments)


@pytest.mark.parametrize("with_summary", [True, False])
def test_a_dump_of_trtexec(cli, tmp_path, monkeypatch, with_summary):
    monkeypatch.chdir(tmp_path)
    text = '(float[3] x) => (float[3] y) { "/a/b:0" = Relu (x) c = Neg ("/a/b:0") y = Abs (c) }'
    models.save(models.model(text), "model.onnx")
    np.save("x.npy", np.float32([1, 2, 3]))
    for folder, factor in (("good", 1), ("bad", 2)):
        (tmp_path / folder).mkdir()
        files = {"/a/b:0": "0000__a_b_0.npy", "c": "0001_c_to_float.npy", "y": "0002_y.npy"}
        for file, gain in zip(files.values(), (1, -factor, factor), strict=True):
            np.save(tmp_path / folder / file, np.float32([1, 2, 3]) * gain)
        if with_summary:
            entries = [
                {"name": name, "shape": [3], "type": "FLOAT", "files": {"numpy": file}} for name, file in files.items()
            ]
            (tmp_path / folder / "tensor_summary.json").write_text(json.dumps({"metadata": {}, "tensors": entries}))
    assert "--data" in cli("compare", "model.onnx", "bad").err
    result = trtkit.compare("model.onnx", "bad", data=trtkit.DataFiles("x.npy"))
    assert [row.name for row in result.tensors] == list(files) and result.first_wrong.node == "c_node"
    bare, traced = trtkit.compare("good", "bad"), trtkit.compare("good", "bad", model="model.onnx")
    assert (bare.first_wrong.tensor, bare.measured, traced.first_wrong.node, traced.measured) == (
        "c",
        False,
        "c_node",
        True,
    )


def test_polygraphy_reads_our_results_and_we_read_its(cli, pair):
    from polygraphy.comparator import RunResults

    np.save("x.npy", models.normal(2, 3, 16, 16))
    cli.ok("compare", *pair, "--data", "x.npy", "--save-results", "ours.json")
    (_, good), (_, bad) = RunResults.load("ours.json")
    want = models.run(pair[1], {"input": np.load("x.npy")})
    assert len(good) == 2 and models.error(bad[1]["logits"], want["logits"][1:]) < 1e-5
    assert trtkit.compare("ours.json", "ours.json").first_wrong.tensor == "conv1"
    assert trtkit.compare(pair[0], "ours.json").first_wrong.node == "conv1_node"
    theirs = RunResults()
    theirs.add([want], runner_name="onnxrt")
    theirs.save("theirs.json")
    codes = [cli("compare", model, "theirs.json", "--data", "x.npy", "--max-error", 1e-4).code for model in pair]
    assert codes == [3, 0]


def test_the_gate_the_table_and_the_page(cli, pair, tmp_path):
    missed = cli("compare", *pair, "--max-error", 0.01, "--html", "page.html")
    assert missed.code == 3 and "'conv1' is the first tensor over" in missed.err
    assert "First wrong tensor: conv1, made by the node conv1_node (Conv)." in missed.out
    page = (tmp_path / "page.html").read_text()
    assert page.count("<polyline") == 1 and page.count("<polygon") == 8
    assert not re.search(r'\b(?:[xy]\d?|c[xy]|points|height)="[^"]*(?:nan|inf)', page)
    as_json = cli("compare", *pair, "--max-error", 0.01, "--json")
    assert as_json.code == 3 and as_json.json["result"]["first_wrong"]["node"] == "conv1_node"
    cli.ok("compare", *pair, "--max-error", 0.01, "--tensor", "stem")
    assert "identical" in cli("compare", pair[0], pair[0], "--html", "page.html").out


def test_the_terminal_leads_with_the_verdict_and_leaves_most_tensors_to_the_files(cli, tmp_path):
    errors = [0] * 20 + [0.5] + [0.6 + index / 100 for index in range(30)] + [0.1]
    for folder, share in (("a", 0), ("b", 1)):
        with trtkit.DebugWriter(tmp_path / folder) as writer:
            for index, error in enumerate(errors):
                writer.write(f"t{index}", np.float32([1, 2]) * (1 + share * error))
    sides = tmp_path / "a", tmp_path / "b"
    out = cli("compare", *sides, "--html", tmp_path / "page.html").out
    assert out.startswith("First wrong tensor: t20") and len(out.splitlines()) < 32
    assert re.findall(r" t(\d+)$", out.partition("have all 52")[2], re.M) == ["20", *map(str, range(45, 52))]
    assert len(cli("compare", *sides, "--json").json["result"]["tensors"]) == 52
    page = (tmp_path / "page.html").read_text()
    assert all(f">t{index}<" in page for index in range(52)) and "<code>--model</code>" in page


def test_names_stay_text(cli, tmp_path):
    name = "<script>[bold]\x1b[2J"
    for folder, value in (("a", 1), ("b", np.nan)):
        with trtkit.DebugWriter(tmp_path / folder) as writer:
            writer.write(name, np.float32([value]))
    done = cli("compare", tmp_path / "a", tmp_path / "b", "--html", tmp_path / "page.html")
    assert r"First wrong tensor: <script>[bold]\x1b[2J" in done.out and "\x1b" not in done.out
    assert (tmp_path / "page.html").read_text().count("<script>") == 1  # the page's own


def test_bad_requests(cli, pair, tmp_path):
    models.save(transformer(), "unrelated.onnx")
    (tmp_path / "any.json").write_text("{}")
    cut, later = dump(cli, pair[0], "cut"), dump(cli, pair[0], "later")
    (tmp_path / cut / "0000_stem.npy").write_bytes(b"\x93NUMPY")
    path = tmp_path / later / "tensor_summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    cases = {
        "cannot share data": ["unrelated.onnx"],
        "Did you mean conv1": [pair[1], "--tensor", "cnov1"],
        "Polygraphy": ["any.json"],
        "holds no tensors": [dump(cli, pair[0], "summary", "--summary-only")],
        "0000_stem.npy is damaged": [cut],
        "later trtkit": [later],
        "already an input": [pair[1], "--html", pair[1]],
        "Cannot read": ["missing.onnx"],
    }
    for reason, arguments in cases.items():
        assert reason in cli.refusal("compare", pair[0], *arguments)
