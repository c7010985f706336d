"""`run` and `Predictor`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.runtime.inference.test_engine import gpu as gpu
from tests.support import encoders, models
from tests.support.gpu_tensors import InterfaceTensor
from tests.support.squares import assert_found, detector, picture
from trtkit.running.drawing import colour_of

pytestmark = pytest.mark.usefixtures("workdir")


def test_boxes_are_named_in_the_pictures_pixels_and_drawn(cli):
    pixels = picture()
    [sample] = cli("run", detector(), "a.png", "-o", "out", "--json").json["result"]["samples"]
    assert_found(sample)
    assert (list(sample), list(sample["boxes"][0])) == (["name", "boxes"], ["class", "name", "score", "box"])
    drawn = np.asarray(Image.open("out/a.png"))
    assert tuple(drawn[32, 40]) == colour_of(2) and np.array_equal(drawn[50:], pixels[50:])
    printed = cli("run", "squares.onnx", "a.png", "--confidence", 0.96).out
    assert "32   16     48      32  [b]green" in printed and "blue" not in printed


@pytest.mark.parametrize(
    ("extras", "key", "points"),
    [
        (lambda x, y: [x + 1, y, 1 + 0 * x], "keypoints", [[42, 24, 1]]),
        (lambda x, y: [np.pi / 2 + 0 * x], "corners", [[48, 16], [48, 32], [32, 32], [32, 16]]),
    ],
)
def test_what_goes_with_a_box_is_in_the_pictures_pixels(extras, key, points):
    picture()
    [answer] = trtkit.run(detector(named=False, extras=extras), "a.png", output="out").samples
    np.testing.assert_allclose(answer["boxes"][0][key], points, atol=0.01)


def test_your_own_preprocessing_is_taken_to_stretch():
    def transform(image):
        return np.asarray(image)[:, ::2].transpose(2, 0, 1) / 255

    [answer] = trtkit.Predictor(detector(), preprocess=transform)(picture())
    assert answer["boxes"][0]["box"] == [32, 16, 48, 24]
    with pytest.raises(trtkit.InputError, match="gives 64x128x3"):
        trtkit.run("squares.onnx", "a.png", preprocess=np.asarray)
    with pytest.raises(trtkit.InputError, match="leaves none for the samples"):
        trtkit.Predictor("squares.onnx", feed={"images": 1})(picture())


def test_no_picture_is_lost(cli):
    for folder in "ab":
        Path(folder).mkdir()
        picture(f"{folder}/x.png")
    result = trtkit.run(detector(batch=3), "a", "b/x.png", output="out")
    assert [each["name"] for each in result.samples] == ["a/x.png", "b/x.png"]
    assert result.files == (Path("out/a/x.png"), Path("out/b/x.png"))
    before, _ = Path("a/x.png").read_bytes(), picture("a/x.bmp")
    for given in ("a", "a/x.bmp"):
        assert cli("run", "squares.onnx", given, "-o", "a").code == 2 and Path("a/x.png").read_bytes() == before


def brightness(limit):
    """Its class is 1 if the input's mean is over the limit. For white that is 2.4, 1 or 1, by convention."""
    text = """(float[N, 3, 8, 8] x) => (float[N, 2] logits) {
        c = Conv (x, w, b)  mean = GlobalAveragePool (c)  logits = Flatten (mean) }"""
    weights = np.array([0, 1 / 3]).repeat(3).reshape(2, 3, 1, 1)
    Image.new("RGB", (8, 8), "white").save("white.png")
    return models.save(models.model(text, w=weights, b=np.array([limit, 0.0])), "bright.onnx")


def test_an_answer_that_depends_on_unknown_preprocessing_is_not_given(cli):
    done = cli("run", brightness(1.5), "white.png")
    assert done.code == 2 and "white.png is '0' or '1'" in done.err and "--preprocess imagenet" in done.err
    with pytest.raises(trtkit.InputError, match="Nothing says how"):
        trtkit.Predictor("bright.onnx")(Image.open("white.png"))
    [sample] = trtkit.run("bright.onnx", "white.png", preprocess=trtkit.Preprocess("yolo"), names=["d", "l"]).samples
    assert [(each["name"], round(each["score"], 3)) for each in sample["classes"]] == [("d", 0.622), ("l", 0.378)]
    done = cli("run", brightness(0.5), "white.png", "--json")
    assert done.json["result"]["samples"][0]["classes"][0]["class"] == 1 and "the same under each" in done.err


def test_texts_give_their_pooled_vectors():
    pytest.importorskip("tokenizers")
    proto = encoders.bert(length="L")
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "last_hidden_state"
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\nb\n")
    Path("lines.txt").write_text("a b\nb a b a a\n")
    short, _ = trtkit.run(models.save(proto, "text.onnx"), "lines.txt", tokenizer="vocab.txt").samples
    typed, _ = trtkit.run("text.onnx", "a b", "see a.com", tokenizer="vocab.txt").samples
    feed = {name: np.zeros((1, 4), int) + ("mask" in name) for name in encoders.tokens(1)}
    [tokens] = models.run("text.onnx", feed | {"input_ids": np.array([[2, 4, 5, 3]])})["last_hidden_state"]
    Path("1_Pooling").mkdir(), Path("1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    [first] = trtkit.run("text.onnx", "a b").samples
    for answer, vector in ((short, tokens.mean(0)), (typed, tokens.mean(0)), (first, tokens[0])):
        assert models.error(answer["embedding"], vector / np.linalg.norm(vector)) < 1e-4


def test_outputs_that_no_task_reads_are_listed():
    np.save("x.npy", np.float32([[1, 2], [3, 4]]))
    negative = models.save(models.model("(float[N, 2] x) => (float[N, 2] y) { y = Neg (x) }"), "neg.onnx")
    assert trtkit.run(negative, "x.npy").samples[1]["outputs"]["y"]["values"].tolist() == [[-3, -4]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("b.png", "b.png does not exist"),
        ("a.png ", "is empty"),
        ("a.png --confidence 25", "from 0 to 1"),
        ("a.png --names two.txt", "2 names, and the model has 3"),
        ("x.npy -o out", "is for pictures"),
    ],
)
def test_bad_input(cli, arguments, words):
    picture(), np.save("x.npy", [1]), Path("two.txt").write_text("a\nb\n")
    assert words in cli.refusal("run", detector(), *arguments.split(" "))


@pytest.mark.parametrize(
    "flags", ["", "--input-type uint8", "--decode", "--frame 64x128", "--frame 32x32..64x64..80x160 --decode"]
)
def test_an_engine_answers_as_its_model_does_call_after_call(cli, machine, flags):
    pixels = picture()
    cli.ok("build", detector(), "--images", "a.png", *flags.split())
    Path("squares.onnx").unlink()
    assert_found(trtkit.run("squares.trt", "a.png").samples[0])
    with trtkit.Predictor("squares.trt") as predictor:
        assert predictor(np.zeros((30, 50, 3), np.uint8)) == [{"name": "0", "boxes": []}]
        for answer in (*predictor(pixels), *predictor([Image.open("a.png"), pixels]), *predictor(pixels[None])):
            assert_found(answer)


def test_frames_keep_their_order_and_may_be_on_the_gpu_or_of_another_size(cli, machine, gpu):
    cli("build", detector(), "--frame", "64x128", "--frame-order", "bgr", "--decode")
    frame = picture()[..., ::-1]
    with trtkit.Predictor("squares.trt") as predictor:
        assert predictor([]) == []
        assert_found(predictor(frame)[0])
        turned = Image.open("a.png").rotate(180)
        turned.getexif()[274] = 3
        assert_found(predictor(turned)[0])
        assert_found(predictor(InterfaceTensor(gpu.array(frame[None])))[0])
        [larger] = predictor(frame.repeat(2, 0).repeat(2, 1))
    assert (larger["boxes"][0]["class"], larger["boxes"][0]["box"]) == (1, [64, 32, 96, 64])
    assert "no box under 0.25" in cli("run", "squares.trt", "a.png", "--confidence", 0.1).err


def test_an_engine_that_nothing_describes_asks(cli, machine):
    picture(), shutil.copy(trtkit.build(detector()).engine, "bare.trt")
    assert "Nothing says how" in cli("run", "bare.trt", "a.png").err


def test_picture_options_of_a_build_without_pictures_are_kept(cli, machine):
    picture(), cli("build", detector(), "--fp16", "--bgr")
    assert [box["class"] for box in trtkit.run("squares.trt", "a.png").samples[0]["boxes"]] == [1, 0]


def test_the_names_of_a_builds_labels_are_kept(cli, machine):
    Path("set/images/val").mkdir(parents=True), Path("set/labels/val").mkdir(parents=True)
    picture("set/images/val/a.png")
    Path("set/labels/val/a.txt").write_text("1 0.3125 0.375 0.125 0.25\n")
    Path("set/data.yaml").write_text("val: images/val\nnames: [r, g, b]\n")
    assert not cli("build", detector(named=False), "--images=set/images/val", "--labels=set/data.yaml", "--fp16").code
    assert_found(trtkit.run("squares.trt", "set/images/val").samples[0], "gb")
