"""Precisions, ranges and outputs that the user chooses by name."""

from pathlib import Path

import onnx
import pytest

from tests.support import models
from tests.support.builds import IMAGES, INT8, int8_layers, logits, types

pytestmark = pytest.mark.usefixtures("workdir")


def range_of(proto, tensor):
    scale = next(n.input[1] for n in proto.graph.node if n.op_type == "QuantizeLinear" and n.input[0] == tensor)
    return 127 * next(onnx.numpy_helper.to_array(each) for each in proto.graph.initializer if each.name == scale)


def test_keep_float_and_keep_fp32(build, given):
    done = build(*INT8, "--fp16", *IMAGES, "--keep-float", "conv1*", "--keep-fp32", "stem_node")
    assert int8_layers(done.saved) == {"conv2_node"}
    assert (given().layers["stem_node"], given().layers["conv1_node"]) == ("FLOAT", "HALF")
    assert "conv1_node: --keep-float" in done.out and "stem_node: kept on request" in done.out


def test_layer_precision_needs_no_flag_and_the_last_glob_wins(build, given):
    kinds = ("conv2*:fp32", "conv*:int8", "conv2*:FP16")
    done = build(*IMAGES, "--method", "max", *(f"--layer-precision={kind}" for kind in kinds))
    assert (done.record.precision, int8_layers(done.saved)) == ("INT8+FP16", {"conv1_node"})
    assert (given().layers["stem_node"], given().layers["conv2_node"]) == ("FLOAT", "HALF")


def test_a_range_by_hand_overrides_the_file_which_overrides_calibration(build):
    Path("ranges.txt").write_bytes(b"\xef\xbb\xbf# from training\r\n\r\ninput: 2\r\nrelu1: 3\r\n")
    saved = build(*INT8, "--no-fp16", *IMAGES, "--tensor-ranges", "ranges.txt", "--tensor-range", "relu1:7.5").saved
    assert (range_of(saved, "input"), range_of(saved, "relu1")) == pytest.approx((2, 7.5))
    assert range_of(saved, "pooled") == range_of(build(*INT8, "--no-fp16", *IMAGES).saved, "pooled")


def test_ranges_for_every_tensor_need_no_data(build):
    done = build("--int8", *(f"--tensor-range={name}:6" for name in ("input", "pooled", "relu1", "relu2")))
    assert (done.record.int8.source, done.record.timing_only, done.record.accuracy) == ("given ranges", False, None)
    assert "not checked" in done.err
    assert models.error(logits(done.saved), logits(models.cnn())) < 0.1


def test_extra_outputs_keep_their_type_and_are_checked(build, given):
    record = build("--fp16", *IMAGES, "--extra-output", "relu[01]").record
    assert types(given().outputs) == dict.fromkeys(("logits", "relu0", "relu1"), "FLOAT")
    assert {output.name for output in record.accuracy.outputs} == given().outputs.keys()
