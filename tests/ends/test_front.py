"""`--frame` and `--input-type uint8`."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

import trtkit
from tests.support import models
from trtkit import BuilderOptions, DataFiles, ImageFolder, InputError, Precision, Preprocess
from trtkit.core.record import read_record
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.data.images.picture import place
from trtkit.graph.edit import input_specs
from trtkit.pipeline.ends import outer
from trtkit.pipeline.prepare import prepare
from trtkit.pipeline.storage.recipes import for_optimized
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import resolve

IMAGENET_BGR = Preprocess("imagenet", bgr=True)
BYTES, ANY = {"precision": Precision(input_type="uint8")}, "5x5..40x60..90x120"


def negation(folder, declaration, data, **more):
    path = models.save(models.model(f"({declaration} x) => ({declaration} y) {{ y = Neg (x) }}"), folder / "m.onnx")
    return prepare(BuildSpec(path, data=data, **more))


def proto_of(workload):
    onnx.checker.check_model(proto := ir.serde.serialize_model(outer(workload).model), full_check=True)
    return proto


def noise(height, width):
    return np.random.default_rng(0).integers(40, 216, (height, width, 3), np.uint8)


def on_host(data, shape):
    return next(open_dataset(data, [TensorSpec("x", "float32", shape)], {}).batches(1)).feed["x"]


@pytest.mark.parametrize(
    ("declaration", "settings", "shape"),
    [
        ("float[N, 3, 8, 6]", IMAGENET_BGR, (-1, 8, 6, 3)),
        ("float[2, 8, 6, 3]", IMAGENET_BGR, (2, 8, 6, 3)),
        ("float[3, 8, 6]", Preprocess("yolo"), (8, 6, 3)),
        ("float[1, 3, 8, 6]", Preprocess("yolox"), (1, 8, 6, 3)),
        ("float[1, 3, 8, 6]", Preprocess(scale=False), (1, 8, 6, 3)),
        ("float16[1, 1, 8, 6]", Preprocess(mean=0.5, std=0.25), (1, 8, 6, 1)),
    ],
)
def test_bytes_give_what_preprocessing_gave(tmp_path, declaration, settings, shape):
    Image.fromarray(noise(20, 30)).save(tmp_path / "a.png")
    data = ImageFolder(tmp_path, settings)
    want = next(negation(tmp_path, declaration, data).data.batches(1)).feed["x"]
    workload = negation(tmp_path, declaration, data, **BYTES)
    assert input_specs(outer(workload).model) == [TensorSpec("x", "uint8", shape)]
    got = -models.run(proto_of(workload), next(workload.data.frames.batches(1)).feed)["y"]
    np.testing.assert_allclose(got, want, atol=2e-3 if "16" in declaration else 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"resize": "crop"},
        {"resize": "crop", "crop_fraction": 0.8, "crop_rounding": "even", "interpolation": "bicubic", "bgr": True},
        {"resize": "stretch", "interpolation": "lanczos"},
        {"resize": "stretch", "interpolation": "area", "crop_fraction": 0.5},
        {"interpolation": "nearest", "pad_position": "top-left", "pad_value": 7},
        {"interpolation": "bicubic"},
    ],
    ids=str,
)
def test_frames_of_any_size_are_resized_as_on_the_host(tmp_path, settings):
    data = ImageFolder(tmp_path, Preprocess(scale=False, **settings))
    options = BuilderOptions(frame=ANY, frame_order="bgr")
    proto = proto_of(negation(tmp_path, "float[N, 3, 14, 22]", data, options=options))
    for height, width in np.random.default_rng(0).integers(5, (90, 120), (12, 2)):
        Image.fromarray(pixels := noise(height, width)).save(tmp_path / "a.png")
        error = np.abs(models.run(proto, {"x": pixels[None, ..., ::-1]})["y"] + on_host(data, (1, 3, 14, 22)))
        # A pixel that lies on the edge of a box filter falls to either side by Pillow's rounding.
        assert np.quantile(error, 0.9 if settings.get("interpolation") in ("nearest", "area") else 1) < 1.5


@pytest.mark.parametrize(
    ("frame", "size"), [(ANY, (9, 7)), (ANY, (83, 120)), ((48, 72), (48, 72)), ("37x50", (37, 50))]
)
def test_a_bilinear_letterbox_is_opencvs_and_calibration_sees_the_same(tmp_path, frame, size):
    Image.fromarray(pixels := noise(*size)).save(tmp_path / "a.png")
    settings, options = Preprocess(scale=False), BuilderOptions(frame=frame)
    workload = negation(tmp_path, "float[1, 24, 24, 3]", ImageFolder(tmp_path, settings), options=options)
    at, want = place(size[::-1], (24, 24), resolve(settings), tmp_path / "a.png"), np.full((24, 24, 3), 114.0)
    want[at.corner[1] :, at.corner[0] :][: at.resized[1], : at.resized[0]] = cv2.resize(np.float32(pixels), at.resized)
    np.testing.assert_allclose(-models.run(proto_of(workload), {"x": pixels[None]})["y"][0], want, atol=0.01)
    batch = next(workload.data.batches(1))
    np.testing.assert_allclose(batch.feed["x"][0], want, atol=0.01)
    assert batch.placements == {0: at}


def test_a_grey_model_takes_frames_in_colour(tmp_path):
    Image.fromarray(pixels := noise(30, 40)).save(tmp_path / "a.png")
    data = ImageFolder(tmp_path, Preprocess(resize="stretch", scale=False))
    proto = proto_of(negation(tmp_path, "float[1, 1, 8, 8]", data, options=BuilderOptions(frame=ANY)))
    np.testing.assert_allclose(-models.run(proto, {"x": pixels[None]})["y"], on_host(data, (1, 1, 8, 8)), atol=1.5)


@pytest.mark.parametrize("more", [BYTES, {"options": BuilderOptions(frame=ANY, decode=True)}])
def test_it_builds(workdir, more):
    data, shapes = ImageFolder("images", IMAGENET_BGR), ["input:1x3x16x16..2x3x16x16..4x3x16x16"]
    record = trtkit.build(
        "model.onnx", data=data, shapes=shapes, task=trtkit.TaskOptions(tasks="classify"), **more
    ).record
    assert record.inputs[0].dtype == "uint8" and record.ends.front.preprocessing["bgr"]
    assert record.profiles[0]["input"].endswith("..4x90x120x3" if "options" in more else "..4x16x16x3")


@pytest.mark.parametrize(
    ("declaration", "data", "frame", "message"),
    [
        ("float[1, 8]", trtkit.RandomData(), None, "float picture"),
        ("int32[1, 3, 8, 8]", trtkit.RandomData(), None, "float picture"),
        ("float[1, 5, 8, 8]", trtkit.RandomData(), None, "1 or 3 channels"),
        ("float[1, 3, 8, 8]", DataFiles("a.npy"), None, "--images"),
        ("float[1, 3, 8, 8]", None, "1080", "such as 1080x1920"),
        ("float[1, 3, 8, 8]", None, "9x9..5x5..20x20", "rising order"),
        ("float[1, 3, 224, 224]", ImageFolder("", IMAGENET_BGR), "1x1..9x9..4000x4000", "too narrow"),
    ],
)
def test_what_cannot_be_a_front_end_is_refused(tmp_path, declaration, data, frame, message):
    with pytest.raises(InputError, match=message):
        negation(tmp_path, declaration, data, options=BuilderOptions(frame=frame), **BYTES)


def test_what_0_2_stored_for_uint8_is_read_as_a_front_end(workdir):
    """Its record had only the option, and its cache had the input's range under the name of the last added tensor."""
    data = ImageFolder("images", IMAGENET_BGR)
    record = trtkit.build("model.onnx", data=data, **BYTES).record
    workload = prepare(BuildSpec(Path("model.onnx"), data=data, **BYTES))
    stored = json.loads(Path("model.trt.json").read_text())
    Path("model.trt.json").write_text(json.dumps({name: each for name, each in stored.items() if name != "ends"}))
    front = read_record("model.trt").ends.front
    assert front.input == "input" and front.preprocessing | {"layout": "nchw"} == record.ends.front.preprocessing
    assert for_optimized(Recipe(Plan(), ranges={"input/shifted": 2.5}), workload).ranges == {"input": 2.5}
