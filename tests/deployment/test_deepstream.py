"""`export --deepstream`. No DeepStream runs here, so its documented preprocessing is applied to a picture."""

import configparser
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.support import models, pictures
from tests.support.builds import IMAGES, RANGE, edit_record, listed, record_version_compatibility
from trtkit.core import files
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset

pytestmark = pytest.mark.usefixtures("tensorrt")


def keys_in(path):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(path, "utf-8")
    return dict(parser["property"])


def exported(preprocess, shape=(1, 3, 16, 24), output="y", **precision):
    """The keys, the differences, the picture, and the tensor that trtkit makes of it."""
    Path("one").mkdir()
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 48, 3), dtype=np.uint8))
    picture.save("one/a.png")
    proto = models.model(f"(float{list(shape)} x) => (float{list(shape)} y) {{ y = Neg (x) }}")
    proto.graph.output[0].name = proto.graph.node[0].output[0] = output
    data = trtkit.ImageFolder("one", preprocess)
    built = trtkit.build(models.save(proto, "net.onnx"), data=data, precision=trtkit.Precision(**precision))
    result = trtkit.export(built.engine, deepstream="configs/nvinfer.txt")
    tensor = open_dataset(data, [TensorSpec("x", "float32", shape)], {}).feed({"x": shape})["x"][0]
    return keys_in(result.files[0]), " ".join(result.differences), picture, tensor


def nvinfer(keys, picture):
    """y = net-scale-factor * (x - offsets[c]), as NVIDIA's page on Gst-nvinfer has it, after scaling onto black."""
    channels, height, width = map(int, keys["infer-dims"].split(";"))
    picture, size = picture.convert("L" if keys["model-color-format"] == "2" else "RGB"), (width, height)
    if keys["maintain-aspect-ratio"] == "1":
        factor = min(width / picture.width, height / picture.height)
        size = round(picture.width * factor), round(picture.height * factor)
    corner = ((width - size[0]) // 2, (height - size[1]) // 2) if keys["symmetric-padding"] == "1" else (0, 0)
    method = {"0": Image.Resampling.NEAREST, "1": Image.Resampling.BILINEAR}[keys["scaling-filter"]]
    canvas = Image.new(picture.mode, (width, height))
    canvas.paste(picture.resize(size, method), corner)
    x = np.asarray(canvas).reshape(height, width, channels)[..., :: -1 if keys["model-color-format"] == "1" else 1]
    y = float(keys["net-scale-factor"]) * (x - np.array(keys["offsets"].split(";"), float))
    return y if keys["network-input-order"] == "1" else y.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"preset": "yolo", "pad_value": 0}, (1, 3, 16, 24)),
        ({"preset": "yolox", "pad_value": 0, "interpolation": "nearest"}, (2, 3, 16, 24)),
        ({"resize": "stretch", "bgr": True, "mean": (0.1, 0.4, 0.7), "std": 0.25}, (1, 16, 24, 3)),
        ({"resize": "stretch", "scale": False, "mean": 127.5, "std": 128}, (1, 1, 16, 24)),
    ],
)
def test_nvinfers_formula_gives_trtkits_own_tensor(settings, shape):
    keys, differences, picture, tensor = exported(trtkit.Preprocess(**settings), shape)
    np.testing.assert_allclose(nvinfer(keys, picture), tensor, atol=1e-5)
    assert not differences and keys["batch-size"] == str(shape[0])
    assert Path("configs", keys["model-engine-file"]).samefile("net.trt")


def test_a_deviation_for_each_channel_gets_the_nearest_form_with_its_true_error():
    keys, differences, picture, tensor = exported(
        trtkit.Preprocess("imagenet", resize="stretch", interpolation="nearest")
    )
    stated = float(re.search(r"off by at most ([\d.]+),", differences)[1])
    assert np.abs(nvinfer(keys, picture) - tensor).max() == pytest.approx(stated, rel=0.02)
    assert stated < 0.05 and "--input-type uint8" in differences


@pytest.mark.parametrize(
    ("preset", "words"), [("yolo", "pads with black"), ("imagenet", "cannot crop"), (None, "the default")]
)
def test_what_nvinfer_cannot_do_is_said_and_kept_in_the_file(caplog, preset, words):
    _, differences, _, _ = exported(trtkit.Preprocess(preset))
    assert all(words in text for text in (differences, caplog.text, Path("configs/nvinfer.txt").read_text()))


def test_an_engine_that_takes_bytes_normalises_for_itself_and_gets_no_floats():
    keys, differences, _, _ = exported(trtkit.Preprocess("imagenet", resize="stretch", bgr=True), input_type="uint8")
    wanted = {"net-scale-factor": "1", "offsets": "0;0;0", "model-color-format": "0", "network-input-order": "1"}
    assert wanted.items() <= keys.items() and (keys["infer-dims"], keys["input-tensor-from-meta"]) == ("3;16;24", "1")
    assert "only float32" in differences and "deviation" not in differences


def test_names_stay_text():
    keys, _, _, _ = exported(trtkit.Preprocess("yolo"), output=" a;b\\\ncustom-lib-path=x")
    assert keys["output-blob-names"] == r"\sa\;b\\\ncustom-lib-path=x" and "custom-lib-path" not in keys


@pytest.mark.parametrize(("interpolation", "hardware"), [("bilinear", None), ("bicubic", "1"), ("lanczos", "1")])
def test_a_filter_that_a_jetsons_vic_lacks_runs_on_the_gpu(interpolation, hardware):
    keys, _, _, _ = exported(trtkit.Preprocess("yolo", interpolation=interpolation))
    assert keys.get("scaling-compute-hw") == hardware


@pytest.fixture(params=["with no GPU", "with the engine loaded"])
def export(request, cli, machine):
    """Builds a model, given as text or else model.onnx, and exports it. `keys` is None if nothing was written."""

    def run(*flags, text=None, **record):
        machine.install("10.16")
        if text:
            models.save(models.model(text, rows=[-1, 6]), "model.onnx")
        cli.ok("build", "model.onnx", "--no-measure-latency", *IMAGES, *flags)
        edit_record(**record)
        if request.param == "with no GPU":
            machine.install(None, gpu=None)
        done = cli("export", "model.trt", "--deepstream", "nvinfer.txt")
        done.keys = keys_in("nvinfer.txt") if "nvinfer.txt" in listed() else None
        return done

    return run


PICTURES = "(float[N, 3, 16, 16] input)"
CENTRED = f"{PICTURES} => (float[N, 3, 16, 16] y) {{ mean = ReduceMean <axes = [0]> (input)  y = Sub (input, mean) }}"


@pytest.mark.parametrize(
    ("shape", "batch"), [(RANGE, 8), ("4x3x16x16", 4), ("1x3x16x16..2x3x16x16..2000x3x16x16", 1024)]
)
def test_independent_frames_are_batched(export, shape, batch):
    assert export("--shape", shape).keys["batch-size"] == str(batch)


def test_frames_that_would_mix_go_one_at_a_time(export):
    done = export("--shape", RANGE, text=CENTRED)
    assert done.keys["batch-size"] == "1" and "ReduceMean 'mean_node' works along the first axis" in done.err


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        (CENTRED, ["--shape", "4x3x16x16"], "whose batch starts at 1"),
        ("(float[1, 3, 16, 16] x) => (float[128, 6] y) { y = Reshape (x, rows) }", [], "one frame gives 128x6"),
        (f"{PICTURES} => (float[M, 6] y) {{ y = Reshape (input, rows) }}", ["--shape", RANGE], "one frame gives 128x6"),
        (f"{PICTURES} => (float y) {{ y = ReduceMax <keepdims = 0> (input) }}", [], "one frame gives scalar"),
        (f"{PICTURES} => (float[1, M] y) {{ y = Flatten <axis = 0> (input) }}", ["--shape", RANGE], "the batch first"),
        (f"{PICTURES} => (bfloat16[N, 3, 16, 16] y) {{ y = Cast <to = 16> (input) }}", [], "no type for 'y'"),
        ("(float[3, 16, 16] x) => (float[3, 16, 16] y) { y = Neg (x) }", [], "with a batch axis"),
    ],
)
def test_what_nvinfer_cannot_run_is_refused(export, text, flags, words):
    done = export(*flags, text=text)
    assert (done.code, done.keys) == (2, None) and words in done.err


def test_a_version_compatible_engine_is_refused(cli):
    cli("build", "model.onnx", *IMAGES)
    record_version_compatibility()
    done = cli("export", "model.trt", "--deepstream", "nvinfer.txt")
    assert done.code == 2 and "without --version-compatible" in done.err and "nvinfer.txt" not in listed()


def test_an_output_whose_size_depends_on_the_data_is_refused(cli, machine):
    """The stand-in builds no NonZero, so the model and the record are given one afterwards."""
    models.save(models.model(f"{PICTURES} => (float[N, 3, 16, 16] y) {{ y = Neg (input) }}"), "model.onnx")
    record = trtkit.build("model.onnx", data=trtkit.ImageFolder("images", trtkit.Preprocess("yolo"))).record
    text = f"{PICTURES} => (int64[1, M] y) {{ flat = Reshape (input, all)  y = NonZero (flat) }}"
    digest = files.digest_all([models.save(models.model(text, all=[-1]), "model.onnx")])
    outputs = [{"name": "y", "dtype": "int64", "shape": [1, -1]}]
    edit_record(independence=None, outputs=outputs, key=record.key | {"model": digest})
    machine.install(None, gpu=None)
    assert "may depend on the data" in cli.refusal("export", "model.trt", "--deepstream", "nvinfer.txt")
    Path("model.onnx").unlink()
    assert cli("export", "model.trt", "--deepstream", "nvinfer.txt").code == 4 and "nvinfer.txt" not in listed()


@pytest.mark.parametrize(
    "inputs", ["float[N, 1, 1, 1] gain, float[N, 3, 16, 16] x", "float[N, 3, 16, 16] x, float gain"]
)
def test_another_input_is_refused_and_the_remedy_works(export, inputs):
    text = f"({inputs}) => (float[N, 3, 16, 16] y) {{ y = Mul (x, gain) }}"
    shape = ("--shape", RANGE.replace("input", "x"))
    done = export(*shape, "--feed", "gain:2", text=text)
    assert (done.code, done.keys) == (2, None) and "--freeze gain:VALUE" in done.err
    assert export(*shape, "--freeze", "gain:2").keys["batch-size"] == "8"


def test_all_that_the_next_build_needs_is_named_at_once(cli):
    text = """(float[1, 1, 1, 1] gain, float[1, 3, 16, 16] x) => (float[1, 4, 14, 14] y) {
        c = Conv (x, w)  y = Mul (c, gain)
    }"""
    models.save(models.model(text, w=models.weight(4, 3, 3, 3)), "net.onnx")
    pictures.folder(Path("photos"), 8)
    cli.ok("build", "net.onnx", "--fp16", "--images", "photos", "--feed", "gain:2")
    done = cli("export", "net.trt", "--deepstream", "nvinfer.txt")
    assert done.code == 2 and "--freeze gain:VALUE" in done.err and "--preprocess imagenet" in done.err


def test_the_dla_core_and_the_plugin_library_are_named(export):
    library = Path("lib/mine.so").resolve()
    assert "one library" in export(plugins=[str(library), "/other.so"]).err
    keys = export("--fp16", "--dla-core", "0", "--gpu-fallback", plugins=[str(library)]).keys
    assert (keys["enable-dla"], keys["use-dla-core"], keys["custom-lib-path"]) == ("1", "0", "lib/mine.so")
