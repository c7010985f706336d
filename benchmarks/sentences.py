"""A sentence encoder in FP16 and INT8, simulated: the cosine of its pooled embeddings with the float model's.

The sentences are those of Python's own help topics, padded to one length.
"""

import argparse
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import trtkit
from benchmarks.measure import Row, print_table
from benchmarks.workload import Array
from trtkit.data.text.tokenizer import Tokenizer
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.load import load_model

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH, BATCH, CALIBRATION, EVALUATION = 64, 8, 200, 400
Runner = Callable[[Mapping[str, Array]], Mapping[str, Array]]


def tokenize(tokenizer_name: str, length: int) -> dict[str, Array]:
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]* [^.=>|+]{20,250}\.", text)))
    chosen = np.random.default_rng(0).choice(sentences, CALIBRATION + EVALUATION, replace=False).tolist()
    tokenizer = Tokenizer(tokenizer_name)
    tokens = {name: np.zeros((len(chosen), length), np.int64) for name in ("attention_mask", "token_type_ids")}
    tokens["input_ids"] = np.full((len(chosen), length), tokenizer.padding_id, np.int64)
    for row, sentence in enumerate(chosen):
        ids = tokenizer.encode(sentence, length).ids
        tokens["input_ids"][row, : len(ids)], tokens["attention_mask"][row, : len(ids)] = ids, 1
    return tokens


def calibration_and_evaluation(stored: Path, tokenizer: str, length: int) -> tuple[dict[str, Array], dict[str, Array]]:
    if not stored.exists():
        np.savez(stored, **tokenize(tokenizer, length))  # type: ignore[arg-type]
    with np.load(stored) as tokens:
        return {name: tokens[name][:CALIBRATION] for name in tokens}, {
            name: tokens[name][CALIBRATION:] for name in tokens
        }


def embed(run: Runner, tokens: Mapping[str, Array], batch: int = BATCH) -> Array:
    """Unit vectors: the mean of the first output over the positions that are not padding."""
    batches = (np.arange(start, start + batch) % EVALUATION for start in range(0, EVALUATION, batch))
    feeds = ({name: ids[rows] for name, ids in tokens.items()} for rows in batches)
    states = np.concatenate([next(iter(run(feed).values())) for feed in feeds])[:EVALUATION].astype(np.float64)
    pooled = np.where(tokens["attention_mask"][..., None], states, 0).sum(1)
    return np.asarray(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sentences", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    tokens, evaluation = calibration_and_evaluation(given.folder / "tokens.npz", given.tokenizer, LENGTH)
    want = embed(OnnxRunner(load_model(given.model)).run, evaluation)
    shapes, check = dict.fromkeys(evaluation, (BATCH, LENGTH)), trtkit.Check(mask="attention_mask")
    rows: dict[str, Row] = {}
    for flags in ({"fp16": True}, {"int8": True}, {"int8": True, "fp16": True}):
        precision = trtkit.Precision(int8="int8" in flags, fp16="fp16" in flags)
        path = given.folder / f"sentences-{'-'.join(flags)}.onnx"
        trtkit.quantize(given.model, path, precision=precision, data=[tokens], shapes=shapes, check=check)
        got = embed(OnnxRunner(load_model(path)).run, evaluation)
        cosines = (got * want).sum(1)
        rows[precision.label] = {"mean cosine": float(cosines.mean()), "least": float(cosines.min())}
    print_table(given.model.name, rows)


if __name__ == "__main__":
    main()
