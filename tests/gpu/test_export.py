"""`export` of engines that are loaded, with the shapes that TensorRT itself gives."""

import numpy as np
import pytest

import trtkit
from tests.gpu.test_engine import QUICK, TF32_ERROR
from tests.support import models, pictures
from tests.support.builds import RANGE
from trtkit.runtime.backend import load_backend

pytestmark = pytest.mark.gpu


@pytest.fixture
def build(tmp_path):
    if load_backend().name == "rtx":
        pytest.skip("no server loads a TensorRT-RTX engine")
    pictures.folder(tmp_path / "images")
    data = trtkit.ImageFolder(tmp_path / "images", trtkit.Preprocess("yolo"))
    return lambda proto, *shapes: (
        trtkit.build(models.save(proto, tmp_path / "model.onnx"), data=data, shapes=shapes, options=QUICK).engine
    )


def test_an_engine_that_is_batched_gives_each_sample_its_own_answer(build, tmp_path):
    path, x = build(models.cnn(), RANGE), models.normal(8, 3, 16, 16)
    _, triton, nvinfer = trtkit.export(path, triton=tmp_path / "models", deepstream=tmp_path / "nvinfer.txt").files
    assert "dynamic_batching" in triton.read_text() and "batch-size=8" in nvinfer.read_text()
    with trtkit.Engine(path) as engine:
        alone = np.concatenate([engine.infer({"input": row[None]})["logits"] for row in x])
        assert models.error(engine.infer({"input": x})["logits"], alone) < TF32_ERROR


def test_frames_that_would_mix_are_kept_apart(build, tmp_path):
    text = "(float[N, 3, 16, 16] input) => (float[N, 3, 16, 16] y) { y = Softmax <axis = 0> (input) }"
    path = build(models.model(text), RANGE)
    _, triton, nvinfer = trtkit.export(path, triton=tmp_path / "models", deepstream=tmp_path / "nvinfer.txt").files
    assert "max_batch_size: 0" in triton.read_text() and "batch-size=1\n" in nvinfer.read_text()


def test_only_triton_takes_an_output_whose_size_depends_on_the_data(build, tmp_path):
    path = build(models.model("(float[1, 3, 16, 16] input) => (int64[4, M] y) { y = NonZero (input) }"))
    with pytest.raises(trtkit.InputError, match="may depend on the data"):
        trtkit.export(path, deepstream=tmp_path / "nvinfer.txt")
    assert "dims: [ 4, -1 ]" in trtkit.export(path, triton=tmp_path / "models").files[1].read_text()
