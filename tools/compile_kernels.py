"""Compile every .cu file of the package to the .ptx beside it: python tools/compile_kernels.py

It needs `pip install nvidia-cuda-nvrtc-cu11`. A driver cannot read PTX from a later CUDA than its own, so the PTX
comes from the oldest CUDA that TensorRT 8.6 supports. NVRTC has no headers: the kernels must include none.
"""

import ctypes
import importlib.util
import re
from pathlib import Path

(folder,) = importlib.util.find_spec("nvidia.cuda_nvrtc").submodule_search_locations
ctypes.CDLL(str(next(Path(folder).glob("lib/libnvrtc-builtins.so.11*"))))
nvrtc = ctypes.CDLL(str(next(Path(folder).glob("lib/libnvrtc.so.11*"))))


def fetch(program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


for source in sorted((Path(__file__).parents[1] / "trtkit").rglob("*.cu")):
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_60")):
        raise SystemExit(fetch(program, "ProgramLog"))
    source.with_suffix(".ptx").write_text(re.sub(r"(?m)^\s+|(?<=[ ,])[ \t]+(?=\S)|(?<=,) ", "", fetch(program, "PTX")))
    print(source.with_suffix(".ptx"))
