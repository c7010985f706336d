import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import trtkit
from tests.support import models, pictures
from tests.support.machine import H100
from trtkit.core.errors import InputError
from trtkit.core.record import read_record
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.sources.info import informed_run
from trtkit.sources.info_files import read_info
from trtkit.sources.outline import Outline, read_outline

pytestmark = pytest.mark.usefixtures("workdir")
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMAL = {"do_normalize": True, "image_mean": MEAN, "image_std": STD}
BIT = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16, **NORMAL}
CONFIG = {
    "architectures": ["ViTForImageClassification"],
    "model_type": "vit",
    "hidden_size": 3,
    "id2label": {"0": "red", "1": "green, lime", "2": "blue"},
}
TIMM = {"input_size": [3, 16, 16], "crop_pct": 0.9, "interpolation": "bicubic", "mean": MEAN, "std": STD}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def classifier(path="m/model.onnx", shape="N, 3, 16, 16", metadata=None, **files):
    """Its class is the strongest channel."""
    proto = models.model(
        f"(float[{shape}] x) => (float[N, 3] logits) {{ p = GlobalAveragePool(x)\n f = Flatten(p)\n"
        "logits = MatMul(f, w) }",
        w=np.eye(3, dtype=np.float32),
    )
    onnx.helper.set_model_props(proto, metadata or {})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, path)
    for name, content in files.items():
        write(f"m/{name}.json", content)
    return Path(path)


def tensor(model, preprocess=trtkit.Preprocess()):  # noqa: B008
    Path("photos").mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 47, 3), np.uint8)).save("photos/a.png")
    data = informed_run([model], trtkit.ImageFolder("photos", preprocess), ())[0]
    return open_dataset(data, [TensorSpec("x", "float32", (1, 3, 16, 16))], {}).feed({})["x"][0].transpose(1, 2, 0)


def expected(size, method, mean=MEAN, std=STD):
    left, top = (size[0] - 16) // 2, (size[1] - 16) // 2
    pixels = np.asarray(Image.open("photos/a.png").resize(size, method))[top : top + 16, left : left + 16]
    return pytest.approx((pixels / 255 - mean) / std, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({"preprocessor_config": BIT}, ((31, 20), 3)),
        ({"preprocessor_config": {"size": 16}, "config": CONFIG}, ((16, 16), 2, 0.5, 0.5)),
        (
            {"preprocessor_config": {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 16, **NORMAL}},
            ((28, 18), 3),
        ),
        ({"preprocessor_config": BIT | {"size": {"height": 20, "width": 20}}}, ((20, 20), 3)),
        ({"preprocessor_config": BIT | {"do_rescale": False, "do_normalize": False}}, ((31, 20), 3, 0, 1 / 255)),
        ({"config": {"pretrained_cfg": TIMM}}, ((26, 17), 3)),
        ({"config": {"pretrained_cfg": TIMM | {"crop_mode": "squash"}}}, ((17, 17), 3)),
        ({"metadata": {"task": "classify", "names": "{0: 'a', 1: 'b', 2: 'c'}"}}, ((25, 16), 2, 0, 1)),
    ],
)
def test_pictures_are_prepared_as_the_models_library_does(files, want):
    assert tensor(classifier(**files)) == expected(*want)


def test_timm_halves_an_odd_margin_as_torchvision_does():
    got = tensor(classifier(config={"pretrained_cfg": TIMM | {"crop_pct": 0.84, "crop_mode": "squash"}}))
    pixels = np.asarray(Image.open("photos/a.png").resize((19, 19), 3))[2:18, 2:18]
    assert got == pytest.approx((pixels / 255 - MEAN) / STD, abs=1e-4)


def test_an_option_replaces_its_part_and_a_preset_all():
    model = classifier("m/onnx/model.onnx", preprocessor_config=BIT)
    assert tensor(model, trtkit.Preprocess(mean=0.5)) == expected((31, 20), 3, 0.5)
    assert tensor(model, trtkit.Preprocess(resize="stretch")) == expected((16, 16), 3)
    assert tensor(model, trtkit.Preprocess("yolo", "stretch")) == expected((16, 16), 2, 0, 1)


def test_rgb_and_0_to_1_can_be_given_against_a_file():
    stated = {"image_processor_type": "MobileViTImageProcessor", "size": 20, "crop_size": 16, "do_rescale": False}
    model = classifier(preprocessor_config=stated)
    assert tensor(model)[..., ::-1] == expected((31, 20), 2, 0, 1 / 255)
    assert tensor(model, trtkit.Preprocess(bgr=False)) == expected((31, 20), 2, 0, 1 / 255)
    assert tensor(model, trtkit.Preprocess(scale=True, std=1))[..., ::-1] == expected((31, 20), 2, 0, 1)
    assert tensor(model, trtkit.Preprocess("yolox", "stretch", bgr=False)) == expected((16, 16), 2, 0, 1 / 255)


YAML = """description: Ultralytics YOLOv8n-cls model
date: 2024-05-01T10:00:00.123456
task: classify
imgsz:
- 16
- 16
names:
  0: no
  1: café
  2: 7
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_metadata_yaml_beside_a_model_is_read(cli, encoding):
    model = classifier(shape="N, 3, H, W")
    Path("m/metadata.yaml").write_text(YAML, encoding, newline="\r\n")
    info = read_info(model)
    assert (info.class_names, info.shapes) == (("no", "café", "7"), ("x:1x3x16x16",))
    assert tensor(model) == expected((25, 16), 2, 0, 1)
    assert "by metadata.yaml" in cli("evaluate", model, "--reference", model, "--images", "photos").out.split("Task")[1]


@pytest.mark.parametrize("text", ["", "- a", "a: [", "task: [a]", "task: classify\nnames: [a]\nimgsz: [32, 32]"])
def test_a_metadata_yaml_that_is_not_the_models_leaves_its_other_files(text):
    model = classifier(preprocessor_config=BIT)
    Path("m/metadata.yaml").write_text(text)
    assert tensor(model) == expected((31, 20), 3)


@pytest.mark.parametrize(
    "files",
    [
        {"config": CONFIG | {"hidden_size": 768}, "preprocessor_config": BIT},
        {"config": {"model_type": "vit", "id2label": dict.fromkeys(range(10), "a")}, "preprocessor_config": BIT},
        {"preprocessor_config": BIT | {"crop_size": 12}},
    ],
)
def test_another_models_files_give_nothing(files):
    info = read_info(classifier(**files))
    assert not info.sources and "another model's" in info.ignored[0]


@pytest.mark.parametrize("config", [[1], {"port": 80}, {"id2label": 5}, {"architectures": 1, "hidden_size": {"a": 1}}])
def test_a_config_that_is_no_models_does_no_harm(config):
    assert tensor(classifier(config=config, preprocessor_config=BIT)) == expected((31, 20), 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_as_windows_saves_it(encoding):
    model = classifier()
    Path("m/preprocessor_config.json").write_text(json.dumps(BIT, indent=1), encoding, newline="\r\n")
    assert tensor(model) == expected((31, 20), 3)


@pytest.mark.parametrize("text", ['{"size": 16', json.dumps(BIT | {"do_pad": True}), json.dumps(BIT | {"size": "x"})])
def test_preprocessing_that_cannot_be_followed_is_an_error_until_a_preset_is_given(text):
    model = classifier()
    Path("m/preprocessor_config.json").write_text(text)
    with pytest.raises(InputError, match=r"preprocessor_config\.json cannot be used"):
        tensor(model)
    assert tensor(model, trtkit.Preprocess("yolo", "stretch")) == expected((16, 16), 2, 0, 1)


def test_a_cut_model_has_no_outline():
    model = classifier()
    assert read_outline(model).inputs[0].shape == (-1, 3, 16, 16)
    model.write_bytes(model.read_bytes()[:40])
    assert read_outline(model) == Outline()


def colours(**folders):
    for name, colour in folders.items():
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (20, 20), colour).save(f"photos/{name}/a.png")


def test_words_are_numbered_as_the_model_numbers_them(cli):
    classifier(config=CONFIG, preprocessor_config={"size": 16})
    colours(Red="red", lime="green", blue="blue")
    result = trtkit.evaluate(
        "m/model.onnx", data=trtkit.ImageFolder("photos"), task=trtkit.TaskOptions(labels="photos")
    )
    assert result.metrics[result.tasks[0].metric].value == 1 and "numbered as in" in result.labels
    Path("photos/blue").rename("photos/Navy")
    assert "'Navy'" in cli.refusal("evaluate", "m/model.onnx", "--images", "photos", "--labels", "photos")


def test_words_are_not_numbered_past_a_damaged_config(cli):
    classifier(preprocessor_config=BIT)
    Path("m/config.json").write_text(json.dumps(CONFIG)[:-1])
    colours(red="red", lime="green", blue="blue")
    refused = cli("evaluate", "m/model.onnx", "--images", "photos", "--labels", "photos")
    assert refused.code == 2 and "give the classes as numbers" in refused.err


def test_a_report_names_the_classes_of_numbered_labels():
    classifier(config=CONFIG, preprocessor_config={"size": 16})
    colours(**{"0": "red", "2": "red"})
    result = trtkit.evaluate(
        "m/model.onnx", data=trtkit.ImageFolder("photos"), task=trtkit.TaskOptions(labels="photos")
    )
    assert result.worst_classes[0].name == "blue"


def test_ultralytics_classifier_gets_no_advice_on_presets(cli):
    model = classifier(metadata={"task": "classify", "imgsz": "[16, 16]", "names": "{0: 'a', 1: 'b', 2: 'c'}"})
    result = cli.ok("evaluate", model, "--reference", model, "--images", pictures.folder(Path("photos")))
    assert "--preprocess" not in result.err and "by the model's metadata: crop" in result.out


def test_inspect_names_each_source(cli):
    model = classifier(config=CONFIG, preprocessor_config=BIT)
    assert "'green, lime'" in cli("inspect", model).out
    sources = cli("inspect", model, "--json").json["result"]["info"]["sources"]
    assert (
        Path(sources["task"]).name == "config.json" and Path(sources["picture_size"]).name == "preprocessor_config.json"
    )


def test_compare_and_dump_use_the_files(cli):
    model, photos = classifier(shape="N, C, H, W", preprocessor_config=BIT), pictures.folder(Path("photos"))
    for command in (["compare", model, model], ["dump-tensors", model, "-o", "dump", "--runtime", "onnxruntime"]):
        assert "mean 0.485" in cli(*command, "--images", photos, "--json").json["result"]["data"]


def test_the_record_keeps_the_info_and_a_change_rebuilds():
    model = classifier(shape="N, C, H, W", config=CONFIG, preprocessor_config=BIT)
    data = trtkit.ImageFolder(pictures.folder(Path("photos")))
    first = trtkit.build(model, data=data)
    assert first.record.profiles == ({"x": "1x3x16x16"},)
    assert read_record(first.engine).info.class_names == ("red", "green, lime", "blue")
    assert trtkit.build(model, data=data).reused
    write("m/preprocessor_config.json", BIT | {"image_mean": 0.25})
    assert informed_run([first.engine], data, ())[0].preprocess.mean == tuple(MEAN)
    assert "preprocessing changed" in trtkit.build(model, data=data).rebuilt_because
    write("m/config.json", CONFIG | {"id2label": {"0": "r", "1": "g", "2": "b"}})
    assert "configuration files changed" in trtkit.build(model, data=data).rebuilt_because


def test_with_no_pictures_bytes_and_deepstream_get_the_files_normalization(cli):
    model = classifier(preprocessor_config=BIT)
    cli.ok("build", model, "--input-type", "uint8", "--save-onnx", "bytes.onnx")
    [got] = models.run(onnx.load("bytes.onnx"), {"x": np.zeros((1, 16, 16, 3), np.uint8)}).values()
    assert got[0] == pytest.approx(-np.divide(MEAN, STD), abs=1e-4)
    cli.ok("export", trtkit.build(model).engine, "--deepstream", "infer.txt")
    assert "offsets=123.675;116.28;103.53" in Path("infer.txt").read_text()


def embedder():
    text = "(int64[N, L] input_ids) => (float[N, L, 4] y) { y = Gather(table, input_ids) }"
    onnx.save(models.model(text, table=models.weight(6, 4)), "m/model.onnx")


@pytest.mark.parametrize(("kind", "longest"), [("bert", 130), ("roberta", 128), ("mpnet", 128)])
def test_the_longest_text_fits_the_table_of_positions(kind, longest):
    write("m/config.json", {"model_type": kind, "vocab_size": 6, "hidden_size": 4, "max_position_embeddings": 130})
    embedder()
    assert read_info(Path("m/model.onnx")).shapes == (f"input_ids:1x1..1x128..1x{longest}",)


def test_text_gets_the_models_tokenizer_and_a_profile(cli):
    pytest.importorskip("tokenizers")
    write("m/config.json", {"model_type": "bert", "vocab_size": 6, "hidden_size": 4, "max_position_embeddings": 512})
    write("m/sentence_bert_config.json", {"max_seq_length": 256})
    write("m/tokenizer_config.json", {"model_max_length": 10**30})
    write("m/1_Pooling/config.json", {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True})
    Path("m/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nred\nblue\n")
    Path("lines.txt").write_text("red\nblue red\n")
    embedder()
    record = trtkit.build(
        "m/model.onnx", precision=trtkit.Precision(fp16=True), data=trtkit.TextFile("lines.txt")
    ).record
    assert record.profiles == ({"input_ids": "1x1..1x128..1x256"},) and "padded to 128 tokens" in record.data
    assert (record.info.task, record.info.pooling) == ("embed", "mean tokens")
    Path("lines.txt").write_text("red " * 300 + "\nblue\n")
    shape = ("--shape", "input_ids:1x1..1x8..1x20")
    for command in (
        ("quantize", "-o", "half.onnx", "--fp16"),
        ("evaluate", "--reference", "m"),
        ("compare", "m"),
        ("dump-tensors", "-o", "dump", "--runtime", "onnxruntime"),
    ):
        for given, most in (((), 256), (shape, 20)):
            data = cli(command[0], "m", *command[1:], "--text", "lines.txt", *given, "--json").json["result"]["data"]
            assert f"{most} tokens, 1 of them cut" in data


def test_tune_and_profile_take_a_folder_with_its_files(cli, machine):
    machine.install("10.3", gpu=H100)
    classifier(shape="N, C, H, W", config=CONFIG, preprocessor_config=BIT)
    photos = ("--images", pictures.folder(Path("photos"), 12))
    tuned = cli.ok("tune", "m", *photos)
    assert read_record(Path("m.trt")).profiles == ({"x": "1x3x16x16"},)
    assert "by preprocessor_config.json" in tuned.err
    for source in ("m", "m.trt"):
        assert "mean 0.485" in cli("profile", source, *photos, "--iterations", "10", "--warmup", "0").err
