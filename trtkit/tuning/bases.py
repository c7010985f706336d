"""The formats that a search starts from, each as the spec that `build` would get for it."""

from dataclasses import replace

from trtkit.core.errors import UnsupportedError
from trtkit.core.options import Precision
from trtkit.pipeline.requirements import choose_tensorrt
from trtkit.pipeline.spec import BuildSpec
from trtkit.quantization.formats import FORMATS, FP16, INT8

FP32 = "fp32"
_QUANTIZED = [name for name, each in FORMATS.items() if each.granularity and hasattr(Precision, name)]
_CALIBRATION = ("method", "percentile", "calibrate_on", "calib_cache", "keep_float", "tensor_ranges")


def bases_of(spec: BuildSpec) -> list[str]:
    """Half precision, the quantized formats that are asked for, and the 8-bit ones that this machine has."""
    asked = [name for name in _QUANTIZED if name == INT8.name or getattr(spec.precision, name)]
    usual = [name for name in _QUANTIZED if FORMATS[name].dtype.bitwidth == 8 and name not in asked]
    return [spec.precision.half or FP16.name, *asked, *(name for name in usual if _is_possible(spec, name))]


def _is_possible(spec: BuildSpec, base: str) -> bool:
    try:
        choose_tensorrt(spec_of(spec, base))
    except UnsupportedError:
        return False
    return True


def spec_of(spec: BuildSpec, base: str) -> BuildSpec:
    """The user's other options hold as far as they apply. Those for calibration are INT8's."""
    given, half = spec.precision, spec.precision.half or FP16.name
    allowed = {base, FP32} if base == FP32 else {base, half, FP32}
    settings = {name: name in allowed for name in (*_QUANTIZED, half)}
    dropped = [name for name in _CALIBRATION if base != INT8.name and not (name == "keep_float" and base in _QUANTIZED)]
    precision = replace(
        given,
        **settings,  # type: ignore[arg-type]
        **{name: getattr(Precision(), name) for name in dropped},
        layer_precision={glob: kind for glob, kind in given.layer_precision.items() if kind in allowed},
    )
    return replace(spec, precision=precision)
