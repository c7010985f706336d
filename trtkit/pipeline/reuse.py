"""Whether an engine on disk is still the one that a build would make. It imports nothing slow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtkit import __version__
from trtkit.core import files, sniff
from trtkit.core.files import PathLike
from trtkit.core.options import BuilderOptions, Check, Precision
from trtkit.core.record import Record, Target, record_path
from trtkit.core.serialization import plain
from trtkit.data.sources import Data, DataFiles, ImageFolder, RandomData, fingerprint, path_of

_REASONS = {
    "model": "the model or its weights changed",
    "precision": "the precision options changed",
    "shapes": "the shapes changed",
    "check": "the check or its gates changed",
    "options": "the builder options changed",
    "data": "the data or its preprocessing changed",
    "plugins": "a plugin changed",
    "calib_cache": "the calibration cache changed",
    "saved_onnx": "the file for --save-onnx is missing or changed",
    "tensorrt": "the TensorRT changed",
    "gpu": "the GPU changed",
    "trtkit": "trtkit changed",
}


@dataclass(frozen=True)
class Request:
    """The arguments of one build."""

    model: Path
    output: Path
    precision: Precision
    data: Data
    shapes: Sequence[str]
    check: Check
    options: BuilderOptions
    weights: PathLike | None
    save_onnx: PathLike | None
    target: Target

    def require_outputs(self) -> None:
        """Fail on a file that cannot be written, or that would replace one which the build reads."""
        cache = self.precision.calib_cache
        written = [self.output, record_path(self.output), self.save_onnx, self.options.timing_cache]
        read = [self.model, self.weights, path_of(self.data), *self.options.plugins]
        files.require_outputs(written, [*read, cache, cache and f"{cache}.trtkit"])

    def settings(self) -> dict[str, Any]:
        """For the record, from which the build can be repeated in any folder."""
        data, options = self.data, self.options
        if isinstance(data, ImageFolder | DataFiles):
            data = replace(data, path=Path(data.path).resolve())
        plugins = [Path(path).resolve() for path in options.plugins]
        described = isinstance(data, ImageFolder | DataFiles | RandomData)
        settings: dict[str, Any] = plain(
            {
                "precision": replace(self.precision, calib_cache=_absolute(self.precision.calib_cache)),
                "options": replace(options, plugins=plugins, timing_cache=_absolute(options.timing_cache)),
                "check": self.check,
                "shapes": self.shapes,
                "weights": _absolute(self.weights),
                "data": {"kind": type(data).__name__, **plain(data)} if described else None,
            }
        )
        return settings

    def inputs_key(self, model_files: Sequence[Path]) -> dict[str, Any]:
        """Content counts and paths do not, so that a moved or freshly checked-out project builds nothing."""
        precision = replace(self.precision, calib_cache=None)
        key: dict[str, Any] = plain(
            {
                "model": files.digest_all(model_files),
                "precision": [precision, list(precision.layer_precision)],  # the order of its globs matters
                "shapes": self.shapes,
                "check": self.check,
                "options": replace(self.options, plugins=(), timing_cache=None, backend="auto", device=0),
                "data": fingerprint(self.data),
                "plugins": files.digest_all(self.options.plugins),
                "tensorrt": [self.target.backend, self.target.version],
                "gpu": [self.target.gpu, self.target.compute_capabilities],
                "trtkit": __version__,
            }
        )
        return key

    def outputs_key(self) -> dict[str, Any]:
        """The files that a build may itself write, and so can be hashed only after it."""
        cache, saved = self.precision.calib_cache, self.save_onnx
        return {
            "calib_cache": _digest_existing([cache, f"{cache}.trtkit"]) if cache else None,
            "saved_onnx": _digest_existing([saved, f"{saved}.data"]) if saved else None,
        }


def _absolute(path: PathLike | None) -> Path | None:
    return Path(path).resolve() if path else None


def _digest_existing(paths: Sequence[PathLike]) -> str:
    return files.digest_all([path for path in paths if Path(path).is_file()])


def _model_files(request: Request, record: Record) -> list[Path]:
    if request.weights:
        return [request.model, Path(request.weights)]
    if sniff.kind(request.model) == "caffe":
        from trtkit.graph.load import model_files  # slow, but a prototxt does not say which weights are its own

        return model_files(request.model)
    # The record lists the weight files, which saves parsing the model: if that changed, so did its own hash.
    return [request.model, *(request.model.parent / name for name in record.model_files)]


def why_rebuild(request: Request, record: Record) -> str | None:
    sources = _model_files(request, record)
    if not all(path.is_file() for path in sources):
        return _REASONS["model"]
    key = request.inputs_key(sources) | request.outputs_key()
    if key["data"] is None:
        return "nothing shows that a script or an iterable gives the same data"
    if request.save_onnx is None:
        del key["saved_onnx"]
    return ", and ".join(_REASONS[part] for part in key if key[part] != record.key.get(part)) or None
