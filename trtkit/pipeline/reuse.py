"""Deciding whether an engine on disk is still the one that a build would make. It imports nothing slow."""

import hashlib
import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtkit import __version__
from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.record import Record, Target
from trtkit.core.serialization import digest_of, plain
from trtkit.core.values import values_key
from trtkit.data.finding import ARRAY_SUFFIXES, IMAGE_SUFFIXES, find_files
from trtkit.data.fingerprints import fingerprint
from trtkit.evaluation.labels.places import behind_yaml
from trtkit.spec.build import FEW_SAMPLES, BuildSpec
from trtkit.spec.data import Data, path_of
from trtkit.spec.options import GATED_SHARE, changed
from trtkit.spec.tasks import TaskOptions, metric_file

# These count only where they are given, which keeps the hashes of trtkit 0.2.
_OF_ENDS = ("frame", "frame_order", "decode", "confidence", "overlap", "max_detections")
_REASONS = {
    "model": "the model or its weights changed",
    "precision": "the precision options changed",
    "plan": "the tuned plan changed",
    "shapes": "the shapes changed",
    "check": "the check or its gates changed",
    "options": "the builder options changed",
    "data": "the data or its preprocessing changed",
    "judging": "the tasks, labels, metric or validation data changed, or may have",
    "info": "the model's configuration files changed",
    "freeze": "the frozen inputs changed",
    "plugins": "a plugin changed",
    "calib_cache": "the calibration cache changed",
    "saved_onnx": "the file for --save-onnx is missing or changed",
    "tensorrt": "the TensorRT changed",
    "gpu": "the GPU changed",
    "trtkit": "trtkit changed",
}


def why_rebuild(spec: BuildSpec, target: Target, record: Record | None) -> str | None:
    """Return what has changed since the engine at the spec's destination was built, if anything has."""
    if spec.force:
        return "--force"
    if record is None or (recorded := BuildSpec.recorded(record)) is None:
        return "it has no record of its build"
    sources = _model_files(spec, record)
    if not all(path.is_file() for path in sources):
        return _REASONS["model"]
    now = {"plan": None, "info": None} | shaping_options(spec) | build_key(spec, target, files.digest_all(sources))
    if now["data"] is None:
        return "nothing shows that a script or an iterable gives the same data"
    if spec.save_onnx is None:
        del now["saved_onnx"]
    then = record.key | shaping_options(recorded)
    return ", and ".join(why for part, why in _REASONS.items() if part in now and now[part] != then.get(part)) or None


def cache_key(spec: BuildSpec, target: Target, model_digest: str) -> str | None:
    """Hash all that `why_rebuild` compares. Return None if the user's code has a say, which no hash covers."""
    parts = shaping_options(spec) | build_key(spec, target, model_digest)
    del parts["saved_onnx"]
    digest = hashlib.sha256(json.dumps(plain(parts), sort_keys=True).encode()).hexdigest()
    return digest if parts["data"] and fingerprint(spec.validation) and not spec.judged_by_code else None


def shaping_options(spec: BuildSpec) -> dict[str, Any]:
    """Return the options that shape the engine. Files are left out, since they count by their content."""
    options = replace(
        spec.options, freeze={}, plugins=(), timing_cache=None, backend="auto", device=0, measure_latency=True
    )
    given = changed(options)
    check, precision = plain(spec.check), replace(spec.precision, calib_cache=None, fp16=bool(spec.precision.fp16))
    # The hashes of trtkit 0.2 have these values for an option that was not given, so a given one is set apart.
    for name, absent in {"check_samples": FEW_SAMPLES, "min_int8_share": GATED_SHARE}.items():
        value = spec.check_key.get(name)
        check[name] = absent if value is None else [value] if value == absent else value
    if "gate" not in spec.check_key:
        del check["gate"]
    return {
        # The order of the globs matters.
        "precision": (precision, list(spec.precision.layer_precision)),
        "shapes": spec.shapes,
        "check": check,
        "options": {name: value for name, value in plain(options).items() if name in given or name not in _OF_ENDS},
    }


def build_key(spec: BuildSpec, target: Target, model_digest: str) -> dict[str, Any]:
    """Return the `key` of a record, which is all that reuse compares besides the options."""
    return inputs_key(spec, target, model_digest) | outputs_key(spec)


def inputs_key(spec: BuildSpec, target: Target, model_digest: str) -> dict[str, Any]:
    """Identify what a build reads. Paths do not count, so that a moved or freshly cloned project builds nothing."""
    stated = [spec.info.preprocessing, spec.info.task, spec.info.class_names] if spec.info else []
    stated += [spec.info.pooling] if spec.info and spec.options.decode else []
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
        **({"info": digest_of(stated)} if any(stated) else {}),
    }


def outputs_key(spec: BuildSpec) -> dict[str, Any]:
    """Hash the files that a build may itself write, which are final only after it."""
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


def judging_key(spec: BuildSpec) -> str | None:
    """Hash what a build is judged by besides its gates: the tasks, labels, metric and validation data, if any.

    An iterable may give anything, so its key matches no other. An equal key does not show that a metric would give the
    same figures: see `BuildSpec.judged_by_code`.
    """
    task, validation = spec.task, spec.validation
    if task == TaskOptions() and validation is None:
        return None
    identity: list[object] = [task.tasks, validation is not None and (fingerprint(validation) or uuid.uuid4())]
    if task.metric is not None:
        path, function = metric_file(task)
        identity += [files.digest(path), function] if path and path.is_file() else ["a function"]
    if task.labels is not None:
        identity += _labels(Path(task.labels), spec.labelled_data)
    return digest_of(identity)


def _labels(path: Path, data: Data) -> list[object]:
    """Identify the labels. They find their samples by name, so here names count as well as content."""
    samples = Path(source) if (source := path_of(data)) else None
    identity: list[object] = []
    for place in (path, *behind_yaml(path, data)):
        # Pictures are labels only as masks.
        masks = IMAGE_SUFFIXES if place is path and not (samples and samples.resolve() == path.resolve()) else ()
        identity += [(_relative(file, place), files.digest(file)) for file in _found(place, (".txt", *masks))]
    if samples:
        identity += [_relative(file, samples) for file in _found(samples, (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES))]
    return identity


def _found(place: Path, suffixes: tuple[str, ...]) -> list[Path]:
    with suppress(InputError):  # which the reader of the labels will explain
        return find_files(place, suffixes)
    return []


def _relative(file: Path, place: Path) -> str:
    return os.path.relpath(file, place).replace(os.sep, "/")
