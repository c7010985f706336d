"""One execution context with its stream and buffers. Use it inside `with engine.device.active():`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import listing, suggest
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.runtime.callbacks import Guard, implement
from trtkit.runtime.cuda.device import Bytes, Device
from trtkit.runtime.dtypes import PACKED
from trtkit.runtime.inference.loading import LoadedEngine
from trtkit.runtime.log import cause, collect_errors


@dataclass
class Binding:
    """A tensor's device memory and its pinned host copy. Both only grow, and the copy is made on first use."""

    device: Device
    dtype: np.dtype[Any]
    on_host: bool
    shape: Dims = ()
    pointer: int = 0
    capacity: int = -1
    pinned: Bytes | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reserve(self, size: int) -> int:
        """Make room for `size` bytes, and return the address to give TensorRT."""
        if size > self.capacity:
            self.free()
            self.pointer, self.capacity = self.device.allocate(size), size
        return self._pinned().ctypes.data if self.on_host else self.pointer

    def host(self) -> NDArray[Any]:
        """Return a view of the pinned copy, which is valid until the next `reserve` or `free`."""
        return self._pinned()[: self.nbytes].view(self.dtype).reshape(self.shape)

    def _pinned(self) -> Bytes:
        if self.pinned is None:
            self.pinned = self.device.allocate_pinned(self.capacity)
        return self.pinned

    def free(self) -> None:
        if self.pointer:
            self.device.free(self.pointer)
        if self.pinned is not None:
            self.device.free_pinned(self.pinned)
        self.pointer, self.capacity, self.pinned = 0, -1, None


class Execution:
    """One context. An inference is `bind`, `upload`, `enqueue` and `download`, none of which waits for the GPU."""

    def __init__(self, engine: LoadedEngine, runtime_config: Any = None) -> None:
        for spec in (*engine.inputs, *engine.outputs):
            _require_plain_layout(engine, spec)
        self.engine, self.device, self.profile = engine, engine.device, 0
        self.context, self._scratch = create_context(engine, runtime_config)
        self.stream = self.device.create_stream()
        self.guard = Guard()
        self.inputs = {spec.name: self._binding(spec) for spec in engine.inputs}
        self.outputs = {spec.name: self._binding(spec) for spec in engine.outputs}
        self.data_dependent: set[str] = set()
        reallocate = self.guard.wrap(self._reallocate, on_failure=0)
        self._allocator = implement(
            engine.backend.trt.IOutputAllocator,
            {
                "reallocate_output": reallocate,
                "reallocate_output_async": reallocate,
                "notify_shape": self.guard.wrap(self._notify_shape),
            },
        )

    def _binding(self, spec: TensorSpec) -> Binding:
        on_host = self.engine.native.get_tensor_location(spec.name).name == "HOST"
        return Binding(self.device, np.dtype(spec.dtype), on_host)

    def _reallocate(self, name: str, memory: object, size: int, *_: object) -> int:
        return self.outputs[name].reserve(size)

    def _notify_shape(self, name: str, shape: Any) -> None:
        self.outputs[name].shape = tuple(shape)

    def shorten_markers(self) -> None:
        """Keep only layer names in the NVTX markers. Layer detail there slows every enqueue."""
        if self.engine.native.profiling_verbosity.name == "DETAILED":
            self.context.nvtx_verbosity = self.engine.backend.trt.ProfilingVerbosity.LAYER_NAMES_ONLY

    def use_profile(self, profile: int) -> None:
        with collect_errors() as errors:
            try:
                self.context.set_optimization_profile_async(profile, self.stream)
            except RuntimeError as error:  # the bindings never return False
                raise TrtkitError(f"Cannot use the engine's profile {profile}: {cause(errors)}.") from error
        self.profile = profile
        self.data_dependent.clear()  # TensorRT 8.6 has separate bindings for each profile

    def profile_for(self, shapes: Mapping[str, Dims]) -> int:
        """Return the profile in use, unless it does not cover the shapes and another does."""
        covering = [
            index
            for index, profile in enumerate(self.engine.profiles)
            if all(name in shapes and ranges.holds(shapes[name]) for name, ranges in profile.items())
        ]
        return covering[0] if covering and self.profile not in covering else self.profile

    def choose_profile(self, feed: Mapping[str, Any]) -> None:
        if (profile := self.profile_for({name: np.shape(each) for name, each in feed.items()})) != self.profile:
            self.use_profile(profile)

    def bind(self, feed: Mapping[str, ArrayLike]) -> None:
        """Set the shapes, find room for every tensor, and copy the inputs to pinned memory."""
        self.require_names(feed)
        for name in self.inputs:
            array = np.asarray(feed[name])
            self.set_shape(name, array.shape)
            self.stage(name, array)
        self.find_output_shapes()
        for name, binding in self.outputs.items():
            if name not in self.data_dependent:
                self.context.set_tensor_address(name, binding.reserve(binding.nbytes))

    def require_names(self, feed: Mapping[str, object]) -> None:
        for name in feed.keys() - self.inputs.keys():
            raise InputError(f"The engine has no input '{name}'. {suggest(name, self.inputs)}")
        if missing := [name for name in self.inputs if name not in feed]:
            raise InputError(f"No data was given for the input {listing(missing)}.")

    def set_shape(self, name: str, shape: Dims) -> None:
        if not (shapes := self.engine.profiles[self.profile][name]).holds(shape):
            raise InputError(
                f"Input '{name}' is {show(shape)}, but the engine takes {shapes}. "
                "Change the data, or build again with a --shape that covers it."
            )
        self.inputs[name].shape = shape
        if len(self.engine.profiles) > 1 or -1 in tuple(self.engine.native.get_tensor_shape(name)):
            self.context.set_input_shape(name, shape)

    def stage(self, name: str, array: NDArray[Any]) -> None:
        """Copy an input to pinned memory, and give TensorRT its address."""
        binding = self.inputs[name]
        require_convertible(name, array, binding.dtype)
        self.context.set_tensor_address(name, binding.reserve(binding.nbytes))
        np.copyto(binding.host(), array, casting="unsafe")

    def find_output_shapes(self) -> None:
        for name, binding in self.outputs.items():
            self._find_shape(name, binding)

    def _find_shape(self, name: str, binding: Binding) -> None:
        with collect_errors() as errors:
            dims = self.context.get_tensor_shape(name)
            try:
                shape = tuple(dims)
            except ValueError as error:  # an invalid Dims has a negative length
                if any(-1 in spec.shape for spec in self.engine.inputs):
                    raise InputError(f"The inputs' shapes do not fit together: {cause(errors)}.") from error
                shape = (-1,)  # TensorRT 8.6, asked for a data-dependent shape in an engine with no profile
        if name not in self.data_dependent and any(size < 0 for size in shape):
            self.data_dependent.add(name)
            self.context.set_output_allocator(name, self._allocator)
        if name not in self.data_dependent:
            binding.shape = shape

    def upload(self, stream: int | None = None) -> None:
        for binding in self.inputs.values():
            if not binding.on_host:
                self.device.upload(binding.pointer, binding.host(), stream or self.stream)

    def enqueue(self, stream: int | None = None) -> None:
        with collect_errors() as errors:
            started = self.context.execute_async_v3(stream or self.stream)
        self.guard.check()
        if not started:
            raise TrtkitError(f"The engine failed to run: {cause(errors)}.")

    def download(self, stream: int | None = None) -> None:
        for binding in self.outputs.values():
            if binding.nbytes and not binding.on_host:
                self.device.download(binding.host(), binding.pointer, stream or self.stream)

    def close(self) -> None:
        if self.context is None:
            return
        try:
            self.device.synchronize(self.stream)
        finally:
            self.context = self._allocator = None
            for binding in (*self.inputs.values(), *self.outputs.values()):
                binding.free()
            if self._scratch:
                self.device.free(self._scratch)
            self.device.free_stream(self.stream)


def _require_plain_layout(engine: LoadedEngine, spec: TensorSpec) -> None:
    """Refuse a format that pads, reorders or packs values, in which an array's bytes would be misread."""
    layout = engine.native.get_tensor_format(spec.name).name
    if layout != "LINEAR" or spec.dtype in PACKED:
        raise InputError(
            f"The engine's tensor '{spec.name}' is {spec.dtype} in the format {layout}. trtkit runs only engines whose "
            "inputs and outputs are LINEAR, with 8 bits or more to a value. Build it again with `trtkit build`."
        )


def require_convertible(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """Refuse an array that `dtype` would misread. Floats may round, but integers, as 8.6's INT32, must fit."""
    if array.dtype == dtype:
        return
    if dtype.kind in "iub":
        fits = array.dtype.kind in "iub" and np.array_equal(array.astype(dtype), array)
    else:
        fits = array.dtype.kind == "f" or "float" in array.dtype.name
    if not fits:
        raise InputError(f"Input '{name}' is {array.dtype}, with values that the engine's {dtype} would misread.")


def context_memory(engine: LoadedEngine) -> int:
    """Return the bytes that each execution context needs for activations and scratch space."""
    name = "device_memory_size_v2" if hasattr(engine.native, "device_memory_size_v2") else "device_memory_size"
    with engine.device.active():
        return int(getattr(engine.native, name))


def eager_config(engine: LoadedEngine) -> Any:
    """Return RTX's settings for running specialized kernels from the first call, or None on other backends.

    By default a fallback kernel runs while the right one compiles (see the docstring of RTX's
    DynamicShapesKernelSpecializationStrategy). A check would judge that kernel, and a CUDA graph keep it for good.
    """
    if engine.backend.can.runtime_cache:
        jit = engine.native.create_runtime_config()
        strategies = engine.backend.trt.DynamicShapesKernelSpecializationStrategy
        jit.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return jit
    return None


def create_context(engine: LoadedEngine, jit: Any = None) -> tuple[Any, int]:
    """Create a context. Return it with the memory that the caller must free after it, or 0 if it has its own."""
    jit, scratch = jit or eager_config(engine), 0
    with collect_errors() as errors:
        context = engine.native.create_execution_context(*([jit] if jit else []))
        # Only this refusal tells that an engine was built with BuilderFlag.REQUIRE_USER_ALLOCATION.
        if engine.backend.can.runtime_cache and context is None and any("USER_MANAGED" in error for error in errors):
            errors.clear()
            strategies = engine.backend.trt.ExecutionContextAllocationStrategy
            jit.set_execution_context_allocation_strategy(strategies.USER_MANAGED)
            if (context := engine.native.create_execution_context(jit)) is not None:
                scratch = engine.device.allocate(size := context_memory(engine))
                context.set_device_memory(scratch, size)
            jit.set_execution_context_allocation_strategy(strategies.STATIC)  # the settings may be used again
    if context is None:
        raise TrtkitError(f"{engine.backend} cannot run this engine on {engine.gpu}: {cause(errors)}.")
    return context, scratch
