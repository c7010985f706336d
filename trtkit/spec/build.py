"""All that the user asks of one build, as one frozen value. It imports nothing slow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.model_info import ModelInfo
from trtkit.core.record import Record, companion_path, record_path
from trtkit.core.serialization import plain, restore
from trtkit.core.shapes import Shapes, as_texts
from trtkit.core.values import with_absolute_paths
from trtkit.spec.data import Data, FoundImages, ImageFolder, Preprocess, RandomData, Source, kind_of, located
from trtkit.spec.models import default_engine
from trtkit.spec.options import GATED_SHARE, BuilderOptions, Check, Precision, is_python, without_defaults
from trtkit.spec.tasks import TaskOptions, require_task_options, task_settings
from trtkit.spec.transforms import LostTransform, TransformFile, describe_transform

Options = TypeVar("Options")

_SOURCES: dict[str, type] = {kind.__name__: kind for kind in get_args(Source)}
# Of a record's `settings`. Version 1, which names none, has a `check_samples` of 32 where none was given.
# Before 3, pictures have `bgr` off and `scale` on where those were not given, `min_int8_share` is likewise 0.5,
# and there is no default gate.
_SETTINGS_VERSION = 3

FEW_SAMPLES = 32  # enough for an output's error, which is a sum over many values in each sample
MANY_SAMPLES = 1000  # for a task's metric: one point of top-1 takes 300 samples at the very least


@dataclass(frozen=True)
class BuildSpec:
    """One build, as the command line, trtkit.toml or a Python function asks for it and the engine's record stores it.

    `model` may be a folder or a hub name until it is `resolved`. `output` is the engine, or for `quantize` the model.
    `validation` is data that only checks. A `plan` that `tune` saved decides the precision.
    """

    model: Path
    output: PathLike | None = None
    precision: Precision = Precision()
    data: Data = None
    shapes: Shapes = ()
    check: Check = Check()
    options: BuilderOptions = BuilderOptions()
    weights: PathLike | None = None
    save_onnx: PathLike | None = None
    force: bool = False
    task: TaskOptions = field(default_factory=TaskOptions)
    validation: Data = None
    plan: PathLike | None = None
    info: ModelInfo | None = None  # None until the model's files have been read

    def __post_init__(self) -> None:
        object.__setattr__(self, "shapes", tuple(as_texts(self.shapes)))
        require_task_options(self.task)
        if isinstance(self.validation, RandomData):
            raise InputError("Random data cannot be the validation data. Give pictures, arrays or texts.")
        if self.options.frame_order and not (self.front_option or self.plan):
            raise InputError("--frame-order only applies to --frame and --input-type uint8. Add one of those.")
        if self.precision.calibrator == "native" and (self.options.frame or self.options.decode):
            raise InputError(
                "TensorRT's own calibrator would quantize --frame and --decode too. Leave out --calibrator."
            )

    @property
    def front_option(self) -> str | None:
        """Return the option that builds the preprocessing into the engine, if one does."""
        return (
            "--frame" if self.options.frame else "--input-type uint8" if self.precision.input_type == "uint8" else None
        )

    @property
    def destination(self) -> Path:
        return default_engine(self.model) if self.output is None else Path(self.output)

    @property
    def has_real_data(self) -> bool:
        return not (self.data is None or isinstance(self.data, RandomData))

    @property
    def labelled_data(self) -> Data:
        """Return the data that the labels are for."""
        return self.data if self.validation is None else self.validation

    @property
    def judged_by_code(self) -> bool:
        """Return whether the check runs the user's Python, which may depend on any module, file or variable."""
        return self.task.metric is not None or (self.check.gated and any(map(is_python, self.options.plugins)))

    @property
    def check_samples(self) -> int:
        """Return the most samples that a check takes."""
        wants_many = self.check.max_drop is not None or self.validation is not None
        return self.check.check_samples or (MANY_SAMPLES if wants_many else FEW_SAMPLES)

    @property
    def check_key(self) -> dict[str, Any]:
        """Return the check's options that make a difference, as JSON values."""
        unset = replace(self, check=replace(self.check, check_samples=None))
        same = self.check_samples == unset.check_samples == FEW_SAMPLES
        check = unset.check if same else self.check
        if check.least_share == replace(check, min_int8_share=None).least_share:
            check = replace(check, min_int8_share=None)
        return without_defaults(Check, plain(replace(check, gate=check.gate or check.gated)))

    @property
    def cache_files(self) -> list[Path]:
        """Return the calibration cache and its companion."""
        cache = self.precision.calib_cache
        return [Path(cache), companion_path(cache)] if cache else []

    @property
    def written(self) -> list[PathLike | None]:
        """Return the files that the build writes, beside its calibration cache."""
        return [self.destination, record_path(self.destination), self.save_onnx, self.options.timing_cache]

    def settings(self) -> dict[str, Any]:
        """Return the serialized form, with absolute paths, so that the build can be repeated in any folder."""
        options = replace(self.options, freeze=with_absolute_paths(self.options.freeze))
        plugins = [Path(path).resolve() for path in options.plugins]
        cache = _absolute(self.precision.calib_cache)
        settings: dict[str, Any] = plain(
            {
                "version": _SETTINGS_VERSION,
                "precision": replace(self.precision, calib_cache=cache, fp16=bool(self.precision.fp16)),
                "options": replace(options, plugins=plugins, timing_cache=_absolute(options.timing_cache)),
                "check": self.check,
                "shapes": self.shapes,
                "weights": _absolute(self.weights),
                "data": _store_data(self.data),
                "task": task_settings(self.task),
                "validation": _store_data(self.validation),
                "plan": _absolute(self.plan),
            }
        )
        return settings

    @classmethod
    def recorded(cls, record: Record, strict: bool = True) -> "BuildSpec | None":
        """Return the spec that an engine was built from, or None if its record lacks that.

        New options get their defaults. Unless `strict`, those that only a later trtkit has are passed over.
        """
        stored = record.settings

        def options(kind: type[Options], values: Mapping[str, Any]) -> Options:
            return kind(**{name: value for name, value in values.items() if strict or name in plain(kind())})

        try:
            check, precision = options(Check, stored["check"]), options(Precision, stored["precision"])
            if "version" not in stored and check.check_samples == FEW_SAMPLES:
                check = replace(check, check_samples=None)
            if stored.get("version", 1) < 3:
                share = None if check.min_int8_share == GATED_SHARE else check.min_int8_share
                check = replace(check, min_int8_share=share, gate=check.gated or precision.label == "FP32")
            return cls(
                Path(record.model),
                precision=precision if precision.fp16 or precision.quantized else replace(precision, fp16=None),
                data=_restore_data(stored.get("data"), stored.get("version", 1)),
                shapes=stored["shapes"],
                check=check,
                options=options(BuilderOptions, stored["options"]),
                weights=stored.get("weights"),
                task=replace(options(TaskOptions, stored.get("task", {})), _info=record.info or ModelInfo()),
                validation=_restore_data(stored.get("validation"), stored.get("version", 1)),
                plan=stored.get("plan"),
                info=record.info or ModelInfo(),
            )
        except (InputError, KeyError, TypeError, ValueError, AttributeError):
            return None


def built_with(record: Record | None) -> BuildSpec:
    """Return an engine's settings, to read. Where no record tells, they are the defaults."""
    return (record and BuildSpec.recorded(record, strict=False)) or BuildSpec(Path(record.model if record else ""))


def _absolute(path: PathLike | None) -> Path | None:
    return Path(path).resolve() if path else None


def _store_data(data: Data) -> dict[str, Any] | None:
    if not isinstance(data, Source):
        return None
    data = located(data)
    if isinstance(data, ImageFolder) and not isinstance(data.preprocess, Preprocess):
        # Under a key of its own, so that no reader takes it for the default preprocessing.
        fields = {name: value for name, value in vars(data).items() if name != "preprocess"}
        return {"kind": "ImageFolder", **plain(fields), "transform": describe_transform(data.preprocess)}
    return {"kind": kind_of(data), **plain(data)}


def _restore_data(stored: Mapping[str, Any] | None, version: int) -> Data:
    if stored is None:
        return None
    fields = {name: value for name, value in stored.items() if name != "kind"}
    if "preprocess" in fields:
        unset = (("bgr", False), ("scale", True)) if version < 3 else ()
        fields["preprocess"] = restore(Preprocess, dict(i for i in fields["preprocess"].items() if i not in unset))
    if "others" in fields:
        fields["others"] = tuple(restore(Preprocess, each) for each in fields["others"])
        return FoundImages(**fields)
    if "transform" in fields:
        text = fields.pop("transform")
        fields["preprocess"] = TransformFile.parse(text) or LostTransform(text)
    data: Data = _SOURCES[stored["kind"]](**fields)
    return data
