"""`tensor_summary.json`: trtexec's layout, with more statistics and an account of where the tensors came from."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.serialization import read_json
from trtkit.core.shapes import Dims
from trtkit.data.tensor_files.encoding import FileFormat

FORMAT, VERSION = "trtkit.dump", 1
SUMMARY, INPUTS = "tensor_summary.json", "dump_inputs.npz"
FILE_KEYS: dict[FileFormat, str] = {"npy": "numpy", "raw": "raw", "text": "string"}
_BLOCK = 1 << 18  # values summarized at a time, so that a large tensor is never copied whole


@dataclass(frozen=True)
class Statistics:
    """A tensor's statistics. `min` and `max` pass over NaN, as trtexec's do, and `elements` shows both its ends."""

    min: float
    max: float
    avg: float
    elements: str
    std: float
    nan: int
    inf: int
    zero: int


@dataclass(frozen=True)
class DumpedTensor:
    """A tensor of a dump. `type` is TensorRT's, and `files` may have `numpy`, `raw`, `string` and `assigned`."""

    name: str
    shape: Dims
    type: str
    statistics: Statistics
    files: dict[str, str] = field(default_factory=dict)


def describe(array: Array) -> Statistics:
    values = array.reshape(-1)
    if not values.size:
        return Statistics(math.nan, math.nan, math.nan, "", math.nan, 0, 0, 0)
    if values.dtype.kind == "b":
        values = values.astype(np.uint8)
    # In blocks, so that no float64 copy of the whole tensor is made.
    blocks = [values[start : start + _BLOCK] for start in range(0, values.size, _BLOCK)]
    with np.errstate(all="ignore"):
        mean = values.mean(dtype=np.float64)
        spread = sum(np.square(block.astype(np.float64) - mean).sum() for block in blocks)
    shown = [*values[:5], "...", *values[-5:]] if values.size > 10 else values
    return Statistics(
        min=np.fmin.reduce(values).item(),
        max=np.fmax.reduce(values).item(),
        avg=float(mean),
        elements=", ".join(f"{value:.6g}" if isinstance(value, np.floating) else str(value) for value in shown),
        std=math.sqrt(spread / values.size),
        nan=sum(int(np.isnan(block).sum()) for block in blocks),
        inf=sum(int(np.isinf(block).sum()) for block in blocks),
        zero=values.size - int(np.count_nonzero(values)),
    )


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Return the summary of trtkit or trtexec, with its outline checked, or None if the folder has none."""
    path = folder / SUMMARY
    if not path.exists():
        return None
    summary = read_json(path)
    try:
        version = summary["version"] if summary.get("format") == FORMAT else VERSION
        if version > VERSION:
            raise InputError(f"{path} is from a later trtkit (dump version {version}). Upgrade trtkit.")
        texts = [text for entry in summary["tensors"] for text in (entry["name"], *entry.get("files", {}).values())]
        valid = isinstance(summary["metadata"], dict) and all(isinstance(text, str) for text in texts)
    except (AttributeError, KeyError, TypeError):
        valid = False
    if not valid:
        raise InputError(f"{path} is not a tensor summary of trtkit or trtexec. Choose another folder.")
    return dict(summary)
