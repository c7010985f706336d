"""FP8 and INT4: the time, memory and simulated accuracy of `trtkit quantize` beside ModelOpt's, and a build of each.

Each step keeps its result in the folder, and a later run goes on from there. No engine is run.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx

from benchmarks import quantizers
from benchmarks.measure import TRTKIT, Row, print_table, run_command
from benchmarks.workload import Array, Workload, scores, simulate
from trtkit.data.text.tokenizer import Tokenizer
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.load import load_model

FORMATS = {"vit": ("fp8", "int4"), "minilm": ("fp8", "int4"), "gpt2": ("fp8", "int4"), "resnet50": ("fp8",)}
STYLES = {"vit": "vit", "resnet50": "imagenet"}
TOKENIZERS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "gpt2": "openai-community/gpt2"}
LENGTH, BATCH, CALIBRATION, EVALUATION = 64, 8, 200, 400
# ModelOpt's INT4 search runs the model on all its images once for each layer, and then keeps 64 rows of them.
PEER_INT4_IMAGES = 8
SCORED_SENTENCES = 64  # of a language model, whose answers are as wide as its vocabulary


class Pictures:
    def __init__(self, work: Workload, folder: Path) -> None:
        self.model, self.work, self.folder, self.flags = work.model, work, folder, work.flags

    def score(self, model: Path) -> dict[str, float]:
        if not (reference := self.folder / "reference.npy").exists():
            np.save(reference, self.work.reference)
        return scores(self.work.answers(simulate(model)), np.load(reference))

    def run_peer(self, format: str, output: Path, python: str) -> Row:
        arrays = self.folder / "calibration.npy"
        np.save(arrays, quantizers.decoded(self.work)[: PEER_INT4_IMAGES if format == "int4" else None])
        command = quantizers.modelopt_command(self.work, arrays, output, python, quantize_mode=format)
        row = run_command(command, output.with_suffix(".log"))
        arrays.unlink()
        return row


def tokenize(tokenizer_name: str) -> dict[str, Array]:
    """Return sentences of Python's own help topics, padded to one length."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]* [^.=>|+]{20,250}\.", text)))
    chosen = np.random.default_rng(0).choice(sentences, CALIBRATION + EVALUATION, replace=False).tolist()
    tokenizer = Tokenizer(tokenizer_name)
    tokens = {name: np.zeros((len(chosen), LENGTH), np.int64) for name in ("attention_mask", "token_type_ids")}
    tokens["input_ids"] = np.full((len(chosen), LENGTH), tokenizer.padding_id, np.int64)
    for row, sentence in enumerate(chosen):
        ids = tokenizer.encode(sentence, LENGTH).ids
        tokens["input_ids"][row, : len(ids)], tokens["attention_mask"][row, : len(ids)] = ids, 1
    return tokens


class Text:
    def __init__(self, model: Path, tokenizer: str, folder: Path) -> None:
        self.model, inputs = model, [value.name or "" for value in load_model(model).graph.inputs]
        tokens = tokenize(tokenizer)
        calibration = {name: tokens[name][:CALIBRATION] for name in inputs}
        self.tokens = {name: tokens[name][CALIBRATION:] for name in inputs}
        np.savez(data := folder / "calibration.npz", **calibration)  # type: ignore[arg-type]
        shapes = [f"--shape={name}:{BATCH}x{LENGTH}" for name in inputs]
        self.flags = [f"--data={data}", "--mask=attention_mask", *shapes]
        self.is_encoder = tokenizer == TOKENIZERS["minilm"]

    def _answers(self, model: Path) -> Array:
        run = OnnxRunner(load_model(model)).run
        if self.is_encoder:  # unit vectors, from the mean over the positions that are not padding
            feeds = ({k: ids[at : at + BATCH] for k, ids in self.tokens.items()} for at in range(0, EVALUATION, BATCH))
            states = np.concatenate([next(iter(run(feed).values())) for feed in feeds]).astype(np.float64)
            pooled = np.where(self.tokens["attention_mask"][..., None], states, 0).sum(1)
            return np.asarray(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
        feed = {name: array[:SCORED_SENTENCES] for name, array in self.tokens.items()}
        return np.asarray(next(iter(run(feed).values()))[feed["attention_mask"] != 0])

    def score(self, model: Path) -> dict[str, float]:
        got, want = self._answers(model), self._answers(self.model)
        return {"cosine": float((got * want).sum(1).mean())} if self.is_encoder else scores(got, want)


def int4_size(model: Path) -> Row:
    """The bytes of the INT4 weights and their scales, as a share of those weights in FP16."""
    graph = onnx.load(model).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    packed = {name for name, tensor in stored.items() if tensor.data_type == onnx.TensorProto.INT4}
    parts = [stored[name] for node in graph.node if packed.intersection(node.input[:1]) for name in node.input]
    weights = sum(int(np.prod(stored[name].dims)) for name in packed)
    return {"of FP16's size": sum(part.ByteSize() for part in parts) / (2 * weights)} if packed else {}


def _quantize(case: Pictures | Text, format: str, output: Path) -> Row:
    command = [*TRTKIT, "quantize", str(case.model), f"--output={output}", f"--{format}", "--no-gate", *case.flags]
    return run_command(command, output.with_suffix(".log"))


def _score(case: Pictures | Text, model: Path) -> Row:
    return {**case.score(model), **int4_size(model)}


def _build(case: Pictures | Text, model: Path) -> Row:
    engine, shapes = model.with_suffix(".trt"), [flag for flag in case.flags if flag.startswith("--shape")]
    row = run_command([*TRTKIT, "build", model, *shapes], model.with_suffix(".build.log"))
    if "failed" in row:
        return {"engine": row["failed"]}
    label = json.loads(Path(f"{engine}.json").read_text())["precision"]
    return {"engine": label, "engine MB": engine.stat().st_size / 1e6}


def _once(stored: Path, step: Callable[[], Row]) -> Row:
    if not stored.exists():
        if "failed" in (row := step()):
            return row
        stored.write_text(json.dumps(row))
    return dict(json.loads(stored.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.formats", description=__doc__)
    parser.add_argument("models", type=Path, help="a folder with vit.onnx, minilm.onnx, gpt2.onnx and resnet50.onnx")
    parser.add_argument("calibration", type=Path, help="the images to calibrate on")
    parser.add_argument("evaluation", type=Path, help="other images, to score on")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has ModelOpt")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark/formats"), help="for every step's result")
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=list(FORMATS), help="these models")
    parser.add_argument("--formats", nargs="+", choices=FORMATS["vit"], default=FORMATS["vit"])
    parser.add_argument("--tools", nargs="+", choices=("trtkit", "modelopt"), default=["trtkit"])
    parser.add_argument("--samples", type=int, help="give trtkit only so many, for a quick run without the peer")
    given = parser.parse_args()
    for name in given.only:
        (folder := given.folder / name).mkdir(parents=True, exist_ok=True)
        model, rows = given.models / f"{name}.onnx", {}
        case: Pictures | Text
        if name in STYLES:
            case = Pictures(Workload(model, given.calibration, given.evaluation, STYLES[name]), folder)
        else:
            case = Text(model, TOKENIZERS[name], folder)
        case.flags += [f"--samples={given.samples}"] if given.samples else []
        for format, tool in ((each, tool) for each in FORMATS[name] if each in given.formats for tool in given.tools):
            output = folder / f"{tool}-{format}.onnx"
            if tool == "trtkit":
                row = _once(output.with_suffix(".run.json"), partial(_quantize, case, format, output))
            elif isinstance(case, Pictures):
                row = _once(output.with_suffix(".run.json"), partial(case.run_peer, format, output, given.peer_python))
            else:
                continue
            if "failed" not in row:
                row |= _once(output.with_suffix(".score.json"), partial(_score, case, output))
                row |= _once(output.with_suffix(".build.json"), partial(_build, case, output))
            rows[output.stem] = row
        print_table(name, rows)


if __name__ == "__main__":
    main()
