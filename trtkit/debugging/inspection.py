"""What is in a model, an engine or a calibration cache."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from trtkit.calibrators import cache
from trtkit.core import files, sniff
from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.model_info import ModelInfo
from trtkit.core.record import Record, is_engine, read_record
from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.execution.engine_runner import parser_source
from trtkit.graph.edit import name_of
from trtkit.graph.load import load_model
from trtkit.graph.weights import initializers
from trtkit.runtime.backend import load_backend, requested
from trtkit.runtime.building.compile import parser_problems
from trtkit.runtime.inference.execution import context_memory
from trtkit.runtime.inference.header import Header, split_header
from trtkit.runtime.inference.inspector import layer_information
from trtkit.runtime.inference.loading import load_engine
from trtkit.sources.info_files import read_info
from trtkit.sources.resolve import resolve
from trtkit.spec.options import BuilderOptions


@dataclass(frozen=True)
class ModelTensor:
    """An input or output. A dimension is a size, the name of a dynamic one, or `?`. What is unknown is None."""

    name: str
    dtype: str | None
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class ModelInspection:
    """A model as `build` sees it, with its constants folded and its local functions inlined.

    `weights` counts stored values by type, `activations` computed tensors, and `quantized` DequantizeLinear nodes by
    the type that they read. `rejected` is what the TensorRT named in `parser` cannot parse; if none could be asked,
    `not_parsed` says why. `info` is what the model's own files say.
    """

    kind: Literal["model"] = field(default="model", init=False)
    path: Path
    producer: str | None
    opsets: dict[str, int]
    inputs: tuple[ModelTensor, ...]
    outputs: tuple[ModelTensor, ...]
    operators: dict[str, int]
    weights: dict[str, int]
    activations: dict[str, int]
    quantized: dict[str, int]
    parser: str | None
    rejected: tuple[str, ...]
    not_parsed: str | None
    info: ModelInfo = field(default_factory=ModelInfo)


@dataclass(frozen=True)
class EngineLayer:
    """A layer of an engine. `type` and `outputs`, TensorRT's descriptions of formats, need layer detail."""

    name: str
    type: str | None
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class EngineContents:
    """What a loaded engine tells. `context_memory` is the bytes that each context needs, beside the weights."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[ShapeProfile, ...]
    layers: tuple[EngineLayer, ...]
    context_memory: int


@dataclass(frozen=True)
class EngineInspection:
    """An engine file. `contents` is None where the engine does not load, and `not_loaded` then says why."""

    kind: Literal["engine"] = field(default="engine", init=False)
    path: Path
    size: int
    header: Header
    record: Record | None
    contents: EngineContents | None
    not_loaded: str | None


@dataclass(frozen=True)
class CacheInspection:
    """A calibration cache. `ranges` holds the largest magnitude that INT8 can represent, by tensor."""

    kind: Literal["cache"] = field(default="cache", init=False)
    path: Path
    header: str
    ranges: dict[str, float]


def inspect(
    path: PathLike, *, options: BuilderOptions | None = None, weights: PathLike | None = None
) -> ModelInspection | EngineInspection | CacheInspection:
    """Describe an ONNX or Caffe model, an engine or a calibration cache. It says what it can without a GPU.

    Of `options`, only `backend`, `device` and `plugins` matter. `weights` is for a Caffe model.
    """
    path, options = resolve(path), options or BuilderOptions()
    requested(options.backend)  # a misspelt TRTKIT_BACKEND is bad usage, not a fact about the file
    for plugin in options.plugins:
        files.read_bytes(plugin, 0)
    kind = sniff.kind(path)
    if weights is not None and kind in ("engine", "cache"):
        raise InputError(f"--weights is for a Caffe network, and {path} is not one.")
    if kind == "cache":
        stored = cache.read(path)
        return CacheInspection(path, stored.header, stored.ranges)
    if is_engine(path):
        return _engine(path, options)
    return _model(path, weights, options)


def _model(path: Path, weights: PathLike | None, options: BuilderOptions) -> ModelInspection:
    model = load_model(path, weights)
    nodes = list(model.graph.all_nodes())
    stored: Counter[str] = Counter()
    for _, tensor in initializers(model):
        stored[_type_name(tensor.dtype)] += tensor.size
    parser, rejected, not_parsed = None, [], None
    try:
        backend = load_backend(options.backend)
        with parser_source(model, backend) as source:
            parser, rejected = str(backend), parser_problems(backend, source, options)
    except UnsupportedError as error:
        not_parsed = str(error)
    return ModelInspection(
        path=path,
        producer=" ".join(filter(None, (model.producer_name, model.producer_version))) or None,
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        inputs=tuple(map(_tensor, model.graph.inputs)),
        outputs=tuple(map(_tensor, model.graph.outputs)),
        operators=dict(Counter(f"{n.domain}.{n.op_type}" if n.domain else n.op_type for n in nodes).most_common()),
        weights=dict(stored.most_common()),
        activations=_count_types(value for node in nodes for value in node.outputs),
        quantized=_count_types(v for n in nodes if n.op_type.endswith("DequantizeLinear") for v in n.inputs[:1]),
        parser=parser,
        rejected=tuple(rejected),
        not_parsed=not_parsed,
        info=read_info(path),
    )


def _type_name(dtype: ir.DataType) -> str:
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def _count_types(values: Iterable[ir.Value | None]) -> dict[str, int]:
    return dict(Counter(_type_name(value.dtype) for value in values if value and value.dtype).most_common())


def _tensor(value: ir.Value) -> ModelTensor:
    def dimension(size: int | ir.SymbolicDim) -> int | str:
        return (size if size >= 0 else "?") if isinstance(size, int) else size.value or "?"

    shape = None if value.shape is None else tuple(map(dimension, value.shape))
    return ModelTensor(name_of(value), _type_name(value.dtype) if value.dtype else None, shape)


def _engine(path: Path, options: BuilderOptions) -> EngineInspection:
    content = files.read_bytes(path)
    header, _ = split_header(content, str(path))
    record = read_record(path, hashlib.sha256(content).hexdigest())
    try:
        return EngineInspection(path, len(content), header, record, _contents(path, options), None)
    except TrtkitError as error:
        # An engine that will not load is the one whose header and record are most wanted.
        return EngineInspection(path, len(content), header, record, None, str(error))


def _contents(path: Path, options: BuilderOptions) -> EngineContents:
    with closing(load_engine(path, options)) as engine:
        layers = tuple(map(describe_layer, layer_information(engine)["Layers"]))
        return EngineContents(engine.inputs, engine.outputs, engine.profiles, layers, context_memory(engine))


def describe_layer(entry: Any) -> EngineLayer:
    """Convert one of the engine inspector's `Layers`."""
    if not isinstance(entry, dict):
        return EngineLayer(str(entry), None, ())
    outputs = (
        " ".join(str(tensor[key]) for key in ("Format/Datatype", "Datatype", "Format") if key in tensor)
        for tensor in entry.get("Outputs", ())
    )
    return EngineLayer(str(entry.get("Name", "")), entry.get("LayerType"), tuple(outputs))
