"""Whether an engine on disk is still the one that a build would make. It imports nothing slow."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtkit import __version__
from trtkit.core import files, sniff
from trtkit.core.files import PathLike
from trtkit.core.record import Record, Target
from trtkit.core.serialization import plain
from trtkit.core.values import values_key
from trtkit.data.fingerprints import fingerprint
from trtkit.pipeline.judging_key import judging_key
from trtkit.spec.build import BuildSpec

_REASONS = {
    "model": "the model or its weights changed",
    "precision": "the precision options changed",
    "plan": "the tuned plan changed",
    "shapes": "the shapes changed",
    "check": "the check or its gates changed",
    "options": "the builder options changed",
    "data": "the data or its preprocessing changed",
    "judging": "the tasks, labels, metric or validation data changed, or may have",
    "freeze": "the frozen inputs changed",
    "plugins": "a plugin changed",
    "calib_cache": "the calibration cache changed",
    "saved_onnx": "the file for --save-onnx is missing or changed",
    "tensorrt": "the TensorRT changed",
    "gpu": "the GPU changed",
    "trtkit": "trtkit changed",
}


def why_rebuild(spec: BuildSpec, target: Target, record: Record | None) -> str | None:
    """What has changed since the engine at the spec's destination was built, if anything has."""
    if spec.force:
        return "--force"
    if record is None or (recorded := BuildSpec.recorded(record)) is None:
        return "it has no record of its build"
    sources = _model_files(spec, record)
    if not all(path.is_file() for path in sources):
        return _REASONS["model"]
    now = (
        {"plan": None} | shaping_options(spec) | inputs_key(spec, target, files.digest_all(sources)) | outputs_key(spec)
    )
    if now["data"] is None:
        return "nothing shows that a script or an iterable gives the same data"
    if spec.save_onnx is None:
        del now["saved_onnx"]
    then = record.key | shaping_options(recorded)
    return ", and ".join(why for part, why in _REASONS.items() if part in now and now[part] != then.get(part)) or None


def cache_key(spec: BuildSpec, target: Target, model_digest: str) -> str | None:
    """A hash of all that `why_rebuild` compares. None if the user's code has a say, which no hash covers."""
    parts = (
        shaping_options(spec)
        | inputs_key(spec, target, model_digest)
        | {"calib_cache": outputs_key(spec)["calib_cache"]}
    )
    digest = hashlib.sha256(json.dumps(plain(parts), sort_keys=True).encode()).hexdigest()
    return digest if parts["data"] and fingerprint(spec.validation) and not spec.judged_by_code else None


def shaping_options(spec: BuildSpec) -> dict[str, Any]:
    """The options that shape the engine. Files are left out, since they count by their content."""
    return {
        # The order of the globs matters.
        "precision": (replace(spec.precision, calib_cache=None), list(spec.precision.layer_precision)),
        "shapes": spec.shapes,
        "check": spec.check,
        "options": replace(
            spec.options, freeze={}, plugins=(), timing_cache=None, backend="auto", device=0, measure_latency=True
        ),
    }


def inputs_key(spec: BuildSpec, target: Target, model_digest: str) -> dict[str, Any]:
    """Content counts and paths do not, so that a moved or freshly checked-out project builds nothing."""
    return {
        "model": model_digest,
        "data": fingerprint(spec.data),
        "judging": judging_key(spec),
        "freeze": values_key(spec.options.freeze),
        "plugins": files.digest_all(spec.options.plugins),
        "tensorrt": [target.backend, target.version],
        "gpu": [target.gpu, list(target.compute_capabilities)],
        "trtkit": __version__,
        **({"plan": files.digest(spec.plan)} if spec.plan else {}),
    }


def outputs_key(spec: BuildSpec) -> dict[str, Any]:
    """The files that a build may itself write, and so can be hashed only after it."""
    cache, saved = spec.cache_files, spec.save_onnx
    return {
        "calib_cache": _digest_existing(cache) if cache else None,
        "saved_onnx": _digest_existing([saved, files.sidecar(saved, ".data")]) if saved else None,
    }


def _digest_existing(paths: Sequence[PathLike]) -> str:
    return files.digest_all([path for path in paths if Path(path).is_file()])


def _model_files(spec: BuildSpec, record: Record) -> list[Path]:
    if spec.weights:
        return [spec.model, Path(spec.weights)]
    if sniff.kind(spec.model) == "caffe":
        from trtkit.graph.load import model_files  # slow, but a prototxt does not say which weights are its own

        return model_files(spec.model)
    # The record lists the weight files, which saves parsing the model: if that changed, so did its own hash.
    return [spec.model, *(spec.model.parent / name for name in record.model_files)]
