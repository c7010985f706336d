import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

from tests.support import models
from trtkit import DataFiles, ImageFolder, InputError, Preprocess
from trtkit.core.shapes import TensorSpec, resolve_profiles
from trtkit.data.dataset import open_dataset
from trtkit.data.images.uint8_input import accept_bytes, as_bytes
from trtkit.graph.edit import input_specs
from trtkit.graph.load import load_model
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building.compile import Job, compile_engine, parser_problems

IMAGENET_BGR = Preprocess("imagenet", bgr=True)


def load(proto, folder):
    return load_model(models.save(proto, folder / "model.onnx"))


def negation(declaration):
    return models.model(f"({declaration} x) => ({declaration} y) {{ y = Neg (x) }}")


def output(model, data):
    proto = ir.serde.serialize_model(model)
    onnx.checker.check_model(proto, full_check=True)
    return models.run(proto, next(open_dataset(data, input_specs(model), {}).batches(1)).feed)["y"]


@pytest.mark.parametrize(
    ("declaration", "settings", "shape"),
    [
        ("float[N, 3, 8, 6]", IMAGENET_BGR, (-1, 8, 6, 3)),
        ("float[2, 8, 6, 3]", IMAGENET_BGR, (2, 8, 6, 3)),
        ("float[3, 8, 6]", Preprocess(), (8, 6, 3)),
        ("float[1, 3, 8, 6]", Preprocess("yolox"), (1, 8, 6, 3)),
        ("float[1, 3, 8, 6]", Preprocess(scale=False), (1, 8, 6, 3)),
        ("float16[1, 1, 8, 6]", Preprocess(mean=0.5, std=0.25), (1, 8, 6, 1)),
    ],
)
def test_bytes_give_what_preprocessing_gave(tmp_path, declaration, settings, shape):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save(tmp_path / "a.png")
    data = ImageFolder(tmp_path, settings)
    model = load(negation(declaration), tmp_path)
    want = output(model, data)
    accept_bytes(model, data)
    assert input_specs(model) == [TensorSpec("x", "uint8", shape)]
    np.testing.assert_allclose(output(model, as_bytes(data)), want, atol=2e-3 if "16" in declaration else 1e-6)


@pytest.mark.parametrize("settings", [Preprocess(), IMAGENET_BGR])
def test_it_builds(tmp_path, settings):
    model = load(models.cnn(), tmp_path)
    accept_bytes(model, ImageFolder(tmp_path, settings))
    source = ir.serde.serialize_model(model).SerializeToString()
    job = Job(source, resolve_profiles(input_specs(model), ["input:2x16x16x3"]))
    assert parser_problems(load_backend(), source, job.options) == []
    assert compile_engine(load_backend(), job).serialized


@pytest.mark.parametrize(
    ("declaration", "data", "message"),
    [
        ("float[1, 8]", None, "float picture"),
        ("int32[1, 3, 8, 8]", None, "float picture"),
        ("float[1, 5, 8, 8]", None, "1 or 3 channels"),
        ("float[1, 3, 8, 8]", DataFiles("a.npy"), "--images"),
    ],
)
def test_what_is_no_picture_is_refused(tmp_path, declaration, data, message):
    with pytest.raises(InputError, match=message):
        accept_bytes(load(negation(declaration), tmp_path), data)
