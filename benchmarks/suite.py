"""The models of the latency table, and the work on them that needs no GPU."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import trtkit
from benchmarks import quantizers, sentences
from benchmarks.workload import Array, Workload, scores, simulate
from trtkit.core.shapes import TensorSpec
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.load import load_model
from trtkit.spec.data import Data

LENGTH = 128
NOISE_PICTURES = 16
_COMMON = ("flags", "fp16", "int8")


@dataclass(frozen=True)
class Entry:
    """`style` is the preprocessing, or `text`. With `last`, the model is cut off after that tensor."""

    file: str
    style: str
    batch: int
    engines: tuple[str, ...]
    last: str | None = None


SUITE = {
    "resnet50": Entry("resnet50.onnx", "imagenet", 32, (*_COMMON, "int8-io-fp16", "modelopt")),
    "vit": Entry("vit.onnx", "vit", 32, (*_COMMON, "modelopt")),
    "minilm": Entry("minilm.onnx", "text", 32, (*_COMMON, "int8-second", "int8-third")),
    "yolov8s-start": Entry("yolov8s.onnx", "yolo", 8, ("implicit", "int8"), "/model.4/cv2/act/Mul_output_0"),
    "yolov8s": Entry("yolov8s.onnx", "yolo", 8, ("modelopt", "int8")),
}


@dataclass(frozen=True)
class Case(ABC):
    """A model with its data, and the folder for its files."""

    model: Path
    batch: int
    folder: Path

    @property
    def cache(self) -> Path:
        return self.folder / "calibration.cache"

    @property
    def peer_model(self) -> Path:
        return self.folder / "modelopt.onnx"

    @property
    def check(self) -> trtkit.Check:
        return trtkit.Check()

    @property
    @abstractmethod
    def data(self) -> Data: ...

    @property
    @abstractmethod
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    @abstractmethod
    def score(self, engine: trtkit.Engine) -> dict[str, float]:
        """Against the float model, on samples that calibration has not seen."""

    @property
    @abstractmethod
    def reference(self) -> Array | None:
        """The float model's answers, as `score` needs them."""

    @property
    def simulated_error(self) -> float | None:
        """Of the INT8 model, on the samples that a build checks its engine on."""
        error: float | None = json.loads((self.folder / "simulated.json").read_text())
        return error

    def prepare(self, peer_python: str | None) -> None:
        """Calibrate and run the float model, unless that has been done. With `peer_python`, run ModelOpt too."""
        if not (simulated := self.folder / "simulated.json").exists():
            precision, output = trtkit.Precision(int8=True, calib_cache=self.cache), self.folder / "portable.onnx"
            accuracy = trtkit.quantize(
                self.model, output, precision=precision, data=self.data, shapes=self.shapes, check=self.check,
                portable=True,
            ).accuracy  # fmt: skip
            output.unlink()
            simulated.write_text(json.dumps(accuracy and accuracy.error))
        _ = self.reference

    def _reference(self, compute: Callable[[], Array]) -> Array:
        if not (path := self.folder / "reference.npy").exists():
            np.save(path, compute().astype(np.float32))
        return np.asarray(np.load(path), np.float64)


@dataclass(frozen=True)
class Pictures(Case):
    """Only a classifier is scored here. The others have random weights, and the build's own check serves for them."""

    work: Workload

    @property
    def data(self) -> Data:
        return self.work.images(self.work.calibration)

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {self.work.input.name: self.work.shape(self.batch)}

    @cached_property
    def reference(self) -> Array | None:
        return None if self.work.style == "yolo" else self._reference(lambda: self.work.answers(simulate(self.model)))

    def score(self, engine: trtkit.Engine) -> dict[str, float]:
        if self.reference is None:
            return {}
        (source,), output = engine.inputs, engine.outputs[0].name
        spec = TensorSpec(source.name, "float32", self.shapes[source.name])
        got = self.work.answers(lambda batch: engine.infer({source.name: batch.astype(source.dtype)})[output], spec)
        return scores(got, self.reference)

    def prepare(self, peer_python: str | None) -> None:
        super().prepare(peer_python)
        if peer_python and not self.peer_model.exists():
            quantizers.compare(self.work, ["modelopt"], peer_python, self.folder, scored=False)


@dataclass(frozen=True)
class Text(Case):
    @cached_property
    def tokens(self) -> tuple[dict[str, Array], dict[str, Array]]:
        return sentences.calibration_and_evaluation(self.folder / "tokens.npz", sentences.TOKENIZER, LENGTH)

    @property
    def check(self) -> trtkit.Check:
        return trtkit.Check(mask="attention_mask")

    @property
    def data(self) -> Data:
        """A file, since a calibration cache is not trusted for an iterable."""
        if not (path := self.folder / "calibration.npz").exists():
            np.savez(path, **self.tokens[0])  # type: ignore[arg-type]
        return trtkit.DataFiles(path)

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return dict.fromkeys(self.tokens[0], (self.batch, LENGTH))

    @cached_property
    def reference(self) -> Array:
        return self._reference(lambda: sentences.embed(OnnxRunner(load_model(self.model)).run, self.tokens[1]))

    def score(self, engine: trtkit.Engine) -> dict[str, float]:
        return {
            "cosine": float((sentences.embed(engine.infer, self.tokens[1], self.batch) * self.reference).sum(1).mean())
        }


def cut_off(whole: Path, last: str | None, folder: Path) -> Path:
    """The model up to the tensor `last`, if there is one."""
    if last is None:
        return whole
    if not (model := folder / "model.onnx").exists():
        onnx.utils.extract_model(whole, model, [load_model(whole).graph.inputs[0].name or ""], [last])
    return model


def _noise_pictures(folder: Path) -> Path:
    """A model with random weights has its BatchNorm statistics from such noise, and is chaotic on photographs."""
    folder.mkdir(exist_ok=True)
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(NOISE_PICTURES, 640, 640, 3))):
        if not (path := folder / f"{index}.bmp").exists():
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    return folder


def open_case(name: str, models: Path, calibration: Path, evaluation: Path, folder: Path) -> Case:
    entry = SUITE[name]
    folder.mkdir(parents=True, exist_ok=True)
    model = cut_off(models / entry.file, entry.last, folder)
    if entry.style == "text":
        return Text(model, entry.batch, folder)
    if entry.style == "yolo":
        calibration = evaluation = _noise_pictures(folder / "noise")
    return Pictures(model, entry.batch, folder, Workload(model, calibration, evaluation, entry.style))
