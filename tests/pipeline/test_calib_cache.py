"""`--calib-cache`, through whole builds."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtkit
from tests.support import models, pictures
from trtkit.calibrators import cache as caches
from trtkit.core.record import read_record

pytestmark = pytest.mark.usefixtures("workdir")

CACHE, COMPANION = Path("model.cache"), Path("model.cache.trtkit")
IMAGES = ("--images", "images", "--preprocess", "yolo", "--method", "max")
FEED = {"input": pictures.tensor()}
OLD = "TRT-7103-EntropyCalibration2\ninput: 3c010204\n(Unnamed Layer* 0) [Convolution]_output: 3d000000\n"
OLD += "".join(f"{name}: 3d000000\n" for name in ("relu0", "pooled", "relu1", "conv2", "relu2", "logits"))


@pytest.fixture
def build(cli):
    def run(*arguments, code=0):
        command = ("build", "model.onnx", "--int8", "--calib-cache", CACHE, "--save-onnx", "saved.onnx", "--force")
        done = cli(*command, *arguments)
        assert done.code == code, done.err
        if not code:
            done.record, done.saved = read_record("model.trt"), Path("saved.onnx").read_bytes()
        return done

    return run


def error_of(saved, gain=1):
    want = models.run(models.cnn(gain=gain), FEED)["logits"]
    return models.error(models.run(onnx.load_from_string(saved), FEED)["logits"], want)


def test_the_cache_is_in_tensorrts_format(build):
    build(*IMAGES)
    header, *lines = CACHE.read_text().splitlines()
    assert header == "TRT-8XXX-EntropyCalibration2"
    scales = {name: np.frombuffer(bytes.fromhex(digits), ">f4")[0] for name, digits in (n.split(": ") for n in lines)}
    assert scales.keys() >= {"input", "pooled", "relu1"}
    assert scales["input"] == pytest.approx(FEED["input"].max() / 127, rel=0.01)


def test_unchanged_data_is_not_calibrated_on_again_but_still_checks(build):
    first, written = build(*IMAGES), CACHE.stat().st_mtime_ns
    second = build(*IMAGES)
    assert "Calibrating" in first.err and "Calibrating" not in second.err
    assert (second.record.int8.source, second.record.accuracy) == ("cache", first.record.accuracy)
    assert CACHE.stat().st_mtime_ns == written


def uneven():
    """Channels of very unlike sizes, which only rescaling can fit into one INT8 range."""
    proto, gains = models.cnn(), np.geomspace(0.02, 50, 32, dtype=np.float32)
    by_name = {"w1": gains[:, None, None, None], "b1": gains, "w2": 1 / gains[:, None, None]}
    for tensor in proto.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor) * by_name.get(tensor.name, np.float32(1))
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return proto


@pytest.mark.parametrize("half", [(), ("--fp16",)])
def test_the_pair_rebuilds_the_same_model_without_the_images(build, half):
    models.save(uneven(), "model.onnx")
    first = build(*half, "--images", "images", "--keep-float", "stem_node")
    assert first.record.int8.repairs
    shutil.rmtree("images")
    CACHE.write_bytes(CACHE.read_bytes().replace(b"\n", b"\r\n"))  # as a checkout on Windows may do
    second = build(*half)
    assert second.saved == first.saved
    assert second.record.int8 == replace(first.record.int8, source="cache")
    assert (second.record.timing_only, second.record.accuracy) == (False, None)
    assert "Accuracy is not checked" in second.err

    COMPANION.unlink()
    bare = build(*half)
    assert "ranges only" in bare.err and not bare.record.int8.repairs
    assert "conv2_node" not in bare.record.int8.float_nodes


@pytest.mark.parametrize("header", ["TRT-7103-EntropyCalibration2", "TRT-8601-MinMaxCalibration", "TRT-100300-X"])
def test_an_old_projects_cache_builds_with_no_images(build, header):
    content = b"\xef\xbb\xbf" + (header + OLD[OLD.index("\n") :]).replace("\n", "\r\n").encode()
    CACHE.write_bytes(content)
    done = build()
    assert "covers 4 of the 4 tensors" in done.err and "ranges only" in done.err
    assert (done.record.precision, done.record.int8.layers, done.record.timing_only) == ("INT8+FP16", 3, False)
    assert error_of(done.saved) < 0.05
    assert CACHE.read_bytes() == content and not COMPANION.exists()


def test_a_layer_that_the_cache_does_not_cover_stays_float(build):
    CACHE.write_text(OLD.replace("relu1", "renamed"))
    done = build()
    assert "covers 3 of the 4 tensors" in done.err
    assert done.record.int8.float_nodes["conv2_node"] == "the cache has no range for it"


def test_another_tools_cache_is_used_and_checked_but_never_overwritten(build):
    CACHE.write_text(OLD)
    models.save(models.cnn(gain=50), "model.onnx")
    assert "ACCURACY COLLAPSED" in build(*IMAGES, "--no-gate").err
    assert error_of(build(*IMAGES).saved, gain=50) < 0.1
    assert CACHE.read_text() == OLD and not COMPANION.exists()


def test_a_cache_mended_by_hand_is_kept(build):
    build(*IMAGES)
    cache = caches.read(CACHE)
    CACHE.write_text(mended := caches.render(replace(cache, ranges=cache.ranges | {"relu1": 0.001})))
    done = build(*IMAGES, "--no-gate")
    assert "ranges only" in done.err and error_of(done.saved) > 0.1
    assert CACHE.read_text() == mended


def test_a_cache_that_appears_during_the_build_is_kept(build, machine):
    machine.on_build(lambda engine: CACHE.write_text(OLD))
    assert "is not written" in build(*IMAGES).err
    assert CACHE.read_text() == OLD and not COMPANION.exists()
    assert not trtkit.build(
        "model.onnx",
        precision=trtkit.Precision(int8=True, method="max", calib_cache=CACHE),
        data=trtkit.ImageFolder("images"),
    ).record.accuracy.collapsed


def test_a_stale_cache(build):
    build(*IMAGES)
    before = caches.read(CACHE).ranges
    models.save(models.cnn(gain=50), "model.onnx")
    assert "is stale: the model has changed" in build(code=2).err
    done = build(*IMAGES)
    assert "Calibrating again" in done.err and "the model has changed" in done.err
    assert error_of(done.saved, gain=50) < 0.03
    assert caches.read(CACHE).ranges["pooled"] > 40 * before["pooled"]


@pytest.mark.parametrize(
    ("more", "why"),
    [
        (["--bgr"], "the data or its preprocessing has changed"),
        (["--samples", 4], "the data or its preprocessing has changed"),
        (["--method", "mse"], "the calibration options have changed"),
        (["--keep-float", "stem_node"], "the calibration options have changed"),
    ],
)
def test_what_else_makes_it_stale(build, more, why):
    build(*IMAGES)
    done = build(*IMAGES, *more)
    assert why in done.err and done.record.int8.source == "data"


def test_an_iterable_calibrates_afresh():
    precision = trtkit.Precision(int8=True, method="max", calib_cache=CACHE)
    for size in (1, 3):
        trtkit.build("model.onnx", precision=precision, data=[size * FEED["input"]])
        assert caches.read(CACHE).ranges["input"] == pytest.approx(size * FEED["input"].max(), rel=0.01)


@pytest.mark.parametrize("data", [(), IMAGES], ids=["no data", "images"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (OLD[:-4], "line 9"),
        (OLD[: OLD.index("relu0")], "covers 1 of the 4"),
        (OLD.replace("3c010204", "0.0078z"), "line 2"),
        ("TRT-8601-EntropyCalibration2\nimages: 3c010204\n/m.0/Conv_output_0: 3d000000\n", "covers 0 of the 4"),
        ("input 1.0\npooled 4.25\n", "onnxruntime"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "cut in a line", "cut between lines", "not hex", "another model's", "decimal", "lfs"],
)
def test_a_bad_cache_is_an_error_and_never_noise(build, text, message, data):
    CACHE.write_text(text)
    assert message in build(*data, code=2).err
    assert CACHE.read_text() == text and not Path("model.trt").exists()


def test_a_missing_cache_with_no_data_is_an_error(build):
    assert "does not exist" in build(code=2).err


def test_ranges_from_random_data_are_never_stored(build):
    done = build("--samples", 4)
    assert done.record.int8.source == "synthetic data" and "is not written" in done.err
    assert not CACHE.exists()


def test_a_gate_needs_data_also_with_a_cache(build):
    build(*IMAGES)
    assert "Give --images, --data or --text" in build("--max-error", 0.5, code=2).err


def rewritten(**changes):
    def damage():
        with np.load(COMPANION) as archive:
            about = json.loads(archive["about"].tobytes()) | changes
        about = {name: value for name, value in about.items() if value != "absent"}
        with COMPANION.open("wb") as file:
            np.savez(file, about=np.frombuffer(json.dumps(about).encode(), np.uint8))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: COMPANION.write_bytes(b""), "is damaged"),
        (lambda: COMPANION.write_bytes(COMPANION.read_bytes()[:300]), "is damaged"),
        (rewritten(provenance="absent"), "is damaged"),
        (rewritten(version=99), "later trtkit"),
    ],
)
def test_a_companion_that_cannot_be_read(build, damage, message):
    build(*IMAGES)
    damage()
    assert message in build(code=2).err


def test_the_native_calibrator_keeps_its_cache_in_the_same_way(build, machine):
    machine.install("8.6")
    arguments = ("--calibrator", "native", "--images", "images", "--preprocess", "yolo")
    assert build(*arguments).record.int8.source == "data"
    written = caches.read(CACHE).ranges
    assert written["input"] == pytest.approx(FEED["input"].max(), rel=0.01)
    assert build("--calibrator", "native").record.int8.source == "cache"
    models.save(models.cnn(gain=50), "model.onnx")
    assert "the model has changed" in build(*arguments).err
    first, second, third = (engine.calibration_cache for engine in machine.engines)
    assert (first, caches.parse(second.decode(), "it").ranges, third) == (None, written, None)


def test_an_option_that_the_cache_overrides_is_named(build):
    build(*IMAGES, "--keep-float", "conv1_node")
    agreeing = build("--method", "max", "--keep-float", "conv1_node")
    assert "option" not in agreeing.err
    done = build("--method", "mse", "--keep-float", "conv2_node")
    assert "Warning: model.cache overrides the option --method mse: it was made with --method max" in done.err
    assert "Warning: model.cache was made with the option --keep-float conv1_node" in done.err
    assert (done.record.int8.method, done.record.int8.layers) == ("max", 1)
    assert "options have changed (--keep-float)" in build(*IMAGES).err
    COMPANION.unlink()
    assert "overrides the option --method max: it holds finished ranges" in build(*IMAGES).err


def test_a_default_that_was_asked_for_is_named_when_the_cache_overrides_it(build):
    build(*IMAGES)
    assert "overrides" not in build().err
    assert "overrides the option --method auto: it was made with --method max" in build("--method", "auto").err
