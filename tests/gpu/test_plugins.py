import json
import runpy
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from trtkit.runtime.backend import load_backend
from trtkit.runtime.cuda.contexts import open_device

pytestmark = pytest.mark.gpu

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


def launch(plugin, x, scales):
    """The plugin's result. The output buffer is longer than needed, to catch a write past its end."""
    [shape] = plugin.output_shapes([x.shape])
    y = np.full(np.prod(shape) + 256, 99, x.dtype)
    device = open_device()
    with device.active(), ExitStack() as stack:
        stream = device.create_stream()
        stack.callback(device.free_stream, stream)
        tensors = []
        for array, dims, scale in zip((x, y), (x.shape, tuple(shape)), scales, strict=True):
            pointer = device.allocate(array.nbytes)
            stack.callback(device.free, pointer)
            device.upload(pointer, array, stream)
            tensors.append(trtkit.PluginTensor(pointer, dims, x.dtype.name, scale))
        plugin.launch(tensors[:1], tensors[1:], stream)
        device.download(y, tensors[1].pointer, stream)
        device.synchronize(stream)
    assert (y[-256:] == 99).all()
    return y[:-256].reshape(shape)


def reference(plugin, x):
    pads = list(plugin.pads) if len(plugin.pads) == 4 else [*plugin.pads, *plugin.pads]
    window = f"kernel_shape = {list(plugin.kernel_shape)}, strides = {list(plugin.strides)}, pads = {pads}"
    op = "AveragePool" if plugin.pType else "MaxPool"
    proto = models.model(f"(float[N, C, H, W] x) => (float[N, C, P, Q] y) {{ y = {op} <{window}> (x) }}")
    return models.run(proto, {"x": x.astype(np.float32)})["y"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3), ("int8", 0.501)])
def test_launch_matches_onnxruntime(dtype, tolerance):
    rng = np.random.default_rng(0)
    for index in range(60):
        kernel = rng.integers(1, 6, 2).tolist()
        pads = rng.integers(0, kernel * (1 + index // 2 % 2)).tolist()
        plugin = trtkit.MaxPoolPlugin(tuple(kernel), tuple(rng.integers(1, 4, 2).tolist()), tuple(pads), index % 2)
        shape = rng.integers((1, 1, 5, 5), (5, 9, 30, 30))
        if dtype == "int8":
            x, scales = rng.integers(-128, 128, shape).astype(dtype), rng.uniform(0.5, 1, 2).tolist()
        else:
            # Mostly negative, so that padding which counted as zero would win a maximum.
            x, scales = rng.normal(-1, 1, shape).astype(dtype), (1.0, 1.0)
        want = np.clip(reference(plugin, x) * scales[0] / scales[1], -128, 127)
        got = launch(plugin, x, scales)
        assert got.shape == want.shape, plugin
        np.testing.assert_allclose(got.astype(np.float32), want, rtol=0, atol=tolerance, err_msg=str(plugin))


def detector():
    """64 boxes with three classes, decoded in the plainest way, then EfficientNMS_TRT."""
    proto = models.model(
        """(float[1, 3, 16, 16] images)
            => (int32[1, 1] count, float[1, 10, 4] boxes, float[1, 10] scores, int32[1, 10] classes) {
            stem = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (images, w0)
            relu0 = Relu (stem)
            body = Conv <pads = [1, 1, 1, 1]> (relu0, w1)
            relu1 = Relu (body)
            head = Conv (relu1, w2)
            flat = Reshape (head, rows)
            table = Transpose <perm = [0, 2, 1]> (flat)
            squashed = Sigmoid (table)
            all_boxes, all_scores = Split <axis = 2> (squashed, columns)
            count, boxes, scores, classes = TRT.EfficientNMS_TRT <
                background_class = -1, box_coding = 1, iou_threshold = 0.5, max_output_boxes = 10,
                plugin_version = "1", score_activation = 0, score_threshold = 0.25
            > (all_boxes, all_scores)
        }""",
        w0=models.weight(32, 3, 3, 3),
        w1=models.weight(32, 32, 3, 3),
        w2=models.weight(7, 32, 1, 1),
        rows=np.array([1, 7, 64], np.int64),
        columns=np.array([4, 3], np.int64),
    )
    proto.opset_import.add(domain="TRT", version=1)
    return proto


def test_a_standard_plugin_builds_in_int8_and_is_profiled_from_a_new_process(tmp_path):
    if load_backend().name == "rtx":
        pytest.skip("TensorRT-RTX has no EfficientNMS_TRT")
    model, engine = models.save(detector(), tmp_path / "nms.onnx"), tmp_path / "nms.trt"
    data = [{"images": models.normal(1, 3, 16, 16, seed=seed)} for seed in range(8)]
    options = trtkit.BuilderOptions(optimization_level=0)
    precision, check = trtkit.Precision(int8=True, fp16=False), trtkit.Check(gate=False)
    trtkit.build(model, engine, precision=precision, data=data, check=check, options=options)
    with trtkit.Engine(engine) as loaded:
        found = loaded.infer(data[0])
    count = found["count"].item()
    assert 0 < count <= 10 and (found["scores"][0, :count] >= 0.25).all()

    command = [sys.executable, "-m", "trtkit", "profile", str(engine), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # The plugin's layer is named after its node.
    assert "count_node" in json.dumps(json.loads(done.stdout))


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [({}, 5e-3), ({"fp16": True}, 1e-2), ({"int8": True}, 0.1)],
    ids=["fp32", "fp16", "int8"],
)
def test_a_python_plugin_end_to_end(precision, tolerance, tmp_path):
    if not (backend := load_backend()).can.python_plugins:
        pytest.skip(f"{backend} accepts no Python plugin")
    swapped, _ = runpy.run_path(str(EXAMPLE / "swap_max_pool.py"))["swap"](models.cnn())
    model, engine, plugins = models.save(swapped, tmp_path / "m.onnx"), tmp_path / "m.trt", [EXAMPLE / "plugin.py"]
    trtkit.build(
        model,
        engine,
        precision=trtkit.Precision(**precision),
        data=[{"input": models.normal(4, 3, 16, 16, seed=seed)} for seed in range(4)],
        shapes=["input:1x3x16x16..4x3x16x16..8x3x16x16"],
        options=trtkit.BuilderOptions(optimization_level=0, plugins=plugins),
    )
    with trtkit.Engine(engine, plugins=plugins) as loaded:
        for batch in (1, 7):
            feed = {"input": models.normal(batch, 3, 16, 16)}
            assert models.error(loaded.infer(feed)["logits"], models.run(models.cnn(), feed)["logits"]) < tolerance


def test_a_python_plugin_is_refused_before_parsing_where_it_cannot_run(tmp_path):
    if load_backend().can.python_plugins:
        pytest.skip("this TensorRT accepts Python plugins")
    swapped, _ = runpy.run_path(str(EXAMPLE / "swap_max_pool.py"))["swap"](models.cnn())
    options = trtkit.BuilderOptions(plugins=[EXAMPLE / "plugin.py"])
    with pytest.raises(trtkit.UnsupportedError, match="Python plugins"):
        trtkit.build(models.save(swapped, tmp_path / "m.onnx"), tmp_path / "m.trt", options=options)
