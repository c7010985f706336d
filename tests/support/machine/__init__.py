"""A machine with a chosen GPU, driver and TensorRT, on which all of trtkit's own code runs.

Only NVIDIA's libraries are replaced. TensorRT-RTX really parses and builds, onnxruntime computes what an engine would,
the host's memory plays the GPU's, and the clock is simulated. Tests take the `machine` fixture:

    def test_a_slow_and_wrong_engine(workdir, machine):
        machine.install("10.3", gpu=H100)

        @machine.on_build
        def alter(engine):
            engine.latency_ms = 2 if "FP16" in engine.flags else 5
            engine.spoil = lambda name, array: array * 2

`BuiltEngine` lists what a test can read and set. Precision flags and native calibration change no number, and there are
no unfused debug tensors and no shapes that depend on the data.
"""

import ctypes
import gc
import sys
import time
from importlib import metadata
from pathlib import Path

from tests.support.machine.cuda import Driver
from trtkit.runtime.cuda.driver import Gpu

RTX_4090 = Gpu("NVIDIA GeForce RTX 4090", "8.9", 24 << 30, 128)
RTX_2080 = Gpu("NVIDIA GeForce RTX 2080", "7.5", 8 << 30, 46)
H100 = Gpu("NVIDIA H100", "9.0", 80 << 30, 132)


class Refusal(Exception):
    """Raised by a hook, it makes TensorRT log this error and fail."""


class StandInMachine:
    """`engines` lists all that the builder was asked for, in order, and `driver` is the current `Driver`."""

    def __init__(self, monkeypatch):
        self.engines, self.build_hooks, self.parse_hooks = [], [], []
        self.driver, self.packages, self._drivers, self._patch = None, {}, [], monkeypatch
        monkeypatch.setenv("TRTKIT_DEVICE_LIBRARY", "cuda-bindings")
        monkeypatch.setattr(time, "perf_counter", lambda: self.driver.now / 1e3)
        self._answer_for_the_driver_library()
        self._answer_for_the_packages()

    def install(self, tensorrt="rtx", *, gpu=RTX_4090, cuda="13.0", tensorrt_cuda=None, bindings=None, lacks=()):
        """`tensorrt` is "rtx", a version such as "8.6", or None. With no `gpu` there is no driver either.

        `cuda` is the driver's. TensorRT's build (12 or 13) and cuda-bindings' version suit it, unless they are given.
        `lacks` takes names away from TensorRT, such as "IDebugListener" or "BuilderFlag.FP16".
        """
        from tests.support.machine.releases import Release

        self.driver = Driver(gpu, cuda, bindings or cuda)
        self._drivers.append(self.driver)
        self.packages = {"cuda-bindings": f"{bindings or cuda}.0"}
        modules = {"cuda.bindings.driver": self.driver, "tensorrt": None, "tensorrt_rtx": None}
        if tensorrt:
            trt = Release(self, tensorrt, tensorrt_cuda or int(float(cuda)), lacks)
            modules[trt.__name__] = trt
            self.packages[f"{trt.__name__.replace('_', '-')}-cu{trt.cuda}-libs"] = trt.__version__
        for name, module in modules.items():
            self._patch.setitem(sys.modules, name, module)
        self._patch.setenv("TRTKIT_BACKEND", "rtx" if tensorrt == "rtx" else "auto")
        return self

    def on_parse(self, hook):
        """`hook(model, strongly_typed)` is called with each ONNX model that a parser is given."""
        self.parse_hooks.append(hook)

    def on_build(self, hook):
        """`hook(engine)` is called inside the builder, before it builds."""
        self.build_hooks.append(hook)

    def engine(self, path):
        """The engine that a file holds."""
        return self.engine_of(Path(path).read_bytes())

    def engine_of(self, plan):
        return next((engine for engine in self.engines if engine.plan == plan), None)

    def close(self):
        """An engine that outlived the test would be released through the real driver."""
        if any(driver.live for driver in self._drivers):
            gc.collect()
        assert not any(driver.live for driver in self._drivers), "GPU memory, streams, events or graphs were not freed"
        # trtkit's caches keep the stand-ins, but need not keep the models.
        self.engines.clear()

    def _answer_for_the_driver_library(self):
        real = ctypes.CDLL

        def load(name, *arguments, **keywords):
            is_driver = name in ("libcuda.so.1", "nvcuda.dll")
            return self.driver.library() if is_driver else real(name, *arguments, **keywords)

        self._patch.setattr(ctypes, "CDLL", load)

    def _answer_for_the_packages(self):
        real = metadata.Distribution.discover

        def discover(**query):
            wanted = (query.get("name") or "").replace("_", "-")
            yield from (_Package(*item) for item in self.packages.items() if wanted in ("", item[0]))
            yield from (each for each in real(**query) if not _is_nvidias(each.name))

        self._patch.setattr(metadata.Distribution, "discover", staticmethod(discover))


def _is_nvidias(package):
    return package.lower().replace("_", "-").startswith(("tensorrt", "cuda-bindings"))


class _Package(metadata.Distribution):
    def __init__(self, name, version):
        self._files = {"METADATA": f"Name: {name}\nVersion: {version}\n"}

    def read_text(self, filename):
        return self._files.get(filename)

    def locate_file(self, path):
        return Path(path)
