"""The user's own preprocessing, and what a DataLoader yields."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.support.builds import INT8
from trtkit.core.record import read_record
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.spec.build import BuildSpec

pytestmark = pytest.mark.usefixtures("workdir")

PICTURE = TensorSpec("input", "float32", (-1, 3, 16, 16))
SCRIPT = """
import numpy as np
from neighbour import SIZE

def preprocess(picture):
    return np.asarray(picture.resize(SIZE, 2), np.float32).transpose(2, 0, 1) * np.float32(1 / 255)

def doubled(picture):
    return 2 * preprocess(picture)
"""


class Tensor:
    """As one of torch's on a GPU, it gives its values only once it is detached and on the CPU."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def detach(self):
        return self

    def cpu(self):
        return self._array


def planes(picture):
    return np.asarray(picture.resize((16, 16), Image.Resampling.BILINEAR)).transpose(2, 0, 1) / 255


def whole(data, inputs=(PICTURE,)):
    batches = list(open_dataset(data, inputs, {}).batches(5))
    return {spec.name: np.concatenate([batch.feed[spec.name] for batch in batches]) for spec in inputs}


@pytest.mark.parametrize(
    "transform", [planes, lambda p: Tensor(planes(p)), lambda p: planes(p)[None], lambda p: {"input": [planes(p)]}]
)
def test_a_callable_gives_what_the_same_options_give(transform):
    expected = whole(trtkit.ImageFolder("images", trtkit.Preprocess(resize="stretch"), samples=7))["input"]
    np.testing.assert_allclose(whole(trtkit.ImageFolder("images", transform, samples=7))["input"], expected, atol=1e-6)


def test_it_serves_paired_folders_beside_a_fed_input():
    inputs = PICTURE, TensorSpec("other", "float32", PICTURE.shape), TensorSpec("gain", "float32", (-1, 1))
    feed = whole(trtkit.ImageFolder({"input": "images", "other": "images"}, planes, feed={"gain": 2}), inputs)
    np.testing.assert_array_equal(feed["input"], feed["other"])
    assert feed["gain"].tolist() == [[2]] * 12


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (lambda p: planes(p).transpose(1, 2, 0), "gives 16x16x3 for .* whether the channels come first"),
        (lambda p: planes(p) * np.nan, "cannot hold"),
        (lambda p: None, "Expected an array of numbers"),
        (lambda p: {"pixel_values": planes(p)}, "nothing for 'input'"),
        (lambda p: 1 / 0, "failed on .*ZeroDivisionError"),
    ],
)
def test_a_wrong_result_names_the_picture(transform, words):
    with pytest.raises(trtkit.TrtkitError, match=words):
        whole(trtkit.ImageFolder("images", transform))


def test_a_transform_for_training_is_noticed(caplog):
    random = np.random.default_rng(0)
    whole(trtkit.ImageFolder("images", lambda p: planes(p) + random.random()))
    assert "is random" in caplog.text


def test_a_build_with_a_callable_is_never_taken_for_one_with_a_preset():
    arguments = {"precision": trtkit.Precision(int8=True, method="max"), "data": trtkit.ImageFolder("images", planes)}
    assert trtkit.build("model.onnx", **arguments).record.accuracy.error < 0.1
    assert not trtkit.build("model.onnx", **arguments).reused
    with pytest.raises(trtkit.InputError, match="how a picture becomes"):
        trtkit.export("model.trt", deepstream="nvinfer.txt")
    with pytest.raises(trtkit.InputError, match="picture options"):
        trtkit.build("model.onnx", data=arguments["data"], precision=trtkit.Precision(input_type="uint8"))


def test_the_command_line_and_the_file_of_builds_take_it_from_a_file(cli):
    Path("code").mkdir()
    Path("code/mine.py").write_text(SCRIPT)
    Path("code/neighbour.py").write_text("SIZE = 16, 16")
    for name, flags in [("a", ("--resize", "stretch")), ("b", ("--preprocess", "code/mine.py"))]:
        cli.ok("quantize", "model.onnx", "-o", f"{name}.onnx", *INT8, "--images", "images", *flags)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()

    table = '[builds.net]\nmodel = "../model.onnx"\nimages = "../images"\nfp16 = true\npreprocess = "mine.py:doubled"'
    Path("code/trtkit.toml").write_text(table)
    cli.ok("build", "--config", "code/trtkit.toml")
    recorded = BuildSpec.recorded(read_record("code/net.trt")).data
    np.testing.assert_allclose(
        whole(recorded)["input"], 2 * whole(trtkit.ImageFolder("images", planes))["input"], atol=1e-6
    )

    for flags, words in [
        (("--preprocess", "code/mine.py:double"), "Did you mean doubled"),
        (("--preprocess", "absent.py"), "does not exist"),
        (("--preprocess", "code/mine.py", "--bgr"), "--bgr does not combine"),
        (("--preprocess", "code/mine.py", "--save-onnx", "code/mine.py"), "already an input"),
        (("--preprocess", "resnet"), "FILE.py"),
    ]:
        assert words in cli.refusal("build", "model.onnx", "--fp16", "--images", "images", *flags)


def test_a_loaders_labels_are_left_out():
    images, labels = np.random.default_rng(0).random((6, 3, 16, 16), np.float32), np.arange(6)
    for second in (Tensor(labels[:3]), Tensor(-images[:3]), ("a.jpg", "b.jpg", "c.jpg"), {"boxes": []}):
        loader = [[Tensor(images[start : start + 3]), second] for start in (0, 3)]
        np.testing.assert_array_equal(whole(loader)["input"], images)
    np.testing.assert_array_equal(whole(list(zip(images, labels, strict=True)))["input"], images)
    np.testing.assert_array_equal(whole([({"input": images}, labels)])["input"], images)
    np.testing.assert_array_equal(whole([list(images)])["input"], images, "a list of arrays is still a batch")


def test_a_loaders_tensors_go_to_the_inputs_in_order():
    ids, inputs = np.arange(8).reshape(2, 4), [TensorSpec(name, "int64", (-1, 4)) for name in ("ids", "mask")]
    feed = whole([[Tensor(ids), Tensor(ids % 2), Tensor(np.zeros(2))]], inputs)
    np.testing.assert_array_equal([feed["ids"], feed["mask"]], [ids, ids % 2])
