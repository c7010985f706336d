"""For each of TensorRT's types, some bytes and the values that they stand for, worked out from the formats."""

import ctypes

import numpy as np


def _plain(dtype, values):
    return np.array(values, dtype).tobytes(), np.array(values, dtype)


CASES = {
    "FLOAT": _plain("float32", [1.5, -2.25, 1e-30]),
    "HALF": _plain("float16", [1.5, -65504, 0]),
    "INT8": _plain("int8", [-128, 0, 127]),
    "UINT8": _plain("uint8", [0, 128, 255]),
    "INT32": _plain("int32", [-(2**31), 0, 2**31 - 1]),
    "INT64": _plain("int64", [-(2**63), 0, 2**63 - 1]),
    "BOOL": _plain("bool", [True, False, True]),
    "BF16": (bytes.fromhex("c03f 20c0 007f"), np.float32([1.5, -2.5, 2.0**127])),
    "FP8": (bytes.fromhex("3c fe 01"), np.float32([1.5, -448, 2.0**-9])),
    "E8M0": (bytes.fromhex("7f 80 7d"), np.float32([1, 2, 0.25])),
    # Three values, so the last high nibble is padding.
    "INT4": (bytes.fromhex("78 af"), np.int8([-8, 7, -1])),
    "FP4": (bytes.fromhex("f1 a3"), np.float32([0.5, -6, 1.5])),
}


def call(trt, listener, name, data, kind="FLOAT", shape=None):
    """As TensorRT calls a listener with a tensor on the host."""
    memory = ctypes.create_string_buffer(bytes(data))
    dims = trt.Dims(np.shape(data) if shape is None else shape)
    listener.process_debug_tensor(
        ctypes.addressof(memory), trt.TensorLocation.HOST, getattr(trt.DataType, kind), dims, name, 0
    )
