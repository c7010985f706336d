"""`export --deepstream`. No DeepStream runs here, so its documented preprocessing is applied to a picture."""

import configparser
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.support import models
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset

pytestmark = pytest.mark.usefixtures("workdir")


def exported(preprocess, shape=(1, 3, 16, 24), output="y", **precision):
    """The keys, the differences, the picture, and the tensor that trtkit makes of it."""
    Path("one").mkdir()
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 48, 3), dtype=np.uint8))
    picture.save("one/a.png")
    proto = models.model(f"(float{list(shape)} x) => (float{list(shape)} y) {{ y = Neg (x) }}")
    proto.graph.output[0].name = proto.graph.node[0].output[0] = output
    data = trtkit.ImageFolder("one", preprocess)
    built = trtkit.build(models.save(proto, "net.onnx"), data=data, precision=trtkit.Precision(**precision))
    result = trtkit.export(built.engine, deepstream="configs/nvinfer.txt")
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(result.files[0], "utf-8")
    tensor = open_dataset(data, [TensorSpec("x", "float32", shape)], {}).feed({"x": shape})["x"][0]
    return dict(parser["property"]), " ".join(result.differences), picture, tensor


def nvinfer(keys, picture):
    """y = net-scale-factor * (x - offsets[c]), as NVIDIA's page on Gst-nvinfer has it, after scaling onto black."""
    channels, height, width = map(int, keys["infer-dims"].split(";"))
    picture, size = picture.convert("L" if keys["model-color-format"] == "2" else "RGB"), (width, height)
    if keys["maintain-aspect-ratio"] == "1":
        factor = min(width / picture.width, height / picture.height)
        size = round(picture.width * factor), round(picture.height * factor)
    corner = ((width - size[0]) // 2, (height - size[1]) // 2) if keys["symmetric-padding"] == "1" else (0, 0)
    method = {"0": Image.Resampling.NEAREST, "1": Image.Resampling.BILINEAR}[keys["scaling-filter"]]
    canvas = Image.new(picture.mode, (width, height))
    canvas.paste(picture.resize(size, method), corner)
    x = np.asarray(canvas).reshape(height, width, channels)[..., :: -1 if keys["model-color-format"] == "1" else 1]
    y = float(keys["net-scale-factor"]) * (x - np.array(keys["offsets"].split(";"), float))
    return y if keys["network-input-order"] == "1" else y.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"preset": "yolo", "pad_value": 0}, (1, 3, 16, 24)),
        ({"preset": "yolox", "pad_value": 0, "interpolation": "nearest"}, (2, 3, 16, 24)),
        ({"resize": "stretch", "bgr": True, "mean": (0.1, 0.4, 0.7), "std": 0.25}, (1, 16, 24, 3)),
        ({"resize": "stretch", "scale": False, "mean": 127.5, "std": 128}, (1, 1, 16, 24)),
    ],
)
def test_nvinfers_formula_gives_trtkits_own_tensor(settings, shape):
    keys, differences, picture, tensor = exported(trtkit.Preprocess(**settings), shape)
    np.testing.assert_allclose(nvinfer(keys, picture), tensor, atol=1e-5)
    assert not differences and keys["batch-size"] == str(shape[0])
    assert Path("configs", keys["model-engine-file"]).samefile("net.trt")


def test_a_deviation_for_each_channel_gets_the_nearest_form_with_its_true_error():
    keys, differences, picture, tensor = exported(
        trtkit.Preprocess("imagenet", resize="stretch", interpolation="nearest")
    )
    stated = float(re.search(r"off by at most ([\d.]+),", differences)[1])
    assert np.abs(nvinfer(keys, picture) - tensor).max() == pytest.approx(stated, rel=0.02)
    assert stated < 0.05 and "--input-type uint8" in differences


@pytest.mark.parametrize(
    ("preset", "words"), [("yolo", "pads with black"), ("imagenet", "cannot crop"), (None, "the default")]
)
def test_what_nvinfer_cannot_do_is_said_and_kept_in_the_file(caplog, preset, words):
    _, differences, _, _ = exported(trtkit.Preprocess(preset))
    assert all(words in text for text in (differences, caplog.text, Path("configs/nvinfer.txt").read_text()))
    assert "loads in neither" in caplog.text


def test_an_engine_that_takes_bytes_normalises_for_itself_and_gets_no_floats():
    keys, differences, _, _ = exported(trtkit.Preprocess("imagenet", resize="stretch", bgr=True), input_type="uint8")
    wanted = {"net-scale-factor": "1", "offsets": "0;0;0", "model-color-format": "0", "network-input-order": "1"}
    assert wanted.items() <= keys.items() and (keys["infer-dims"], keys["input-tensor-from-meta"]) == ("3;16;24", "1")
    assert "only float32" in differences and "deviation" not in differences


def test_names_stay_text():
    keys, _, _, _ = exported(trtkit.Preprocess("yolo"), output=" a;b\\\ncustom-lib-path=x")
    assert keys["output-blob-names"] == r"\sa\;b\\\ncustom-lib-path=x" and "custom-lib-path" not in keys
