"""The guides' commands and programs run as they are written, on small models with the names that the guides use."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.support import encoders, models
from tests.support.builds import int8_layers
from tests.support.machine import H100
from tests.support.models import weight

ROOT = Path(__file__).parents[1]


@pytest.fixture(params=["no GPU", "a stand-in GPU"])
def gpu(request, workdir):
    if request.param == "no GPU":
        return None
    machine = request.getfixturevalue("machine").install("8.6", gpu=H100, cuda="12.0")
    machine.on_build(lambda engine: setattr(engine, "latency_ms", 800 if int8_layers(engine.model) else 500))
    return machine


@pytest.fixture
def follow(gpu, cli):
    """Gives what a guide's commands printed, and the variables of its programs."""

    def run(name):
        printed, variables = "", {}
        page = (ROOT / f"docs/guides/{name}.md").read_text("utf-8")
        for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if language == "python":
                if gpu:
                    exec(block, variables)
                continue
            for line in block.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "trtkit"
                if gpu or not line.endswith("# needs a GPU"):
                    done = cli(*arguments)
                    assert done.code == 0, f"{line}\n{done.err}"
                    printed += done.out
        return printed, variables

    return run


def write_detector():
    """The example's detector of coloured squares, with a dataset in Ultralytics' layout."""
    example = runpy.run_path(str(ROOT / "examples/detector/make_model.py"))
    example["main"](Path("dataset"))
    Path("dataset/detector.onnx").rename("yolov8n.onnx")
    Path("dataset/data.yaml").write_text("val: images/val\nnames: [red, green, blue]\n")
    random, grid = np.random.default_rng(1), example["GRID"]
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            Path("dataset", kind, split).mkdir(parents=True)
        for index in range(24):
            picture, boxes, classes = example["draw"](random)
            cells = np.flatnonzero(classes.any(1))
            boxes[cells, :2] += np.column_stack([cells % grid, cells // grid])
            Image.fromarray(picture).save(f"dataset/images/{split}/{index}.png")
            rows = np.column_stack([classes[cells].argmax(1), boxes[cells] / grid])
            np.savetxt(f"dataset/labels/{split}/{index}.txt", rows, "%g")


def write_classifier(path):
    """It names a picture's strongest colour: each channel of its features passes one colour on, with some noise."""
    colours = np.tile(np.eye(3), (6, 1))[:16]
    proto = models.model(
        """(float[N, 3, 224, 224] input) => (float[N, 3] logits) {
            stem = Conv <strides = [28, 28]> (input, w0)  relu0 = Relu (stem)
            mixed = Conv (relu0, w1)  relu1 = Relu (mixed)
            mean = GlobalAveragePool (relu1)  flat = Flatten (mean)  logits = MatMul (flat, w2)
        }""",
        w0=colours[..., None, None] / 9 + weight(16, 3, 3, 3) / 20,
        w1=np.eye(16)[..., None, None] + weight(16, 16, 1, 1) / 20,
        w2=colours - 1 / 3,
    )
    models.save(proto, path)
    random = np.random.default_rng(0)
    for folder in ("photos", "val"):
        for index in range(12):
            colour, pixels = index % 3, random.integers(0, 100, (32, 32, 3), np.uint8)
            pixels[..., colour] += 150
            Path(folder, ("a", "b", "c")[colour]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path(folder, ("a", "b", "c")[colour], f"{index}.png"))


def write_encoder():
    pytest.importorskip("tokenizers")
    proto = encoders.bert(length="L")
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "last_hidden_state"
    Path("encoder").mkdir()
    models.save(proto, "encoder/model.onnx")
    words, random = [f"w{index}" for index in range(40)], np.random.default_rng(0)
    Path("encoder/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words]))
    Path("lines.txt").write_text("\n".join(" ".join(random.choice(words, 5 + index)) for index in range(24)))
    pairs = (f"{' '.join(words[:8])}\t{' '.join(words[index : index + 8])}\t{4 - index / 2}\n" for index in range(8))
    Path("dev.tsv").write_text("".join(pairs))


def test_yolo(follow, gpu):
    write_detector()
    Path("photos").symlink_to("dataset/images/val")
    follow("yolo")
    assert Path("drawn/0.png").exists() == bool(gpu)
    record = trtkit.inspect("yolov8n.trt").record
    figure = record.accuracy.metrics["map"]
    assert record.int8.share >= 0.5 and figure.reference > 0.3 and figure.value >= figure.reference - 0.01
    assert Path("lost.html").exists() == bool(gpu)


def test_classifier(follow, gpu):
    write_classifier("resnet50.onnx")
    _, variables = follow("classifier")
    record, held = (trtkit.inspect(name).record for name in ("resnet50.trt", "held.trt"))
    assert record.precision == held.precision == "INT8+FP16" and record.gate.default
    assert held.accuracy.metrics["top1"].value == 1
    assert not gpu or variables["classes"].shape == (8,)


def test_text_encoder(follow, gpu):
    write_encoder()
    _, variables = follow("text-encoder")
    assert trtkit.inspect("encoder.trt").record.accuracy.metrics["cosine"].value > 0.999
    if gpu:
        tokens = encoders.tokens(3)
        with trtkit.Engine("encoder.trt") as engine:
            embeddings = variables["embed"](engine, tokens)
        shortest = tokens["attention_mask"].sum(1).argmin()
        unpadded = {
            name: array[shortest, tokens["attention_mask"][shortest] > 0][None] for name, array in tokens.items()
        }
        states = models.run("encoder/model.onnx", unpadded)["last_hidden_state"]
        assert models.error(embeddings[shortest], states[0].mean(0)) < 0.01


def test_int8_lost_accuracy(follow, gpu):
    write_classifier("model.onnx")
    printed, _ = follow("int8-accuracy")
    assert re.search(r"Ranges +auto", printed) and "top1" in Path("lost.html").read_text("utf-8")
    assert Path("dump/tensor_summary.json").exists() == bool(gpu)


@pytest.mark.parametrize("gpu", ["a stand-in GPU"], indirect=True)
def test_int8_is_not_faster(follow):
    write_classifier("model.onnx")
    printed, _ = follow("int8-speed")
    assert "INT8 is slower than FP16 here; the engine is FP16." in printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
