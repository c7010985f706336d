"""The engine that `trtkit tune` picks, timed again beside FP16, the default INT8, flags alone and its own rebuild.

All share a timing cache, which gives equal layers equal kernels. With no GPU it only calibrates, into a folder that
can be taken to one. Other options go to `trtkit tune`, such as --budget.
"""

import argparse
import io
import json
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import trtkit
from benchmarks import engines, sentences
from benchmarks.measure import Row, print_table
from benchmarks.suite import LENGTH, cut_off
from trtkit.cli import run
from trtkit.runtime.target import why_no_engines

BASELINES = ("flags", "fp16", "int8")


@dataclass(frozen=True)
class Entry:
    """`pictures` has the options for preprocessing, and is None for text. With `last`, the model is cut off there."""

    file: str
    shapes: Mapping[str, tuple[int, ...]]
    gate: str
    pictures: str | None = None
    last: str | None = None


_BATCH = {"input": (32, 3, 224, 224)}
_TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (32, LENGTH))
_VIT = "--preprocess imagenet --mean 0.5,0.5,0.5 --std 0.5,0.5,0.5"
SUITE = {
    "resnet18": Entry("resnet18.onnx", _BATCH, "--max-drop 0.03", "--preprocess imagenet"),
    "vit-start": Entry("vit.onnx", _BATCH, "--max-error 0.1", _VIT, "/model/vit/layers.2/Add_1_output_0"),
    "minilm": Entry("minilm.onnx", _TOKENS, "--max-drop 0.01 --mask attention_mask"),
    "yolox-nano": Entry("yolox_nano.onnx", {"images": (1, 3, 416, 416)}, "--max-drop 0.1", "--preprocess yolox"),
}


def command(*arguments: object) -> dict[str, Any]:
    """A command's JSON. They share this process, since TensorRT is slow to start."""
    started = time.monotonic()
    with redirect_stdout(io.StringIO()) as text:
        code = run([*map(str, arguments), "--json"])
    print(f"{arguments[0]}: exit {code} after {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    answer: dict[str, Any] = json.loads(text.getvalue())
    return answer


def data_options(entry: Entry, pictures: Path, folder: Path) -> list[object]:
    """With the shapes and the gate."""
    options: list[object] = [f"--shape={name}:{'x'.join(map(str, shape))}" for name, shape in entry.shapes.items()]
    if entry.pictures is not None:
        return [*options, *entry.gate.split(), "--images", pictures, *entry.pictures.split()]
    if not (tokens := folder / "tokens.npz").exists():
        np.savez(tokens, **sentences.tokenize(sentences.TOKENIZER, LENGTH))  # type: ignore[arg-type]
    return [*options, *entry.gate.split(), "--data", tokens]


def compare(entry: Entry, model: Path, data: list[object], folder: Path, others: list[str]) -> dict[str, Row]:
    """`ratio` is the tuned engine's time over that row's. An engine that misses the gate has no time."""
    paths = {name: folder / f"{name}.trt" for name in ("tuned", "rebuilt", *BASELINES)}
    rows: dict[str, Row] = {name: {} for name in paths}
    timing_cache = folder.with_name("timing.cache")
    data = [*data, "--timing-cache", timing_cache]
    try:
        if not paths["flags"].exists():
            paths["flags"].write_bytes(
                engines.by_flags(model, entry.shapes, trtkit.BuilderOptions(timing_cache=timing_cache))
            )
    except trtkit.TrtkitError as error:
        rows["flags"] = {"failed": str(error)}
    calibration = ("--calib-cache", folder / "calibration.cache")
    tuned = command("tune", model, "-o", paths["tuned"], *data, *calibration, "--html", folder / "tune.html", *others)
    (folder / "tune.json").write_text(json.dumps(tuned, indent=1))
    if not tuned["ok"]:
        return {"tuned": {"failed": tuned["error"]}}
    result = tuned["result"]
    print(result["conclusion"], flush=True)
    answers = {
        "tuned": tuned,
        "rebuilt": command(*shlex.split(result["command"])[1:], "-o", paths["rebuilt"], "--force"),
        "fp16": command("build", model, "-o", paths["fp16"], "--fp16", *data),
        "int8": command("build", model, "-o", paths["int8"], "--fp16", "--int8", *data, *calibration),
    }
    for name, answer in answers.items():
        record = answer["result"]["record"] if answer["ok"] else None
        rows[name] = {"error": record["accuracy"]["error"]} if record else {"failed": answer["error"]}
    times = engines.in_turns({name: path for name, path in paths.items() if "failed" not in rows[name]})
    return rows | {name: {"ms": ms, "ratio": times["tuned"] / ms} | rows[name] for name, ms in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("models", type=Path, help=f"a folder with {', '.join(each.file for each in SUITE.values())}")
    parser.add_argument("pictures", type=Path, help="to calibrate and judge on")
    parser.add_argument("--only", nargs="+", choices=SUITE, default=list(SUITE), help="these models, in this order")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark/tuning"), help="for every step's result")
    given, others = parser.parse_known_args()
    for name in given.only:
        entry, folder = SUITE[name], given.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        model, data = (
            cut_off(given.models / entry.file, entry.last, folder),
            data_options(entry, given.pictures, folder),
        )
        if reason := why_no_engines(trtkit.BuilderOptions()):
            precision = "--int8", "--portable", "--calib-cache", folder / "calibration.cache"
            command("quantize", model, "-o", folder / "portable.onnx", *precision, *data)
            (folder / "portable.onnx").unlink(missing_ok=True)
            print(f"No engines are built: {reason}. Take {folder} to a GPU and run this again.", file=sys.stderr)
            continue
        rows = compare(entry, model, data, folder, others)
        (folder / "latency.json").write_text(json.dumps(rows, indent=1))
        print_table(name, rows)


if __name__ == "__main__":
    main()
