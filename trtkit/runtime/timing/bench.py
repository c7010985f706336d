"""Execution contexts made ready to be run over and over. Use them inside `with engine.device.active():`."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.core import files
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.files import PathLike
from trtkit.runtime.inference.execution import Execution, eager_config
from trtkit.runtime.inference.loading import LoadedEngine

log = logging.getLogger(__name__)


class CaptureError(TrtkitError):
    """The engine cannot run as a CUDA graph."""


@dataclass(frozen=True)
class Bench:
    """An engine with the inputs and the optimization profile that it is measured on."""

    engine: LoadedEngine
    profile: int
    feed: Mapping[str, NDArray[Any]]
    config: Any = None

    @contextmanager
    def execution(self, first: bool = True) -> Iterator[Execution]:
        """Yield a context with its inputs on the GPU. `first` says that no other is open."""
        with ExitStack() as stack:
            engine = self.engine if first else stack.enter_context(closing(self.engine.for_another_context()))
            execution = stack.enter_context(closing(Execution(engine, self.config)))
            if self.profile:
                execution.use_profile(self.profile)
            execution.bind(self.feed)
            execution.upload()
            execution.device.synchronize(execution.stream)
            yield execution


@contextmanager
def launcher(execution: Execution, graph: bool) -> Iterator[Callable[[], None]]:
    """Yield a function that queues one inference."""
    device, stream = execution.device, execution.stream
    # The first run allocates and compiles, which a capture does not allow.
    execution.enqueue()
    device.synchronize(stream)
    if not graph:
        yield execution.enqueue
        return
    if execution.data_dependent:
        raise CaptureError("the shapes of its outputs depend on the data")
    try:
        captured = device.capture(stream, execution.enqueue)
    except TrtkitError as error:
        raise CaptureError(str(error).rstrip(".")) from None
    try:
        yield functools.partial(device.launch_graph, captured, stream)
    finally:
        device.free_graph(captured)  # CUDA defers this until the launches in flight have ended


@contextmanager
def profiled_launcher(execution: Execution, graph: bool) -> Iterator[Callable[[], bool]]:
    """Yield a function that runs one inference, reports it to the profiler, and says whether TensorRT had times."""
    # Reporting from inside the enqueue would wait for the GPU, which a capture does not allow.
    execution.context.enqueue_emits_profile = False
    with launcher(execution, graph) as launch:

        def run() -> bool:
            launch()
            execution.device.synchronize(execution.stream)
            return bool(execution.context.report_to_profiler())

        yield run


def shape_values(engine: LoadedEngine, profile: int) -> dict[str, NDArray[Any]]:
    """Return the optimum values of the inputs that hold shapes, for which random numbers would not do."""
    native = engine.native
    values = {}
    for spec in engine.inputs:
        if not engine.holds_shape(spec.name):
            continue
        # TensorRT 8.6 has only get_profile_shape_input, whose binding drops all but the first value.
        if not hasattr(native, "get_tensor_profile_values"):
            raise InputError(f"Input '{spec.name}' holds a shape. Give --data that contains its value.")
        # The binding takes its arguments in this order, though it names them the other way round.
        optimum = native.get_tensor_profile_values(profile, spec.name)[1]
        values[spec.name] = np.array(optimum, spec.dtype).reshape(spec.shape)
    return values


@contextmanager
def runtime_config(engine: LoadedEngine, cache_path: PathLike | None) -> Iterator[Any]:
    """Yield RTX's settings for compiling kernels, or None elsewhere. The cache is read before and written after."""
    backend = engine.backend
    backend.require(backend.can.runtime_cache or cache_path is None, "--runtime-cache")
    if not backend.can.runtime_cache:
        yield None
        return
    jit = eager_config(engine)
    cache = jit.create_runtime_cache()
    content = files.read_bytes(cache_path) if cache_path and Path(cache_path).exists() else b""
    if content and not cache.deserialize(content):
        log.warning("%s is not a runtime cache for this GPU and TensorRT. Delete it to have a new one.", cache_path)
        cache_path = None
    jit.set_runtime_cache(cache)
    yield jit
    if cache_path:
        files.write(cache_path, bytes(cache.serialize()))
