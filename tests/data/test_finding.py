"""Which files become samples: phones' pictures, lists of pictures, raw values, and arrays beside others."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data import test_dataset as arrays
from tests.data.test_dataset import ROWS, rows
from tests.data.test_images import dataset, labels, picture, tensor
from trtkit import DataFiles, ImageFolder, InputError, Preprocess
from trtkit.data.arrays import storage
from trtkit.data.fingerprints import fingerprint
from trtkit.spec.data import is_default

HEIC = Path(__file__).parents[1] / "fixtures/pictures/upright.heic"
UPRIGHT = np.repeat(np.uint8([[200, 100, 50], [20, 60, 220]]), 64 * 64, axis=0).reshape(128, 64, 3)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "a.heif", "heic named.jpg", "a.avif", "a.mpo", "a.jpe"])
def test_a_phones_picture_is_read_upright(tmp_path, name):
    if "hei" in name.lower():
        shutil.copy(HEIC, tmp_path / name)
    else:
        stored, exif = Image.fromarray(UPRIGHT).transpose(Image.Transpose.ROTATE_90), Image.Exif()
        exif[0x0112] = 6
        frames = {"save_all": True, "append_images": [picture()]} if name == "a.mpo" else {}
        stored.save(tmp_path / name, exif=exif, quality=95, **frames)
    got = tensor(tmp_path, (1, 128, 64, 3), "uint8")[0]
    assert np.abs(got.astype(int) - UPRIGHT).mean() < 3


@pytest.mark.parametrize("kept", [20, -40])
def test_a_heic_that_is_cut_short_is_named(tmp_path, kept):
    (tmp_path / "cut.heic").write_bytes(HEIC.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cut\.heic"):
        tensor(tmp_path)


def test_pictures_that_are_left_out_are_counted_and_named(tmp_path, caplog):
    for name in ("a.png", "download", "b.jpg_large"):
        picture().save(tmp_path / name, "PNG")
    for name in ("c.DNG", "Thumbs.db", "a.txt", "IMG_1.MOV", "._a.png"):
        (tmp_path / name).write_text("no picture")
    assert labels(dataset(tmp_path)) == ["a.png"]
    (warning,) = caplog.messages
    assert warning.startswith("3 pictures are left out") and ": b.jpg_large, c.DNG, download." in warning


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "my photos").mkdir()
    for index in range(3):
        picture(seed=index).save(tmp_path / "my photos" / f"{index}.jpg")
    return tmp_path / "list.txt"


@pytest.mark.parametrize(
    "text",
    [
        "my photos/2.jpg\nmy photos/0.jpg",
        "\ufeff# Two\r\n\r\n ./my photos/2.jpg \r\nmy photos\\0.jpg\r\n",
        'Calibration\nfile;class\n"my photos/2.jpg";4\n;\nmy photos/0.jpg;1\n',
        "class,file\n4,my photos/2.jpg\n1, my photos/0.jpg\n",
        "{folder}/my photos/2.jpg 4\n{folder}/my photos/0.jpg 10,10,20,20,1\n",
    ],
)
def test_a_list_gives_its_pictures_in_its_order(listed, text):
    listed.write_bytes(text.format(folder=listed.parent).encode())
    assert labels(dataset(listed)) == ["my photos/2.jpg", "my photos/0.jpg"]
    np.testing.assert_array_equal(tensor(listed), tensor(listed.parent / "my photos/2.jpg"))


def test_a_listed_name_may_spell_its_accents_apart(listed):
    picture().save(listed.parent / "caf\u00e9.jpg")
    listed.write_text("cafe\u0301.jpg\n", "utf-8")
    assert len(dataset(listed)) == 1


def test_a_listed_picture_counts_for_reuse(listed):
    listed.write_text("my photos/0.jpg\n")
    before = fingerprint(ImageFolder(listed))
    picture(seed=9).save(listed.parent / "my photos/0.jpg")
    assert fingerprint(ImageFolder(listed)) != before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.txt", b"my photos/0.jpg\ngone.jpg\n", "line 2: there is no picture 'gone.jpg'"),
        ("list.txt", b"person\nbicycle\n", "lists no pictures"),
        ("coco.yaml", b"val: images\n", "--labels this file"),
        ("clip.mp4", b"\0\0\0\x18ftypmp42", "a folder of them"),
        ("x.npy", b"\x93NUMPY", "Pass it to --data"),
    ],
)
def test_a_file_that_is_no_picture_gets_advice_that_keeps_it(listed, name, content, message):
    listed.with_name(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        dataset(listed.with_name(name))


def test_pictures_given_as_arrays_are_sent_to_images(listed):
    for path in ("my photos", "my photos/0.jpg"):
        with pytest.raises(InputError, match="to --images"):
            arrays.dataset(DataFiles(listed.parent / path))


def test_means_are_printed_by_channel_when_blue_is_first(listed):
    described = dataset(listed.parent, bgr=True, mean=(0.1, 0.2, 0.3), std=0.5).description
    assert "BGR" in described and "mean R=0.1,G=0.2,B=0.3, std 0.5,0.5,0.5" in described


@pytest.mark.parametrize("settings", [{"mean": 0.5}, {"resize": "crop"}, {"bgr": True}, {"scale": False}])
def test_a_setting_of_the_users_is_not_the_default_preset(listed, settings):
    assert not dataset(listed.parent, **settings).default_preset
    assert not is_default(Preprocess(**settings)) and is_default(Preprocess())


def test_what_no_input_takes_may_be_anything(tmp_path, caplog):
    others = {"files": np.array(["a.jpg"] * 10), "meta": np.array({}, object)}
    np.savez(tmp_path / "d.npz", x=ROWS, **others)
    for data in (DataFiles(tmp_path / "d.npz"), [{"x": ROWS, **others}]):
        caplog.clear()
        np.testing.assert_array_equal(rows(arrays.dataset(data)), ROWS)
        assert "no input takes: files, meta" in caplog.text
    with pytest.raises(InputError, match="its 'files' holds <U5"):
        arrays.dataset(DataFiles(tmp_path / "d.npz"), files=(-1,))


def test_raw_values_take_the_inputs_type_and_shape(tmp_path):
    ROWS[:4].tofile(tmp_path / "a.bin")
    ROWS[4:].tofile(tmp_path / "b.raw")
    np.testing.assert_array_equal(rows(arrays.dataset(DataFiles(tmp_path / "a.bin"))), ROWS[:4])
    np.testing.assert_array_equal(rows(arrays.dataset(DataFiles(tmp_path), {"x": (1, 3)}, x=(-1, -1))), ROWS)
    with pytest.raises(InputError, match="48 bytes, and each sample of 'x', float32 5, takes 20"):
        arrays.dataset(DataFiles(tmp_path / "a.bin"), x=(-1, 5))
    with pytest.raises(InputError, match=r"2 inputs.*numpy\.savez"):
        arrays.dataset(DataFiles(tmp_path / "a.bin"), x=(-1, 3), y=(-1, 3))


@pytest.mark.parametrize("name", ["d.npy", "d.npz"])
def test_fortran_order_is_read_in_blocks_and_only_within_the_limit(tmp_path, monkeypatch, name):
    values = np.asfortranarray(np.arange(3 << 20, dtype=np.float32).reshape(-1, 1024))
    (np.save if name == "d.npy" else np.savez_compressed)(tmp_path / name, values)
    monkeypatch.setattr(storage, "_BLOCK_BYTES", 1_000_000)
    tracemalloc.start()
    try:
        data = arrays.dataset(DataFiles(tmp_path / name), x=(-1, 1024))
        monkeypatch.setattr(storage, "MAX_SPOOL_BYTES", values.nbytes - 1)
        with pytest.raises(InputError, match="over the limit"):
            arrays.dataset(DataFiles(tmp_path / name), x=(-1, 1024))
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(rows(data), values)
