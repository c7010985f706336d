"""Models from the Hugging Face hub, as torch exports them: each is built in FP16 and INT8, and held to a gate.

The folder is the one that `tools/export_hub_models.py` wrote. The checks run in simulation, so no GPU is needed.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import trtkit
from benchmarks.measure import Row, print_table

PRECISIONS = {"FP16": (trtkit.Precision(fp16=True), 0.02), "INT8+FP16": (trtkit.Precision(int8=True, fp16=True), 0.1)}
"""Each with the largest relative error that an output may have."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=Path, required=True, help="A folder of photographs.")
    parser.add_argument("--text", type=Path, required=True, help="A file with a sentence on each line.")
    parser.add_argument("--samples", type=int, help="Draw this many for each model.")
    parser.add_argument("--only", nargs="+", choices=("detr", "whisper", "bert"))
    arguments = parser.parse_args()
    folder, imagenet = arguments.folder, trtkit.Preprocess("imagenet", resize="stretch")
    models: dict[str, tuple[trtkit.ImageFolder | trtkit.DataFiles | trtkit.TextFile, list[str]]] = {
        "detr": (trtkit.ImageFolder(arguments.images, imagenet, feed={"pixel_mask": 1}), []),
        "whisper": (trtkit.DataFiles(folder / "speech.npy"), []),
        "bert": (trtkit.TextFile(arguments.text, "dslim/bert-base-NER"), ["input_ids:1x8..8x48..8x128"]),
    }
    rows: dict[str, Row] = {}
    for name in arguments.only or models:
        data, shapes = models[name]
        for label, (precision, limit) in PRECISIONS.items():
            try:
                record = trtkit.build(
                    folder / f"{name}.onnx",
                    folder / f"{name}.{label}.trt",
                    precision=precision,
                    data=replace(data, samples=arguments.samples),
                    shapes=shapes,
                    check=trtkit.Check(max_error=limit, check_on="simulation"),
                ).record
            except trtkit.TrtkitError as error:
                rows[f"{name}, {label}"] = {"gate": limit, "failed": str(error)}
                continue
            assert record.accuracy is not None
            row: Row = {"gate": limit, "error": record.accuracy.error, "judged on": record.accuracy.samples}
            rows[f"{name}, {label}"] = row | {"INT8 share": record.int8.share or 0} if record.int8 else row
    print_table("Model", rows)
    sys.exit(any("failed" in row for row in rows.values()))


if __name__ == "__main__":
    main()
