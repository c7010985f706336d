"""Getting the tensors out of a model on the CPU, or out of an engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import fits, select
from trtkit.core.options import BuilderOptions
from trtkit.core.record import Record
from trtkit.core.shapes import Dims, Shapes
from trtkit.data.tensor_files.encoding import from_bytes
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import name_of, tensors
from trtkit.graph.half_types import HALF_TYPES
from trtkit.graph.load import load_model
from trtkit.plugins.equivalents import substitute
from trtkit.quantization.smoothing import rescaled_name
from trtkit.runtime.debug_engine import DebugEngine

RESCALED = rescaled_name("")


def load_runnable(path: PathLike, weights: PathLike | None, shapes: Shapes, plugins: Sequence[PathLike]) -> ir.Model:
    """A model with standard ops in place of the plugins that have an equivalent."""
    return substitute(load_model(path, weights, shapes), plugins)


def matches(name: str, globs: Sequence[str]) -> bool:
    """A tensor that quantization has rescaled still answers to its name in the model."""
    return not globs or any(fits(name, glob) or fits(name.removesuffix(RESCALED), glob) for glob in globs)


def choose(globs: Sequence[str], known: Sequence[str], kind: str) -> list[str]:
    """The names that match, or with no globs all. A glob that matches nothing is an error."""
    select(globs, list(dict.fromkeys([*known, *(name.removesuffix(RESCALED) for name in known)])), "--tensor", kind)
    return [name for name in known if matches(name, globs)]


def computed_tensors(model: ir.Model) -> tuple[list[str], dict[str, str]]:
    """The tensors that onnxruntime can hand over, in graph order, and the others, each with the reason."""
    names: list[str] = []
    skipped: dict[str | None, str] = {}
    for node in model.graph:
        fixed = all(
            not value or value.is_initializer() or skipped.get(value.name) == "a weight" for value in node.inputs
        )
        for value in filter(lambda value: value.name, node.outputs):
            dtype = value.dtype
            if fixed and node.op_type in ("QuantizeLinear", "DequantizeLinear") and not value.is_graph_output():
                skipped[value.name] = "a weight"
            elif not isinstance(value.type, ir.TensorType | None) or dtype == ir.DataType.STRING:
                skipped[value.name] = "not a tensor of numbers"
            elif dtype is not None and dtype.numpy().isbuiltin != 1 and dtype not in HALF_TYPES:
                skipped[value.name] = "of a type that onnxruntime cannot hand over"
            else:
                names.append(name_of(value))
    inner = (value for graph in model.graph.subgraphs() for node in graph for value in node.outputs if value.name)
    skipped |= {value.name: "inside a subgraph" for value in inner}
    return names, {str(name): reason for name, reason in skipped.items()}


class ModelRunner:
    """A OnnxRunner that takes arrays of any type, and gives each tensor the type that the model declares."""

    def __init__(self, model: ir.Model, names: Sequence[str]) -> None:
        self._types = {name: value.dtype for name, value in tensors(model).items() if value.dtype is not None}
        self._session = OnnxRunner(model, names)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        given = {name: self._as_declared(name, array) for name, array in feed.items()}
        return {name: self._as_declared(name, array) for name, array in self._session.run(given).items()}

    def _as_declared(self, name: str, array: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(array, self._types[name].numpy() if name in self._types else None)


class EngineRunner:
    """Runs an engine for the debug tensors and outputs that match `globs`, or for all of them."""

    def __init__(self, path: Path, globs: Sequence[str], options: BuilderOptions) -> None:
        self._engine = DebugEngine(path, options)
        self._globs = globs
        loaded = self._engine.loaded
        self.inputs, self.profiles, self.record = loaded.inputs, loaded.profiles, loaded.record
        self.outputs = [spec.name for spec in loaded.outputs]
        self.heard: set[str] = set()

    def run(self, feed: Mapping[str, Array], emit: Callable[[str, Array], None]) -> None:
        """Only the tensor that `emit` is working on is in the host's memory."""

        def sink(name: str, dtype: np.dtype[Any], shape: Dims, copy: Callable[[], Array]) -> None:
            if matches(name, self._globs):
                emit(name, from_bytes(copy(), dtype, shape))

        self.heard = self._engine.run(feed, sink)

    def close(self) -> None:
        self._engine.close()


def recorded_model(record: Record | None, plugins: Sequence[PathLike]) -> ir.Model | None:
    """The model that an engine was built from, if it is still there and has not changed."""
    with suppress(InputError):
        if record:
            weights = record.settings.get("weights")
            beside = [Path(record.model).parent / name for name in record.model_files]
            if files.digest_all([record.model, *([weights] if weights else beside)]) == record.key.get("model"):
                return load_runnable(record.model, weights, record.settings.get("shapes", ()), plugins)
    return None
