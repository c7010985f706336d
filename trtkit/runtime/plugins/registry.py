"""Registering plugins with TensorRT, and saying which one a model lacks."""

import ctypes
import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.runtime.backend import Backend
from trtkit.runtime.log import cause, collect_errors, logger_of
from trtkit.runtime.plugins.adapter import creator_of
from trtkit.runtime.plugins.base import Plugin
from trtkit.runtime.plugins.files import existing, plugins_in
from trtkit.spec.options import is_python

log = logging.getLogger(__name__)

_BUNDLED = {"MaxPoolPlugin": Path(__file__).parents[2] / "plugins" / "max_pool.py"}
# NVIDIA's plugins, besides those that end in _TRT.
_STANDARD = {
    "CoordConvAC",
    "CropAndResize",
    "CropAndResizeDynamic",
    "CustomEmbLayerNormPluginDynamic",
    "CustomFCPluginDynamic",
    "CustomGeluPluginDynamic",
    "CustomQKVToContextPluginDynamic",
    "CustomSkipLayerNormPluginDynamic",
    "DecodeBbox3DPlugin",
    "GroupNormalizationPlugin",
    "ModulatedDeformConv2d",
    "PillarScatterPlugin",
    "Proposal",
    "ProposalDynamic",
    "VoxelGeneratorPlugin",
}


def load_plugins(backend: Backend, paths: Sequence[PathLike]) -> None:
    """Register the standard plugins and those in the files, each once in a process."""
    _load_standard(backend)
    for path in paths:
        file = existing(path)
        if is_python(path):
            _require_python_plugins(backend, str(path))
            for kind in plugins_in(file):
                _register(backend, kind)
        else:
            _load_library(backend, file)


def require_op(backend: Backend, op: str) -> None:
    """Fail on an op that neither ONNX, the parser nor a plugin knows. Call `load_plugins` first."""
    import onnx

    _load_standard(backend)
    if op in {creator.name for creator in _creators(backend)} or onnx.defs.has(op) or implemented_ops(backend, [op]):
        return
    if op in _BUNDLED:
        _require_python_plugins(backend, op)
        raise InputError(f'The model uses the plugin {op}, which is not loaded. Pass --plugin "{_BUNDLED[op]}".')
    if op in _STANDARD or op.endswith("_TRT"):
        remedy = (
            "Build with TensorRT (`pip install tensorrt`, on a machine with a GPU)"
            if backend.name == "rtx"
            else "Use a TensorRT that has it, pass a library of it with --plugin"
        )
        raise UnsupportedError(
            f"The model uses the standard plugin {op}, which {backend} does not have. "
            f"{remedy}, or export the model without it."
        )
    raise InputError(
        f"The model uses the op {op}, which is neither part of ONNX nor a loaded plugin. "
        "Pass the library or Python file that implements it with --plugin."
    )


def implemented_ops(backend: Backend, op_types: Iterable[str]) -> set[str]:
    """Return the ops that the parser has. Each release adds its own, such as SimplifiedLayerNormalization."""
    trt = backend.trt
    try:
        builder = trt.Builder(logger_of(backend))
    except TypeError:  # what the bindings raise for a null builder, as where there is no GPU
        return set()
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH) if backend.can.explicit_batch_flag else 0
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, logger_of(backend))
    return {op for op in op_types if parser.supports_operator(op)}


def _require_python_plugins(backend: Backend, subject: str) -> None:
    remedy = "Use TensorRT 10 or later, or a plugin in a shared library"
    backend.require(backend.can.python_plugins, f"Python plugins, such as {subject}", remedy)


@functools.cache
def _load_standard(backend: Backend) -> None:
    backend.trt.init_libnvinfer_plugins(logger_of(backend), "")


def _creators(backend: Backend) -> list[Any]:
    registry = backend.trt.get_plugin_registry()
    return list(registry.all_creators if hasattr(registry, "all_creators") else registry.plugin_creator_list)


@functools.cache
def _register(backend: Backend, kind: type[Plugin]) -> None:
    if not backend.trt.get_plugin_registry().register_creator(creator_of(backend, kind), kind.plugin_namespace):
        raise InputError(
            f"Version {kind.plugin_version} of a plugin {kind.__name__} is loaded already. "
            "Pass only one file that defines it, or give each its own plugin_namespace."
        )


@functools.cache
def _load_library(backend: Backend, path: Path) -> ctypes.CDLL:
    before = len(_creators(backend))
    try:
        library = ctypes.CDLL(str(path), winmode=0)  # so that Windows looks for its dependencies on PATH
    except OSError as error:
        raise InputError(
            f"The plugin library {path} does not load: {str(error).removeprefix(f'{path}: ')}. "
            f"--plugin takes a .py file, or a shared library built for this machine and {backend}."
        ) from error
    # Most libraries register themselves as they load. The others hand their creators over when asked.
    if len(_creators(backend)) == before and any(hasattr(library, f) for f in ("getCreators", "getPluginCreators")):
        with collect_errors() as errors:
            if backend.trt.get_plugin_registry().load_library(str(path)) is None:
                raise InputError(f"{backend} refuses the plugin library {path}: {cause(errors)}.")
    elif len(_creators(backend)) == before:
        log.warning("%s registered no new plugin with %s. It may be built for another TensorRT.", path, backend)
    return library
