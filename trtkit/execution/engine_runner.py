"""Running an engine on the GPU, for its outputs or for its debug tensors too."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.core.files import PathLike
from trtkit.core.shapes import Dims, ShapeProfile
from trtkit.data.tensor_files.encoding import from_bytes
from trtkit.data.tensor_files.folder import numbered
from trtkit.execution.runner import Emit, Runner
from trtkit.graph.old_parser import for_old_parser, require_old_spellings
from trtkit.graph.parser_forms import for_every_parser
from trtkit.graph.save import serialized
from trtkit.runtime.backend import Backend, load_backend
from trtkit.runtime.building.compile import Job, compile_engine
from trtkit.runtime.inference.debug_tensors import DebugEngine
from trtkit.runtime.inference.engine import Engine
from trtkit.runtime.target import for_this_gpu
from trtkit.spec.options import BuilderOptions


class EngineRunner(Runner):
    """The outputs of an engine, from a file or from its bytes. They are arrays, also for inputs on the GPU."""

    ran_on = "engine"

    def __init__(self, source: PathLike | bytes, options: BuilderOptions, repeated: bool = False) -> None:
        # A check runs too few batches for a CUDA graph to pay. Calls that are `repeated` get the engine's default.
        graph = None if repeated else False
        self._engine = Engine(
            source, backend=options.backend, device=options.device, plugins=options.plugins, cuda_graph=graph
        )
        self.inputs, self.profiles = self._engine.inputs, self._engine.profiles
        self.output_shapes = {spec.name: spec.shape for spec in self._engine.outputs}
        self.outputs = list(self.output_shapes)

    def run(self, feed: Arrays) -> dict[str, Array]:
        return self._engine._infer(feed, {}, None, to_host=True)

    def close(self) -> None:
        self._engine.close()


class DebugRunner(Runner):
    """Those of an engine's debug tensors and outputs that are `wanted`. `heard` has what its listener last heard."""

    ran_on = "engine"

    def __init__(self, path: PathLike, wanted: Callable[[str], bool], options: BuilderOptions) -> None:
        self._engine = DebugEngine(path, options)
        self._wanted = wanted
        loaded = self._engine.loaded
        self.inputs, self.profiles, self.record = loaded.inputs, loaded.profiles, loaded.record
        self.output_shapes = {spec.name: spec.shape for spec in loaded.outputs}
        self.outputs = list(self.output_shapes)
        self.heard: set[str] = set()

    def run(self, feed: Arrays) -> dict[str, Array]:
        """Return the wanted tensors. A name that comes again, as it does inside a loop, gets a number."""
        results: dict[str, Array] = {}
        counts: Counter[str] = Counter()
        self.stream(feed, lambda name, array: results.__setitem__(numbered(name, counts), array))
        return results

    def stream(self, feed: Arrays, emit: Emit) -> None:
        """Hand over each wanted tensor. Only the one that `emit` is working on is in the host's memory."""

        def sink(name: str, dtype: np.dtype[Any], shape: Dims, copy: Callable[[], Array]) -> None:
            if self._wanted(name):
                emit(name, from_bytes(copy(), dtype, shape))

        self.heard = self._engine.run(feed, sink)

    def close(self) -> None:
        self._engine.close()


def float_engine(model: ir.Model, profiles: Sequence[ShapeProfile], options: BuilderOptions) -> bytes:
    """Build an FP32 engine quickly, on the user's TensorRT and for the GPU at hand."""
    quick = BuilderOptions(backend=options.backend, device=options.device, plugins=options.plugins)
    quick = replace(quick, workspace=options.workspace, tf32=options.tf32, optimization_level=0, layer_detail=False)
    if not (backend := load_backend(options.backend)).can.opset_18:
        require_old_spellings(model)
    with parser_source(for_every_parser(model), backend) as source:
        return compile_engine(backend, Job(source, profiles, for_this_gpu(quick))).serialized


def parser_source(model: ir.Model, backend: Backend) -> AbstractContextManager[bytes | Path]:
    """Serialize a model in the spellings that this TensorRT's parser reads."""
    return serialized(model if backend.can.opset_18 else for_old_parser(model))
