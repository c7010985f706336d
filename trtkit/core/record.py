"""What trtkit knows about an engine, kept beside it as `ENGINE.json`."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtkit.core import files, sniff
from trtkit.core.ends import Ends
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.model_info import ModelInfo
from trtkit.core.results import Accuracy, BuildLatency, FormatSummary, Gate, Sparsity
from trtkit.core.serialization import plain, read_json, restore, to_json
from trtkit.core.shapes import TensorSpec

log = logging.getLogger(__name__)

FORMAT, VERSION = "trtkit.record", 1


@dataclass(frozen=True)
class Target:
    """The TensorRT and the GPUs that an engine is for. `gpu` is the one whose kernels were timed, if any."""

    backend: str
    version: str
    compute_capabilities: tuple[str, ...]
    gpu: str | None
    hardware_compatibility: str

    def __str__(self) -> str:
        capabilities = f"compute capability {', '.join(self.compute_capabilities)}"
        gpus = {
            "ampere-plus": "Ampere and later GPUs",
            "same-compute-capability": f"GPUs of {capabilities}",
        }.get(self.hardware_compatibility, f"{self.gpu} ({capabilities})" if self.gpu else f"GPUs of {capabilities}")
        return f"{'TensorRT-RTX' if self.backend == 'rtx' else 'TensorRT'} {self.version} on {gpus}"


@dataclass(frozen=True)
class Independence:
    """Whether the graph proves that the first axis is a batch of independent samples, and if not, the `reason`."""

    proven: bool
    reason: str | None = None


@dataclass(frozen=True)
class Record:
    """How an engine was built, and what its check and its timing found.

    `settings` holds the build's arguments as JSON values, which `BuildSpec.recorded` reads. `key` holds a hash or value
    for each thing that a rebuild depends on. `fp32_nodes` maps the nodes kept out of half precision to the reason.
    `plan_sha256` is the engine's hash, under TensorRT's word for its file. `fp8` and `int4` are like `int8`. `rewrites`
    counts what the optimizer rewrote, and `origins` has the user's nodes behind each node that it made. `inputs` and
    `outputs` are as TensorRT took them, and `shape_tensors` names those among them that hold a shape. `independence`
    is None in the records of trtkit 0.1 and 0.2, as is `info`, which is what the model's own files said.
    """

    plan_sha256: str
    trtkit: str
    model: str
    target: Target
    precision: str
    timing_only: bool = False
    data: str | None = None
    profiles: tuple[dict[str, str], ...] = ()
    int8: FormatSummary | None = None
    fp32_nodes: dict[str, str] = field(default_factory=dict)
    accuracy: Accuracy | None = None
    plugins: tuple[str, ...] = ()
    debug_tensors: tuple[str, ...] = ()
    dla_core: int | None = None
    model_files: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    key: dict[str, Any] = field(default_factory=dict)
    rewrites: dict[str, int] = field(default_factory=dict)
    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    latency: BuildLatency | None = None
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    shape_tensors: tuple[str, ...] = ()
    fp8: FormatSummary | None = None
    int4: FormatSummary | None = None
    sparsity: Sparsity | None = None
    independence: Independence | None = None
    modules: dict[str, str] = field(default_factory=dict)  # torch's path for each node whose name does not say it
    info: ModelInfo | None = None
    ends: Ends = field(default_factory=Ends)
    class_names: tuple[str, ...] = ()  # by the build's labels
    gate: Gate | None = None


def record_path(engine: PathLike) -> Path:
    return files.sidecar(engine, ".json")


def companion_path(cache: PathLike) -> Path:
    """Return the file beside a calibration cache that holds what TensorRT's format cannot."""
    return files.sidecar(cache, ".trtkit")


def write_engine(path: PathLike, engine: bytes, record: Record) -> None:
    """Write an engine and its record. A kill in between leaves the old record, whose hash gives it away."""
    text = to_json({"format": FORMAT, "version": VERSION, **plain(record)})
    with files.locked(path):
        files.write_pair(path, engine, record_path(path), text.encode())


def read_record(engine: PathLike, digest: str | None = None) -> Record | None:
    """Return the engine's record, or None if it is missing, unreadable or about another engine."""
    path = record_path(engine)
    if not all(map(os.path.isfile, (path, engine))):
        return None
    try:
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:  # another tool's
            return None
        if stored["plan_sha256"] != (digest or files.digest(engine)):
            return None
        if stored["version"] > VERSION:
            log.warning("%s is from a later trtkit, and is ignored.", path)
            return None
        record: Record = restore(Record, {"ends": _ends_before_0_3(stored)} | stored)
    except (InputError, KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        log.warning("The record %s cannot be read, and is ignored: %s.", path, reason)
        return None
    return record


def _ends_before_0_3(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the front end of `--input-type uint8`, which trtkit 0.1 and 0.2 kept only as that option."""
    settings = stored.get("settings", {})
    if "ends" in stored or settings.get("precision", {}).get("input_type") != "uint8":
        return {}
    names = [each["name"] for each in stored.get("inputs", ()) if each["dtype"] == "uint8"] or [*stored["profiles"][0]]
    return {"front": {"input": names[0], "preprocessing": (settings.get("data") or {}).get("preprocess", {})}}


def is_engine(path: PathLike) -> bool:
    """Return whether a file is an engine. Its record tells, if a later TensorRT has changed its first bytes."""
    return sniff.kind(path) == "engine" or read_record(path) is not None
