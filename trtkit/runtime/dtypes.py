"""TensorRT's data types and shapes as numpy's. `trt.nptype` fails for BF16, FP8 and the 4-bit types."""

from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the names below)
import numpy as np

from trtkit.core.errors import UnsupportedError
from trtkit.core.shapes import TensorSpec

_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "E8M0": "float8_e8m0fnu",
    "FP4": "float4_e2m1fn",
    "INT4": "int4",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
PACKED = ("int4", "float4_e2m1fn")


def numpy_type(data_type: Any) -> np.dtype[Any]:
    """Return numpy's type for TensorRT's. numpy gives a 4-bit element a byte, where TensorRT packs two into one."""
    if data_type.name not in _NAMES:
        raise UnsupportedError(f"trtkit does not know TensorRT's type {data_type.name}. Upgrade trtkit.")
    return np.dtype(_NAMES[data_type.name])


def known_dims(dims: Any) -> tuple[int, ...]:
    """Return TensorRT's `Dims` as a tuple. An unknown rank, a negative length, counts as one dynamic dimension."""
    try:
        return tuple(dims)
    except ValueError:
        return (-1,)


def spec_of(tensor: Any) -> TensorSpec:
    """Return the name, type and shape of a tensor in a network."""
    return TensorSpec(tensor.name, numpy_type(tensor.dtype).name, known_dims(tensor.shape))
