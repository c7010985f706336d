"""DLPack's capsules, as `dlpack.h` of github.com/dmlc/dlpack lays them out."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from trtkit.core.shapes import Dims

CUDA, CUDA_MANAGED = 2, 13
ON_HOST = (1, 3)  # ordinary and pinned memory

# DLDataTypeCode and bits.
TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e8m0fnu": (14, 8),
}
NAMES = {code: name for name, code in TYPES.items()}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# A prototype of our own, since those of ctypes.pythonapi are shared with every other library.
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: object) -> DLTensor:
    """Return the tensor in a capsule. It is valid while the capsule lives, which releases it when it goes."""
    return DLTensor.from_address(_pointer_in(capsule, b"dltensor"))


def capsule_of(pointer: int, shape: Dims, dtype: np.dtype[Any], device: int, owner: object) -> Any:
    """Return a capsule of contiguous memory on a GPU, which keeps its `owner` alive until the consumer is done.

    numpy makes it, from an array that is never read, so that the deleter is numpy's and not a callback into Python.
    """
    interface = {"version": 3, "data": (pointer, False), "shape": shape, "typestr": f"<u{dtype.itemsize}"}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    described = tensor_in(capsule)
    described.device_type, described.device_id = CUDA, device
    described.code, described.bits = TYPES[dtype.name]
    return capsule
