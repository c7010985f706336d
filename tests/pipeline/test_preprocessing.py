"""Pictures that are given no preprocessing."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.support import models, pictures
from tests.support.machine import H100
from trtkit.core.record import read_record
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.spec.build import built_with
from trtkit.spec.data import FoundImages, ImageFolder, Preprocess, as_options

COUNT = 48
UNIT = pictures.tensor(COUNT)
MEAN, STD = (np.float32(each).reshape(3, 1, 1) for each in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
NEAR_ONE = {"0 to 1": UNIT, "-1 to 1": UNIT * 2 - 1, "imagenet": (UNIT - MEAN) / STD}


@pytest.fixture(autouse=True)
def photos(no_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pictures.folder(Path("photos"), COUNT)


def network(front="s = Identity (x)", gain=1.0, bias=0.0, channels=3, **constants):
    """Two convolutions after `front`, which makes `s` of `x`."""
    random = np.random.default_rng(0)
    proto = models.model(
        f"""(float[N, {channels}, 16, 16] x) => (float[N, 16, 12, 12] y) {{
            {front}
            c = Conv (s, w, b)
            r = Relu (c)
            y = Conv (r, v)
        }}""",
        w=random.normal(0, 0.2 * gain, (16, channels, 3, 3)),
        b=random.normal(0, 1, 16) * bias,
        v=random.normal(0, 0.1, (16, 16, 3, 3)),
        **constants,
    )
    return models.save(proto, "net.onnx")


def quantize(model, **arguments):
    precision = trtkit.Precision(int8=True, method="max", **arguments.pop("precision", {}))
    return trtkit.quantize(model, "int8.onnx", data=ImageFolder("photos"), precision=precision, **arguments)


def error_on(values):
    return models.error(*(models.run(path, {"x": values})["y"] for path in ("int8.onnx", "net.onnx")))


@pytest.mark.parametrize(
    ("front", "constants"),
    [
        ("s = Div (x, k)", {"k": 255.0}),
        ("h = Mul (k, x) s = Sub (h, one)", {"k": 1 / 127.5, "one": 1.0}),
        ("h = Sub (x, m) s = Div (h, k)", {"m": MEAN * 255, "k": STD * 255}),
        ("s = Sub (x, m)", {"m": MEAN * 255}),
        (
            "s = BatchNormalization (x, g, z, m, k)",
            {"g": np.ones(3), "z": np.zeros(3), "m": np.full(3, 120.0), "k": np.full(3, 3600.0)},
        ),
    ],
)
def test_a_graph_that_normalizes_bytes_is_calibrated_on_them(front, constants):
    result = quantize(network(front, **constants), check=trtkit.Check(max_error=0.05))
    assert "the graph normalizes 0 to 255 itself" in result.data
    assert error_on(UNIT * 255) < 0.05


@pytest.mark.parametrize(
    ("front", "constants"), [("h = Sub (x, m) s = Div (h, k)", {"m": MEAN, "k": STD}), ("s = Mul (x, k)", {"k": 255.0})]
)
def test_a_graph_that_normalizes_0_to_1_leaves_one_convention(front, constants):
    result = quantize(network(front, **constants))
    assert "preprocessing found (the graph normalizes 0 to 1 itself)" in result.data
    assert error_on(UNIT) < 0.03


def test_dumps_and_comparisons_get_the_convention_that_a_build_would():
    model, data = network("s = Div (x, full)", full=255.0), trtkit.ImageFolder("photos")
    trtkit.dump_tensors(model, "dump", data=data, runtime="onnxruntime")
    assert np.load("dump/dump_inputs.npz")["x"].max() > 100
    assert trtkit.compare(model, "dump", data=data).error == 0
    assert "0 to 255" in trtkit.compare(model, model, data=data).data


def test_a_graph_that_normalizes_each_picture_by_itself_shows_no_scale():
    model = network("s = InstanceNormalization (x, g, z)", g=np.ones(3), z=np.zeros(3))
    assert "the graph normalizes" not in quantize(model).data


def test_small_filters_before_a_batch_normalization_are_no_sign_of_another_scale():
    text = """(float[N, 3, 16, 16] x) => (float[N, 8, 14, 14] y) {
        c = Conv (x, w)
        n = BatchNormalization (c, g, z, z, k)
        y = Conv (n, v)
    }"""
    sizes = {"w": models.weight(8, 3, 3, 3) / 1000, "v": models.weight(8, 8, 1, 1) / 1000, "k": np.full(8, 1e-6)}
    model = models.save(models.model(text, g=np.ones(8), z=np.zeros(8), **sizes), "net.onnx")
    assert "the layers respond" in quantize(model).data


@pytest.mark.parametrize("bias", [1, 0])  # with none, only the size of the filters tells
def test_a_scale_that_is_folded_into_the_weights_is_found(bias):
    result = quantize(network(gain=1 / 60, bias=bias))
    assert "barely respond" in result.data and "0 to 1" not in result.data
    assert error_on(UNIT * 255) < 0.03 and error_on((UNIT - MEAN) * 255) < 0.03


def test_dark_pictures_are_no_sign_of_another_scale(photos):
    for index, picture in enumerate(pictures.pixels(COUNT) // 40):
        Image.fromarray(picture).save(photos / f"{index:02}.png")
    assert "under 3 conventions" in quantize(network(bias=1)).data


def test_the_model_is_right_under_each_convention_that_is_left():
    assert "under 3 conventions" in quantize(network(bias=0.3)).data
    assert max(map(error_on, NEAR_ONE.values())) < 0.05
    trtkit.quantize("net.onnx", "int8.onnx", data=ImageFolder("photos", Preprocess("yolo")))
    assert error_on(NEAR_ONE["imagenet"]) > 0.3


def test_a_gate_holds_under_each_convention_and_not_only_their_pool():
    # Rounding is as coarse under each, so the convention with the smallest values has the largest error.
    accuracy = quantize(network(), check=trtkit.Check(max_error=1)).accuracy
    errors = {each.convention: each.error for each in accuracy.each}
    assert len(errors) == 3 and {each.samples for each in accuracy.each} == {COUNT // 3}
    assert accuracy.convention == "--preprocess yolo" and accuracy.error == max(errors.values())
    assert accuracy.error == pytest.approx(error_on(UNIT), rel=0.1)
    between = np.mean([accuracy.error, np.sqrt(np.mean(np.square(list(errors.values()))))])
    with pytest.raises(trtkit.GateError, match="under --preprocess yolo, the error"):
        quantize("net.onnx", check=trtkit.Check(max_error=between, min_int8_share=1))
    quantize("net.onnx", check=trtkit.Check(max_error=between, min_int8_share=0))
    assert max(map(error_on, NEAR_ONE.values())) < between


def test_evaluate_holds_each_convention():
    Path(network("s = Max (x, k)", k=-1.0)).rename("clipped.onnx")  # which only ImageNet's values go under
    with pytest.raises(trtkit.GateError, match="under --preprocess imagenet --resize stretch, "):
        trtkit.evaluate("clipped.onnx", reference=network(), data=ImageFolder("photos"), max_drop=0.01)


def test_a_convention_under_which_the_float_model_gives_nan_is_not_held():
    text = "(float[N, 3, 16, 16] x) => (float[N, 8, 16, 16] y) { c = Conv (x, w) y = Sqrt (c) }"
    model = models.save(models.model(text, w=np.random.default_rng(0).random((8, 3, 1, 1))), "net.onnx")
    accuracy = quantize(model, check=trtkit.Check(max_error=0.1)).accuracy
    assert not accuracy.others and error_on(UNIT) < 0.1


@pytest.mark.parametrize("front", ["n = Mul (x, k) s = Exp (n)", "s = Sqrt (x)"])
def test_a_convention_under_which_the_activations_explode_is_left_out(front):
    result = quantize(network(front, k=-6.0))
    assert "explode" in result.data and error_on(UNIT) < 0.05


def test_a_grey_model_gets_no_colour_convention():
    assert "under 2 conventions" in quantize(network(channels=1)).data


def test_any_three_samples_have_every_convention():
    conventions = [Preprocess("yolo", std=(each,)) for each in (1, 0.5, 0.25)]
    data = open_dataset(
        FoundImages.of(ImageFolder("photos"), conventions, ""), [TensorSpec("x", "float32", (-1, 3, 16, 16))], {}
    )
    got = np.concatenate([batch.feed["x"] for batch in data.subset([0, 3, 6]).batches(2)])
    np.testing.assert_allclose(got, UNIT[[0, 3, 6]] * np.reshape([1, 2, 4], (3, 1, 1, 1)), rtol=1e-5)


def test_copies_of_one_picture_are_still_known_as_such(photos):
    for path in sorted(photos.iterdir())[1:]:
        path.write_bytes((photos / "00.png").read_bytes())
    with pytest.raises(trtkit.InputError, match="too uniform"):
        quantize(network(), check=trtkit.Check(max_error=0.1))


def brightness_classifier(values):
    """Sorts these values into four equal classes by their mean, which is written as labels."""
    means = values.mean((1, 2, 3))
    edges = np.quantile(means, [0.25, 0.5, 0.75])
    np.save("classes.npy", np.digitize(means, edges))
    proto = models.model(
        """(float[N, 3, 16, 16] x) => (float[N, 4] logits) {
            c = Conv (x, w, b)
            p = GlobalAveragePool (c)
            logits = Flatten (p)
        }""",
        w=np.arange(4.0).reshape(4, 1, 1, 1) * np.ones((4, 3, 1, 1)) / 3,
        b=-np.cumsum([0, *edges]),
    )
    return models.save(proto, "net.onnx")


@pytest.mark.parametrize(("name", "words"), [("0 to 1", "NCHW, 0 to 1"), ("imagenet", "std 0.229,0.224,0.225")])
def test_labels_decide(name, words):
    model, task = brightness_classifier(NEAR_ONE[name]), trtkit.TaskOptions(labels="classes.npy")
    scored = trtkit.evaluate(model, data=ImageFolder("photos"), task=task)
    assert scored.metrics["top1"].value > 0.85
    for data in (scored.data, quantize(model, task=task).data):
        assert "the best on the labels" in data and data.endswith(words)


def test_bytes_as_input_ask_which_convention_to_build_in(cli):
    line = ("quantize", network(), "-o", "out.onnx", "--int8", "--input-type", "uint8", "--images", "photos")
    done = cli(*line)
    assert done.code == 2 and "--preprocess imagenet" in done.err and not Path("out.onnx").exists()
    cli.ok(*line, "--preprocess", "yolo")


def test_bytes_as_input_ask_also_where_there_are_no_pictures(cli):
    done = cli("quantize", network(), "-o", "out.onnx", "--fp16", "--input-type", "uint8")
    assert done.code == 2 and "; or --preprocess yolo" in done.err


def test_a_cache_brings_the_convention_that_was_built_in(cli):
    line = ("quantize", network(), "--input-type", "uint8", "--calib-cache", "c", "-o")
    cli.ok(*line, "a.onnx", "--images", "photos", "--preprocess", "imagenet")
    cli.ok(*line, "b.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    Path("c.trtkit").unlink()
    assert "nothing says which" in cli(*line, "b.onnx").err


def test_bytes_as_input_take_the_one_convention_that_is_left():
    quantize(network("h = Sub (x, m) s = Div (h, k)", m=MEAN, k=STD), precision={"input_type": "uint8"})
    got = models.run("int8.onnx", {"x": pictures.pixels(COUNT)})["y"]
    assert models.error(got, models.run("net.onnx", {"x": UNIT})["y"]) < 0.03


def test_the_record_keeps_the_conventions_and_deepstream_asks(cli):
    line = ("build", network(), "--images", "photos")
    assert cli(*line).code == 0 and cli(*line).out.startswith("Up to date")
    assert len(built_with(read_record(Path("net.trt"))).data.conventions) == 3
    done = cli("export", "net.trt", "--deepstream", "nvinfer.txt")
    assert done.code == 2 and "Build the engine again" in done.err and not Path("nvinfer.txt").exists()


def test_a_cache_serves_the_conventions_that_it_was_made_under():
    model, cached = network(), {"calib_cache": "net.cache"}
    assert [quantize(model, precision=cached).int8.source for _ in range(2)] == ["data", "cache"]
    assert error_on(NEAR_ONE["imagenet"]) < 0.05


def test_a_cache_that_was_calibrated_on_black_is_made_again():
    model, precision = network("s = Div (x, k)", k=255.0), trtkit.Precision(int8=True, calib_cache="net.cache")
    trtkit.quantize(model, "int8.onnx", data=ImageFolder("photos", Preprocess("yolo")), precision=precision)
    trtkit.quantize(model, "int8.onnx", data=ImageFolder("photos"), precision=precision)
    assert error_on(UNIT * 255) < 0.05


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (Preprocess("yolox"), "--preprocess yolox"),
        (Preprocess("imagenet", mean=(0.5,)), "--preprocess imagenet --mean 0.5"),
        (Preprocess("yolo", mean=(3, 2, 1), bgr=True, scale=False), "--preprocess yolo --mean 3,2,1 --bgr --no-scale"),
    ],
)
def test_a_convention_is_named_by_its_options(settings, options):
    assert as_options(settings) == options


@pytest.mark.parametrize(("gain", "scale"), [(1, "RGB, NCHW, 0 to 1"), (1 / 255, "BGR, NCHW, 0 to 255")])
def test_a_yolo_head_has_its_familys_convention(gain, scale):
    random = np.random.default_rng(0)
    proto = models.model(
        """(float[1, 3, 64, 64] x) => (float[1, 7, 256] y) {
            c = Conv <strides = [4, 4]> (x, w, b)
            s = Sigmoid (c)
            table = Reshape (s, shape)
            y = Mul (table, sizes)
        }""",
        w=random.normal(0, 0.3 * gain, (7, 3, 4, 4)),
        b=np.array([0, 0, -1, -1, -3, -3, -3.0]),
        shape=np.array([1, 7, 256]),
        sizes=np.reshape([64, 64, 64, 64, 1, 1, 1.0], (7, 1)),
    )
    model = models.save(proto, "net.onnx")
    data = trtkit.evaluate(model, reference=model, data=ImageFolder("photos", samples=4)).data
    assert "the head is a YOLO's" in data and data.endswith(scale)


def test_an_engine_is_evaluated_under_the_convention_that_its_build_found(machine):
    machine.install("10.3", gpu=H100)
    engine = trtkit.build(network("h = Sub (x, m) s = Div (h, k)", m=MEAN, k=STD), data=ImageFolder("photos")).engine
    assert "the graph normalizes 0 to 1 itself" in trtkit.evaluate(engine, data=ImageFolder("photos")).data


def test_labels_choose_among_an_engines_conventions(machine):
    machine.install("10.3", gpu=H100)
    engine = trtkit.build(brightness_classifier(NEAR_ONE["-1 to 1"]), data=ImageFolder("photos")).engine
    scored = trtkit.evaluate(engine, data=ImageFolder("photos"), task=trtkit.TaskOptions(labels="classes.npy"))
    assert scored.data.endswith("std 0.5,0.5,0.5") and scored.metrics["top1"].value > 0.85
