"""TensorRT-RTX's module, presented as itself or as a release of TensorRT."""

import math
from enum import IntEnum
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import tensorrt_rtx as rtx

from tests.support.machine import building, running

_CALIBRATORS = {
    "IInt8EntropyCalibrator2": "EntropyCalibration2",
    "IInt8EntropyCalibrator": "EntropyCalibration",
    "IInt8MinMaxCalibrator": "MinMaxCalibration",
}
_NEVER = (math.inf,)
# The first release of TensorRT with these names, and the first without. RTX has just what its real module has.
_LIFETIMES = [
    ((8,), (11,), "BuilderFlag.FP16 BuilderFlag.INT8 BuilderFlag.OBEY_PRECISION_CONSTRAINTS BuilderFlag.FP8"),
    ((8,), (11,), "NetworkDefinitionCreationFlag.EXPLICIT_BATCH ILayer.precision ICudaEngine.device_memory_size"),
    ((8,), (11,), " ".join(_CALIBRATORS)),
    ((10,), (11,), "BuilderFlag.BF16"),
    ((10,), _NEVER, "NetworkDefinitionCreationFlag.STRONGLY_TYPED DataType.BF16 DataType.INT64 IPluginV3"),
    ((10,), _NEVER, "DataType.INT4"),
    ((10,), _NEVER, "IDebugListener IProgressMonitor INetworkDefinition.mark_debug"),
    ((10,), _NEVER, "ICudaEngine.device_memory_size_v2 ICudaEngine.get_tensor_profile_values"),
    ((10, 12), _NEVER, "INetworkDefinition.mark_unfused_tensors_as_debug_tensors"),
    ((10, 16), _NEVER, "OnnxParserFlag.ADJUST_FOR_DLA"),
    (_NEVER, _NEVER, "IRuntimeCache IBuilderConfig.set_compute_capability BuilderFlag.REQUIRE_USER_ALLOCATION"),
]


def _in_rtx(name):
    owner, _, member = name.rpartition(".")
    return hasattr(getattr(rtx, owner) if owner else rtx, member)


class Release(ModuleType):
    """`cuda` is the major version of CUDA that it was built for."""

    def __init__(self, machine, version, cuda, lacks):
        self.is_rtx = version == "rtx"
        super().__init__("tensorrt_rtx" if self.is_rtx else "tensorrt")
        self.__spec__ = ModuleSpec(self.__name__, None)
        version = rtx.__version__ if self.is_rtx else ".".join([*version.split("."), "0", "0"][:4])
        self.__version__, self.numbers = version, tuple(map(int, version.split(".")))
        self.machine, self.driver, self.cuda = machine, machine.driver, cuda
        present = {
            name: _in_rtx(name) if self.is_rtx else since <= self.numbers < until
            for since, until, names in _LIFETIMES
            for name in names.split()
        }
        self.lacking = {name for name in present if not present[name]} | set(lacks)

        members = {name: item for name, item in vars(rtx).items() if not name.startswith("_")}
        members |= {name: type(name, (), {"algorithm": header}) for name, header in _CALIBRATORS.items()}
        for enum in ("BuilderFlag", "NetworkDefinitionCreationFlag"):
            names = [name.partition(".")[2] for name in present if name.startswith(f"{enum}.")]
            members[enum] = IntEnum(enum, self._kept(enum, [*names, *members[enum].__members__]), start=0)
        for owner in ("DataType", "OnnxParserFlag", "IBuilderConfig", "INetworkDefinition"):
            real = members[owner]
            members[owner] = SimpleNamespace(**{name: getattr(real, name) for name in self._kept(owner, dir(real))})
        # trtkit finds the module of a context through its class.
        for kind in (building.Builder, building.OnnxParser, running.Runtime, running.IExecutionContext):
            members[kind.__name__] = type(kind.__name__, (kind,), {"trt": self, "__module__": self.__name__})
        registry = building.PluginRegistry()
        members["get_plugin_registry"] = lambda: registry
        vars(self).update({name: item for name, item in members.items() if name not in self.lacking})

    def _kept(self, owner, names):
        return [name for name in dict.fromkeys(names) if name[0] != "_" and f"{owner}.{name}" not in self.lacking]

    def require(self, name):
        if name in self.lacking:
            raise AttributeError(f"{self.__name__} {self.__version__} has no {name}")

    @property
    def driver_error(self):
        """What TensorRT logs when it needs the GPU and cannot have it. RTX 1.7 words it so on a machine with none."""
        if self.driver.gpu is None or self.cuda > self.driver.version // 1000:
            return "Cuda Runtime (cudaError 35: CUDA driver version is insufficient for CUDA runtime version)"
        return None
