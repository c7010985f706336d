"""Layers that return to a wider type until a gate holds, be it the user's or the default."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.models import normal, weight
from tests.support.quantizing import error_on, quantize, uneven_depthwise
from trtkit.core.reasons import FP32_FOR_A_GATE, Reason

DATA = normal(48, 16, 8, 8)
FRESH = {"x": normal(200, 16, 8, 8, seed=1)}
MAX = trtkit.Precision(int8=True, method="max")


def ending_in(output, tail, **weights):
    """`uneven_depthwise`, with more nodes after its `y`."""
    proto = uneven_depthwise()
    more = models.model(f"(float[N, 16, 8, 8] y) => ({output}) {{ {tail} }}", **weights)
    proto.graph.node.extend(more.graph.node)
    proto.graph.initializer.extend(more.graph.initializer)
    proto.graph.output[0].CopyFrom(more.graph.output[0])
    return proto


def classifier():
    return ending_in("float[N, 10] logits", "flat = Flatten (y)  logits = MatMul (flat, w)", w=weight(1024, 10))


def cancelling():
    """`y` is a small difference of large values, which neither INT8 nor half precision can hold."""
    twin = weight(16, 16, 1, 1)
    return models.model(
        """(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {
            first = Conv <pads = [1, 1, 1, 1]> (x, w0)  active = Relu (first)
            twins = Conv (active, w1)  y = Conv (twins, w2)
        }""",
        w0=weight(16, 16, 3, 3),
        w1=np.concatenate([twin, twin + weight(16, 16, 1, 1, seed=1) / 5000]),
        w2=np.hstack([np.eye(16), -np.eye(16)])[..., None, None] * 5000,
    )


@pytest.mark.parametrize("count", [8, 48])
@pytest.mark.parametrize("decades", [1.1, 2], ids=["a loss", "a collapse"])
def test_the_default_gate_returns_the_worst_layer(tmp_path, caplog, count, decades):
    proto, data = uneven_depthwise(decades), DATA[:count]
    assert error_on(quantize(tmp_path, proto, data, method="max"), FRESH) > 0.1
    assert ("COLLAPSED" in caplog.text and "depthwise_node" in caplog.text) == (decades == 2)
    caplog.clear()
    got = quantize(tmp_path, proto, data, {}, method="max")
    gate, accuracy = got.result.gate, got.result.accuracy
    assert got.result.int8.reasons == {"depthwise_node": Reason.GATE} and not caplog.text
    assert gate.default and gate.first_miss and gate.nearest.value < gate.nearest.most
    assert accuracy.held_out and not accuracy.helped_choose and error_on(got, FRESH) < 0.1


@pytest.mark.parametrize(
    ("check", "precision", "option"),
    [
        ({"min_int8_share": 0.99}, {}, "--min-int8-share 0.99"),
        ({}, {"layer_precision": {"depthwise_node": "int8"}}, "--layer-precision"),
        ({}, {"tensor_ranges": {"spread": 900.0}}, "--tensor-range"),
    ],
)
def test_only_the_users_own_options_make_a_gate_fail(tmp_path, check, precision, option):
    with pytest.raises(trtkit.GateError, match=f"under {option}.*worst layers are depthwise_node"):
        quantize(tmp_path, uneven_depthwise(), DATA, check, method="max", **precision)
    assert not (tmp_path / "int8.onnx").exists()


@pytest.mark.parametrize(
    ("formats", "label"),
    [({"format": "fp16"}, "FP16"), ({"format": "bf16"}, "BF16"), ({"fp16": True, "method": "max"}, "INT8+FP16")],
)
def test_half_precision_returns_to_fp32_only_where_it_must(tmp_path, formats, label):
    assert quantize(tmp_path, cancelling(), DATA, **formats).result.accuracy.error > 0.35
    result = quantize(tmp_path, cancelling(), DATA, {}, **formats).result
    assert result.fp32_nodes == dict.fromkeys(["twins_node", "y_node"], FP32_FOR_A_GATE)
    assert result.precision == label and result.accuracy.error < 0.05


@pytest.mark.parametrize(("error", "label"), [(0.003, "FP16"), (1e-5, "FP32")])
def test_all_layers_return_if_need_be_and_the_label_says_so(tmp_path, caplog, error, label):
    check = {"max_error": error, "min_int8_share": 0}
    got = quantize(tmp_path, uneven_depthwise(0), DATA, check, method="max", fp16=True)
    assert (got.result.precision, got.result.int8, got.ranges) == (label, None, {})
    assert f"The result is {label}, as the gate leaves no layer in INT8" in caplog.text and error_on(got, FRESH) < error


def test_the_cache_keeps_the_gates_layers_unless_there_is_no_gate(tmp_path):
    np.save(tmp_path / "data.npy", DATA)
    data, precision = trtkit.DataFiles(tmp_path / "data.npy"), {"method": "max", "calib_cache": tmp_path / "m.cache"}
    first = quantize(tmp_path, cancelling(), data, {}, fp16=True, **precision)
    again = quantize(tmp_path, cancelling(), None, {}, fp16=True, **precision)
    assert again.result.data == "none" and again.model == first.model and again.result.fp32_nodes
    assert again.result.int8.reasons == {"twins_node": Reason.GATE, "y_node": Reason.GATE}
    assert not quantize(tmp_path, cancelling(), data, **precision).result.int8.float_nodes


def test_a_large_error_is_no_collapse_while_the_text_is_read_right(tmp_path, caplog):
    """The range clips an offset that all of a position's scores share."""
    data = 5 * np.eye(16, dtype=np.float32)[np.random.default_rng(0).integers(1, 16, (32, 20))]
    data[..., 0] = 30 * normal(32, 20)
    table = np.vstack([np.ones(97), np.eye(15, 97)])
    proto = models.model("(float[N, 20, 16] x) => (float[N, 20, 97] logits) { logits = MatMul (x, w) }", w=table)
    result = quantize(tmp_path, proto, data, tensor_ranges={"x": 5.0}).result
    assert result.accuracy.error > 0.35 and result.accuracy.metrics["agreement"].value == 1
    assert not result.accuracy.collapsed and result.int8.layers == 1 and "COLLAPSED" not in caplog.text


def test_a_task_that_is_only_guessed_excuses_no_large_error(tmp_path):
    """Five channels may be classes at each pixel. The range clips an offset that they share, as a flow might have."""
    data = 5 * np.eye(16, dtype=np.float32)[np.random.default_rng(0).integers(1, 6, (32, 8, 8))].transpose(0, 3, 1, 2)
    data[:, 0] = 30 * normal(32, 8, 8)
    kernel = np.hstack([np.ones((5, 1)), np.eye(5, 15)])[..., None, None]
    proto = models.model("(float[N, 16, 8, 8] x) => (float[N, 5, 8, 8] y) { y = Conv (x, w) }", w=kernel)
    path, precision = models.save(proto, tmp_path / "m.onnx"), trtkit.Precision(int8=True, tensor_ranges={"x": 5.0})
    run = partial(trtkit.quantize, path, tmp_path / "q.onnx", precision=precision, data=data)
    ungated = run(check=trtkit.Check(gate=False)).accuracy
    assert ungated.collapsed and ungated.metrics["miou"].value == 1
    with pytest.raises(trtkit.GateError, match="collapse"):
        run()
    with pytest.raises(trtkit.GateError, match="unless --task"):
        run(check=trtkit.Check(max_drop=0.01))
    assert not run(check=trtkit.Check(max_drop=0.01), task=trtkit.TaskOptions(tasks="segment")).accuracy.collapsed


def test_a_rare_kind_of_sample_is_not_lost_by_being_set_aside(tmp_path):
    proto = models.model("(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) { y = Conv (x, w) }", w=weight(16, 16, 1, 1))
    for rare in range(8):
        data = DATA[:8].copy()
        data[rare] *= 20
        assert error_on(quantize(tmp_path, proto, data, {}, method="max"), {"x": data[[rare]]}) < 0.05


def test_a_gate_returns_only_the_worst_layer_to_float(tmp_path):
    got = quantize(tmp_path, uneven_depthwise(), DATA, {"max_error": 0.05}, method="max")
    accuracy = got.result.accuracy
    assert got.result.int8.reasons == {"depthwise_node": Reason.GATE}
    assert (accuracy.held_out, accuracy.helped_choose, accuracy.samples, got.result.int8.samples) == (
        True,
        False,
        16,
        16,
    )
    assert error_on(got, FRESH) < 0.05


def test_max_drop_holds_top_1_against_labels(tmp_path):
    path, data = models.save(classifier(), tmp_path / "m.onnx"), normal(300, 16, 8, 8)
    np.save(tmp_path / "labels.npy", models.run(path, {"x": data})["logits"].argmax(1))
    task, check = trtkit.TaskOptions(labels=tmp_path / "labels.npy"), trtkit.Check(max_drop=0.12)
    for given in ({"data": data}, {"data": DATA, "validation": data}):
        result = trtkit.quantize(path, tmp_path / "q.onnx", precision=MAX, check=check, task=task, **given)
        top1 = result.accuracy.metrics["top1"]
        assert result.int8.reasons["depthwise_node"] == Reason.GATE and result.int8.layers >= 3
        assert top1.reference == 1 and top1.value >= 0.88 and top1.low <= top1.value - 1 <= top1.high
        assert (result.accuracy.samples, result.int8.samples) == ((150, 48) if "validation" in given else (100, 100))


def test_max_drop_holds_the_users_own_metric(tmp_path):
    def within(outputs, reference):
        return (np.abs(outputs["y"] - reference["y"]) < 0.5).mean()

    path = models.save(uneven_depthwise(decades=1.1), tmp_path / "m.onnx")
    options = {"precision": MAX, "data": DATA, "task": trtkit.TaskOptions(metric=within)}
    result = trtkit.quantize(path, tmp_path / "q.onnx", check=trtkit.Check(max_drop=0.01), **options)
    assert list(result.int8.float_nodes) == ["depthwise_node"] and result.accuracy.metrics["within"].value > 0.99
    loose = trtkit.quantize(path, tmp_path / "q.onnx", check=trtkit.Check(max_drop=0.99), **options)
    assert not loose.int8.float_nodes
    models.save(uneven_depthwise(), path)
    collapsing = trtkit.quantize(path, tmp_path / "q.onnx", check=trtkit.Check(max_drop=0.99), **options)
    assert list(collapsing.int8.float_nodes) == ["depthwise_node"]


def test_a_second_look_at_the_samples_that_judge_is_told(tmp_path, caplog):
    """The metric is stricter on the samples that judge, so the first choice of layers is refused."""
    path, seen = models.save(uneven_depthwise(), tmp_path / "m.onnx"), []

    def close(outputs, reference, name):
        seen.append(name)
        return models.error(outputs["y"], reference["y"]) < (0.02 if name in seen[:32] else 0.1)

    check, task = trtkit.Check(max_drop=0.1, min_int8_share=0.1), trtkit.TaskOptions(metric=close)
    result = trtkit.quantize(path, tmp_path / "q.onnx", precision=MAX, data=DATA, check=check, task=task)
    assert Reason.GATE_RETRY in result.int8.reasons.values()
    assert result.accuracy.helped_choose and "may flatter" in caplog.text


def test_max_drop_in_a_config_and_a_rebuild_when_the_labels_change(cli, workdir):
    models.save(classifier(), "c.onnx")
    np.save("data.npy", DATA), np.save("val.npy", FRESH["x"])
    np.save("labels.npy", classes := models.run("c.onnx", FRESH)["logits"].argmax(1))
    Path("trtkit.toml").write_text(
        '[builds.c]\nmodel = "c.onnx"\nint8 = true\nmethod = "max"\ndata = "data.npy"\nval-data = "val.npy"\n'
        'labels = "labels.npy"\ntask = "classify"\nmax-drop = 0.15\n'
    )
    record = cli("build", "--config", "--json").json["result"]["c"]["record"]
    assert record["accuracy"]["metrics"]["top1"].keys() == {"value", "reference", "low", "high"}
    assert record["int8"]["reasons"]["depthwise_node"] == Reason.GATE
    done = cli("build", "--config")
    assert "Up to date" in done.out and "classify for logits" in done.out and "top1 0." in done.out
    np.save("labels.npy", (classes + 1) % 10)
    done = cli("build", "--config")
    assert done.code == 3 and "labels, metric or validation data changed" in done.err
    assert "near chance" in done.err and "class order" in done.err and "worst layers" not in done.err


def test_a_detector_gets_float_layers_for_its_scores_though_its_error_is_small(tmp_path):
    """The coordinates, which INT8 leaves alone, are nearly all of the head's norm."""
    centres = np.indices((8, 8)).reshape(2, 64) * 80.0 + 40
    boxes = np.vstack([centres, np.full((2, 64), 60.0)])[np.newaxis]
    tail = """rows = Reshape (y, shape)  logits = Sub (rows, bias)  scores = Sigmoid (logits)
        some = Slice (scores, zero, four, one)  blank = Sub (some, some)  placed = Add (blank, boxes)
        head = Concat <axis = 1> (placed, scores)"""
    weights = {"shape": [0, 16, 64], "bias": np.float32(9), "boxes": boxes, "zero": [0], "four": [4], "one": [1]}
    proto = ending_in("float[N, 20, 64] head", tail, **weights)
    wrong = quantize(tmp_path, proto, DATA, method="max").result.accuracy
    assert wrong.error < 0.01 and wrong.collapsed and wrong.metrics["map"].value < 0.75
    for check in ({}, {"max_error": 0.01}):
        result = quantize(tmp_path, proto, DATA, check, method="max").result
        assert "depthwise_node" in result.int8.float_nodes and result.accuracy.metrics["map"].value > 0.9
