"""`--feed`, `--freeze` and `--images NAME=DIR`."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import trtkit
from tests.pipeline.test_branches import by_rate
from tests.pipeline.test_refusals import scaled_by_an_input
from tests.support import models
from tests.support.lowering import assert_same_answers, build, integers
from tests.support.models import normal, weight
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset

pytestmark = pytest.mark.usefixtures("workdir")
INT8 = ("--int8", "--method", "max", "--optimization-level", "0")
PICTURE = TensorSpec("image", "float32", (-1, 3, 4, 4))


def with_sizes():
    return models.model(
        """(float[N, 3, 16, 16] image, int64[N, 2] sizes) => (float[N, 2, 514] y) {
            a = Conv (image, w)  points = Reshape (a, rows)
            f = Cast <to = 1> (sizes)  column = Unsqueeze (f, last)  scaled = Mul (points, column)
            y = Concat <axis = 2> (scaled, column, column)
        }""",
        **{"w": weight(16, 3, 9, 9), "rows": integers(0, 2, -1), "last": integers(2)},
    )


def stereo():
    text = """(float[N, 3, 16, 16] left, float[N, 3, 16, 16] right) => (float[N, 16, 14, 14] y) {
        both = Concat <axis = 1> (left, right)  y = Conv (both, w)
    }"""
    return models.save(models.model(text, w=weight(16, 6, 3, 3)), "stereo.onnx")


def grey_pictures(folder, **levels):
    Path(folder).mkdir()
    for name, level in levels.items():
        Image.new("RGB", (4, 4), (level,) * 3).save(Path(folder, name.replace("_", ".")), "PNG")
    return folder


def first_feed(data, inputs, size=2, **shapes):
    return next(open_dataset(data, inputs, shapes).batches(size)).feed


def test_pictures_and_a_fed_size_calibrate_and_the_size_stays_an_input(cli):
    model = models.save(with_sizes(), "sizes.onnx")
    assert "--feed sizes:VALUE" in cli.refusal("build", model, *INT8, "--images", "images")
    arguments = ("build", model, *INT8, "--images", "images", "--json", "--feed")
    record = cli(*arguments, "sizes:640,480").json["result"]["record"]
    assert record["int8"]["layers"] == 1 and not record["timing_only"]
    assert list(record["profiles"][0]) == ["image", "sizes"]
    assert cli(*arguments, "sizes:640, 480").json["result"]["reused"]
    assert not cli(*arguments, "sizes:640,640").json["result"]["reused"]


@pytest.mark.parametrize(
    ("spec", "value", "expected"),
    [
        (TensorSpec("v", "int64", (-1, 2)), [640, 480], [[640, 480]] * 2),
        (TensorSpec("v", "int64", (-1, 2)), [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        (TensorSpec("v", "bool", (-1, 2, 2)), True, np.ones((2, 2, 2))),
        (TensorSpec("v", "float32", (2, 2)), "1,0,0,1", np.eye(2)),
        (TensorSpec("v", "float16", (1,)), 0.25, [0.25]),
        (TensorSpec("v", "int64", ()), "9007199254740993", 9007199254740993),
    ],
)
def test_a_fed_value_takes_the_type_and_shape_of_its_input(spec, value, expected):
    fed = first_feed(trtkit.ImageFolder("images", feed={"v": value}), [PICTURE, spec])["v"]
    assert fed.dtype == spec.dtype and fed.tolist() == np.asarray(expected).tolist()


def test_a_fed_mask_follows_the_length_of_each_sample():
    inputs = [TensorSpec(name, "int64", (-1, -1), ("B", "L")) for name in ("ids", "mask")]
    Path("feeds").mkdir()
    for length in (3, 5):
        np.save(f"feeds/{length}.npy", np.zeros((2, length), np.int64))
    batches = open_dataset(trtkit.DataFiles("feeds", feed={"mask": 1}), inputs, {"mask": (1, 9)}).batches(8)
    assert [batch.feed["mask"].tolist() for batch in batches] == [[[1] * 3] * 2, [[1] * 5] * 2]


def test_pictures_fill_a_batch_beside_a_fed_recurrent_state():
    folder = grey_pictures("grey", a_png=0, b_png=255, c_png=51)
    inputs = [TensorSpec("image", "float32", (2, 3, 4, 4)), TensorSpec("state", "float32", (3, 2, 8))]
    batches = list(open_dataset(trtkit.ImageFolder(folder, feed={"state": 0}), inputs, {}).batches(8))
    np.testing.assert_allclose([batch.feed["image"][:, 0, 0, 0] for batch in batches], [[0, 1], [0.2, 0]], atol=1e-6)
    assert batches[0].feed["state"].shape == (3, 2, 8)


@pytest.mark.parametrize("option", ["--feed", "--freeze"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size:1,2", "Did you mean sizes?"),
        ("sizes:1,2,3", "3 numbers"),
        ("sizes:1.5,2", "int64"),
        ("sizes:nan", "needs a number"),
        ("sizes:big", "needs a number"),
        ("sizes=1,2", "should look like"),
        ("sizes:absent.npy", "absent.npy"),
    ],
)
def test_a_bad_value_is_explained(cli, option, text, message):
    assert message in cli.refusal("build", models.save(with_sizes(), "sizes.onnx"), option, text)


def test_a_frozen_input_follows_the_batch():
    built = build(with_sizes(), ["image:1x3x16x16..2x3x16x16..4x3x16x16"], freeze={"sizes": [640, 480]})
    assert [value.name for value in built.model.graph.input] == ["image"]
    feed = {"image": normal(3, 3, 16, 16), "sizes": np.tile([640, 480], (3, 1))}
    assert_same_answers(with_sizes(), built.model, feed)


def masked_mean(first="unk__2"):
    """Each axis has a name of its own, as tf2onnx gives them."""
    return models.model(
        f"""(float[unk__0, unk__1] x, float[{first}, unk__3] mask) => (float[N, 1] y) {{
            kept = Mul (x, mask)  total = ReduceSum (kept, one)  count = ReduceSum (mask, one)  y = Div (total, count)
        }}""",
        one=[1],
    )


@pytest.mark.parametrize(
    ("first", "shapes", "axis"),
    [("unk__2", ["x:2x6"], 1), ("unk__2", ["x:2x6", "mask:2x1..2x6..2x9"], 1), ("points", ["x:2x6"], 0)],
)
def test_freezing_asks_for_a_size_that_nothing_gives(first, shapes, axis):
    with pytest.raises(trtkit.InputError, match=f"axis {axis} of 'mask'.*--shape mask:NxN"):
        build(masked_mean(first), shapes, freeze={"mask": 1})


@pytest.mark.parametrize(
    ("shapes", "value", "shape"),
    [
        (["x:2x6", "mask:2x6"], 1, (2, 6)),
        (["x:1x6..2x6..4x6"], [[1] * 6], (3, 6)),
        (["x:1x2..2x6..4x9", "mask:1x2..2x6..4x9"], 1, (3, 8)),
    ],
)
def test_a_frozen_input_has_the_size_that_is_given_or_follows_the_same_range(shapes, value, shape):
    built = build(masked_mean(), shapes, freeze={"mask": value})
    assert_same_answers(masked_mean(), built.model, {"x": normal(*shape), "mask": np.ones(shape, "f")})


def test_the_size_of_a_frozen_input_reaches_every_command(cli):
    model = models.save(masked_mean(), "mean.onnx")
    np.save("x.npy", normal(8, 6))
    given = ("--freeze", "mask:1", "--shape", "x:1x6", "--shape", "mask:1x6", "--data", "x.npy")
    cli.ok("quantize", model, "-o", "small.onnx", "--fp16", *given)
    for arguments in (
        ("compare", model, "small.onnx", "--tensor", "y", "--max-error", "0.01"),
        ("evaluate", "small.onnx", "--reference", model),
        ("dump-tensors", model, "-o", "dump", "--runtime", "onnxruntime", "--fp16"),
    ):
        cli.ok(*arguments, *given)


def test_a_model_is_frozen_at_the_sizes_of_the_engine_beside_it(cli, machine):
    model = models.save(masked_mean(), "mean.onnx")
    np.save("x.npy", normal(8, 6))
    cli.ok("build", model, "--freeze", "mask:1", "--shape", "x:1x6", "--shape", "mask:1x6")
    cli.ok("compare", model, "mean.trt", "--data", "x.npy", "--max-error", "0.01")


def test_a_frozen_ratio_sets_the_size():
    built = build(scaled_by_an_input(), freeze={"ratio": 0.5})
    assert_same_answers(scaled_by_an_input(), built.model, {"x": normal(1, 2, 8, 8), "ratio": np.float32([0.5])})


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_a_frozen_input_decides_nested_branches_whose_layers_are_then_quantized(rate):
    precision = trtkit.Precision(int8=True)
    built = build(by_rate(), ["x:8x32"], [normal(64, 32)], precision, freeze={"rate": rate})
    assert "If" not in built.ops and built.record.int8.layers == 1
    feed = {"x": normal(8, 32, seed=1)}
    want = models.run(by_rate(), feed | {"rate": np.array(rate)})["y"]
    assert models.error(models.run(built.model, feed)["y"], want) < 0.05


def test_a_frozen_file_counts_by_its_content_for_the_engine_and_the_cache(cli):
    model = models.save(with_sizes(), "sizes.onnx")
    arguments = ("build", model, *INT8, "--images", "images", "--freeze", "sizes:s.npy", "--calib-cache", "c", "--json")
    np.save("s.npy", [[1, 2]])
    cli.ok(*arguments)
    assert cli(*arguments).json["result"]["reused"]
    np.save("s.npy", [[1, 3]])
    again = cli(*arguments)
    assert not again.json["result"]["reused"] and "Calibrating again" in again.err


def test_a_frozen_model_is_compared_evaluated_and_dumped(cli):
    model, frozen = models.save(with_sizes(), "sizes.onnx"), ("--freeze", "sizes:4,2", "--images", "images")
    cli.ok("quantize", model, "-o", "small.onnx", "--fp16", *frozen)
    assert len(onnx.load("small.onnx").graph.input) == 1
    for arguments in (
        ("compare", model, "small.onnx", "--tensor", "y", "--max-error", "0.01"),
        ("evaluate", "small.onnx", "--reference", model),
        ("dump-tensors", model, "-o", "dump", "--runtime", "onnxruntime"),
    ):
        cli.ok(*arguments, *frozen)


def test_pictures_are_paired_by_name_whatever_their_type(caplog):
    left, right = grey_pictures("l", a_png=10, b_png=20, c_png=30), grey_pictures("r", B_jpg=120, c_png=130)
    inputs = [TensorSpec(name, "uint8", (-1, 3, 4, 4)) for name in ("left", "right")]
    feed = first_feed(trtkit.ImageFolder({"right": right, "left": left}), inputs, 8)
    assert (feed["left"][:, 0, 0, 0].tolist(), feed["right"][:, 0, 0, 0].tolist()) == ([20, 30], [120, 130])
    assert "left=a.png" in caplog.text


@pytest.mark.parametrize("right", ["r", "right.txt"])
def test_listed_pictures_are_paired_within_their_folders(right):
    grey_pictures("l", a_png=10, b_png=20), grey_pictures("r", a_png=110, b_png=120)
    Path("left.txt").write_text("l/b.png\nl/a.png\n")
    Path("right.txt").write_text(f"{Path('r/a.png').resolve()}\n{Path('r/b.png').resolve()}\n")
    inputs = [TensorSpec(name, "uint8", (-1, 3, 4, 4)) for name in ("left", "right")]
    feed = first_feed(trtkit.ImageFolder({"left": "left.txt", "right": right}), inputs, 8)
    assert (feed["left"][:, 0, 0, 0].tolist(), feed["right"][:, 0, 0, 0].tolist()) == ([20, 10], [120, 110])


def test_two_folders_calibrate_a_model_with_two_pictures(cli):
    shutil.copytree("images", "other")
    arguments = ("build", stereo(), *INT8, "--json", "--images", "left=images", "--images", "right=other")
    assert cli(*arguments).json["result"]["record"]["int8"]["layers"] == 1
    assert cli(*arguments).json["result"]["reused"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["images"], "--images left=DIR and --images right=DIR"),
        (["left=images"], "Add --images right=DIR"),
        (["left=images", "rihgt=images"], "Did you mean right?"),
        (["left=images", "left=images"], "twice"),
        (["left=images", "images"], "NAME=DIR for each"),
        (["left=images", "right=odd"], "paired by name"),
    ],
)
def test_folders_that_do_not_fill_the_inputs_are_explained(cli, folders, message):
    grey_pictures("odd", zzz_png=0)
    assert message in cli.refusal("build", stereo(), *INT8, *(f"--images={folder}" for folder in folders))


def test_a_folder_may_have_an_equals_sign_in_its_name(cli):
    Path("images").rename("split=val")
    cli.ok("quantize", "model.onnx", "-o", "out.onnx", "--fp16", "--images", "split=val")


def test_trtkit_toml_takes_them_all_with_paths_from_its_own_folder():
    Path("project").mkdir()
    for name in ("images", stereo(), models.save(with_sizes(), "sizes.onnx")):
        shutil.move(name, "project")
    np.save("project/s.npy", [4, 2])
    Path("project/trtkit.toml").write_text(
        """
        [defaults]
        fp16 = true
        optimization-level = 0
        images = "images"
        model = "sizes.onnx"
        [builds.fed]
        feed = { sizes = [4, 2] }
        [builds.frozen]
        freeze = ["sizes:s.npy"]
        [builds.stereo]
        model = "stereo.onnx"
        images = { left = "images", right = "images" }
        """
    )
    results = trtkit.build_config("project/trtkit.toml")
    inputs = {name: list(result.record.profiles[0]) for name, result in results.items()}
    assert inputs == {"fed": ["image", "sizes"], "frozen": ["image"], "stereo": ["left", "right"]}


def test_raw_files_are_named_after_their_inputs():
    inputs = [TensorSpec("in:0", "float32", (-1, 2)), TensorSpec("size", "int32", (-1, 1))]
    Path("raw").mkdir()
    np.float32([1, 2, 3, 4]).tofile("raw/in_0.bin")
    np.int32([5, 6]).tofile("raw/size.bin")
    feed = first_feed(trtkit.DataFiles("raw"), inputs)
    assert (feed["in:0"].tolist(), feed["size"].tolist()) == ([[1, 2], [3, 4]], [[5], [6]])
