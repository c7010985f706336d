"""One tensor as `npy`, `raw` or `text`."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Literal

import ml_dtypes  # noqa: F401  (teaches numpy the names below)
import numpy as np

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.shapes import show

FileFormat = Literal["npy", "raw", "text"]
SUFFIXES: dict[FileFormat, str] = {"npy": ".npy", "raw": ".raw", "text": ".str"}

# TensorRT's names. Any other type goes by numpy's name in capitals.
_TYPE_NAMES = {
    "float32": "FLOAT",
    "float16": "HALF",
    "bfloat16": "BF16",
    "float8_e4m3fn": "FP8",
    "float8_e8m0fnu": "E8M0",
    "float4_e2m1fn": "FP4",
}
_PACKED = ("int4", "uint4", "float4_e2m1fn")


def type_name(dtype: np.dtype[Any]) -> str:
    return _TYPE_NAMES.get(dtype.name, dtype.name.upper())


def type_named(name: str) -> np.dtype[Any]:
    return np.dtype(next((ours for ours, theirs in _TYPE_NAMES.items() if theirs == name), name.lower()))


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return bool(re.match("bool|u?int|b?float", dtype.name))


def widen(array: Array) -> Array:
    """Return the same values in a type that a `.npy` file can name."""
    if re.fullmatch("bool|u?int(8|16|32|64)|float(16|32|64)", array.dtype.name):
        return array
    return array.astype(np.float32 if "float" in array.dtype.name else np.int8)


def from_bytes(data: Array, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """Decode raw values. 4-bit types come two to a byte, the low nibble first, and numpy gives each a byte."""
    if dtype.name in _PACKED:
        data = np.stack([data & 0xF, data >> 4], axis=-1).reshape(-1)[: math.prod(shape)]
    return data.view(dtype).reshape(shape)


def to_bytes(array: Array) -> Array:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if array.dtype.name not in _PACKED:
        return data
    nibbles = np.pad(data & 0xF, (0, data.size % 2))
    return np.asarray(nibbles[0::2] | nibbles[1::2] << 4)


def write_text(file: IO[bytes], array: Array) -> None:
    """Write a line for each row of the last axis, with enough digits to read every value back exactly."""
    file.write(f"# {show(array.shape)}\n".encode())
    if array.size:
        digits = "%d" if array.dtype.kind != "f" else "%.17g" if array.itemsize == 8 else "%.9g"
        np.savetxt(file, array.reshape(-1, array.shape[-1] if array.ndim else 1), digits)


def read_tensor(path: Path, kind: FileFormat, type_: str = "", shape: Sequence[int] = ()) -> Array:
    """Return a file's widened values. `raw` and `text` need the type and the shape."""
    try:
        if kind == "npy":
            with path.open("rb") as file:
                array: Array = np.lib.format.read_array(file, allow_pickle=False)
        elif kind == "raw":
            array = from_bytes(np.frombuffer(files.read_bytes(path), np.uint8), type_named(type_), shape)
        else:
            # trtexec puts brackets around the rows.
            words = re.sub(r"#.*|[\[\]]", " ", files.read_text(path)).split()
            dtype = widen(np.empty(0, type_named(type_))).dtype
            array = np.array(words, np.uint8 if dtype.kind == "b" else dtype).astype(dtype).reshape(shape)
        if not is_numeric(array.dtype):
            raise ValueError(f"it holds {array.dtype}, not numbers")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Dump the tensors again.") from error
    except (TypeError, OverflowError, *files.DAMAGED_ARRAY) as error:
        raise InputError(f"{path} is damaged: {str(error).rstrip('.')}. Dump the tensors again.") from error
    return widen(array)
