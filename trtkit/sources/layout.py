"""Choosing among the files of a model's folder or repository, by their relative paths."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from trtkit.core.errors import InputError
from trtkit.core.names import listing

# How Optimum, transformers.js, sentence-transformers and trtkit name the other forms of one graph.
_VARIANT = re.compile(
    r"([_.-](fp32|fp16|bf16|half|fp8|u?int[48]|q[48](f16)?|bnb4|qdq|quant|quantized|optimized|O[1-4]|qu?int8_\w+))+$",
    re.IGNORECASE,
)
_FLOAT_VARIANTS = ("", "fp32", "fp16", "half", "bf16")  # best first
_CONFIGURATION = (".json", ".txt", ".model", ".yaml")
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.s")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_MODULE_FOLDER = re.compile(r"\d+_\w+")  # sentence-transformers' 1_Pooling


def choose_graph(files: Collection[str], source: str) -> str | None:
    """Return the float ONNX file, or None if there is no ONNX file. Fail if several graphs could be meant."""
    graphs = sorted(file for file in files if file.lower().endswith(".onnx"))
    if len(graphs) <= 1:
        return next(iter(graphs), None)
    forms: dict[str, str] = {}
    for file in graphs:
        variant = _VARIANT.search(file[: -len(".onnx")])
        forms[file] = variant[0] if variant else ""
    if len({file[: -len(f"{form}.onnx")] for file, form in forms.items()}) == 1:
        for wanted in _FLOAT_VARIANTS:
            if found := [file for file, form in forms.items() if form[1:].lower() == wanted]:
                return found[0]
    choices = [file for file, form in forms.items() if not form]
    choices = choices if len(choices) > 1 else graphs
    raise InputError(f"{source} holds several graphs: {listing(choices, 12)}. Name one, as in {source}/{choices[0]}.")


def configuration_files(files: Collection[str], graph: str | None = None) -> list[str]:
    """Return the files that describe the model, its preprocessing and its tokenizer."""
    beside = PurePosixPath(graph or "").parent
    return _within(files, _CONFIGURATION, str(beside))


def export_weights(files: Collection[str], source: str) -> list[str]:
    """Return the safetensors files of a model that has no ONNX file. Fail if it cannot be exported safely."""
    weights = [file for file in _within(files, (".safetensors",)) if _WEIGHTS.match(PurePosixPath(file).name)]
    if "config.json" in files and any("/" not in file for file in weights):
        return weights
    if pickles := _within(files, _PICKLES):
        raise InputError(
            f"{source} has its weights only in {pickles[0]}, a pickle, which trtkit never opens. Save the model as "
            "safetensors, export it to ONNX, or load it yourself and pass the module to trtkit.build."
        )
    raise InputError(
        f"{source} holds no model: it has no ONNX file, and no config.json with a model.safetensors. "
        "Name the model's own file or folder."
    )


def _within(files: Collection[str], suffixes: tuple[str, ...], folder: str = ".") -> list[str]:
    """Return the files with these suffixes at the top, in `folder` and in the folders of a model's modules."""
    parents = {file: str(PurePosixPath(file).parent) for file in sorted(files) if file.endswith(suffixes)}
    return [file for file, parent in parents.items() if parent in (".", folder) or _MODULE_FOLDER.fullmatch(parent)]
