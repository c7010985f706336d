"""What trtkit 0.1 wrote must keep opening."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from tests.support.stored import unpacked
from trtkit.core.record import read_record
from trtkit.core.serialization import plain
from trtkit.runtime.plugins.base import restore
from trtkit.spec.options import without_defaults

FEED = {"input": (np.arange(768, dtype=np.float32) * 37 % 101 / 100).reshape(1, 3, 16, 16)}


@pytest.fixture(autouse=True)
def stored(workdir):
    shutil.copytree(unpacked("version-1"), ".", dirs_exist_ok=True)


def test_a_record(cli):
    record = read_record("old.plan")
    assert (record.precision, record.target.compute_capabilities) == ("INT8+FP16", ("8.9",))
    assert (record.int8.float_nodes, record.accuracy.outputs[0].worst_channel) == ({"output_node": "--keep-fp32"}, 4)
    assert record.independence is None
    assert "output: error 0.00785" in cli("inspect", "old.plan").out
    assert "the precision options changed" in trtkit.build("model.onnx", "old.plan").rebuilt_because


def test_a_cache_and_its_companion():
    precision = trtkit.Precision(int8=True, calib_cache="model.cache")
    result = trtkit.quantize("model.onnx", "int8.onnx", precision=precision)
    assert result.int8.repairs == ("channel rescaling", "weight rounding", "bias correction")
    assert list(result.int8.float_nodes) == ["output_node"]
    expected = np.load("expected.npy")
    assert models.error(models.run("int8.onnx", FEED)["output"], expected) < 1e-3
    assert models.error(models.run("model.onnx", FEED)["output"], expected) > 3e-3


@pytest.mark.parametrize("with_data", [True, False])
def test_a_gated_cache_is_used_without_calibrating_again(with_data):
    before = Path("gated/model.cache.trtkit").read_bytes()
    precision = trtkit.Precision(int8=True, method="max", calib_cache="gated/model.cache")
    gated = {"data": trtkit.ImageFolder("gated/images"), "check": trtkit.Check(max_error=0.05)} if with_data else {}
    result = trtkit.quantize("gated/model.onnx", "int8.onnx", precision=precision, **gated)
    assert (result.int8.source, list(result.int8.float_nodes)) == ("cache", ["depthwise_node"])
    assert Path("gated/model.cache.trtkit").read_bytes() == before
    assert not with_data or (result.accuracy.held_out and result.accuracy.error == pytest.approx(0.0176, rel=0.05))


def test_an_option_at_its_default_is_no_part_of_a_key():
    stored = {"max_error": 0.05, "check_on": "auto", "mask": None}
    assert without_defaults(trtkit.Check, stored) == without_defaults(trtkit.Check, plain(trtkit.Check(max_error=0.05)))
    assert without_defaults(trtkit.Check, stored) == {"max_error": 0.05}


def test_the_graph_name_of_a_model_calibrated_on_random_data():
    proto = models.cnn()
    proto.graph.name = "trtkit INT8 calibrated on random data: timing only"
    assert trtkit.build(models.save(proto, "noise.onnx")).record.timing_only


def test_a_plugins_state():
    plugin = restore(trtkit.MaxPoolPlugin, Path("plugin.state").read_bytes())
    assert plugin == trtkit.MaxPoolPlugin(kernel_shape=(3, 2), strides=(2, 1), pads=(1, 0, 1, 1), pType=1)


def test_a_config():
    builds = trtkit.build_config()
    assert {name: (each.engine.as_posix(), each.record.precision) for name, each in builds.items()} == {
        "half": ("half.trt", "FP16"),
        "cached": ("engines/cached.plan", "INT8+FP16"),
    }
    assert builds["half"].record.profiles == ({"input": "1x3x16x16..2x3x16x16..4x3x16x16"},)


def test_a_dump():
    result = trtkit.compare("model.onnx", "dump")
    assert result.data == "the inputs recorded in dump"
    assert [row.name for row in result.tensors] == ["output"] and 1e-3 < result.error < 0.1
    trtkit.dump_tensors("model.onnx", "dump", runtime="onnxruntime", formats=())
    assert [path.name for path in Path("dump").iterdir()] == ["tensor_summary.json"]


def test_a_tuned_plan():
    result = trtkit.build("model.onnx", plan="model.tuned", save_onnx="saved.onnx")
    assert result.record.precision == "INT8+FP16" and result.record.int8.repairs
    assert (
        1e-3 < models.error(models.run("saved.onnx", FEED)["output"], models.run("model.onnx", FEED)["output"]) < 0.05
    )
