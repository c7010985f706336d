"""Registering plugins with TensorRT."""

from collections.abc import Sequence

from trtkit.files import PathLike
from trtkit.runtime.backend import Backend
from trtkit.runtime.log import logger_of


def load_plugins(backend: Backend, paths: Sequence[PathLike]) -> None:
    backend.require(not paths, "plugin files")
    backend.trt.init_libnvinfer_plugins(logger_of(backend), "")
