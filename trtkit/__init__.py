"""Build checked TensorRT engines, then profile and debug them.

The names in `__all__` are the public API; every module path is private. They load on first use, so importing
trtkit imports neither TensorRT, CUDA nor onnx.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from trtkit.builder import BuildResult as BuildResult
    from trtkit.builder import build as build
    from trtkit.builder import load_or_build as load_or_build
    from trtkit.calibrators.native import Calibrator as Calibrator
    from trtkit.calibrators.sources import DataFiles as DataFiles
    from trtkit.calibrators.sources import ImageFolder as ImageFolder
    from trtkit.calibrators.sources import Preprocess as Preprocess
    from trtkit.calibrators.sources import RandomData as RandomData
    from trtkit.comparison.api import compare as compare
    from trtkit.config import build_config as build_config
    from trtkit.debug_writer import DebugWriter as DebugWriter
    from trtkit.diagnosis import doctor as doctor
    from trtkit.dumping.api import dump_tensors as dump_tensors
    from trtkit.errors import GateError as GateError
    from trtkit.errors import InputError as InputError
    from trtkit.errors import TrtkitError as TrtkitError
    from trtkit.errors import UnsupportedError as UnsupportedError
    from trtkit.inspection import inspect as inspect
    from trtkit.options import BuilderOptions as BuilderOptions
    from trtkit.options import Check as Check
    from trtkit.options import Precision as Precision
    from trtkit.plugins.max_pool import MaxPoolPlugin as MaxPoolPlugin
    from trtkit.profiler import Profiler as Profiler
    from trtkit.profiling.results import Profile as Profile
    from trtkit.profiling.results import Timing as Timing
    from trtkit.profiling.run import profile as profile
    from trtkit.quantization.api import QuantizeResult as QuantizeResult
    from trtkit.quantization.api import quantize as quantize
    from trtkit.report.compare_html import comparison_page as comparison_page
    from trtkit.report.profile_files import export_profile as export_profile
    from trtkit.runtime.engine import Engine as Engine
    from trtkit.runtime.plugin_base import Plugin as Plugin
    from trtkit.runtime.plugin_base import PluginTensor as PluginTensor

_MODULES = {
    "build": "builder",
    "load_or_build": "builder",
    "BuildResult": "builder",
    "quantize": "quantization.api",
    "QuantizeResult": "quantization.api",
    "BuilderOptions": "options",
    "Calibrator": "calibrators.native",
    "Check": "options",
    "DataFiles": "calibrators.sources",
    "DebugWriter": "debug_writer",
    "Engine": "runtime.engine",
    "GateError": "errors",
    "ImageFolder": "calibrators.sources",
    "InputError": "errors",
    "MaxPoolPlugin": "plugins.max_pool",
    "Plugin": "runtime.plugin_base",
    "PluginTensor": "runtime.plugin_base",
    "Precision": "options",
    "Preprocess": "calibrators.sources",
    "Profile": "profiling.results",
    "Profiler": "profiler",
    "RandomData": "calibrators.sources",
    "Timing": "profiling.results",
    "TrtkitError": "errors",
    "UnsupportedError": "errors",
    "build_config": "config",
    "compare": "comparison.api",
    "comparison_page": "report.compare_html",
    "doctor": "diagnosis",
    "dump_tensors": "dumping.api",
    "export_profile": "report.profile_files",
    "inspect": "inspection",
    "profile": "profiling.run",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trtkit' has no attribute {name!r}")
    return getattr(import_module(f"trtkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
