"""What the user asks of a build, as frozen values. Each field is the command-line option of the same name."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.serialization import plain
from trtkit.core.shapes import ShapeRange, parse_frames
from trtkit.core.values import Values, tidy_values

Method = Literal["auto", "entropy", "percentile", "mse", "max"]
Half = Literal["fp16", "bf16"]
Kind = Literal["int8", "fp8", "int4", "fp16", "bf16", "fp32"]
QUANTIZED = ("int8", "fp8", "int4")
REDUCED = (*QUANTIZED, "fp16", "bf16")
BackendName = Literal["auto", "tensorrt", "rtx"]
# Far beyond any GPU, so that only a slip of the keyboard is refused.
MAX_WORKSPACE, MAX_AUX_STREAMS = 2**50, 64
GATED_SHARE = 0.5  # who gives a gate wants the build to fail, and not to pass with little of the precision left
MAX_DETECTIONS = 3840  # the largest K of TensorRT's TopK

# A list is named in the plural, and a switch that is on by default is set by its opposite.
_FLAGS = {
    "target_gpus": "--target-gpu",
    "extra_outputs": "--extra-output",
    "debug_tensors": "--debug-tensor",
    "preset": "--preprocess",
    "gate": "--no-gate",
    "tf32": "--no-tf32",
    "layer_detail": "--no-layer-detail",
    "optimize": "--no-optimize",
    "measure_latency": "--no-measure-latency",
    "cuda_graph": "--no-cuda-graph",
}


def flag(name: str) -> str:
    """Return the command-line option that changes a field."""
    return _FLAGS.get(name) or "--" + name.replace("_", "-")


class _Options:
    """Remembers which fields its maker named, so that a default that was asked for differs from one that was not."""

    _named: frozenset[str] = frozenset()

    def __new__(cls, *_: object, **named: object) -> Any:
        self = super().__new__(cls)
        # `replace` and a record pass every field, which says nothing of what the user asked for.
        if len(named) < len(fields(cls)):  # type: ignore[arg-type]  # each subclass is a dataclass
            object.__setattr__(self, "_named", frozenset(named))
        return self


def changed(options: Any) -> dict[str, Any]:
    """Return the fields that do not have their defaults."""
    default = type(options)()
    values = {item.name: getattr(options, item.name) for item in fields(options)}
    return {name: value for name, value in values.items() if value != getattr(default, name)}


def given(options: _Options) -> dict[str, Any]:
    """Return the fields that the user gave, also at their defaults: for where something stored would decide them."""
    named = {name: getattr(options, name) for name in sorted(options._named)}
    return changed(options) | {name: value for name, value in named.items() if value not in (None, (), {})}


def without_defaults(kind: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored options less those at their defaults, so that a new option leaves every stored key as it was."""
    defaults = plain(kind())
    return {name: value for name, value in stored.items() if name not in defaults or value != defaults[name]}


def is_python(plugin: PathLike) -> bool:
    """Return whether a plugin is a Python file, and not a library."""
    return Path(plugin).suffix.lower() == ".py"


def tidy_fields(options: Any) -> None:
    """Check the fields that have fixed choices, and freeze the lists. A lone string counts as a list of one."""
    for item in fields(options):
        value = getattr(options, item.name)
        kind = get_args(item.type)[0] if NoneType in get_args(item.type) and value is not None else item.type
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise InputError(f"{flag(item.name)} must be one of {', '.join(get_args(kind))}, not {value!r}.")
        if get_origin(item.type) is Sequence:
            lone = isinstance(value, str | os.PathLike)
            object.__setattr__(options, item.name, (value,) if lone else tuple(value))


def _within(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{flag(name)} must be {bounds}, not {value:g}.")


@dataclass(frozen=True, kw_only=True)
class Precision(_Options):
    """Which number formats the engine computes in, and how the quantized ones are calibrated.

    Beside `int8`, `fp8` or `int4`, `build` takes `fp16` to be true unless it is False or there is `bf16`.
    """

    int8: bool = False
    fp16: bool | None = None
    bf16: bool = False
    method: Method = "auto"
    percentile: float = 99.99
    calibrator: Literal["explicit", "native"] = "explicit"
    calibrate_on: Literal["auto", "cpu", "gpu"] = "auto"
    calib_cache: PathLike | None = None
    keep_float: Sequence[str] = ()
    keep_fp32: Sequence[str] = ()
    layer_precision: Mapping[str, Kind] = field(default_factory=dict)
    tensor_ranges: Mapping[str, float] = field(default_factory=dict)
    input_type: Literal["model", "uint8"] = "model"
    io_type: Literal["model", "fp16"] = "model"

    fp8: bool = False
    int4: bool = False
    sparsity: bool = False

    def __post_init__(self) -> None:
        tidy_fields(self)
        _within("percentile", self.percentile, 50, 100)
        for glob, kind in self.layer_precision.items():
            if kind not in get_args(Kind):
                raise InputError(f"--layer-precision '{glob}' must be {', '.join(REDUCED)} or fp32, not {kind!r}.")
        if {"fp16", "bf16"} <= self._kinds():
            raise InputError("FP16 and BF16 cannot be mixed. Choose one of --fp16 and --bf16.")
        if len(flags := [flag(kind) for kind in QUANTIZED if getattr(self, kind)]) > 1:
            raise InputError(
                f"Choose one of {' and '.join(flags)}. --layer-precision gives some layers another format."
            )
        if self.calibrator == "native" and {*self.quantized} - {"int8"}:
            raise InputError("TensorRT's own calibrator knows only INT8. Leave out --calibrator native.")
        for name, limit in self.tensor_ranges.items():
            if not 0 < limit < math.inf:
                raise InputError(f"The range of '{name}' must be a positive number, not {limit}.")
        for name in ("method", "calibrator", "calibrate_on", "calib_cache", "keep_float", "tensor_ranges"):
            if not self.quantized and getattr(self, name) not in ("auto", "explicit", None, (), {}):
                raise InputError(f"{flag(name)} only applies to INT8, FP8 and INT4. Add --int8, --fp8 or --int4.")
        if self.percentile != Precision.percentile and self.method != "percentile":
            raise InputError("--percentile only applies to --method percentile. Add that.")

    def _kinds(self) -> set[str]:
        return {kind for kind in REDUCED if getattr(self, kind)} | {*self.layer_precision.values()}

    def with_default_fp16(self, fp16: bool = True) -> "Precision":
        """Return the precision with this choice for what it does not quantize, unless the user has made one."""
        if self.fp16 is not None or self.half == "bf16" or not any(getattr(self, kind) for kind in QUANTIZED):
            return self
        chosen = copy.copy(self)  # `replace` would forget what the user named
        object.__setattr__(chosen, "fp16", fp16)
        return chosen

    @property
    def quantized(self) -> tuple[str, ...]:
        """Return the quantized formats that a flag or a glob asks for."""
        return tuple(kind for kind in QUANTIZED if kind in self._kinds())

    @property
    def any_int8(self) -> bool:
        return "int8" in self._kinds()

    @property
    def half(self) -> Half | None:
        return "fp16" if "fp16" in self._kinds() else "bf16" if "bf16" in self._kinds() else None

    @property
    def label(self) -> str:
        """Return the formats that are asked for, as `FP32`, `INT8+FP16` and so on."""
        return "+".join(kind for kind in REDUCED if kind in self._kinds()).upper() or "FP32"


@dataclass(frozen=True, kw_only=True)
class Check(_Options):
    """How a reduced-precision model is compared with its original, and the gates that it must meet.

    With none of the three gates, the tasks' default holds, unless `gate` is False. With no `check_samples`, 32 to 192
    samples judge, or 1,000 under `max_drop` or with validation data.
    """

    max_error: float | None = None
    min_agreement: float | None = None
    min_int8_share: float | None = None
    check_samples: int | None = None
    check_on: Literal["auto", "simulation", "engine"] = "auto"
    mask: str | None = None
    max_drop: float | None = None
    gate: bool = True

    def __post_init__(self) -> None:
        tidy_fields(self)
        _within("max_error", self.max_error, 0)
        _within("max_drop", self.max_drop, 0)
        _within("min_agreement", self.min_agreement, 0, 1)
        _within("min_int8_share", self.min_int8_share, 0, 1)
        _within("check_samples", self.check_samples, 1)

    @property
    def gated(self) -> bool:
        """Return whether the user has given a gate."""
        return any(gate is not None for gate in (self.max_error, self.min_agreement, self.max_drop))

    @property
    def least_share(self) -> float:
        """Return the part of the work that accuracy control must leave quantized."""
        return GATED_SHARE * self.gated if self.min_int8_share is None else self.min_int8_share

    @property
    def by_default(self) -> bool:
        """Return whether the default gate holds."""
        return self.gate and not self.gated


@dataclass(frozen=True, kw_only=True)
class BuilderOptions(_Options):
    """Which TensorRT builds the engine, for which GPUs, and with what settings. `workspace` is in bytes.

    `freeze` turns inputs into constants. Each value is a number, numbers, or the path of a `.npy` file.
    `frame` is a height and a width, or the text that `--frame` takes.
    """

    backend: BackendName = "auto"
    device: int = 0
    workspace: int | None = None
    optimization_level: int | None = None
    tf32: bool = True
    timing_cache: PathLike | None = None
    version_compatible: bool = False
    hardware_compatibility: Literal["none", "ampere-plus", "same-compute-capability"] = "none"
    target_gpus: Sequence[str] = ()
    dla_core: int | None = None
    gpu_fallback: bool = False
    plugins: Sequence[PathLike] = ()
    extra_outputs: Sequence[str] = ()
    debug_tensors: Sequence[str] = ()
    debug_unfused: bool = False
    layer_detail: bool = True
    optimize: bool = True
    measure_latency: bool = True
    freeze: Values = field(default_factory=dict, hash=False)
    max_aux_streams: int | None = None
    frame: str | Sequence[int] | None = None
    frame_order: Literal["rgb", "bgr"] | None = None
    decode: bool = False
    confidence: float | None = None
    overlap: float | None = None
    max_detections: int | None = None

    def __post_init__(self) -> None:
        tidy_fields(self)
        object.__setattr__(self, "freeze", tidy_values(self.freeze, "--freeze"))
        _within("device", self.device, 0)
        _within("workspace", self.workspace, 0, MAX_WORKSPACE)
        _within("optimization_level", self.optimization_level, 0, 5)
        _within("max_aux_streams", self.max_aux_streams, -1, MAX_AUX_STREAMS)
        _within("dla_core", self.dla_core, 0)
        if self.gpu_fallback and self.dla_core is None:
            raise InputError("--gpu-fallback only applies to DLA. Add --dla-core.")
        if self.frame is not None:
            sizes = parse_frames(
                "x".join(map(str, self.frame)) if isinstance(self.frame, tuple | list) else str(self.frame)
            )
            object.__setattr__(self, "frame", str(ShapeRange(*sizes)))
        _within("confidence", self.confidence, 0, 1)
        _within("overlap", self.overlap, 0, 1)
        _within("max_detections", self.max_detections, 1, MAX_DETECTIONS)
        for name in ("confidence", "overlap", "max_detections"):
            if getattr(self, name) is not None and not self.decode:
                raise InputError(f"{flag(name)} only applies to --decode. Add that.")
