import shutil

import numpy as np
import pytest
from PIL import Image

from trtkit import ImageFolder, InputError, Preprocess
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.data.fingerprints import fingerprint

RED = (200, 100, 50)


def picture(width=40, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def dataset(path, shape=(-1, 3, 16, 16), dtype="float32", samples=None, seed=0, **settings):
    data = ImageFolder(path, Preprocess(**settings), samples, seed)
    return open_dataset(data, [TensorSpec("x", dtype, shape)], {})


def tensor(path, *arguments, **settings):
    return next(dataset(path, *arguments, **settings).batches(1)).feed["x"]


def labels(data):
    return [label for batch in data.batches(4) for label in batch.labels]


@pytest.fixture
def red(tmp_path):
    Image.new("RGB", (32, 16), RED).save(tmp_path / "red.png")
    return tmp_path


@pytest.fixture
def folder(tmp_path):
    for index in range(10):
        picture(seed=index).save(tmp_path / f"{index}.jpg")
    return tmp_path


def test_the_default_is_a_centred_letterbox(red):
    want = np.full((16, 16, 3), 114.0)
    want[4:12] = RED
    np.testing.assert_allclose(tensor(red)[0], want.transpose(2, 0, 1) / 255, atol=1e-6)
    assert dataset(red).default_preset
    assert not dataset(red, preset="yolo").default_preset
    assert "letterbox (center, padded with 114), bilinear, RGB, NCHW, 0 to 1" in dataset(red).description


def test_padding_options(red):
    got = tensor(red, pad_value=0, pad_position="top-left", scale=False)
    assert got[0, 0, :, 0].tolist() == [200] * 8 + [0] * 8


def test_imagenet_resizes_the_short_side_and_crops(tmp_path):
    picture(60, 40).save(tmp_path / "a.png")
    pixels = np.asarray(picture(60, 40).resize((48, 32), Image.BILINEAR))[2:30, 10:38]
    want = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(tensor(tmp_path, (1, 28, 28, 3), preset="imagenet")[0], want, atol=1e-6)


def test_a_thin_strip_is_cropped_without_enlarging_all_of_it(tmp_path):
    Image.new("RGB", (60000, 1), RED).save(tmp_path / "a.png")
    assert (tensor(tmp_path, (1, 224, 224, 3), "uint8", resize="crop") == RED).all()


def test_mean_and_std_stay_in_rgb_order_with_bgr(red):
    got = tensor(red, resize="stretch", bgr=True, scale=False, mean=(100, 10, 1), std=(4, 2, 1))
    assert got[0, :, 0, 0].tolist() == [49, 45, 25]


@pytest.mark.parametrize(
    ("shape", "dtype", "corner"),
    [
        ((1, 8, 6, 3), "uint8", 200),
        ((2, 3, 8, 6), "float16", 200 / 255),
        ((1, 1, 8, 6), "float32", 124 / 255),
        ((1, 8, 6, 1), "float64", 124 / 255),
        ((3, 8, 6), "float32", 200 / 255),
    ],
)
def test_layouts_channels_and_types(red, shape, dtype, corner):
    got = tensor(red, shape, dtype, resize="stretch")
    assert (got.shape, got.dtype, got.flags.c_contiguous) == (shape, dtype, True)
    assert got.flat[0] == pytest.approx(corner, rel=1e-3)


def test_layout_settles_an_ambiguous_shape(red):
    assert tensor(red, (1, 3, 8, 3), "uint8", resize="stretch", layout="nhwc")[0, 0, 0].tolist() == list(RED)


def test_feed_preprocesses_at_the_size_asked_for(red):
    data = open_dataset(ImageFolder(red), [TensorSpec("x", "float32", (-1, 3, -1, -1))], {"x": (1, 3, 16, 16)})
    got = data.feed({"x": (3, 3, 8, 24)})["x"]
    np.testing.assert_array_equal(got, tensor(red, (3, 3, 8, 24)))


def turned(clean, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    clean.transpose(Image.Transpose.ROTATE_90).save(path / "a.png", exif=exif)


def in_subfolder(clean, path):
    (path / "cats").mkdir()
    clean.save(path / "cats" / "a.png")


DISGUISES = {
    "grey": lambda clean, path: clean.convert("L").save(path / "a.png"),
    "palette": lambda clean, path: clean.convert("L").convert("P").save(path / "a.png", transparency=b"\x80" * 256),
    "alpha": lambda clean, path: clean.convert("RGBA").save(path / "a.png"),
    "cmyk": lambda clean, path: clean.convert("CMYK").save(path / "a.tif"),
    "16-bit": lambda clean, path: Image.fromarray(np.uint16(clean)[..., 0] * 257).save(path / "a.png"),
    "exif": turned,
    "capitals": lambda clean, path: clean.save(path / "A.JPG", "PNG"),
    "misnamed": lambda clean, path: clean.save(path / "a.jpeg", "PNG"),
    "subfolder": in_subfolder,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("disguise", DISGUISES)
def test_odd_pictures_give_the_clean_tensor(tmp_path, disguise):
    clean = picture().convert("L").convert("RGB")
    clean.save(tmp_path / "clean.png")
    (tmp_path / "odd").mkdir()
    DISGUISES[disguise](clean, tmp_path / "odd")
    np.testing.assert_array_equal(tensor(tmp_path / "odd"), tensor(tmp_path / "clean.png"))


def test_other_files_and_link_loops_are_ignored(red):
    for name in ("._red.png", "Thumbs.db", "red.txt"):
        (red / name).write_text("no picture")
    (red / "loop").symlink_to(red)
    assert labels(dataset(red)) == ["red.png"]


@pytest.mark.parametrize("length", [0, 5, 700])
def test_a_broken_picture_is_named(folder, length):
    (folder / "7.jpg").write_bytes((folder / "7.jpg").read_bytes()[:length])
    with pytest.raises(InputError, match=r"7\.jpg"):
        labels(dataset(folder))


def test_too_many_pixels_are_refused_before_decoding(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(InputError, match=r"huge\.ppm is over the limit of 178,956,970 pixels"):
        tensor(tmp_path)


def test_an_empty_or_missing_folder_is_an_error(tmp_path):
    with pytest.raises(InputError, match="holds no files"):
        dataset(tmp_path)
    with pytest.raises(InputError, match=r"Cannot read .*nowhere"):
        dataset(tmp_path / "nowhere")


def test_samples_is_a_seeded_draw(folder):
    drawn = labels(dataset(folder, samples=4))
    assert len(set(drawn)) == 4
    assert drawn == labels(dataset(folder, samples=4)) != labels(dataset(folder))[:4]
    assert drawn != labels(dataset(folder, samples=4, seed=1))
    assert dataset(folder, samples=4).description.startswith("4 of 10 images")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean": (123, 117, 104)}, "0-to-255"),
        ({"std": 58}, "0-to-255"),
        ({"std": (1, 0, 1)}, "above 0"),
        ({"mean": (0.1, 0.2)}, "three"),
        ({"preset": "imagenet", "pad_value": 0}, "only applies to --resize letterbox"),
        ({"pad_value": 256}, "0 to 255"),
        ({"resize": "fit"}, "must be one of"),
        ({"layout": "nhwc"}, "as NHWC"),
        ({"shape": (1, 3, -1, -1)}, "--shape x:1x3xNxN"),
        ({"shape": (1, 4, 8, 8)}, "1 or 3 channels"),
        ({"shape": (1, 8)}, "not a float or uint8 picture"),
        ({"shape": (1, 1, 8, 8), "preset": "imagenet"}, "one channel"),
        ({"shape": (1, 1, 8, 8), "bgr": True}, "--bgr"),
    ],
)
def test_bad_settings(red, settings, message):
    with pytest.raises(InputError, match=message):
        dataset(red, **settings)


def test_fingerprint_follows_content_and_settings(folder, tmp_path_factory):
    original = fingerprint(ImageFolder(folder))
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "images", copy_function=shutil.copy)
    assert fingerprint(ImageFolder(copy, Preprocess("yolo"))) == original
    picture(seed=99).save(copy / "3.jpg")
    changed = [
        ImageFolder(copy),
        ImageFolder(folder, Preprocess(bgr=True)),
        ImageFolder(folder, samples=3),
        ImageFolder(folder, samples=3, seed=1),
        None,
    ]
    assert len({original, *map(fingerprint, changed)}) == 6


def test_the_yolox_preset_is_bgr_unscaled_and_padded_from_the_top_left(red):
    got = tensor(red, preset="yolox")
    assert (RED[::-1] == got[0, :, :8].reshape(3, -1).T).all() and (got[0, :, 8:] == 114).all()
    assert (tensor(red, preset="yolox", pad_position="center") == tensor(red, bgr=True, scale=False)).all()


@pytest.mark.parametrize("settings", [{}, {"preset": "yolox"}, {"resize": "crop"}, {"resize": "stretch"}])
def test_a_batch_says_where_each_picture_went(tmp_path, settings):
    pixels = np.zeros((100, 160, 3), np.uint8)
    pixels[40:60, 70:100] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    batch = next(dataset(tmp_path, (1, 3, 64, 80), "uint8", **settings).batches(1))
    rows, columns = np.nonzero(batch.feed["x"][0, 0] > 127)
    at = batch.placements[0]
    moved = np.array([[70, 40], [100, 60]]) * at.resized / at.size + at.corner
    np.testing.assert_allclose(moved, [[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]], atol=0.6)
    assert (at.path, at.canvas, list(batch.indices)) == (tmp_path / "a.png", (80, 64), [0])
