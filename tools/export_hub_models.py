"""Export the models that `benchmarks.hub_models` builds, as a user of torch would, with no edits to the graphs.

It needs torch, onnxscript, transformers and timm, and not trtkit. `--audio` is a folder of 16-bit mono WAV files.
"""

import argparse
import wave
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.export import Dim

WHISPER, RATE = "openai/whisper-tiny", 16_000


def export(model: torch.nn.Module, inputs: dict[str, torch.Tensor], outputs: list[str], path: Path) -> None:
    """The batch is dynamic, and so is the length of a text."""
    axes = {0: Dim("batch"), **({1: Dim("length", max=512)} if "input_ids" in inputs else {})}
    shapes = dict.fromkeys(inputs, axes)
    torch.onnx.export(model.eval(), (), path, kwargs=inputs, output_names=outputs, dynamic_shapes=shapes)


def read_audio(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        places = np.arange(0, len(samples), file.getframerate() / RATE)
    return np.interp(places, np.arange(len(samples)), samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--audio", type=Path, required=True)
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)

    name = "dslim/bert-base-NER"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(["One.", "Two more."], padding=True, return_tensors="pt")
    export(
        transformers.AutoModelForTokenClassification.from_pretrained(name), {**tokens}, ["logits"], folder / "bert.onnx"
    )

    sounds = [read_audio(path) for path in sorted(arguments.audio.glob("*.wav"))]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extractor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
    np.save(folder / "speech.npy", features.numpy())
    encoder = transformers.WhisperModel.from_pretrained(WHISPER).encoder
    export(encoder, {"input_features": features[:2]}, ["last_hidden_state"], folder / "whisper.onnx")

    detr = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    pictures = {"pixel_values": torch.rand(2, 3, 512, 512), "pixel_mask": torch.ones(2, 512, 512, dtype=torch.int64)}
    export(detr, pictures, ["logits", "pred_boxes"], folder / "detr.onnx")


if __name__ == "__main__":
    main()
