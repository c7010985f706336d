"""From a 1080p frame in host memory to boxes there: `--frame --decode`, beside the raw engine with OpenCV.

The model has YOLOv8's head. A later run goes on from the engines in the folder. With no GPU it only builds.
"""

import argparse
import math
import statistics
import sys
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import trtkit
from benchmarks.inference import ROUNDS, milliseconds
from benchmarks.jobs import run_jobs
from benchmarks.measure import Row, print_table
from trtkit.runtime.target import why_no_engines

CONFIDENCE, OVERLAP, FRAMES = 0.25, 0.7, 8


def build(given: argparse.Namespace, name: str) -> None:
    """Build one engine. The `faint` one is decoded too, and keeps the weak boxes that mAP counts."""
    ends: Any = {"frame": given.frame, "frame_order": "bgr", "decode": True} if name != "raw" else {}
    ends |= {"confidence": 0.001} if name == "faint" else {}
    options = trtkit.BuilderOptions(
        optimization_level=given.optimization_level, timing_cache=given.timing_cache, **ends
    )
    data = trtkit.ImageFolder(given.coco / "images/train2017", trtkit.Preprocess("yolo"), 8)
    trtkit.build(
        given.model, given.folder / f"{name}.trt", precision=trtkit.Precision(fp16=True), data=data, options=options
    )


def with_opencv(engine: trtkit.Engine, frame: Any) -> Any:
    """Return the boxes' corners in a BGR frame."""
    [spec], (rows, columns) = engine.inputs, frame.shape[:2]
    height, width = spec.shape[2:]
    factor = min(height / rows, width / columns)
    small = cv2.resize(frame, (round(columns * factor), round(rows * factor)))
    top, left = (height - small.shape[0]) // 2, (width - small.shape[1]) // 2
    margins = top, height - small.shape[0] - top, left, width - small.shape[1] - left
    padded = cv2.copyMakeBorder(small, *margins, cv2.BORDER_CONSTANT, value=(114, 114, 114))
    [[head]] = engine.infer({spec.name: cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True)}).values()
    head = head[:, head[4:].max(0) >= CONFIDENCE]
    boxes = np.vstack([head[:2] - head[2:4] / 2, head[2:4]]).T
    kept = boxes[list(cv2.dnn.NMSBoxesBatched(boxes, head[4:].max(0), head[4:].argmax(0), CONFIDENCE, OVERLAP))]  # type: ignore[arg-type]
    return (np.hstack([kept[:, :2], kept[:, :2] + kept[:, 2:]]) - (left, top, left, top)) / factor


def measure(given: argparse.Namespace) -> dict[str, Row]:
    paths = {name: given.folder / f"{name}.trt" for name in ("raw", "decoded")}
    pictures = trtkit.ImageFolder(folder := given.coco / "images/val2017", samples=given.scored)
    frames = [cv2.resize(cv2.imread(str(each)), (1920, 1080)) for each in sorted(folder.iterdir())[:FRAMES]]  # type: ignore[arg-type]
    turns, rows = cycle(frames), dict[str, Any]()
    with trtkit.Engine(paths["raw"]) as raw, trtkit.Predictor(paths["decoded"]) as decoded:
        ways: dict[str, Any] = {"raw": partial(with_opencv, raw), "decoded": lambda frame: decoded(frame)[0]["boxes"]}
        rounds = [{n: milliseconds(lambda: ways[n](next(turns)), lambda: None) for n in ways} for _ in range(ROUNDS)]  # noqa: B023
        for name, way in ways.items():
            boxes = sum(len(way(frame)) for frame in frames)
            rows[name] = {"frame to boxes, ms": statistics.median(each[name] for each in rounds), "boxes": boxes}
    timed = [{n: trtkit.profile(paths[n], timing=trtkit.Timing(duration=0.5)).latency for n in paths} for _ in range(3)]
    for name, path in (paths | {"decoded": given.folder / "faint.trt"}).items():
        rows[name]["engine, ms"] = statistics.median(getattr(each[name], "median_ms", math.nan) for each in timed)
        scored = trtkit.evaluate(path, data=pictures, task=trtkit.TaskOptions(labels=given.coco / "config.yaml"))
        rows[name]["mAP"] = scored.metrics["map"].value
    ours, theirs = rows["decoded"], rows["raw"]
    rows["difference"] = {column: ours[column] - theirs[column] for column in ours}
    return rows | {"ratio": {column: ours[column] / theirs[column] for column in ours if "ms" in column}}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.frames", description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("coco", type=Path, help="a folder with config.yaml, images/train2017 and images/val2017")
    add("--frame", default="64x64..1080x1920..1080x1920", help="the decoded engine's; it must take 1080p")
    add("--optimization-level", type=int)
    add("--timing-cache", type=Path)
    add("--scored", type=int, help="score on so many pictures")
    add("--folder", type=Path, default=Path("build/frames"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    jobs = {given.folder / f"{name}.log": partial(build, given, name) for name in ("raw", "decoded", "faint")}
    if any(dict(run_jobs(jobs, 1, math.inf)).values()):
        return 1
    if reason := why_no_engines(trtkit.BuilderOptions()):
        sys.exit(f"Nothing is measured: {reason}.")
    print_table(given.model.name, measure(given))
    return 0


if __name__ == "__main__":
    sys.exit(main())
