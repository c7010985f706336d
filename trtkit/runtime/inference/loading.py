"""Deserializing an engine, and explaining why one will not load."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from trtkit.core import files, sniff
from trtkit.core.ends import Ends
from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.record import Record, read_record
from trtkit.core.shapes import ShapeProfile, ShapeRange, TensorSpec, across_profiles, knowing
from trtkit.runtime.backend import Backend, describe, installed, load_backend, requested
from trtkit.runtime.cuda.contexts import open_device
from trtkit.runtime.cuda.device import Device
from trtkit.runtime.cuda.driver import Gpu, require_gpu
from trtkit.runtime.driver_compatibility import driver_problem
from trtkit.runtime.dtypes import known_dims, numpy_type
from trtkit.runtime.inference.header import Header, split_header
from trtkit.runtime.log import cause, collect_errors, logger_of, needs_newer_driver, not_started
from trtkit.runtime.plugins.registry import load_plugins
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)


@dataclass
class LoadedEngine:
    """TensorRT's engine (`native`) with all that is known of it. Close every Execution of it first."""

    backend: Backend
    device: Device
    gpu: Gpu
    record: Record | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[ShapeProfile, ...]
    native: Any
    runtime: Any

    def close(self) -> None:
        with self.device.active():
            self.native = None
            self.runtime = None

    def close_after(self, close_context: Callable[[], None]) -> None:
        """Close an execution context and then the engine, even if the first fails."""
        with closing(self), self.device.active():
            close_context()

    def holds_shape(self, name: str) -> bool:
        return bool(self.native.is_shape_inference_io(name))

    def for_another_context(self) -> "LoadedEngine":
        """Return a handle that is closed on its own. The weights are shared, and go with the last handle.

        On TensorRT 8.6 it is a copy, since there two contexts of one engine cannot use the same optimization profile.
        """
        if self.backend.name != "tensorrt" or not self.backend.version.startswith("8."):
            return replace(self)
        if (native := self.runtime.deserialize_cuda_engine(self.native.serialize())) is None:
            raise TrtkitError("The GPU has no room for another copy of the engine. Use fewer streams or contexts.")
        return replace(self, native=native)


def load_engine(source: PathLike | bytes, options: BuilderOptions = BuilderOptions()) -> LoadedEngine:
    """Deserialize an engine on a GPU. The backend `auto` is the one that built it, if that is installed."""
    origin = "The engine" if isinstance(source, bytes) else str(source)
    content = source if isinstance(source, bytes) else files.read_bytes(source)
    record = None if isinstance(source, bytes) else read_record(source, hashlib.sha256(content).hexdigest())
    header, serialized = split_header(content, origin)
    # Only a file that is recognisably something else is refused: a later TensorRT may change its first bytes.
    if not (header.backend or record or isinstance(source, bytes)) and sniff.kind(source) != "unknown":
        raise InputError(sniff.explain(source))
    built_by = record.target.backend if record else header.backend
    is_free = requested(options.backend) == "auto" and built_by in installed()
    chosen = load_backend(str(built_by) if is_free else options.backend)
    gpu, cuda = require_gpu(options.device, "Running an engine"), open_device(options.device)
    with cuda.active(), collect_errors() as errors:
        load_plugins(chosen, options.plugins)
        try:
            runtime = chosen.trt.Runtime(logger_of(chosen))
        except TypeError as error:  # what the bindings raise for a null runtime
            raise not_started(chosen, errors) from error
        runtime.engine_host_code_allowed = True  # a version-compatible engine carries its own runtime
        if record and record.dla_core is not None:
            runtime.DLA_core = record.dla_core
        engine = runtime.deserialize_cuda_engine(serialized)
        if engine is None and needs_newer_driver(errors):
            raise UnsupportedError(driver_problem(chosen) or str(not_started(chosen, errors)))
        if engine is None:
            raise _why_not_loaded(origin, errors, header, record, chosen, gpu)
        inputs, outputs = (_specs(engine, mode) for mode in ("INPUT", "OUTPUT"))
        profiles = tuple(_profile(engine, inputs, index) for index in range(engine.num_optimization_profiles))
    inputs = tuple(across_profiles(spec, profiles) for spec in knowing(inputs, record.ends if record else Ends()))
    if record and record.timing_only:
        log.warning("%s was calibrated on random data. It is good for timing only.", origin)
    return LoadedEngine(chosen, cuda, gpu, record, inputs, outputs, profiles, engine, runtime)


def _specs(engine: Any, mode: str) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(name, numpy_type(engine.get_tensor_dtype(name)).name, known_dims(engine.get_tensor_shape(name)))
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        if engine.get_tensor_mode(name).name == mode
    )


def _profile(engine: Any, inputs: Sequence[TensorSpec], index: int) -> ShapeProfile:
    def shapes(spec: TensorSpec) -> Any:
        varies = -1 in spec.shape or engine.num_optimization_profiles > 1
        return map(tuple, engine.get_tensor_profile_shape(spec.name, index)) if varies else [spec.shape] * 3

    return {spec.name: ShapeRange(*shapes(spec)) for spec in inputs}


def _why_not_loaded(
    origin: str, errors: list[str], header: Header, record: Record | None, backend: Backend, gpu: Gpu
) -> TrtkitError:
    reason = cause(errors)
    if any("plugin" in error.lower() or "creator" in error.lower() for error in errors):
        paths = record.plugins if record and record.plugins else ["LIBRARY"]
        option = " ".join(f"--plugin {path}" for path in paths)
        return InputError(f"{origin} needs a plugin that is not loaded: {reason}. Pass {option}.")
    if record:
        built, known = str(record.target), (record.target.backend, record.target.version)
    elif header.backend:
        built = describe(header.backend, header.version or "8 or older")
        known = (header.backend, header.version or "8")
    else:
        return InputError(f"{origin} is not an engine that {backend} can read: {reason}. Build it with `trtkit build`.")
    same_tensorrt = known[0] == backend.name and all(
        ours == theirs for ours, theirs in zip(known[1].split(".")[:3], backend.version.split("."), strict=False)
    )
    other_gpu = any(word in error.lower() for error in errors for word in ("compute", "device", "version"))
    sides = f"It was built for {built}; this is {backend} on {gpu}"
    wrong_size = "Size specified in header" in reason or "header.size" in reason
    if not record and (wrong_size or (same_tensorrt and not other_gpu)):
        return InputError(f"{origin} does not load: {reason}. {sides}. It may be cut short: copy or build it again.")
    return UnsupportedError(f"{origin} does not load: {reason}. {sides}. Build it again here with `trtkit build`.")
