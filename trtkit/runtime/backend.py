"""Finding a TensorRT, and describing it by what it can do."""

import importlib
import importlib.util
import os
from dataclasses import dataclass, field
from typing import Any

from trtkit.core.errors import InputError, UnsupportedError

_MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
_INSTALL = {"tensorrt": "pip install tensorrt", "rtx": "pip install tensorrt-rtx"}


class Capabilities:
    """What a TensorRT can do. Code outside this package asks this, and never the version."""

    def __init__(self, trt: Any, rtx: bool) -> None:
        self.strong_typing = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        # Flags are the usual way until 10.12, whose release notes deprecate them. Before it the parser was still
        # learning strong typing: onnx-tensorrt's changelog adds it for mixed-precision BatchNormalization in 10.7.
        self.prefers_flags = not rtx and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 12)
        self.precision_flags = hasattr(trt.BuilderFlag, "FP16")
        self.explicit_batch_flag = not self.strong_typing
        self.opset_18 = self.strong_typing
        self.native_calibrator = hasattr(trt, "IInt8EntropyCalibrator2")
        self.bf16 = hasattr(trt.DataType, "BF16")
        # TensorRT 8.6 has the type already, but on an H100 a single FP8 product had an error of 0.79.
        self.fp8 = self.strong_typing and hasattr(trt.DataType, "FP8")
        self.int4 = hasattr(trt.DataType, "INT4")
        self.debug_listener = hasattr(trt, "IDebugListener")
        self.unfused_debug_tensors = hasattr(trt.INetworkDefinition, "mark_unfused_tensors_as_debug_tensors")
        self.progress_monitor = hasattr(trt, "IProgressMonitor")
        # RTX has the classes and calls for the next two, but aborts on a Python plugin and keeps no timings.
        self.python_plugins = hasattr(trt, "IPluginV3") and not rtx
        self.timing_cache = not rtx
        self.runtime_cache = hasattr(trt, "IRuntimeCache")
        # RTX's guide advises one execution context for each CUDA graph.
        self.graphs_share_a_context = not rtx
        self.target_gpus = hasattr(trt.IBuilderConfig, "set_compute_capability")
        self.builds_without_gpu = rtx
        self.dla = hasattr(trt.IBuilderConfig, "DLA_core") and not rtx
        # The parser took this operator no later than the network got a layer for the other one of its opset.
        self.rms_normalization = hasattr(trt, "IRotaryEmbeddingLayer")


@dataclass(frozen=True)
class Backend:
    """A loaded TensorRT. `name` is `tensorrt` or `rtx`, and `trt` the module, which only this package may touch."""

    name: str
    version: str
    can: Capabilities = field(compare=False)  # which follows from `trt`
    trt: Any

    def __str__(self) -> str:
        return describe(self.name, self.version)

    @property
    def package(self) -> str:
        """The pip requirement for this release, as NAME==VERSION."""
        return f"{_MODULES[self.name].replace('_', '-')}=={self.version}"

    def require(self, present: bool, feature: str, remedy: str = "Leave it out") -> None:
        """Raise UnsupportedError, naming the feature and the remedy, unless it is `present`."""
        if not present:
            raise UnsupportedError(f"{self} does not have {feature}. {remedy}.")


def describe(name: str, version: str) -> str:
    return f"{'TensorRT-RTX' if name == 'rtx' else 'TensorRT'} {version}"


def requested(name: str) -> str:
    """Return the backend asked for by argument, else by TRTKIT_BACKEND, else `auto`."""
    if name == "auto":
        name = os.environ.get("TRTKIT_BACKEND", "").strip().lower() or "auto"
    if name not in ("auto", *_MODULES):
        raise InputError(f"The backend (--backend or TRTKIT_BACKEND) must be auto, tensorrt or rtx, not '{name}'.")
    return name


def installed() -> list[str]:
    """Return the backends that are present, the preferred one first. They may still fail to import."""
    return [name for name, module in _MODULES.items() if importlib.util.find_spec(module)]


def load_backend(name: str = "auto") -> Backend:
    """Import the named TensorRT. For `auto`, that is TRTKIT_BACKEND's or else the first that is installed."""
    name = requested(name)
    present = installed()
    if name == "auto":
        if not present:
            raise UnsupportedError(f"No TensorRT is installed. Run `{_INSTALL['tensorrt']}`.")
        name = present[0]
    elif name not in present:
        raise UnsupportedError(f"The backend '{name}' is not installed. Run `{_INSTALL[name]}`.")
    try:
        trt = importlib.import_module(_MODULES[name])
        return Backend(name, trt.__version__, Capabilities(trt, rtx=name == "rtx"), trt)
    except Exception as error:
        # RTX is no fallback here: its engines would not load where this user's TensorRT engines go.
        other = ", or pass --backend rtx to use TensorRT-RTX" if name == "tensorrt" else ""
        raise UnsupportedError(
            f"{_MODULES[name]} is installed but does not load: {error}. Reinstall it with `{_INSTALL[name]}`{other}."
        ) from error
