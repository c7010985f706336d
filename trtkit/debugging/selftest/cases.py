"""The cases of the self-test. Each goes the way that a user's command does."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtkit.builder import BuildResult, build, quantize
from trtkit.core.arrays import Array
from trtkit.core.errors import TrtkitError
from trtkit.debugging.selftest import models
from trtkit.debugging.selftest.results import CaseResult, Outcome, describe_error
from trtkit.execution.engine_runner import DebugRunner
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.load import load_model
from trtkit.pipeline import compile
from trtkit.plugins import max_pool
from trtkit.profiling.run import profile
from trtkit.runtime.backend import load_backend
from trtkit.runtime.target import for_this_gpu, why_no_engines
from trtkit.runtime.timing.loop import Timing
from trtkit.spec.data import DataFiles
from trtkit.spec.options import BuilderOptions, Check, Precision

Found = tuple[Outcome, str]

BATCH = 4
FP16, INT8 = Precision(fp16=True), Precision(int8=True, fp16=True, method="max", calibrate_on="cpu")
NATIVE = Precision(int8=True, calibrator="native", method="max")
# Several times the errors that rounding alone gives these models. A wrong kernel gives about 1.
FP16_ERROR, BF16_ERROR, INT8_ERROR = 0.01, 0.05, 0.2


class SelfTest:
    """Runs the cases on one TensorRT, and keeps their files in a folder."""

    def __init__(self, options: BuilderOptions, folder: Path) -> None:
        self.backend, self.folder = load_backend(options.backend), folder
        self.runs = why_no_engines(options) is None
        options = replace(options, optimization_level=0, measure_latency=False)
        self.options = for_this_gpu(options) if self.runs else options

    def run(self, name: str) -> CaseResult:
        """Run one case. A failure is part of the result, and so is a warning, as of a second try at building."""
        warnings, start = BufferingHandler(1000), time.monotonic()
        warnings.setLevel(logging.WARNING)
        compile.log.addHandler(warnings)
        try:
            outcome, detail = self._obstacle(name) or CASES[name](self)
        except Exception as error:  # on a TensorRT that trtkit has never met, anything may be raised
            outcome, detail = "failed", describe_error(error)
        finally:
            compile.log.removeHandler(warnings)
        detail = " ".join([detail, *(record.getMessage() for record in warnings.buffer)])
        return CaseResult(name, outcome, detail, round(time.monotonic() - start, 1))

    def _obstacle(self, name: str) -> Found | None:
        if name in _CAPABILITIES and not getattr(self.backend.can, _CAPABILITIES[name]):
            return "absent", f"{self.backend} does not have it."
        return ("not tried", "It needs a GPU that runs engines.") if name in _ONLY_ON_A_GPU and not self.runs else None

    def check_engine(
        self, name: str, model: onnx.ModelProto, precision: Precision, limit: float, **options: Any
    ) -> Found:
        """Build a model, with these changes to the builder's options, and hold the engine's error to `limit`."""
        record = self._build(name, model, precision, replace(self.options, **options)).record
        if not self.runs or record.accuracy is None:
            return "builds", f"Built in {record.precision}, and not run."
        return _judged(record.accuracy.error, limit, f"In {record.precision}, the engine's error is")

    def int8(self, name: str, model: onnx.ModelProto) -> Found:
        return self.check_engine(name, model, INT8, INT8_ERROR, optimization_level=None)  # the kernels of production

    def misread_operators(self) -> Found:
        model = models.misread_operators(newest=self.backend.can.strong_typing)
        return self.check_engine("operators", model, Precision(), FP16_ERROR)

    def gpu_calibration(self) -> Found:
        source, scales = self._save("calibrated", models.network()), []
        for where in ("cpu", "gpu"):
            precision, written = replace(INT8, fp16=False, calibrate_on=where), self.folder / f"{where}.onnx"
            data = [models.samples(models.PICTURE)]
            quantize(source, written, precision=precision, data=data, check=Check(gate=False), options=self.options)
            weights = onnx.load(written).graph.initializer
            scales.append([onnx.numpy_helper.to_array(w) for w in weights if w.name.endswith("/scale") and not w.dims])
        return _within(np.array(scales[1]), np.array(scales[0]), FP16_ERROR, "The ranges differ from the CPU's by")

    def profiler(self) -> Found:
        engine, options = self._build("fp16", models.network(), FP16).engine, self.options
        timing, where = Timing(iterations=20, warmup=20), BuilderOptions(backend=options.backend, device=options.device)
        result = profile(engine, timing=timing, options=where)
        if not any(layer.nodes and layer.total_ms for layer in result.layers):
            raise TrtkitError(f"None of the {len(result.layers)} timed layers is traced to the model's nodes.")
        graph = "with" if result.setup and result.setup.cuda_graph else "without"
        return "works", f"Timed {len(result.layers)} layers, {graph} a CUDA graph."

    def debug_listener(self) -> Found:
        options = replace(self.options, debug_tensors=["inner"])
        built = self._build("debug", models.network(), Precision(), options)
        if "inner" not in built.record.debug_tensors:
            raise TrtkitError("The tensor was not marked.")
        if not self.runs:
            return "builds", "Not run."
        feed = {"x": models.samples(models.PICTURE)[:BATCH]}
        with DebugRunner(built.engine, "inner".__eq__, options) as runner:
            dumped = runner.run(feed)
        if not dumped:
            raise TrtkitError("The marked tensor did not arrive.")
        expected = OnnxRunner(load_model(built.record.model), ["inner"]).run(feed)["inner"]
        way = "heard by the listener" if runner.heard else "dumped as an output, for want of a listener,"
        return _within(dumped["inner"], expected, FP16_ERROR, f"The tensor {way} is off by")

    def python_plugin(self) -> Found:
        model = models.network("trt.plugins.MaxPoolPlugin")
        return self.check_engine("plugin", model, FP16, FP16_ERROR, plugins=[max_pool.__file__])

    def _save(self, name: str, model: onnx.ModelProto) -> Path:
        onnx.save(model, path := self.folder / f"{name}.onnx")
        return path

    def _build(
        self, name: str, model: onnx.ModelProto, precision: Precision, options: BuilderOptions | None = None
    ) -> BuildResult:
        sample = tuple(size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim[1:])
        np.save(data := self.folder / f"{name}.npy", models.samples(sample))  # from a file, the engine can be reused
        return build(
            self._save(name, model),
            precision=precision,
            data=DataFiles(data),
            shapes={"x": (BATCH, *sample)},
            check=Check(check_on="engine" if self.runs else "simulation", check_samples=2 * BATCH, gate=False),
            options=options or self.options,
        )


def _within(got: Array, expected: Array, limit: float, words: str) -> Found:
    return _judged(float(np.linalg.norm(got - expected) / np.linalg.norm(expected)), limit, words)


def _judged(error: float, limit: float, words: str) -> Found:
    return ("works", f"{words} {error:.2g}.") if error < limit else ("failed", f"{words} {error:.2g}, over {limit}.")


CASES: dict[str, Callable[[SelfTest], Found]] = {
    "FP16": lambda test: test.check_engine("fp16", models.network(), FP16, FP16_ERROR),
    "BF16": lambda test: test.check_engine("bf16", models.network(), Precision(bf16=True), BF16_ERROR),
    "INT8": lambda test: test.int8("int8", models.network()),
    "Attention": lambda test: test.check_engine("attention", models.attention(), FP16, FP16_ERROR),
    "Attention with INT8": lambda test: test.int8("int8-attention", models.attention()),
    "Rewritten operators": SelfTest.misread_operators,
    "Calibration on the GPU": SelfTest.gpu_calibration,
    "Profiler": SelfTest.profiler,
    "Debug listener": SelfTest.debug_listener,
    "Native calibrator": lambda test: test.check_engine("native", models.network(), NATIVE, INT8_ERROR),
    "Python plugins": SelfTest.python_plugin,
}
_CAPABILITIES = {"BF16": "bf16", "Native calibrator": "native_calibrator", "Python plugins": "python_plugins"}
_ONLY_ON_A_GPU = ("Calibration on the GPU", "Profiler")
