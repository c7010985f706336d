"""Each precision, with the real TensorRT-RTX builder. onnxruntime checks the numbers of the graphs that it is given."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import trtkit
from tests.support import half_cases, models
from tests.support.builds import FEED, IMAGES, INPUTS, INT8, RANGE, int8_layers, listed, logits, types
from trtkit.core.record import read_record

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize(
    ("flags", "label", "conv_type", "least", "most"),
    [
        ((), "FP32", "FLOAT", 0, 1e-6),
        (("--fp16",), "FP16", "HALF", 1e-5, 3e-3),
        ((*INT8, "--no-fp16"), "INT8", "FLOAT", 1e-3, 0.03),
        (INT8, "INT8+FP16", "HALF", 1e-3, 0.03),
    ],
)
def test_each_precision(build, given, flags, label, conv_type, least, most):
    done = build(*flags, *IMAGES, "--val-images", "images", "--shape", RANGE)
    assert Path("model.trt").read_bytes()[:4] == b"vtrt"
    assert listed() == INPUTS | {"model.trt", "model.trt.json", "saved.onnx"}
    assert (done.record.precision, done.record.timing_only, given().name) == (label, False, f"trtkit {label}")
    assert types(given().inputs | given().outputs) == {"input": "FLOAT", "logits": "FLOAT"}
    assert given().layers["conv1_node"] == conv_type
    assert int8_layers(done.saved) == ({"stem_node", "conv1_node", "conv2_node"} if "INT8" in label else set())
    onnx.checker.check_model(done.saved, full_check=True)
    error = models.error(logits(done.saved), logits(models.cnn()))
    assert least <= error < most
    assert "TensorRT-RTX" in done.out and "compute capability 8.0" in done.out and RANGE in done.out
    assert ("the default is met" in done.out) == bool(flags)
    if flags:
        if label == "FP16":  # only ONNX's own evaluator rounds the activations too
            error = models.error(ReferenceEvaluator(done.saved).run(None, FEED)[0], logits(models.cnn()))
        assert done.record.accuracy.error == pytest.approx(error, rel=0.1 if label == "FP16" else 0.02)
        assert "in simulation, 12 samples" in done.out and "worst channel" in done.out and "top-1" in done.out
        assert "letterbox" in done.out
    else:
        assert done.record.accuracy is None and "not checked" in done.err


def test_bf16(build, given):
    done = build("--bf16", *IMAGES)
    assert types(given().inputs | given().outputs) == {"input": "FLOAT", "logits": "FLOAT"}
    assert given().layers["conv1_node"] == "BF16"
    assert 3e-4 < done.record.accuracy.error < 0.03
    # onnxruntime has no BF16 convolution, so the saved graph is widened, with its weights as they were rounded.
    for tensor in done.saved.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).dtype == ml_dtypes.bfloat16:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float32), tensor.name))
    for node in done.saved.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = onnx.TensorProto.FLOAT
    del done.saved.graph.value_info[:]
    assert 1e-4 < models.error(logits(done.saved), logits(models.cnn())) < 0.03


@pytest.mark.parametrize("case", half_cases.OVERFLOWS)
def test_what_would_overflow_fp16_is_named_and_stays_fp32(build, given, case):
    proto, feed, at_risk = case()
    np.savez("data.npz", **feed)
    done = build("--fp16", "--no-optimize", "--data", "data.npz", model=models.save(proto, "risky.onnx"))
    assert {given().layers[name] for name in at_risk} == {"FLOAT"}
    assert any(name in done.out for name in at_risk)
    # Unlike onnxruntime, ONNX's own evaluator really computes in FP16.
    assert models.error(ReferenceEvaluator(done.saved).run(None, feed)[0], models.run(proto, feed)["y"]) < 0.01


def test_the_check_really_rounds_to_half_precision(cli):
    """onnxruntime on its own would compute this in FP32, and find no error."""
    proto = models.model("(float[N, 6] x) => (float[N, 6] y) { big = Add (x, c)  y = Sub (big, c) }", c=4096.0)
    done = cli("build", models.save(proto, "cancel.onnx"), "--fp16", "--max-error", 0.5)
    assert done.code == 3, done.out


def test_the_label_says_what_the_engine_computes_in(build):
    done = build("--fp16", "--keep-fp32", "*")
    assert done.record.precision == "FP32" and "No layer runs in FP16" in done.err
    halves = models.model("(float16[2, 6] x) => (float16[2, 6] y) { y = Tanh (x) }")
    assert build(model=models.save(halves, "half.onnx")).record.precision == "FP16"


def test_a_model_with_fp8_pairs_is_labelled_fp8(build):
    text = """(float[8, 32] x) => (float[8, 32] y) <float8e4m3fn zero = {0}> {
        q = QuantizeLinear (x, scale, zero)  d = DequantizeLinear (q, scale, zero)
        wq = QuantizeLinear (w, scale, zero)  wd = DequantizeLinear (wq, scale, zero)  y = MatMul (d, wd)
    }"""
    proto = models.model(text, 19, scale=0.01, w=models.weight(32, 32))
    proto.ir_version = 9
    assert build("--fp16", "--target-gpu", "8.9", model=models.save(proto, "fp8.onnx")).record.precision == "FP8+FP16"


def test_a_real_detector_from_photographs(build, shared):
    Path("det.onnx").write_bytes((shared / "models/FastestDet.onnx").read_bytes())
    photographs = ("--images", shared / "images/calibration", "--resize", "stretch", "--samples", 4)
    record = build(*INT8, "--no-gate", *photographs, model="det.onnx").record
    assert (record.precision, record.int8.samples) == ("INT8+FP16", 3)
    assert record.int8.share > 0.9
    assert not record.accuracy.collapsed


def test_the_library_builds_from_an_iterable():
    batches = ({"input": FEED["input"][start : start + 5]} for start in range(0, 12, 5))
    precision = trtkit.Precision(int8=True, method="max")
    result = trtkit.build("model.onnx", "new/folder/é 1.plan", precision=precision, data=batches)
    assert (result.engine, result.reused, result.record.int8.samples) == (Path("new/folder/é 1.plan"), False, 6)
    assert result.record.precision == "INT8+FP16" and result.record.gate.default
    assert read_record(result.engine) == result.record


def test_quantize_takes_int8_options_without_the_flag(cli):
    cli.ok("quantize", "model.onnx", "-o", "q.onnx", "--method", "max", "--keep-float", "stem*", *IMAGES)
    assert int8_layers(onnx.load("q.onnx")) == {"conv1_node", "conv2_node"}
    cli.ok("quantize", "model.onnx", "-o", "q.onnx", "--fp16")
    assert not int8_layers(onnx.load("q.onnx"))
