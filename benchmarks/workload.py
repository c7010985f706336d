"""A model with its images, and the score of any other way of computing it."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

import trtkit
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import Dataset, open_dataset
from trtkit.execution.onnx_runner import WRONG_REWRITES

Array = NDArray[Any]
STYLES: dict[str, dict[str, Any]] = {
    "imagenet": {"preprocess": "imagenet"},
    "vit": {"preprocess": "imagenet", "mean": (0.5,) * 3, "std": (0.5,) * 3},
    "stretch": {"resize": "stretch"},
    "crop": {"resize": "crop"},
    "yolo": {"preprocess": "yolo"},
    "yolox": {"preprocess": "yolox"},
}


def preprocess(style: str) -> trtkit.Preprocess:
    return trtkit.Preprocess(**{key.replace("preprocess", "preset"): value for key, value in STYLES[style].items()})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a float ONNX model with one NCHW picture input")
    parser.add_argument("calibration", type=Path, help="the images to calibrate on")
    parser.add_argument("--style", choices=STYLES, default="imagenet", help="the preprocessing")


def simulate(model: Path) -> Callable[[Array], Array]:
    """The first output in onnxruntime, with Q/DQ pairs computed in floating point as TensorRT defines them."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = 3
    session = ort.InferenceSession(
        str(model), options, providers=["CPUExecutionProvider"], disabled_optimizers=WRONG_REWRITES
    )
    return lambda batch: np.asarray(session.run(None, {session.get_inputs()[0].name: batch})[0])


@dataclass(frozen=True)
class Workload:
    model: Path
    calibration: Path
    evaluation: Path
    style: str

    @cached_property
    def input(self) -> TensorSpec:
        (source,) = ort.InferenceSession(str(self.model), providers=["CPUExecutionProvider"]).get_inputs()
        return TensorSpec(source.name, "float32", tuple(size if isinstance(size, int) else -1 for size in source.shape))

    def shape(self, batch: int) -> tuple[int, ...]:
        """With that batch, unless the model fixes its own."""
        return tuple(batch if size < 0 else size for size in self.input.shape)

    def shape_text(self, batch: int) -> str:
        return f"{self.input.name}:{'x'.join(map(str, self.shape(batch)))}"

    @property
    def flags(self) -> list[str]:
        """The calibration data as trtkit's options."""
        texts = {key: v if isinstance(v, str) else ",".join(map(str, v)) for key, v in STYLES[self.style].items()}
        return [f"--images={self.calibration}", *(f"--{key}={text}" for key, text in texts.items())]

    def images(self, folder: Path) -> trtkit.ImageFolder:
        return trtkit.ImageFolder(folder, preprocess(self.style))

    def dataset(self, folder: Path) -> Dataset:
        return open_dataset(self.images(folder), [self.input], {self.input.name: self.shape(1)})

    def answers(self, run: Callable[[Array], Array]) -> Array:
        batches = self.dataset(self.evaluation).batches(8)
        return np.concatenate([run(each.feed[self.input.name])[: each.count] for each in batches]).astype(np.float64)

    @cached_property
    def reference(self) -> Array:
        return self.answers(simulate(self.model))

    def score(self, run: Callable[[Array], Array]) -> dict[str, float]:
        """Against the float model on the evaluation images."""
        return scores(self.answers(run), self.reference)


def scores(got: Array, want: Array) -> dict[str, float]:
    found = {"rms": float(np.sqrt(np.mean((got - want) ** 2)))}
    if want.ndim == 2:
        ours, theirs = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in (got, want))
        found["kl"] = float((np.exp(theirs) * (theirs - ours)).sum(1).mean())
        found["agreement %"] = 100 * float(np.mean(got.argmax(1) == want.argmax(1)))
    return found
