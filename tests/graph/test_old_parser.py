"""TensorRT 8.6 gets nothing that its parser would silently ignore."""

import onnx
import pytest

import trtkit
from tests.support import models
from trtkit.execution.engine_runner import float_engine
from trtkit.graph.load import load_model

X = {"x": models.normal(7, 5, 4)}


def build(tmp_path, body):
    proto = models.model(
        f"(float[N, 5, 4] x) => (y) {{ {body} }}", 18, first=[0], both=[-1, 0], none=X["x"][0, 0, :0].astype(int)
    )
    options = trtkit.BuilderOptions(optimize=False)
    trtkit.build(models.save(proto, tmp_path / "m.onnx"), shapes=["x:4x5x4..7x5x4..8x5x4"], options=options)
    return proto


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = Reduce{kind} (x, both)" for kind in ("Mean", "Max", "L2", "LogSumExp", "Sum")),
        "y = ReduceMin <keepdims = 0> (x, none)",
        "s = Shape <start = 0, end = -2> (x)  f = Cast <to = 1> (s)  y = Mul (x, f)",
        "s = Shape <start = -1> (x)  f = Cast <to = 1> (s)  y = Mul (x, f)",
        *(f"a, y = Split <axis = {axis}, num_outputs = 2> (x)" for axis in (0, 1, -1)),
    ],
)
def test_the_answer_is_the_same_without_what_it_ignores(machine, tmp_path, body):
    machine.install("8.6")
    proto, read = build(tmp_path, body), machine.engines[-1].model
    assert read.opset_import[0].version == 17  # which has no axes input and no num_outputs
    assert not any(node.attribute for node in read.graph.node if node.op_type == "Shape")
    assert models.error(models.run(read, X)["y"], models.run(proto, X)["y"]) < 1e-6


@pytest.mark.parametrize(
    ("body", "ignored"),
    [
        ('i = ArgMax (x)  u = ReduceSum (x, first)  y = ScatterElements <reduction = "add"> (x, i, u)', "reduction"),
        ("y = ReduceMax <noop_with_empty_axes = 1> (x, none)", "noop_with_empty_axes"),
    ],
)
def test_what_has_no_other_spelling_is_refused(machine, tmp_path, body, ignored):
    machine.install("8.6")
    with pytest.raises(trtkit.UnsupportedError, match=f"'y_node'.* it would ignore its {ignored}"):
        build(tmp_path, body)
    with pytest.raises(trtkit.UnsupportedError, match=f"read the {ignored} of node 'y_node'"):
        float_engine(load_model(tmp_path / "m.onnx"), [], trtkit.BuilderOptions())


def portable(tmp_path, body, opset):
    proto = models.model(f"(float[N, 5, 4] x) => (y) {{ {body} }}", opset, last=[-1], pads=[1, 1])
    trtkit.quantize(models.save(proto, tmp_path / "m.onnx"), tmp_path / "q.onnx", data=[X], portable=True)
    return proto, onnx.load(tmp_path / "q.onnx")


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("s = Shape <end = 1> (x)  f = Cast <to = 1> (s)  y = Mul (x, f)", 17),
        ("m = Mish (x)  y = ReduceMean (m, last)", 18),
        ("y = Gelu (x)", 20),
    ],
)
def test_the_portable_form_has_the_same_spellings(tmp_path, body, opset):
    proto, written = portable(tmp_path, body, opset)
    onnx.checker.check_model(written, full_check=True)
    assert written.opset_import[0].version == 17
    assert [len(node.attribute) for node in written.graph.node if node.op_type == "Shape"] == [0] * body.count("Shape")
    assert models.error(models.run(written, X)["y"], models.run(proto, X)["y"]) < 1e-6


def test_the_portable_form_refuses_what_opset_17_cannot_say(tmp_path):
    with pytest.raises(trtkit.UnsupportedError, match="last input of node 'y_node'"):
        portable(tmp_path, "y = Pad (x, pads, , last)", 18)
