"""Models that are stored in half precision."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import trtkit
from tests.support import models
from tests.support.lowering import build
from tests.support.models import normal, weight

pytestmark = pytest.mark.usefixtures("workdir")
HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def end_types(model):
    return [value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)]


def convolutions(kind, to):
    return models.model(
        f"""({kind}[1, 3, 16, 16] x) => ({kind}[1, 16, 12, 12] y) {{
            h = Cast <to = {HALF}> (x)  a = Conv (h, w0)  r = Relu (a)  b = Conv (r, w1)  y = Cast <to = {to}> (b)
        }}""",
        w0=weight(16, 3, 3, 3).astype(np.float16),
        w1=weight(16, 16, 3, 3).astype(np.float16),
    )


@pytest.mark.parametrize(("kind", "to", "fp16"), [("float16", HALF, True), ("float", FLOAT, False)])
def test_it_is_quantized_and_keeps_its_input_and_output_types(kind, to, fp16):
    precision, data = trtkit.Precision(int8=True, fp16=fp16), trtkit.ImageFolder("images", trtkit.Preprocess("yolo"))
    built = build(convolutions(kind, to), data=data, precision=precision, optimize=True)
    assert (built.record.precision, built.record.int8.layers) == ("INT8+FP16", 2)
    assert 0 < built.record.accuracy.error < 0.03
    assert end_types(built.model) == [to, to]
    assert not any("io_types" in entry.key for entry in built.model.metadata_props)


def test_bare_values_have_the_type_that_the_file_declares(cli):
    samples = normal(2, 3, 16, 16).astype(np.float16)
    samples.tofile("x.bin")
    np.save("x.npy", samples)
    proto, precision = convolutions("float16", HALF), trtkit.Precision(fp16=True)
    raw, typed = (build(proto, data=trtkit.DataFiles(f), precision=precision).record for f in ("x.bin", "x.npy"))
    assert (raw.accuracy.samples, raw.accuracy.error) == (2, typed.accuracy.error)
    result = cli.ok("evaluate", "built.onnx", "--reference", "given.onnx", "--data", "x.bin")
    assert "2 samples from x.bin" in result.out + result.err


def test_the_portable_form_keeps_those_types_too():
    trtkit.quantize(models.save(convolutions("float16", HALF), "a.onnx"), "b.onnx", portable=True)
    written = onnx.load("b.onnx")
    assert end_types(written) == [HALF, HALF]
    assert written.opset_import[0].version <= 17


def overflowing():
    return models.model(
        """(float16[4, 32] x) => (float16[4, 32] y) {
            h = MatMul (x, w)  square = Mul (h, h)  mean = ReduceMean <axes = [-1]> (square)
            safe = Add (mean, epsilon)  root = Sqrt (safe)  y = Div (h, root)
        }""",
        w=(normal(32, 32) * 200).astype(np.float16),
        epsilon=np.float16(1e-4),
    )


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_norm_that_overflows_in_the_file_is_mended(optimize):
    feed = {"x": normal(4, 32).astype(np.float16)}
    assert not ReferenceEvaluator(overflowing()).run(None, feed)[0].any()
    built = build(overflowing(), precision=trtkit.Precision(fp16=True), optimize=optimize)
    assert 0 < built.record.accuracy.error < 0.01
    h = feed["x"].astype(float) @ (normal(32, 32) * 200)
    want = h / np.sqrt((h**2).mean(-1, keepdims=True))
    assert models.error(ReferenceEvaluator(built.model).run(None, feed)[0], want) < 0.01


def test_keep_fp32_is_honoured_with_no_precision_flag():
    built = build(convolutions("float16", HALF), precision=trtkit.Precision(keep_fp32="a_node"))
    assert built.record.precision == "FP16"
    assert built.record.fp32_nodes["a_node"] == "kept on request"
    types = {tensor.name: tensor.data_type for tensor in built.model.graph.initializer}
    assert (types["w0"], types["w1"]) == (FLOAT, HALF)
