"""TensorRT's runtime, engine and execution context, over onnxruntime."""

import functools
import json
import math
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as rtx

from tests.support.machine.engines import log_error
from trtkit.runtime.dtypes import numpy_type

PROFILER_MS = 0.1
_STRATEGY = rtx.ExecutionContextAllocationStrategy


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        built = self.trt.machine.engine_of(bytes(plan))
        if problem := self.trt.driver_error or self._problem(built):
            return log_error(self.logger, problem)
        return ICudaEngine(self.trt, self.logger, built)

    def _problem(self, built):
        if built is None:
            return "Serialization assertion failed. Magic tag does not match"
        if built.builder.trt.__version__ != self.trt.__version__:
            return "The engine plan file is not compatible with this version of TensorRT"
        capability = self.trt.driver.gpu.compute_capability
        if not self.trt.is_rtx:
            fits = capability == built.builder.trt.driver.gpu.compute_capability
        elif (target := f"SM{capability.replace('.', '')}") in rtx.ComputeCapability.__members__:
            fits = target in built.targets if built.targets else float(capability) >= 8
        else:
            fits = False
        return None if fits else f"The engine was not built for a device of compute capability {capability}"


class RuntimeCache:
    """Each use adds a plus sign."""

    content = b"cache"

    def deserialize(self, content):
        self.content = content
        return content.startswith(b"cache")

    def serialize(self):
        return self.content + b"+"


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = rtx.DynamicShapesKernelSpecializationStrategy.LAZY
    allocation = _STRATEGY.STATIC
    create_runtime_cache = RuntimeCache

    def set_runtime_cache(self, cache):
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self.allocation = strategy


class ICudaEngine:
    create_runtime_config = IRuntimeConfig

    def __init__(self, trt, logger, built):
        self.trt, self.logger, self.built, self.tensors = trt, logger, built, built.inputs | built.outputs
        self.num_io_tensors, self.num_optimization_profiles = len(self.tensors), len(built.profiles)
        self.profiling_verbosity = built.config.profiling_verbosity
        self.num_aux_streams = max(built.config.max_aux_streams, 0)
        self.device_memory_size = self.device_memory_size_v2 = 4096

    def __getattribute__(self, name):
        object.__getattribute__(self, "trt").require(f"ICudaEngine.{name}")
        return object.__getattribute__(self, name)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return rtx.TensorIOMode.INPUT if name in self.built.inputs else rtx.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def is_shape_inference_io(self, name):
        return name in self.built.inputs and self.tensors[name].holds_shape

    def get_tensor_location(self, name):
        return rtx.TensorLocation.HOST if self.is_shape_inference_io(name) else rtx.TensorLocation.DEVICE

    def get_tensor_format(self, name):
        return rtx.TensorFormat.__members__[self.built.format]

    def get_tensor_profile_shape(self, name, profile):
        return self.built.profiles[profile][name]

    def get_tensor_profile_values(self, profile, name):
        return self.built.shape_values[profile][name]

    def serialize(self):
        return self.built.plan

    def create_engine_inspector(self):
        text = json.dumps(self.built.information).replace("\\u001e", "\x1e")
        return SimpleNamespace(get_engine_information=lambda form: text)

    def create_execution_context(self, config=None):
        config = config or IRuntimeConfig()
        if "REQUIRE_USER_ALLOCATION" in self.built.flags and config.allocation != _STRATEGY.USER_MANAGED:
            # The words are those in RTX 1.7's library.
            return log_error(
                self.logger,
                "Engine was built with BuilderFlag::kREQUIRE_USER_ALLOCATION. Execution context creation requires "
                "ExecutionContextAllocationStrategy::kUSER_MANAGED allocation strategy.",
            )
        self.built.contexts.append(self.trt.IExecutionContext(self, config))
        return self.built.contexts[-1]


class IExecutionContext:
    def __init__(self, engine, config):
        self.engine, self.built, self.driver = engine, engine.built, self.trt.driver
        self.specialization = config.dynamic_shapes_kernel_specialization_strategy.name
        self.profiler, self.enqueue_emits_profile, self.nvtx_verbosity = None, True, engine.profiling_verbosity
        self._needs_memory, self._memory = config.allocation == _STRATEGY.USER_MANAGED, None
        self._shapes = {name: tensor.shape for name, tensor in self.built.inputs.items()}
        self._profile, self._addresses, self._listener, self._debugging = 0, {}, None, False
        self._last_feed, self._results = None, {}

    def set_optimization_profile_async(self, profile, stream):
        if self.built.profile_in_use:
            raise RuntimeError("Error in set optimization profile async.")
        self._profile = profile
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self.built.profiles[self._profile][name]
        assert all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return not address % 256

    def set_device_memory(self, address, size):
        self._memory = address

    def set_debug_listener(self, listener):
        self._listener = listener
        return isinstance(listener, rtx.IDebugListener)

    def set_all_tensors_debug_state(self, on):
        self._debugging = on
        return True

    def get_tensor_shape(self, name):
        shape = self._shapes.get(name, self.engine.get_tensor_shape(name))
        if -1 not in shape:
            return shape
        feed = {
            key: self._view(key, shape) if self.engine.is_shape_inference_io(key) else np.zeros(shape)
            for key, shape in self._shapes.items()
        }
        return self.built.compute(feed, self.built.outputs)[name].shape

    def _view(self, name, shape, addresses=None):
        dtype = numpy_type(self.engine.get_tensor_dtype(name))
        memory = self.driver.memory((addresses or self._addresses)[name], math.prod(shape) * dtype.itemsize)
        return memory.view(dtype).reshape(shape)

    def execute_async_v3(self, stream):
        self.driver.require_context()
        if self._needs_memory:
            self.driver.memory(self._memory or 0, self.engine.device_memory_size_v2)
        reports = self.profiler and self.enqueue_emits_profile
        if self.driver.is_capturing(stream):
            replay = functools.partial(self._run, dict(self._addresses), dict(self._shapes))
            self.driver.submit(stream, replay if self.built.capturable and not reports else None)
            return True
        self.driver.submit(stream, self._run)
        self.driver.now += self.built.enqueue_ms * (2 if self.nvtx_verbosity.name == "DETAILED" else 1)
        if self._debugging:
            self._tell_listener(stream)
        if reports:
            self.report_to_profiler()
        return True

    def _run(self, addresses=None, shapes=None):
        """A graph keeps the addresses of its capture, and needs the context to be at the same shapes."""
        assert shapes in (None, self._shapes)
        built, feed = self.built, {name: self._view(name, shape, addresses) for name, shape in self._shapes.items()}
        # A timing loop runs one feed thousands of times.
        if (key := [(array.shape, array.tobytes()) for array in feed.values()]) != self._last_feed:
            self._last_feed, self._results = key, built.compute(feed, [*built.outputs, *built.debug_tensors])
            built.shapes.append(dict(self._shapes))
        for name in built.outputs:
            array = built.spoil(name, self._results[name])
            np.copyto(self._view(name, array.shape, addresses), array, casting="unsafe")
        built.runs += 1
        return built.latency_ms * built.pace(built.runs) + (PROFILER_MS if self.profiler else 0)

    def _tell_listener(self, stream):
        types = {numpy_type(kind): kind for kind in rtx.DataType.__members__.values()}
        for name in self.built.debug_tensors:
            array = self._results[name]
            array = self._view(name, array.shape) if name in self.built.outputs else array
            _, address = self.driver.cuMemAlloc(max(array.nbytes, 1))
            self.driver.memory(address, array.nbytes)[:] = np.frombuffer(array.tobytes(), np.uint8)
            where, dims = rtx.TensorLocation.DEVICE, rtx.Dims(array.shape)
            self._listener.process_debug_tensor(address, where, types[array.dtype], dims, name, stream)
            self.driver.cuMemFree(address)  # the memory is only valid during the call

    def report_to_profiler(self):
        for name, ms in self.built.times:
            self.profiler.report_layer_time(name, ms)
        return True
