"""`--weights`, for a Caffe network whose weights are not beside it."""

from pathlib import Path

import pytest

from tests.graph.test_caffe import layer, write
from tests.support import models


@pytest.fixture(autouse=True)
def network(workdir):
    convolution = layer("Convolution", "convolution_param { num_output: 8 kernel_size: 1 bias_term: false }")
    Path("trained").mkdir()
    write(Path("trained"), convolution, {"it": [models.weight(8, 4, 1, 1)]})
    Path("trained/net.prototxt").rename("net.prototxt")
    return ["--weights", "trained/net.caffemodel"]


def test_compare_gives_them_to_the_caffe_side(cli, network):
    cli.ok("quantize", "net.prototxt", *network, "--fp16", "-o", "half.onnx")
    assert 0 < cli("compare", "net.prototxt", "half.onnx", *network, "--json").json["result"]["error"] < 0.01
    assert "--weights only applies" in cli("compare", "half.onnx", "half.onnx", *network).err


def test_profile_builds_with_them(cli, machine, network):
    machine.on_build(lambda engine: engine.times.append(("it", 0.1)))
    cli.ok("profile", "net.prototxt", *network, "--iterations", 10, "--warmup", 0)
    assert "--weights only applies" in cli("profile", "net.fp32.profile.trt", *network).err
