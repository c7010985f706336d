"""The zoo's models, each with its shapes, its data and its labels."""

import csv
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import trtkit
from benchmarks.workload import preprocess, simulate

LENGTH = 128  # tokens
CALIBRATED, SCORED = 200, 400  # sentences, as many as there are photographs
COMMON = ("flags", "fp16", "int8")
CNN = (*COMMON, "implicit")
DYNAMIC = ("fp16-dynamic", "int8-dynamic")


@dataclass(frozen=True)
class Entry:
    """A model. `data` is `images`, `coco` or a table in `text`, and `style` the preprocessing or the tokenizer.

    One that is not `labelled` is scored against the float model's answers.
    """

    data: str
    style: str
    batch: int
    engines: tuple[str, ...]
    labelled: bool = True
    feed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


ZOO = {
    "convnext_tiny": Entry("images", "imagenet", 32, (*CNN, *DYNAMIC)),
    "swin_tiny": Entry("images", "imagenet", 32, (*COMMON, *DYNAMIC)),
    "sst2": Entry("sst2-dev.tsv", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 32, COMMON),
    "dinov2": Entry("images", "imagenet", 32, (*COMMON, *DYNAMIC), labelled=False),
    "vit": Entry("images", "vit", 32, COMMON),
    "resnet50": Entry("images", "imagenet", 32, CNN),
    "resnet18": Entry("images", "imagenet", 32, CNN),
    "minilm": Entry("stsb-en-test.csv", "Xenova/all-MiniLM-L6-v2", 32, COMMON, labelled=False),
    "deimv2_atto": Entry("coco", "stretch", 1, COMMON, feed={"orig_target_sizes": (320, 320)}),
    "efficientnet_b0": Entry("images", "imagenet", 32, CNN),
    "yolov8n": Entry("coco", "yolo", 8, CNN),
    "yolov8n-seg": Entry("coco", "yolo", 1, CNN),
    "yolov8n-pose": Entry("coco", "yolo", 1, CNN, labelled=False),
    "yolox_nano": Entry("coco", "yolox", 1, CNN),
    "FastestDet": Entry("coco", "stretch", 1, CNN, labelled=False),
    "efdn_x4": Entry("images", "crop", 1, CNN, labelled=False),
}


@dataclass(frozen=True)
class Case:
    """A model that is ready to build, and the folder for its files."""

    entry: Entry
    model: Path
    folder: Path
    shapes: Mapping[str, tuple[int, ...]]
    calibration: trtkit.ImageFolder | trtkit.TextFile
    evaluation: trtkit.ImageFolder | trtkit.TextFile
    labels: Path | None


def open_case(entry: Entry, model: Path, data: Path, folder: Path, samples: int | None, scored: int | None) -> Case:
    """Write what the model needs into its folder. `samples` limits calibration, and `scored` evaluation."""
    folder.mkdir(parents=True, exist_ok=True)
    graph = onnx.load(model).graph
    sizes = {each.name: [size.dim_value for size in each.type.tensor_type.shape.dim] for each in graph.input}
    shapes = {name: (entry.batch, *(size or LENGTH for size in dims[1:])) for name, dims in sizes.items()}
    if any(dims[0] not in (0, entry.batch) for dims in sizes.values()):
        model = _with_batch(model, entry.batch, folder / f"batch-{entry.batch}.onnx")
    sources = _pictures if entry.data in ("images", "coco") else _sentences
    calibration, evaluation, labels = sources(entry, data, folder, samples, scored)
    return Case(entry, model, folder, shapes, calibration, evaluation, labels if entry.labelled else None)


def _pictures(
    entry: Entry, data: Path, folder: Path, samples: int | None, scored: int | None
) -> tuple[trtkit.ImageFolder, trtkit.ImageFolder, Path]:
    if entry.data == "coco":
        first, second, labels = (data / "coco" / each for each in ("images/train2017", "images/val2017", "config.yaml"))
    else:
        first, second, labels = data / "images/calibration", data / "images/evaluation", folder / "labels.csv"
        labels.write_text("".join(f"{each.name},{int(each.name[:3])}\n" for each in sorted(second.iterdir())))
    settings = preprocess(entry.style)
    return (
        trtkit.ImageFolder(first, settings, samples, feed=entry.feed),
        trtkit.ImageFolder(second, settings, scored, feed=entry.feed),
        labels,
    )


def _sentences(
    entry: Entry, data: Path, folder: Path, samples: int | None, scored: int | None
) -> tuple[trtkit.TextFile, trtkit.TextFile, Path]:
    """Split a table's first column. The tokenizer is copied, since the machine with the GPU may be offline."""
    if not (tokenizer := folder / "vocab.txt").exists():
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(entry.style, tokenizer.name), tokenizer)
    with (data / "text" / entry.data).open(encoding="utf-8", newline="") as file:
        table = csv.reader(file, "excel-tab" if entry.data.endswith(".tsv") else "excel")
        rows = list({row[0]: row for row in table if row}.values())
    parts = {"calibration.txt": rows[:CALIBRATED][:samples], "evaluation.txt": rows[CALIBRATED:][:SCORED][:scored]}
    for name, part in parts.items():
        (folder / name).write_text("".join(f"{row[0]}\n" for row in part), encoding="utf-8")
    if entry.labelled:
        np.save(folder / "labels.npy", [int(row[1]) for row in parts["evaluation.txt"]])
    calibration, evaluation = (trtkit.TextFile(folder / name, tokenizer) for name in parts)
    return calibration, evaluation, folder / "labels.npy"


def _with_batch(model: Path, batch: int, path: Path) -> Path:
    """Write a model that was exported for one picture as it would be for a batch, and check that it answers alike."""
    if path.exists():
        return path
    proto = onnx.load(model)
    graph = proto.graph
    constants = {each.name: each for each in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for name in {node.input[1] for node in graph.node if node.op_type == "Reshape"} & constants.keys():
        if (shape := numpy_helper.to_array(constants[name]))[0] == 1:
            constants[name].CopyFrom(numpy_helper.from_array(np.array([batch, *shape[1:]]), constants[name].name))
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch
    del graph.value_info[:]
    onnx.save(proto, unchecked := path.with_suffix(".unchecked"), "protobuf")
    noise = np.random.default_rng(0).random(
        [size.dim_value for size in graph.input[0].type.tensor_type.shape.dim], np.float32
    )
    np.testing.assert_allclose(simulate(unchecked)(noise)[-1:], simulate(model)(noise[-1:]), rtol=1e-3, atol=1e-3)
    return unchecked.replace(path)
