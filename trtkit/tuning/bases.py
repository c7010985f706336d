"""The formats that a search starts from, each as the spec that `build` would get for it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from trtkit.core.errors import UnsupportedError
from trtkit.pipeline.preflight.requirements import choose_tensorrt
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import QUANTIZED, Precision

FP32 = "fp32"
_CALIBRATION = ("method", "percentile", "calib_cache", "tensor_ranges")


def bases_of(spec: BuildSpec) -> list[str]:
    """Return half precision, the format that is asked for, INT8, and FP8 where this machine has it."""
    bases = [_float_format(spec.precision), _asked(spec.precision), "int8"]
    with suppress(UnsupportedError):
        choose_tensorrt(spec_of(spec, "fp8"))
        bases.append("fp8")
    return list(dict.fromkeys(bases))


def _float_format(precision: Precision) -> str:
    return precision.half or (FP32 if precision.fp16 is False else "fp16")


def _asked(precision: Precision) -> str:
    return next((name for name in QUANTIZED if getattr(precision, name)), "int8")


def spec_of(spec: BuildSpec, base: str) -> BuildSpec:
    """Return a base's spec, with the options that apply to it. Those for calibration go to the format asked for."""
    given, half = spec.precision, _float_format(spec.precision)
    settings: dict[str, Any] = {name: name == base for name in QUANTIZED}
    settings |= {} if half == FP32 else {half: base != FP32}
    dropped = [] if base == _asked(given) else [*_CALIBRATION]
    if base not in QUANTIZED:
        dropped += ["calibrate_on", "keep_float"]
        globs = given.layer_precision.items()
        settings["layer_precision"] = {glob: kind for glob, kind in globs if kind in (base, FP32)}
    settings |= {name: getattr(Precision(), name) for name in dropped}
    return replace(spec, precision=replace(given, **settings))
